"""The cost as a function of a point, from one pass over the rows per step."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array
from gramfit.solvers.gradient_descent.coordinates import StandardizedCoordinates
from gramfit.solvers.gradient_descent.objective import IterateBatch, Objective, find_canceled_terms
from gramfit.solvers.gradient_descent.reference import Distance, ReferenceSolution
from gramfit.solvers.gradient_descent.settings import GradientDescent
from gramfit.solvers.problem import MemoryProblem
from gramfit.solvers.rank import DOUBLE_DOUBLE_PIVOT_TOLERANCE, ROUNDING_ERROR_FACTOR
from gramfit.solvers.row_checks import confirm_constant_terms


class SampleObjective(Objective):
    """Reads the rows under a shifted transform whatever the model, so X is never copied."""

    def __init__(
        self, problem: MemoryProblem, settings: GradientDescent, solve: Callable[[], Solution]
    ) -> None:
        self.design, self.solve_exactly, terms = problem.design, solve, problem.terms
        shifted = self.design.compute_column_statistics()
        self.transform = transform = shifted.transform
        self.offset = transform.compute_offset(transform.unshifted).hi
        self.target_shift = self.offset[terms.n_variables :]
        variance = shifted.variance
        if terms.degree > 1:
            variance = self.design.compute_column_statistics(centered=False).variance
        is_constant, mean = find_canceled_terms(
            transform, shifted.mean, shifted.variance, variance, DOUBLE_DOUBLE_PIVOT_TOLERANCE
        )
        if problem.options.intercept and not problem.penalty.l2.any():
            # A term that varies only by its storage rounding must not be scaled up.
            epsilon = ROUNDING_ERROR_FACTOR * problem.dataset.storage_epsilon[terms.recurrence[1]]
            candidates = ~is_constant[1:] & (variance[1:] <= (epsilon * mean[1:]) ** 2)
            is_constant[1:] |= confirm_constant_terms(problem, transform, candidates)
        self.is_varying = ~is_constant[:, None]
        statistics = shifted._replace(
            transform=transform.unshifted,
            mean=mean,
            variance=variance * ~is_constant,
            target_mean=shifted.target_mean + self.target_shift,
        )
        column_range = None
        if settings.scaling == "range":
            column_range = self.design.compute_column_range(transform)
        self.coordinates = StandardizedCoordinates(
            problem.options.intercept, problem.penalty, settings, statistics, column_range
        )
        # The centered columns at the shift, without forming the large means that would cancel.
        mean = transform.translate_monomials(np.append(0.0, shifted.mean[1:])[:, None], self.offset)
        self.values_at_shift = self.coordinates.offset - mean[:, 0] * ~is_constant

    @cached_property
    def reference(self) -> ReferenceSolution:  # type: ignore[override]
        """Computed only once the gradient is small."""
        return ReferenceSolution(self.solve_exactly(), self.coordinates)

    def multiply_hessian(self, vector: Float64Array) -> Float64Array:
        return self._compute_gradient_and_cost(vector[:, None], False)[0][:, 0]

    def compute_iterates(self, point: Float64Array, rate: float, count: int) -> IterateBatch:
        gradient, cost = self._compute_gradient_and_cost(point, True)
        return IterateBatch(point[None], gradient[None], cost[None])

    def compute_distance(self, batch: IterateBatch, tolerance: float) -> Distance:
        # By Cauchy-Schwarz, gradient² / diagonal is a lower bound on the fitted values' error².
        coordinates = self.coordinates
        rounding_error = coordinates.compute_rounding_error(batch.points[0])
        max_error = 2 * (tolerance * coordinates.target_scale + rounding_error)
        if (batch.gradients[0] ** 2 > coordinates.hessian_diagonal[:, None] * max_error**2).any():
            return Distance(np.full(1, np.inf), np.full(1, np.nan), np.full(1, np.nan))
        return super().compute_distance(batch, tolerance)

    def make_solution(self, point: Float64Array, cost: Float64Array, converged: bool) -> Solution:
        if converged:
            return super().make_solution(point, cost, converged)
        coordinates, shifted = self.coordinates, self._to_shifted(point, True)
        theta, metrics = coordinates.to_theta(point), coordinates.compute_metrics(point, cost)
        return Solution(theta, self.transform, shifted, metrics, coordinates.statistics.row_count)

    def _to_shifted(self, point: Float64Array, with_targets: bool) -> Float64Array:
        """Convert `point` to coefficients under `self.transform`."""
        transform, coefficients = self.transform, point / self.coordinates.scale[:, None]
        shifted = coefficients * self.is_varying
        if transform.terms.degree > 1:
            shifted = transform.unshifted.translate_coefficients(shifted, transform)
        shifted[0] = self.values_at_shift @ coefficients
        if with_targets:
            shifted[0] -= self.target_shift
        return shifted

    def _compute_gradient_and_cost(
        self, point: Float64Array, with_targets: bool
    ) -> tuple[Float64Array, Float64Array]:
        """Without the targets, the gradient is the Hessian times `point`."""
        coordinates, transform = self.coordinates, self.transform
        squares, sums, _ = self.design.compute_cost_and_gradient(
            self._to_shifted(point, with_targets), transform, with_targets=with_targets
        )
        residual_sum, sums[0] = sums[0].copy(), 0.0
        if transform.terms.degree > 1:
            sums = transform.translate_monomials(sums, self.offset)
        sums = sums * self.is_varying + self.values_at_shift[:, None] * residual_sum
        scale, weight = coordinates.scale[:, None], coordinates.statistics.total_weight
        penalty_gradient = coordinates.penalty[:, None] * (point / scale)
        cost = (squares / weight + (penalty_gradient * (point / scale)).sum(axis=0)) / 2
        return (sums / weight + penalty_gradient) / scale, cost
