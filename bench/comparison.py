"""Another version of gramfit, timed in a worker process as additional implementations."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from bench.harness.benchmark import Benchmark, Implementation
from bench.harness.environment import ROOT
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Within
from bench.harness.timing import open_data
from bench.harness.workers import PythonWorker
from bench.suites import list_suites, load_suite
from bench.suites.cpp import FROM_CPP
from bench.suites.fit import make_fit_benchmark

MAX_SLOWDOWN = 1.1  # the allowance for measurement noise


@cache
def _get_worker(directory: Path) -> PythonWorker:
    paths = [ROOT / "bench" / "harness" / "baseline_site", directory.resolve()]
    return PythonWorker(Path(sys.executable), PYTHONPATH=os.pathsep.join(map(str, paths)))


def _prepare_in_worker(*arguments: Any) -> Any:
    from bench.comparison import open_calls

    return open_calls(*arguments)


@contextmanager
def open_calls(group: str, shape: Shape, run_shape: Shape, names: list[str]) -> Iterator[list[Any]]:
    """In the worker, yield the calls `names` of the benchmark, on data of `run_shape`."""
    suite = group.partition("/")[0]
    candidates = load_suite(suite) if suite in list_suites() else [make_fit_benchmark(group, shape)]
    benchmark = next(each for each in candidates if (each.group, each.shape) == (group, shape))
    by_name = {implementation.name: implementation for implementation in benchmark.implementations}
    with open_data(benchmark, run_shape) as data:
        yield [by_name[name].prepare(data) for name in names]


def add_baseline(benchmark: Benchmark, directory: Path) -> Benchmark:
    """Pair each gramfit implementation with the same call to the package in `directory`.

    `benchmark` must have its original shape, by which the worker looks it up.
    """
    names = [each.name for each in benchmark.implementations if each.is_gramfit]
    names = [name for name in dict.fromkeys(names) if name != FROM_CPP]
    if not (names and benchmark.is_timed):
        return benchmark
    run_shape = benchmark.shape
    calls: dict[str, Any] = {}

    def set_up(shape: Shape) -> Any:
        nonlocal run_shape
        run_shape = shape
        calls.clear()
        return benchmark.setup(shape)

    def prepare(name: str, _: Any) -> Call:
        if not calls:
            arguments = benchmark.group, benchmark.shape, run_shape, names
            runs = _get_worker(directory).prepare_calls(_prepare_in_worker, *arguments)
            calls.update(zip(names, runs, strict=True))
        return Call(calls[name], lambda digits: digits)

    implementations, targets = list(benchmark.implementations), list(benchmark.targets)
    for name in names:
        baseline_name = name.replace("gramfit", "baseline", 1)
        implementations.append(Implementation(baseline_name, partial(prepare, name)))
        targets.append(Within(name, MAX_SLOWDOWN, baseline_name))
    return replace(benchmark, implementations=implementations, targets=targets, setup=set_up)
