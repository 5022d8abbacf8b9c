"""The redundant terms of a model whose dummies are eliminated, and their null vectors.

Elimination takes the dummies first, but of a dependent set the later term is the redundant one. So
the null vectors of the Schur complement first show which dummies are redundant. Without those, a
second complement has the dependent columns that a factorization in the order of the terms has.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gramfit.core.double_double import DoubleDouble, to_double_double, to_float64
from gramfit.core.types import BoolArray, Float64Array, Int64Array, RealArray
from gramfit.solvers import rank
from gramfit.solvers.elimination.schur import SchurComplement

MAX_NULL_SPACE_VALUES = 1 << 25  # terms × redundant terms: 0.5 GB in double-double


class EliminationError(ValueError):
    """Only the dense normal equation could solve the problem. The message gives a remedy."""


@dataclass(frozen=True, eq=False)
class BlockFactor:
    """The Cholesky factor `upper` of `schur.gram`."""

    schur: SchurComplement
    upper: RealArray

    @cached_property
    def is_kept(self) -> BoolArray:
        """Whether each of the other design columns has a pivot."""
        return np.asarray(to_float64(self.upper).diagonal() != 0)

    @cached_property
    def dropped_others(self) -> Int64Array:
        return rank.get_dropped_columns(self.upper)

    @cached_property
    def dropped_levels(self) -> Int64Array:
        """The levels of the redundant dummies that are not zero."""
        blocks = self.schur.blocks
        is_dropped = ~self.schur.is_eliminated & (to_float64(blocks.weights) > 0)
        is_dropped[: blocks.dummy_levels.start] = False
        return np.flatnonzero(is_dropped)

    @cached_property
    def redundant_columns(self) -> Int64Array:
        """The design columns of all the redundant terms, in ascending order."""
        is_dropped = ~self.is_kept
        is_dropped[0] = False
        return np.flatnonzero(self.schur.blocks.join_rows(is_dropped, ~self.schur.is_eliminated))

    @cached_property
    def null_columns(self) -> Int64Array:
        """The design columns of `dropped_levels`, and then those of `dropped_others`."""
        blocks = self.schur.blocks
        offset = blocks.dummy_columns.start - blocks.dummy_levels.start
        return np.append(offset + self.dropped_levels, blocks.other_columns[self.dropped_others])

    def solve(self, right_hand_side: RealArray) -> RealArray:
        return rank.solve_cholesky(self.upper, right_hand_side, self.schur.kernels)

    def compute_null_vectors(self) -> DoubleDouble:
        """Return a null vector for each of `null_columns`.

        The vectors have a row for each design column, under the shifts of `schur.transform`.
        """
        schur, blocks, count = self.schur, self.schur.blocks, len(self.dropped_levels)
        _check_null_space_size(schur, len(self.null_columns))
        null = to_double_double(np.zeros((blocks.size, len(self.null_columns))))
        null[:, count:] = rank.regress_columns(self.upper, self.dropped_others, schur.kernels)
        residuals = np.zeros(len(self.null_columns))
        residuals[count:] = rank.compute_column_residuals(
            schur.gram, self.upper, self.dropped_others
        )
        if count:
            sums = blocks.sums.select_rows(self.dropped_levels).to_dense()[:, : blocks.size].T
            shifted = blocks.others.transform
            sums = shifted.translate_monomials(sums, shifted.compute_offset(schur.transform))
            null[:, :count] = -self.solve(sums)
            residual = blocks.weights[self.dropped_levels] + (sums * null[:, :count]).sum(0)
            residuals[:count] = np.maximum(to_float64(residual), 0.0)
        level_rows, errors = _extend_null_vectors(schur, null, residuals)
        is_negligible = null.hi**2 * schur.error_squares[:, None] <= errors**2
        is_negligible[0] = False
        null[is_negligible] = 0.0
        null = to_double_double(blocks.join_rows(null, level_rows))
        null[self.null_columns, np.arange(len(self.null_columns))] = 1.0
        return null

    def find_inexact_relations(self) -> Int64Array:
        """Return the `dropped_others` whose residuals the moments resolve."""
        schur, dropped = self.schur, self.dropped_others
        relations = to_float64(rank.regress_columns(self.upper, dropped, schur.kernels))
        resolution = rank.DOUBLE_DOUBLE_PIVOT_TOLERANCE * schur.error_squares @ relations**2
        return dropped[rank.compute_column_residuals(schur.gram, self.upper, dropped) > resolution]


def factorize_dummies_first(schur: SchurComplement) -> BlockFactor:
    """Factorize the double-double `schur`, without the dummies that are redundant by their sums."""
    blocks, schur = schur.blocks, schur.exclude_empty_levels()
    if schur.intercept and not blocks.has_baseline_rows and not schur.penalty[1:].all():
        # The dummies that have no penalty cover all the rows: the last one completes the constant.
        levels = np.flatnonzero(to_float64(blocks.weights))
        if not schur.level_penalty[levels].any():
            schur = schur.exclude_levels(np.arange(len(blocks.weights)) == levels[-1])
    return BlockFactor(schur, schur.factorize())


def restore_term_order(factor: BlockFactor) -> BlockFactor:
    """Return the factor in which each dropped term is a combination of earlier ones."""
    schur, upper, blocks = factor.schur, factor.upper, factor.schur.blocks
    columns = factor.dropped_others[factor.dropped_others < blocks.dummy_columns.start]
    if not len(columns):
        return factor
    _check_null_space_size(schur, len(columns))
    null = rank.regress_columns(upper, columns, schur.kernels)
    residuals = rank.compute_column_residuals(schur.gram, upper, columns)
    level_rows, errors = _extend_null_vectors(schur, null, residuals)
    is_redundant = _find_last_pivots(level_rows.T.copy(), errors, _compute_error_scales(schur))
    if not is_redundant.any():
        return factor
    schur = schur.exclude_levels(is_redundant)
    return BlockFactor(schur, schur.factorize())


def _extend_null_vectors(
    schur: SchurComplement, null: RealArray, residuals: Float64Array
) -> tuple[DoubleDouble, Float64Array]:
    """Return the entries of the levels for `null`, and the error of each vector's norm."""
    squares, bound = to_float64(null) ** 2, schur.rounding_error_bound
    errors = np.sqrt(rank.compute_null_errors(squares, schur.error_squares, bound, residuals))
    level_rows = to_double_double(-schur.compute_level_means(null))
    level_rows[np.abs(level_rows.hi) <= np.outer(_compute_error_scales(schur), errors)] = 0.0
    return level_rows, errors


