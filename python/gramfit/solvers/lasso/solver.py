"""Lasso fits and paths, from the moments of all terms or of a working set."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gramfit.core.solution import Solution
from gramfit.core.types import Precision
from gramfit.solvers.lasso.moment_path import solve_moment_path
from gramfit.solvers.lasso.path import MAX_MULTIPLIER, LassoGrid, PathSettings, PathSolution
from gramfit.solvers.problem import MemoryProblem, Problem
from gramfit.solvers.protocol import SolveFunction, is_moment_matrix_large
from gramfit.solvers.quadratic import select_transform_targets
from gramfit.solvers.term_penalties import resolve_penalties
lazy from gramfit.solvers.expanded_terms import ExpandedTerms
lazy from gramfit.solvers.lasso.working_set import solve_working_set_path

_MAX_PATH_VALUES = 1 << 28  # 2 GB of coefficients
_MIN_GRID_LASSO = 1e-280  # a smaller one may come from a threshold that overflowed


def solve_lasso(problem: Problem) -> Solution:
    """Solve a `problem` from `resolve_penalties`."""
    solution = _make_solution(_solve_path(problem, PathSettings(np.ones(1))))
    if not problem.has_cached_moments:
        return solution
    moments = problem.get_moments(Precision.FLOAT64).apply_transform(solution.transform)
    return replace(solution, moments=moments)


def resolve_lassos(problems: Sequence[Problem], grid: LassoGrid) -> LassoGrid:
    """Return `grid` with descending values.

    A count gives a log scale that covers the path of each of `problems`. A path starts where its
    first penalized term enters, and ends at `grid.min_ratio` times that.

    Raises:
        ValueError: If the coefficients of one path would take too much memory, or the log scale
            is outside the range of float64.
    """
    count = grid.values if isinstance(grid.values, int) else len(grid.values)
    size = max((1 + problem.terms.count) * problem.schema.n_targets for problem in problems)
    if count * size > _MAX_PATH_VALUES:
        raise ValueError(
            f"A path of {count:,} lassos with {size:,} coefficients each is too large to hold: "
            f"the limit is {_MAX_PATH_VALUES // size:,} lassos."
        )
    if not isinstance(grid.values, int):
        return grid._replace(values=-np.sort(-grid.values))
    settings = PathSettings(np.array([MAX_MULTIPLIER]))
    entries = [_solve_path(resolve_penalties(p), settings).entry_multiplier for p in problems]
    entries = [entry for entry in entries if entry] or [1.0]
    minimum, maximum = min(entries), max(entries)
    if not (minimum >= _MIN_GRID_LASSO and maximum < np.inf):
        raise ValueError(
            "The lasso at which the first term enters is too large or too small for float64. "
            "Rescale X or y."
        )
    ratios = np.geomspace(1.0, grid.min_ratio, count)
    return grid._replace(values=np.geomspace(maximum, minimum, count) * ratios)


def solve_lasso_grid(problem: Problem, grid: LassoGrid, solve: SolveFunction) -> list[Solution]:
    """Solve `problem` with its lasso multiplied by each value of a `grid` from `resolve_lassos`.

    Returns:
        One Solution for the values above 0, with a copy of the targets for each. Then one from
        `solve` for each value of 0.
    """
    values, solutions = np.asarray(grid.values), []
    if values.any():
        settings = PathSettings(values[values > 0], grid.ridge_per_lasso)
        solutions.append(_make_solution(_solve_path(resolve_penalties(problem), settings)))
    if zero_count := np.count_nonzero(values == 0):
        solutions += [solve(problem.with_options(replace(problem.options, lasso=0.0)))] * zero_count
    return solutions


def _solve_path(problem: Problem, settings: PathSettings) -> PathSolution:
    if not (isinstance(problem, MemoryProblem) and is_moment_matrix_large(problem)):
        return solve_moment_path(problem, settings)
    if problem.terms.degree == 1:
        return solve_working_set_path(problem, settings)
    if (expanded := ExpandedTerms.from_problem(problem)) is None:
        return solve_moment_path(problem, settings)
    path = solve_working_set_path(expanded.make_problem(problem.options), settings)
    theta, coefficients = expanded.restore_coefficients(path.theta)
    return path._replace(
        transform=expanded.transform,
        theta=theta,
        transformed_coefficients=coefficients,
        null_vectors=expanded.restore_null_vectors(path.null_vectors),
    )


def _make_solution(path: PathSolution) -> Solution:
    transform, column_count = path.transform, path.theta.shape[1]
    if column_count > transform.n_targets:
        transform = select_transform_targets(
            transform, np.arange(column_count) % transform.n_targets
        )
    return Solution(
        theta=path.theta,
        transform=transform,
        transformed_coefficients=path.transformed_coefficients,
        metrics=path.metrics,
        n_rows=path.n_rows,
        solver="active_set",
        rank=int(path.active_counts.max()),
        redundant=path.redundant,
        null_vectors=path.null_vectors,
    )
