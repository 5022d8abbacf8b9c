"""The Cholesky factor of the Gram matrix of the active terms, as terms enter and leave."""

from typing import Protocol

import numpy as np
from scipy.linalg import lapack

from gramfit.core.double_double import DoubleDouble, to_double_double
from gramfit.core.types import BoolArray, Float64Array, Int64Array, RealArray
from gramfit.kernels.protocol import Kernels
from gramfit.solvers.precision import FLOAT64_MOMENT_ERROR
from gramfit.solvers.rank import DOUBLE_DOUBLE_PIVOT_TOLERANCE, solve_cholesky

_MIN_CAPACITY = 128
_QR_BLOCK_SIZE = 16


class ActiveFactor(Protocol):
    """Solves with A = G + diag(ridge), restricted to the terms `indices`."""

    indices: Int64Array
    error: float  # of an entry of G, relative to the norms of its two terms
    pivot_tolerance: float  # a term is dependent if its pivot is at most this part of its norm²
    relation_error: float  # of a term in a relation, relative to the dependent term's norm

    def reset(self, ridge: Float64Array) -> None:
        """Remove all terms, and set the ridge."""

    def append(self, candidates: Int64Array) -> BoolArray:
        """Add those `candidates` that are independent of the earlier terms. Return their mask."""

    def remove(self, mask: BoolArray) -> None:
        """Remove the terms `indices[mask]`. The others keep their order."""

    def solve(self, right_hand_side: RealArray) -> RealArray:
        """Solve for one vector, or for each column of a matrix."""

    def multiply(self, values: Float64Array) -> Float64Array:
        """Return G[:, indices] @ `values` in float64, for one vector."""

    def get_columns(self, terms: Int64Array) -> RealArray:
        """Return G[indices, terms]."""


class Float64Factor:
    """An ActiveFactor whose updates take O(len(indices)²) for each term."""

    error, pivot_tolerance, relation_error = FLOAT64_MOMENT_ERROR, 1e-11, 1e-10

    def __init__(
        self, gram: Float64Array, norms: Float64Array, row_rank: int, kernels: Kernels
    ) -> None:
        """`row_rank` is an upper bound on the rank of `gram`."""
        self._gram, self._norms, self._row_rank, self._kernels = gram, norms, row_rank, kernels
        capacity = min(_MIN_CAPACITY, len(gram))
        # LAPACK reads the leading columns of this buffer in place.
        self._upper = np.zeros((capacity, capacity), order="F")
        # The rows of `gram` of all terms that were ever active, so that products skip the others.
        self._rows, self._row_count = np.empty((capacity, len(gram))), 0
        self._row_of = np.full(len(gram), -1)
        self.reset(np.zeros(len(gram)))

    def reset(self, ridge: Float64Array) -> None:
        self.indices, self._ridge = np.zeros(0, np.int64), ridge
        self._tolerance = self.pivot_tolerance * (self._norms**2 + ridge)
        self._max_rank = self._row_rank + np.count_nonzero(ridge)

    def append(self, candidates: Int64Array) -> BoolArray:
        count, rows = len(self.indices), self._gram[candidates]
        projections = self._solve_triangular(rows.take(self.indices, axis=1).T, 1)
        schur = rows.take(candidates, axis=1) - projections.T @ projections
        schur.flat[:: len(schur) + 1] += self._ridge[candidates]
        corner = self._kernels.factorize_cholesky(schur, self._tolerance[candidates], 1)
        is_added: BoolArray = corner.diagonal() != 0
        if count + len(candidates) > self._max_rank:
            is_added &= count + np.cumsum(is_added) <= self._max_rank
        if not is_added.all():
            candidates, rows = candidates[is_added], rows[is_added]
            projections, corner = projections[:, is_added], corner[is_added][:, is_added]
        size = count + len(candidates)
        if size > len(self._upper):
            previous, capacity = self._upper, min(2 * size, len(self._gram))
            self._upper = np.zeros((capacity, capacity), order="F")
            self._upper[:count, :count] = previous[:count, :count]
        self._upper[:count, count:size] = projections
        self._upper[count:size, count:size] = corner
        self.indices = np.concatenate([self.indices, candidates])
        self._store_rows(candidates, rows)
        return is_added

    def remove(self, mask: BoolArray) -> None:
        first, upper = int(mask.argmax()), self._upper
        kept, removed = first + np.flatnonzero(~mask[first:]), np.flatnonzero(mask)
        self.indices = self.indices[~mask]
        if len(kept):
            # The removed rows are a low-rank update of the triangle that the kept rows form.
            columns, size = upper.T[kept, : len(mask)], len(self.indices)
            triangle, update = columns.take(kept, axis=1).T, columns.take(removed, axis=1).T
            block_size = min(_QR_BLOCK_SIZE, len(kept))
            upper[:first, first:size] = columns[:, :first].T
            upper[first:size, first:size] = lapack.dtpqrt(0, block_size, triangle, update, 1, 1)[0]

    def solve(self, right_hand_side: Float64Array) -> Float64Array:
        return self._solve_triangular(self._solve_triangular(right_hand_side, 1), 0)

    def multiply(self, values: Float64Array) -> Float64Array:
        padded = np.zeros(self._row_count)
        padded[self._row_of[self.indices]] = values
        return np.asarray(padded @ self._rows[: self._row_count])

    def get_columns(self, terms: Int64Array) -> Float64Array:
        return self._gram[terms].take(self.indices, axis=1).T

    def _solve_triangular(self, right_hand_side: Float64Array, transposed: int) -> Float64Array:
        if not right_hand_side.size:
            return right_hand_side
        upper = self._upper[:, : len(self.indices)]
        solution: Float64Array = lapack.dtrtrs(upper, right_hand_side, 0, transposed)[0]
        return solution

    def _store_rows(self, terms: Int64Array, rows: Float64Array) -> None:
        is_new, start = self._row_of[terms] < 0, self._row_count
        self._row_count += int(np.count_nonzero(is_new))
        if self._row_count > len(self._rows):
            previous = self._rows
            self._rows = np.empty((min(2 * self._row_count, len(self._gram)), len(self._gram)))
            self._rows[:start] = previous[:start]
        self._rows[start : self._row_count] = rows[is_new]
        self._row_of[terms[is_new]] = np.arange(start, self._row_count)


