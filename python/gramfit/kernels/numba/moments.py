"""The moments: inner products of all pairs of a panel's columns, in register tiles."""

from functools import partial
from typing import Any

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import map_ordered, split_range
from gramfit.core.types import Float64Array, Precision
from gramfit.kernels.numba.double_double import add_exactly
from gramfit.kernels.numba.jit import compile_kernel, inline_function
from gramfit.kernels.numba.panel import (
    PanelLayout,
    apply_weights,
    get_prefetch_address,
    pack_panel,
    pad_row_count,
    split_tasks,
)
from gramfit.kernels.numba.simd import (
    LANES,
    UNROLL,
    broadcast,
    fma,
    get_pointer,
    load,
    load_register,
    minimum,
    multiply_add,
    negate,
    prefetch,
    repeat,
    select_if_zero,
    sqrt,
    store,
    sum_lanes,
    zeros,
)
from gramfit.kernels.protocol import MomentSums

_BLOCK_ROWS = 256  # bounds the accumulated rounding error of float64 sums and lo components
_CARRY_ROWS = 32 * LANES  # rows between renormalizations
_MIN_TASK_ROWS = 2048  # amortizes clearing and merging a wide task's sums
_MAX_PACK_PREFETCH_COLUMNS = 13  # above this, the tile loop prefetches instead
_BAND = 256  # design columns per task: they fit the L2 cache, and tasks stay short
# A tile is _SIDE by UNROLL columns, and its sums occupy half the registers. Double-double
# processes it in two halves.
_SIDE = LANES // 2
_HALF = UNROLL // 2
_TILE = _SIDE * UNROLL
_HALF_TILE = _SIDE * _HALF


@inline_function
def _multiply_tile(a: Any, b: Any, stride: int, rows: int, prefetches: Any) -> Any:
    sums = zeros(_TILE)
    for row in range(0, rows, LANES):
        prefetch(prefetches[0] + row * prefetches[1])
        right = repeat(load(b + row, stride, UNROLL, LANES), _SIDE)
        sums = multiply_add(load(a + row, stride, _SIDE, LANES), right, sums)
    return sum_lanes(sums, _SIDE)


@inline_function
def _multiply_half_tile_exactly(
    a: Any, b: Any, stride: int, rows: int, a_norms: Any, b_norms: Any, prefetches: Any
) -> Any:
    # Sums that start at 2.5|a||b| stay above |a||b|, which bounds every step. So `hi - total` is
    # exact, the second fma gets what the first rounded away, and the lanes add up exactly.
    bias = (broadcast(a_norms, 1, _SIDE) * 2.5) * repeat(broadcast(b_norms, 1, _HALF), _SIDE)
    hi, lo = bias, zeros(_HALF_TILE)
    for first in range(0, rows, _CARRY_ROWS):
        for row in range(first, min(first + _CARRY_ROWS, rows), LANES):
            prefetch(prefetches[0] + row * prefetches[1])
            left = load(a + row, stride, _SIDE, LANES)
            right = repeat(load(b + row, stride, _HALF, LANES), _SIDE)
            total = fma(left, right, hi)
            hi, lo = total, lo + fma(left, right, hi - total)
        total = hi + lo
        hi, lo = total, lo + (hi - total)
    return sum_lanes(hi - bias, _SIDE), sum_lanes(lo, _SIDE)


@inline_function
def _compute_norms(columns: Any, count: int, stride: int, rows: int, norms: Any) -> None:
    for column in range(0, count, UNROLL):
        squares = zeros(UNROLL)
        for row in range(0, rows, LANES):
            values = load(columns + (column * stride + row), stride, UNROLL, LANES)
            squares = multiply_add(values, values, squares)
        store(norms + column, 0, sqrt(sum_lanes(squares, UNROLL)))


@inline_function
def _has_nonzero(values: Any) -> bool:
    has_nonzero = False
    for index in range(UNROLL):
        has_nonzero |= values[index] != 0
    return has_nonzero


@inline_function
def _add_tile(out: Any, stride: int, lo_offset: int, values: Any) -> None:
    hi, error = add_exactly(load(out, stride, UNROLL, _SIDE), values)
    store(out, stride, hi)
    store(out + lo_offset, stride, load(out + lo_offset, stride, UNROLL, _SIDE) + error)


@inline_function
def _add_half_tile(out: Any, stride: int, lo_offset: int, values: Any, values_lo: Any) -> None:
    hi, error = add_exactly(load(out, stride, _HALF, _SIDE), values)
    hi, lo = add_exactly(hi, load(out + lo_offset, stride, _HALF, _SIDE) + (error + values_lo))
    store(out, stride, hi)
    store(out + lo_offset, stride, lo)


