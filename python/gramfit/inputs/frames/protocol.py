"""What gramfit needs from a data frame library."""

import re
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from gramfit.core.types import BoolArray
from gramfit.inputs.dataset import BLOCK_VALUES, Labels
from gramfit.inputs.encoder import Encoder
from gramfit.inputs.schema import check_distinct, format_list

# What pandas and Dask call a saved index, and what file readers call a column with no header.
GENERATED_NAME = re.compile(
    r"(?P<index>__index_level_\d+__|__null_dask_index__)|\s*(_duplicated_\d+)?|Unnamed: [\d.]+"
    r"|__UNNAMED__\d+"
)


class ColumnKind(Enum):
    """The type of a column, whatever its library calls it."""

    NUMBER = auto()  # booleans included
    TEXT = auto()
    CATEGORY = auto()
    TEMPORAL = auto()  # dates, times and durations
    BYTES = auto()
    OBJECT = auto()  # Python objects, which may be numbers
    OTHER = auto()


class Series(Protocol):
    """One column. Each library has an adapter that subclasses this."""

    native: Any  # the library's own object; `wrap_series` or NumPy accepts it
    name: str | None
    kind: ColumnKind
    time_zone: str | None = None

    def __len__(self) -> int:
        return len(self.native)

    def get_type_name(self) -> str:
        """Return the library's name for the type."""
        return str(self.native.dtype)

    def compute_null_mask(self) -> BoolArray:
        """Return which rows are null."""

    def to_numpy(self) -> NDArray[Any]:
        """Return the values that are not null, with every digit, and timestamps in UTC."""

    def get_storage(self) -> Any:
        """Return the column as CompiledColumns reads it, or None if it has no such form."""

    def get_chunks(self) -> list[NDArray[Any]]:
        """Return views of numbers that are stored as NumPy stores them, or else an empty list."""

    def convert_rows(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        """Return `rows` of a NUMBER column, and the mask of the nulls that did not become NaN."""

    def convert_wide_type(self, subject: str) -> Series:
        """Return a NUMBER column with decimals and Int128 as int64 if exact, or else float64."""
        return self

    def factorize(self) -> Labels | None:
        """Return the codes of a TEXT or CATEGORY column. The keys need not be sorted or used.

        None for text whose library has no encoder.
        """
        return None


class Frame:
    """The columns of a data frame, by the text of their names.

    Attributes:
        keys: The names as the library holds them.
        wrap_column: Returns the column at an index in its adapter.
    """

    def __init__(
        self,
        keys: Sequence[Hashable],
        n_rows: int,
        wrap_column: Callable[[int], Series],
        get_storages: Callable[[], list[Any]] | None = None,
    ) -> None:
        self.keys, self.n_rows, self.wrap_column = keys, n_rows, wrap_column
        self._get_storages = get_storages
        self.names = list(map(str, keys))
        self.position = {name: index for index, name in enumerate(self.names)}

    def require(self, names: Sequence[str], purpose: str) -> None:
        """Raise a ValueError unless each of `names` belongs to exactly one column."""
        if missing := [name for name in names if name not in self.position]:
            raise ValueError(
                f"The frame is missing the column{'s' * (len(missing) > 1)} "
                f"{format_list(missing)}, needed {purpose}. "
                f"It has {format_list(self.names) or 'no columns'}."
                f"{self._describe_misread_header()}"
            )
        if len(self.position) < len(self.names):
            required = set(names)
            check_distinct([name for name in self.names if name in required])

    def get_series(self, name: str) -> Series:
        """Return the column `name` in its adapter."""
        return self.wrap_column(self.position[name])

    def get_storages(self) -> list[Any]:
        """Return `Series.get_storage` of every column, or None where only the adapter knows it."""
        return self._get_storages() if self._get_storages else [None] * len(self.names)

    def read_vectors(self, encoder: Encoder) -> list[NDArray[Any] | None]:
        """Return each column of numbers that is one array with no nulls, and None for the rest."""
        storages = self.get_storages()
        if encoder.compiled is None:
            return [
                a if type(a) is np.ndarray and a.dtype.kind in "biuf" else None for a in storages
            ]
        allows_copy = self.n_rows * len(storages) <= BLOCK_VALUES
        items = encoder.compiled.read_columns(storages, allows_copy, False, 1)
        return cast("list[NDArray[Any] | None]", items)

    def get_native(self, name: str) -> Any:
        """Return the column `name` as its library stores it."""
        return self.get_series(name).native

    def is_numeric(self) -> bool:
        """Return whether every column holds numbers and has its own, distinct name."""
        return len(self.position) == len(self.names) and all(
            self.get_series(name).kind is ColumnKind.NUMBER and not GENERATED_NAME.fullmatch(name)
            for name in self.names
        )

    def _describe_misread_header(self) -> str:
        if len(self.names) == 1 and (separator := re.search(r"[,;|\t]", self.names[0])):
            return f" If it is from a file, read that with the separator {separator[0]!r}."
        if len(self.names) > 1 and all(map(GENERATED_NAME.fullmatch, self.names[1:])):
            return " If it is from a file, skip the lines above the header."
        return ""
