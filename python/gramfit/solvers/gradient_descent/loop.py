"""The iteration of gradient descent and its stopping criteria."""

from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gramfit.core.solution import History, Solution
from gramfit.core.types import BoolArray, Float64Array, Int64Array
from gramfit.solvers.gradient_descent.coordinates import convert_column_range
from gramfit.solvers.gradient_descent.objective import IterateBatch, Objective
from gramfit.solvers.gradient_descent.reference import Distance
from gramfit.solvers.gradient_descent.settings import GradientDescent
from gramfit.solvers.iteration import CONVERGENCE_TOLERANCE, HistoryRecorder

_MIN_BATCH_SIZE = 32
_MIN_STALL_ITERATIONS = 1 << 16

type ProgressCallback = Callable[[int], None]  # takes the number of steps so far


class StopReason(IntEnum):
    """Why a run ended, in the order of gramfit::Stop."""

    CRITERION_MET = 0  # tol, cost_tol, or max_iter where there is neither
    MAX_ITERATIONS = 1
    STALLED = 2  # the steps are too small for float64, far from the solution
    DIVERGED = 3


class DescentResult(NamedTuple):
    reason: StopReason
    solution: Solution  # with history.theta as (steps, design columns, targets)
    rate: float
    max_stable_rate: float | None  # None if the criterion was met


def run_descent(
    objective: Objective,
    settings: GradientDescent,
    start: Float64Array,
    progress: ProgressCallback | None,
) -> DescentResult:
    """Iterate from `start`, which is (design columns, targets) in the data's units."""
    coordinates, transform = objective.coordinates, objective.coordinates.transform
    rate = settings.fixed_rate or objective.curvature.optimal_rate
    criteria = _StoppingCriteria(objective, settings, rate)
    recorder = HistoryRecorder(start.size + start.shape[1] + 1)
    point, step = coordinates.to_point(np.ldexp(start, -transform.theta_exponent)), 0
    while True:
        count = min(max(_MIN_BATCH_SIZE, step // 4), objective.max_batch_size)
        steps = np.arange(step, min(step + count, settings.max_iter + 1))
        batch = objective.compute_iterates(point, rate, len(steps))
        if step == 0 and not np.isfinite(batch.costs[0]).all():
            raise ValueError("The cost at start is too large for float64. Start nearer to zero.")
        if (stop := criteria.find_stop(steps, batch)) is not None:
            break
        recorder.add_steps(steps, batch.points, batch.costs)
        point, step = batch.points[-1] - rate * batch.gradients[-1], step + len(steps)
        if progress is not None:
            progress(step)

    index, reason = stop
    if progress is not None:
        progress(step + index)
    last = IterateBatch(*(values[index : index + 1] for values in batch))
    recorder.add_steps(steps[:index], batch.points[:index], batch.costs[:index])
    steps, points, costs = recorder.finish(steps[index : index + 1], last.points, last.costs)
    is_met = reason is StopReason.CRITERION_MET
    converged = is_met and bool(
        objective.compute_distance(last, CONVERGENCE_TOLERANCE).error[0] <= CONVERGENCE_TOLERANCE
    )
    solution = objective.make_solution(points[-1], costs[-1], converged)
    metrics = coordinates.compute_metrics(points[-1], costs[-1])
    costs, thetas = np.ldexp(costs, 2 * transform.target_exponent), coordinates.to_theta(points)
    thetas[0], thetas[-1], costs[-1] = start, solution.theta, metrics.cost
    solution = replace(
        solution,
        metrics=metrics,
        solver="gd",
        converged=converged,
        iterations=step + index,
        history=History(costs, thetas, steps),
        column_range=convert_column_range(coordinates.column_range, transform),
    )
    max_stable_rate = None if is_met else objective.curvature.max_stable_rate
    return DescentResult(reason, solution, rate, max_stable_rate)


class _StoppingCriteria:
    """Checks consecutive batches of iterates."""

    def __init__(self, objective: Objective, settings: GradientDescent, rate: float) -> None:
        self.objective, self.settings, self.rate = objective, settings, rate
        self.previous_cost = np.full((1, objective.coordinates.transform.n_targets), np.nan)
        self.minima = np.full((1, 2), np.nan)

    def find_stop(self, steps: Int64Array, batch: IterateBatch) -> tuple[int, StopReason] | None:
        """Return the index in `batch` of the first iterate that ends the run, and the reason."""
        objective, settings = self.objective, self.settings
        change = np.diff(batch.costs, axis=0, prepend=self.previous_cost)
        self.previous_cost = batch.costs[-1:]
        is_diverged = ~np.isfinite(batch.costs).all(axis=1)
        # At a stable rate, only rounding can raise the cost.
        is_increase = (change > 0).any(axis=1)
        if is_increase.any() and self.rate > objective.curvature.max_stable_rate:
            is_diverged |= is_increase
        is_met = is_last = steps == settings.max_iter
        is_stalled = np.zeros(len(steps), bool)
        if settings.cost_tol is not None:
            change = np.ldexp(change, 2 * objective.coordinates.transform.target_exponent)
            is_met = (np.abs(change) < settings.cost_tol).all(axis=1)
        elif settings.tol is not None:
            distance = objective.compute_distance(batch, max(settings.tol, CONVERGENCE_TOLERANCE))
            is_stalled = self._detect_stall(distance)
            is_converged = distance.error <= CONVERGENCE_TOLERANCE
            is_met = (distance.error <= settings.tol) | (is_stalled & is_converged)
            is_stalled &= steps >= _MIN_STALL_ITERATIONS
        masks = {
            StopReason.DIVERGED: is_diverged,
            StopReason.CRITERION_MET: is_met,
            StopReason.MAX_ITERATIONS: is_last,
            StopReason.STALLED: is_stalled,
        }
        stops = [(int(mask.argmax()), reason) for reason, mask in masks.items() if mask.any()]
        return min(stops, key=lambda stop: stop[0], default=None)

    def _detect_stall(self, distance: Distance) -> BoolArray:
        """In exact arithmetic, every step lowers the distance or the cost to a new minimum."""
        values = np.column_stack([distance.squared_norm, distance.excess_cost])
        minima = np.fmin.accumulate(np.concatenate([self.minima, values]))
        self.minima = minima[-1:]
        return np.asarray((values >= minima[:-1]).all(axis=1))
