"""A categorical column in the form that every kernel reads in place."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class LevelCodes(NamedTuple):
    """Row i has the level `level_by_code[codes[i]]`, or `codes[i]` if there is no such table.

    A row has no level if its code is negative or past the table, or if the result is outside
    range(level_count). Kernels skip such rows.
    """

    codes: NDArray[np.signedinteger]  # 1-D and aligned, of any width and stride
    level_count: int  # less than 2**31
    level_by_code: NDArray[np.int32] | None = None  # contiguous

    def select_rows(self, index: Any) -> LevelCodes:
        """Return the rows at `index`: a view for a slice, a copy for an index array."""
        return LevelCodes(self.codes[index], self.level_count, self.level_by_code)

    def decode(self) -> NDArray[np.intp]:
        """Return the level of each row, or `level_count` where it has none."""
        levels = self.codes.astype(np.intp)
        if self.level_by_code is not None:
            _replace_out_of_range(levels, len(self.level_by_code))
            levels = np.append(self.level_by_code, -1).astype(np.intp).take(levels)
        _replace_out_of_range(levels, self.level_count)
        return levels


def _replace_out_of_range(indices: NDArray[np.intp], count: int) -> None:
    """Set the `indices` outside range(count) to `count`."""
    unsigned = indices.view(np.uintp)
    np.minimum(unsigned, np.uintp(count), out=unsigned)
