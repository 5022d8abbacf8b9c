"""Elimination, for linear models in which one categorical column has many levels."""

from dataclasses import dataclass, fields, replace

from gramfit.core.options import COVARIANCES
from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.core.solution import Solution
from gramfit.solvers.normal_equation import NormalEquationSolver
from gramfit.solvers.problem import MemoryProblem, Problem
from gramfit.solvers.protocol import requires_gram_matrix
from gramfit.solvers.shapes import MAX_NARROW_COLUMNS, MAX_SPARSE_DIRECT_ORDER
lazy from gramfit.design.level_sums import check_table_size
lazy from gramfit.solvers.elimination.null_space import EliminationError
lazy from gramfit.solvers.elimination.solver import solve_by_elimination

MIN_DUMMY_COUNT = 250  # below this, the dense factorization takes less than the Python overhead
# Up to here, a fit with clusters keeps the covariances between its levels, and so its F test.
MAX_DENSE_CLUSTERED_TERMS = 1000
_MAX_SPARSE_OTHER_COUNT = 500  # up to here, elimination takes a few times conjugate gradient's time
# Every other option must have its default.
_SUPPORTED_OPTIONS = frozenset(
    {
        "intercept",
        "ridge",
        "interactions",
        "missing",
        "redundant",
        "cov",
        "lags",
        "solver",
        "threads",
    }
)


@dataclass(frozen=True)
class EliminationSolver:
    """A Solver whose time and memory are linear in the levels of the largest categorical column."""

    def get_unsupported_reason(self, problem: Problem) -> str | None:
        options, term_count = problem.options, problem.schema.n_variables
        if term_count < MIN_DUMMY_COUNT:
            return "There are too few terms for elimination."
        if any(
            getattr(options, field.name) != field.default
            for field in fields(options)
            if field.name not in _SUPPORTED_OPTIONS
        ):
            return "Elimination takes a linear model, with no constraint and at most a ridge."
        if (layout := problem.coded_layout) is None:
            return "X has no categorical column."
        dummy_count = layout.ranges[layout.largest_column].dummy_count
        if dummy_count < MIN_DUMMY_COUNT:
            return "No column has enough levels for elimination."
        if term_count - dummy_count > _get_max_other_count(problem):
            return "There are too many terms besides the largest categorical column."
        if isinstance(problem, MemoryProblem) and term_count - dummy_count > max(
            MAX_NARROW_COLUMNS, problem.dataset.n_rows
        ):
            return "There are more terms than rows besides the largest categorical column."
        if term_count <= _get_max_dense_term_count(problem):
            return "The dense normal equation gives more of the results that were asked for."
        return None

    def solve(self, problem: Problem) -> Solution:
        term_count = problem.schema.n_variables
        if not _is_covariance_supported(problem):
            raise ValueError(
                f"There are {term_count:,} terms, and multiway clusters and HAC errors are limited "
                f"to {MAX_TERMS:,}. Pass the column with the most levels as absorb=."
            )
        if problem.has_robust_covariance:
            _check_covariance_size(problem)
        try:
            return solve_by_elimination(problem)
        except EliminationError:
            if term_count > MAX_TERMS:
                raise
        dense = problem.with_options(replace(problem.options, solver="normal"))
        return NormalEquationSolver().solve(dense)


def _get_max_other_count(problem: Problem) -> int:
    """Conjugate gradient is faster for large sparse X, but gives no standard errors."""
    if (
        isinstance(problem, MemoryProblem)
        and problem.design.is_sparse
        and problem.schema.n_variables > MAX_SPARSE_DIRECT_ORDER
        and problem.options.solver_name == "auto"
        and problem.options.redundant != "drop"
        and not requires_gram_matrix(problem)
    ):
        return _MAX_SPARSE_OTHER_COUNT if problem.needs_moments else -1
    return MAX_TERMS


def _get_max_dense_term_count(problem: Problem) -> int:
    """Return the number of terms up to which `problem` is left to the dense normal equation."""
    if not _is_covariance_supported(problem):
        return MAX_TERMS
    if problem.cluster_names:
        return MAX_TERMS if problem.options.solver_name == "normal" else MAX_DENSE_CLUSTERED_TERMS
    if isinstance(problem, MemoryProblem) and not problem.needs_moments:
        return MAX_SPARSE_DIRECT_ORDER  # the estimators' `partial_fit` continues from dense moments
    return 0


def _is_covariance_supported(problem: Problem) -> bool:
    return problem.options.cov in COVARIANCES and len(problem.cluster_names) <= 1


def _check_covariance_size(problem: Problem) -> None:
    layout, target_count = problem.coded_layout, problem.schema.n_targets
    assert layout is not None
    dummies = layout.ranges[layout.largest_column]
    width = (2 + layout.variable_count - dummies.dummy_count) * target_count
    level_count = dummies.dummy_count + dummies.has_baseline
    check_table_size(level_count, width, "its robust covariances with the other terms")
