"""The cross-validated estimators and Huber regression, on columns that are correlated at 0.5."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

import gramfit
from bench.harness.benchmark import CPP, Benchmark, Implementation, make_backend_implementations
from bench.harness.data import Array, count_correct_digits
from bench.harness.measurement import Call
from bench.harness.shapes import Shape
from bench.harness.targets import Digits, Faster
from bench.suites.penalties import SCIKIT_LEARN, generate_dense

_OUTLIER_SHARE, _OUTLIER_SIZE = 0.05, 20.0
_HUBER_DIGITS = 8


@dataclass(frozen=True)
class _Sample:
    X: Array
    y: Array

    @cached_property
    def huber_reference(self) -> Array:
        import statsmodels.api as sm

        model = sm.RLM(self.y, sm.add_constant(self.X))
        return np.asarray(model.fit(conv="coefs", tol=1e-13, maxiter=200).params[1:])

    def count_huber_digits(self, coef: Array) -> float:
        return count_correct_digits(coef, self.huber_reference, 1.0)

    def count_estimator_digits(self, model: Any) -> float:
        """Compare with a solve in NumPy, for the penalty and the signs that `model` chose."""
        lasso, ridge = 0.0, model.alpha_
        if not type(model).__name__.startswith("Ridge"):
            total, l1_ratio = model.alpha_ * len(self.y), getattr(model, "l1_ratio_", 1.0)
            lasso, ridge = total * l1_ratio, total * (1 - l1_ratio)
        centered, active = self.X - self.X.mean(axis=0), np.flatnonzero(model.coef_)
        gram, cross = centered.T @ centered, centered.T @ (self.y - self.y.mean())
        expected = np.zeros(len(gram))
        expected[active] = np.linalg.solve(
            gram[np.ix_(active, active)] + ridge * np.eye(len(active)),
            cross[active] - lasso * np.sign(model.coef_[active]),
        )
        excess = np.maximum(np.abs(cross - gram @ expected) - lasso, 0) / gram.diagonal()
        return count_correct_digits(model.coef_, np.where(expected, expected, excess), 1.0)


def _generate_sample(shape: Shape) -> _Sample:
    sample = generate_dense(shape)
    return _Sample(sample.X, sample.y)


def _generate_outliers(shape: Shape) -> _Sample:
    sample, rng = generate_dense(shape), np.random.default_rng(1)
    outliers = rng.exponential(_OUTLIER_SIZE, shape.rows) * (
        rng.random(shape.rows) < _OUTLIER_SHARE
    )
    return _Sample(sample.X, sample.y + outliers)


def _prepare_estimator(name: str, sample: _Sample, backend: str) -> Call:
    model = getattr(gramfit.sklearn, name)(backend=backend)
    return Call(partial(model.fit, sample.X, sample.y), sample.count_estimator_digits)


def _prepare_namesake(name: str, sample: _Sample) -> Call:
    from sklearn import linear_model

    model = getattr(linear_model, name)()
    return Call(partial(model.fit, sample.X, sample.y), sample.count_estimator_digits)


def _prepare_huber(sample: _Sample, backend: str) -> Call:
    fit = partial(gramfit.fit, sample.X, sample.y, loss="huber", backend=backend)
    return Call(lambda: fit().coef, sample.count_huber_digits)


def _prepare_huber_regressor(sample: _Sample) -> Call:
    """It estimates the scale in another way, so it agrees with RLM to few digits."""
    from sklearn.linear_model import HuberRegressor

    return Call(lambda: HuberRegressor().fit(sample.X, sample.y).coef_, sample.count_huber_digits)


def make_benchmarks() -> Iterator[Benchmark]:
    for name, shape, factor in (
        ("LassoCV", Shape(500_000, 100), 25),
        ("ElasticNetCV", Shape(500_000, 100), 25),
        ("RidgeCV", Shape(500_000, 50), 10),
    ):
        implementations = make_backend_implementations(partial(_prepare_estimator, name))
        implementations.append(Implementation(SCIKIT_LEARN, partial(_prepare_namesake, name)))
        targets = [Faster(CPP, factor, (SCIKIT_LEARN,))]
        yield Benchmark(f"estimators/{name}", shape, implementations, targets, _generate_sample)
    yield Benchmark(
        "estimators/huber",
        Shape(1_000_000, 20),
        [
            *make_backend_implementations(_prepare_huber),
            Implementation(SCIKIT_LEARN, _prepare_huber_regressor),
        ],
        [Faster(CPP, 12, (SCIKIT_LEARN,)), Digits(CPP, _HUBER_DIGITS)],
        _generate_outliers,
        min_digits=_HUBER_DIGITS,
    )
