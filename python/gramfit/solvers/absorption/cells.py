"""The combinations of levels that occur, and the removal of singletons from them."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.double_double import DoubleDouble
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import split_range
from gramfit.core.types import BoolArray, Float64Array, Int32Array, Int64Array
from gramfit.inputs.dataset import BLOCK_VALUES
from gramfit.kernels import Backend


class Cells(NamedTuple):
    """Active rows, or sets of active rows that have the same levels and clusters."""

    codes: Sequence[Int32Array]  # for each effect, the level of each cell
    weights: Float64Array | None  # None if all are 1
    clusters: Sequence[Int32Array] = ()  # for each column of clusters

    def select_cells(self, index: Any) -> Cells:
        return Cells(
            [codes[index] for codes in self.codes],
            None if self.weights is None else self.weights[index],
            [codes[index] for codes in self.clusters],
        )


def iterate_fitted_values(
    cells: Cells, values: Sequence[DoubleDouble], backend: Backend, threads: int | None
) -> Iterator[tuple[slice, DoubleDouble]]:
    """Yield the sum of the effects' `values` in each cell, a block at a time."""
    tables, width = [-word for table in values for word in (table.hi, table.lo)], values[0].shape[1]
    for span in split_range(len(cells.codes[0]), max(BLOCK_VALUES // width, *map(len, values))):
        codes = [column[span] for column in cells.codes for _ in range(2)]
        zeros = RowBlock((np.broadcast_to(0.0, (len(codes[0]), width)),))
        words = backend.effects.subtract_effects(zeros, codes, tables, True, threads)
        yield span, DoubleDouble(*words)


@dataclass(frozen=True, eq=False)
class Singletons:
    """Rows that were removed in turn, each as the last row of one of its levels.

    That level's value fits the row exactly, so the row says nothing about any other parameter.
    """

    # In order of removal: an effect, and rows that are each alone in their level of it.
    steps: list[tuple[int, Cells]]
    indices: Int64Array  # of all those rows among the cells
    row_counts: Sequence[Int64Array]  # the rows that remain in each level

    def eliminate_rows(self, sums: Sequence[Float64Array]) -> list[Float64Array]:
        """Subtract the singleton rows from `sums` by level, in place. Return their own sums."""
        row_sums = []
        for effect, cells in self.steps:
            row_sums.append(sums[effect][cells.codes[effect]])
            for table, codes in zip(sums, cells.codes, strict=True):
                np.subtract.at(table, codes, row_sums[-1])
        for table, counts in zip(sums, self.row_counts, strict=True) if self.steps else ():
            table[counts == 0] = 0.0
        return row_sums

    def back_substitute(
        self, values: Sequence[Float64Array], row_sums: list[Float64Array]
    ) -> list[Float64Array]:
        """Set the `values` of the removed levels, which are 0, so that their rows fit exactly.

        Return those rows, in the order of `row_sums`.
        """
        rows = [
            sums if cells.weights is None else sums / cells.weights[:, None]
            for (_, cells), sums in zip(self.steps, row_sums, strict=True)
        ]
        for (effect, cells), step_rows in zip(self.steps[::-1], rows[::-1], strict=True):
            fitted = sum(table[codes] for table, codes in zip(values, cells.codes, strict=True))
            values[effect][cells.codes[effect]] = step_rows - fitted
        return rows


def find_singletons(cells: Cells, row_counts: Sequence[Int64Array]) -> Singletons:
    """Remove rows until no level has exactly one. The time is linear in the number of cells."""
    candidates: list[list[NDArray[np.signedinteger]]]
    candidates = [[np.flatnonzero(counts == 1)] for counts in row_counts]
    if not any(len(levels) for (levels,) in candidates):
        return Singletons([], np.zeros(0, np.int64), row_counts)
    row_counts, index = [counts.copy() for counts in row_counts], _CellIndex(cells, row_counts)
    steps, removed = [], []
    while any(candidates):
        for effect, counts in enumerate(row_counts):
            if not candidates[effect]:
                continue
            levels, candidates[effect] = np.concatenate(candidates[effect]), []
            if not len(levels := np.unique(levels[counts[levels] == 1])):
                continue
            indices = index.remove_cells(effect, levels)
            step = cells._replace(clusters=()).select_cells(indices)
            steps.append((effect, step))
            removed.append(indices)
            for other, codes in enumerate(step.codes):
                np.subtract.at(row_counts[other], codes, 1)
                if other != effect:
                    candidates[other].append(codes)
    return Singletons(steps, np.concatenate(removed), row_counts)


class _CellIndex:
    """Finds the cell of a level that has only one left."""

    def __init__(self, cells: Cells, row_counts: Sequence[Int64Array]) -> None:
        self._codes, self._level_counts = cells.codes, list(map(len, row_counts))
        self._is_kept, self._scanned = np.ones(len(cells.codes[0]), bool), set[int]()
        self._index_sums: dict[int, Int64Array] = {}  # of the kept cells of each level, by effect

    def remove_cells(self, effect: int, levels: NDArray[np.signedinteger]) -> Int64Array:
        """Return the cells of `levels`. One scan is faster than sums of indices, but not many."""
        codes, level_count = self._codes[effect], self._level_counts[effect]
        if effect not in self._scanned:
            self._scanned.add(effect)
            mask = np.zeros(level_count, bool)
            mask[levels] = True
            indices = np.flatnonzero(mask[codes] & self._is_kept)
        else:
            if effect not in self._index_sums:
                self._index_sums[effect] = np.zeros(level_count, np.int64)
                np.add.at(self._index_sums[effect], codes, np.arange(len(codes)) * self._is_kept)
            indices = self._index_sums[effect][levels]
        self._is_kept[indices] = False
        for other, sums in self._index_sums.items():
            np.subtract.at(sums, self._codes[other][indices], indices)
        return indices


def find_singleton_rows(is_removed: Sequence[BoolArray], codes: Sequence[Int32Array]) -> BoolArray:
    """Return which rows have a level that `is_removed`. Those are the singleton rows."""
    masks = (mask[column] for mask, column in zip(is_removed, codes, strict=True) if mask.any())
    return reduce(operator.or_, masks)
