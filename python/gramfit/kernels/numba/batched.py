"""Batched fits, one per SIMD lane. See BatchedKernels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Int64Array
from gramfit.kernels.batched_protocol import (
    BatchedOptions,
    BatchedResults,
    WindowSegments,
    get_compiled_segments_per_task,
)
from gramfit.kernels.numba.batched_moments import (
    MERGE_SCRATCH_ARRAYS,
    add_row,
    clear_moments,
    copy_lane,
    count_fields,
    decay_moments,
    merge_lanes,
    read_moments,
    recenter,
    view_moments,
    write_moments,
)
from gramfit.kernels.numba.batched_numbers import DoubleDouble, get_data, view_array
from gramfit.kernels.numba.batched_solve import count_scratch_vectors, solve_lanes
from gramfit.kernels.numba.double_double import INTEGER_TYPES, split_integer
from gramfit.kernels.numba.jit import compile_kernel, inline_function
from gramfit.kernels.numba.simd import (
    LANES,
    allocate_aligned,
    get_pointer,
    read_scalar,
    select_if_zero,
    zeros,
)

get_segments_per_task = get_compiled_segments_per_task

_WORKING_MOMENTS = 3


class _Segments(NamedTuple):
    """Segments of a RowBlock as kernel arguments. The caller keeps the block alive."""

    columns: Int64Array  # address, row step, item size, integer type; the weights come last
    order: Int64Array  # empty for the block's row order
    decay: Float64Array  # empty for none
    first: Int64Array
    lengths: Int64Array
    panel: Float64Array  # for each step: the values, the weight, the lo components, the decay
    row_indices: Int64Array  # (steps, LANES): the rows of the block that the panel holds

    @classmethod
    def create(
        cls,
        block: RowBlock,
        order: Int64Array | None,
        decay: Float64Array | None,
        first: Int64Array,
        count: Int64Array,
        min_steps: int = 1,
    ) -> _Segments:
        parts = block.parts + (() if block.weights is None else (block.weights[:, None],))
        columns = [
            (part.ctypes.data + j * part.strides[1], part.strides[0], part.itemsize, integer_type)
            for part, integer_type in ((part, INTEGER_TYPES[part.dtype.kind]) for part in parts)
            for j in range(part.shape[1])
        ]
        steps = int(count.max(initial=min_steps))
        return cls(
            np.array(columns, np.int64),
            np.empty(0, np.int64) if order is None else order,
            _replace_none(decay),
            first,
            count,
            allocate_aligned(steps * (2 * block.n_columns + 2) * LANES),
            np.empty((steps, LANES), np.int64),
        )


class _WindowTails(NamedTuple):
    """The rows before each segment that its windows contain. An empty array stands for None."""

    starts: Int64Array
    suffix_first: Int64Array
    suffix_length: Int64Array
    middle_moments: Float64Array
    middle_decay: Float64Array


class _Workspace(NamedTuple):
    """The shape and precision of the moments, and scratch space for them."""

    q: int
    fields: int
    prototype: Any
    moments: Float64Array
    scratch: Float64Array
    fit_indices: Int64Array

    @classmethod
    def create(cls, options: BatchedOptions, suffixes: int = 0) -> _Workspace:
        q = len(options.squared_storage_error) + 1
        fields = count_fields(q, options.precision)
        return cls(
            q,
            fields,
            DoubleDouble(0.0, 0.0) if options.is_double_double else 0.0,
            allocate_aligned((_WORKING_MOMENTS + suffixes) * fields * LANES),
            allocate_aligned(max(MERGE_SCRATCH_ARRAYS * (q + 1), count_scratch_vectors(q)) * LANES),
            np.empty(LANES, np.int64),
        )


def sort_rows(codes: NDArray[np.int32], n_groups: int) -> tuple[Int64Array, Int64Array]:
    counts = np.bincount(codes + 1, minlength=n_groups + 1)[1:]
    order = np.empty(counts.sum(), np.int64)
    _scatter_rows(np.ascontiguousarray(codes), np.cumsum(counts) - counts, order)
    return order, counts


def find_window_starts(times: NDArray[Any], count: Int64Array, duration: float) -> Int64Array:
    starts = np.empty(len(times), np.int64)
    _find_window_starts(times, count, times.dtype.type(duration), starts)
    return starts


def split_windows(starts: Int64Array, max_length: int) -> Int64Array:
    is_first = np.zeros(len(starts), bool)
    _mark_segments(starts, max_length, is_first)
    return np.flatnonzero(is_first)


def compute_segment_moments(
    block: RowBlock,
    order: Int64Array | None,
    first: Int64Array,
    count: Int64Array,
    options: BatchedOptions,
    decay: Float64Array | None,
) -> Float64Array:
    workspace = _Workspace.create(options)
    moments = np.empty((len(first), workspace.fields))
    _accumulate_segments(workspace, _Segments.create(block, order, decay, first, count), moments)
    return moments


def merge_moments(
    left: Float64Array,
    right: Float64Array,
    options: BatchedOptions,
    left_decay: Float64Array | None,
) -> Float64Array:
    merged = np.array(left, order="C")
    _merge_arrays(
        _Workspace.create(options), merged.reshape(-1), np.ravel(right), _replace_none(left_decay)
    )
    return merged


def solve_moments(
    moments: Float64Array, fit_indices: Int64Array, options: BatchedOptions, results: BatchedResults
) -> None:
    _solve_array(
        _Workspace.create(options), np.ravel(moments), fit_indices, _drop_enum(options), results
    )


def solve_windows(
    block: RowBlock, windows: WindowSegments, options: BatchedOptions, results: BatchedResults
) -> None:
    suffix_steps = int(windows.suffix_length.max())
    segments = _Segments.create(
        block, windows.order, windows.decay, windows.first, windows.length, suffix_steps
    )
    tails = _WindowTails(
        np.empty(0, np.int64) if windows.starts is None else windows.starts,
        windows.suffix_first,
        windows.suffix_length,
        _replace_none(windows.middle_moments),
        _replace_none(windows.middle_decay),
    )
    workspace = _Workspace.create(options, suffix_steps + 1)
    _solve_windows(workspace, segments, tails, _drop_enum(options), results)


def _replace_none(values: Float64Array | None) -> Float64Array:
    return np.empty(0) if values is None else np.ravel(values)


def _drop_enum(options: Any) -> Any:
    """An Enum in an argument disables numba's fast dispatch. Kernels use `_Workspace.prototype`."""
    return options._replace(precision=None)


