"""The centered, scaled design columns in which steps are taken."""

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.penalty import Penalty
from gramfit.core.solution import FitMetrics
from gramfit.core.types import Float64Array
from gramfit.design.protocol import ColumnStatistics
from gramfit.solvers.gradient_descent.settings import GradientDescent

ROUNDING_ERROR = 2.0**-48  # of a float64 sum, relative to its summands


def convert_column_range(
    column_range: tuple[Float64Array, Float64Array] | None, transform: ColumnTransform
) -> Float64Array | None:
    """Return `column_range`, which is under `transform`, as `Solution.column_range` holds it."""
    return None if column_range is None else np.ldexp(column_range, transform.design_exponent)


class StandardizedCoordinates:
    """A point holds the coefficients of (f - center) / scale, as (design columns, targets).

    `statistics` describes the unshifted columns f. `column_range` is for scaling="range".
    """

    def __init__(
        self,
        intercept: bool,
        penalty: Penalty,
        settings: GradientDescent,
        statistics: ColumnStatistics,
        column_range: tuple[Float64Array, Float64Array] | None,
    ) -> None:
        self.statistics, self.transform = statistics, statistics.transform
        self.intercept, self.column_range = intercept, column_range
        is_centered = self.intercept and settings.scaling is not None
        self.center = np.append(0.0, statistics.mean[1:] * is_centered)
        self.offset = statistics.mean - self.center  # the mean of each column after centering
        self.offset[0] = self.intercept
        diagonal = penalty.compute_gram_diagonal(self.transform)
        self.penalty = diagonal / statistics.total_weight
        mean_square = statistics.variance + self.offset**2

        scale = np.sqrt(mean_square)
        if column_range is not None:
            minimum, maximum = column_range
            if not is_centered:
                minimum, maximum = np.minimum(minimum, 0.0), np.maximum(maximum, 0.0)
            scale = np.where((scale > 0) & (maximum > minimum), maximum - minimum, scale)
        if settings.fixed_rate is None:
            # Otherwise the ridge on a column in small units would force a tiny rate on all.
            scale = np.sqrt(scale**2 + self.penalty)
        scale[scale == 0] = scale[0] = 1.0
        if settings.scaling is None:
            scale = np.ldexp(1.0, -self.transform.design_exponent)
        self.scale = scale
        self.hessian_diagonal = (mean_square + self.penalty) / scale / scale
        if not np.isfinite(self.hessian_diagonal).all():
            raise ValueError(
                "The terms are too large for descent without scaling. Use the default scaling."
            )
        # The unit of errors: the standard deviation of y, or its magnitude if it is constant.
        mean, variance = statistics.target_mean, statistics.target_variance
        magnitude = np.where(mean != 0, np.abs(mean), 1.0)
        self.target_scale = np.where(variance > 0, np.sqrt(variance), magnitude)

    def to_point(self, coefficients: Float64Array) -> Float64Array:
        """Convert `coefficients` of the unshifted columns."""
        point = coefficients * self.scale[:, None]
        point[0] += self.center @ coefficients
        return point

    def to_coefficients(self, points: Float64Array) -> Float64Array:
        """Invert `to_point`, for one point or a stack of them."""
        coefficients = points / self.scale[:, None]
        coefficients[..., 0, :] -= np.einsum("f,...ft->...t", self.center, coefficients)
        return coefficients

    def to_theta(self, points: Float64Array) -> Float64Array:
        """Convert `points` to coefficients in the data's units."""
        return np.ldexp(self.to_coefficients(points), self.transform.theta_exponent)

    def compute_rounding_error(self, point: Float64Array) -> Float64Array:
        """Return the float64 rounding error of the fitted values near `point`."""
        return ROUNDING_ERROR * np.sqrt(self.hessian_diagonal @ point**2)

    def compute_metrics(self, point: Float64Array, cost: Float64Array) -> FitMetrics:
        statistics, weight = self.statistics, self.statistics.total_weight
        penalty = self.penalty @ (point / self.scale[:, None]) ** 2
        total = statistics.target_variance + (0.0 if self.intercept else statistics.target_mean**2)
        return FitMetrics.from_sums(
            self.transform, weight, (2 * cost - penalty) * weight, total * weight, penalty * weight
        )
