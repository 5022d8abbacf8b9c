"""The benchmarks and implementations that the command line selects."""

import secrets
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import groupby, product

from bench.comparison import add_baseline
from bench.harness.benchmark import NUMBA, NUMPY, Benchmark, Implementation
from bench.harness.shapes import MB, Shape
from bench.harness.targets import Digits
from bench.suites import list_suites, load_benchmarks
from bench.suites.cliffs import draw_random_benchmarks
from bench.suites.cpp import FROM_CPP
from bench.suites.fit import make_fit_benchmark

_QUICK_BYTES = 64 * MB


class UsageError(Exception):
    """The command line is invalid."""


def select_benchmarks(arguments: Namespace) -> list[Benchmark]:
    if arguments.baseline and not (arguments.baseline / "gramfit" / "__init__.py").exists():
        raise UsageError(f"--baseline {arguments.baseline} does not contain a gramfit package")
    benchmarks = [each for each in _find_requested(arguments) if not _matches(each, arguments.skip)]
    if arguments.quick:
        benchmarks = list(_sample_groups(benchmarks))
    benchmarks = [_filter_implementations(each, arguments) for each in benchmarks]
    if arguments.baseline:
        benchmarks = [add_baseline(each, arguments.baseline) for each in benchmarks]
    if arguments.quick:
        benchmarks = [replace(each, shape=each.shape.limit(_QUICK_BYTES)) for each in benchmarks]
    benchmarks = [each for each in benchmarks if each.implementations]
    if not benchmarks:
        raise UsageError("these options leave nothing to run")
    return benchmarks


def _matches(benchmark: Benchmark, patterns: Sequence[str]) -> bool:
    patterns = [*patterns, *(f"{pattern.rstrip('/')}/*" for pattern in patterns)]
    return any(fnmatchcase(benchmark.name, pattern) for pattern in patterns)


def _find_requested(arguments: Namespace) -> list[Benchmark]:
    known = load_benchmarks()
    for pattern in arguments.benchmarks + arguments.skip:
        if not any(_matches(each, [pattern]) for each in known):
            suites = ", ".join(list_suites())
            raise UsageError(f"no benchmark matches {pattern!r}. The suites are {suites}")
    requested = [each for each in known if arguments.full or _matches(each, arguments.benchmarks)]
    for size, dtype, layout in product(arguments.shape or [], arguments.dtype, arguments.layout):
        requested.append(make_fit_benchmark("shape", Shape(size[0], size[1], layout, dtype)))
    if arguments.random:
        arguments.seed = arguments.seed or secrets.randbelow(10**9) + 1
        print(f"To draw the same shapes again: --random {arguments.random} --seed {arguments.seed}")
        requested += draw_random_benchmarks(arguments.random, arguments.seed)
    if requested or arguments.quick:
        return requested or known
    if arguments.targets:
        return [each for each in known if not _matches(each, ["cliffs"])]  # repeats fit's targets
    return [each for each in known if each.is_default]


def _sample_groups(benchmarks: list[Benchmark]) -> Iterator[Benchmark]:
    """Yield the first and the middle benchmark of each group."""
    for _, group in groupby(benchmarks, lambda benchmark: benchmark.group):
        members = list(group)
        yield from (members[index] for index in sorted({0, len(members) // 2}))


def _filter_implementations(benchmark: Benchmark, arguments: Namespace) -> Benchmark:
    required_names = {name for target in benchmark.targets for name in target.required_names}

    def is_quick(implementation: Implementation) -> bool:
        if implementation.name == FROM_CPP:  # needs a build of bench/cpp
            return benchmark.group == "cpp"
        return implementation.is_gramfit and not implementation.name.startswith((NUMBA, NUMPY))

    def is_selected(implementation: Implementation) -> bool:
        name = implementation.name
        if arguments.targets and benchmark.is_timed and name not in required_names:
            return False
        if arguments.quick and not is_quick(implementation):
            return False
        return not arguments.only or any(text in name for text in arguments.only)

    implementations = list(filter(is_selected, benchmark.implementations))
    names = {implementation.name for implementation in implementations}
    targets = [target for target in benchmark.targets if target.subject in names]
    if arguments.quick:  # the other targets need peers, or data of full size
        targets = [target for target in targets if isinstance(target, Digits)]
        benchmark = replace(benchmark, flops=None)
    return replace(benchmark, implementations=implementations, targets=targets)