@compile_kernel
def _scatter_rows(codes: NDArray[np.int32], next_index: Int64Array, order: Int64Array) -> None:
    for row, code in enumerate(codes):
        if code >= 0:
            order[next_index[code]] = row
            next_index[code] += 1


@compile_kernel
def _find_window_starts(
    times: NDArray[Any], count: Int64Array, duration: Any, starts: Int64Array
) -> None:
    first = 0
    for length in count:
        start = first
        for position in range(first, first + length):
            while start < position and times[position] - times[start] >= duration:
                start += 1
            starts[position] = start
        first += length


@compile_kernel
def _mark_segments(starts: Int64Array, max_length: int, is_first: NDArray[np.bool_]) -> None:
    stop, max_start = 0, 0
    for position, start in enumerate(starts):
        if position >= stop or start > max_start:
            is_first[position] = True
            stop, max_start = position + max_length, min(position, start + max_length)


@inline_function
def _get_moments(workspace: _Workspace, index: int) -> Any:
    start = get_pointer(workspace.moments) + index * workspace.fields * LANES
    return view_moments(start, workspace.q, workspace.prototype)


@inline_function
def _get_row(segments: _Segments, step: int, q: int) -> Any:
    return view_array(get_pointer(segments.panel) + step * (2 * q + 2) * LANES, 0.0)


@inline_function
def _get_decay(segments: _Segments, step: int, q: int) -> Any:
    return _get_row(segments, step, q)[2 * q + 1]


@inline_function
def _load_factors(factors: Float64Array, begin: int, scratch: Any) -> Any:
    """Return the `factors` from index `begin`, with 1 in the lanes past their end."""
    for lane in range(LANES):
        scratch[lane] = factors[begin + lane] if begin + lane < len(factors) else 1.0
    return view_array(scratch, 0.0)[0]


@compile_kernel
def _pack_segments(
    segments: _Segments, begin: int, firsts: Int64Array, lengths: Int64Array, q: int
) -> int:
    """Pack LANES segments from index `begin` of `firsts`. Return their maximum length."""
    lanes = min(LANES, len(firsts) - begin)
    steps = 0
    for lane in range(lanes):
        steps = max(steps, lengths[begin + lane])
    for lane in range(LANES):
        first, length = (firsts[begin + lane], lengths[begin + lane]) if lane < lanes else (0, 0)
        for step in range(steps):
            is_present = step < length
            row = first + step if is_present else 0
            segments.row_indices[step, lane] = segments.order[row] if len(segments.order) else row
            values = get_data(_get_row(segments, step, q))
            values[q * LANES + lane] = is_present
            if len(segments.decay):
                factor = segments.decay[min(row, len(segments.decay) - 1)]
                values[(2 * q + 1) * LANES + lane] = factor if is_present else 1.0
    for j in range(len(segments.columns)):
        address, stride = segments.columns[j, 0], segments.columns[j, 1]
        size, integer_type = segments.columns[j, 2], segments.columns[j, 3]
        for step in range(steps):
            row = _get_row(segments, step, q)
            is_present, values = row[q], get_data(row) + j * LANES
            for lane in range(LANES):
                source = address + segments.row_indices[step, lane] * stride
                values[lane] = read_scalar(source, size)
            if integer_type:
                hi, lo = split_integer(row[j], integer_type)
                row[j] = hi
                if j < q:
                    row[q + 1 + j] = lo
            if j == q:
                row[q] = select_if_zero(is_present, 0.0, row[q])
    return steps


