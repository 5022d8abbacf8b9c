"""The adapter for a dict of columns, a dict of single values, and a list of such dicts."""

import datetime
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.types import BoolArray
from gramfit.inputs.arrays import convert_to_vector, is_null
from gramfit.inputs.frames.protocol import ColumnKind, Frame, Series

type SeriesWrapper = Callable[[Any], Series | None]

_KINDS_BY_DTYPE_KIND = {
    **dict.fromkeys("biuf", ColumnKind.NUMBER),
    **dict.fromkeys("UT", ColumnKind.TEXT),
    **dict.fromkeys("mM", ColumnKind.TEMPORAL),
    "S": ColumnKind.BYTES,
}
_KINDS_BY_OBJECT_TYPES = {
    (str,): ColumnKind.TEXT,
    (bytes,): ColumnKind.BYTES,
    (datetime.date, datetime.time, datetime.timedelta): ColumnKind.TEMPORAL,
}


def is_records(value: Any) -> bool:
    """Return whether `value` is a list or tuple with a dict for each row."""
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], dict)


def is_single_value(value: Any) -> bool:
    """Return whether `value` is the content of one cell, and not a column."""
    is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) != 0
    return not is_sized or isinstance(value, str | bytes)


def wrap_dict(columns: dict[Hashable, Any], wrap_series: SeriesWrapper) -> Frame:
    """Return a dict as a Frame. If any of its values is a single value, it is one row."""
    keys, values = list(columns), list(columns.values())
    single_index = next((i for i, value in enumerate(values) if is_single_value(value)), None)
    row_count = 1 if single_index is not None else len(values[0]) if values else 0

    def wrap_column(index: int) -> Series:
        value, subject = values[index], f"Column {str(keys[index])!r}"
        if is_single_value(value):
            value = value[None] if isinstance(value, np.ndarray) else [value]
        if len(value) != row_count:
            expected = f"has {row_count}" if single_index is None else "is a single value"
            raise ValueError(
                f"{subject} has {len(value)} values, but {keys[single_index or 0]!r} {expected}. "
                "Give every column the same length, or give each a single value for one row."
            )
        series = wrap_series(value)
        return ArraySeries(convert_to_vector(value, subject, "value")) if series is None else series

    return Frame(keys, row_count, wrap_column)


def wrap_records(records: Sequence[Any]) -> Frame:
    """Return a list of dicts as a Frame. A key that a dict lacks is a missing value."""
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise TypeError(
                f"Row 0 is a dict, but row {row} is a {type(record).__name__}. Pass a dict for "
                "every row."
            )
    keys = list(dict.fromkeys(chain.from_iterable(records)))

    def wrap_column(index: int) -> Series:
        key = keys[index]
        values = [record.get(key) for record in records]
        return ArraySeries(convert_to_vector(values, f"Column {str(key)!r}", "value"))

    return Frame(keys, len(records), wrap_column)


class ArraySeries(Series):
    """A 1-D NumPy array, which may be masked."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.native, self.name, self._values = array, None, np.asarray(array)
        self._is_masked = type(array) is not np.ndarray and np.ma.is_masked(array)
        self.kind = _KINDS_BY_DTYPE_KIND.get(array.dtype.kind, ColumnKind.OTHER)
        if array.dtype == object:
            self.kind = self._infer_object_kind()

    def _infer_object_kind(self) -> ColumnKind:
        types = set(map(type, self._values.tolist()))
        if len(types) > 1:
            types = set(map(type, self.to_numpy().tolist()))
        for classes, kind in _KINDS_BY_OBJECT_TYPES.items():
            if types and all(issubclass(value_type, classes) for value_type in types):
                return kind
        return ColumnKind.OBJECT

    def compute_null_mask(self) -> BoolArray:
        values = self._values
        if values.dtype.kind in "OT":
            null_mask = np.fromiter(map(is_null, values.tolist()), bool, len(values))
        else:
            null_mask = (
                np.isnan(values) if values.dtype.kind in "fmM" else np.zeros(len(self), bool)
            )
        return null_mask | np.ma.getmaskarray(self.native) if self._is_masked else null_mask

    def to_numpy(self) -> NDArray[Any]:
        null_mask = self.compute_null_mask()
        return self._values[~null_mask] if null_mask.any() else self._values

    def get_storage(self) -> Any:
        return None if self._is_masked or self._values.dtype.kind in "UT" else self._values

    def get_chunks(self) -> list[NDArray[Any]]:
        return [self._values] if self.kind is ColumnKind.NUMBER and not self._is_masked else []

    def convert_rows(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        return self._values[rows], np.ma.getmaskarray(self.native[rows])
