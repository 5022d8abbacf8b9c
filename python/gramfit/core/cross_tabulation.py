"""The total weight of each combination of two columns' levels."""

from dataclasses import dataclass, replace

import numpy as np

from gramfit.core.double_double import ldexp, match_precision, to_float64
from gramfit.core.types import Int64Array, RealArray

MAX_DENSE_CELL_COUNT = 1 << 16  # tables up to this size are always dense


@dataclass(frozen=True, eq=False)
class CrossTabulation:
    """A matrix of Σ w, in either precision: dense, or else only the cells that occur."""

    shape: tuple[int, int]
    weights: RealArray  # 1-D: one value for each of `cells`
    cells: Int64Array | None = None  # ascending row-major indices; None stands for all

    def get_entries(self) -> tuple[Int64Array, Int64Array, RealArray]:
        """Return the first level, second level and weight of each nonzero cell, in sorted order."""
        used = np.flatnonzero(to_float64(self.weights))
        first, second = np.divmod(used if self.cells is None else self.cells[used], self.shape[1])
        return first, second, self.weights[used]

    def to_dense(self) -> RealArray:
        """Return the matrix. It may share memory with `weights`."""
        if self.cells is None:
            return self.weights.reshape(self.shape)
        return scatter_rows(self.weights, self.cells, self.shape[0] * self.shape[1]).reshape(
            self.shape
        )

    def scale(self, exponent: int) -> CrossTabulation:
        """Return the table times 2**exponent."""
        return replace(self, weights=ldexp(self.weights, exponent)) if exponent else self

    def transpose(self) -> CrossTabulation:
        first, second, weights = self.get_entries()
        return _make_table(second, first, weights, (self.shape[1], self.shape[0]))

    def remap_levels(
        self, first_indices: Int64Array, second_indices: Int64Array, shape: tuple[int, int]
    ) -> CrossTabulation:
        """Move each level to its distinct index in a table of `shape`. An index of -1 drops it."""
        first, second, weights = self.get_entries()
        first, second = first_indices[first], second_indices[second]
        kept = np.flatnonzero((first >= 0) & (second >= 0))
        return _make_table(first[kept], second[kept], weights[kept], shape)

    def __add__(self, other: CrossTabulation) -> CrossTabulation:
        """Return the table of both sets of rows, which must have the same levels."""
        if self.cells is None or other.cells is None:
            return CrossTabulation(self.shape, (self.to_dense() + other.to_dense()).reshape((-1,)))
        cells = np.sort(np.concatenate([self.cells, other.cells]), kind="stable")
        cells = cells[np.diff(cells, prepend=-1) > 0]
        left = scatter_rows(self.weights, np.searchsorted(cells, self.cells), len(cells))
        right = scatter_rows(other.weights, np.searchsorted(cells, other.cells), len(cells))
        return CrossTabulation(self.shape, left + right, cells)


def _make_table(
    first: Int64Array, second: Int64Array, weights: RealArray, shape: tuple[int, int]
) -> CrossTabulation:
    cells = first.astype(np.int64) * shape[1] + second
    if shape[0] * shape[1] <= max(MAX_DENSE_CELL_COUNT, 2 * len(cells)):
        return CrossTabulation(shape, scatter_rows(weights, cells, shape[0] * shape[1]))
    order = np.argsort(cells, kind="stable")
    return CrossTabulation(shape, weights[order], cells[order])


def scatter_rows(rows: RealArray, indices: Int64Array, row_count: int) -> RealArray:
    """Return `row_count` rows of zeros, with `rows` at `indices`, in the precision of `rows`."""
    out = match_precision(rows, np.zeros((row_count, *rows.shape[1:])))
    out[indices] = rows
    return out
