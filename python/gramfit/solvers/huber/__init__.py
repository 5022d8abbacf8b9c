"""Huber regression with the MAD scale, by reweighted least squares."""

from dataclasses import dataclass, fields

from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.core.solution import Solution
from gramfit.solvers.problem import MemoryProblem, Problem, SourceProblem
from gramfit.solvers.protocol import SolverSelector
lazy from gramfit.solvers.huber.solver import solve_huber

# Every other option must have its default.
_SUPPORTED_OPTIONS = frozenset(
    {"loss", "intercept", "degree", "interactions", "missing", "redundant", "solver", "threads"}
)


@dataclass(frozen=True)
class HuberSolver:
    """The Solver for the Huber loss. `select_solver` chooses the solver of each weighted fit."""

    select_solver: SolverSelector

    def get_unsupported_reason(self, problem: Problem) -> str | None:
        if feature := _find_unsupported_feature(problem):
            return f"The Huber loss cannot be combined with {feature}. Leave one of them out."
        if not (isinstance(problem, SourceProblem) and problem.source.is_replayable):
            return (
                "The Huber loss reads the rows many times, so the source must give the same rows "
                "on each pass, which an iterator cannot. Pass a list of batches, a Parquet "
                "dataset or a Dask collection."
            )
        if not isinstance(problem, MemoryProblem) and problem.terms.count > MAX_TERMS:
            return (
                f"On batches, the Huber loss takes at most {MAX_TERMS:,} terms, but there are "
                f"{problem.terms.count:,}. Load the rows into memory."
            )
        return None

    def solve(self, problem: Problem) -> Solution:
        assert isinstance(problem, SourceProblem)
        return solve_huber(problem, lambda step: self.select_solver(step).solve(step))


def _find_unsupported_feature(problem: Problem) -> str | None:
    options = problem.options
    if problem.schema.endogenous_count or problem.schema.instrument_count:
        return "instruments"
    if problem.cluster_names:
        return "clusters"
    if options.solver_name not in ("auto", "normal"):
        return f"solver={options.solver_name!r}"
    for field in fields(options):
        if field.name not in _SUPPORTED_OPTIONS and getattr(options, field.name) != field.default:
            return field.name
    return None
