"""The interface that every solver implements."""

from collections.abc import Callable
from typing import Protocol

from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.core.solution import Solution
from gramfit.inputs.label_lists import select_label_names
from gramfit.solvers.problem import MemoryProblem, Problem
from gramfit.solvers.shapes import MAX_NARROW_COLUMNS

_MAX_SPARSE_MOMENT_TERMS = 1000


class Solver(Protocol):
    def get_unsupported_reason(self, problem: Problem) -> str | None:
        """Return why this solver does not take `problem`, as a message for users, or None."""

    def solve(self, problem: Problem) -> Solution:
        """Solve a `problem` for which `get_unsupported_reason` returned None."""


type SolverSelector = Callable[[Problem], Solver]
type SolveFunction = Callable[[Problem], Solution]


def get_iterative_unsupported_reason(problem: Problem) -> str | None:
    """Return why a solver that iterates over rows in memory does not take `problem`, or None."""
    name = problem.options.solver_name
    if problem.options.positive:
        return f'positive=True needs the normal equation, not solver={name!r}. Pass solver="auto".'
    if problem.options.lasso:
        return f'lasso needs the active-set method, not solver={name!r}. Pass solver="auto".'
    if not problem.options.has_uniform_ridge and not problem.penalty.l2.all():
        return (
            f"solver={name!r} needs a ridge above 0 for every term, or for none. Give each term a "
            'ridge, or pass solver="auto".'
        )
    if not isinstance(problem, MemoryProblem):
        return (
            f"solver={name!r} needs the rows in memory. Batches, lazy sources and Dask collections "
            "are summed into moments, which the normal equation solves exactly. Leave solver out."
        )
    return None


def is_moment_matrix_large(problem: MemoryProblem) -> bool:
    """Return whether passes over X cost less than the moments of all its terms, if those fit."""
    term_count = problem.terms.count
    if problem.has_cached_moments or term_count <= MAX_NARROW_COLUMNS:
        return False
    max_count = _MAX_SPARSE_MOMENT_TERMS if problem.design.is_sparse else MAX_TERMS
    return term_count > min(max_count, problem.dataset.active_row_count)


def requires_gram_matrix(problem: MemoryProblem) -> bool:
    """Return whether the options of `problem` call for the Gram matrix of its columns."""
    options, clusters = problem.options, select_label_names(problem.dataset.labels, "clusters")
    return options.degree > 1 or options.cov != "classical" or bool(clusters)
