"""The rows of a Dataset, split into the dummies of one column and the other design columns."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy import sparse

from gramfit.core.panel import pack_panel
from gramfit.core.row_block import RowBlock
from gramfit.core.types import BoolArray, Float64Array, Int64Array, Precision, RealArray
from gramfit.design.block_moments import BlockMoments
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.sparse import SparseColumns

_BLOCK_VALUES = 1 << 18


class SplitBlock(NamedTuple):
    """The active rows of one block, under the transform of the moments and without weighting."""

    indices: slice | Int64Array  # of the rows in the dataset
    columns: RealArray  # (rows, other design columns)
    targets: RealArray  # (rows, targets)
    weights: Float64Array
    dummies: sparse.csr_array  # (rows, levels); the baseline's column is empty

    @property
    def levels(self) -> Int64Array:
        """The level of each row, for rows that have at most one dummy."""
        pointers = self.dummies.indptr
        levels = np.zeros(len(self.weights), np.int64)
        levels[pointers[1:] > pointers[:-1]] = self.dummies.indices
        return levels


class BlockRows:
    """Reads `dataset`, in any storage, as the two blocks of `moments`."""

    def __init__(self, dataset: Dataset, moments: BlockMoments) -> None:
        (start, stop, self._has_baseline), blocks = moments.dummies, dataset.x
        self._transform, self._level_count = moments.others.transform, len(moments.weights)
        self._dummy_blocks = list(select_columns(blocks, start, stop))
        after = select_columns(blocks, stop, moments.coded.layout.variable_count)
        others = (*select_columns(blocks, 0, start), *after)
        self._others = replace(dataset, x=others or (ArrayColumns(np.empty((dataset.n_rows, 0))),))

    def split_rows(self, min_row_count: int = 0) -> list[slice]:
        width = sum(block.shape[1] for block in self._others.column_blocks)
        row_count = max(min_row_count, 2 * width, _BLOCK_VALUES // (1 + width))
        if not all(isinstance(b, CodedColumns | SparseColumns) for b in self._dummy_blocks):
            row_count = max(1, min(row_count, 8 * _BLOCK_VALUES // self._level_count))
        return self._others.split_rows(row_count * max(1, width))

    def read_block(self, rows: slice, precision: Precision) -> SplitBlock:
        block, dummies = self._others.read_block(rows), self._read_dummies(rows)
        indices: slice | Int64Array = rows
        if block.weights is not None and not block.weights.all():
            active = np.flatnonzero(block.weights)
            indices, block, dummies = (
                rows.start + active,
                block.select_rows(active),
                dummies[active],
            )
        transform, weights = self._transform, np.ones(block.n_rows)
        if block.weights is not None:
            weights = block.weights.astype(np.float64)
        weights = np.ldexp(weights, -transform.weight_exponent)
        unweighted = replace(transform, weight_exponent=0)
        panel, size = (
            pack_panel(RowBlock(block.x, block.y), unweighted, precision),
            1 + transform.terms.count,
        )
        return SplitBlock(indices, panel[:size].T, panel[size:].T, weights, dummies)

    def _read_dummies(self, rows: slice) -> sparse.csr_array:
        parts = [_read_sparse(block, rows) for block in self._dummy_blocks]
        matrix = parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr")
        content = matrix.data, matrix.indices + self._has_baseline, matrix.indptr
        return sparse.csr_array(content, (matrix.shape[0], self._level_count))


def select_columns(blocks: tuple[ColumnBlock, ...], start: int, stop: int) -> Iterator[ColumnBlock]:
    """Yield the parts of the adjacent `blocks` that hold the columns from `start` up to `stop`."""
    offset = 0
    for block in blocks:
        width = block.shape[1]
        first, last = max(start - offset, 0), min(stop - offset, width)
        offset += width
        if first >= last:
            continue
        if last - first == width:
            yield block
        elif isinstance(block, SparseColumns):
            yield SparseColumns(block.matrix[:, first:last])
        else:
            yield _ColumnRange(block, slice(first, last))


class _ColumnRange(ColumnBlock):
    def __init__(self, block: ColumnBlock, columns: slice) -> None:
        self._block, self._columns = block, columns
        self.shape = block.shape[0], columns.stop - columns.start
        self.storage_epsilon, self.chunk_offsets = block.storage_epsilon, block.chunk_offsets

    def read(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        values, mask = self._block.read(rows)
        return values[:, self._columns], None if mask is None else mask[:, self._columns]


def _read_sparse(block: ColumnBlock, rows: slice) -> sparse.csr_array:
    """Return `rows` of `block` in float64, with no explicit zeros."""
    if isinstance(block, CodedColumns) and block.multiplier is None:
        columns = block.level_codes.select_rows(rows).decode() - block.has_baseline
        has_dummy = (columns >= 0) & (columns < block.shape[1])
        pointers = np.append(0, np.cumsum(has_dummy))
        content = np.ones(pointers[-1]), columns[has_dummy], pointers
        return sparse.csr_array(content, (len(columns), block.shape[1]))
    values = block.matrix[rows] if isinstance(block, SparseColumns) else block.read(rows)[0]
    matrix = sparse.csr_array(values, dtype=np.float64, copy=True)
    matrix.eliminate_zeros()
    return matrix
