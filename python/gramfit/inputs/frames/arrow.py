"""The adapter for pyarrow, and for pandas columns that are stored in Arrow."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from gramfit.core.types import BoolArray
from gramfit.inputs.arrays import check_resolution
from gramfit.inputs.dataset import Labels
from gramfit.inputs.frames.protocol import ColumnKind, Frame, Series

_KINDS_BY_PREFIX = {
    ("double", "float", "halffloat", "int", "uint", "bool", "decimal"): ColumnKind.NUMBER,
    ("string", "large_string"): ColumnKind.TEXT,
    ("dictionary",): ColumnKind.CATEGORY,
    ("date", "time", "duration"): ColumnKind.TEMPORAL,
    ("binary", "large_binary", "fixed_size_binary"): ColumnKind.BYTES,
}


def wrap_frame(value: Any) -> Frame | None:
    """Return a Table or RecordBatch as a Frame, and None for anything else."""
    if not isinstance(value, pa.Table | pa.RecordBatch):
        return None

    def get_storages() -> list[Any]:
        return (value if isinstance(value, pa.Table) else pa.Table.from_batches([value])).columns

    names = value.schema.names
    return Frame(names, len(value), lambda index: ArrowSeries(value.column(index)), get_storages)


def wrap_series(value: Any) -> Series | None:
    """Return an Array or ChunkedArray in its adapter, and None for anything else."""
    return ArrowSeries(value) if isinstance(value, pa.Array | pa.ChunkedArray) else None


class ArrowSeries(Series):
    """An Arrow array, in one or more chunks."""

    def __init__(self, array: pa.Array | pa.ChunkedArray, name: str | None = None) -> None:
        self.native = pa.chunked_array([array]) if isinstance(array, pa.Array) else array
        self.name, self._type_name = name, str(array.type)
        self.kind = _get_kind(self._type_name)
        if self._type_name.startswith("timestamp"):
            self.time_zone = array.type.tz
        elif self._type_name == "string_view":  # few compute functions accept it
            self.native = self.native.cast(pa.large_string())

    def get_type_name(self) -> str:
        return self._type_name

    def compute_null_mask(self) -> BoolArray:
        return np.asarray(self.native.is_null().to_numpy(), bool)

    def to_numpy(self) -> NDArray[Any]:
        return (self.native.drop_null() if self.native.null_count else self.native).to_numpy()

    def get_storage(self) -> Any:
        return self.native

    def get_chunks(self) -> list[NDArray[Any]]:
        is_stored = self.kind is ColumnKind.NUMBER and not self.native.null_count
        if not is_stored or self._type_name.startswith(("bool", "decimal")):
            return []
        return [chunk.to_numpy() for chunk in self.native.chunks]

    def convert_rows(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        part = self.native[rows]
        if not part.null_count or pa.types.is_floating(part.type):
            return part.to_numpy(), None
        return part.fill_null(pa.scalar(0).cast(part.type)).to_numpy(), part.is_null().to_numpy()

    def convert_wide_type(self, subject: str) -> Series:
        if not pa.types.is_decimal(self.native.type):
            return self
        try:
            return ArrowSeries(self.native.cast(pa.int64()))
        except pa.ArrowInvalid:
            decimals = self.native.cast(pa.decimal256(76, self.native.type.scale))
            check_resolution(pc.min(decimals).as_py(), pc.max(decimals).as_py(), subject)
            return ArrowSeries(self.native.cast(pa.float64()))

    def factorize(self) -> Labels:
        is_declared = self.kind is ColumnKind.CATEGORY
        if not len(self):
            return Labels(np.empty(0, object), np.empty(0, np.int32), is_declared)
        if not is_declared:
            return _read_dictionary(self.native.dictionary_encode().combine_chunks())
        # The union of the chunks' dictionaries may overflow a narrow index type.
        wide_type = pa.dictionary(pa.int32(), self.native.type.value_type)
        array = self.native.cast(wide_type).combine_chunks()
        # A dictionary may hold nulls, NaN and duplicates.
        entries = array.dictionary
        if pa.types.is_floating(entries.type):
            entries = pa.array(entries.to_numpy(zero_copy_only=False), from_pandas=True)
        keys, entry_codes, _ = _read_dictionary(entries.dictionary_encode())
        codes = np.append(entry_codes, np.int32(-1)).take(array.indices.fill_null(-1).to_numpy())
        return Labels(keys, codes, True)


@cache
def _get_kind(type_name: str) -> ColumnKind:
    kinds = (kind for prefixes, kind in _KINDS_BY_PREFIX.items() if type_name.startswith(prefixes))
    return next(kinds, ColumnKind.OTHER)


def _read_dictionary(array: pa.DictionaryArray) -> Labels:
    keys = array.dictionary.to_numpy(zero_copy_only=False)
    return Labels(keys, array.indices.fill_null(-1).to_numpy())
