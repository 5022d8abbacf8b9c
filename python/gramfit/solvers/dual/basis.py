"""The columns of a wide X that are independent of the earlier ones.

The rank rule is that of the normal equation. Gram-Schmidt does not square the condition number, so
float64 suffices here where the normal equation needs double-double.
"""

import numpy as np

from gramfit.core.types import BoolArray, Float64Array, Int64Array
from gramfit.design.column_reader import ColumnReader
from gramfit.solvers.problem import MemoryProblem
from gramfit.solvers.rank import DOUBLE_DOUBLE_PIVOT_TOLERANCE, ROUNDING_ERROR_FACTOR
from gramfit.solvers.row_checks import find_independent_columns

_BLOCK_VALUES = 1 << 18
_PANEL_COLUMNS = 48  # orthogonalized one at a time, between two matrix products
_PROBE_COUNT = 8
_PROBE_MARGIN = 0.1  # probes only estimate a sum of squares, so borderline columns pass


def compute_basis(problem: MemoryProblem, reader: ColumnReader) -> OrthonormalBasis:
    """Rebuild the basis until the rows refute none of the relations that it implies."""
    is_independent = np.zeros(problem.schema.n_variables, bool)
    while True:
        basis = OrthonormalBasis(problem, reader, is_independent)
        if not len(refuted := basis.find_refuted_columns()):
            return basis
        is_independent[refuted] = True


