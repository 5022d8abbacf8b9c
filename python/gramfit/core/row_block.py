"""Rows of numbers in a form that every kernel reads in place."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

KERNEL_DTYPES = (np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.int64))
# Kernels read an int64 as two parts that each fit float64 exactly.
LOW_BITS = 2047
HIGH_BITS = ~LOW_BITS


class RowBlock(NamedTuple):
    """Variables, targets and weights of the same rows.

    `x` and `y` hold 2-D arrays of adjacent columns, and `weights` is 1-D. Each is aligned, has
    one of KERNEL_DTYPES, or uint64 for values beyond int64, and may have any strides. Rows of
    weight 0 may hold anything, NaN included.
    """

    x: tuple[NDArray[Any], ...]
    y: tuple[NDArray[Any], ...] = ()
    weights: NDArray[Any] | None = None

    @property
    def parts(self) -> tuple[NDArray[Any], ...]:
        return self.x + self.y

    @property
    def n_rows(self) -> int:
        return len(self.parts[0])

    @property
    def n_columns(self) -> int:
        return sum(part.shape[1] for part in self.parts)

    def select_rows(self, index: Any) -> RowBlock:
        """Return the rows at `index`: a view for a slice, a copy for an index array."""
        return RowBlock(
            tuple(part[index] for part in self.x),
            tuple(part[index] for part in self.y),
            None if self.weights is None else self.weights[index],
        )
