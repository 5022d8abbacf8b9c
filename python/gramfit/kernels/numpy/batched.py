"""Batched fits, vectorized across the fits. See BatchedKernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.double_double import DoubleDouble, add_exactly, to_float64
from gramfit.core.panel import split_int64
from gramfit.core.row_block import RowBlock
from gramfit.core.types import BoolArray, Float64Array, Int64Array, RealArray
from gramfit.kernels.batched_protocol import BatchedOptions, BatchedResults, WindowSegments
from gramfit.kernels.batched_scan import MomentSequence, scan_prefixes, scan_suffixes
from gramfit.kernels.numpy.batched_moments import (
    CenteredMoments,
    get_triangle_indices,
    scale_number,
    select_number,
)
from gramfit.kernels.numpy.batched_solve import solve_unpacked

_TASK_VALUES = 1 << 18  # in the largest temporaries
_MIN_SCALE = 2.0**-1022


def get_segments_per_task(n_columns: int, rows: int, fits: int) -> int:
    return max(1, _TASK_VALUES // (rows * n_columns + fits * n_columns**2))


def sort_rows(codes: NDArray[np.int32], n_groups: int) -> tuple[Int64Array, Int64Array]:
    counts = np.bincount(codes + 1, minlength=n_groups + 1)
    if 2**15 <= n_groups < 2**31 and len(codes) < 2**32:  # a vectorized sort of (code, index)
        order = np.sort(codes.astype(np.int64) << 32 | np.arange(len(codes))) & (2**32 - 1)
    else:
        narrow = codes.astype(np.int16) if n_groups < 2**15 else codes  # these get a radix sort
        order = np.argsort(narrow, kind="stable")
    return order[counts[0] :], counts[1:]


@np.errstate(over="ignore")
def find_window_starts(times: NDArray[Any], count: Int64Array, duration: float) -> Int64Array:
    group_first = np.repeat(np.cumsum(count) - count, count)
    starts = np.arange(len(times))
    for bit in reversed(range(int(count.max()).bit_length())):  # a binary search for all at once
        candidates = np.maximum(starts - (1 << bit), group_first)
        np.copyto(starts, candidates, where=times - times[candidates] < duration)
    return starts


def split_windows(starts: Int64Array, max_length: int) -> Int64Array:
    positions = np.arange(len(starts))
    stops = np.searchsorted(starts, np.minimum(positions, starts + max_length), "right")
    stops = np.minimum(stops, positions + max_length)
    firsts = [0]
    while (stop := stops.item(firsts[-1])) < len(starts):
        firsts.append(stop)
    return np.array(firsts)


@np.errstate(all="ignore")
def compute_segment_moments(
    block: RowBlock,
    order: Int64Array | None,
    first: Int64Array,
    count: Int64Array,
    options: BatchedOptions,
    decay: Float64Array | None,
) -> Float64Array:
    steps = np.arange(count.max(initial=1))
    is_present = steps < count[:, None]
    positions = np.where(is_present, first[:, None] + steps, 0)
    factors = None
    if decay is not None:
        factors = np.ones(positions.shape)
        later_decay = _read_decay(decay, positions, is_present)[:, :0:-1]
        factors[:, :-1] = np.cumprod(later_decay, axis=1)[:, ::-1]
    rows = positions if order is None else order[positions]
    return _compute_centered_moments(block, rows, is_present, options, factors).pack()


@np.errstate(all="ignore")
def merge_moments(
    left: Float64Array,
    right: Float64Array,
    options: BatchedOptions,
    left_decay: Float64Array | None,
) -> Float64Array:
    a, b = CenteredMoments.unpack(left, options), CenteredMoments.unpack(right, options)
    if left_decay is not None:
        a = a.apply_decay(left_decay)
    if options.is_double_double:
        scale = np.maximum(np.maximum(a.scale, b.scale), _MIN_SCALE)
        a, b = a.rescale(scale), b.rescale(scale)
    weight = a.weight + b.weight
    mean_difference = _subtract(b.shift, a.shift, options) + (b.offset - a.offset)
    b_has_max = b.max_weight > a.max_weight
    fraction = select_number(b_has_max, a.weight, b.weight) / (
        weight + (to_float64(weight) == 0) * 1.0
    )
    offset = select_number(b_has_max, b.offset, a.offset) + mean_difference * select_number(
        b_has_max, -fraction, fraction
    )
    weighted = mean_difference * (fraction * select_number(b_has_max, b.weight, a.weight))
    i, j = get_triangle_indices(len(mean_difference))
    products = a.products + b.products + weighted[i] * mean_difference[j]
    # The shift moves to the mean, so that an outlier costs no digits in later merges.
    shift = np.where(b_has_max, b.shift, a.shift)
    mean = shift + to_float64(offset)
    offset = offset - _subtract(mean, shift, options)
    max_weight = np.maximum(a.max_weight, b.max_weight)
    return CenteredMoments(
        a.count + b.count, max_weight, mean, a.scale, weight, offset, products
    ).pack()


@np.errstate(all="ignore")
def solve_moments(
    moments: Float64Array, fit_indices: Int64Array, options: BatchedOptions, results: BatchedResults
) -> None:
    solve_unpacked(CenteredMoments.unpack(moments, options), fit_indices, options, results)


@np.errstate(all="ignore")
def solve_windows(
    block: RowBlock, windows: WindowSegments, options: BatchedOptions, results: BatchedResults
) -> None:
    def merge(left: Float64Array, right: Float64Array, decay: Float64Array | None) -> Float64Array:
        return merge_moments(left, right, options, decay)

    def read_sequence(positions: Int64Array, is_present: BoolArray) -> MomentSequence:
        positions = np.where(is_present, positions, 0)
        rows = positions if windows.order is None else windows.order[positions]
        moments = _compute_centered_moments(block, rows[..., None], is_present[..., None], options)
        decay = None if windows.decay is None else _read_decay(windows.decay, positions, is_present)
        return MomentSequence(moments.pack(), decay)

    steps = np.arange(windows.length.max())[:, None]
    ends, is_requested = windows.first + steps, steps < windows.length
    last_rows = read_sequence(ends, is_requested)
    if windows.middle_moments is not None:
        decay = None if last_rows.decay is None else last_rows.decay[0]
        last_rows.moments[0] = merge(windows.middle_moments, last_rows.moments[0], decay)
    moments, decay, _ = scan_prefixes(last_rows, merge)
    if max_suffix_length := int(windows.suffix_length.max()):
        offsets = np.arange(max(max_suffix_length + 1, len(steps)))[:, None]
        first_rows = read_sequence(windows.suffix_first + offsets, offsets < windows.suffix_length)
        suffixes = scan_suffixes(first_rows, merge).moments
        if windows.starts is not None:
            indices = (
                windows.starts[np.where(is_requested, ends, windows.first)] - windows.suffix_first
            )
            fields = np.take_along_axis(np.moveaxis(suffixes, -1, 0), indices[None], axis=1)
            suffixes = np.moveaxis(fields, 0, -1)
        if decay is not None and windows.middle_decay is not None:
            decay = decay * windows.middle_decay
        moments = merge(suffixes[: len(steps)], moments, decay)
    ends = ends[is_requested]
    rows = ends if windows.order is None else windows.order[ends]
    solve_moments(np.moveaxis(moments, -1, 0)[:, is_requested].T, rows, options, results)


def _read_decay(decay: Float64Array, positions: Int64Array, is_present: BoolArray) -> Float64Array:
    return np.where(is_present, decay if len(decay) == 1 else decay[positions], 1.0)


def _compute_centered_moments(
    block: RowBlock,
    rows: Int64Array,
    is_present: BoolArray,
    options: BatchedOptions,
    factors: Float64Array | None = None,
) -> CenteredMoments:
    """Return the moments along the last axis of `rows`, with the weights times `factors`."""
    values = _read_rows(block, rows, options)
    weights: Any = is_present * 1.0
    if block.weights is not None:
        weights = np.where(is_present, block.weights[rows].astype(np.float64), 0.0)
    count = np.count_nonzero(weights, axis=-1) * 1.0
    finite = np.isfinite(to_float64(values)).all(axis=0) & np.isfinite(weights)
    nan_flag = np.where((~finite & (weights != 0)).any(axis=-1), np.nan, 0.0)
    weights[~finite] = 0.0
    values[:, weights == 0] = 0.0

    scale = np.empty((0, *count.shape))
    if options.is_double_double:
        scale = _compute_scale(np.concatenate([np.abs(values.hi), weights[None]]).max(axis=-1))
        values, weights = (
            scale_number(values, 1 / scale[:-1, ..., None]),
            weights / scale[-1, ..., None],
        )
    if factors is not None:
        weights = weights * factors
    max_index = weights.argmax(axis=-1)[None, ..., None]
    shift = np.take_along_axis(to_float64(values), max_index, axis=-1)
    values = values - shift
    if not options.is_double_double:
        values = to_float64(values)
    weight = _subtract(weights, 0.0, options).sum(-1)
    offset = _sum_products(values, weights) / (weight + (to_float64(weight) == 0) * 1.0)
    i, _ = get_triangle_indices(len(values))
    products = scale_number(offset[i], 0.0)
    if rows.shape[-1] > 1:
        values = values - offset[..., None]
        weighted = values * weights
        for column in range(len(values)):
            products[i == column] = _sum_products(values[column:], weighted[column])
    max_weight = weights.max(axis=-1)
    return CenteredMoments(
        count, max_weight, shift[..., 0], scale, weight + nan_flag, offset, products
    )


def _read_rows(block: RowBlock, rows: Int64Array, options: BatchedOptions) -> RealArray:
    """Gather `rows` of each column, in double-double if `options` or an int64 column needs it."""
    columns = [column for part in block.parts for column in part.T]
    values: RealArray = np.empty((len(columns), *rows.shape))
    if options.is_double_double or any(column.dtype.kind in "iu" for column in columns):
        values = DoubleDouble(values, np.empty_like(values))
    for position, column in enumerate(columns):
        values[position] = split_int64(column[rows]) if column.dtype.kind in "iu" else column[rows]
    return values


def _compute_scale(magnitude: Float64Array) -> Float64Array:
    """A power of four within a factor of four of each magnitude."""
    return np.ldexp(1.0, (np.frexp(np.maximum(magnitude, _MIN_SCALE))[1] - 1) & ~1)


def _subtract(a: Float64Array, b: Float64Array | float, options: BatchedOptions) -> RealArray:
    return add_exactly(a, -b) if options.is_double_double else a - b


def _sum_products(a: RealArray, b: RealArray) -> RealArray:
    return (a * b).sum(-1) if isinstance(a, DoubleDouble) else np.einsum("...i,...i->...", a, b)
