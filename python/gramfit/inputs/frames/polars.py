"""The adapter for polars."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
lazy import polars as pl

from gramfit.core.types import BoolArray
from gramfit.inputs.arrays import check_resolution
from gramfit.inputs.dataset import Labels
from gramfit.inputs.frames.protocol import ColumnKind, Frame, Series

_STORED_TYPES = frozenset(
    ["Float32", "Float64", *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))]
)
_EXPORTED_TYPES = _STORED_TYPES | {"Boolean", "String"}
_WIDE_TYPES = ("Int128", "UInt128", "Decimal")
_KINDS = {
    **dict.fromkeys((*_STORED_TYPES, *_WIDE_TYPES, "Float16", "Boolean"), ColumnKind.NUMBER),
    **dict.fromkeys(("Categorical", "Enum"), ColumnKind.CATEGORY),
    **dict.fromkeys(("Date", "Datetime", "Time", "Duration"), ColumnKind.TEMPORAL),
    "String": ColumnKind.TEXT,
    "Binary": ColumnKind.BYTES,
    "Object": ColumnKind.OBJECT,
}


def wrap_frame(value: Any) -> Frame | None:
    """Return a DataFrame as a Frame, and None for anything else."""
    if not isinstance(value, pl.DataFrame):
        return None
    columns = value.get_columns()

    def get_storages() -> list[Any]:
        # Exporting the whole frame would join its chunks, in place.
        pairs = zip(columns, value.dtypes, strict=True)
        return [c if type(dtype).__name__ in _EXPORTED_TYPES else None for c, dtype in pairs]

    return Frame(value.columns, value.height, lambda i: PolarsSeries(columns[i]), get_storages)


def wrap_series(value: Any) -> Series | None:
    """Return a Series in its adapter, and None for anything else."""
    return PolarsSeries(value, value.name or None) if isinstance(value, pl.Series) else None


class PolarsSeries(Series):
    """A polars Series."""

    def __init__(self, series: pl.Series, name: str | None = None) -> None:
        self.native, self.name, self._class_name = series, name, type(series.dtype).__name__
        self.kind = _KINDS.get(self._class_name, ColumnKind.OTHER)
        if self._class_name == "Datetime":
            self.time_zone = cast("pl.Datetime", series.dtype).time_zone

    @property
    def _series(self) -> pl.Series:
        """The column, renamed: many methods take a name such as "*" for a pattern."""
        return self.native.alias("column")

    def compute_null_mask(self) -> BoolArray:
        return self._series.is_null().to_numpy()

    def to_numpy(self) -> NDArray[Any]:
        values = self._series.drop_nulls() if self.native.null_count() else self._series
        if self._class_name in _WIDE_TYPES or self.kind is ColumnKind.OTHER:
            return np.fromiter(values.to_list(), object)
        return values.to_numpy()

    def get_storage(self) -> Any:
        return self.native if self._class_name in _EXPORTED_TYPES else None

    def get_chunks(self) -> list[NDArray[Any]]:
        series = self.native
        if self._class_name not in _STORED_TYPES or series.null_count():
            return []
        return [c.to_numpy() for c in ([series] if series.n_chunks() == 1 else series.get_chunks())]

    def convert_rows(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        part = self._series[rows]
        if not part.null_count() or part.dtype.is_float():
            return part.to_numpy(), None
        return part.fill_null(strategy="zero").to_numpy(), part.is_null().to_numpy()

    def convert_wide_type(self, subject: str) -> Series:
        if self._class_name not in _WIDE_TYPES:
            return self
        series = self._series
        integers = series.cast(pl.Int64, strict=False)
        if integers.cast(series.dtype, strict=False).equals(series):
            return PolarsSeries(integers)
        check_resolution(series.min(), series.max(), subject)
        return PolarsSeries(series.cast(pl.Float64))

    def factorize(self) -> Labels:
        series = self._series
        if self._class_name == "Enum":
            keys = cast("pl.Enum", series.dtype).categories
            return Labels(keys.to_numpy(), _get_physical_codes(series), True)
        if self._class_name == "String":
            keys = series.unique().drop_nulls()
            return Labels(keys.to_numpy(), _get_physical_codes(series.cast(pl.Enum(keys))))
        # A Categorical shares its numbering with other columns, and so may use little of it.
        distinct = series.unique().drop_nulls()
        physical_codes = _get_physical_codes(distinct)
        table = np.full(physical_codes.max(initial=-1) + 2, -1, np.int32)
        table[physical_codes] = np.arange(len(distinct))
        return Labels(distinct.cast(pl.String).to_numpy(), table[_get_physical_codes(series)])


def _get_physical_codes(series: pl.Series) -> NDArray[np.int32]:
    codes = series.to_physical()
    if codes.null_count():
        codes = codes.cast(pl.Int32).fill_null(-1)
    return codes.to_numpy().astype(np.int32, copy=False)
