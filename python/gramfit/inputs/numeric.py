"""The numeric columns of a data frame as column blocks."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.types import BoolArray
from gramfit.inputs.arrays import ArrayColumns, convert_objects
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.frames.protocol import ColumnKind, Series
from gramfit.inputs.labels import encode_series
from gramfit.inputs.levels import make_text_error

_MAX_COPIED_VALUES = 1 << 15  # up to here, one copy costs less than a block for each column
_MIN_CHUNK_ROW_COUNT = 1 << 14  # shorter chunks are joined, since each RowBlock has a fixed cost


class ChunkedColumn(ColumnBlock):
    """A column that is stored as several arrays. Rows within one of them are read in place."""

    def __init__(self, chunks: Sequence[NDArray[Any]]) -> None:
        self._chunks = [ArrayColumns(chunk[:, None]) for chunk in chunks]
        *self.chunk_offsets, row_count = accumulate(map(len, chunks), initial=0)
        self.shape, self.storage_epsilon = (row_count, 1), self._chunks[0].storage_epsilon

    def read(self, rows: slice) -> tuple[NDArray[Any], None]:
        start, stop, step = rows.indices(self.shape[0])
        parts = []
        while start < stop:
            index = bisect_right(self.chunk_offsets, start) - 1
            offset = self.chunk_offsets[index]
            parts.append(self._chunks[index].values[start - offset : stop - offset : step])
            start += len(parts[-1]) * step
        values = parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty((0, 1))])
        return ArrayColumns(values).read(slice(None))[0], None


class ConvertedColumn(ColumnBlock):
    """A column with nulls, or in a form that NumPy lacks. It is converted a block at a time."""

    def __init__(self, series: Series) -> None:
        self._series, self.shape = series, (len(series), 1)
        self.storage_epsilon = self._convert(slice(0, 1)).storage_epsilon

    def read(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        return self._convert(slice(*rows.indices(self.shape[0]))).read(slice(None))

    def compute_missing_mask(self) -> BoolArray:
        may_have_nan = self.storage_epsilon > 0
        return super().compute_missing_mask() if may_have_nan else self._series.compute_null_mask()

    def _convert(self, rows: slice) -> ArrayColumns:
        values, mask = self._series.convert_rows(rows)
        mask = mask[:, None] if mask is not None and mask.any() else None
        return ArrayColumns(values[:, None], mask)


def read_numeric_columns(
    columns: Iterable[tuple[str | None, Series | NDArray[Any]]], argument: str
) -> list[ColumnBlock]:
    """Return blocks for adjacent (name, series or 1-D array) pairs that must hold numbers."""
    blocks: list[ColumnBlock] = []
    parts = [
        values if isinstance(values, np.ndarray) else _read_column(values, argument, name)
        for name, values in columns
    ]
    for dtype, group in groupby(parts, lambda p: isinstance(p, np.ndarray) and p.dtype.str):
        run: list[Any] = list(group)
        blocks += map(ArrayColumns, _join_arrays(run)) if dtype else run
    return blocks


def _read_column(series: Series, argument: str, name: str | None) -> NDArray[Any] | ColumnBlock:
    """Return a 1-D view of the column if it is one array, or else a block."""
    chunks = series.get_chunks()
    if len(chunks) == 1:
        return chunks[0]
    if chunks and len(series) >= _MIN_CHUNK_ROW_COUNT * len(chunks):
        return ChunkedColumn(chunks)
    subject = argument if name is None else f"Column {name!r}"
    if series.kind is ColumnKind.NUMBER:
        return ConvertedColumn(series.convert_wide_type(subject))
    labels = encode_series(series, subject) if series.kind is ColumnKind.TEXT else None
    null_mask = series.compute_null_mask() if labels is None else labels.codes < 0
    if null_mask.all():
        return ArrayColumns(np.broadcast_to(np.nan, (len(series), 1)))
    if labels is not None:
        raise make_text_error(labels, argument, name)
    if series.kind is ColumnKind.OBJECT:
        values = np.zeros(len(series), object)
        values[~null_mask] = series.to_numpy()
        mask = null_mask[:, None] if null_mask.any() else None
        return convert_objects(values[:, None], mask, argument, name)
    raise TypeError(f"{subject} {_describe_unusable_type(series)}")


def _describe_unusable_type(series: Series) -> str:
    match series.kind:
        case ColumnKind.TEMPORAL:
            return (
                "holds dates, times or durations. Convert it to a number, such as the days since "
                "a start, or to a category, such as the month, or leave it out."
            )
        case ColumnKind.BYTES:
            values = series.to_numpy()
            example = next((value for value in values if not value.isascii()), values[0])
            return (
                f"holds undecoded bytes, such as {example!r}. Read the file with its encoding, "
                'such as "latin-1" or "cp1252", or decode the column.'
            )
        case ColumnKind.CATEGORY:
            return "holds categories, but it must hold numbers. Convert it to a numeric type."
    return f"has type {series.get_type_name()}. Convert it to real numbers, or leave it out."


def _join_arrays(columns: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Return 2-D arrays of 1-D columns of one dtype: one view for each evenly spaced run."""
    if len(columns) == 1:
        return [columns[0][:, None]]
    if len(columns) * len(columns[0]) <= _MAX_COPIED_VALUES:
        return [np.array(columns).T]
    bases = [id(column.base) for column in columns if column.base is not None]
    if len(set(bases)) == len(bases):  # no two columns are views of one array
        return [column[:, None] for column in columns]
    distances = np.diff([column.ctypes.data for column in columns]).tolist()
    views, start = [], 0
    while start < len(columns):
        first, stop = columns[start], start + 1
        while (
            stop < len(columns)
            and first.base is not None
            and columns[stop].base is first.base
            and columns[stop].strides == first.strides
            and distances[stop - 1] == distances[start]
        ):
            stop += 1
        view = first[:, None]
        if stop > start + 1:
            shape, strides = (len(first), stop - start), (first.strides[0], distances[start])
            view = np.lib.stride_tricks.as_strided(first, shape, strides, writeable=False)
        views.append(view)
        start = stop
    return views
