"""The normal equation of the centered terms, each scaled to unit norm."""

import numpy as np

from gramfit.core.double_double import DoubleDouble
from gramfit.core.threads import ThreadPool
from gramfit.core.types import Float64Array, RealArray
from gramfit.design.dense import evaluate_monomials
from gramfit.design.protocol import ColumnStatistics
from gramfit.solvers.problem import MemoryProblem
from gramfit.solvers.rank import DOUBLE_DOUBLE_PIVOT_TOLERANCE, ROUNDING_ERROR_FACTOR
from gramfit.solvers.row_checks import confirm_constant_terms

EPSILON = float(np.finfo(np.float64).eps)
PROBE_SEED = 0x6772616D  # not a small seed, from which the user's data may have been drawn
MAX_STEPS = 20_000
_MIN_STEP_LIMIT = 200
_STEPS_PER_TERM = 20  # exact arithmetic needs one, and rounding delays convergence


class NormalSystem:
    """A point holds a coefficient for each scaled term and target. The intercept follows from it.

    The diagonal is 1, so this scaling is the Jacobi preconditioner.
    """

    def __init__(self, problem: MemoryProblem, pool: ThreadPool | None) -> None:
        self.problem, self.design, self.pool = problem, problem.design, pool
        self.intercept, self.has_ridge = problem.options.intercept, bool(problem.penalty.l2.any())
        # Shift the columns only if the objective is translation invariant.
        is_invariant = self.intercept and not (self.has_ridge and problem.terms.degree > 1)
        self.statistics = statistics = self.design.compute_column_statistics(is_invariant)
        transform, weight, count = (
            statistics.transform,
            statistics.total_weight,
            problem.terms.count,
        )
        self.transform = transform
        self.max_steps = min(MAX_STEPS, _MIN_STEP_LIMIT + _STEPS_PER_TERM * count)
        mean, variance = statistics.mean[1:], statistics.variance[1:]
        self.center = mean * self.intercept
        self.target_center = statistics.target_mean * self.intercept
        squares = weight * (variance + (mean - self.center) ** 2)
        target_offset = statistics.target_mean - self.target_center
        self.total_squares = weight * (statistics.target_variance + target_offset**2)

        rounding_error = _compute_rounding_error_bound(statistics, problem.dataset.storage_epsilon)
        self.is_active = squares > 0
        if not self.has_ridge:
            candidates = self.is_active & (squares <= rounding_error)
            if problem.terms.degree == 1:
                rounding_error[candidates] = 0.0  # those that do vary are taken as exact
                candidates = confirm_constant_terms(problem, transform, candidates)
            self.is_active &= ~candidates
        penalty = problem.penalty.compute_gram_diagonal(transform)[1:]
        self.norms = np.sqrt(squares + penalty) * self.is_active
        self.scale = np.divide(1.0, self.norms, out=np.zeros(count), where=self.is_active)
        # Diagonals of quadratic forms in a point: the ridge, and the Σ w r² that the rounding of
        # the stored values and of the arithmetic can leave of an exact relation.
        self.penalty = penalty * self.scale**2
        self.storage_error = rounding_error * self.scale**2
        self.arithmetic_error = (
            DOUBLE_DOUBLE_PIVOT_TOLERANCE * weight * (variance + mean**2) * self.scale**2
        )

        # x_unit·y_unit is the accuracy guarantee's std(y) / std(x), in the units of a point.
        self._x_unit = 1 / np.maximum(np.sqrt(weight * variance) * self.scale, EPSILON)
        y_norm = np.sqrt(np.where(self.total_squares > 0, self.total_squares, 1.0))
        y_deviation = np.sqrt(weight * statistics.target_variance)
        self._y_unit = np.where(y_deviation > 0, y_deviation, y_norm)
        self._max_unit = np.maximum(np.sqrt(self.total_squares), self._y_unit)  # for a constant x
        # The reported intercept is the model's value where every variable is zero.
        shifts = np.ldexp(transform.shift, -transform.exponent)
        origin = evaluate_monomials(transform, -shifts)[1:]
        self._intercept_gradient = (origin - self.center) * self.scale * np.sqrt(weight)
        self._intercept_sensitivity = np.sqrt((self._intercept_gradient**2).sum())
        target_shift = shifts[transform.terms.n_variables :]
        self._intercept_at_zero = (target_shift + self.target_center) * np.sqrt(weight)

    def compute_error_unit(self, point: Float64Array) -> Float64Array:
        """Return the norm of an error in `point` that gives relative errors of at most 1."""
        unit = self._y_unit
        if not self.intercept:
            units = np.maximum(np.abs(point), self._x_unit[:, None] * unit)
            return np.asarray(np.minimum(units.min(axis=0, initial=np.inf), self._max_unit))
        intercept = self._intercept_at_zero + np.einsum("i,ij->j", self._intercept_gradient, point)
        intercept_unit = np.maximum(np.abs(intercept), unit) / self._intercept_sensitivity
        return np.asarray(np.minimum(unit, intercept_unit))

    def compute_relative_error(
        self, coefficients: DoubleDouble, error: Float64Array
    ) -> Float64Array:
        """Return the largest `error` per target, in the measure of the accuracy guarantee."""
        transform = self.transform
        units = np.minimum(self._x_unit[:, None] * self._y_unit, self._max_unit)
        intercept_unit = self._y_unit / np.sqrt(self.statistics.total_weight)
        units = np.vstack(
            [intercept_unit, units * np.where(self.is_active, self.scale, 1)[:, None]]
        )
        theta = transform.transform_solution(coefficients, transform.unshifted).hi
        error = transform.translate_coefficients(error, transform.unshifted)
        return np.asarray((np.abs(error) / np.maximum(np.abs(theta), units)).max(axis=0))

    def to_coefficients(self, point: Float64Array, with_targets: bool) -> Float64Array:
        """Convert `point` to (design columns, targets) under `self.transform`."""
        slopes = point * self.scale[:, None]
        constant = -np.einsum("i,ij->j", self.center, slopes)
        return np.vstack([constant + self.target_center if with_targets else constant, slopes])

    def compute_residual_sums(
        self, coefficients: RealArray, with_targets: bool
    ) -> tuple[Float64Array, Float64Array, Float64Array]:
        """Return Σ w r², half its gradient with respect to a point, and Σ w r."""
        squares, sums, _ = self.design.compute_cost_and_gradient(
            coefficients, self.transform, with_targets=with_targets, pool=self.pool
        )
        return squares, (sums[1:] - self.center[:, None] * sums[0]) * self.scale[:, None], sums[0]

    def multiply_gram(self, direction: Float64Array) -> tuple[Float64Array, Float64Array]:
        """The Operator of the Gram matrix, without the ridge."""
        return self.compute_residual_sums(self.to_coefficients(direction, False), False)[:2]


def _compute_rounding_error_bound(
    statistics: ColumnStatistics, storage_epsilon: Float64Array
) -> Float64Array:
    """Return the Σ w f² that rounding of the stored variables can leave of each term f."""
    transform, weight, terms = (
        statistics.transform,
        statistics.total_weight,
        statistics.transform.terms,
    )
    mean, variance, variables = (
        statistics.mean[1:],
        statistics.variance[1:],
        slice(terms.n_variables),
    )
    stored_mean = np.ldexp(transform.shift, -transform.exponent)[variables] + mean[variables]
    bound = (ROUNDING_ERROR_FACTOR * storage_epsilon) ** 2 * (variance[variables] + stored_mean**2)
    if terms.degree == 1:
        return np.asarray(weight * bound)
    square = variance + mean**2
    relative = np.sqrt(bound / np.where(square[variables] > 0, square[variables], np.inf))
    relative = np.array([relative[list(factors)].sum() for factors in terms.monomials[1:]])
    return np.asarray((relative**2 + DOUBLE_DOUBLE_PIVOT_TOLERANCE) * square * weight)
