"""Timing of one call. Worker processes import this, so it needs only the standard library."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

SAMPLE_SECONDS = 0.025  # a faster call is repeated, and the sample's time is the median
_IDLE_WINDOW = 0.012  # longer than a scheduler tick, at which other threads' CPU time is updated
_IDLE_CPU_FRACTION = 0.1
_IDLE_TIMEOUT = 0.5


class Unavailable(Exception):
    """A benchmark or an implementation cannot run on this machine. The message says why."""


class Call(NamedTuple):
    run: Callable[[], Any]  # timed
    count_digits: Callable[[Any], float] | None  # of the result of `run`; None if it has none


class Measurement(NamedTuple):
    """A timed result. A `run` that is timed in C++ or in another process returns one itself."""

    answer: Any
    seconds: float
    peak_bytes: int | None = None


def get_unavailable_reason(error: Exception) -> str:
    """Return a reason to skip if `error` reports a missing dependency, and otherwise ""."""
    if isinstance(error, ModuleNotFoundError) and not (error.name or "").startswith("gramfit"):
        return f"{error.name} is not installed"
    return str(error) if isinstance(error, Unavailable) else ""


def wait_until_idle() -> None:
    """Wait for the OpenBLAS, OpenMP and TBB threads that spin after a call to go to sleep."""
    deadline = time.perf_counter() + _IDLE_TIMEOUT
    while time.perf_counter() < deadline:
        cpu_seconds = time.process_time()
        time.sleep(_IDLE_WINDOW)
        if time.process_time() - cpu_seconds < _IDLE_CPU_FRACTION * _IDLE_WINDOW:
            return


def measure_call(run: Callable[[], Any], min_seconds: float = SAMPLE_SECONDS) -> Measurement:
    """Repeat `run` for `min_seconds`, and return its last result and its median time."""
    times = []
    deadline = time.perf_counter() + min_seconds
    while True:
        start = time.perf_counter()
        answer = run()
        end = time.perf_counter()
        if isinstance(answer, Measurement):
            return answer
        times.append(end - start)
        if end >= deadline:
            return Measurement(answer, statistics.median(times))
        del answer  # two live results would double the peak memory
