"""The C++ descent on the moments. It matches gramfit.solvers.descent, without Python's overhead."""

from collections.abc import Callable
from dataclasses import replace

from gramfit._cpp import descent as compiled
from gramfit.core.options import FitOptions, SolverSettings
from gramfit.core.solution import FitMetrics, History, Solution
from gramfit.core.types import Float64Array


def descend(
    exact: Solution,
    extent: tuple[Float64Array, Float64Array] | None,
    options: FitOptions,
    settings: SolverSettings,
    start: Float64Array,
    history_values: int,
    progress: Callable[[int], None] | None,
) -> tuple[int, Solution, float, float | None]:
    """The fields of a Run."""
    stop, converged, rate, stable_rate, theta, shifted, scores, cost, path, steps = (
        compiled.run_gradient_descent(
            exact, extent, options, settings, start, history_values, progress
        )
    )
    solution = replace(
        exact,
        theta=theta,
        transformed_coefficients=shifted,
        metrics=FitMetrics(*scores),
        solver="gd",
        converged=converged,
        iterations=int(steps[-1]),
        history=History(cost.reshape(len(steps), -1), path.reshape(-1, *theta.shape), steps),
    )
    return stop, solution, rate, stable_rate or None
