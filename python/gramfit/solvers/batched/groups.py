"""One fit for each group of rows."""

from functools import partial

import numpy as np

from gramfit.core.threads import run_tasks
from gramfit.core.types import Float64Array, Int64Array
from gramfit.inputs.group_keys import Groups
from gramfit.kernels.batched_protocol import UNDECIDED
from gramfit.solvers.batched.solver import (
    SEGMENT_ROWS,
    BatchedProblem,
    BatchedSolution,
    BatchedSolver,
    solve_batch,
)


def solve_groups(problem: BatchedProblem, groups: Groups) -> BatchedSolution:
    status = np.full(len(groups.keys), UNDECIDED, np.uint8)
    return solve_batch(problem, status, partial(_solve_selected, groups), groups.get_segments)


def _solve_selected(groups: Groups, solver: BatchedSolver, indices: Int64Array | None) -> None:
    indices = np.arange(len(groups.keys)) if indices is None else indices
    is_long = groups.count[indices] > SEGMENT_ROWS
    short, long = indices[~is_long], indices[is_long]

    def solve_short(task: Int64Array) -> None:
        fit_indices = short[task]
        segments = groups.get_segments(fit_indices)
        moments = solver.kernels.compute_segment_moments(
            solver.block, *segments, solver.options, None
        )
        solver.solve_moments(moments, fit_indices)

    run_tasks(solve_short, _split_by_length(solver, groups.count[short]), solver.threads)
    if len(long):
        moments = _reduce_segments(solver, *groups.get_segments(long))
        tasks = solver.split_segments(len(long), 1)
        run_tasks(lambda t: solver.solve_moments(moments[t], long[t]), tasks, solver.threads)


def _reduce_segments(
    solver: BatchedSolver, order: Int64Array | None, first: Int64Array, count: Int64Array
) -> Float64Array:
    """Split each group into segments, and merge their moments pairwise."""
    segment_counts = -(-count // SEGMENT_ROWS)
    starts = np.cumsum(segment_counts) - segment_counts
    group = np.repeat(np.arange(len(count)), segment_counts)
    index = np.arange(len(group)) - starts[group]
    offsets = index * count[group] // segment_counts[group]
    lengths = (index + 1) * count[group] // segment_counts[group] - offsets
    tasks = _split_by_length(solver, lengths)
    moments = solver.compute_moments(order, first[group] + offsets, lengths, tasks)
    remaining = segment_counts[group] - index - 1
    left, step = np.arange(len(group)), 1
    while len(left := left[(index[left] % (2 * step) == 0) & (remaining[left] >= step)]):
        for task in solver.split_segments(len(left), 1):
            segments = left[task]
            moments[segments] = solver.merge_moments(moments[segments], moments[segments + step])
        step *= 2
    return moments[starts]


def _split_by_length(solver: BatchedSolver, lengths: Int64Array) -> list[Int64Array]:
    """Split segments into tasks of similar `lengths`, since kernels pad to the longest."""
    order = np.argsort(-lengths.astype(np.int16), kind="stable")
    tasks = []
    while len(order):
        size = solver.get_segments_per_task(int(lengths[order[0]]))
        tasks.append(order[:size])
        order = order[size:]
    return tasks
