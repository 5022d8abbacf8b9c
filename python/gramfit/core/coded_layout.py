"""The position of each categorical column's dummies among the variables."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gramfit.core.double_double import to_float64
from gramfit.core.level_moments import LevelMoments
from gramfit.core.types import Float64Array, Int64Array


class DummyRange(NamedTuple):
    """The adjacent variables of one categorical column."""

    start: int
    stop: int
    has_baseline: bool  # level 0 has no dummy

    @property
    def dummy_count(self) -> int:
        return self.stop - self.start


class CodedLayout(NamedTuple):
    """Variables outside `ranges`, which are ascending, are numeric."""

    variable_count: int
    ranges: tuple[DummyRange, ...]

    @classmethod
    def from_widths(cls, blocks: Iterable[tuple[int, bool | None]]) -> CodedLayout:
        """Lay out `blocks` of (variable count, has_baseline), with None for numeric ones."""
        start, ranges = 0, []
        for width, has_baseline in blocks:
            if has_baseline is not None:
                ranges.append(DummyRange(start, start + width, has_baseline))
            start += width
        return cls(start, tuple(ranges))

    @property
    def numeric_indices(self) -> Int64Array:
        starts = [0, *(dummies.stop for dummies in self.ranges)]
        stops = [*(dummies.start for dummies in self.ranges), self.variable_count]
        return np.concatenate(list(map(np.arange, starts, stops, strict=True)))

    @property
    def largest_column(self) -> int:
        """The index into `ranges` of the first column with the most dummies."""
        return max(range(len(self.ranges)), key=lambda index: self.ranges[index].dummy_count)


class CodedMoments(NamedTuple):
    """The moments of a linear model with categorical columns, one for each of `layout.ranges`."""

    levels: LevelMoments
    layout: CodedLayout

    def get_dummy_weights(self) -> Float64Array:
        """Return Σ w over the rows of each variable that is a dummy, and 0 for the numeric ones."""
        weights = np.zeros(self.layout.variable_count)
        for (start, stop, has_baseline), sums in zip(
            self.layout.ranges, self.levels.sums, strict=True
        ):
            weights[start:stop] = to_float64(sums)[int(has_baseline) :, 0]
        return weights
