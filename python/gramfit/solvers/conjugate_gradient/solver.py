"""Least squares by conjugate gradient, with bounds on the errors of the coefficients and cost."""

from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from gramfit.core.double_double import to_double_double
from gramfit.core.solution import FitMetrics, History, Solution
from gramfit.core.threads import ThreadPool
from gramfit.core.types import BoolArray, Float64Array
from gramfit.solvers.conjugate_gradient.deflation import DeflatedSystem
from gramfit.solvers.conjugate_gradient.float32_preconditioner import make_float32_preconditioner
from gramfit.solvers.conjugate_gradient.recurrence import (
    MIN_RESIDUAL_RATIO,
    compute_norms,
    dot_columns,
    iterate_steps,
)
from gramfit.solvers.conjugate_gradient.refinement import Estimate, refine_estimate
from gramfit.solvers.conjugate_gradient.system import EPSILON, NormalSystem
from gramfit.solvers.iteration import CONVERGENCE_TOLERANCE, HistoryRecorder
from gramfit.solvers.normal_equation import compute_finite_theta
from gramfit.solvers.precision import (
    COEFFICIENT_TOLERANCE,
    RESIDUAL_ROUNDING_THRESHOLD,
    RESIDUAL_TOLERANCE,
)
from gramfit.solvers.problem import MemoryProblem

_STOPPING_TOLERANCE = 0.8 * COEFFICIENT_TOLERANCE
_MAX_RESTARTS = 4


class CheckedSolution(NamedTuple):
    solution: Solution
    meets_tolerance: bool  # whether the error bounds show the accuracy guarantee
    has_unnamed_redundancy: bool  # whether `solution.redundant` is incomplete


@np.errstate(all="ignore")
def solve_conjugate_gradient(problem: MemoryProblem, *, needs_guarantee: bool) -> CheckedSolution:
    """Refine a result that has not converged or, if `needs_guarantee`, misses the guarantee."""
    with ThreadPool(problem.options.threads) as pool:
        system = NormalSystem(problem, pool)
        deflated = DeflatedSystem(system, make_float32_preconditioner(system))
        estimate, recorder = _solve_in_float64(deflated)
        is_converged = estimate.error <= CONVERGENCE_TOLERANCE
        if not (estimate.meets_tolerance if needs_guarantee else is_converged):
            estimate = refine_estimate(deflated, estimate)
        return _make_solution(deflated, estimate, recorder)


@np.errstate(all="ignore")
def solve_with_float32_preconditioner(problem: MemoryProblem) -> CheckedSolution | None:
    """Return None, before any step, unless a float32 Gram matrix can precondition `problem`."""
    system = NormalSystem(problem, None)
    if (preconditioner := make_float32_preconditioner(system)) is None:
        return None
    deflated = DeflatedSystem(system, preconditioner)
    return _make_solution(deflated, *_solve_in_float64(deflated))


