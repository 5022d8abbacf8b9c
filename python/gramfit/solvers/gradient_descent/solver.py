"""Gradient descent on a Problem: the choice of route, and the errors and warnings."""

import decimal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from gramfit.core.errors import ConvergenceWarning, DivergenceError, import_extra, warn
from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.core.solution import History, Solution
from gramfit.core.types import Float64Array
from gramfit.inputs.theta import read_theta
from gramfit.solvers import iteration
from gramfit.solvers.gradient_descent.coordinates import (
    StandardizedCoordinates,
    convert_column_range,
)
from gramfit.solvers.gradient_descent.curvature import LANCZOS_STEPS
from gramfit.solvers.gradient_descent.loop import (
    DescentResult,
    ProgressCallback,
    StopReason,
    run_descent,
)
from gramfit.solvers.gradient_descent.objective import MomentObjective, compute_covariance
from gramfit.solvers.gradient_descent.sample_objective import SampleObjective
from gramfit.solvers.gradient_descent.settings import GradientDescent
from gramfit.solvers.normal_equation import NormalEquationSolver
from gramfit.solvers.problem import MemoryProblem
from gramfit.solvers.protocol import SolverSelector

# The costs of the two routes, in the units of DesignMatrix.estimate_pass_cost.
_PRODUCT_COST = 1 / 25  # of one multiplication in the moments or their factor
_PASS_OVERHEAD = 200_000
_SETUP_PASSES = 4
_EXPECTED_STEPS = 1000  # of a run that a tolerance ends

_DEFAULT_SETTINGS = GradientDescent()
type _Descent = Callable[[GradientDescent, Float64Array, ProgressCallback | None], DescentResult]


def solve_gradient_descent(problem: MemoryProblem, select_solver: SolverSelector) -> Solution:
    options = problem.options
    settings = options.solver if isinstance(options.solver, GradientDescent) else _DEFAULT_SETTINGS
    result = prepare_descent(problem, settings, select_solver)(settings)
    solution = result.solution
    if result.reason is StopReason.DIVERGED:
        raise DivergenceError(
            f"The cost grew at step {solution.iterations:,} with learning_rate={result.rate!r}. "
            f"Rates below {format_rate_limit(result.max_stable_rate)} are stable on this data. "
            'Lower the rate, or pass learning_rate="auto".'
        )
    if not np.isfinite(solution.theta).all():
        raise ValueError("The coefficients are too large for float64. Rescale X or y.")
    if result.reason is not StopReason.CRITERION_MET:
        warn(_describe_nonconvergence(result, settings), ConvergenceWarning)
    assert solution.history is not None
    cost, theta, steps = solution.history
    theta = theta[:, not options.intercept :].transpose(0, 2, 1)
    if problem.schema.single_target:
        cost, theta = cost[:, 0], theta[:, 0]
    return replace(solution, history=History(cost, theta, steps), learning_rate=result.rate)


@np.errstate(all="ignore")
def prepare_descent(
    problem: MemoryProblem, settings: GradientDescent, select_solver: SolverSelector
) -> Callable[[GradientDescent], DescentResult]:
    """Read the data. The result runs `settings`, or a copy with another fixed learning rate."""
    terms, options = problem.terms, problem.options
    start = np.zeros((1 + terms.count, problem.schema.n_targets))
    if settings.start is not None:
        start[:] = read_theta(settings.start, "start", terms, problem.schema, options.intercept)
    if _is_sample_route(problem, settings):
        reference = problem.with_options(replace(options, solver="auto"))
        solve = partial(select_solver(reference).solve, reference)
        descent: _Descent = partial(run_descent, SampleObjective(problem, settings, solve))
    else:
        descent = _prepare_moment_route(problem, settings)

    def run_with_progress(settings: GradientDescent) -> DescentResult:
        with np.errstate(all="ignore"), _show_progress(settings) as progress:
            return descent(settings, start, progress)

    return run_with_progress


def _prepare_moment_route(problem: MemoryProblem, settings: GradientDescent) -> _Descent:
    options, backend, exact = (
        problem.options,
        problem.backend,
        NormalEquationSolver().solve(problem),
    )
    column_range = None
    if settings.scaling == "range":
        column_range = problem.design.compute_column_range(exact.transform)
    if backend.solvers is None or not options.has_uniform_ridge:
        statistics, covariance = compute_covariance(exact, options.intercept)
        coordinates = StandardizedCoordinates(
            problem.options.intercept, problem.penalty, settings, statistics, column_range
        )
        return partial(run_descent, MomentObjective(exact, coordinates, covariance))

    def run_compiled_descent(
        settings: GradientDescent, start: Float64Array, progress: ProgressCallback | None
    ) -> DescentResult:
        reason, solution, rate, max_stable_rate = backend.descent.descend(
            exact, column_range, options, settings, start, iteration.MAX_HISTORY_VALUES, progress
        )
        if column_range is not None:
            data_range = convert_column_range(column_range, exact.transform)
            solution = replace(solution, column_range=data_range)
        return DescentResult(StopReason(reason), solution, rate, max_stable_rate)

    return run_compiled_descent


def _is_sample_route(problem: MemoryProblem, settings: GradientDescent) -> bool:
    if settings.route != "auto":
        return settings.route == "samples"
    steps = min(settings.max_iter, _EXPECTED_STEPS) if settings.has_tolerance else settings.max_iter
    size, target_count = problem.terms.count + 1, problem.schema.n_targets
    passes = steps + _SETUP_PASSES + (LANCZOS_STEPS if settings.fixed_rate is None else 0)
    pass_cost = problem.design.estimate_pass_cost()
    sample_cost = passes * (pass_cost * target_count + _PASS_OVERHEAD)
    moment_cost = _PRODUCT_COST * size * (pass_cost / 2 + size**2) + steps * size**2 * target_count
    return problem.terms.count > MAX_TERMS or sample_cost < moment_cost


@contextmanager
def _show_progress(settings: GradientDescent) -> Iterator[ProgressCallback | None]:
    if not settings.progress:
        yield None
        return
    total = None if settings.has_tolerance else settings.max_iter
    with import_extra("tqdm", "progress").tqdm(total=total, desc="descent", unit=" steps") as bar:
        yield lambda steps: bar.update(steps - bar.n)


def format_rate_limit(max_stable_rate: float | None) -> str:
    """Return `max_stable_rate` rounded down to five digits."""
    context = decimal.Context(5, decimal.ROUND_DOWN)
    return f"{float(context.create_decimal(f'{max_stable_rate:.12g}')):.5g}"


def _describe_nonconvergence(result: DescentResult, settings: GradientDescent) -> str:
    assert result.max_stable_rate is not None
    remedies = []
    if settings.scaling is None:
        remedies.append('pass scaling="std"')
    if not result.max_stable_rate / 4 < result.rate < result.max_stable_rate:
        limit = format_rate_limit(result.max_stable_rate)
        remedies.append(f'pass learning_rate="auto" (rates below {limit} are stable)')
    steps = result.solution.iterations
    if result.reason is StopReason.STALLED:
        cause = f": after {steps:,} steps, they are too small for float64"
    else:
        cause = f" in max_iter={steps:,} steps"
        remedies.append("raise max_iter, resume with start=fit.theta")
    advice = ", ".join([*remedies, 'or use solver="auto"' if remedies else 'use solver="auto"'])
    return f"Gradient descent did not converge{cause}. {advice[0].upper()}{advice[1:]}."
