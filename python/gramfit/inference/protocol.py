"""What summaries and intervals read, independent of how the normal equation was factorized."""

from typing import NamedTuple, Protocol

from gramfit.core.double_double import DoubleDouble
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import BoolArray, Float64Array, Int64Array
from gramfit.inputs.dataset import Dataset


class InferenceError(ValueError):
    """Standard errors are undefined for a solution. The message gives the cause and the remedy."""


class LevelCovariance(NamedTuple):
    """The part of a RobustCovariance for the whitened coordinates of eliminated dummies."""

    cross: Float64Array  # (targets, levels, coordinates): with the other coordinates
    variances: Float64Array  # (targets, levels)
    is_diagonal: bool  # whether different levels are uncorrelated; if not, that part is unknown
    unit_leverage_levels: Int64Array  # the level of each of `unit_leverage_rows`
    unit_leverage_entries: Float64Array  # and its coordinate there


class RobustCovariance(NamedTuple):
    """The whitened coefficients of target t have the covariance root[t].T @ root[t]."""

    kind: str  # "HC0" to "HC3", "cluster", "Newey-West" or "Driscoll-Kraay"
    root: Float64Array  # (targets, coordinates, coordinates), under the factor's transform
    unit_leverage_rows: Float64Array  # (rows, coordinates); HC2 and HC3 are undefined for them
    test_df: int  # of Student's t, and of the denominator of F
    cluster_count: int = 0  # the smallest, if there are several dimensions
    cluster_counts: tuple[int, ...] = ()  # by dimension, if there are several
    is_repaired: bool = False  # whether negative eigenvalues were set to 0
    lags: int | None = None
    time_step: str = ""  # the length of one lag, such as "3 months"
    gap_count: int = 0  # consecutive times that are more than one step apart
    levels: LevelCovariance | None = None


def validate_cluster_counts(counts: tuple[int, ...], names: tuple[str, ...]) -> int:
    """Return the smallest of `counts`, for the dimensions `names`. Raise ValueError if it is 1."""
    if (count := min(counts)) < 2:
        dimension = f" of {names[counts.index(count)]}" * (len(counts) > 1)
        raise ValueError(
            f"All active rows are in a single cluster{dimension}, but cluster-robust standard "
            'errors need at least 2. Pass finer clusters, or cov="HC3" and no clusters.'
        )
    return count


class Combinations(NamedTuple):
    """Linear combinations of theta, in the data's units.

    A combination is identified if its row of `null_values` is zero. If it is not, its estimates
    and roots have no meaning.
    """

    estimates: DoubleDouble  # (targets, rows)
    # (targets, rows, any): the covariance is roots[t] @ roots[t].T. A row is NaN where a robust
    # variance is undefined, or is zero up to rounding.
    roots: Float64Array
    null_values: Float64Array  # (rows, null vectors); linear in the weights, and 0 up to rounding


class Influence(NamedTuple):
    """One value for each row of a dataset, in the data's units. It is NaN for inactive rows."""

    residuals: Float64Array  # (rows, targets)
    leverage: Float64Array
    complements: Float64Array  # 1 - leverage, without cancellation, and 0 up to rounding


class WaldTest(NamedTuple):
    statistic: Float64Array  # F, for each target
    df: int  # of its numerator


class Inference(Protocol):
    """The sampling distribution of a solution's coefficients, in the data's units.

    A value that the data do not determine is NaN.
    """

    @property
    def moments(self) -> MomentMatrix:
        """Of the training rows. Callers read only the sums of the weights and the targets."""

    @property
    def test_df(self) -> int:
        """The degrees of freedom of Student's t, and of the denominator of F."""

    def find_unidentified(self) -> BoolArray:
        """Return which rows of theta the data do not identify."""

    def compute_standard_errors(self) -> Float64Array:
        """Return the standard errors of theta, as (targets, design columns)."""

    def compute_combinations(self, columns: Int64Array, weights: DoubleDouble) -> Combinations:
        """Return `weights` @ theta[columns], for distinct `columns`, or raise InferenceError.

        The weights may cancel the leading digits of theta and of its covariance.
        """

    def test_directly(self, columns: Int64Array) -> WaldTest | None:
        """Test that theta[columns] is 0, if that is possible without its covariance matrix."""

    def compute_influence(self, dataset: Dataset) -> Influence:
        """Return the influence of the training rows in `dataset`, or raise InferenceError."""

    def compute_mean_errors(self, dataset: Dataset) -> Float64Array:
        """Return the standard errors of the predictions for `dataset`, as (rows, targets)."""

    def compute_model_f(self) -> Float64Array:
        """Return the Wald F of each target against a constant if R² is centered, or else zero."""

    def compute_variance_inflation(self) -> Float64Array:
        """Return 1 / (1 - R²) of each design column on the others and a constant."""
