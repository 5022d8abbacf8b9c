"""A formula fit with its summary, beside statsmodels' formula interface."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import gramfit
from bench.harness.benchmark import CPP, Benchmark, Implementation, make_backend_implementations
from bench.harness.data import Array
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Faster

_STATSMODELS = "statsmodels formula"
_FORMULA = (
    "np.log(wage) ~ educ + exper*sex + I(exper**2) + C(year) + industry + educ:region + sex*region"
)
_LEVEL_COUNTS = {"sex": 2, "region": 4, "industry": 12}


class _Survey(NamedTuple):
    columns: dict[str, Array]
    t_statistics: Array  # sorted, since libraries order the terms differently

    def count_digits(self, t_statistics: Array) -> float:
        errors = np.abs(np.sort(t_statistics) - self.t_statistics) / np.abs(self.t_statistics).clip(
            1
        )
        return float(-np.log10(max(errors.max(), 1e-16)))


def _generate_survey(shape: Shape) -> _Survey:
    """Return the columns, and the answer of a QR factorization of formulaic's model matrix."""
    import formulaic
    import pandas

    rng, row_count = np.random.default_rng(0), max(shape.rows, 200)
    columns = {
        "educ": rng.integers(8, 21, row_count),
        "exper": rng.uniform(0, 40, row_count),
        "year": rng.integers(2010, 2020, row_count),
    }
    log_wage = 0.08 * columns["educ"] + 0.01 * columns["exper"] + rng.normal(0, 0.4, row_count)
    for name, count in _LEVEL_COUNTS.items():
        codes = rng.integers(count, size=row_count)
        columns[name] = np.array([f"{name} {code}" for code in range(count)])[codes]
        log_wage += rng.normal(0, 0.2, count)[codes]
    columns["wage"] = np.exp(log_wage)
    y, X = map(np.asarray, formulaic.model_matrix(_FORMULA, pandas.DataFrame(columns)))
    factor = np.linalg.qr(np.hstack([X, y]), "r")
    inverse = np.linalg.inv(factor[:-1, :-1])
    residual_sd = abs(factor[-1, -1]) / np.sqrt(row_count - X.shape[1])
    t_statistics = inverse @ factor[:-1, -1] / (residual_sd * np.linalg.norm(inverse, axis=1))
    return _Survey(columns, np.sort(t_statistics))


def _prepare_gramfit(library: str, survey: _Survey, backend: str) -> Call:
    import pandas
    import polars

    frame = {"pandas": pandas, "polars": polars}[library].DataFrame(survey.columns)
    return Call(
        lambda: gramfit.fit(frame, _FORMULA, backend=backend).summary().t, survey.count_digits
    )


def _prepare_statsmodels(survey: _Survey) -> Call:
    import pandas
    from statsmodels.formula.api import ols

    frame = pandas.DataFrame(survey.columns)

    def run() -> Any:
        """Compute the numbers of the summary. Its text would take longer than a small fit."""
        result = ols(_FORMULA, frame).fit()
        _ = result.pvalues, result.conf_int(), result.rsquared_adj, result.f_pvalue, result.aic
        return result.tvalues.to_numpy()

    return Call(run, survey.count_digits)


def make_benchmarks() -> Iterator[Benchmark]:
    implementations = [
        *make_backend_implementations(partial(_prepare_gramfit, "pandas")),
        *make_backend_implementations(partial(_prepare_gramfit, "polars"), ["cpp"], ", polars"),
        Implementation(_STATSMODELS, _prepare_statsmodels),
    ]
    for name, row_count, factor in (("large", 300_000, 30), ("small", 200, 5)):
        targets = [Faster(CPP, factor, (_STATSMODELS,))]
        shape = Shape(row_count, 33, "F")
        yield Benchmark(f"formulas/{name}", shape, implementations, targets, _generate_survey)
