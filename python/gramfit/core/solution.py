"""What every solver returns."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gramfit.core.coded_layout import CodedMoments
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.huber import HuberScale
from gramfit.core.instruments import FirstStage, InstrumentStatistics
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.types import Float64Array, Int64Array, RealArray

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import
    from gramfit.core.effects import AbsorbedEffects

MAX_REPORTED_RELATIONS = 5  # null vectors that a warning prints; a solver need not find more
USE_NORMAL_SOLVER = 'Fit with solver="normal".'


class FitMetrics(NamedTuple):
    """How well a model fits, in the data's units, with one entry for each target."""

    cost: Float64Array  # J, with the ridge penalty
    r2: Float64Array  # see Solution.is_r2_centered; a solver centers it if there is an intercept
    residual_norm: Float64Array  # sqrt(Σ w r²)

    @classmethod
    def from_sums(
        cls,
        transform: ColumnTransform,
        weight: float,
        residual: Float64Array,
        total: Float64Array,
        penalty: Float64Array | float,
    ) -> FitMetrics:
        """Convert Σ w, Σ w r², the total sum of squares and the penalty, all under `transform`."""
        residual = np.maximum(residual, 0.0)
        with np.errstate(over="ignore"):
            cost = np.ldexp((residual + penalty) / (2 * weight), 2 * transform.target_exponent)
            norm = np.ldexp(
                np.sqrt(residual), transform.target_exponent + transform.weight_exponent // 2
            )
        return cls(cost, compute_r2(residual, total), norm)

    def scale_residual_norm(self, transform: ColumnTransform) -> Float64Array:
        """Return `residual_norm` in the units of `transform`."""
        exponent = transform.target_exponent + transform.weight_exponent // 2
        return np.ldexp(self.residual_norm, -exponent)


def compute_r2(residual: Float64Array, total: Float64Array) -> Float64Array:
    """Return 1 - residual / total for sums of squares, and 1 for a target with a total of 0."""
    return 1 - np.divide(residual, total, out=np.zeros(len(total)), where=total > 0)


class CholeskyFactor(NamedTuple):
    """Upper U with UᵀU = Gram matrix + ridge, under `transform`. Dropped columns have zero rows."""

    transform: ColumnTransform
    matrix: RealArray


class Elimination(NamedTuple):
    """The factorization in which the dummies of the largest categorical column are eliminated."""

    coded: CodedMoments
    penalty: Float64Array  # on the Gram diagonal, by design column; infinite for a redundant dummy
    upper: RealArray  # the Cholesky factor of the Schur complement of the other design columns


class History(NamedTuple):
    """The path of an iterative solver: cost[k] and theta[k] hold after steps[k] steps."""

    cost: Float64Array
    theta: Float64Array
    steps: Int64Array


@dataclass(frozen=True, eq=False)
class Solution:
    """The coefficients that a solver found, and what it learned about the problem."""

    theta: Float64Array  # (design columns, targets), in the data's units; row 0 is the intercept
    transform: ColumnTransform
    transformed_coefficients: Float64Array  # theta under `transform`, where sums do not cancel
    metrics: FitMetrics
    n_rows: int
    solver: str = "normal"
    rank: int | None = None  # without the intercept; None where the solver cannot know it
    redundant: tuple[int, ...] = ()  # indices of terms
    # (design columns, len(redundant)): thetas that predict zero, with 1 at their term
    null_vectors: Float64Array | None = None
    moments: MomentMatrix | None = None
    factor: CholeskyFactor | None = None
    elimination: Elimination | None = None  # in place of `moments` and `factor`
    converged: bool = True
    iterations: int = 0
    history: History | None = None
    learning_rate: float | None = None  # of gradient descent
    # (2, design columns): the minima and maxima, if gradient descent scaled by their difference
    column_range: Float64Array | None = None
    # With instruments, `moments` and `factor` are those of the second stage.
    first_stage: FirstStage | None = None  # a Fit does not keep it
    instrument_statistics: InstrumentStatistics | None = None
    # With the Huber loss, `moments`, R² and the residual norm are those of pseudo-observations.
    huber_scale: HuberScale | None = None
    # With absorbed effects, every other field describes the within-transformed rows.
    effects: AbsorbedEffects | None = None
    absorbed_rank: int = 0  # the parameters of `effects`
    nested_rank: int = 0  # those of them that the correction for clusters does not count
    # `finalize` sets the fields below. A solver may set `inference_error` for a cause of its own.
    residual_df: int = 0  # n_rows less the estimated parameters; at most 0 if they interpolate
    inference_error: str | None = None  # why standard errors are undefined, and the remedy
    is_r2_centered: bool = False  # whether the columns are known to span a constant
    dropped_row_count: int = 0  # rows with missing values; the pipeline sets it

    @property
    def r2(self) -> Float64Array:
        """Of the whole model, absorbed effects included."""
        return self.metrics.r2 if self.effects is None else self.effects.r2

    @property
    def has_constant(self) -> bool:
        """Whether the whole model is known to span a constant, so that `r2` is centered."""
        return self.is_r2_centered or self.effects is not None

    def finalize(self, options: FitOptions) -> Solution:
        """Return the solution with the fields that follow from `options`. It is idempotent."""
        rank = self.transform.terms.count if self.rank is None else self.rank
        residual_df = self.n_rows - rank - options.intercept - self.absorbed_rank
        return replace(
            self,
            residual_df=residual_df,
            inference_error=self.inference_error or self._get_inference_error(options, residual_df),
            is_r2_centered=self.is_r2_centered or options.intercept,
        )

    def _get_inference_error(self, options: FitOptions, residual_df: int) -> str | None:
        if options.lasso:
            return (
                "A lasso penalty selects the terms and biases their coefficients, so the usual "
                "formulas do not hold. Fit with lasso=0, on other rows if it chose the terms."
            )
        if options.ridge:
            return "A ridge penalty biases the coefficients. Fit with ridge=0."
        if options.positive:
            return "The constraint positive=True biases the coefficients. Fit without it."
        if not self.converged:
            return f"The solver did not converge. {USE_NORMAL_SOLVER}"
        is_matrix_free = self.moments is None and self.elimination is None
        if is_matrix_free and self.transform.terms.count >= self.n_rows:
            return "There are at least as many terms as rows. Fit fewer columns, or add rows."
        if is_matrix_free:
            return f"The solve was matrix-free, so XᵀX is not known. {USE_NORMAL_SOLVER}"
        if residual_df == self.n_rows:
            return "Every column is zero, so the data identify no coefficient."
        if residual_df <= 0:
            return "The fit interpolates the rows, which leaves no degree of freedom. Add rows."
        return None