def _compute_error_scales(schur: SchurComplement) -> Float64Array:
    """Return the error of each level's entry in a null vector whose norm has an error of 1."""
    scales = np.sqrt(to_float64(schur.inverse_pivots))
    if schur.intercept:  # each dummy's entry is relative to that of the constant
        scales = scales + 1 / schur.error_norms[0]
    return np.asarray(scales)


def _find_last_pivots(
    vectors: DoubleDouble, errors: Float64Array, error_scales: Float64Array
) -> BoolArray:
    """Reduce `vectors`, (count, levels), to echelon form from the end. Return the pivot levels."""
    is_pivot = np.zeros(vectors.shape[1], bool)

    def find_last_entry(index: int) -> int:
        return int(np.flatnonzero(vectors.hi[index]).max(initial=-1))

    last_entries = np.array([find_last_entry(index) for index in range(len(vectors))])
    while (level := last_entries.max()) >= 0:
        tied = np.flatnonzero(last_entries == level)
        pivot = tied[(np.abs(vectors.hi[tied, level]) / errors[tied]).argmax()]
        support = np.flatnonzero(vectors.hi[pivot])
        is_pivot[level], last_entries[pivot] = True, -1
        for index in tied[tied != pivot]:
            multiple = vectors[index, level] / vectors[pivot, level]
            errors[index] += abs(multiple.hi) * errors[pivot]
            entries = vectors[index, support] - vectors[pivot, support] * multiple
            entries[np.abs(entries.hi) <= error_scales[support] * errors[index]] = 0.0
            entries[-1] = 0.0
            vectors[index, support] = entries
            last_entries[index] = find_last_entry(index)
    return is_pivot


def _check_null_space_size(schur: SchurComplement, count: int) -> None:
    term_count = schur.blocks.transform.terms.count
    if count * term_count > MAX_NULL_SPACE_VALUES:
        raise EliminationError(
            f"At least {count:,} of the {term_count:,} terms are redundant, and the limit for so "
            f"many terms is {MAX_NULL_SPACE_VALUES // term_count:,}. Remove the columns that are "
            "constant within the levels of another, or add a ridge."
        )
