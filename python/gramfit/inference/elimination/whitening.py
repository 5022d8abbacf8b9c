"""Coordinates in which a design with eliminated dummies is orthonormal.

A row with the other design columns f and the dummies c has the coordinates U⁻ᵀ (f - Mᵀc), for the
factor U of the Schur complement and the level means M, and c / sqrt(d) for the level weights d.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gramfit.core.double_double import (
    match_precision,
    multiply_split,
    to_double_double,
    to_float64,
)
from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution
from gramfit.core.threads import split_range
from gramfit.core.types import BoolArray, Float64Array, Precision, RealArray
from gramfit.design.block_moments import BlockMoments
from gramfit.design.sparse_rows import replace_values
from gramfit.inference.polynomials import MAX_FLOAT64_CANCELLATION
from gramfit.inference.whitening import NULL_MARGIN, compute_row_norms
from gramfit.kernels import Backend
from gramfit.solvers import rank
from gramfit.solvers.elimination.null_space import (
    BlockFactor,
    factorize_dummies_first,
    restore_term_order,
)
from gramfit.solvers.elimination.schur import SchurComplement

_BLOCK_VALUES = 1 << 18


class Coordinates(NamedTuple):
    """Rows in whitened coordinates."""

    others: Float64Array  # (rows, other design columns that have a pivot)
    levels: sparse.csr_array  # (rows, levels)

    def compute_norms(self) -> Float64Array:
        level_norms = np.sqrt(self.levels.power(2).sum(axis=1))
        return np.asarray(np.hypot(compute_row_norms(self.others), level_norms))


def restore_factor(solution: Solution, options: FitOptions, backend: Backend) -> BlockFactor:
    """Return the factor with which `solution` was found."""
    assert solution.elimination is not None
    coded, penalty, upper = solution.elimination
    blocks = BlockMoments.from_coded(coded)
    schur = SchurComplement(blocks, penalty, options.intercept, backend.kernels, options.threads)
    return BlockFactor(schur, upper)


def factorize_with_constant(factor: BlockFactor) -> BlockFactor:
    """Factorize [1, terms] without a penalty, from the double-double moments of `factor`."""
    schur = replace(factor.schur, penalty=np.zeros_like(factor.schur.penalty), intercept=True)
    return restore_term_order(factorize_dummies_first(schur))


@dataclass(frozen=True, eq=False)
class BlockWhitening:
    """The coordinates of an unpenalized `factor`."""

    factor: BlockFactor

    @property
    def schur(self) -> SchurComplement:
        return self.factor.schur

    @property
    def blocks(self) -> BlockMoments:
        return self.factor.schur.blocks

    @cached_property
    def level_scales(self) -> Float64Array:
        """1 / sqrt(d) for each level that has a coefficient, and otherwise 0."""
        return np.asarray(np.sqrt(to_float64(self.schur.inverse_pivots)))

    @cached_property
    def is_singleton(self) -> BoolArray:
        """Whether each level has a coefficient and one row, which it then fits exactly."""
        levels, layout = self.blocks.coded
        return np.asarray(
            (levels.row_counts[layout.largest_column] == 1) & self.schur.is_eliminated
        )

    @cached_property
    def inverse(self) -> RealArray:
        """U⁻¹ under the transform of the moments, as (other design columns, coordinates)."""
        return self.schur.shift_combinations(self._solved_inverse)

    @cached_property
    def amplification(self) -> float:
        """The factor by which a relative error in the design columns grows in a coordinate."""
        return float(self.compute_magnitudes(self.inverse).max(initial=1.0))

    @property
    def precision(self) -> Precision:
        """The precision in which rows must be given."""
        cancels = self.amplification > MAX_FLOAT64_CANCELLATION
        return Precision.DOUBLE_DOUBLE if cancels else Precision.FLOAT64

    @cached_property
    def other_coordinates(self) -> Coordinates:
        """The reported coefficients of the other design columns."""
        transform = self.schur.transform
        rows = transform.translate_coefficients(self._solved_inverse, transform.unshifted)
        return Coordinates(to_float64(rows), sparse.csr_array((len(rows), len(self.level_scales))))

    def map_coefficients(self, map_rows: Callable[[Coordinates], Float64Array]) -> Float64Array:
        """Return the rows of `map_rows` for the coefficient of each design column."""
        by_level = np.concatenate(list(map(map_rows, self._iterate_level_coordinates())))
        return np.asarray(self.blocks.join_rows(map_rows(self.other_coordinates), by_level))

    def _iterate_level_coordinates(self) -> Iterator[Coordinates]:
        """Yield the coefficients of consecutive levels."""
        level_count, means = len(self.level_scales), self.schur.means
        inverse = self.schur.pad_rows(-self.inverse)
        for span in split_range(level_count, max(1, _BLOCK_VALUES // len(inverse))):
            if self.precision is Precision.DOUBLE_DOUBLE:
                others = to_float64(means.select_rows(span).multiply(inverse))
            else:
                others = means.to_float64()[span] @ to_float64(inverse)
            scales, pointers = self.level_scales[span], np.arange(len(others) + 1)
            content = scales, span.start + pointers[:-1], pointers
            yield Coordinates(others, sparse.csr_array(content, (len(others), level_count)))

    def subtract_means(self, columns: RealArray, dummies: sparse.csr_array) -> RealArray:
        """Return f - Mᵀc for the rows f of `columns` and c of `dummies`."""
        size, means = self.blocks.size, self.schur.means
        if isinstance(columns, np.ndarray):
            product = dummies @ means.to_float64()
            return (
                columns
                - (product if isinstance(product, np.ndarray) else product.toarray())[:, :size]
            )
        centered, counts = columns.copy(), np.diff(dummies.indptr)
        for position in range(counts.max(initial=0)):
            rows = np.flatnonzero(counts > position)
            entries = dummies.indptr[rows] + position
            gathered = to_double_double(means.select_rows(dummies.indices[entries]).to_dense())
            centered[rows] = centered[rows] - gathered[:, :size] * dummies.data[entries, None]
        return centered

    def compute_coordinates(self, centered: RealArray, dummies: sparse.csr_array) -> Coordinates:
        """Return the coordinates of rows, from the result of `subtract_means`."""
        levels = replace_values(dummies, dummies.data * self.level_scales[dummies.indices])
        return Coordinates(to_float64(multiply_rows(centered, self.inverse)), levels)

    def compute_magnitudes(self, combinations: RealArray) -> Float64Array:
        """Return the norm of each shifted combination on the data, without cancellation."""
        norms = np.sqrt(self.blocks.others.diagonal[: self.blocks.size])
        return compute_row_norms(to_float64(combinations).T * norms)

    @cached_property
    def null_support(self) -> BoolArray:
        """(design columns, null columns): the reported coefficients in each null vector."""
        if not len(self.factor.null_columns):
            return np.zeros((len(self.schur.penalty), 0), bool)
        support: BoolArray = self._null_vectors[0]
        transform = self.schur.transform
        constants = transform.translate_coefficients(self._null_vectors[1], transform.unshifted)[0]
        tolerances = self.compute_null_tolerances(self.blocks.others.storage_epsilon)
        norm = self.other_coordinates.compute_norms()[0]
        support[0] = np.abs(to_float64(constants)) > norm * tolerances
        return support

    def compute_null_tolerances(self, storage_epsilon: Float64Array) -> Float64Array:
        """Bound the error of each null vector, for other variables with this `storage_epsilon`."""
        others = self.blocks.others
        epsilon = np.maximum(others.storage_epsilon, storage_epsilon)
        bound = rank.compute_rounding_error_bound(replace(others, storage_epsilon=epsilon))
        squares = to_float64(self._null_vectors[1]) ** 2
        errors = rank.compute_null_errors(squares, self.schur.error_squares, bound, np.inf)
        return np.asarray(NULL_MARGIN * np.sqrt(errors))

    @property
    def other_null_vectors(self) -> RealArray:
        """The null vectors' rows for the other design columns, under the moments' transform."""
        return self.schur.shift_combinations(self._null_vectors[1])

    def compute_null_values(self, centered: RealArray, dummies: sparse.csr_array) -> Float64Array:
        """Return the product of each row and each null vector, from `subtract_means`."""
        null = self.other_null_vectors
        own_entries = np.zeros((len(centered), null.shape[1]))
        levels = self.factor.dropped_levels
        own_entries[:, : len(levels)] = dummies[:, levels].toarray()
        return np.asarray(to_float64(multiply_rows(to_double_double(centered), null) + own_entries))

    @cached_property
    def _solved_inverse(self) -> RealArray:
        upper = self.factor.upper
        identity = match_precision(upper, np.eye(len(upper))[:, self.factor.is_kept])
        return self.schur.kernels.solve_triangular(upper, identity, False)

    @cached_property
    def _null_vectors(self) -> tuple[BoolArray, RealArray]:
        """Which entries of the null vectors are nonzero, and their rows for the other columns."""
        null = self.factor.compute_null_vectors()
        return null.hi != 0, null[self.blocks.other_columns]


def multiply_rows(rows: RealArray, right: RealArray) -> RealArray:
    """Return rows @ right, in the precision of `rows`."""
    if isinstance(rows, np.ndarray):
        return rows @ to_float64(right)
    return multiply_split(rows, to_double_double(right))
