"""Autocorrelation-consistent estimators: Newey-West and Driscoll-Kraay.

Both are T / (T - 1) · (n - 1) / (n - k) times a Bartlett sum of scores, for T distinct times.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from gramfit.core.threads import map_ordered, split_range
from gramfit.core.types import Int64Array
from gramfit.inference.covariance.bartlett import WindowSums
from gramfit.inference.covariance.cells import (
    CellScores,
    CellSums,
    accumulate_cell_sums,
    select_active_labels,
)
from gramfit.inference.covariance.protocol import FinalSums
from gramfit.inference.covariance.time_steps import compute_time_steps
from gramfit.inference.protocol import RobustCovariance
from gramfit.inference.scores import ScoreBlock, ScoreContext
from gramfit.inputs.dataset import Dataset, Labels
from gramfit.inputs.labels import compute_used_mask

MAX_STREAMED_SCORES = 1 << 28  # 2 GB
_BLOCK_VALUES = 1 << 19


class _Timeline(NamedTuple):
    lags: int
    time_count: int
    step: str
    gap_count: int
    position_by_code: Int64Array  # of each time, in steps; no gap is longer than lags + 1

    def compute_gaps(self, labels: Sequence[Labels]) -> Int64Array:
        """Return the steps from each row to the next. Different units are out of reach."""
        gaps = np.diff(self.position_by_code.take(labels[-1].codes))
        if len(labels) > 1:
            gaps[labels[0].codes[1:] != labels[0].codes[:-1]] = self.lags + 1
        return gaps

    def compute_positions(self, gaps: Int64Array) -> Int64Array:
        positions = np.zeros(len(gaps) + 1, np.int64)
        np.cumsum(np.minimum(gaps, self.lags + 1, out=gaps), out=positions[1:])
        return positions


@dataclass(frozen=True)
class TimeEstimator:
    """The Bartlett sum within each unit. `names` are the labels "unit", if any, and "time".

    Driscoll-Kraay has no unit, and sums the scores of the rows that share a time.
    """

    kind: str
    names: tuple[str, ...]
    lags: int | None

    def accumulate_scores(self, batch: Dataset, context: ScoreContext) -> CellSums | FinalSums:
        if self.kind == "Newey-West" and batch.active_row_count == context.row_count:
            if (covariance := self._compute_from_sorted_rows(batch, context)) is not None:
                return FinalSums(covariance)
        elif self.kind == "Newey-West":
            _check_streamed_size(context)
        return accumulate_cell_sums(batch, self.names, context)

    def compute_covariance(self, sums: CellSums, context: ScoreContext) -> RobustCovariance:
        cells = sums.merge_parts()
        if self.kind == "Newey-West":
            _check_distinct_times(cells)
        labels, scores = cells.labels, cells.scores
        timeline = self._make_timeline(labels[-1])
        if (gaps := timeline.compute_gaps(labels)).min() < 0:  # keys need not sort as times do
            times = timeline.position_by_code.take(labels[-1].codes)
            order = np.lexsort((times, *(column.codes for column in labels[:-1])))
            gaps = timeline.compute_gaps([c._replace(codes=c.codes[order]) for c in labels])
            scores = scores[order]
        positions = timeline.compute_positions(gaps)

        def sum_block(rows: slice) -> WindowSums:
            return WindowSums.from_scores(positions[rows], scores[rows], timeline.lags, context)

        blocks = split_range(len(scores), max(_BLOCK_VALUES // scores.shape[1], timeline.lags))
        windows = reduce(operator.add, map_ordered(sum_block, blocks, context.threads))
        return _make_covariance(
            self.kind, windows, timeline.time_count, timeline.step, timeline.gap_count
        )

    def _compute_from_sorted_rows(
        self, batch: Dataset, context: ScoreContext
    ) -> RobustCovariance | None:
        """Return None unless the rows of each unit are adjacent and in time order."""
        labels = select_active_labels(batch, self.names)
        if len(labels) > 1:
            units = labels[0].codes
            runs = np.append(units[:-1][units[1:] != units[:-1]], units[-1])
            if np.count_nonzero(compute_used_mask(runs, len(labels[0].keys))) < len(runs):
                return None
        labels[-1] = labels[-1]._replace(codes=labels[-1].codes.astype(np.intp))  # indexes twice
        timeline = self._make_timeline(labels[-1])
        if (gaps := timeline.compute_gaps(labels)).min() <= 0:
            return None
        positions = timeline.compute_positions(gaps)
        if batch.active_mask is not None:
            positions = positions[np.maximum(np.cumsum(batch.active_mask) - 1, 0)]
        windows = _sum_rows(batch, positions, timeline.lags, context)
        return _make_covariance(
            self.kind, windows, timeline.time_count, timeline.step, timeline.gap_count
        )

    def _make_timeline(self, times: Labels) -> _Timeline:
        used = np.flatnonzero(compute_used_mask(times.codes, len(times.keys)))
        if len(used) < 2:
            raise ValueError(
                f"All active rows have the same time, but {self.kind} standard errors need at "
                'least 2 times. Pass cov="HC3" for a cross-section.'
            )
        steps, lags = compute_time_steps(times.keys[used]), _resolve_lags(self.lags, len(used))
        if steps.gaps.min() > lags > 0:
            raise ValueError(
                f"No two times are within lags={lags} steps of {steps.step}, the longest step that "
                "divides all their differences. Round time to the intended step, or pass its rank."
            )
        position_by_code = np.zeros(len(times.keys), np.int64)
        position_by_code[used[steps.order[1:]]] = np.minimum(steps.gaps, lags + 1).cumsum()
        gap_count = int(np.count_nonzero(steps.gaps > 1))
        return _Timeline(lags, len(used), steps.step, gap_count, position_by_code)


@dataclass(frozen=True, eq=False)
class RowOrderSums:
    windows: WindowSums | None  # None if no row is active
    row_count: int  # the inactive rows included
    needs_double_double = False

    def __add__(self, other: RowOrderSums) -> RowOrderSums:
        windows = self.windows
        if other.windows is not None:
            later = replace(other.windows, positions=other.windows.positions + self.row_count)
            windows = later if windows is None else windows + later
        return RowOrderSums(windows, self.row_count + other.row_count)


@dataclass(frozen=True)
class RowOrderEstimator:
    """Newey-West for a series whose times are the row indices. An inactive row is a gap."""

    lags: int | None

    def accumulate_scores(self, batch: Dataset, context: ScoreContext) -> RowOrderSums:
        if not batch.active_row_count:
            return RowOrderSums(None, batch.n_rows)
        lags = _resolve_lags(self.lags, context.row_count)
        return RowOrderSums(_sum_rows(batch, np.arange(batch.n_rows), lags, context), batch.n_rows)

    def compute_covariance(self, sums: RowOrderSums, context: ScoreContext) -> RobustCovariance:
        assert sums.windows is not None
        return _make_covariance("Newey-West", sums.windows, context.row_count, "1 row")


def _resolve_lags(lags: int | None, time_count: int) -> int:
    return math.isqrt(math.isqrt(time_count)) if lags is None else lags


def _sum_rows(
    batch: Dataset, positions: Int64Array, lags: int, context: ScoreContext
) -> WindowSums:
    """Return the sums over the active rows of `batch`, whose `positions` increase."""

    def sum_block(block: ScoreBlock) -> WindowSums:
        scores = block.compute_scores()
        return WindowSums.from_scores(positions[block.indices], scores, lags, context)

    return reduce(operator.add, context.map_blocks(sum_block, batch))


def _make_covariance(
    kind: str, windows: WindowSums, time_count: int, step: str, gap_count: int = 0
) -> RobustCovariance:
    context, lags = windows.context, windows.lags
    scale = context.compute_correction(time_count) / (lags + 1)
    root = context.factorize_sums(windows.compute_totals(), scale)
    covariance = RobustCovariance(kind, root, root[0, :0], time_count - 1)
    return covariance._replace(lags=lags, time_step=step, gap_count=gap_count)


def _check_distinct_times(cells: CellScores) -> None:
    if (count := cells.row_counts.max()) > 1:
        *unit, time = (str(c.keys[c.codes[cells.row_counts.argmax()]]) for c in cells.labels)
        subject = f"unit {unit[0]!r} has" if unit else "There are"
        remedy = "Remove the duplicates" if unit else "Pass unit= for a panel"
        raise ValueError(
            f"{subject} {count:,} rows at time {time!r}, but NeweyWest allows one. {remedy}, or "
            "use DriscollKraay, which sums the rows of each time."
        )


def _check_streamed_size(context: ScoreContext) -> None:
    if (count := context.row_count * context.score_width) > MAX_STREAMED_SCORES:
        raise ValueError(
            "Times may come in any order, so NeweyWest holds a score for each row and coefficient: "
            f"{count:,}, but the limit for batches is {MAX_STREAMED_SCORES:,}. Sort a series and "
            "leave out time=, or use DriscollKraay or clusters."
        )
