"""The interface between the storage of input columns and the code that reads their rows."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gramfit.core.threads import split_range
from gramfit.core.types import BoolArray

_SCAN_VALUE_COUNT = 1 << 18  # the mask of a scan for NaN stays in cache


class ColumnBlock(Protocol):
    """Adjacent columns with one kind of storage. Subclass it to inherit the defaults."""

    shape: tuple[int, ...]  # (rows, columns)
    in_place: bool = False  # `read` copies nothing and returns no mask
    storage_epsilon: float = 0.0  # the machine epsilon of the stored values; 0 if they are exact
    chunk_offsets: Sequence[
        int
    ] = ()  # the first row of each chunk of storage, if there are several

    def read(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        """Return `rows` as a part of a RowBlock, and the entries missing other than by NaN."""

    def compute_missing_mask(self) -> BoolArray:
        """Return which rows have NaN or a masked entry."""
        row_count, column_count = self.shape
        missing_mask = np.zeros(row_count, bool)
        for rows in split_range(row_count, max(1, _SCAN_VALUE_COUNT // max(1, column_count))):
            values, mask = self.read(rows)
            for entries in (mask, np.isnan(values) if self.storage_epsilon else None):
                if entries is None or not entries.any():
                    continue
                if entries.flags.f_contiguous:
                    missing_mask[rows] |= entries.any(axis=1)
                else:  # NumPy is slow to reduce short rows
                    missing_mask[rows][np.flatnonzero(entries) // column_count] = True
        return missing_mask
