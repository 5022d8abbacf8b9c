"""Dummies, or their products with a numeric column, stored as one integer code for each row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.level_codes import LevelCodes
from gramfit.core.types import BoolArray
from gramfit.inputs.column_block import ColumnBlock

_MAX_COMPARED_DUMMY_COUNT = 16  # up to here, comparing each row with each level beats a scatter


class CodedColumns(ColumnBlock):
    """One column per level: `multiplier`, or 1, in the rows of that level, and 0 in the others.

    CodedDesign works on the codes. `read` expands a block of rows for other consumers.

    Attributes:
        level_codes: Every active row must have a level. A negative code marks a missing value.
        has_baseline: Level 0 has no column. Several codes may map to it.
        multiplier: One numeric column, or None for dummies.
    """

    def __init__(
        self, level_codes: LevelCodes, has_baseline: bool, multiplier: ColumnBlock | None = None
    ) -> None:
        self.level_codes, self.has_baseline, self.multiplier = level_codes, has_baseline, multiplier
        self.shape = (len(level_codes.codes), max(0, level_codes.level_count - has_baseline))
        self.storage_epsilon = 0.0 if multiplier is None else multiplier.storage_epsilon

    def compute_missing_mask(self) -> BoolArray:
        is_missing = self.level_codes.codes < 0
        if self.multiplier is not None:
            is_missing |= self.multiplier.compute_missing_mask()
        return is_missing

    def read(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        codes, first = self.level_codes.select_rows(rows), int(self.has_baseline)
        levels, count = codes.decode(), codes.level_count
        if count - first <= _MAX_COMPARED_DUMMY_COUNT:
            dummies = (levels == np.arange(first, count)[:, None]).astype(np.float32).T
        else:
            by_level = np.zeros((count + 1, len(levels)), np.float32)
            by_level[levels, np.arange(len(levels))] = 1.0
            dummies = by_level[first:count].T
        if self.multiplier is None:
            return dummies, None
        values, mask = self.multiplier.read(rows)
        with np.errstate(invalid="ignore"):  # a value that is not finite reaches every column
            products = dummies.astype(values.dtype, copy=False) * values
        return products, None if mask is None else np.broadcast_to(mask, products.shape)
