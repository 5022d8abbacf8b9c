"""Batch gradient descent."""

from dataclasses import dataclass

from gramfit.core.solution import Solution
from gramfit.solvers.problem import MemoryProblem, Problem
from gramfit.solvers.protocol import SolverSelector, get_iterative_unsupported_reason
lazy from gramfit.solvers.gradient_descent.solver import solve_gradient_descent


@dataclass(frozen=True)
class GradientDescentSolver:
    select_solver: SolverSelector  # for the reference solution that decides convergence

    def get_unsupported_reason(self, problem: Problem) -> str | None:
        return get_iterative_unsupported_reason(problem)

    def solve(self, problem: Problem) -> Solution:
        assert isinstance(problem, MemoryProblem)
        return solve_gradient_descent(problem, self.select_solver)