class OrthonormalBasis:
    """Spans the constant, if there is an intercept, and the columns in `pivots`.

    A column is left out if its residual norm is within rounding error, unless `is_independent`.
    """

    def __init__(
        self, problem: MemoryProblem, reader: ColumnReader, is_independent: BoolArray
    ) -> None:
        self._problem, self._reader, self._is_independent = problem, reader, is_independent
        self.row_count = row_count = len(reader.rows)
        self._exponent = np.maximum(np.frexp(reader.exact_shift.half_range)[1], -1000)
        self._shift = np.ldexp(reader.exact_shift.shift, -self._exponent)
        self._epsilon = problem.dataset.storage_epsilon
        # Each row is a unit vector, followed by its coefficients on the pivot columns.
        self._rows = np.zeros((row_count, 2 * row_count))
        self._error_bounds = np.zeros(row_count)
        self._pivots: list[int] = []
        self.rank = self._first = int(problem.options.intercept)
        self._rows[: self._first, : row_count + 1] = row_count**-0.5
        self._probes = np.random.default_rng(0).standard_normal((2, _PROBE_COUNT, row_count))
        self._varying = np.flatnonzero(reader.exact_shift.half_range)
        for indices in reader.split_columns(self._varying, _BLOCK_VALUES):
            if self.rank == row_count:
                break
            self._add_block(indices)

    @property
    def pivots(self) -> Int64Array:
        return np.array(self._pivots, np.int64)

    @property
    def vectors(self) -> Float64Array:
        return self._rows[: self.rank, : self.row_count]

    @property
    def _coefficients(self) -> Float64Array:
        return self._rows[: self.rank, self.row_count : self.row_count + self.rank]

    def find_refuted_columns(self) -> Int64Array:
        """Return some columns that are left out, although no relation holds in every row."""
        others = np.setdiff1d(self._varying, self.pivots, assume_unique=True)
        others = others[~self._is_independent[others]]
        if self.rank == self.row_count or not self._epsilon.any():
            return others[:0]
        pivot_errors = self._compute_entry_errors(self.pivots, self._read_block(self.pivots)[0])
        for indices in self._reader.split_columns(others, _BLOCK_VALUES // 8):
            block = self._reader.read_columns(indices, self._exponent[indices])
            projections = self.vectors @ block
            multiples = np.abs(self._coefficients.T @ projections)[self._first :]
            tolerance = self._compute_entry_errors(indices, block) + pivot_errors @ multiples
            tolerance += DOUBLE_DOUBLE_PIVOT_TOLERANCE**0.5 * (1 + multiples.sum(axis=0))
            suspects = indices[
                (np.abs(block - self.vectors.T @ projections) > tolerance).any(axis=0)
            ]
            if len(suspects):
                columns = np.union1d(self.pivots, suspects)
                independent = find_independent_columns(self._problem, self._reader, columns)
                if len(refuted := np.intersect1d(suspects, independent)):
                    return refuted
        return others[:0]

    def compute_null_vectors(self, redundant: Int64Array) -> Float64Array:
        """Return Solution.null_vectors for a few `redundant` columns."""
        block, error_bounds = self._read_block(redundant)
        exponent, pivots = self._exponent, self.pivots
        multiples = -(block.T @ self.vectors.T @ self._coefficients).T
        tolerance = error_bounds + self._error_bounds[: self.rank] @ multiples**2
        multiples[self.row_count * multiples**2 <= tolerance] = 0.0
        multiples[self._first :][pivots[:, None] > redundant] = 0.0
        vectors = np.zeros((1 + len(exponent), len(redundant)))
        vectors[1 + redundant, np.arange(len(redundant))] = 1.0
        units = exponent[redundant] - exponent[pivots, None]
        vectors[1 + pivots] = np.ldexp(multiples[self._first :], units)
        if self._first:
            offsets = self._reader.exact_shift.shift[:, None] * vectors[1:]
            constant = np.ldexp(multiples[0], exponent[redundant]) - offsets.sum(axis=0)
            vectors[0] = np.where(np.abs(constant) > 1e-12 * np.abs(offsets).sum(0), constant, 0)
        return vectors

    def _compute_entry_errors(self, indices: Int64Array, block: Float64Array) -> Float64Array:
        return np.asarray(self._epsilon[indices] * np.abs(block + self._shift[indices]))

    def _read_block(self, indices: Int64Array) -> tuple[Float64Array, Float64Array]:
        """Return scaled columns, and the sum of squares that rounding can leave of each."""
        block = self._reader.read_columns(indices, self._exponent[indices])
        squares = np.einsum("ij,ij->j", block, block)
        stored_norms = np.sqrt(squares) + np.abs(self._shift[indices]) * self.row_count**0.5
        storage_error = (ROUNDING_ERROR_FACTOR * self._epsilon[indices] * stored_norms) ** 2
        return block, storage_error + DOUBLE_DOUBLE_PIVOT_TOLERANCE * squares

    def _add_block(self, indices: Int64Array) -> None:
        block, error_bounds = self._read_block(indices)
        start = 0
        while start < len(indices) and self.rank < self.row_count:
            panel = np.arange(start, len(indices))
            if not self._pivots or self._pivots[-1] != indices[start] - 1:
                is_candidate = self._probe_columns(block[:, start:], error_bounds[start:])
                panel = panel[is_candidate | self._is_independent[indices[start:]]]
            if not len(panel := panel[:_PANEL_COLUMNS]):
                return
            self._add_panel(indices[panel], block[:, panel], error_bounds[panel])
            start = int(panel[-1]) + 1

    def _probe_columns(self, block: Float64Array, error_bounds: Float64Array) -> BoolArray:
        """Return which columns have a component along random directions outside the span."""
        outside, vectors = self._probes[0], self.vectors
        for _ in range(2):
            outside = outside - outside @ vectors.T @ vectors
        errors = self._probes[1, :, : self.rank] * np.sqrt(self._error_bounds[: self.rank])
        squares = (np.vstack([outside, errors @ self._coefficients.T @ vectors]) @ block) ** 2
        residual, inherited_error = squares.reshape(2, _PROBE_COUNT, -1).mean(axis=1)
        return np.asarray(residual > _PROBE_MARGIN * (error_bounds + inherited_error))

    def _add_panel(self, indices: Int64Array, block: Float64Array, bounds: Float64Array) -> None:
        count, old_rank = self.row_count, self.rank
        panel = np.zeros((len(indices), 2 * count))
        panel[:, :count] = block.T
        self._orthogonalize(panel, 0)
        squares = np.einsum("ij,ij->i", panel[:, :count], panel[:, :count])
        for index, row, bound, square in zip(indices.tolist(), panel, bounds, squares, strict=True):
            self._orthogonalize(row, old_rank)
            if row[:count] @ row[:count] < square / 1024:
                self._orthogonalize(row, 0)  # cancellation has amplified the earlier components
            residual = row[:count] @ row[:count]
            tolerance = bound + self._error_bounds @ row[count:] ** 2
            if self.rank < count and residual > (0 if self._is_independent[index] else tolerance):
                row[count + self.rank] = 1.0
                self._rows[self.rank], self._error_bounds[self.rank] = row / residual**0.5, bound
                self._pivots.append(index)
                self.rank += 1

    def _orthogonalize(self, rows: Float64Array, start: int) -> None:
        """Remove from `rows` the basis vectors from index `start` on."""
        width = self.row_count + self.rank
        basis = self._rows[start : self.rank, :width]
        for _ in range(2):
            rows[..., :width] -= rows[..., : self.row_count] @ basis[:, : self.row_count].T @ basis
