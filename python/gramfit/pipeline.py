"""From a Problem to a Fit: the route that every entry point takes."""

from dataclasses import replace
from functools import cache, partial

from gramfit.core.blas_threads import limit_blas_threads
from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution
from gramfit.kernels import Backend
from gramfit.results.fit import Fit
from gramfit.results.redundancy import report_redundancy
from gramfit.solvers.problem import MemoryProblem, Problem, SourceProblem
from gramfit.solvers.selection import select_solver
from gramfit.sources.memory import MemorySource
from gramfit.sources.protocol import BatchSource
lazy from gramfit.design.coded_products import CodedProducts
lazy from gramfit.design.labeled_moments import LabeledMoments
lazy from gramfit.design.replay import VerifiedSource
lazy from gramfit.inference.covariance import estimate_covariance, select_estimator
lazy from gramfit.inference.r_squared import center_r2_from_rows
lazy from gramfit.inputs.effects import list_effects
lazy from gramfit.solvers.absorption import absorb_effects
lazy from gramfit.solvers.term_penalties import resolve_penalties
lazy from gramfit.sources.errors import NOT_REPLAYABLE_MESSAGE, ReplayError


def fit_problem(problem: Problem, *, reports_redundancy: bool = True) -> Fit:
    """Solve `problem`, report its redundant terms, and estimate the covariance."""
    problem = _resolve_options(problem)
    schema = problem.schema.without_instruments()
    with limit_blas_threads(problem.options.threads):
        estimator = select_estimator(problem) if problem.has_robust_covariance else None
        solution = _solve(problem)
        has_moments = solution.moments or solution.elimination
        if isinstance(problem, MemoryProblem) and not (solution.is_r2_centered or has_moments):
            solution = center_r2_from_rows(solution, problem.design)
        if reports_redundancy:
            report_redundancy(solution, problem.options, schema)
        covariance = estimate_covariance(estimator, problem, solution) if estimator else None
    if solution.moments and solution.moments.witness:  # a Fit holds no training rows
        solution = replace(solution, moments=replace(solution.moments, witness=None))
    if solution.first_stage:
        solution = replace(solution, first_stage=None)
    return Fit.from_solution(solution, problem.options, schema, problem.backend.name, covariance)


def solve_problem(problem: Problem) -> Solution:
    """Return the solution of `problem` that `fit_problem` would report."""
    problem = _resolve_options(problem)
    with limit_blas_threads(problem.options.threads):
        return _solve(problem)


def fit_moments(
    moments: LabeledMoments, options: FitOptions, backend: Backend, columns: object = None
) -> Fit:
    """Fit the `columns` of `moments`, by name or index. None stands for all."""
    schema = moments.select_schema(options, columns)
    problem = Problem(schema, options, backend, lambda _: moments.select_matrix(schema, options))
    problem.dropped_row_count = moments.dropped_row_count
    problem.coded_moments = moments.select_coded_moments(schema)
    return fit_problem(problem)


def fit_source(source: MemorySource | BatchSource, options: FitOptions, backend: Backend) -> Fit:
    """Fit the rows of `source`. Rows that are not in memory are first reduced to moments."""
    effects = list_effects(source.label_names) if source.label_names else []
    needs_replay = options.cov != "classical" or len(source.label_names) > sum(map(len, effects))
    if needs_replay and not source.is_replayable:
        raise ValueError(NOT_REPLAYABLE_MESSAGE)
    problem = make_problem(source, options, backend)
    try:
        return fit_problem(problem)
    except ReplayError:
        if needs_replay or effects:
            raise
    # The solver's pass was only a refinement.
    sourceless = Problem(problem.schema, options, backend, problem.get_moments)
    sourceless.dropped_row_count = problem.dropped_row_count
    sourceless.coded_moments = problem.coded_moments
    return fit_problem(sourceless)


def make_problem(
    source: MemorySource | BatchSource, options: FitOptions, backend: Backend
) -> SourceProblem:
    """Return the problem of the rows of `source`, with any effects absorbed."""
    if source.label_names and list_effects(source.label_names):
        return absorb_effects(source, options, backend)
    if isinstance(source, MemorySource):
        return MemoryProblem(source.dataset, options, backend)
    if options.solver_name not in ("auto", "normal"):
        raise ValueError(
            f"solver={options.solver!r} needs the rows in memory. Batches, lazy sources and Dask "
            "collections are summed into moments, which the normal equation solves exactly. "
            "Leave solver out."
        )
    moments = LabeledMoments.from_source(source, options, backend)
    schema = moments.select_schema(options)
    coded = moments.select_coded_moments(schema)
    get_matrix = cache(partial(moments.select_matrix, schema, options))
    expected = get_matrix() if coded is None else CodedProducts(coded)
    replay = VerifiedSource(source.with_schema(schema), expected, backend)
    problem = SourceProblem(schema, options, backend, lambda _: get_matrix(), replay)
    problem.dropped_row_count, problem.coded_moments = moments.dropped_row_count, coded
    return problem


def _solve(problem: Problem) -> Solution:
    options = problem.options
    if options.lasso != 0 or options.standardize or not options.has_uniform_ridge:
        problem = resolve_penalties(problem)
    return problem.complete_solution(select_solver(problem).solve(problem)).finalize(options)


def _resolve_options(problem: Problem) -> Problem:
    """Drop redundant terms where a dummy would share its coefficient with its own powers."""
    options = problem.options
    is_shared = options.redundant == "share" and not options.lasso
    if is_shared and problem.schema.find_repeated_terms(problem.terms):
        return problem.with_options(replace(options, redundant="drop"))
    return problem
