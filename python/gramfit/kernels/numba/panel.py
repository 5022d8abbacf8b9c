"""Packing a block of rows into a cache-resident panel, under a column transform.

A panel stores the design columns and then the targets, each contiguously, so rows map to SIMD
lanes. The input is read through raw addresses: one compilation serves every dtype and memory
layout.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import map_ordered, split_range
from gramfit.core.types import Float64Array, Int64Array
from gramfit.kernels.numba.double_double import (
    INTEGER_TYPES,
    add_exactly,
    compute_sqrt_error,
    multiply_pairs,
    split_integer,
)
from gramfit.kernels.numba.jit import inline_function
from gramfit.kernels.numba.simd import (
    LANES,
    STRIP,
    UNROLL,
    allocate_aligned,
    get_pointer,
    load_register,
    multiply_add,
    prefetch,
    read_masked,
    read_scalar,
    select_if_zero,
    sqrt,
    store,
    transpose,
    zeros,
)

_SPARE_COLUMNS = LANES  # a transposed copy may run this far past the last column of a part
_TASK_VALUES = 1 << 21  # about a millisecond: far above the cost of handing a task to a thread
_PANEL_VALUES = 1 << 11  # the panel and its input rows fit the L1 cache
_MAX_BLOCK_ROWS = 256
_MIN_ROWS_BY_COLUMN = 128  # shorter column reads lose bandwidth

type RowSpan = tuple[int, int, int]  # start, stop, and rows per block


class PanelLayout(NamedTuple):
    """A RowBlock and a ColumnTransform as kernel arguments. The caller keeps the block alive."""

    parts: Int64Array  # one row for each part: see `_describe_part`
    shift: Float64Array  # for each panel column, already scaled
    scale: Float64Array
    parent: Int64Array
    factor: Int64Array
    n_variables: int
    design_column_count: int
    column_count: int  # design columns and targets
    weight_column: int  # holds the untransformed weights; the next column is scratch space
    has_weights: bool
    root_scale: float  # of sqrt(w)
    prefetches: bool = True  # whether packing prefetches the next block

    @classmethod
    def from_block(cls, block: RowBlock, transform: ColumnTransform) -> PanelLayout:
        n_variables, size = transform.terms.n_variables, transform.design_column_count
        column_count = size + block.n_columns - n_variables
        weight_column = column_count + _SPARE_COLUMNS
        shift, scale = np.zeros(weight_column + 1), np.ones(weight_column + 1)
        parts, column = [], 0
        for part in block.parts:
            offset = 1 if column < n_variables else size - n_variables
            parts.append(_describe_part(part, column + offset))
            column += part.shape[1]
        if block.weights is not None:
            parts.append(_describe_part(block.weights[:, None], weight_column))
        with np.errstate(all="ignore"):
            for target, values in ((scale, 1.0), (shift, transform.shift)):
                scaled = np.ldexp(values, -transform.exponent)
                target[1 : 1 + n_variables] = scaled[:n_variables]
                target[size:column_count] = scaled[n_variables:column]
        parent, factor = (np.array(steps[n_variables:]) for steps in transform.terms.recurrence)
        return cls(
            np.array(parts, np.int64),
            shift,
            scale,
            parent,
            factor,
            n_variables,
            size,
            column_count,
            weight_column,
            block.weights is not None,
            2.0 ** (-transform.weight_exponent / 2),
        )

    def allocate_panel(self, rows: int, components: int = 1) -> Float64Array:
        # The extra cache line prevents cache set conflicts between the columns.
        panel = allocate_aligned(components, self.weight_column + 2, rows + -rows % STRIP + 8)
        panel[0, :, -1] = panel.ctypes.data  # see `get_prefetch_address`
        return panel


def _describe_part(part: Any, panel_column: int) -> tuple[int, ...]:
    integer_type = INTEGER_TYPES[part.dtype.kind]
    return part.ctypes.data, *part.strides, part.shape[1], part.itemsize, integer_type, panel_column


def split_tasks(n_rows: int, values_per_row: int, multiple: int) -> list[slice]:
    """Split the rows by shape alone, so that any thread count gives the same bits."""
    return split_range(n_rows, max(1, _TASK_VALUES // (values_per_row * multiple)) * multiple)


def map_row_spans[Result](
    layout: PanelLayout,
    n_rows: int,
    targets: int,
    threads: int | None,
    run_task: Callable[[RowSpan, Float64Array], Result],
) -> Iterator[Result]:
    """Yield `run_task(span, panel)` for each span of rows, in row order."""
    strips = max(1, _PANEL_VALUES // (layout.column_count * STRIP))
    block_rows = min(_MAX_BLOCK_ROWS, strips * STRIP)
    row_step, size = layout.parts[0, [1, 4]]
    if row_step == size:
        block_rows = max(block_rows, _MIN_ROWS_BY_COLUMN)
    values_per_row = layout.column_count + layout.design_column_count * (targets // UNROLL)
    spans = [(s.start, s.stop, block_rows) for s in split_tasks(n_rows, values_per_row, block_rows)]
    panel_rows = min(block_rows, n_rows)
    return map_ordered(lambda s: run_task(s, layout.allocate_panel(panel_rows)), spans, threads)


@inline_function
def pad_row_count(rows: int) -> int:
    return (rows + STRIP - 1) // STRIP * STRIP


@inline_function
def get_prefetch_address(panel_column: Any, stride: int) -> int:
    """Return a column's address in the next block, which `pack_panel` stores in its last cell.

    Kernels prefetch from there as they compute, so that memory access and arithmetic overlap.
    """
    return int(panel_column[stride - 1])


@inline_function
def _copy_columns(part: Any, rows: int, out: Any, stride: int, prefetches: bool) -> None:
    """Copy untransformed values into the panel."""
    address, row_step, step, columns, size = part
    vectorized_rows = rows - rows % LANES
    if row_step == size:
        for column in range(columns):
            for row in range(0, vectorized_rows, LANES):
                source = address + column * step + row * size
                if prefetches:
                    prefetch(source + rows * size)
                if size == 8:
                    values = read_masked(source, 0, 1, LANES, 8)
                else:
                    values = read_masked(source, 0, 1, LANES, 4)
                store(out + (column * stride + row), 0, values)
    elif step == size and columns > 1:
        for row in range(0, vectorized_rows, LANES):
            for column in range(0, columns, LANES):
                source, lane_count = address + row * row_step + column * size, columns - column
                for lane in range(LANES if prefetches else 0):
                    prefetch(source + (rows + lane) * row_step)
                if size == 8:
                    tile = read_masked(source, row_step, LANES, lane_count, 8)
                else:
                    tile = read_masked(source, row_step, LANES, lane_count, 4)
                store(out + (column * stride + row), stride, transpose(tile))
    else:
        vectorized_rows = 0
    for column in range(columns if vectorized_rows < rows else 0):
        for row in range(vectorized_rows, rows):
            source = address + row * row_step + column * step
            out[column * stride + row] = read_scalar(source, size)


@inline_function
def pack_panel(layout: PanelLayout, start: int, rows: int, panel: Float64Array) -> None:
    """Pack the unweighted design columns and targets of `rows` rows. Padding has weight 0."""
    components, height, stride = panel.shape
    out, lo_offset, stop = (
        get_pointer(panel),
        height * stride * (components - 1),
        pad_row_count(rows),
    )
    parts = layout.parts
    for part in range(len(parts)):
        row_step, step = parts[part, 1], parts[part, 2]
        columns, size = parts[part, 3], parts[part, 4]
        integer_type, first = parts[part, 5], parts[part, 6]
        address = parts[part, 0] + start * row_step
        source = address, row_step, step, columns, size
        _copy_columns(source, rows, out + first * stride, stride, layout.prefetches)
        for panel_column in range(first, first + columns):
            column_offset = (panel_column - first) * (step if row_step == size else rows * size)
            out[(panel_column + 1) * stride - 1] = address + rows * row_step + column_offset
            shift, scale = layout.shift[panel_column], layout.scale[panel_column]
            if components == 1 and not integer_type and shift == 0 and scale == 1:
                continue
            for row in range(0, stop, LANES):
                cell = out + (panel_column * stride + row)
                hi, lo = load_register(cell), zeros(1)
                if components == 1 and not integer_type:
                    store(cell, 0, multiply_add(hi, scale, -shift))
                    continue
                if integer_type:
                    hi, lo = split_integer(hi, integer_type)
                hi, error = add_exactly(hi * scale, -shift)
                if integer_type:
                    hi, error = add_exactly(hi, error + lo * scale)
                store(cell, 0, hi)
                if components == 2:
                    store(cell + lo_offset, 0, error)
    weights = out + layout.weight_column * stride
    for row in range(0, stop, LANES):
        store(out + row, 0, zeros(1) + 1.0)
        if components == 2:
            store(out + (lo_offset + row), 0, zeros(1))
        if not layout.has_weights:
            store(weights + row, 0, zeros(1) + 1.0)
    for row in range(rows, stop):
        weights[row] = 0.0
    for term in range(len(layout.parent)):
        parent, factor = layout.parent[term] * stride, (1 + layout.factor[term]) * stride
        panel_column = (1 + layout.n_variables + term) * stride
        for row in range(0, stop, LANES):
            cell = out + row
            _multiply_register(cell + panel_column, cell + parent, cell + factor, lo_offset)


@inline_function
def _multiply_register(out: Any, left: Any, right: Any, lo_offset: int) -> None:
    """out = left * right. The lo components are at `lo_offset`, which is 0 in float64."""
    a, b = load_register(left), load_register(right)
    if lo_offset:
        hi, lo = multiply_pairs(
            a, load_register(left + lo_offset), b, load_register(right + lo_offset)
        )
        total = hi + lo
        store(out, 0, total)
        store(out + lo_offset, 0, lo - (total - hi))
    else:
        store(out, 0, a * b)


@inline_function
def apply_weights(layout: PanelLayout, rows: int, panel: Float64Array) -> None:
    """Multiply a packed panel by sqrt(w), and clear the rows of weight 0."""
    scale = layout.root_scale
    if not layout.has_weights and scale == 1 and rows == pad_row_count(rows):
        return
    components, height, stride = panel.shape
    lo_offset = height * stride * (components - 1)
    for row in range(0, pad_row_count(rows), LANES):
        roots = get_pointer(panel) + row
        weight = load_register(roots + layout.weight_column * stride)
        root = sqrt(weight) * scale
        if lo_offset:
            store(roots + lo_offset, 0, compute_sqrt_error(root, weight * scale * scale, 0.0))
        store(roots, 0, root)
        for panel_column in range(1, layout.column_count):
            cell = roots + panel_column * stride
            _multiply_register(cell, cell, roots, lo_offset)
            store(cell + lo_offset, 0, select_if_zero(weight, 0.0, load_register(cell + lo_offset)))
            store(cell, 0, select_if_zero(weight, 0.0, load_register(cell)))
