"""The lasso and the elastic net, by an active-set method on the moments."""

from gramfit.core.solution import Solution
from gramfit.solvers.problem import MemoryProblem, Problem
from gramfit.solvers.protocol import is_moment_matrix_large
lazy from gramfit.solvers.lasso.solver import solve_lasso


class LassoSolver:
    """The Solver for any lasso, and for positive=True on more terms than rows."""

    def get_unsupported_reason(self, problem: Problem) -> str | None:
        options = problem.options
        if options.lasso or (
            options.positive
            and options.redundant == "share"
            and isinstance(problem, MemoryProblem)
            and is_moment_matrix_large(problem)
        ):
            return None
        return "The active-set method is for a lasso."

    def solve(self, problem: Problem) -> Solution:
        return solve_lasso(problem)
