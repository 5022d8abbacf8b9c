"""Absorbed effects in numba. See EffectKernels."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from gramfit.core.panel import split_int64
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import map_ordered, run_tasks, split_range
from gramfit.core.types import Float64Array, Int32Array, Int64Array
from gramfit.kernels.effects_protocol import MAX_EDGE_MULTIPLICITY, CellGroups, LaplacianFactor
from gramfit.kernels.numba.double_double import add_exactly
from gramfit.kernels.numba.jit import compile_kernel, inline_function
from gramfit.kernels.numba.simd import LANES, allocate_aligned, get_pointer, load, store, zeros

_TILE_ROWS = 128
_VALUES_PER_TASK = 1 << 19
_MIN_CELLS_PER_TASK = 1 << 17
_MAX_REDUCTION_TASKS = 16
_REGISTERS = -(-12 // LANES)
_CHUNK = _REGISTERS * LANES  # columns that the Schur product processes at once


def subtract_effects(
    block: RowBlock,
    codes: Sequence[Int32Array],
    values: Sequence[Float64Array],
    is_compensated: bool,
    threads: int | None,
) -> tuple[Float64Array, Float64Array]:
    high = np.empty((block.n_columns, block.n_rows))
    low = np.zeros((block.n_columns, block.n_rows * is_compensated))

    def subtract_rows(rows: slice) -> None:
        start = 0
        for part in block.parts:
            columns = slice(start, start := start + part.shape[1])
            if is_compensated and part.dtype.kind in "iu":
                words = split_int64(part[rows].T)
                high[columns, rows], low[columns, rows] = words.hi, words.lo
            else:
                high[columns, rows] = part[rows].T
        for column, table in zip(codes, values, strict=True):
            _subtract_values(high, low, rows.start, np.ascontiguousarray(column[rows]), table)

    block_rows = 1 + _VALUES_PER_TASK // max(1, block.n_columns)
    run_tasks(subtract_rows, split_range(block.n_rows, block_rows), threads)
    return high.T, low.T


def label_components(
    left: Int32Array, right: Int32Array, left_count: int, right_count: int
) -> Int32Array:
    labels = np.arange(left_count + right_count, dtype=np.int32)
    _join_components(left, right, left_count, labels)
    return labels


def group_cells(
    group_codes: Int32Array,
    group_count: int,
    codes: Sequence[Int32Array],
    level_by_code: Sequence[Int32Array],
    weights: Float64Array | None,
) -> tuple[Int64Array, Int32Array, Float64Array | None]:
    offsets, positions = np.zeros(group_count + 1, np.int64), np.empty(len(group_codes), np.int64)
    _rank_cells(np.ascontiguousarray(group_codes), offsets, positions)
    levels = np.empty((len(group_codes), len(codes)), np.int32)
    for effect, (column, table) in enumerate(zip(codes, level_by_code, strict=True)):
        _scatter_levels(positions, np.ascontiguousarray(column), table, levels, effect)
    if weights is None:
        return offsets, levels, None
    sorted_weights = np.empty(len(weights))
    sorted_weights[positions] = weights
    return offsets, levels, sorted_weights


def apply_schur(
    groups: CellGroups, values: Float64Array, group_sums: Float64Array | None, threads: int | None
) -> tuple[Float64Array, Float64Array]:
    width = values.shape[1]
    padded = allocate_aligned(len(values), -(-width // _CHUNK) * _CHUNK)
    padded[:, :width] = values
    group_values = np.zeros((0, width)) if group_sums is None else np.array(group_sums, order="C")

    def apply_to_groups(span: tuple[int, int]) -> Float64Array:
        products = allocate_aligned(*padded.shape)
        _apply_schur(
            *_unpack_groups(groups), *span, padded, group_values, products, np.empty(_CHUNK)
        )
        return products

    parts = map_ordered(apply_to_groups, _split_groups(groups, 32 * groups.level_count), threads)
    return reduce(np.add, parts)[:, :width], group_values


def compute_schur_matrix(groups: CellGroups, threads: int | None) -> Float64Array:
    def sum_groups(span: tuple[int, int]) -> Float64Array:
        sums = np.zeros((groups.level_count,) * 2)
        _add_schur_entries(*_unpack_groups(groups), *span, sums)
        return sums

    spans = _split_groups(groups, groups.level_count**2 // 4)
    total: Float64Array = reduce(np.add, map_ordered(sum_groups, spans, threads))
    return total + total.T


def factorize_laplacian(groups: CellGroups) -> LaplacianFactor:
    return LaplacianFactor(*_factorize_laplacian(*_unpack_groups(groups), groups.level_count))


def solve_laplacian(factor: LaplacianFactor, right_hand_side: Float64Array) -> Float64Array:
    values = np.array(right_hand_side, order="C")
    _solve_laplacian(*factor, values)
    return values


def _unpack_groups(groups: CellGroups) -> tuple[Any, ...]:
    """Return the offsets, the levels, and the weights or an empty array."""
    return groups.offsets, groups.levels, np.zeros(0) if groups.weights is None else groups.weights


def _split_groups(groups: CellGroups, merge_cost: int) -> list[tuple[int, int]]:
    """Return ranges of groups with equally many cells. Their number depends on the shape alone."""
    cell_count = len(groups.levels)
    count = min(max(cell_count // max(_MIN_CELLS_PER_TASK, merge_cost), 1), _MAX_REDUCTION_TASKS)
    count = 1 << (count.bit_length() - 1)
    starts = np.searchsorted(groups.offsets, np.arange(count) * cell_count // count)
    return list(pairwise([*starts.tolist(), len(groups.offsets) - 1]))


@compile_kernel
def _subtract_values(high: Any, low: Any, first_row: int, codes: Any, values: Any) -> None:
    levels = np.empty(_TILE_ROWS, np.uint32)
    for start in range(0, len(codes), _TILE_ROWS):
        count = min(_TILE_ROWS, len(codes) - start)
        for i in range(count):
            levels[i] = min(max(codes[start + i], 0), len(values) - 1)
        for j in range(len(high)):
            tile, column = high[j, first_row + start :], values[:, j]
            if not low.size:
                for i in range(count):
                    tile[i] -= column[levels[i]]
                continue
            errors = low[j, first_row + start :]
            for i in range(count):
                total, error = add_exactly(tile[i], -column[levels[i]])
                tile[i], errors[i] = add_exactly(total, error + errors[i])


@inline_function
def _find_root(labels: Any, vertex: Any) -> Any:
    while labels[vertex] != vertex:
        labels[vertex] = labels[labels[vertex]]
        vertex = labels[vertex]
    return vertex


@compile_kernel
def _join_components(left: Any, right: Any, left_count: int, labels: Any) -> None:
    for i in range(len(left)):
        if labels[left[i]] != labels[left_count + right[i]]:
            first, second = _find_root(labels, left[i]), _find_root(labels, left_count + right[i])
            labels[max(first, second)] = min(first, second)
    for vertex in range(len(labels)):
        labels[vertex] = labels[labels[vertex]]


@compile_kernel
def _rank_cells(group_codes: Any, offsets: Any, positions: Any) -> None:
    for group in group_codes:
        offsets[group + 1] += 1
    start = 0
    for group in range(1, len(offsets)):
        start, offsets[group] = start + offsets[group], start
    for cell, group in enumerate(group_codes):
        positions[cell] = offsets[group + 1]
        offsets[group + 1] += 1


@compile_kernel
def _scatter_levels(positions: Any, codes: Any, table: Any, levels: Any, effect: int) -> None:
    for cell in range(len(codes)):
        levels[positions[cell], effect] = table[codes[cell]]


@inline_function
def _add_levels(levels: Any, cell: int, values: Any, stride: int, total: Any) -> Any:
    """Add a chunk of each row, at the pointer `values`, that is a level of `cell` to `total`."""
    for effect in range(levels.shape[1]):
        row = values + levels[np.uint64(cell), effect] * stride
        total = total + load(row, LANES, _REGISTERS, LANES)
    return total


@compile_kernel
def _apply_schur(
    offsets: Any,
    levels: Any,
    weights: Any,
    begin: int,
    end: int,
    values: Any,
    group_values: Any,
    products: Any,
    buffer: Any,
) -> None:
    """`group_values` holds the group sums on entry, or has no rows."""
    stride = values.shape[1]
    for first in range(0, stride, _CHUNK):
        inputs, outputs = get_pointer(values) + first, get_pointer(products) + first
        for group in range(begin, end):
            start, stop = offsets[group], offsets[group + 1]
            mean, total = zeros(_REGISTERS), 0.0
            for cell in range(start, stop):
                weight = weights[cell] if len(weights) else 1.0
                mean = mean - weight * _add_levels(levels, cell, inputs, stride, zeros(_REGISTERS))
                total += weight
            inverse = 1 / total if start < stop else 0.0
            if len(group_values):
                store(get_pointer(buffer), LANES, mean)
                for k in range(min(_CHUNK, group_values.shape[1] - first)):
                    buffer[k] += group_values[group, first + k]
                    group_values[group, first + k] = buffer[k] * inverse
                mean = load(get_pointer(buffer), LANES, _REGISTERS, LANES)
            mean = inverse * mean
            for cell in range(start, stop):
                weight = weights[cell] if len(weights) else 1.0
                fitted = weight * _add_levels(levels, cell, inputs, stride, mean)
                for effect in range(levels.shape[1]):
                    row = outputs + levels[np.uint64(cell), effect] * stride
                    store(row, LANES, load(row, LANES, _REGISTERS, LANES) + fitted)


@inline_function
def _add_edge(star: Any, star_weights: Any, count: int, level: Any, weight: float) -> int:
    """Add an edge to the first `count` levels of `star`, and return their new count."""
    if star_weights[level] == 0 and weight > 0:
        star[count] = level
        count += 1
    star_weights[level] += weight
    return count


@compile_kernel
def _add_schur_entries(
    offsets: Any, levels: Any, weights: Any, begin: int, end: int, sums: Any
) -> None:
    """Add each pair of levels on one side of the diagonal, and half of the diagonal."""
    star, star_weights = np.empty(len(sums), np.int32), np.zeros(len(sums))
    for group in range(begin, end):
        count, total = 0, 0.0
        for cell in range(offsets[group], offsets[group + 1]):
            weight = weights[cell] if len(weights) else 1.0
            total += weight
            for a in range(levels.shape[1]):
                count = _add_edge(star, star_weights, count, levels[cell, a], weight)
                for b in range(a):
                    sums[levels[cell, a], levels[cell, b]] += weight
        for a in range(count - 1, -1, -1):
            level = star[a]
            share = star_weights[level] / total
            sums[level, level] += share * (total - star_weights[level]) / 2
            for b in range(a):
                sums[level, star[b]] -= share * star_weights[star[b]]
            star_weights[level] = 0.0


@inline_function
def _sort_star(star: Any, star_weights: Any, count: int) -> None:
    """Sort the first `count` levels of `star` by weight, with Shell's method."""
    gap = count
    while gap > 1:
        gap = gap // 3 + 1 if gap > 2 else 1
        for i in range(gap, count):
            level, j = star[i], i
            while j >= gap and star_weights[star[j - gap]] > star_weights[level]:
                star[j] = star[j - gap]
                j -= gap
            star[j] = level


