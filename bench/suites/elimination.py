"""One categorical column with thousands to a million levels, each with a coefficient."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import gramfit
from bench.baselines.categorical import SCIPY_BY_HAND, solve_by_hand
from bench.harness.benchmark import (
    CPP,
    Benchmark,
    define_implementation,
    make_backend_implementations,
)
from bench.harness.data import TARGET, Array, count_correct_digits, generate_problem
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Digits, Faster


class _Table(NamedTuple):
    frame: Any
    theta: Array
    target_deviation: float

    def count_digits(self, theta: Array) -> float:
        return count_correct_digits(theta, self.theta, self.target_deviation)


def _generate_table(level_count: int, shape: Shape) -> _Table:
    """Add a text column, whose levels appear in sorted order. The rows of a pair share theirs."""
    import pandas

    problem, rng = generate_problem(shape), np.random.default_rng(level_count)
    level_count = min(level_count, shape.rows // 4)
    later_codes = rng.permutation(shape.rows // 2 - level_count) % level_count
    codes = np.tile(np.append(np.arange(level_count), later_codes), 2)
    effects = np.append(0, rng.integers(-8, 9, level_count - 1))
    labels = np.array([f"level {code:07d}" for code in range(level_count)])
    y = problem.y + effects[codes]
    frame = pandas.DataFrame(problem.columns | {TARGET: y, "c": labels[codes]})
    return _Table(frame, np.append(problem.theta, effects[1:]), y.std())


def _prepare_gramfit(table: _Table, backend: str) -> Call:
    run = partial(gramfit.fit, table.frame, TARGET, backend=backend)
    return Call(run, lambda fit: table.count_digits(fit.theta))


@define_implementation(SCIPY_BY_HAND)
def _by_hand(table: _Table) -> Call:
    return Call(partial(solve_by_hand, table.frame, TARGET), table.count_digits)


def make_benchmarks() -> Iterator[Benchmark]:
    implementations, digits = make_backend_implementations(_prepare_gramfit), Digits(CPP, 10)
    for count in (300, 2000):
        targets, setup = [digits, Faster(CPP, 4, (SCIPY_BY_HAND,))], partial(_generate_table, count)
        group, shape = f"elimination/{count}", Shape(300_000, 5, "F")
        yield Benchmark(group, shape, [*implementations, _by_hand], targets, setup)
    setup = partial(_generate_table, 1_000_000)
    yield Benchmark(
        "elimination/1000000", Shape(4_000_000, 5, "F"), implementations, [digits], setup
    )
