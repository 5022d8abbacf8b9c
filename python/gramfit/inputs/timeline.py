"""The rows in the order of their group, and then of their time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.types import BoolArray, Int64Array
from gramfit.inputs.group_keys import Groups


def enumerate_parts(counts: Int64Array) -> Int64Array:
    """Return the concatenation of `arange(count)` for each of the `counts`."""
    stops = counts.cumsum()
    return np.arange(stops[-1]) - (stops - counts).repeat(counts)


@dataclass(frozen=True, eq=False)
class Timeline:
    """A *position* is an index into the sorted rows. Each group is a range of positions.

    Attributes:
        order: The row at each position, or None if that is the position itself.
        group_first: The first position of each group, ascending.
        times: By position: int64, uint64 or float64. None if rows are counted instead.
        omitted_rows: The rows without a position, because their key or time is missing.
    """

    order: Int64Array | None
    group_first: Int64Array
    group_count: Int64Array
    times: NDArray[Any] | None
    omitted_rows: Int64Array

    @classmethod
    def create(
        cls,
        n_rows: int,
        groups: Groups | None,
        times: NDArray[Any] | None,
        is_untimed: BoolArray | None,
    ) -> Timeline:
        """Sort the rows, stably. `is_untimed` marks the missing `times`, if there are any."""
        order, count, omitted_rows = None, np.array([n_rows]), np.empty(0, np.int64)
        if groups is not None:
            order, omitted_rows = groups.order, groups.unlabeled_rows
            count = groups.count if order is not None else groups.count[np.argsort(groups.first)]
        if is_untimed is not None:
            order = np.arange(n_rows) if order is None else order
            is_kept = ~is_untimed[order]
            count = np.add.reduceat(is_kept, np.cumsum(count) - count, dtype=np.int64)
            order, count = order[is_kept], count[count > 0]
            omitted_rows = np.union1d(omitted_rows, np.flatnonzero(is_untimed))
        first = count.cumsum() - count
        if times is not None:
            times = np.ascontiguousarray(times if order is None else times[order])
            is_descent = times[1:] < times[:-1]
            is_descent[first[1:] - 1] = False
            if is_descent.any():
                keys = [times, np.repeat(first, count)] if len(count) > 1 else [times]
                permutation = np.lexsort(keys)
                order, times = (
                    permutation if order is None else order[permutation],
                    times[permutation],
                )
        return cls(order, first, count, times, omitted_rows)

    @property
    def position_count(self) -> int:
        return int(self.group_count.sum())

    @property
    def n_rows(self) -> int:
        return self.position_count + len(self.omitted_rows)

    def get_rows(self, positions: Int64Array) -> Int64Array:
        return positions if self.order is None else self.order[positions]

    def get_positions(self, rows: Int64Array) -> Int64Array:
        return rows if self.order is None else self._position_by_row[rows]

    def get_group_first(self, positions: Int64Array) -> Int64Array:
        """Return the first position of the group of each of the `positions`."""
        return self.group_first[np.searchsorted(self.group_first, positions, "right") - 1]

    def find_leading_rows(self, count: int) -> Int64Array:
        """Return the first `count` rows of each group."""
        counts = np.minimum(self.group_count, count)
        return self.get_rows(self.group_first.repeat(counts) + enumerate_parts(counts))

    def find_tied_rows(self) -> tuple[Int64Array, Int64Array]:
        """Return the rows that a later one of their group ties in time, and the last such one."""
        if self.times is None or (is_last := self._mark_last_positions()).all():
            return np.empty(0, np.int64), np.empty(0, np.int64)
        last = np.flatnonzero(is_last)
        last_rows = np.repeat(self.get_rows(last), np.diff(last, prepend=-1) - 1)
        return self.get_rows(np.flatnonzero(~is_last)), last_rows

    def find_lagged_rows(self, lag: int) -> Int64Array:
        """Return for each row the last one that is `lag` steps earlier in its group, or -1.

        A step is a distinct time, or a row if there are no times.
        """
        last = np.flatnonzero(self._mark_last_positions())
        lag = min(lag, len(last))
        sources = np.full(len(last), -1)
        sources[lag:] = last[: len(last) - lag]
        sources = np.repeat(sources, np.diff(last, prepend=-1))
        is_in_group = sources >= np.repeat(self.group_first, self.group_count)
        rows = np.full(self.n_rows, -1)
        rows[self.get_rows(np.arange(len(sources)))] = np.where(
            is_in_group, self.get_rows(sources), -1
        )
        return rows

    def _mark_last_positions(self) -> BoolArray:
        """Return which positions are the last of their group and time."""
        is_last = np.ones(self.position_count, bool)
        if self.times is not None:
            np.not_equal(self.times[1:], self.times[:-1], out=is_last[:-1])
            is_last[self.group_first - 1] = True
        return is_last

    @cached_property
    def _position_by_row(self) -> Int64Array:
        positions = np.full(self.n_rows, -1)
        positions[self.order] = np.arange(self.position_count)
        return positions
