"""Sums by level: each row of a packed block is added to the table row of its cell.

See LevelKernels. A cell's sum depends only on the order of its own rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble
from gramfit.core.level_codes import LevelCodes
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import resolve_thread_count, run_tasks, split_range
from gramfit.core.types import Float64Array, Int64Array, Precision
from gramfit.kernels.levels_protocol import EncodedPairs, Grouping, LevelSums
from gramfit.kernels.numba.double_double import add_exactly, multiply_pairs
from gramfit.kernels.numba.jit import compile_kernel, inline_function
from gramfit.kernels.numba.panel import PanelLayout, pack_panel
from gramfit.kernels.numba.simd import (
    LANES,
    allocate_aligned,
    get_pointer,
    load,
    load_register,
    store,
    transpose,
    zeros,
)

_BLOCK_ROWS = 128
_SPAN_ROWS = 1 << 16  # decoded at a time
_CHAIN_ROWS = {1: 128, 2: 32}  # by component count: the rows between moves to `totals`
_MIN_TASK_VALUES = 1 << 20  # amortizes handing a task to a thread
_MAX_RANGE_COUNT = 16
_ROWS_PER_CELL = 16  # amortizes clearing and merging the tables of a range
_MAX_PARTITION_COUNT = 8  # each one reads every row of its range


class _Tables(NamedTuple):
    """The sums of all groupings over one range of rows, one grouping after another."""

    recent: Float64Array  # (components, values)
    totals: Float64Array  # (3, values): a double-double, and the rounding errors of its additions
    row_counts: Int64Array


@compile_kernel
def _decode(codes: Any, level_count: int, lookup: Any, has_lookup: bool, levels: Any) -> None:
    for row in range(len(codes)):
        level: Any = np.int64(codes[row])
        if has_lookup:
            level = lookup[level] if 0 <= level < len(lookup) else -1
        levels[row] = level if 0 <= level < level_count else -1


def _decode_columns(codes: Sequence[LevelCodes], rows: slice) -> Any:
    """Return the levels of `rows` as (columns, rows), with -1 where a row has none."""
    levels = np.empty((len(codes), rows.stop - rows.start), np.int32)
    for (values, level_count, lookup), out in zip(codes, levels, strict=True):
        # Read-only views give each integer type one signature.
        arrays = (
            np.ascontiguousarray(values[rows]).view(),
            (out if lookup is None else lookup).view(),
        )
        arrays[0].flags.writeable = arrays[1].flags.writeable = False
        _decode(arrays[0], level_count, arrays[1], lookup is not None, out)
    return levels


@inline_function
def _transpose_panel(layout: PanelLayout, panel: Any, row_count: int, rows: Any) -> None:
    """Set rows[component, row] to w times the design columns and targets."""
    components, height, stride = panel.shape
    width, scale = rows.shape[2], layout.root_scale * layout.root_scale
    columns, lo_offset = get_pointer(panel), height * stride
    if layout.has_weights or scale != 1:
        for row in range(0, row_count, LANES):
            weight = load_register(columns + (layout.weight_column * stride + row)) * scale
            for column in range(min(width, layout.column_count)):
                cell = columns + (column * stride + row)
                if components == 2:
                    low_words = load_register(cell + lo_offset)
                    hi, lo = multiply_pairs(load_register(cell), low_words, weight, zeros(1))
                    store(cell + lo_offset, 0, lo)
                else:
                    hi = load_register(cell) * weight
                store(cell, 0, hi)
    for component in range(components):
        for row in range(0, row_count, LANES):
            for column in range(0, width, LANES):
                source = columns + (component * lo_offset + column * stride + row)
                out = get_pointer(rows) + ((component * rows.shape[1] + row) * width + column)
                store(out, width, transpose(load(source, stride, LANES, LANES)))


@inline_function
def _move_to_totals(recent: Any, totals: Any, start: int, stop: int) -> None:
    for index in range(start, stop):
        hi, lo = add_exactly(totals[0, index], recent[0, index])
        lo, first_error = add_exactly(lo, recent[1, index] if len(recent) == 2 else 0.0)
        lo, second_error = add_exactly(totals[1, index], lo)
        totals[0, index], totals[1, index] = add_exactly(hi, lo)
        totals[2, index] += first_error + second_error
        recent[0, index] = recent[len(recent) - 1, index] = 0.0


@compile_kernel
def _accumulate(
    layout: PanelLayout,
    start: int,
    levels: Any,
    level_counts: Int64Array,
    groupings: Int64Array,
    chain_rows: int,
    panel: Float64Array,
    rows: Float64Array,
    tables: _Tables,
) -> None:
    """Add the rows from `start` to `tables`. See `_describe_groupings` for `groupings`."""
    recent, totals, row_counts = tables
    width, is_double_double = rows.shape[2], len(recent) == 2
    row_lo_offset, lo_offset = rows.shape[1] * width, recent.shape[1]
    weights = get_pointer(panel) + layout.weight_column * panel.shape[2]
    cells, selected_rows = np.empty(_BLOCK_ROWS, np.int64), np.empty(_BLOCK_ROWS, np.int64)
    for first in range(0, levels.shape[1], _BLOCK_ROWS):
        row_count = min(_BLOCK_ROWS, levels.shape[1] - first)
        pack_panel(layout, start + first, row_count, panel)
        _transpose_panel(layout, panel, row_count, rows)
        for g in range(len(groupings)):
            begin, end, stride = groupings[g, 0], groupings[g, 1], groupings[g, 2]
            offset, count_offset = groupings[g, 3], groupings[g, 4]
            for row in range(row_count):
                cells[row] = 0 if weights[row] != 0 else -1
            for index in range(5, groupings.shape[1]):
                column = groupings[g, index]
                if column >= 0:
                    for row in range(row_count):
                        level = levels[column, first + row]
                        cell = cells[row] * level_counts[column] + level
                        cells[row] = cell if level >= 0 else -1
            selected_count = 0
            for row in range(row_count):
                selected_rows[selected_count] = row
                selected_count += (begin <= cells[row]) & (cells[row] < end)
            for index in range(selected_count):
                row = selected_rows[index]
                cell = cells[row]
                source, position = get_pointer(rows) + row * width, offset + cell * stride
                out = get_pointer(recent) + position
                if stride == 1 and is_double_double:
                    out[0], error = add_exactly(out[0], source[0])
                    out[lo_offset] += error + source[row_lo_offset]
                elif stride == 1:
                    out[0] += source[0]
                elif is_double_double:
                    for j in range(0, stride, LANES):
                        hi, lo = add_exactly(load_register(out + j), load_register(source + j))
                        lo = lo + load_register(source + (row_lo_offset + j))
                        store(out + j, 0, hi)
                        store(out + (lo_offset + j), 0, load_register(out + (lo_offset + j)) + lo)
                else:
                    for j in range(0, stride, LANES):
                        store(out + j, 0, load_register(out + j) + load_register(source + j))
                row_counts[count_offset + cell] += 1
                if row_counts[count_offset + cell] & (chain_rows - 1) == 0:
                    _move_to_totals(recent, totals, position, position + stride)


@compile_kernel
def _merge(part: Float64Array, totals: Float64Array) -> None:
    _move_to_totals(part, totals, 0, totals.shape[1])


def _describe_groupings(groupings: Sequence[Grouping], sizes: list[int]) -> Int64Array:
    """Return rows of: first cell, end cell, stride, offset of sums, offset of counts, columns."""
    described = np.full(
        (len(sizes) + 1, 5 + max((len(g.columns) for g in groupings), default=0)), -1
    )
    offset = count_offset = 0
    for row, (columns, width), size in zip(described, groupings, sizes, strict=False):
        stride = 1 if width == 1 else width + -width % LANES
        row[: 5 + len(columns)] = 0, size, stride, offset, count_offset, *columns
        offset, count_offset = offset + size * stride + -size * stride % LANES, count_offset + size
    described[-1, :5] = 0, 0, LANES, offset, count_offset  # an empty grouping holds the total sizes
    return described


def compute_level_sums(
    block: RowBlock,
    transform: ColumnTransform,
    codes: Sequence[LevelCodes],
    groupings: Sequence[Grouping],
    precision: Precision,
    threads: int | None,
) -> list[LevelSums]:
    layout, components = PanelLayout.from_block(block, transform), precision.value
    level_counts = np.array([column.level_count for column in codes], np.int64)
    sizes = [math.prod(codes[j].level_count for j in grouping.columns) for grouping in groupings]
    described = _describe_groupings(groupings, sizes)
    value_count, cell_count = described[-1, 3:5].tolist()
    # Each range of rows has its own tables, so their count depends on the shape alone. Further
    # threads share a table by cells, which changes no sum.
    work = block.n_rows * int(described[:, 2].sum())
    range_count = min(work // _MIN_TASK_VALUES, work // (1 + _ROWS_PER_CELL * value_count))
    range_count = 1 << (min(range_count, _MAX_RANGE_COUNT) | 1).bit_length() - 1
    task_count = min(resolve_thread_count(threads), work // _MIN_TASK_VALUES)
    partition_count = min(max(1, task_count // range_count), _MAX_PARTITION_COUNT)
    tables = [
        _Tables(
            allocate_aligned(components, value_count),
            np.zeros((3, value_count)),
            np.zeros(cell_count, np.int64),
        )
        for _ in range(range_count)
    ]

    def run_task(task: int) -> None:
        index, partition = divmod(task, partition_count)
        local = described[:-1].copy()
        local[:, :2] = local[:, 1:2] * [partition, partition + 1] // partition_count
        panel = layout.allocate_panel(_BLOCK_ROWS, components)
        rows = allocate_aligned(components, _BLOCK_ROWS, int(described[:, 2].max()))
        start, stop = (block.n_rows * side // range_count for side in (index, index + 1))
        for first in range(start, stop, _SPAN_ROWS):
            levels = _decode_columns(codes, slice(first, min(first + _SPAN_ROWS, stop)))
            arguments = level_counts, local, _CHAIN_ROWS[components], panel, rows, tables[index]
            _accumulate(layout, first, levels, *arguments)

    run_tasks(run_task, range(range_count * partition_count), threads)
    sums, totals, row_counts = tables[0]
    if components == 2 or range_count > 1 or row_counts.max(initial=0) >= _CHAIN_ROWS[1]:
        _merge(sums, totals)
        for part in tables[1:]:
            _merge(part.recent, totals)
            _merge(part.totals[:2], totals)
            totals[2] += part.totals[2]
            row_counts += part.row_counts
        _merge(totals[2:].copy(), totals)
        sums = totals
    results = []
    for (_, size, stride, offset, start), grouping in zip(
        described[:, :5], groupings, strict=False
    ):
        words = sums[:components, offset : offset + size * stride].reshape(components, size, stride)
        words = words[:, :, : grouping.width]
        values = DoubleDouble(*words) if components == 2 else words[0]
        results.append(LevelSums(values, row_counts[start : start + size]))
    return results


@compile_kernel
def _sort_rows(order: Any, levels: Any, level_count: int) -> Any:
    """Return the rows of `order` that have a level, sorted stably by it."""
    ends = np.zeros(level_count + 2, np.int64)
    for row in order:
        ends[levels[row] + 2] += levels[row] >= 0
    for level in range(level_count):
        ends[level + 2] += ends[level + 1]
    sorted_rows = np.empty(ends[-1], np.int32)
    for row in order:
        if levels[row] >= 0:
            sorted_rows[ends[levels[row] + 1]] = row
            ends[levels[row] + 1] += 1
    return sorted_rows


@compile_kernel
def _assign_pair_codes(order: Any, levels: Any, codes: Any, pairs: Any) -> int:
    count = 0
    for row in order:
        first, second = levels[0, row], levels[1, row]
        if count == 0 or first != pairs[0, count - 1] or second != pairs[1, count - 1]:
            pairs[0, count], pairs[1, count] = first, second
            count += 1
        codes[row] = count - 1
    return count


def encode_pairs(first: LevelCodes, second: LevelCodes) -> EncodedPairs:
    row_count = len(first.codes)
    levels = _decode_columns([first, second], slice(0, row_count))
    order = _sort_rows(np.arange(row_count, dtype=np.int32), levels[1], second.level_count)
    order = _sort_rows(order, levels[0], first.level_count)
    codes, pairs = np.full(row_count, -1, np.int32), np.empty_like(levels)
    count = _assign_pair_codes(order, levels, codes, pairs)
    return EncodedPairs(pairs[0, :count].copy(), pairs[1, :count].copy(), LevelCodes(codes, count))


@compile_kernel
def _add_values(out: Any, levels: Any, values: Any) -> None:
    for row in range(len(levels)):
        if levels[row] >= 0:
            for column in range(out.shape[1]):
                out[row, column] += values[levels[row], column]


def add_level_values(
    out: Float64Array,
    codes: Sequence[LevelCodes],
    values: Sequence[Float64Array],
    threads: int | None,
) -> None:
    tables = [np.ascontiguousarray(table, np.float64) for table in values]

    def add_rows(rows: slice) -> None:
        for levels, table in zip(_decode_columns(codes, rows), tables, strict=True):
            _add_values(out[rows], levels, table)

    run_tasks(add_rows, split_range(len(out), _SPAN_ROWS), threads)
