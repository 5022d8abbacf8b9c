"""What group and rolling fits share: the rows, the two precisions and the threads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.blas_threads import limit_blas_threads
from gramfit.core.options import FitOptions
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import run_tasks, split_range
from gramfit.core.types import BoolArray, Float64Array, Int64Array, Precision
from gramfit.kernels import Backend
from gramfit.kernels.batched_protocol import (
    ABSENT_LEVEL,
    OK,
    REDUNDANT,
    TOO_FEW_ROWS,
    UNDECIDED,
    BatchedKernels,
    BatchedOptions,
    BatchedResults,
)
from gramfit.solvers import precision
from gramfit.solvers.batched.absent_levels import AbsentLevels, LevelTerm, find_absent_levels
from gramfit.solvers.rank import DOUBLE_DOUBLE_PIVOT_TOLERANCE, ROUNDING_ERROR_FACTOR
lazy from gramfit.solvers.normal_equation import find_redundant_columns

SEGMENT_ROWS = 256  # rows that are merged one by one; few enough for FLOAT64_MOMENT_ERROR to hold
_MAX_SUM = 2.0**300  # the error bounds square ratios of sums

type Segments = tuple[Int64Array | None, Int64Array, Int64Array]
type SolveFits = Callable[[BatchedSolver, Int64Array | None], None]


@dataclass(frozen=True, eq=False)
class BatchedProblem:
    """The rows and the options of a batch of fits. A missing value is NaN in `block`."""

    block: RowBlock
    storage_epsilon: Float64Array
    options: FitOptions
    min_rows: int  # as requested; a fit also needs a row for each of its coefficients
    standard_errors: bool
    backend: Backend
    level_terms: tuple[LevelTerm, ...]

    @property
    def required_row_count(self) -> int:
        """The minimum row count of a fit that has every level."""
        coefficient_count = len(self.storage_epsilon) + self.options.intercept
        return self.min_rows if self.options.ridge else max(self.min_rows, coefficient_count)


class BatchedSolution(NamedTuple):
    """The `results` of a fit with status ABSENT_LEVEL are one of its least-squares solutions."""

    results: BatchedResults
    absent_levels: AbsentLevels | None


@dataclass(frozen=True, eq=False)
class BatchedSolver:
    """One pass over the fits, in one precision."""

    block: RowBlock
    options: BatchedOptions
    results: BatchedResults
    kernels: BatchedKernels
    threads: int | None

    def get_segments_per_task(self, rows: int, fits: int = 1) -> int:
        return self.kernels.get_segments_per_task(self.block.n_columns, rows, fits)

    def split_segments(self, count: int, rows: int, fits: int = 1) -> list[slice]:
        """Split `count` segments, of `rows` rows and `fits` fits each, into tasks."""
        size = self.get_segments_per_task(rows, fits)
        if count > size:  # an even number of equal tasks leaves no thread with a long last one
            size = math.ceil(count / (2 * math.ceil(count / (2 * size))))
        return split_range(count, size)

    def compute_moments(
        self,
        order: Int64Array | None,
        first: Int64Array,
        count: Int64Array,
        tasks: Sequence[slice | Int64Array],
        decay: Float64Array | None = None,
    ) -> Float64Array:
        """Return the moments of each segment. Each of the `tasks` selects some segments."""
        compute = self.kernels.compute_segment_moments
        field_count = compute(self.block, None, first[:1], 0 * count[:1], self.options, None).shape[
            1
        ]
        moments = np.empty((len(first), field_count))

        def run_task(task: slice | Int64Array) -> None:
            moments[task] = compute(
                self.block, order, first[task], count[task], self.options, decay
            )

        run_tasks(run_task, tasks, self.threads)
        return moments

    def merge_moments(
        self, left: Float64Array, right: Float64Array, left_decay: Float64Array | None = None
    ) -> Float64Array:
        left_decay = None if left_decay is None else np.ascontiguousarray(left_decay)
        return self.kernels.merge_moments(left, right, self.options, left_decay)

    def solve_moments(self, moments: Float64Array, fit_indices: Int64Array) -> None:
        self.kernels.solve_moments(moments, fit_indices, self.options, self.results)


def solve_batch(
    problem: BatchedProblem,
    status: NDArray[np.uint8],
    solve_fits: SolveFits,
    get_segments: Callable[[Int64Array], Segments],
) -> BatchedSolution:
    """Solve all fits in float64, then in double-double those that missed the tolerances.

    Only the fits whose initial `status` is UNDECIDED are solved. `solve_fits` solves the fits at
    the given indices, or all for None. `get_segments` returns their rows as (order, first, count).
    """
    solver = _make_solver(problem, status)
    solve_fits(solver, None)
    absent_levels = _find_absent_levels(problem, solver.results, get_segments)
    if absent_levels is not None:
        solver = replace(solver, results=solver.results._replace(excluded=absent_levels.excluded))
        _solve_again(solve_fits, solver, absent_levels.fit_indices)
    if len(indices := np.flatnonzero(status == UNDECIDED)):
        _solve_double_double(problem, solver, indices, solve_fits, get_segments)
    if absent_levels is not None:
        indices = absent_levels.fit_indices
        solver.results.n_rows[indices] -= absent_levels.excluded[indices].sum(axis=1)
        status[indices[status[indices] == OK]] = ABSENT_LEVEL
    return BatchedSolution(solver.results, absent_levels)


def _solve_again(solve_fits: SolveFits, solver: BatchedSolver, indices: Int64Array) -> None:
    if len(indices):
        solver.results.status[indices] = UNDECIDED
        solve_fits(solver, indices)


def _solve_double_double(
    problem: BatchedProblem,
    solver: BatchedSolver,
    indices: Int64Array,
    solve_fits: SolveFits,
    get_segments: Callable[[Int64Array], Segments],
) -> None:
    """Solve the fits at `indices`, and decide which of them have a redundant column."""
    status, weights = solver.results.status, problem.block.weights
    options = solver.options._replace(
        precision=Precision.DOUBLE_DOUBLE, moment_error=DOUBLE_DOUBLE_PIVOT_TOLERANCE
    )
    solver = replace(solver, options=options)
    _solve_again(solve_fits, solver, indices)
    # Moments only propose a relation. Unless it is exact, the rows decide, as they do in `fit`.
    flagged = proposed = np.flatnonzero(status == REDUNDANT)
    if weights is not None and len(flagged):
        # The rounding of a few rows of large weight can exceed the variation of all the others.
        unweighted = problem.block._replace(weights=(weights != 0).astype(np.float32))
        _solve_again(solve_fits, replace(solver, block=unweighted), flagged)
        proposed = flagged[status[flagged] == REDUNDANT]
    exact = options._replace(squared_storage_error=0 * options.squared_storage_error)
    _solve_again(solve_fits, replace(solver, options=exact), flagged)
    if len(proposed := proposed[status[proposed] != REDUNDANT]):
        _reject_redundant_fits(problem, solver.results, proposed, get_segments)


def _find_absent_levels(
    problem: BatchedProblem, results: BatchedResults, get_segments: Callable[[Int64Array], Segments]
) -> AbsentLevels | None:
    """Examine the fits that failed in float64 for a reason that an absent level could explain."""
    if not problem.level_terms:
        return None
    has_failed = (results.status == UNDECIDED) | (results.status == TOO_FEW_ROWS)
    indices = np.flatnonzero(has_failed & (results.n_rows >= min(problem.min_rows, 2**62)))
    if not len(indices):
        return None
    sort_rows, segments = problem.backend.batched.sort_rows, get_segments(indices)
    return find_absent_levels(
        problem.level_terms, problem.block.weights, indices, segments, results.coef.shape, sort_rows
    )


def _reject_redundant_fits(
    problem: BatchedProblem,
    results: BatchedResults,
    indices: Int64Array,
    get_segments: Callable[[Int64Array], Segments],
) -> None:
    """Verify on the rows, for each set of excluded variables, that the fits are redundant."""
    excluded = np.zeros((len(indices), results.coef.shape[1]), bool)
    excluded = results.excluded[indices] if len(results.excluded) else excluded
    patterns, pattern_indices = np.unique(excluded, axis=0, return_inverse=True)
    columns = [column[:, None] for part in problem.block.x for column in part.T]
    for index, pattern in enumerate(patterns):
        selected, kept = indices[pattern_indices == index], np.flatnonzero(~pattern)
        block = problem.block._replace(x=tuple(columns[j] for j in kept))
        reduced = replace(problem, block=block, storage_epsilon=problem.storage_epsilon[kept])
        with limit_blas_threads(problem.options.threads):
            is_redundant = _verify_redundancy(reduced, *get_segments(selected))
        reject_fits(results, selected[is_redundant], REDUNDANT)


def _verify_redundancy(
    problem: BatchedProblem, order: Int64Array | None, first: Int64Array, count: Int64Array
) -> BoolArray:
    """Return whether each segment has a redundant column, by bisection over the segments.

    A relation that holds in their union holds in each, and one that fails in their intersection
    fails in each.
    """
    stop = first + count
    if _has_redundant_column(problem, order, first.min(), stop.max()):
        return np.ones(len(first), bool)
    if len(first) == 1 or not _has_redundant_column(problem, order, first.max(), stop.min()):
        return np.zeros(len(first), bool)
    halves = np.array_split(np.argsort(first, kind="stable"), 2)
    is_redundant = np.empty(len(first), bool)
    for half in halves:
        is_redundant[half] = _verify_redundancy(problem, order, first[half], count[half])
    return is_redundant


def _has_redundant_column(
    problem: BatchedProblem, order: Int64Array | None, start: np.integer, stop: np.integer
) -> bool:
    block = problem.block.select_rows(slice(start, stop) if order is None else order[start:stop])
    values = np.hstack(block.x, dtype=np.float64)
    is_active = np.isfinite(values).all(axis=1) & (block.weights is None or block.weights != 0)
    options = problem.options
    arguments = problem.storage_epsilon, options.intercept, problem.backend, options.threads
    if not is_active.any():
        return True
    try:
        return bool(find_redundant_columns(values[is_active], *arguments))
    except ValueError:  # the columns differ by less than double-double resolves
        return True


def reject_fits(results: BatchedResults, index: slice | Int64Array, status: int) -> None:
    """Set the `status` of the fits at `index`, and replace their estimates by NaN."""
    results.status[index] = status
    for values in (results.r2, results.intercept, results.coef, results.errors):
        values[index] = np.nan


def _make_solver(problem: BatchedProblem, status: NDArray[np.uint8]) -> BatchedSolver:
    options = BatchedOptions(
        precision=Precision.FLOAT64,
        intercept=problem.options.intercept,
        standard_errors=problem.standard_errors,
        ridge=problem.options.get_uniform_ridge("A batched fit"),
        min_rows=float(min(problem.required_row_count, 2**62)),
        squared_storage_error=(ROUNDING_ERROR_FACTOR * problem.storage_epsilon) ** 2,
        moment_error=precision.FLOAT64_MOMENT_ERROR,
        coefficient_tolerance=precision.COEFFICIENT_TOLERANCE,
        residual_tolerance=precision.RESIDUAL_TOLERANCE,
        storage_error_tolerance=precision.RANK_SAFETY_MARGIN,
        max_sum=_MAX_SUM,
    )
    fit_count, n_variables = len(status), len(problem.storage_epsilon)
    results = BatchedResults(
        status=status,
        n_rows=np.zeros(fit_count, np.int64),
        r2=np.empty(fit_count),
        intercept=np.empty(fit_count),
        coef=np.empty((fit_count, n_variables)),
        errors=np.empty((fit_count, (n_variables + 2) * problem.standard_errors)),
        excluded=np.empty((0, n_variables), bool),
    )
    kernels, threads = problem.backend.batched, problem.options.threads
    return BatchedSolver(problem.block, options, results, kernels, threads)
