"""A Dataset with some of the columns of X."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy import sparse

from gramfit.core.level_codes import LevelCodes
from gramfit.core.threads import map_ordered, resolve_thread_count, split_range
from gramfit.core.types import BoolArray, Int64Array
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.schema import Schema
from gramfit.inputs.sparse import SparseColumns, view_rows

_MIN_THREAD_ENTRIES = 1 << 19


def select_columns(dataset: Dataset, indices: Int64Array, threads: int | None = 1) -> Dataset:
    """Return `dataset` with the unnamed columns of X at the ascending `indices`."""
    starts = np.cumsum([0, *(block.shape[1] for block in dataset.x)])
    edges = np.searchsorted(indices, starts)
    x = tuple(
        _select_block_columns(dataset.x[i], indices[edges[i] : edges[i + 1]] - starts[i], threads)
        for i in np.flatnonzero(np.diff(edges)).tolist()
    )
    schema = Schema(len(indices), dataset.schema.n_targets, dataset.schema.single_target)
    return replace(dataset, x=x, schema=schema)


def _select_block_columns(
    block: ColumnBlock, indices: Int64Array, threads: int | None
) -> ColumnBlock:
    if len(indices) == block.shape[1]:
        return block
    if isinstance(block, SparseColumns):
        return SparseColumns(_select_sparse_columns(block.matrix, indices, threads))
    if isinstance(block, ArrayColumns):
        mask = None if block.mask is None else block.mask[:, indices]
        return ArrayColumns(block.values[:, indices], mask, block.storage_epsilon)
    if isinstance(block, CodedColumns):
        return _select_levels(block, indices)
    return _SelectedColumns(block, indices)


def _select_sparse_columns(
    matrix: sparse.csr_array, indices: Int64Array, threads: int | None
) -> sparse.csr_array:
    block_count = min(resolve_thread_count(threads), matrix.nnz // _MIN_THREAD_ENTRIES)
    if block_count < 2:
        return matrix[:, indices]
    spans = split_range(matrix.shape[0], -(-matrix.shape[0] // block_count))
    blocks = map_ordered(lambda rows: view_rows(matrix, rows)[:, indices], spans, threads)
    return sparse.vstack(list(blocks), format="csr")


def _select_levels(block: CodedColumns, indices: Int64Array) -> CodedColumns:
    """Merge the levels whose columns are not among `indices` into a baseline."""
    codes, level_count, level_by_code = block.level_codes
    new_levels = np.zeros(level_count + 1, np.int32)
    new_levels[indices + block.has_baseline], new_levels[-1] = 1 + np.arange(len(indices)), -1
    if level_by_code is not None:
        new_levels = new_levels[LevelCodes(level_by_code, level_count).decode()]
    return CodedColumns(LevelCodes(codes, 1 + len(indices), new_levels), True, block.multiplier)


class _SelectedColumns(ColumnBlock):
    def __init__(self, block: ColumnBlock, indices: Int64Array) -> None:
        self._block, self._indices = block, indices
        self.shape = (block.shape[0], len(indices))
        self.storage_epsilon, self.chunk_offsets = block.storage_epsilon, block.chunk_offsets

    def read(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        values, mask = self._block.read(rows)
        return values[:, self._indices], None if mask is None else mask[:, self._indices]
