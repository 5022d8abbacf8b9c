"""Sums by level, from `np.bincount`. See LevelKernels."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, to_double_double, to_float64
from gramfit.core.level_codes import LevelCodes
from gramfit.core.panel import pack_panel
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import map_ordered, split_range
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.kernels.levels_protocol import EncodedPairs, Grouping, LevelSums
from gramfit.kernels.numpy.blocks import BLOCK_VALUES

_MAX_CHAIN_ROWS = 128  # added one after another in float64
_MAX_CHAIN_BLOCKS = 32
_MIN_BLOCK_ROWS = 1 << 12
_PANEL_VALUES = 1 << 19


def compute_level_sums(
    block: RowBlock,
    transform: ColumnTransform,
    codes: Sequence[LevelCodes],
    groupings: Sequence[Grouping],
    precision: Precision,
    threads: int | None,
) -> list[LevelSums]:
    sizes = [math.prod(codes[j].level_count for j in grouping.columns) for grouping in groupings]
    unweighted = replace(transform, weight_exponent=0)

    @np.errstate(all="ignore")
    def sum_block(rows: slice) -> list[LevelSums]:
        part = block.select_rows(rows)
        panel = pack_panel(part._replace(weights=None), unweighted, precision)
        if part.weights is not None or transform.weight_exponent:
            weights = 1.0 if part.weights is None else part.weights.astype(np.float64)
            panel = panel * np.ldexp(weights, -transform.weight_exponent)
        levels = [column.select_rows(rows).decode() for column in codes]
        results = []
        for (columns, width), size in zip(groupings, sizes, strict=True):
            # The extra cell `size` takes the rows that are skipped.
            cells = levels[columns[0]]
            if len(columns) > 1:
                is_skipped = cells == codes[columns[0]].level_count
                for j in columns[1:]:
                    is_skipped |= levels[j] == codes[j].level_count
                    cells = cells * codes[j].level_count + levels[j]
                cells[is_skipped] = size
            if part.weights is not None:
                cells = np.where(part.weights != 0, cells, size)
            counts = np.bincount(cells, minlength=size + 1)
            sums = convert(np.empty((width, size)))
            first = int(part.weights is None and not transform.weight_exponent)
            sums[:first] = counts[:size].astype(np.float64)
            for j in range(first, width):
                sums[j] = convert(_sum_column(panel[j], cells, counts)[:size])
            results.append(LevelSums(sums.T, counts[:size]))
        return results

    width = transform.design_column_count + transform.n_targets
    spans = split_range(block.n_rows, max(_MIN_BLOCK_ROWS, _PANEL_VALUES // width, *sizes))
    is_short = precision is Precision.FLOAT64 and len(spans) <= _MAX_CHAIN_BLOCKS
    convert = to_float64 if is_short else to_double_double
    blocks = map_ordered(sum_block, spans or [slice(0, 0)], threads)
    totals = next(blocks)
    with np.errstate(all="ignore"):
        for parts in blocks:
            totals = [
                LevelSums(total.sums + part.sums, total.row_counts + part.row_counts)
                for total, part in zip(totals, parts, strict=True)
            ]
    if precision is Precision.DOUBLE_DOUBLE:
        return totals
    return [LevelSums(to_float64(sums), counts) for sums, counts in totals]


def _sum_column(values: RealArray, cells: Int64Array, counts: Int64Array) -> RealArray:
    size = len(counts)
    if isinstance(values, DoubleDouble):
        return _sum_slices(values.hi, cells, size, 2) + _sum_slices(values.lo, cells, size, 1)
    return _sum_slices(values, cells, size, int(counts[:-1].max(initial=0) > _MAX_CHAIN_ROWS))


def _sum_slices(values: Float64Array, cells: Int64Array, size: int, slice_count: int) -> RealArray:
    """Sum `values` by cell: `slice_count` leading slices exactly, and the remainder in float64."""
    if not slice_count:
        return np.bincount(cells, values, size).astype(np.float64, copy=False)
    # Each value is rounded to a grid on which every partial sum of its cell fits 53 bits.
    bias = np.ldexp(3.0, np.frexp(np.bincount(cells, np.abs(values), size))[1]).take(cells)
    leading = (values + bias) - bias
    remainder = _sum_slices(values - leading, cells, size, slice_count - 1)
    return to_double_double(remainder) + np.bincount(cells, leading, size)


def encode_pairs(first: LevelCodes, second: LevelCodes) -> EncodedPairs:
    first_levels, second_levels = first.decode(), second.decode()
    has_levels = (first_levels < first.level_count) & (second_levels < second.level_count)
    cells = first_levels * second.level_count + second_levels
    distinct, inverse = np.unique(cells[has_levels], return_inverse=True)
    codes = np.full(len(cells), -1, np.int32)
    codes[has_levels] = inverse
    quotient, remainder = np.divmod(distinct, max(1, second.level_count))
    pair_codes = LevelCodes(codes, len(distinct))
    return EncodedPairs(quotient.astype(np.int32), remainder.astype(np.int32), pair_codes)


@np.errstate(all="ignore")
def add_level_values(
    out: Float64Array,
    codes: Sequence[LevelCodes],
    values: Sequence[Float64Array],
    threads: int | None,
) -> None:
    for column, table in zip(codes, values, strict=True):
        padded = np.vstack([table, np.zeros((1, out.shape[1]))])
        block_rows = max(BLOCK_VALUES // max(1, out.shape[1]), column.level_count, 1)
        for rows in split_range(len(out), block_rows):
            out[rows] += padded.take(column.select_rows(rows).decode(), axis=0)
