"""Sums of outer products of scores with Bartlett weights, a run of consecutive rows at a time.

Scores that are d steps apart share L + 1 - d of the windows of L + 1 steps. So the Bartlett sum
over L lags is Σ u uᵀ / (L + 1), where u sums the scores in one window. That form is positive
semidefinite after rounding too, and its cost grows at most with log L.
"""

import operator
from dataclasses import dataclass, replace

import numpy as np

from gramfit.core.double_double import DoubleDouble
from gramfit.core.types import BoolArray, Float64Array, Int64Array
from gramfit.inference.scores import ScoreContext

_MAX_STEPS_PER_SCORE = 3  # up to here, a zero for every gap is cheaper than sorting
_MIN_DENSE_SCORES = 1 << 12  # amortizes a loop over the columns
_MIN_MASK_DENSITY = 0.9  # a mask copies long runs faster than indices do


@dataclass(frozen=True, eq=False)
class WindowSums:
    """Σ u uᵀ by target, over the windows that lie within a run of scores.

    Only the scores within `lags` of the first or the last one are kept, since no other window has
    the rest. Adding a later run adds the windows that span both.
    """

    products: list[DoubleDouble]
    positions: Int64Array  # increasing, in steps
    scores: Float64Array  # (positions, targets × coordinates)
    lags: int
    context: ScoreContext

    @classmethod
    def from_scores(
        cls, positions: Int64Array, scores: Float64Array, lags: int, context: ScoreContext
    ) -> WindowSums:
        zeros = [DoubleDouble(*np.zeros((2, *(context.coordinate_count,) * 2)))]
        run = cls(zeros * context.target_count, positions, scores, lags, context)
        return run._add_windows(positions[0] + lags, positions[-1] + 1)._trim()

    def __add__(self, other: WindowSums) -> WindowSums:
        run = replace(
            self,
            products=list(map(operator.add, self.products, other.products, strict=True)),
            positions=np.concatenate([self.positions, other.positions]),
            scores=np.concatenate([self.scores, other.scores]),
        )
        start = max(self.positions[-1] + 1, self.positions[0] + self.lags)
        stop = min(other.positions[0] + self.lags, other.positions[-1] + 1)
        return run._add_windows(start, stop)._trim()

    def compute_totals(self) -> list[DoubleDouble]:
        """Return the sums over all windows, those that extend past either end included."""
        first, end = self.positions[0], self.positions[-1] + 1
        run = self._add_windows(first, min(first + self.lags, end))
        return run._add_windows(end, end + self.lags).products

    def _trim(self) -> WindowSums:
        positions, count = self.positions, len(self.positions)
        head, tail = np.searchsorted(
            positions, [positions[0] + self.lags + 1, positions[-1] - self.lags]
        )
        kept = np.r_[:head, max(head, tail) : count]
        return replace(self, positions=positions[kept], scores=self.scores[kept])

    @np.errstate(all="ignore")
    def _add_windows(self, start: int, stop: int) -> WindowSums:
        """Add the windows whose last step is in range(start, stop)."""
        rows = slice(*np.searchsorted(self.positions, [start - self.lags, stop]))
        if start >= stop or rows.start == rows.stop:
            return self
        positions, scores = self.positions[rows] - (start - self.lags), self.scores[rows]
        step_count = stop - start + self.lags
        if _MIN_DENSE_SCORES <= len(scores) >= step_count / _MAX_STEPS_PER_SCORE:
            windows, counts = _sum_every_window(positions, scores, self.lags, step_count), None
        else:
            windows, counts = _sum_distinct_windows(positions, scores, self.lags, step_count)
        products = self.context.sum_score_products(windows, counts, 1)
        return replace(self, products=list(map(operator.add, self.products, products, strict=True)))


def _sum_every_window(
    positions: Int64Array, scores: Float64Array, lags: int, step_count: int
) -> Float64Array:
    """Return the sum in each window within range(step_count), by doubling its width."""
    windows, steps = np.empty((scores.shape[1], step_count - lags)), np.zeros(step_count)
    indices: Int64Array | BoolArray = positions
    if len(scores) > _MIN_MASK_DENSITY * step_count:
        indices = np.zeros(step_count, bool)
        indices[positions] = True
    for column, result in zip(scores.T, windows, strict=True):
        if len(column) < step_count:
            steps[indices] = column
        sums = values = steps if len(column) < step_count else column
        width = 1
        for bit in f"{lags + 1:b}"[1:]:
            out = result if 2 * width == lags + 1 else None
            sums, width = np.add(sums[:-width], sums[width:], out=out), 2 * width
            if bit == "1":
                sums, width = sums[:-1] + values[width:], width + 1
        if sums is not result:
            result[:] = sums
    return windows.T


def _sum_distinct_windows(
    positions: Int64Array, scores: Float64Array, lags: int, step_count: int
) -> tuple[Float64Array, Float64Array]:
    """Return the sum of each set of scores that windows hold, and the number of those windows."""
    totals = np.zeros((len(scores) + 1, scores.shape[1]))
    np.cumsum(scores, axis=0, out=totals[1:])
    changes = np.concatenate([positions, positions + lags + 1])  # a score enters, or leaves
    order = np.argsort(changes, kind="stable")
    entered = np.cumsum(order < len(positions))
    left = np.arange(1, len(order) + 1) - entered
    counts = np.diff(changes[order].clip(lags, step_count), append=step_count)
    kept = np.flatnonzero(counts)
    return totals[entered[kept]] - totals[left[kept]], counts[kept].astype(np.float64)