class DoubleDoubleFactor:
    """An ActiveFactor that factorizes again after each change."""

    error, pivot_tolerance, relation_error = DOUBLE_DOUBLE_PIVOT_TOLERANCE, 1e-26, 1e-16

    def __init__(
        self, gram: DoubleDouble, norms: Float64Array, kernels: Kernels, threads: int | None
    ) -> None:
        self._gram, self._norms, self._kernels, self._threads = gram, norms, kernels, threads
        self.reset(np.zeros(len(gram)))

    def reset(self, ridge: Float64Array) -> None:
        self.indices, self._ridge = np.zeros(0, np.int64), ridge
        self._upper: RealArray | None = None

    def append(self, candidates: Int64Array) -> BoolArray:
        count, indices = len(self.indices), np.concatenate([self.indices, candidates])
        tolerance = self.pivot_tolerance * (self._norms**2 + self._ridge)[indices]
        tolerance[:count] = 0.0
        upper = self._factorize(indices, tolerance)
        is_kept: BoolArray = upper.hi.diagonal() != 0
        is_kept[:count] = True
        self.indices, self._upper = indices[is_kept], upper[np.ix_(is_kept, is_kept)]
        return is_kept[count:]

    def remove(self, mask: BoolArray) -> None:
        self.indices, self._upper = self.indices[~mask], None

    def solve(self, right_hand_side: RealArray) -> RealArray:
        right_hand_side = to_double_double(right_hand_side)
        if not right_hand_side.hi.size:
            return right_hand_side
        if self._upper is None:
            self._upper = self._factorize(self.indices, np.zeros(len(self.indices)))
        columns = right_hand_side.reshape((len(self.indices), -1))
        return solve_cholesky(self._upper, columns, self._kernels).reshape(right_hand_side.shape)

    def multiply(self, values: Float64Array) -> Float64Array:
        return np.asarray(values @ self._gram.hi[self.indices])

    def get_columns(self, terms: Int64Array) -> RealArray:
        return self._gram[np.ix_(self.indices, terms)]

    def _factorize(self, indices: Int64Array, tolerance: Float64Array) -> DoubleDouble:
        matrix, diagonal = self._gram[np.ix_(indices, indices)], np.diag_indices(len(indices))
        matrix[diagonal] = matrix[diagonal] + self._ridge[indices]
        return to_double_double(self._kernels.factorize_cholesky(matrix, tolerance, self._threads))
