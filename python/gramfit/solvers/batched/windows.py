"""Which rows each rolling window contains, and their exponential decay."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.threads import run_tasks, split_range
from gramfit.core.types import Float64Array, Int64Array
from gramfit.inputs.timeline import Timeline
from gramfit.solvers.batched.solver import BatchedProblem

_TASK_ROWS = 1 << 16


@dataclass(frozen=True, eq=False)
class Windows:
    """One window for each position of `timeline`, which ends at that position.

    Attributes:
        row_count: The maximum length of a window, if `starts` is None.
        starts: The first position of each window, if its length is a duration.
        halflife: In the unit of the timeline's times, or in rows if it has none.
    """

    timeline: Timeline
    row_count: int
    starts: Int64Array | None
    halflife: float | None
    threads: int | None

    @classmethod
    def create(
        cls,
        timeline: Timeline,
        window: float | None,
        halflife: float | None,
        problem: BatchedProblem,
    ) -> Windows:
        """`window` has the unit of `halflife`. None expands from the first row of each group."""
        row_count, starts, times = int(timeline.group_count.max()), None, timeline.times
        kernels = problem.backend.batched
        if window is not None and times is None:
            row_count = min(row_count, int(window))
        elif window is not None and times is not None and times.dtype.kind == "f":
            starts = kernels.find_window_starts(times, timeline.group_count, float(window))
        elif window is not None and times is not None and math.ceil(window) < 2**64:
            unsigned = times.view(np.uint64)
            starts = kernels.find_window_starts(unsigned, timeline.group_count, math.ceil(window))
        return cls(timeline, row_count, starts, halflife, problem.options.threads)

    def get_starts(self, positions: Int64Array) -> Int64Array:
        """Return the first position of the windows that end at `positions`."""
        if self.starts is not None:
            return self.starts[positions]
        return np.maximum(
            positions + (1 - self.row_count), self.timeline.get_group_first(positions)
        )

    @cached_property
    def decay(self) -> Float64Array | None:
        """The factor from the previous position to each one, or a single factor for all."""
        times, halflife = self.timeline.times, self.halflife
        if halflife is None:
            return None
        if times is None:
            return _convert_to_decay(np.ones(1), halflife)
        decay = np.empty(len(times))

        def run_task(task: slice) -> None:
            elapsed = _subtract_times(times[1:][task], times[:-1][task])
            _compute_step_decay(elapsed, halflife, decay[1:][task])

        run_tasks(run_task, split_range(len(times) - 1, _TASK_ROWS), self.threads)
        decay[self.timeline.group_first] = 1.0
        return decay

    def compute_decay(self, earlier: Int64Array, later: Int64Array) -> Float64Array | None:
        """Return the factor between two positions of one group, or None without a half-life."""
        if self.halflife is None:
            return None
        times = self.timeline.times
        elapsed = (
            later - earlier if times is None else _subtract_times(times[later], times[earlier])
        )
        return _convert_to_decay(elapsed, self.halflife)


@np.errstate(over="ignore")
def _subtract_times(later: NDArray[Any], earlier: NDArray[Any]) -> NDArray[Any]:
    """Integers are subtracted as uint64, which is exact wherever `later` is not the smaller."""
    dtype = np.float64 if later.dtype.kind == "f" else np.uint64
    return later.view(dtype) - earlier.view(dtype)


def _compute_step_decay(elapsed: NDArray[Any], halflife: float, out: Float64Array) -> None:
    """Write the decay factors to `out`. For small integers, a lookup table is faster than exp2."""
    if elapsed.dtype.kind == "u" and (maximum := int(elapsed.max())) < len(elapsed) // 4:
        table = _convert_to_decay(np.arange(maximum + 1), halflife)
        table.take(elapsed.view(np.int64), out=out, mode="clip")  # "raise" would buffer `out`
    else:
        _convert_to_decay(elapsed, halflife, out)


@np.errstate(over="ignore", under="ignore")
def _convert_to_decay(
    elapsed: NDArray[Any], halflife: float, out: Float64Array | None = None
) -> Float64Array:
    exponents: Float64Array = np.divide(elapsed, -float(halflife), out=out)
    return np.exp2(exponents, out=exponents)
