"""Recognizing blocks of one-hot columns in a sparse matrix."""

import numpy as np
from scipy import sparse

from gramfit.core.level_codes import LevelCodes
from gramfit.core.types import Int64Array
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.sparse import SparseColumns

MIN_BLOCK_COLUMNS = 8  # fewer are as fast to read as numbers
MAX_BLOCK_COUNT = 32  # each pair of blocks takes a cross-tabulation
MAX_NUMERIC_COLUMNS = 256  # they are read as dense rows


def encode_one_hot_blocks(columns: SparseColumns) -> tuple[ColumnBlock, ...] | None:
    """Return `columns` with level codes for each block of adjacent one-hot columns.

    Such a block holds only 0 and 1, with at most one 1 in each row. The result is None if there
    is no block, or if the blocks or the other columns are too many.
    """
    matrix = columns.matrix
    if not matrix.data.all():
        matrix = matrix.copy()
        matrix.eliminate_zeros()
    if matrix.nnz > matrix.shape[0] * (MAX_BLOCK_COUNT + MAX_NUMERIC_COLUMNS):
        return None
    stops, spans, start, numeric_count = _find_block_stops(matrix), list[slice](), 0, 0
    while start < matrix.shape[1]:
        stop = max(int(stops[start]), start + 1)
        if stops[start] - start >= MIN_BLOCK_COLUMNS:
            spans.append(slice(start, stop))
        else:
            numeric_count += stop - start
        if len(spans) > MAX_BLOCK_COUNT or numeric_count > MAX_NUMERIC_COLUMNS:
            return None
        start = stop
    if not spans:
        return None
    blocks: list[ColumnBlock] = []
    start = 0
    for span in [*spans, slice(matrix.shape[1], matrix.shape[1])]:
        if start < span.start:
            blocks.append(SparseColumns(matrix[:, start : span.start]))
        if span.start < span.stop:
            blocks.append(_encode_block(matrix[:, span]))
        start = span.stop
    return tuple(blocks)


def _find_block_stops(matrix: sparse.csr_array) -> Int64Array:
    """Return the end of the longest one-hot block that starts at each column."""
    indices, column_count = matrix.indices, matrix.shape[1]
    stops = np.full(column_count, column_count, indices.dtype)
    is_in_same_row = np.ones(matrix.nnz + 1, bool)
    is_in_same_row[matrix.indptr] = False
    later = np.flatnonzero(is_in_same_row)
    np.minimum.at(stops, indices[later - 1], indices[later])
    numeric = indices[matrix.data != 1]
    stops[numeric] = numeric
    return np.minimum.accumulate(stops[::-1])[::-1].astype(np.int64)


def _encode_block(block: sparse.csr_array) -> CodedColumns:
    """The rows without a 1 get the baseline level."""
    row_count, column_count = block.shape
    has_baseline = bool(block.nnz < row_count)
    codes = np.zeros(row_count, np.int32)
    codes[np.diff(block.indptr) > 0] = block.indices + has_baseline
    return CodedColumns(LevelCodes(codes, column_count + has_baseline), has_baseline)
