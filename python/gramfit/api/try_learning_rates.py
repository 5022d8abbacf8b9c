"""Gradient descent at several learning rates."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gramfit.core.blas_threads import limit_blas_threads
from gramfit.core.options import FitOptions, validate_number
from gramfit.inputs.read import read_model_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.kernels import select_backend
from gramfit.results.learning_rate_sweep import LearningRateSweep, Trial
from gramfit.solvers.gradient_descent.loop import DescentResult, StopReason
from gramfit.solvers.gradient_descent.settings import GradientDescent
from gramfit.solvers.gradient_descent.solver import prepare_descent
from gramfit.solvers.problem import MemoryProblem
from gramfit.solvers.selection import select_solver
from gramfit.sources.formula import resolve_formula

DEFAULT_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


def try_learning_rates(
    X: Any,
    y: Any,
    rates: Iterable[float] = DEFAULT_RATES,
    *,
    scaling: str | None = "std",
    max_iter: int = 1000,
    tol: float | None = 1e-6,
    cost_tol: float | None = None,
    start: Any = None,
    weights: Any = None,
    intercept: bool = True,
    ridge: float = 0.0,
    degree: int = 1,
    interactions: bool = True,
    missing: str = "raise",
    backend: str = "auto",
    threads: int | None = None,
) -> LearningRateSweep:
    """Run gradient descent at each rate, and report how each run ends.

    Args:
        X, y: The data, as in `fit`. The moments are computed only once.
        rates: The learning rates, each above 0.
        scaling, max_iter, tol, cost_tol, start: As in `GradientDescent`.
        weights, intercept, ridge, degree, interactions, missing, backend, threads: As in `fit`.

    Returns:
        A LearningRateSweep with one trial per rate. Divergence is a status, not an error.

    Raises:
        TypeError: If `rates` is not a sequence of numbers.
        ValueError: If `rates` is empty, or for data or options that `fit` rejects.
    """
    if not isinstance(rates, Iterable):
        raise TypeError(f"rates must be a sequence of numbers, not {rates!r}.")
    rates = [validate_number("each of rates", rate, allow_zero=False) for rate in rates]
    if not rates:
        raise ValueError("rates is empty.")
    settings = GradientDescent(rates[0], scaling, max_iter, tol, cost_tol, start)
    options = FitOptions(
        intercept=intercept,
        ridge=ridge,
        degree=degree,
        interactions=interactions,
        missing=missing,
        threads=threads,
    )
    options.get_uniform_ridge("try_learning_rates")
    roles, options = resolve_formula(X, ColumnRoles(y, weights), options)
    dataset = read_model_dataset(X, roles, options)
    problem = MemoryProblem(dataset, options, select_backend(backend))
    with limit_blas_threads(options.threads):
        descend = prepare_descent(problem, settings, select_solver)
        trials, max_stable_rate = [], None
        for rate in rates:
            result = descend(replace(settings, learning_rate=rate))
            trials.append(_make_trial(result, settings))
            max_stable_rate = max_stable_rate or result.max_stable_rate
    return LearningRateSweep(tuple(trials), max_stable_rate)


def _make_trial(result: DescentResult, settings: GradientDescent) -> Trial:
    reason, solution, rate, max_stable_rate = result
    if solution.converged or (settings.has_tolerance and reason is StopReason.CRITERION_MET):
        status = "converged"
    elif reason is StopReason.DIVERGED or (max_stable_rate is not None and rate > max_stable_rate):
        status = "diverged"
    else:
        status = "too slow"
    assert solution.history is not None
    cost, _, steps = solution.history
    return Trial(rate, status, solution.iterations, cost.sum(axis=1), steps)
