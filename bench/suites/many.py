"""Thousands of small fits at once: by group, and in a rolling window."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import gramfit
from bench.baselines import least_squares
from bench.baselines.least_squares import POLARS_DS, move_intercept_first
from bench.harness.benchmark import CPP, Benchmark, Implementation, make_backend_implementations
from bench.harness.data import TARGET, Array, Problem, prepend_ones, solve_by_svd
from bench.harness.input_formats import Feature, get_fit_arguments
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Faster, Target, Within

BATCHED, POLARS_OLS = "batched numpy.linalg.solve", "polars-ols"

_GROUP_ROWS = 50
_WINDOW = 250
_CHECKED_FITS = 20
_MAX_TIME_RATIO = 1.2  # constant time, with an allowance for noise


def _count_sample_digits(
    problem: Problem, thetas: Array, first: int, rows: Callable[[int], Any]
) -> float:
    """Check evenly spaced fits from index `first`. `rows(k)` selects the data of fit k."""
    sample = np.linspace(first, len(thetas) - 1, _CHECKED_FITS).astype(int)
    return min(
        problem.count_digits(thetas[k], solve_by_svd(problem.X[rows(k)], problem.y[rows(k)]))
        for k in sample
    )


def _stack_thetas(fits: Any) -> Array:
    return np.column_stack([fits.intercept, fits.coef])


def _from_list_column(series: Any, size: int) -> Array:
    return move_intercept_first(series.list.to_array(size).to_numpy())


def make_groups_feature(is_sorted: bool) -> Feature:
    def make_keys(problem: Problem) -> Array:
        keys = np.arange(len(problem.y)) // _GROUP_ROWS
        return keys if is_sorted else np.random.default_rng(0).permutation(keys)

    def count_digits(problem: Problem, thetas: Array) -> float:
        keys = make_keys(problem)
        return _count_sample_digits(problem, thetas, 0, lambda k: np.flatnonzero(keys == k))

    def prepare_gramfit(problem: Problem, backend: str, input_format: str) -> Call:
        X, y, _ = get_fit_arguments(problem, input_format)
        run = partial(gramfit.fit_groups, X, y, make_keys(problem), backend=backend)
        return Call(run, lambda fits: count_digits(problem, _stack_thetas(fits)))

    def prepare_polars_ds(problem: Problem) -> Call:
        query = least_squares.make_polars_ds_query(problem).alias("theta")
        frame = problem.polars.with_columns(key=make_keys(problem))
        frame = frame.set_sorted("key") if is_sorted else frame
        return Call(
            lambda: frame.group_by("key").agg(query),
            lambda answer: count_digits(
                problem, _from_list_column(answer.sort("key")["theta"], len(problem.theta))
            ),
        )

    def prepare_batched(problem: Problem) -> Call:
        A = prepend_ones(problem.X).reshape(-1, _GROUP_ROWS, len(problem.theta))
        y = problem.y.reshape(-1, _GROUP_ROWS, 1)
        return Call(
            lambda: np.linalg.solve(A.mT @ A, A.mT @ y)[..., 0], partial(count_digits, problem)
        )

    baselines = [Implementation(POLARS_DS, prepare_polars_ds)]
    return Feature(
        prepare_gramfit,
        [*baselines, Implementation(BATCHED, prepare_batched)] if is_sorted else baselines,
    )


def make_rolling_feature(max_window: int = _WINDOW) -> Feature:
    def get_window(problem: Problem) -> int:
        return min(max_window, len(problem.y) // 2)

    def count_digits(problem: Problem, thetas: Array) -> float:
        window = get_window(problem)
        return _count_sample_digits(
            problem, thetas, window - 1, lambda k: slice(k + 1 - window, k + 1)
        )

    def prepare_gramfit(problem: Problem, backend: str, input_format: str = "arrays") -> Call:
        X, y, _ = get_fit_arguments(problem, input_format)
        run = partial(gramfit.fit_rolling, X, y, get_window(problem), backend=backend)
        return Call(run, lambda fits: count_digits(problem, _stack_thetas(fits)))

    def prepare_polars_ds(problem: Problem) -> Call:
        query = least_squares.import_polars_ds().rolling_lin_reg(
            *problem.names,
            target=TARGET,
            window_size=get_window(problem),
            add_bias=True,
            null_policy="ignore",
        )
        return Call(
            partial(problem.polars.select, query),
            lambda answer: count_digits(
                problem, _from_list_column(answer.to_series().struct[0], len(problem.theta))
            ),
        )

    def prepare_polars_ols(problem: Problem) -> Call:
        import polars
        import polars_ols  # noqa: F401 (adds the least_squares namespace)

        least_squares.require_unrestricted_isa()
        target: Any = polars.col(TARGET)
        query = target.least_squares.rolling_ols(
            *problem.names,
            window_size=get_window(problem),
            add_intercept=True,
            mode="coefficients",
            use_woodbury=False,  # many times faster on few columns
        )
        return Call(
            partial(problem.polars.select, query),
            lambda answer: count_digits(
                problem, move_intercept_first(answer.to_series().struct.unnest().to_numpy())
            ),
        )

    return Feature(
        prepare_gramfit,
        [
            Implementation(POLARS_DS, prepare_polars_ds),
            Implementation(POLARS_OLS, prepare_polars_ols),
        ],
    )


def make_benchmarks() -> Iterator[Benchmark]:
    shape = Shape(1_000_000, 4)
    targets: list[Target] = [Faster(CPP, 10, (POLARS_DS,))]
    yield make_groups_feature(is_sorted=False).make_benchmark(
        "many/shuffled-groups", shape, targets
    )
    yield make_groups_feature(is_sorted=True).make_benchmark(
        "many/sorted-groups", shape, [Faster(CPP, 2, (BATCHED,))]
    )
    yield make_rolling_feature().make_benchmark(
        "many/rolling", shape, [Faster(CPP, 10, (POLARS_DS, POLARS_OLS))]
    )
    reference, *longer = (
        make_backend_implementations(
            make_rolling_feature(window).prepare, ["cpp"], f", window {window}"
        )[0]
        for window in (_WINDOW, 2500, 25_000)
    )
    targets = [
        Within(implementation.name, _MAX_TIME_RATIO, reference.name) for implementation in longer
    ]
    yield Benchmark("many/window-length", shape, [reference, *longer], targets)