def _solve_in_float64(deflated: DeflatedSystem) -> tuple[Estimate, HistoryRecorder]:
    system, null_space = deflated.system, deflated.null_space
    has_weak_directions = null_space.weak_vectors is not None
    eigenvalue = EPSILON if has_weak_directions else null_space.min_eigenvalue
    is_singular = len(deflated.null_terms) > 0 or null_space.involved is not None
    y_norm = np.sqrt(system.total_squares)
    point = np.zeros((len(system.scale), len(y_norm)))
    recorder = HistoryRecorder(point.size + 2 * len(y_norm) + 1)

    def is_done(
        point: Float64Array, residual: Float64Array, cost: Float64Array, limit: Float64Array | float
    ) -> BoolArray:
        rounding_error = np.maximum(4 * EPSILON * (y_norm + compute_norms(point)), limit)
        # The cost exceeds its minimum by at most residual² / eigenvalue.
        tolerance = np.minimum(
            _STOPPING_TOLERANCE * eigenvalue * system.compute_error_unit(point),
            np.sqrt(RESIDUAL_TOLERANCE / 2 * eigenvalue * cost),
        )
        return np.asarray(~(compute_norms(residual) > np.maximum(tolerance, rounding_error)))

    previous_error, step_count = np.inf, 0
    for restart in range(_MAX_RESTARTS + 1):
        # The recurrence drifts from the true gradient, so the bounds use a recomputed one.
        coefficients = system.to_coefficients(point, True)
        squares, gradient, _ = system.compute_residual_sums(coefficients, True)
        penalty, gradient = deflated.add_penalty(point, gradient)
        residual, cost = -deflated.projector.remove_span(gradient), squares + penalty
        unit, residual_norm = system.compute_error_unit(point), compute_norms(residual)
        error = float(np.nan_to_num(residual_norm / eigenvalue / unit, nan=np.inf).max())
        is_stalled = error > previous_error / 2 or restart == _MAX_RESTARTS
        if is_stalled or is_done(point, residual, cost, 0.0).all():
            break
        previous_error = error
        is_run_done = partial(
            is_done, cost=cost, limit=MIN_RESIDUAL_RATIO * is_singular * residual_norm
        )
        steps = iterate_steps(
            deflated.multiply, deflated.precondition, point, residual, is_run_done
        )
        # Weak directions are left to the refinement, after one step that starts the history.
        for step in islice(steps, (1 if has_weak_directions else system.max_steps) - step_count):
            recorder.add_steps(np.array([step_count]), point[None], cost[None])
            point, cost = step.point, np.maximum(cost - step.step_size * step.energy, 0.0)
            step_count += 1

    # The gradient's own rounding error, which an offset in y raises, limits the bound.
    offset = 1.0 if system.intercept else max(1.0, float((y_norm / unit).max()))
    error = max(error, EPSILON * offset / eigenvalue)
    magnitude = system.total_squares + dot_columns(point, point)
    cost_error = residual_norm**2 / eigenvalue + EPSILON * np.sqrt(magnitude * cost)
    is_accurate = cost_error <= RESIDUAL_TOLERANCE * cost
    is_accurate |= cost * eigenvalue <= RESIDUAL_ROUNDING_THRESHOLD * magnitude
    exact = to_double_double(coefficients)
    return Estimate(exact, squares, penalty, error, bool(is_accurate.all()), step_count), recorder


def _make_solution(
    deflated: DeflatedSystem, estimate: Estimate, recorder: HistoryRecorder
) -> CheckedSolution:
    system, transform, redundant = deflated.system, deflated.system.transform, deflated.redundant
    coefficients = estimate.coefficients - deflated.compute_null_component(estimate.coefficients.hi)
    unshifted = transform.transform_solution(coefficients, transform.unshifted)
    if system.problem.options.redundant != "share":
        unshifted[1 + redundant] = 0.0
    theta = compute_finite_theta(unshifted, transform)
    metrics = FitMetrics.from_sums(
        transform,
        system.statistics.total_weight,
        estimate.squares,
        system.total_squares,
        estimate.penalty,
    )
    converged = estimate.error <= CONVERGENCE_TOLERANCE
    is_complete = deflated.null_space.involved is None
    is_rank_known = system.has_ridge or (converged and is_complete)
    solution = Solution(
        theta=theta,
        transform=transform,
        transformed_coefficients=coefficients.hi,
        metrics=metrics,
        n_rows=system.statistics.row_count,
        solver="cg",
        rank=len(system.scale) - len(redundant) if is_rank_known else None,
        redundant=tuple(redundant.tolist()),
        null_vectors=deflated.compute_null_vectors(),
        converged=converged,
        iterations=estimate.step_count,
        history=_make_history(system, recorder, estimate.step_count, theta, metrics.cost),
    )
    return CheckedSolution(
        solution, estimate.meets_tolerance, not (is_complete or system.has_ridge)
    )


def _make_history(
    system: NormalSystem,
    recorder: HistoryRecorder,
    step_count: int,
    theta: Float64Array,
    cost: Float64Array,
) -> History:
    """Convert the recorded points to the data's units, and append the result."""
    transform, zero = system.transform, np.zeros_like(theta[1:])
    steps, points, costs = recorder.finish(np.array([step_count]), zero[None], cost[None])
    path = np.empty((len(steps), *theta.shape[::-1]))
    origin = transform.to_theta(system.to_coefficients(zero, True))
    for target in range(theta.shape[1]):
        change = system.to_coefficients(points[:, :, target].T, False)
        change = transform.translate_coefficients(change, transform.unshifted).T
        exponent = transform.theta_exponent[:, target]
        path[:, target] = np.ldexp(change, exponent) if exponent.any() else change
        path[:, target, 0] += origin[0, target]
    costs = np.ldexp(costs / (2 * system.statistics.total_weight), 2 * transform.target_exponent)
    path[-1], costs[-1] = theta.T, cost
    targets = 0 if system.problem.schema.single_target else slice(None)
    return History(costs[:, targets], path[:, targets, not system.intercept :], steps)
