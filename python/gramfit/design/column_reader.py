"""The variables of the active rows, read a block of columns at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import split_range
from gramfit.core.types import Float64Array, Int64Array
from gramfit.design.shifts import ExactShift, Targets, make_linear_transform, subtract_shift
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.dataset import Dataset

_MIN_BLOCK_COLUMNS = 64

type _Range = tuple[NDArray[Any], NDArray[Any]]  # the minimum and maximum of each column


@dataclass(frozen=True, eq=False)
class ColumnReader:
    matrix: Any  # an array or a CSC matrix, of any real dtype
    rows: Int64Array  # the active rows of `matrix`
    pending_shift: Float64Array  # the part of the shift that is not yet subtracted from `matrix`
    exact_shift: ExactShift
    transform: ColumnTransform

    def read_columns(self, indices: Int64Array, exponent: Int64Array | int = 0) -> Float64Array:
        """Return the ascending `indices`, shifted and divided by 2**exponent. It may be a view."""
        is_contiguous = len(indices) and indices[-1] - indices[0] == len(indices) - 1
        index = slice(indices[0], indices[-1] + 1) if is_contiguous else indices
        block = _to_dense(self.matrix[:, index])
        if len(self.rows) < len(block):
            block = block[self.rows]
        block = subtract_shift(block, self.pending_shift[index])
        return block * np.ldexp(1.0, -exponent) if np.any(exponent) else block

    def read_row(self, index: int) -> Float64Array:
        """Return active row `index`, shifted."""
        row = _to_dense(self.matrix[self.rows[index : index + 1]])
        return subtract_shift(row[0], self.pending_shift)

    def split_columns(self, indices: Int64Array, value_count: int) -> Iterator[Int64Array]:
        """Split `indices` into blocks of about `value_count` values."""
        width = max(_MIN_BLOCK_COLUMNS, value_count // self.matrix.shape[0])
        return (indices[span] for span in split_range(len(indices), width))

    def select_rows(self, indices: Int64Array) -> ColumnReader:
        """Return a reader of the active rows at the ascending `indices`."""
        return replace(self, rows=self.rows[indices])


def make_dense_column_reader(dataset: Dataset, centered: bool) -> tuple[ColumnReader, Targets]:
    """Validate `dataset`. An array is read in place, and other storage is copied once."""
    rows, block, ranges = _scan_rows(dataset)
    shifts = [ExactShift.from_range(minimum, maximum, centered) for minimum, maximum in ranges]
    exact_shift = ExactShift(*np.hstack(shifts))
    transform = make_linear_transform(exact_shift.shift, exact_shift.exponent, block, centered)
    if len(dataset.x) == 1 and isinstance(dataset.x[0], ArrayColumns):
        matrix, pending_shift = dataset.x[0].values, exact_shift.shift
    else:
        parts = (columns.read(slice(None))[0][rows] for columns in dataset.x)
        matrix = np.hstack(list(map(subtract_shift, parts, [s.shift for s in shifts], strict=True)))
        rows, pending_shift = np.arange(len(rows)), np.zeros_like(exact_shift.shift)
    reader = ColumnReader(matrix, rows, pending_shift, exact_shift, transform)
    return reader, Targets.from_block(block, transform)


def _to_dense(block: Any) -> NDArray[Any]:
    return block if isinstance(block, np.ndarray) else block.toarray()


def _scan_rows(dataset: Dataset) -> tuple[Int64Array, RowBlock, list[_Range]]:
    """Return the active rows, their targets and weights, and the range of each part of X."""
    rows, targets, active_weights = [], [], []
    ranges: list[_Range] = []
    is_one_block = len(dataset.x) > 1 or (
        dataset.in_place and dataset.weights is None and dataset.missing_mask is None
    )
    for span in [slice(0, dataset.n_rows)] if is_one_block else dataset.split_rows():
        block = dataset.read_block(span)
        weights = np.ones(block.n_rows) if block.weights is None else block.weights
        if not weights.all():
            block = block.select_rows(weights != 0)
        if not block.n_rows:
            continue
        block_ranges = [(part.min(axis=0), part.max(axis=0)) for part in block.x]
        values = [weights, *block.y, *(bound for bounds in block_ranges for bound in bounds)]
        if (weights < 0).any() or not all(np.isfinite(part).all() for part in values):
            dataset.validate()
        ranges = [
            (np.minimum(old[0], new[0]), np.maximum(old[1], new[1]))
            for old, new in zip(ranges or block_ranges, block_ranges, strict=True)
        ]
        rows.append(span.start + np.flatnonzero(weights))
        targets.append(block.y)
        active_weights.append(weights[weights != 0])
    if not rows:
        raise ValueError(dataset.describe_empty())
    y = tuple(np.vstack(parts) for parts in zip(*targets, strict=True))
    return np.concatenate(rows), RowBlock((), y, np.concatenate(active_weights)), ranges
