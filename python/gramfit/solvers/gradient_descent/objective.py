"""The cost as a function of a point: the interface, and its implementation on the moments."""

from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import to_float64
from gramfit.core.solution import Solution
from gramfit.core.types import BoolArray, Float64Array
from gramfit.design.protocol import ColumnStatistics
from gramfit.solvers.gradient_descent.coordinates import ROUNDING_ERROR, StandardizedCoordinates
from gramfit.solvers.gradient_descent.curvature import Curvature, estimate_curvature
from gramfit.solvers.gradient_descent.reference import Distance, ReferenceSolution
from gramfit.solvers.rank import DOUBLE_DOUBLE_PIVOT_TOLERANCE

_MAX_BATCH_PRODUCTS = 1 << 24  # multiplications between two checks of the stopping criteria
_MAX_BATCH_VALUES = 1 << 15


class IterateBatch(NamedTuple):
    """Consecutive points of a descent, with ∇J and J at each."""

    points: Float64Array
    gradients: Float64Array
    costs: Float64Array


class Objective(ABC):
    """J and its derivatives in `coordinates`."""

    coordinates: StandardizedCoordinates
    reference: ReferenceSolution
    max_batch_size = 1

    @cached_property
    def curvature(self) -> Curvature:
        return estimate_curvature(self.multiply_hessian, self.coordinates.hessian_diagonal)

    @abstractmethod
    def multiply_hessian(self, vector: Float64Array) -> Float64Array: ...

    @abstractmethod
    def compute_iterates(self, point: Float64Array, rate: float, count: int) -> IterateBatch:
        """Return `count` iterates, of which the first is `point`."""

    def compute_distance(self, batch: IterateBatch, tolerance: float) -> Distance:
        """An error may be infinite where it is certain to exceed `tolerance`."""
        return self.reference.compute_distance(batch.points, batch.gradients)

    def make_solution(self, point: Float64Array, cost: Float64Array, converged: bool) -> Solution:
        """Return the model at `point`. The caller replaces its metrics."""
        return self.reference.make_solution(point, converged)


class MomentObjective(Objective):
    """∇J = hessian·point - right_hand_side, so a step costs the same for any number of rows."""

    def __init__(
        self, exact: Solution, coordinates: StandardizedCoordinates, covariance: Float64Array
    ) -> None:
        self.coordinates, self.reference = coordinates, ReferenceSolution(exact, coordinates)
        statistics, transform = coordinates.statistics, coordinates.transform
        size, penalty = transform.design_column_count, coordinates.penalty
        scale, offset = coordinates.scale[:, None], coordinates.offset[:, None]
        unscaled = covariance[:, :size] + offset * offset.T + np.diag(penalty)
        self.hessian = unscaled / scale / scale.T
        self.right_hand_side = (covariance[:, size:] + offset * statistics.target_mean) / scale
        if exact.redundant:
            # Otherwise rounding errors would leave a constant gradient along the null space.
            self.right_hand_side = self.hessian @ self.reference.point
        norm_exponent = transform.target_exponent + transform.weight_exponent // 2
        squares = np.ldexp(exact.metrics.residual_norm, -norm_exponent) ** 2
        penalty_cost = penalty @ self.reference.coefficients**2
        self.min_cost = (squares / statistics.total_weight + penalty_cost) / 2
        self.target_square = statistics.target_variance + statistics.target_mean**2
        value_count = min(_MAX_BATCH_PRODUCTS // size, _MAX_BATCH_VALUES)
        self.max_batch_size = max(1, value_count // self.right_hand_side.size)

    def multiply_hessian(self, vector: Float64Array) -> Float64Array:
        return self.hessian @ vector

    def compute_iterates(self, point: Float64Array, rate: float, count: int) -> IterateBatch:
        points, gradients = np.empty((2, count, *point.shape))
        multiply_hessian, right_hand_side = self.hessian.dot, self.right_hand_side
        for k in range(count):
            points[k] = point
            gradients[k] = gradient = multiply_hessian(point) - right_hand_side
            point = point - rate * gradient
        # Expand J about the minimum or about zero, whichever cancels less.
        from_minimum = self.reference.compute_errors(points) * gradients
        from_zero = points * (gradients - right_hand_side)
        sum_columns = partial(np.einsum, "kft->kt")
        costs = np.where(
            sum_columns(np.abs(from_minimum)) > self.target_square + sum_columns(np.abs(from_zero)),
            (self.target_square + sum_columns(from_zero)) / 2,
            self.min_cost + np.abs(sum_columns(from_minimum)) / 2,
        )
        return IterateBatch(points, gradients, costs)


def compute_covariance(exact: Solution, intercept: bool) -> tuple[ColumnStatistics, Float64Array]:
    """Return statistics of the unshifted columns, and their covariance with columns and targets."""
    moments = exact.moments
    assert moments is not None
    transform, size = moments.transform, moments.transform.design_column_count
    sums, weight = moments.products[:1], moments.total_weight
    # Center first: the constant then drops out, and undoing the shift cancels no offset.
    means = sums / moments.products[0, 0]
    covariance = to_float64(moments.products - sums.T[:size] * means) / weight
    mean_square, means = moments.diagonal[:size] / weight, to_float64(means)[0]
    is_constant = covariance.diagonal() <= DOUBLE_DOUBLE_PIVOT_TOLERANCE * mean_square
    is_constant[0] = True
    covariance[is_constant] = covariance[:, np.flatnonzero(is_constant)] = 0.0
    shifted_variance = covariance.diagonal().copy()
    offset = transform.compute_offset(transform.unshifted).hi
    covariance = transform.translate_monomials(covariance, offset)
    covariance[:, :size] = transform.translate_monomials(covariance[:, :size].T, offset)
    is_constant, mean = find_canceled_terms(
        transform, means[:size], shifted_variance, covariance.diagonal(), ROUNDING_ERROR
    )
    # A term that varies only by its storage rounding must not be scaled up to unit variance.
    if intercept and exact.null_vectors is not None:
        is_single_term = np.count_nonzero(exact.null_vectors[1:], axis=0) == 1
        is_constant[1 + np.array(exact.redundant, np.int64)[is_single_term]] = True
    covariance[is_constant] = covariance[:, np.flatnonzero(is_constant)] = 0.0
    columns = mean, covariance.diagonal().copy()
    target_mean = means[size:] + offset[transform.terms.n_variables :]
    targets = target_mean, moments.compute_total_squares(True) / weight
    statistics = ColumnStatistics(transform.unshifted, weight, moments.n_rows, *columns, *targets)
    return statistics, covariance


def find_canceled_terms(
    transform: ColumnTransform,
    shifted_mean: Float64Array,
    shifted_variance: Float64Array,
    variance: Float64Array,
    tolerance: float,
) -> tuple[BoolArray, Float64Array]:
    """Return where the unshifted `variance` is only rounding error, and the unshifted means.

    The product of two disjoint indicators is zero, but its expansion in shifted monomials leaves
    rounding errors. Scaled to unit variance, they would make the Hessian indefinite.
    """
    offset = transform.compute_offset(transform.unshifted).hi
    mean = transform.translate_monomials(shifted_mean[:, None], offset)[:, 0]
    summands = np.column_stack([np.sqrt(shifted_variance), np.abs(shifted_mean)])
    deviation_bound, mean_bound = transform.translate_monomials(summands, np.abs(offset)).T
    is_constant = variance <= tolerance * deviation_bound**2
    mean[is_constant & (np.abs(mean) <= ROUNDING_ERROR * (mean_bound + deviation_bound))] = 0.0
    return is_constant, mean