@compile_kernel
def _accumulate_band(
    layout: PanelLayout,
    start: int,
    stop: int,
    first: int,
    panel: Float64Array,
    norms: Float64Array,
    sums: Float64Array,
) -> tuple[int, float]:
    """Add the product of columns j and first + i to sums[:, j - first, i], for j >= first + i.

    The last UNROLL columns of `sums` get the diagonal tiles below the band, which hold the targets'
    squares. Return the active row count and the maximum weight.
    """
    components, height, stride = panel.shape
    columns, lo_offset, norm_data = get_pointer(panel), height * stride, get_pointer(norms)
    width, sums_lo_offset = sums.shape[2], sums.shape[1] * sums.shape[2]
    last, column_count = first + width - UNROLL, layout.column_count
    step = layout.parts[0, 4]
    tile_stop = width if last >= layout.design_column_count else last - first
    active_counts, negated_max = zeros(1), zeros(1)
    for block_rows in range(start, stop, _BLOCK_ROWS):
        rows = min(_BLOCK_ROWS, stop - block_rows)
        pack_panel(layout, block_rows, rows, panel)
        apply_weights(layout, rows, panel)
        rows = pad_row_count(rows)
        for row in range(0, rows, LANES):
            weight = load_register(columns + (layout.weight_column * stride + row))
            active_counts = active_counts + select_if_zero(weight, 0.0, 1.0)
            negated_max = minimum(negated_max, negate(weight))
        for component in range(2 if components == 2 else 0):
            values = columns + component * lo_offset
            _compute_norms(values, column_count, stride, rows, norm_data + component * height)
        prefetch_count = 0
        for j in range(first, column_count, UNROLL):
            b = columns + j * stride
            for column in range(0, tile_stop, _SIDE):
                i = first + column if first + column < last else j + first + column - last
                if first + column >= j + UNROLL:
                    break
                a, out = columns + i * stride, get_pointer(sums) + ((j - first) * width + column)
                prefetch_count += 1
                next_column = columns + min(prefetch_count, column_count) * stride
                prefetches = get_prefetch_address(next_column, stride), step
                if components == 1:
                    tile = _multiply_tile(a, b, stride, rows, prefetches)
                    _add_tile(out, width, sums_lo_offset, tile)
                    continue
                for component in range(2):  # a_lo·b and a·b_lo, where packing was not exact
                    if _has_nonzero(norm_data + (height + (j if component else i))):
                        left, right = a + lo_offset * (1 - component), b + lo_offset * component
                        tile = _multiply_tile(left, right, stride, rows, prefetches)
                        out_lo = out + sums_lo_offset
                        store(out_lo, width, load(out_lo, width, UNROLL, _SIDE) + tile)
                for k in range(0, UNROLL, _HALF):
                    hi, lo = _multiply_half_tile_exactly(
                        a,
                        b + k * stride,
                        stride,
                        rows,
                        norm_data + i,
                        norm_data + (j + k),
                        prefetches,
                    )
                    _add_half_tile(out + k * width, width, sums_lo_offset, hi, lo)
    store(columns, 0, active_counts)
    store(columns + LANES, 0, negated_max)
    count, max_weight = 0.0, 0.0
    for lane in range(LANES):
        count, max_weight = count + columns[lane], max(max_weight, -columns[LANES + lane])
    return int(count), max_weight


@compile_kernel
def _merge_sums(
    sums: Float64Array, first: int, products: Float64Array, squares: Float64Array, is_last: bool
) -> None:
    """Add one task's sums to the totals. The band's last task also fills the lower triangle."""
    size, column_count = products.shape[1:]
    last = first + sums.shape[2] - UNROLL
    for j in range(first, column_count):
        for i in range(first, min(last, size, j + 1)):
            hi, error = add_exactly(products[0, i, j], sums[0, j - first, i - first])
            hi, lo = add_exactly(hi, error + (products[1, i, j] + sums[1, j - first, i - first]))
            products[0, i, j], products[1, i, j] = hi, lo
            if is_last and j < size:
                products[0, j, i], products[1, j, i] = hi, lo
        if j >= size and last >= size:
            column = (j if j < last else last + j % UNROLL) - first
            hi, error = add_exactly(squares[0, j - size], sums[0, j - first, column])
            hi, lo = add_exactly(hi, error + (squares[1, j - size] + sums[1, j - first, column]))
            squares[0, j - size], squares[1, j - size] = hi, lo


def _run_task(
    layout: PanelLayout, components: int, task: tuple[slice, slice]
) -> tuple[Float64Array, int, float]:
    band, rows = task
    panel = layout.allocate_panel(min(_BLOCK_ROWS, rows.stop - rows.start), components)
    height, width = layout.column_count - band.start, band.stop - band.start
    sums = np.zeros((2, height + -height % UNROLL, width + -width % UNROLL + UNROLL))
    norms = np.zeros(panel.shape[:2])
    count, max_weight = _accumulate_band(
        layout, rows.start, rows.stop, band.start, panel, norms, sums
    )
    return sums, count, max_weight


def compute_moments(
    block: RowBlock, transform: ColumnTransform, precision: Precision, threads: int | None
) -> MomentSums:
    layout = PanelLayout.from_block(block, transform)
    size = layout.design_column_count
    layout = layout._replace(prefetches=size <= _MAX_PACK_PREFETCH_COLUMNS)
    products = np.zeros((2, size, layout.column_count))
    squares = np.zeros((2, layout.column_count - size))
    spans = split_tasks(block.n_rows, layout.column_count, _MIN_TASK_ROWS)
    tasks = [(band, rows) for band in split_range(size, _BAND) for rows in spans]
    results = map_ordered(partial(_run_task, layout, precision.value), tasks, threads)
    n_rows, max_weight = 0, 0.0
    for (band, rows), (sums, count, weight) in zip(tasks, results, strict=True):
        _merge_sums(sums, band.start, products, squares, rows is spans[-1])
        n_rows, max_weight = n_rows + (0 if band.start else count), max(max_weight, weight)
    max_weight = max_weight * layout.root_scale * layout.root_scale
    if precision is Precision.DOUBLE_DOUBLE:
        return MomentSums(DoubleDouble(*products), DoubleDouble(*squares), n_rows, max_weight)
    return MomentSums(products[0].copy(), squares[0], n_rows, max_weight)
