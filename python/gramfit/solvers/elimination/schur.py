"""The Schur complement that is left after the dummies of one column are eliminated.

For the level sums s, the level weights d and the dummies' penalties λ, it is G - Σ s sᵀ / (d + λ).
A level without a coefficient has λ = ∞: the baseline, and each redundant dummy.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import match_precision, sqrt, to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import BoolArray, Float64Array, RealArray
from gramfit.design.block_moments import BlockMoments
from gramfit.design.level_matrix import LevelMatrix
from gramfit.kernels.protocol import Kernels
from gramfit.solvers import rank


@dataclass(frozen=True, eq=False)
class SchurComplement:
    """The least-squares problem of `blocks.others`, with the dummies' coefficients optimized out.

    Attributes:
        penalty: What is added to the Gram diagonal for each design column of the whole model.
        intercept: Whether the constant has a coefficient. If not, the columns are unshifted.
    """

    blocks: BlockMoments
    penalty: Float64Array
    intercept: bool
    kernels: Kernels
    threads: int | None

    @property
    def transform(self) -> ColumnTransform:
        """The transform of `moments`, of `gram` and of coefficients."""
        shifted = self.blocks.others.transform
        return shifted if self.intercept else shifted.unshifted

    @cached_property
    def level_penalty(self) -> Float64Array:
        return np.asarray(self.blocks.get_level_rows(self.penalty, np.inf))

    @cached_property
    def other_penalty(self) -> Float64Array:
        return self.penalty[self.blocks.other_columns]

    @cached_property
    def is_eliminated(self) -> BoolArray:
        """Whether each level has a coefficient."""
        return self.level_penalty < np.inf

    @cached_property
    def inverse_pivots(self) -> RealArray:
        """1 / (d + λ) for each level."""
        weights, is_eliminated = self.blocks.weights, self.is_eliminated
        pivots = weights + np.where(is_eliminated, self.level_penalty, 1.0)
        return match_precision(weights, is_eliminated * 1.0) / pivots

    @cached_property
    def means(self) -> LevelMatrix:
        """s / (d + λ): the coefficient of each dummy in the regression of each other column."""
        return self.blocks.sums.scale_rows(self.inverse_pivots)

    @cached_property
    def shifted_moments(self) -> MomentMatrix:
        others, size = self.blocks.others, self.blocks.size
        scaled = self.blocks.sums.scale_rows(sqrt(self.inverse_pivots))
        products, squares = scaled.compute_products(size, self.kernels, self.threads)
        products, constant_row = others.products - products, self._compute_constant_row()
        products[0], products[:, 0] = constant_row, constant_row[:size]
        return replace(others, products=products, squares=others.squares - squares, witness=None)

    @cached_property
    def moments(self) -> MomentMatrix:
        return self.shifted_moments.apply_transform(self.transform)

    @cached_property
    def gram(self) -> RealArray:
        gram, penalty = self.moments.gram, self.other_penalty
        return gram + np.diag(penalty) if penalty.any() else gram

    @cached_property
    def error_norms(self) -> Float64Array:
        """The norms to which the errors of `moments` are relative: those before elimination."""
        others = self.blocks.others
        norms = np.sqrt(others.diagonal[: self.blocks.size, None])
        norms[0] = np.sqrt(self.shifted_moments.total_weight)
        if not self.intercept:
            offset = np.abs(others.transform.compute_offset(self.transform).hi)
            norms = others.transform.translate_monomials(norms, offset)
        return norms[:, 0]

    @cached_property
    def error_squares(self) -> Float64Array:
        return self.error_norms**2 + self.other_penalty

    @cached_property
    def rounding_error_bound(self) -> Float64Array:
        return rank.compute_rounding_error_bound(self.blocks.others)

    def factorize(self) -> RealArray:
        """Return the factor of the double-double `gram`, with zero rows for dependent columns."""
        resolution = rank.DOUBLE_DOUBLE_PIVOT_TOLERANCE * self.error_squares
        margin, tolerance = self.rounding_error_bound + np.diag(resolution), 0.0 * resolution
        tolerance[0] = 0.0 if self.intercept else np.inf
        return rank.factorize_rank_revealing(
            self.gram, margin, tolerance, self.kernels, self.threads
        )

    def exclude_empty_levels(self) -> SchurComplement:
        """Apply `exclude_levels` to those with neither rows nor a penalty."""
        return self.exclude_levels(to_float64(self.blocks.weights) + self.level_penalty == 0)

    def exclude_levels(self, is_excluded: BoolArray) -> SchurComplement:
        """Return the complement of the model in which these levels have no coefficient."""
        if not is_excluded.any():
            return self
        penalty = self.penalty.copy()
        penalty[self.blocks.dummy_columns][is_excluded[self.blocks.dummy_levels]] = np.inf
        return replace(self, penalty=penalty)

    def shift_combinations(self, combinations: RealArray) -> RealArray:
        """Re-express `combinations` of the other design columns under the transform of the sums."""
        if self.intercept:
            return combinations
        return self.transform.translate_coefficients(combinations, self.blocks.others.transform)

    def compute_level_means(self, combinations: RealArray) -> RealArray:
        """Return `means` of each of the `combinations` of the other design columns."""
        padded = self.pad_rows(self.shift_combinations(combinations))
        return self.means.multiply(padded)

    def back_substitute(self, shifted_coefficients: RealArray) -> RealArray:
        """Return each level's coefficients, given the others' under the transform of the sums."""
        residual = self.pad_rows(-shifted_coefficients)
        residual[self.blocks.size :] = np.eye(self.transform.n_targets)
        return self.blocks.sums.multiply(residual) * self.inverse_pivots[:, None]

    def pad_rows(self, rows: RealArray) -> RealArray:
        """Append a row of zeros for each target."""
        shape = len(rows) + self.transform.n_targets, rows.shape[1]
        padded = match_precision(rows, np.zeros(shape))
        padded[: len(rows)] = rows
        return padded

    def _compute_constant_row(self) -> RealArray:
        """Return Σ s λ / (d + λ), which G - Σ s d / (d + λ) would lose to cancellation."""
        weights, penalty, sums = self.blocks.weights, self.level_penalty, self.blocks.sums
        levels = np.flatnonzero((penalty > 0) & (to_float64(weights) > 0))
        if len(levels) <= 1 and not self.is_eliminated[levels].any():
            row = sums.select_rows(levels).to_dense()
            return row[0] if len(levels) else match_precision(row, np.zeros(row.shape[1]))
        is_finite = self.is_eliminated[levels]
        shares = self.inverse_pivots[levels] * np.where(is_finite, penalty[levels], 0.0)
        factors = sqrt((shares + (1.0 - is_finite)) / weights[levels])
        scaled = sums.select_rows(levels).scale_rows(factors)
        return scaled.compute_products(1, self.kernels, self.threads)[0][0]
