"""The interface between solvers and the storage of X."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.level_codes import LevelCodes
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.solution import Solution
from gramfit.core.threads import ThreadPool
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.design.column_reader import ColumnReader
from gramfit.design.shifts import Targets
from gramfit.inputs.dataset import Dataset
from gramfit.kernels.protocol import ResidualSums


class ColumnStatistics(NamedTuple):
    """Weighted means and variances over the active rows, under `transform`."""

    transform: ColumnTransform
    total_weight: float
    row_count: int
    mean: Float64Array  # (design columns,), with 1 for the constant
    variance: Float64Array  # divided by total_weight
    target_mean: Float64Array
    target_variance: Float64Array

    def compute_data_mean(self) -> Float64Array:
        """Return the mean of each variable in the data's units."""
        count = self.transform.terms.n_variables
        shift, exponent = self.transform.shift[:count], self.transform.exponent[:count]
        return shift + np.ldexp(self.mean[1 : 1 + count], exponent)


class DesignMatrix(Protocol):
    """The design columns f = [1, terms] of the rows in `dataset`, with their targets and weights.

    DenseDesign implements every method for any Dataset. Another storage format subclasses it, and
    overrides the methods that it can do faster.

    A `transform` argument has no shifts, or those of `compute_column_statistics`. `coefficients`
    has shape (design columns, targets), and r = f·coefficients - y.
    """

    dataset: Dataset
    terms: PolynomialTerms
    is_sparse: bool  # whether a pass costs far less than rows × terms
    has_fast_moments: bool  # whether the moments cost far less than rows × terms²

    def estimate_pass_cost(self) -> int:
        """Return the time of one gradient, in units of one value read by the dense kernel."""

    def compute_moments(self, precision: Precision) -> MomentMatrix:
        """Return the moments in at least `precision`. Raise ValueError if no row is active."""

    def accumulate_moments(
        self, precision: Precision, total: MomentMatrix | None
    ) -> MomentMatrix | None:
        """Return `total` plus these moments, or None if there is still no active row."""

    def compute_predictions(self, solution: Solution) -> Float64Array:
        """Return an array of shape (rows, targets), with NaN in the rows that are dropped."""

    def compute_column_statistics(self, centered: bool = True) -> ColumnStatistics:
        """Choose a transform, with shifts only if `centered`, and return statistics under it."""

    def compute_column_range(self, transform: ColumnTransform) -> tuple[Float64Array, Float64Array]:
        """Return the minimum and maximum of each design column under `transform.unshifted`."""

    def compute_cost(
        self, coefficients: Float64Array, transform: ColumnTransform
    ) -> tuple[Float64Array, float]:
        """Return Σ w r² for each target, and Σ w."""

    def compute_cost_and_gradient(
        self,
        coefficients: RealArray,
        transform: ColumnTransform,
        *,
        with_targets: bool = True,
        pool: ThreadPool | None = None,
    ) -> ResidualSums:
        """Return Σ w r², Σ w f r and Σ w, computed in the precision of `coefficients`.

        With `with_targets=False`, y is 0 and `coefficients` may have any number of columns.
        `pool` is for implementations that do not run on the kernels' threads.
        """

    def sum_design_columns(
        self, transform: ColumnTransform, codes: Sequence[LevelCodes], precision: Precision
    ) -> list[RealArray]:
        """Return Σ w f in each level of each of `codes`, as (levels, design columns).

        The weights may be negative, and values are not validated.
        """

    def compute_gram_matrix(
        self, term_indices: Int64Array, transform: ColumnTransform, center: Float64Array
    ) -> Float64Array:
        """Return Σ w (f - center)(f - center)ᵀ for some terms. `center` is their mean, or 0."""

    def find_one_hot_groups(self, transform: ColumnTransform) -> list[slice]:
        """Return ranges of terms that sum to 1 in every row, as far as they are cheap to find."""

    def make_column_reader(self, centered: bool) -> tuple[ColumnReader, Targets]:
        """Return the variables by column, and the targets. Both are shifted only if `centered`."""