@compile_kernel
def _accumulate_segments(workspace: _Workspace, segments: _Segments, moments: Float64Array) -> None:
    q, fields, scratch = workspace.q, workspace.fields, get_pointer(workspace.scratch)
    total, row_moments = _get_moments(workspace, 0), _get_moments(workspace, 1)
    for begin in range(0, len(segments.first), LANES):
        clear_moments(total, fields)
        for step in range(_pack_segments(segments, begin, segments.first, segments.lengths, q)):
            if len(segments.decay):
                decay_moments(total, _get_decay(segments, step, q), q)
            add_row(total, _get_row(segments, step, q), 1.0, total, row_moments, q, scratch)
        lanes = min(LANES, len(segments.first) - begin)
        write_moments(total, get_pointer(moments) + begin * fields, lanes, fields)


@compile_kernel
def _merge_arrays(
    workspace: _Workspace, left: Float64Array, right: Float64Array, left_decay: Float64Array
) -> None:
    a, b, fields = _get_moments(workspace, 0), _get_moments(workspace, 1), workspace.fields
    for start in range(0, len(left), LANES * fields):
        lanes = min(LANES, (len(left) - start) // fields)
        read_moments(a, get_pointer(left) + start, lanes, fields)
        read_moments(b, get_pointer(right) + start, lanes, fields)
        if len(left_decay):
            factor = _load_factors(left_decay, start // fields, get_pointer(workspace.scratch))
            decay_moments(a, factor, workspace.q)
        merge_lanes(a, b, a, workspace.q, get_pointer(workspace.scratch))
        recenter(a, workspace.q)
        write_moments(a, get_pointer(left) + start, lanes, fields)


@compile_kernel
def _solve_array(
    workspace: _Workspace,
    moments: Float64Array,
    fit_indices: Int64Array,
    options: BatchedOptions,
    results: BatchedResults,
) -> None:
    q, fields, scratch = workspace.q, workspace.fields, get_pointer(workspace.scratch)
    lane_moments = _get_moments(workspace, 2)
    for begin in range(0, len(fit_indices), LANES):
        lanes = min(LANES, len(fit_indices) - begin)
        for lane in range(LANES):
            workspace.fit_indices[lane] = fit_indices[begin + lane] if lane < lanes else -1
        read_moments(lane_moments, get_pointer(moments) + begin * fields, lanes, fields)
        solve_lanes(lane_moments, q, workspace.fit_indices, options, results, scratch)


@compile_kernel
def _solve_windows(
    workspace: _Workspace,
    segments: _Segments,
    tails: _WindowTails,
    options: BatchedOptions,
    results: BatchedResults,
) -> None:
    q, fields, scratch = workspace.q, workspace.fields, get_pointer(workspace.scratch)
    prefix, row_moments = _get_moments(workspace, 0), _get_moments(workspace, 1)
    window_moments, has_decay = _get_moments(workspace, 2), len(segments.decay) > 0
    for begin in range(0, len(segments.first), LANES):
        lanes = min(LANES, len(segments.first) - begin)
        suffix_steps = _pack_segments(segments, begin, tails.suffix_first, tails.suffix_length, q)
        # Entry s holds the suffix rows from step s.
        clear_moments(_get_moments(workspace, _WORKING_MOMENTS + suffix_steps), fields)
        factor = zeros(1) + 1.0
        for step in range(suffix_steps - 1, -1, -1):
            later = _get_moments(workspace, _WORKING_MOMENTS + step + 1)
            suffix = _get_moments(workspace, _WORKING_MOMENTS + step)
            add_row(later, _get_row(segments, step, q), factor, suffix, row_moments, q, scratch)
            if has_decay:
                factor = factor * _get_decay(segments, step, q)
        middle_lanes = lanes if len(tails.middle_moments) else 0
        read_moments(
            prefix, get_pointer(tails.middle_moments) + begin * fields, middle_lanes, fields
        )
        factor = _load_factors(tails.middle_decay, begin, scratch)
        for step in range(_pack_segments(segments, begin, segments.first, segments.lengths, q)):
            for lane in range(LANES):
                in_segment = lane < lanes and step < segments.lengths[begin + lane]
                workspace.fit_indices[lane] = segments.row_indices[step, lane] if in_segment else -1
            suffix = _get_moments(workspace, _WORKING_MOMENTS + min(step, suffix_steps))
            if len(tails.starts) or has_decay:
                for lane in range(LANES):
                    index = min(step, suffix_steps)
                    if len(tails.starts) and workspace.fit_indices[lane] >= 0:
                        start = tails.starts[segments.first[begin + lane] + step]
                        index = start - tails.suffix_first[begin + lane]
                    source = _get_moments(workspace, _WORKING_MOMENTS + index)
                    copy_lane(source, window_moments, lane, fields)
                suffix = window_moments
            if has_decay:
                factor = factor * _get_decay(segments, step, q)
                decay_moments(prefix, _get_decay(segments, step, q), q)
                decay_moments(suffix, factor, q)
            add_row(prefix, _get_row(segments, step, q), 1.0, prefix, row_moments, q, scratch)
            merge_lanes(prefix, suffix, window_moments, q, scratch)
            solve_lanes(window_moments, q, workspace.fit_indices, options, results, scratch)