@compile_kernel
def _factorize_laplacian(offsets: Any, levels: Any, weights: Any, size: int) -> Any:
    # Each edge is in the linked list of its lower endpoint. The total of `edge_counts`, the
    # multiplicities, never grows, so there are never more edges than cells.
    heads, links, free = np.full(size, -1), np.arange(1, len(levels) + 1), 0
    edge_levels, edge_weights = np.empty(len(levels), np.int32), np.empty(len(levels))
    star, star_weights, cumulative = np.empty(size, np.int32), np.zeros(size), np.empty(size)
    edge_counts, star_counts = np.empty(len(levels), np.int8), np.zeros(size, np.int64)
    factor_offsets, inverse_pivots = np.zeros(size + 1, np.int64), np.zeros(size)
    neighbors, multipliers = np.empty(size, np.int32), np.empty(size)
    group_count, state = len(offsets) - 1, np.uint64(0)
    for vertex in range(group_count + size):
        level, count, total = vertex - group_count, 0, 0.0
        if level < 0:
            for cell in range(offsets[vertex], offsets[vertex + 1]):
                weight = weights[cell] if len(weights) else 1.0
                count = _add_edge(star, star_weights, count, levels[cell, 0], weight)
        if level == 0:
            edge_counts[:] = min(max(len(levels) // (free + 1), 1), MAX_EDGE_MULTIPLICITY)
        while level >= 0 and heads[level] >= 0:
            edge = heads[level]
            count = _add_edge(star, star_weights, count, edge_levels[edge], edge_weights[edge])
            star_counts[edge_levels[edge]] += edge_counts[edge]
            heads[level], links[edge], free = links[edge], free, edge
        _sort_star(star, star_weights, count)
        for i in range(count):
            total += star_weights[star[i]]
            cumulative[i] = total
        for i in range(count - 1):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            remainder = total - cumulative[i]
            sample_count = min(max(star_counts[star[i]], 1), MAX_EDGE_MULTIPLICITY)
            weight = star_weights[star[i]] * remainder / (total * sample_count)
            for sample in range(sample_count if weight > 0 else 0):
                fraction = (sample + (state >> np.uint64(11)) * 2.0**-53) / sample_count
                j, length, position = i + 1, count - i - 1, cumulative[i] + fraction * remainder
                while length > 1:
                    j += length // 2 if cumulative[j + length // 2 - 1] <= position else 0
                    length -= length // 2
                edge, free, lower = free, links[free], min(star[i], star[j])
                edge_levels[edge], edge_weights[edge] = max(star[i], star[j]), weight
                edge_counts[edge], links[edge], heads[lower] = 1, heads[lower], edge
        if level >= 0:
            start = factor_offsets[level]
            if start + count > len(neighbors):
                neighbors = np.concatenate((neighbors, neighbors))
                multipliers = np.concatenate((multipliers, multipliers))
            for i in range(count):
                neighbors[start + i] = star[i]
                multipliers[start + i] = star_weights[star[i]] / total
            factor_offsets[level + 1] = start + count
            inverse_pivots[level] = 1 / total if count else 0.0
        for i in range(count):
            star_weights[star[i]] = star_counts[star[i]] = 0
    entry_count = factor_offsets[size]
    return factor_offsets, neighbors[:entry_count], multipliers[:entry_count], inverse_pivots


@compile_kernel
def _solve_laplacian(
    offsets: Any, neighbors: Any, multipliers: Any, inverse_pivots: Any, values: Any
) -> None:
    size, width = values.shape
    for level in range(size):
        for entry in range(offsets[level], offsets[level + 1]):
            for j in range(width):
                values[neighbors[entry], j] += multipliers[entry] * values[level, j]
    for level in range(size - 1, -1, -1):
        for j in range(width):
            values[level, j] *= inverse_pivots[level]
        for entry in range(offsets[level], offsets[level + 1]):
            for j in range(width):
                values[level, j] += multipliers[entry] * values[neighbors[entry], j]
