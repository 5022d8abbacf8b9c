"""Accuracy on the Statistical Reference Datasets of the US NIST, against the certified values."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from bench.baselines import least_squares
from bench.harness.benchmark import (
    Benchmark,
    Implementation,
    define_implementation,
    make_backend_implementations,
)
from bench.harness.data import Array, Problem, count_correct_digits, expand_polynomial
from bench.harness.environment import ROOT
from bench.harness.input_formats import make_fit_call
from bench.harness.measurement import Call, Unavailable
from bench.harness.shapes import Shape
from bench.harness.targets import Digits
from bench.suites.fit import prepare_fit

_SOURCE = ROOT.parent / "shared" / "nist" / "strd.json"
_SETS = {
    "Norris": Shape(36, 1),
    "Pontius": Shape(40, 1, degree=2),
    "NoInt1": Shape(11, 1, intercept=False),
    "NoInt2": Shape(3, 1, intercept=False),
    "Filip": Shape(82, 1, degree=10),
    "Longley": Shape(16, 6),
    **{f"Wampler{k}": Shape(21, 1, degree=5) for k in range(1, 6)},
}
_EXACT_FITS = ("Wampler1", "Wampler2")  # their standard errors are 0


@dataclass(frozen=True)
class _Certified(Problem):
    standard_errors: Array

    def count_digits(self, theta: Any, exact: Array | None = None) -> float:
        """NIST's own measure: relative to each coefficient, however small."""
        start = int(not self.shape.intercept)
        return count_correct_digits(np.ravel(theta)[start:], self.theta[start:, 0])


@cache
def _read_all() -> dict[str, Any]:
    if not _SOURCE.exists():
        raise Unavailable(f"the NIST data is not at {_SOURCE}")
    return json.loads(_SOURCE.read_text())


def _read_problem(name: str, shape: Shape) -> _Certified:
    fields = ("x", "y", "coefficients", "standard_errors")
    X, y, theta, errors = (np.array(_read_all()[name][field], float) for field in fields)
    theta = theta if shape.intercept else np.append(0, theta)
    return _Certified(shape, X, y, None, theta[:, None], errors)


def _with_expanded_powers(peer: Implementation) -> Implementation:
    """The peers have no polynomials of their own, so they get the columns x, x², and so on."""

    def prepare(problem: _Certified) -> Call:
        shape = replace(problem.shape, columns=problem.shape.terms, degree=1)
        return peer.prepare(
            replace(problem, shape=shape, X=expand_polynomial(problem.X, problem.shape.degree))
        )

    return Implementation(peer.name, prepare)


@define_implementation(least_squares.SKLEARN)
def _sklearn_without_cutoff(problem: _Certified) -> Call:
    from sklearn.linear_model import LinearRegression

    return least_squares.prepare_estimator(LinearRegression(tol=0), problem)


def _prepare_gramfit_errors(problem: _Certified, backend: str) -> Call:
    fit = make_fit_call(problem, backend, "arrays")
    return Call(
        lambda: fit().summary().std_error,
        partial(count_correct_digits, exact=problem.standard_errors),
    )


def _prepare_statsmodels_errors(method: str, problem: _Certified) -> Call:
    A = least_squares.build_design(problem)
    return Call(
        lambda: least_squares.make_statsmodels_model(A, problem).fit(method=method).bse,
        partial(count_correct_digits, exact=problem.standard_errors),
    )


def _make_benchmark(
    kind: str,
    name: str,
    gramfit_implementations: list[Implementation],
    baselines: list[Implementation],
    min_digits: int,
) -> Benchmark:
    implementations = [*gramfit_implementations, *map(_with_expanded_powers, baselines)]
    targets = [
        Digits(implementation.name, min_digits) for implementation in gramfit_implementations
    ]
    read = partial(_read_problem, name)
    is_default = kind == "coefficients"
    return Benchmark(
        f"nist/{kind}/{name}",
        _SETS[name],
        implementations,
        targets,
        read,
        0,
        is_default=is_default,
        is_timed=False,
    )


def make_benchmarks() -> Iterator[Benchmark]:
    # Both would take the small singular values of the polynomial sets for zero by default.
    lstsq = Implementation(
        least_squares.lstsq.name, partial(least_squares.prepare_lstsq, rcond=1e-300)
    )
    baselines = [*least_squares.ALL_PEERS, lstsq, _sklearn_without_cutoff]
    for name in _SETS:
        yield _make_benchmark(
            "coefficients", name, make_backend_implementations(prepare_fit), baselines, 13
        )
    baselines = [
        Implementation(least_squares.STATSMODELS, partial(_prepare_statsmodels_errors, m))
        for m in ("qr", "pinv")
    ]
    for name in _SETS:
        if name not in _EXACT_FITS:
            yield _make_benchmark(
                "standard-errors",
                name,
                make_backend_implementations(_prepare_gramfit_errors),
                baselines,
                11,
            )
