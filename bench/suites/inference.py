"""Multiway clusters, HAC and instruments: a fit from a data frame and its standard errors."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

import gramfit
from bench.baselines.categorical import make_indicators
from bench.baselines.fixed_effects import ERROR_DIGITS_MARGIN, FIXEST, PYFIXEST
from bench.harness.benchmark import CPP, Benchmark, Implementation, make_backend_implementations
from bench.harness.data import TARGET, Array, count_correct_digits
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Faster
from bench.harness.workers import PYTHON_314, R

_TIME_COUNT = 100
_LAGS = 3  # the default for a panel of this length
_SERIES_LAGS = 31  # the default for a million times
_FIXEST_SOURCE = """function(data) {
  library(fixest)
  setFixest_nthreads(0)
  formula <- as.formula(data$formula)
  vcov <- if (data$vcov == "iid") "iid" else as.formula(data$vcov)
  frame <- as.data.frame(data[-(1:2)])
  function() {
    fit <- feols(formula, frame, vcov = vcov, notes = FALSE)
    terms <- order(names(coef(fit)) == "fit_p")
    c(coef(fit)[terms], se(fit)[terms])
  }
}"""


class _Case(NamedTuple):
    """The same covariance in the arguments of each library."""

    options: dict[str, Any]
    fixest_vcov: str
    pyfixest_vcov: Any
    pyfixest_keywords: dict[str, Any] | None = None
    has_instruments: bool = False


_TWO_WAY = _Case({"clusters": ["unit", "time"]}, "~ unit + time", {"CRV1": "unit + time"})
_CASES = {
    "instruments": _Case({}, "iid", "iid", has_instruments=True),
    "instruments-clustered": _Case({"clusters": "unit"}, "~ unit", {"CRV1": "unit"}, None, True),
    "two-way-panel": _TWO_WAY,
    "two-way-random": _TWO_WAY,
    "newey-west-panel": _Case(
        {"cov": gramfit.NeweyWest(_LAGS, "time", "unit")},
        f"NW({_LAGS}) ~ unit + time",
        "NW",
        {"lag": _LAGS, "time_id": "time", "panel_id": "unit"},
    ),
    "newey-west-series": _Case(
        {"cov": gramfit.NeweyWest(_SERIES_LAGS, "time")},
        f"NW({_SERIES_LAGS}) ~ time",
        "NW",
        {"lag": _SERIES_LAGS, "time_id": "time"},
    ),
    "driscoll-kraay": _Case(
        {"cov": gramfit.DriscollKraay("time", _LAGS)},
        f"DK({_LAGS}) ~ time",
        "DK",
        {"lag": _LAGS, "time_id": "time", "panel_id": "unit"},
    ),
}


@dataclass(frozen=True)
class _Model:
    """The regressors are x0, x1, … and p. With instruments, z0 and z1 stand in for p."""

    case: _Case
    columns: dict[str, Array]

    @property
    def exogenous(self) -> list[str]:
        return [name for name in self.columns if name[0] == "x"]

    def format_formula(self, instruments_part: str) -> str:
        last = instruments_part if self.case.has_instruments else "+ p"
        return f"{TARGET} ~ {' + '.join(self.exogenous)} {last}"

    def count_digits(self, answer: Any) -> float:
        """Return min(digits of the coefficients, digits of their standard errors + 2)."""
        (coef, std_error), (exact_coef, exact_error) = np.reshape(answer, (2, -1)), self._reference
        error_digits = count_correct_digits(std_error, exact_error)
        return min(count_correct_digits(coef, exact_coef, 1.0), error_digits + ERROR_DIGITS_MARGIN)

    @cached_property
    def _reference(self) -> tuple[Array, Array]:
        y, exogenous = self.columns[TARGET], [self.columns[name] for name in self.exogenous]
        fitted = X = np.column_stack([np.ones(len(y)), *exogenous, self.columns["p"]])
        if self.case.has_instruments:
            Z = np.column_stack([X[:, :-1], self.columns["z0"], self.columns["z1"]])
            fitted = Z @ np.linalg.solve(Z.T @ Z, Z.T @ X)
        inverse = np.linalg.inv(fitted.T @ fitted)
        coef = inverse @ (y @ fitted)
        residuals, residual_df = y - X @ coef, len(y) - len(coef)
        if not self.case.options:
            return coef, np.sqrt(inverse.diagonal() * (residuals @ residuals) / residual_df)
        variance, count = self._sum_influence(fitted @ inverse * residuals[:, None])
        return coef, np.sqrt(variance * count / (count - 1) * (len(y) - 1) / residual_df)

    def _sum_influence(self, influence: Array) -> tuple[Array, int]:
        """Return the variances before the correction, and the number of clusters or times."""
        unit, time = self.columns["unit"], self.columns["time"]

        def sum_rows(labels: Array) -> Array:
            keys, codes = np.unique_inverse(labels)
            return make_indicators(codes, len(keys)).T @ influence

        if (cov := self.case.options.get("cov")) is None:
            parts = [sum_rows(unit)]
            if self.case is _TWO_WAY:
                parts += [sum_rows(time), sum_rows(unit.astype(int) * _TIME_COUNT + time)]
            signs = zip(parts, (1, 1, -1), strict=False)
            return sum(sign * (p**2).sum(axis=0) for p, sign in signs), min(map(len, parts))
        count = time.max() + 1
        is_pooled = isinstance(cov, gramfit.DriscollKraay)
        series = (sum_rows(time) if is_pooled else influence).reshape(-1, count, influence.shape[1])
        variance = (series**2).sum(axis=(0, 1))
        for lag in range(1, cov.lags + 1):
            products = np.einsum("utk,utk->k", series[:, lag:], series[:, :-lag])
            variance += 2 * (1 - lag / (cov.lags + 1)) * products
        return variance, count


def _generate_model(name: str, shape: Shape) -> _Model:
    """Return a balanced panel, or a series, whose errors and regressors share shocks."""
    rng, row_count = np.random.default_rng(0), shape.rows // _TIME_COUNT * _TIME_COUNT
    unit, time = np.divmod(np.arange(row_count, dtype=np.int32), _TIME_COUNT)
    if name == "two-way-random":
        unit, time = rng.permutation(unit // 10 if unit[-1] > 500 else unit), rng.permutation(time)

    def draw_column() -> Array:
        shocks = (rng.standard_normal(codes.max() + 1)[codes] for codes in (unit, time))
        return rng.standard_normal(row_count) + sum(shocks) / 2

    columns = {f"x{j}": draw_column() for j in range(shape.columns - 1)}
    error, z0, z1 = draw_column(), draw_column(), draw_column()
    columns["p"] = z0 + z1 + columns["x0"] + error / 2 + draw_column()
    y = sum(rng.uniform(-2, 2) * values for values in columns.values()) + error
    if name == "newey-west-series":
        time = np.arange(row_count, dtype=np.int32)
    columns |= {TARGET: y, "unit": unit, "time": time}
    case = _CASES[name]
    return _Model(case, columns | {"z0": z0, "z1": z1} if case.has_instruments else columns)


def _prepare_gramfit(library: str, model: _Model, backend: str) -> Call:
    import pandas
    import polars

    frame = {"pandas": pandas, "polars": polars}[library].DataFrame(model.columns)
    formula = model.format_formula("+ [p ~ z0 + z1]")

    def run() -> tuple[Array, Array]:
        summary = gramfit.fit(frame, formula, backend=backend, **model.case.options).summary()
        return summary.estimate, summary.std_error

    return Call(run, model.count_digits)


def _prepare_fixest(model: _Model) -> Call:
    data = {"formula": model.format_formula("| p ~ z0 + z1"), "vcov": model.case.fixest_vcov}
    return R.prepare_call(_FIXEST_SOURCE, data | model.columns, count_digits=model.count_digits)


def _prepare_pyfixest_in_worker(
    columns: dict[str, Array], formula: str, names: list[str], vcov: Any, keywords: Any
) -> Any:
    import pandas
    import pyfixest

    frame, options = pandas.DataFrame(columns), {"copy_data": False, "lean": True}
    return (
        lambda: pyfixest.feols(formula, frame, vcov, vcov_kwargs=keywords, **options),
        lambda fit: np.append(fit.coef()[names], fit.se()[names]),
    )


def _prepare_pyfixest(model: _Model) -> Call:
    formula, names = model.format_formula("| p ~ z0 + z1"), ["Intercept", *model.exogenous, "p"]
    arguments = formula, names, model.case.pyfixest_vcov, model.case.pyfixest_keywords
    return PYTHON_314.prepare_call(
        _prepare_pyfixest_in_worker, model.columns, *arguments, count_digits=model.count_digits
    )


def make_benchmarks() -> Iterator[Benchmark]:
    implementations = [
        *make_backend_implementations(partial(_prepare_gramfit, "polars")),
        *make_backend_implementations(partial(_prepare_gramfit, "pandas"), ["cpp"], ", pandas"),
        Implementation(FIXEST, _prepare_fixest),
        Implementation(PYFIXEST, _prepare_pyfixest),
    ]
    targets = [Faster(subject, 6, (FIXEST, PYFIXEST)) for subject in (CPP, f"{CPP}, pandas")]
    for name in _CASES:
        shape, setup = Shape(1_000_000, 10, "F"), partial(_generate_model, name)
        yield Benchmark(f"inference/{name}", shape, implementations, targets, setup)
