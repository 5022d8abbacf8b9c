"""The statistics of `summary` against those of statsmodels, on real data sets that it ships."""

import importlib
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

import gramfit
from bench.harness.benchmark import Benchmark, make_backend_implementations
from bench.harness.data import Array, count_correct_digits, prepend_ones
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Digits

_SETS = {
    "ccard": Shape(72, 4),
    "engel": Shape(235, 1),
    "scotland": Shape(32, 7),
    "stackloss": Shape(21, 3),
    "statecrime": Shape(51, 4),
}
_STATSMODELS_NAMES = {
    "estimate": "params",
    "std_error": "bse",
    "t": "tvalues",
    "p_value": "pvalues",
    "r2": "rsquared",
    "adjusted_r2": "rsquared_adj",
    "f_statistic": "fvalue",
    "f_p_value": "f_pvalue",
    "log_likelihood": "llf",
    "aic": "aic",
    "bic": "bic",
    "df_model": "df_model",
    "df_residual": "df_resid",
}
_ROBUST = ("HC0", "HC1", "HC2", "HC3")
_MIN_SCALE = 1e-300  # p-values underflow


class _Cases(NamedTuple):
    X: Array
    y: Array
    options: list[dict[str, Any]]
    expected: Array


def _load_cases(name: str, shape: Shape) -> _Cases:
    from statsmodels.regression.linear_model import WLS

    data = importlib.import_module(f"statsmodels.datasets.{name}").load_pandas()
    X, y = np.asarray(data.exog, float), np.asarray(data.endog, float)
    options, expected = [], []
    for weights, intercept in product([None, 1.0 + np.arange(len(y)) % 5], [True, False]):
        options.append({"weights": weights, "intercept": intercept})
        model = WLS(y, prepend_ones(X) if intercept else X, 1.0 if weights is None else weights)
        result = model.fit(method="qr")
        expected += [getattr(result, attribute) for attribute in _STATSMODELS_NAMES.values()]
        expected += [*result.conf_int().T, *(getattr(result, f"{cov}_se") for cov in _ROBUST)]
    return _Cases(X, y, options, np.hstack(expected))


def _prepare_gramfit(cases: _Cases, backend: str) -> Call:
    def run() -> Array:
        actual = []
        for options in cases.options:
            fit = partial(gramfit.fit, cases.X, cases.y, backend=backend, **options)
            summary = fit().summary()
            actual += [getattr(summary, name) for name in (*_STATSMODELS_NAMES, "lower", "upper")]
            actual += [fit(cov=cov).summary().std_error for cov in _ROBUST]
        return np.hstack(actual)

    return Call(run, partial(count_correct_digits, exact=cases.expected, min_scale=_MIN_SCALE))


def make_agreement_benchmarks(min_digits: float) -> Iterator[Benchmark]:
    implementations = make_backend_implementations(_prepare_gramfit)
    targets = [Digits(implementation.name, min_digits) for implementation in implementations]
    for name, shape in _SETS.items():
        group, setup = f"frames/agreement-with-statsmodels/{name}", partial(_load_cases, name)
        yield Benchmark(group, shape, implementations, targets, setup, min_digits, is_timed=False)
