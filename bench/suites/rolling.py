"""Rolling betas: on a panel, in a time window, and with a half-life."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import gramfit
from bench.baselines import least_squares
from bench.baselines.least_squares import POLARS_DS
from bench.harness.benchmark import CPP, Benchmark, Implementation, make_backend_implementations
from bench.harness.data import Array, count_correct_digits, prepend_ones
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Faster, Within

PANDAS, POLARS_OLS, POLARS_MEANS = "pandas cov / var", "polars-ols", "polars, from raw means"

_DAY_COUNT = 2500
_WINDOW = 250
_CHECKED_FITS = 10


@dataclass(frozen=True)
class _Series:
    """Returns of one or more keys. The other fields are the arguments of `fit_rolling`."""

    x: Array
    y: Array
    window: int | None
    halflife: int | None
    keys: Array | None
    seconds: Array | None

    def make_frame(self, library: str) -> Any:
        times = None if self.seconds is None else (1000 * self.seconds).astype("M8[ms]")
        columns = {"x": self.x, "y": self.y, "key": self.keys, "time": times}
        return __import__(library).DataFrame({k: v for k, v in columns.items() if v is not None})

    def format_span(self, span: int | None) -> int | str | None:
        return span if span is None or self.seconds is None else f"{span}s"

    def count_digits(self, betas: Any) -> float:
        """Compare the slopes of some rows in the second half with those of an SVD."""
        rows = np.linspace(len(self.x) // 2, len(self.x) - 1, _CHECKED_FITS).astype(int)
        expected = np.array([self._solve_window(row) for row in rows])
        return count_correct_digits(np.asarray(betas)[rows], expected, np.ones(len(rows)))

    def _solve_window(self, row: int) -> float:
        rows = np.arange(row + 1)
        rows = rows if self.keys is None else rows[self.keys[rows] == self.keys[row]]
        steps = np.arange(len(rows)) if self.seconds is None else self.seconds[rows]
        ages = steps[-1] - steps
        is_inside = ages < (self.window or 100 * (self.halflife or 0))
        rows, root = rows[is_inside], 0.5 ** (ages[is_inside] / (self.halflife or np.inf) / 2)
        design = prepend_ones(self.x[rows, None]) * root[:, None]
        return float(np.linalg.lstsq(design, self.y[rows] * root)[0][1])


def _generate_series(
    shape: Shape, *, window: int | None = None, halflife: int | None = None, by: str | None = None
) -> _Series:
    rng = np.random.default_rng(0)
    x, noise = rng.standard_normal((2, shape.rows))
    keys = np.arange(shape.rows) % max(2, shape.rows // _DAY_COUNT) if by == "key" else None
    seconds = rng.integers(1, 4, shape.rows).cumsum() if by == "time" else None
    return _Series(x, 1.2 * x + noise, window, halflife, keys, seconds)


def _prepare_gramfit(series: _Series, backend: str) -> Call:
    options = {"groups": series.keys, "time": series.seconds, "halflife": series.halflife}
    run = partial(
        gramfit.fit_rolling, series.x, series.y, series.window, backend=backend, **options
    )
    return Call(run, lambda fits: series.count_digits(fits.coef[:, 0]))


def _prepare_ungrouped(series: _Series, backend: str) -> Call:
    return _prepare_gramfit(_Series(series.x, series.y, series.window, None, None, None), backend)


def _prepare_pandas(series: _Series) -> Call:
    frame = series.make_frame("pandas")
    frame = frame if series.seconds is None else frame.set_index("time")

    def compute_betas(rows: Any) -> Any:
        if series.halflife is None:
            windows = rows.x.rolling(series.format_span(series.window))
        elif series.seconds is None:
            windows = rows.x.ewm(halflife=series.halflife)
        else:  # with `times`, pandas has only the mean
            products = rows.assign(xy=rows.x * rows.y, xx=rows.x * rows.x)
            means = products.ewm(halflife=f"{series.halflife}s", times=rows.index).mean()
            return (means.xy - means.x * means.y) / (means.xx - means.x**2)
        return windows.cov(rows.y) / windows.var()

    def compute_panel_betas() -> Any:
        return frame.groupby("key", group_keys=False).apply(compute_betas)

    run = partial(compute_betas, frame) if series.keys is None else compute_panel_betas
    return Call(run, lambda betas: series.count_digits(betas.sort_index()))


def _prepare_polars(make_query: Callable[[Any, _Series], Any], series: _Series) -> Call:
    import polars

    query = make_query(polars, series)
    query = query if series.keys is None else query.over("key")
    run = partial(series.make_frame("polars").select, query)
    return Call(run, lambda answer: series.count_digits(answer.to_series()))


def _make_polars_ds_query(polars: Any, series: _Series) -> Any:
    query = least_squares.import_polars_ds().rolling_lin_reg(
        "x", target="y", window_size=series.window, add_bias=True, null_policy="ignore"
    )
    return query.struct[0].list.first()


def _make_polars_ols_query(polars: Any, series: _Series) -> Any:
    import polars_ols  # noqa: F401 (adds the least_squares namespace)

    least_squares.require_unrestricted_isa()
    target, options = polars.col("y").least_squares, {"add_intercept": True, "mode": "coefficients"}
    if series.halflife is not None:
        return target.rls("x", half_life=series.halflife, **options).struct[0]
    return target.rolling_ols("x", window_size=series.window, use_woodbury=False, **options).struct[
        0
    ]


def _make_polars_means_query(polars: Any, series: _Series) -> Any:
    """The slope alone, from uncentered means, which cancel on data with an offset."""

    def compute_mean(values: Any) -> Any:
        if series.halflife is not None:
            return values.ewm_mean(half_life=series.halflife)
        if series.seconds is not None:
            return values.rolling_mean_by("time", series.format_span(series.window))
        return values.rolling_mean(series.window)

    x, y = polars.col("x"), polars.col("y")
    covariance = compute_mean(x * y) - compute_mean(x) * compute_mean(y)
    return covariance / (compute_mean(x * x) - compute_mean(x) ** 2)


def make_benchmarks() -> Iterator[Benchmark]:
    shape, own = Shape(1000 * _DAY_COUNT, 1), make_backend_implementations(_prepare_gramfit)
    pandas = Implementation(PANDAS, _prepare_pandas)
    polars_ds = Implementation(POLARS_DS, partial(_prepare_polars, _make_polars_ds_query))
    polars_ols = Implementation(POLARS_OLS, partial(_prepare_polars, _make_polars_ols_query))
    means = Implementation(POLARS_MEANS, partial(_prepare_polars, _make_polars_means_query))
    (ungrouped,) = make_backend_implementations(_prepare_ungrouped, ["cpp"], ", ungrouped")
    yield Benchmark(
        "rolling/panel",
        shape,
        [*own, ungrouped, pandas, polars_ds, polars_ols, means],
        [Faster(CPP, 10, (PANDAS, POLARS_DS, POLARS_OLS)), Within(CPP, 2.5, ungrouped.name)],
        partial(_generate_series, window=_WINDOW, by="key"),
    )
    for name, peers, setup in [
        ("time-window", [pandas, means], partial(_generate_series, window=2 * _WINDOW, by="time")),
        ("halflife", [pandas, polars_ols, means], partial(_generate_series, halflife=60)),
        ("halflife-in-time", [pandas], partial(_generate_series, halflife=120, by="time")),
    ]:
        targets = [Faster(CPP, 5, tuple(peer.name for peer in peers))]
        yield Benchmark(f"rolling/{name}", shape, [*own, *peers], targets, setup)
