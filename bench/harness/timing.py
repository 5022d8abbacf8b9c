"""Interleaved timing of a benchmark's implementations, with each sample's answer checked."""

import gc
import math
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from multiprocessing import get_context
from typing import Any

from bench.harness.benchmark import Benchmark, Implementation
from bench.harness.measurement import (
    SAMPLE_SECONDS,
    Call,
    Measurement,
    get_unavailable_reason,
    measure_call,
    wait_until_idle,
)
from bench.harness.memory import PeakMemoryMonitor
from bench.harness.results import ImplementationResult
from bench.harness.shapes import Shape
from bench.harness.workers import release_worker_calls

_SLOW_SECONDS = 0.3  # a slower call gets two samples if it is _CONCLUSIVE_RATIO times the fastest
_CONCLUSIVE_RATIO = 4
_LONG_SECONDS = 3.0  # a slower call gets one sample


def run_in_new_process(function: Callable[..., Measurement], *arguments: Any) -> Measurement:
    """Call `function` in a new process, so that this one's heap cannot affect its peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class _Runner:
    """The prepared call and the result of one implementation in one benchmark."""

    def __init__(self, implementation: Implementation, data: Any) -> None:
        self.row = ImplementationResult(implementation.name, implementation.is_gramfit)
        self.call: Call | None = None
        with self._record_errors():
            self.call = implementation.prepare(data)

    def measure_call(self, seconds: float) -> None:
        row, call = self.row, self.call
        if call is None:
            return
        with self._record_errors():
            monitor = PeakMemoryMonitor() if row.seconds is None else None
            sample = measure_call(call.run, seconds)
            if monitor:
                row.peak_bytes = (
                    monitor.get_extra_bytes() if sample.peak_bytes is None else sample.peak_bytes
                )
            row.seconds = min(sample.seconds, row.seconds or math.inf)
            digits = call.count_digits(sample.answer) if call.count_digits else None
            if digits is not None:
                row.digits = digits if row.digits is None else min(digits, row.digits)

    @contextmanager
    def _record_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.call, self.row.seconds = None, None
            self.row.note = get_unavailable_reason(error)
            if not self.row.note:
                self.row.failed = True
                self.row.note = f"{type(error).__name__}: {error}".splitlines()[0]


def run_interleaved(benchmark: Benchmark, rounds: int, smoke: bool) -> list[ImplementationResult]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # accuracy is reported as digits instead
        is_timed = benchmark.is_timed and not smoke
        if benchmark.warm_up and is_timed:
            _warm_up(benchmark)
        shape = benchmark.shape.shrink() if smoke and benchmark.is_timed else benchmark.shape
        with open_data(benchmark, shape) as data:
            runners = [
                _Runner(implementation, data) for implementation in benchmark.implementations
            ]
            if is_timed:
                _run_rounds(runners, benchmark.rounds or rounds)
            else:
                for runner in runners:
                    runner.measure_call(0)
    rows = [runner.row for runner in runners]
    for row in rows:
        if row.is_gramfit and row.digits is not None and row.digits < benchmark.min_digits:
            row.failed, row.note = True, f"WRONG: fewer than {benchmark.min_digits:g} digits"
    return _select_best_per_name(rows, benchmark.is_timed)


@contextmanager
def open_data(benchmark: Benchmark, shape: Shape) -> Iterator[Any]:
    """Yield the benchmark's data for `shape`, and free the workers' copies afterward."""
    data = benchmark.setup(shape)
    try:
        with data if isinstance(data, AbstractContextManager) else nullcontext(data) as opened:
            yield opened
    finally:
        release_worker_calls()


def _warm_up(benchmark: Benchmark) -> None:
    """Run each implementation on small data, to exclude imports and compilation from the times."""
    with open_data(benchmark, benchmark.shape.shrink()) as data:
        for implementation in benchmark.implementations:
            with suppress(Exception):  # the timed run reports the error
                implementation.prepare(data).run()


def _run_rounds(runners: list[_Runner], rounds: int) -> None:
    gc.collect(1)
    for round_index in range(rounds):
        fastest = min(runner.row.seconds or math.inf for runner in runners)
        for runner in runners:
            seconds = runner.row.seconds or 0
            # The first sample can include page faults, and numba compilation for large inputs.
            needs_second_sample = round_index == 1 and (
                seconds <= _LONG_SECONDS or "numba" in runner.row.name
            )
            is_conclusive = seconds > min(
                _LONG_SECONDS, max(_SLOW_SECONDS, _CONCLUSIVE_RATIO * fastest)
            )
            if runner.call and (needs_second_sample or not is_conclusive):
                wait_until_idle()
                runner.measure_call(SAMPLE_SECONDS)


def _select_best_per_name(
    rows: list[ImplementationResult], by_time: bool
) -> list[ImplementationResult]:
    def get_sort_key(row: ImplementationResult) -> float:
        if row.seconds is None:
            return math.inf
        return row.seconds if by_time else -(row.digits or 0)

    names = dict.fromkeys(row.name for row in rows)
    return [min((row for row in rows if row.name == name), key=get_sort_key) for name in names]
