"""Conjugate gradient, on request or where the normal equation is too large."""

from copy import copy
from dataclasses import dataclass, replace

from gramfit.core.errors import ConvergenceWarning, RankWarning, warn
from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.core.solution import Solution
from gramfit.solvers.problem import MemoryProblem, Problem
from gramfit.solvers.protocol import (
    SolverSelector,
    get_iterative_unsupported_reason,
    requires_gram_matrix,
)
from gramfit.solvers.shapes import MAX_SPARSE_DIRECT_ORDER
lazy from gramfit.solvers.conjugate_gradient.solver import (
    CheckedSolution,
    solve_conjugate_gradient,
    solve_with_float32_preconditioner,
)

_MAX_SPARSE_DUAL_WORK = 5e10  # rows² * columns, since the dual form reads dense blocks
_MIN_FLOAT32_COLUMNS = 2000  # from here a float32 Gram matrix and a few steps are 1.5 times as fast
_MAX_FLOAT32_COLUMNS_PER_ROW = 0.8  # a nearly square X is too ill-conditioned for float32
_CONDITIONING_REMEDY = "Add a ridge, or remove columns that are nearly combinations of others."


class ConjugateGradientSolver:
    """solver="cg": returns its last iterate, with a warning if that has not converged."""

    def get_unsupported_reason(self, problem: Problem) -> str | None:
        if not problem.schema.n_variables:
            return 'solver="cg" needs a term other than the intercept. Leave solver out.'
        return get_iterative_unsupported_reason(problem)

    def solve(self, problem: Problem) -> Solution:
        assert isinstance(problem, MemoryProblem)
        result = solve_conjugate_gradient(problem, needs_guarantee=False)
        if not result.solution.converged:
            remedy = (
                'Use solver="normal".' if _can_solve_directly(problem) else _CONDITIONING_REMEDY
            )
            warn(f"{_describe_failure(result, problem, 6)} {remedy}", ConvergenceWarning)
        _report_unnamed_redundancy(result, problem)
        return result.solution


@dataclass(frozen=True)
class VerifiedConjugateGradientSolver:
    """For solver="auto": meets the accuracy guarantee, or else solves directly, or raises."""

    select_solver: SolverSelector

    def get_unsupported_reason(self, problem: Problem) -> str | None:
        if isinstance(problem, MemoryProblem) and not _is_direct_preferred(problem):
            return get_iterative_unsupported_reason(problem)
        return "A direct solver is preferred."

    def solve(self, problem: Problem) -> Solution:
        assert isinstance(problem, MemoryProblem)
        result = solve_conjugate_gradient(problem, needs_guarantee=True)
        if result.meets_tolerance:
            _report_unnamed_redundancy(result, problem)
            return result.solution
        if not _can_solve_directly(problem):
            raise ValueError(
                f"{_describe_failure(result, problem, 10)} The normal equation is limited to "
                f"{MAX_TERMS:,} columns or rows. {_CONDITIONING_REMEDY} "
                'With solver="cg" you get the unverified result.'
            )
        direct = problem.with_options(replace(problem.options, solver="normal"))
        return self.select_solver(direct).solve(direct)


@dataclass(frozen=True)
class Float32GramSolver:
    """For callers that need no moments: conjugate gradient on a float32 Gram matrix."""

    select_solver: SolverSelector

    def get_unsupported_reason(self, problem: Problem) -> str | None:
        column_count = problem.schema.n_variables
        if (
            isinstance(problem, MemoryProblem)
            and not (problem.needs_moments or problem.design.is_sparse)
            and problem.options.degree == problem.schema.n_targets == 1
            and _MIN_FLOAT32_COLUMNS <= column_count <= MAX_TERMS
            and column_count <= problem.dataset.n_rows * _MAX_FLOAT32_COLUMNS_PER_ROW
        ):
            return get_iterative_unsupported_reason(problem)
        return "The float32 Gram matrix is for thousands of dense columns."

    def solve(self, problem: Problem) -> Solution:
        assert isinstance(problem, MemoryProblem)
        result = solve_with_float32_preconditioner(problem)
        if result is not None and result.meets_tolerance:
            return result.solution
        problem = copy(problem)
        problem.needs_moments = True
        return self.select_solver(problem).solve(problem)


def _can_solve_directly(problem: MemoryProblem) -> bool:
    return problem.schema.n_variables <= MAX_TERMS or problem.dataset.active_row_count <= MAX_TERMS


def _is_direct_preferred(problem: MemoryProblem) -> bool:
    """Dense X is solved directly wherever that is possible: only then are there standard errors."""
    if not _can_solve_directly(problem):
        return False
    if not problem.design.is_sparse or requires_gram_matrix(problem):
        return True
    rows, columns = problem.dataset.active_row_count, problem.schema.n_variables
    return (
        problem.options.redundant == "drop"
        or columns <= MAX_SPARSE_DIRECT_ORDER
        or (rows <= MAX_SPARSE_DIRECT_ORDER and rows**2 * columns <= _MAX_SPARSE_DUAL_WORK)
    )


def _describe_failure(result: CheckedSolution, problem: MemoryProblem, digits: int) -> str:
    offset = ", or y varies too little relative to its mean for intercept=False"
    return (
        f"Conjugate gradient did not reach {digits} digits in {result.solution.iterations:,} steps:"
        f" the columns are too nearly dependent{'' if problem.options.intercept else offset}."
    )


def _report_unnamed_redundancy(result: CheckedSolution, problem: MemoryProblem) -> None:
    if not result.has_unnamed_redundancy:
        return
    cause = "Some columns are redundant, in more ways than conjugate gradient can name."
    if problem.options.redundant != "share":
        remedy = 'solver="normal"' if _can_solve_directly(problem) else "add a ridge"
        raise ValueError(f'{cause} Pass redundant="share", or {remedy}.')
    if not result.solution.redundant:
        warn(f"{cause} The coefficients are the minimum-norm solution.", RankWarning)
