"""One fit for each row, from the window that ends there.

The window ends are split into segments, which the kernels process in parallel lanes. A window is
the merge of three parts, so no row is ever subtracted: a suffix of the rows in which the segment's
windows start, the middle rows that all of them contain, and a prefix of the segment.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.errors import InvalidValueError
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import run_tasks
from gramfit.core.types import Float64Array, Int64Array
from gramfit.inputs.timeline import enumerate_parts
from gramfit.kernels.batched_protocol import (
    NOT_FINITE,
    OK,
    TOO_FEW_ROWS,
    UNDECIDED,
    WindowSegments,
)
from gramfit.kernels.batched_scan import MomentSequence, scan_prefixes, scan_suffixes
from gramfit.solvers.batched.solver import (
    SEGMENT_ROWS,
    BatchedProblem,
    BatchedSolution,
    BatchedSolver,
    Segments,
    reject_fits,
    solve_batch,
)
from gramfit.solvers.batched.windows import Windows

_MAX_DECAYED_RATIO = 1e120  # its inverse square is above the minimum pivot


class _Segments(NamedTuple):
    """Ascending segments of window ends. The middle rows are from `suffix_stop` to `first`."""

    first: Int64Array
    length: Int64Array
    suffix_first: Int64Array
    suffix_stop: Int64Array


def solve_rolling(problem: BatchedProblem, windows: Windows, skipped_count: int) -> BatchedSolution:
    """Solve each row's window, except the first `skipped_count` of each group.

    Rows with tied times share the result of the last one.
    """
    timeline = windows.timeline

    def get_segments(rows: Int64Array) -> Segments:
        ends = timeline.get_positions(rows)
        starts = windows.get_starts(ends)
        return timeline.order, starts, ends + 1 - starts

    status = np.full(problem.block.n_rows, UNDECIDED, np.uint8)
    tied_rows, last_rows = timeline.find_tied_rows()
    status[tied_rows] = status[timeline.omitted_rows] = OK  # the kernels skip these
    segments = _split_positions(problem, windows)
    solution = solve_batch(
        problem, status, partial(_solve_selected, windows, segments), get_segments
    )
    results, absent_levels = solution
    if len(tied_rows):
        arrays: list[NDArray[Any]] = [
            values for values in results if values is not results.excluded
        ]
        if absent_levels is not None:
            arrays += [
                absent_levels.excluded,
                absent_levels.unidentified,
                *absent_levels.absent.values(),
            ]
        for values in arrays:
            values[tied_rows] = values[last_rows]
    if len(timeline.omitted_rows):
        reject_fits(results, timeline.omitted_rows, NOT_FINITE)
    if skipped_count:
        reject_fits(results, timeline.find_leading_rows(skipped_count), TOO_FEW_ROWS)
    return solution


def _compute_lengths(first: Int64Array, stop: int) -> Int64Array:
    return np.concatenate([first[1:], [stop]]) - first


def _split_positions(problem: BatchedProblem, windows: Windows) -> _Segments:
    timeline, window = windows.timeline, windows.row_count
    if windows.starts is not None:
        first = problem.backend.batched.split_windows(windows.starts, SEGMENT_ROWS)
        length = _compute_lengths(first, len(windows.starts))
        suffix_first, last_start = windows.starts[first], windows.starts[first + length - 1]
        suffix_stop = np.where(first - suffix_first <= SEGMENT_ROWS, first, last_start)
        return _Segments(first, length, suffix_first, suffix_stop)
    # Blocks of `window` rows are split alike, so that each suffix ends where a segment does.
    per_block = -(-window // SEGMENT_ROWS)
    max_length = -(-window // per_block)
    block_count, remainder = divmod(timeline.group_count, window)
    counts = block_count * per_block - (-remainder // max_length)
    offsets = enumerate_parts(counts)
    if per_block > 1:
        offsets = offsets // per_block * window + offsets % per_block * max_length
    else:
        offsets *= window
    group_first = timeline.group_first.repeat(counts)
    first = group_first + offsets
    length = _compute_lengths(first, timeline.position_count)
    suffix_first = np.maximum(first + (1 - window), group_first)
    suffix_stop = first if per_block == 1 else np.maximum(first + length - window, group_first)
    return _Segments(first, length, suffix_first, suffix_stop)


def _solve_selected(
    windows: Windows, all_segments: _Segments, solver: BatchedSolver, rows: Int64Array | None
) -> None:
    """Solve the windows of `rows`, or of all rows for None."""
    segments, timeline = all_segments, windows.timeline
    if rows is not None:
        if windows.halflife is not None and solver.options.is_double_double:
            _check_magnitudes(solver.block)
        is_selected = np.zeros(len(segments.first), bool)
        is_selected[np.searchsorted(segments.first, timeline.get_positions(rows), "right") - 1] = (
            True
        )
        segments = _Segments(*(values[is_selected] for values in segments))
    first, length, suffix_first, suffix_stop = segments
    suffix_length, decay = suffix_stop - suffix_first, windows.decay
    middle = None
    if (suffix_stop < first).any():
        middle = _MiddleMoments(solver, windows, all_segments.first, suffix_stop, first)

    def run_task(task: slice | Int64Array) -> None:
        moments, middle_decay = None, None
        if middle is not None:
            moments = middle.compute_moments(task)
            middle_decay = _compute_range_decay(windows, suffix_stop[task], first[task])
        parts = first[task], length[task], suffix_first[task], suffix_length[task]
        selected = WindowSegments(
            timeline.order, decay, windows.starts, *parts, moments, middle_decay
        )
        solver.kernels.solve_windows(solver.block, selected, solver.options, solver.results)

    tasks = _split_tasks(solver, windows, first, np.maximum(length, suffix_length), solves=True)
    run_tasks(run_task, tasks, solver.threads)


def _check_magnitudes(block: RowBlock) -> None:
    """Refuse an outlier whose scale would outlast its weight, and make later squares underflow."""
    for argument, parts in (("X", block.x), ("y", block.y)):
        for column in (column for part in parts if part.dtype == np.float64 for column in part.T):
            magnitudes = np.abs(column)
            is_used = (magnitudes > 0) & (magnitudes < np.inf)
            if block.weights is not None:
                is_used &= block.weights > 0
            used = magnitudes[is_used]
            limit = float(used.max(initial=0)) / _MAX_DECAYED_RATIO
            if 2 * np.count_nonzero(used < limit) > len(used):
                row = int(np.where(is_used, magnitudes, 0).argmax())
                raise InvalidValueError(
                    f"{argument} has the value {column[row]:g}",
                    f"With halflife, the limit is {_MAX_DECAYED_RATIO:g} times the median "
                    'magnitude of its column. Replace it by NaN, and pass missing="drop".',
                    argument,
                    row,
                )


def _split_tasks(
    solver: BatchedSolver, windows: Windows, first: Int64Array, length: Int64Array, *, solves: bool
) -> Sequence[slice | Int64Array]:
    """Split segments into tasks. Kernels pad to the longest, so each has similar lengths."""

    def split_range(count: int, max_length: int) -> list[slice]:
        return solver.split_segments(count, max_length, max_length if solves else 1)

    order, max_length = windows.timeline.order, max(1, int(length.max()))
    if order is None and (len(length) < 3 or 4 * length.sum() > 3 * len(length) * max_length):
        return split_range(len(length), max_length)
    # In the order of their first rows, the segments of interleaved groups share cache lines.
    indices = np.arange(len(first)) if order is None else np.argsort(order[first])
    exponents = np.frexp(np.maximum(length[indices] - 1, 0))[1]
    tasks = []
    for exponent in np.flatnonzero(np.bincount(exponents))[::-1].tolist():
        similar = indices[exponents == exponent]
        tasks += [similar[task] for task in split_range(len(similar), 1 << exponent)]
    return tasks


def _compute_range_decay(
    windows: Windows, first: Int64Array, stop: Int64Array
) -> Float64Array | None:
    """Return the factor by which the positions from `first` to `stop` decay all earlier ones."""
    if windows.halflife is None:
        return None
    earlier = np.maximum(first - 1, windows.timeline.get_group_first(first))
    return windows.compute_decay(earlier, np.maximum(stop - 1, earlier))


class _MiddleMoments:
    """The moments of the ranges of positions from `first` to `stop`, in constant time for each.

    The ranges are cut into pieces of at most SEGMENT_ROWS rows. The pieces form blocks, such that
    each range is a suffix of one block and a prefix of the next.
    """

    def __init__(
        self,
        solver: BatchedSolver,
        windows: Windows,
        segment_first: Int64Array,
        first: Int64Array,
        stop: Int64Array,
    ) -> None:
        is_empty = first == stop
        first, stop = first[~is_empty], stop[~is_empty]
        cuts = np.sort(np.concatenate([segment_first, first]))
        cuts = cuts[(np.diff(cuts, prepend=-1) != 0) & (cuts < stop[-1])]
        # Keep the pieces that are in a range. `ranges` has the first range of each.
        ranges = np.searchsorted(stop, cuts, "right")
        is_used = first[ranges] <= cuts
        piece_first, piece_stop = cuts[is_used], np.append(cuts[1:], stop[-1])[is_used]
        lower, upper = np.searchsorted(piece_first, first), np.searchsorted(piece_first, stop) - 1
        block_first = solver.kernels.split_windows(lower[ranges[is_used]], len(piece_first))
        blocks = block_first.repeat(_compute_lengths(block_first, len(piece_first)))

        length = piece_stop - piece_first
        tasks = _split_tasks(solver, windows, piece_first, length, solves=False)
        order = windows.timeline.order
        moments = solver.compute_moments(order, piece_first, length, tasks, windows.decay)
        decay = _compute_range_decay(windows, piece_first, piece_stop)
        pieces = MomentSequence(moments, decay, blocks)
        has_suffix = blocks[lower] != blocks[upper]
        self.merge = solver.merge_moments
        self.prefixes = scan_prefixes(pieces, self.merge)
        self.suffixes = scan_suffixes(pieces, self.merge) if has_suffix.any() else pieces
        self.lower, self.upper = np.full((2, len(is_empty)), -1)  # -1 stands for no rows
        self.lower[~is_empty], self.upper[~is_empty] = np.where(has_suffix, lower, -1), upper

    def compute_moments(self, indices: slice | Int64Array) -> Float64Array:
        lower, upper = self.lower[indices], self.upper[indices]
        suffixes, prefixes = self.suffixes.moments[lower], self.prefixes.moments[upper]
        suffixes[lower < 0], prefixes[upper < 0] = 0.0, 0.0
        decay = self.prefixes.decay
        return self.merge(suffixes, prefixes, None if decay is None else decay[upper])
