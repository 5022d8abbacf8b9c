"""The choice of solver."""

from gramfit.solvers.conjugate_gradient import (
    ConjugateGradientSolver,
    Float32GramSolver,
    VerifiedConjugateGradientSolver,
)
from gramfit.solvers.dual import DualSolver
from gramfit.solvers.elimination import EliminationSolver
from gramfit.solvers.gradient_descent import GradientDescentSolver
from gramfit.solvers.huber import HuberSolver
from gramfit.solvers.lasso import LassoSolver
from gramfit.solvers.nonnegative import NonnegativeSolver
from gramfit.solvers.normal_equation import NormalEquationSolver
from gramfit.solvers.problem import Problem
from gramfit.solvers.protocol import Solver
lazy from gramfit.solvers.two_stage.solver import TwoStageSolver


def select_solver(problem: Problem) -> Solver:
    """Return the first solver that `problem.options.solver` allows and that supports `problem`.

    Raises:
        ValueError: With the reason of the last candidate, if none supports it.
    """
    for solver in _list_candidates(problem):
        if (reason := solver.get_unsupported_reason(problem)) is None:
            return solver
    raise ValueError(reason)


def _list_candidates(problem: Problem) -> tuple[Solver, ...]:
    if problem.options.loss != "squared":
        return (HuberSolver(select_solver),)
    if problem.schema.endogenous_count or problem.schema.instrument_count:
        return (TwoStageSolver(),)
    return _CANDIDATES[problem.options.solver_name]


# In order of preference. A solver that needs another one gets select_solver, and imports none.
_CANDIDATES: dict[str, tuple[Solver, ...]] = {
    "auto": (
        LassoSolver(),
        NonnegativeSolver(),
        EliminationSolver(),
        Float32GramSolver(select_solver),
        VerifiedConjugateGradientSolver(select_solver),
        DualSolver(),
        NormalEquationSolver(),
    ),
    "normal": (
        LassoSolver(),
        NonnegativeSolver(),
        EliminationSolver(),
        DualSolver(),
        NormalEquationSolver(),
    ),
    "cg": (ConjugateGradientSolver(),),
    "gd": (GradientDescentSolver(select_solver),),
}
