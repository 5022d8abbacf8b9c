"""The adapter for pandas, and the rules for its index."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from gramfit.core.types import BoolArray
from gramfit.inputs.dataset import Labels
from gramfit.inputs.frames.arrow import ArrowSeries
from gramfit.inputs.frames.protocol import ColumnKind, Frame, Series
from gramfit.inputs.libraries import is_instance

_KINDS_BY_INFERRED_TYPE = {
    "string": ColumnKind.TEXT,
    "bytes": ColumnKind.BYTES,
    **dict.fromkeys(("date", "datetime", "datetime64", "time", "period"), ColumnKind.TEMPORAL),
    **dict.fromkeys(("timedelta", "timedelta64"), ColumnKind.TEMPORAL),
}


def wrap_frame(value: Any) -> Frame | None:
    """Return a DataFrame as a Frame, and None for anything else."""
    if not isinstance(value, pd.DataFrame):
        return None
    # Every public accessor builds a Series, which costs more per column than a small fit.
    get_array = value._get_column_array
    keys = value.columns.tolist()

    def get_storages() -> list[Any]:
        arrays = map(get_array, range(len(keys)))
        return [array if type(array) is np.ndarray else _get_storage(array) for array in arrays]

    return Frame(keys, len(value), lambda index: _wrap_array(get_array(index)), get_storages)


def wrap_series(value: Any) -> Series | None:
    """Return a Series, Index or extension array in its adapter, and None for anything else."""
    if isinstance(value, pd.Series | pd.Index):
        array = value.to_numpy() if isinstance(value.dtype, np.dtype) else value.array
        return _wrap_array(array, None if value.name in (None, "") else str(value.name))
    return _wrap_array(value) if isinstance(value, pd.api.extensions.ExtensionArray) else None


def _wrap_array(array: Any, name: str | None = None) -> Series:
    if isinstance(array, np.ndarray):
        return PandasSeries(array, name)
    if isinstance(array.dtype, pd.ArrowDtype):
        return ArrowSeries(array.__arrow_array__(), name)
    is_numpy = (
        isinstance(array.dtype, pd.SparseDtype) or type(array) is pd.arrays.NumpyExtensionArray
    )
    return PandasSeries(np.asarray(array) if is_numpy else array, name)


def _get_storage(array: Any) -> Any:
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        return array.__arrow_array__()
    return np.asarray(array) if isinstance(array, np.ndarray | pd.arrays.StringArray) else None


class PandasSeries(Series):
    """The NumPy array or extension array behind a pandas column."""

    def __init__(self, array: Any, name: str | None) -> None:
        self.native, self.name, dtype = array, name, array.dtype
        if dtype.kind in "biuf":
            self.kind = ColumnKind.NUMBER
        elif isinstance(dtype, pd.CategoricalDtype):
            self.kind = ColumnKind.CATEGORY
        elif dtype.kind == "c":
            self.kind = ColumnKind.OTHER
        else:
            inferred_type = pd.api.types.infer_dtype(array, skipna=True)
            self.kind = _KINDS_BY_INFERRED_TYPE.get(inferred_type, ColumnKind.OBJECT)
            if isinstance(dtype, pd.DatetimeTZDtype):
                self.time_zone = str(dtype.tz)

    def compute_null_mask(self) -> BoolArray:
        return np.asarray(pd.isna(self.native))

    def to_numpy(self) -> NDArray[Any]:
        null_mask = self.compute_null_mask()
        values = self.native[~null_mask] if null_mask.any() else self.native
        return np.asarray(values.tz_convert(None) if self.time_zone else values)

    def get_storage(self) -> Any:
        return _get_storage(self.native)

    def get_chunks(self) -> list[NDArray[Any]]:
        is_stored = self.kind is ColumnKind.NUMBER and isinstance(self.native, np.ndarray)
        return [self.native] if is_stored else []

    def convert_rows(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        part = self.native[rows]
        return part.to_numpy(part.dtype.type, na_value=0), part.isna()

    def factorize(self) -> Labels:
        if self.kind is ColumnKind.CATEGORY:
            return Labels(self.native.categories.to_numpy(), self.native.codes, True)
        codes, keys = pd.factorize(self.native)
        return Labels(np.asarray(keys, object), codes)


def convert_row_to_frame(value: Any, names: Sequence[str]) -> Any:
    """Return a Series whose index holds column names as a frame of one row; or else `value`."""
    if not is_instance(value, "pandas", "Series"):
        return value
    has_text_index = value.index.dtype.kind == "O"
    if len(names) == 1:
        is_row = has_text_index and str(value.name) != names[0] and names[0] in value.index
    else:
        is_row = has_text_index or set(names) <= set(map(str, value.index))
    return value.to_frame().T.infer_objects() if is_row else value


def check_indexes(arguments: Mapping[str, Any]) -> None:
    """Raise a ValueError if pandas indexes contradict the pairing of rows by position."""
    if isinstance(columns := arguments.get("X"), dict):
        arguments = {f"X[{name!r}]": column for name, column in columns.items()} | dict(arguments)
    names = [
        n for n, value in arguments.items() if is_instance(value, "pandas", "Series", "DataFrame")
    ]
    for name in names[1:]:
        index, expected = arguments[name].index, arguments[names[0]].index
        if len(index) == len(expected) and not index.equals(expected):
            raise ValueError(
                f"The pandas indexes of {names[0]} and {name} disagree, so their rows may not "
                f"belong together. Align them, as in {name}.loc[{names[0]}.index], or pass "
                f"{name}.to_numpy() to pair the rows by position."
            )
