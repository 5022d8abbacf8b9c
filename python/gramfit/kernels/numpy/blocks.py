"""Iteration over cache-sized blocks of rows."""

from collections.abc import Callable, Iterator

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import to_double_double
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import map_ordered, split_range
from gramfit.core.types import RealArray

BLOCK_VALUES = 1 << 16  # half a megabyte
_BLOCKS_PER_TASK = 8  # few enough that their float64 sum loses no digit


def map_blocks[Result](
    block: RowBlock,
    rows: int,
    threads: int | None,
    function: Callable[[RowBlock], Result],
    combine: Callable[[list[Result]], Result],
) -> Iterator[Result]:
    """Apply `function` to blocks of `rows` rows, and yield `combine` of each task, in row order."""

    def run_task(span: slice) -> Result:
        part = block.select_rows(span)
        with np.errstate(all="ignore"):
            return combine([function(part.select_rows(s)) for s in split_range(part.n_rows, rows)])

    result_size = max(block.n_columns, 1) ** 2
    blocks = max(1, min(_BLOCKS_PER_TASK, _BLOCKS_PER_TASK * BLOCK_VALUES // result_size))
    return map_ordered(run_task, split_range(block.n_rows, rows * blocks), threads)


def sum_blocks(
    block: RowBlock,
    rows: int,
    threads: int | None,
    size: int,
    function: Callable[[RowBlock], RealArray],
) -> RealArray:
    """Return the double-double sum of `function`, a vector of `size` values, over the blocks."""
    total = to_double_double(np.zeros(size))
    with np.errstate(all="ignore"):
        for part in map_blocks(
            block, rows, threads, function, lambda parts: sum(parts[1:], parts[0])
        ):
            total = total + part
    return total


def get_block_rows(transform: ColumnTransform) -> int:
    return max(1, BLOCK_VALUES // (transform.design_column_count + transform.n_targets))
