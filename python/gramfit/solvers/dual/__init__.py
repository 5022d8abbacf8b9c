"""The normal equation on the Gram matrix of the rows, for X with more columns than rows."""

from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.core.solution import Solution
from gramfit.solvers.normal_equation import NormalEquationSolver
from gramfit.solvers.problem import MemoryProblem, Problem
from gramfit.solvers.shapes import MAX_NARROW_COLUMNS
lazy from gramfit.solvers.dual.expanded import solve_expanded_dual
lazy from gramfit.solvers.dual.solver import solve_dual


class DualSolver:
    def get_unsupported_reason(self, problem: Problem) -> str | None:
        options, column_count = problem.options, problem.terms.count
        if not isinstance(problem, MemoryProblem):
            return "The dual form needs the rows in memory."
        if not options.has_uniform_ridge and not problem.penalty.l2.all():
            return "The dual form needs a ridge for every term, or for none."
        if options.degree > 1 and (
            problem.has_cached_moments or not (options.ridge or options.redundant == "share")
        ):
            return "The moments decide which terms of a polynomial are dropped."
        if column_count <= MAX_TERMS and problem.has_robust_covariance:
            return "The dual form gives no standard errors."
        if column_count <= MAX_NARROW_COLUMNS or problem.dataset.active_row_count >= min(
            column_count, MAX_TERMS + 1
        ):
            return "The dual form is for fewer rows than columns."
        return None

    def solve(self, problem: Problem) -> Solution:
        assert isinstance(problem, MemoryProblem)
        if problem.options.degree == 1 and problem.options.has_uniform_ridge:
            return solve_dual(problem)
        return solve_expanded_dual(problem) or NormalEquationSolver().solve(problem)
