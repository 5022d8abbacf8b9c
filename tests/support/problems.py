"""Seeded min_exponent-squares problems of every kind, with their exact solutions."""

from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

import exact

TINY_RIDGE = Fraction(1, 2**2000)  # in exact arithmetic, its limit is the minimum-norm solution


class Problem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    options: dict
    answer: exact.ExactFit


def make_conditioned_matrix(rng, rows, columns, condition):
    left = np.linalg.qr(rng.normal(size=(rows, columns)))[0]
    right = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
    return left * np.geomspace(1, 1 / condition, columns) @ right * rows**0.5


def _repeat_rows(rng, X, y, weights, copies, **options):
    """Each row several times, sorted or shuffled: tall data whose exact solution is cheap."""
    totals = exact.to_rational(np.ones(len(y)) if weights is None else weights) * copies.astype(
        object
    )
    answer = exact.solve_least_squares(X, y, totals, **options)
    rows = np.repeat(np.arange(len(y)), copies)
    if rng.random() < 0.4:
        rng.shuffle(rows)
    options["weights"] = None if weights is None else weights[rows]
    return Problem(X[rows], y[rows], options, answer)


@cache
def make_random_problem(seed):
    """Any condition number, offset, scale, weights, row order and options. Odd seeds are tall."""
    rng = np.random.default_rng([1, seed])
    degree = int(rng.choice([1, 1, 1, 2, 3]))
    columns, rows = rng.integers(1, 6 if degree == 1 else 3), rng.integers(14, 24)
    digits = rng.uniform(0, rng.choice([3, 8.5])) if degree == 1 else rng.uniform(0, 1)
    Z = make_conditioned_matrix(rng, rows, columns, 10**digits)
    # Offsets leave each column well above its own rounding, and so the rank full.
    offset_digits = min(11 - digits, rng.choice([1, 4, 11])) if degree == 1 else 1
    offset = rng.integers(-1, 2, columns) * 10 ** rng.uniform(-1, offset_digits, columns)
    scale = 10 ** (rng.uniform(-1, 1, columns) * rng.choice([1, 8, 90 / degree]))
    y = Z @ rng.normal(size=columns) + rng.normal(size=rows) * 10 ** rng.uniform(-8, 2)
    y = (y + rng.choice([0, 10 ** rng.uniform(0, 5)])) * 10 ** rng.uniform(-30, 30)
    weights = [None, None, rng.lognormal(size=rows) * 10 ** rng.uniform(-100, 100)][seed % 3]
    options = {"degree": degree, "intercept": digits > 3 or degree > 1 or rng.random() < 0.6}
    options["ridge"] = rng.choice([0, 0, 0, 10 ** rng.uniform(-12, 6)])
    copies = rng.integers(1, 1500, rows) if seed % 2 else np.ones(rows, int)
    return _repeat_rows(rng, (Z + offset) * scale, y, weights, copies, **options)


@cache
def make_replicated_problem(seed):
    """Long runs of equal rows, whose rounding errors add up, near the limit of float64 moments."""
    rng = np.random.default_rng([2, seed])
    columns = rng.integers(2, 5)
    rows = columns + rng.integers(2, 6)
    X = make_conditioned_matrix(rng, rows, columns, 10 ** rng.uniform(1, 2.7))
    y = X @ rng.normal(size=columns) + rng.normal(size=rows) * 10 ** rng.uniform(-3, 0)
    return _repeat_rows(rng, X, y, None, rng.integers(1000, 5000, rows))


@cache
def make_singular_problem(seed):
    """Exact dependences among columns of very different units. Odd seeds are tall."""
    rng = np.random.default_rng([3, seed])
    rows, free = rng.integers(3, 12), rng.integers(1, 4)
    base = rng.integers(-50, 50, (rows, free)) * 1.0
    derived = base @ rng.integers(-2, 3, (free, 3)) + rng.integers(-1, 2, 3) * 1000
    X = rng.permutation(np.hstack([base, derived]), axis=1)
    X = np.ldexp(X, rng.integers(-1, 2, X.shape[1]) * rng.choice([0, 3, 10]))
    weights = rng.lognormal(size=rows) if seed % 3 == 0 else None
    copies = rng.integers(1, 2500, rows) if seed % 2 else np.ones(rows, int)
    intercept = rng.random() < 0.7
    problem = _repeat_rows(
        rng, X, rng.normal(size=rows), weights, copies, ridge=TINY_RIDGE, intercept=intercept
    )
    del problem.options["ridge"]
    return problem


def _to_integers(values):
    """Exactly the stored values, as integers and the denominator of each column."""
    mantissa, exponent = np.frexp(values)
    min_exponent = np.minimum(exponent.min(axis=0) - 53, 0)
    integers = np.ldexp(mantissa, 53).astype(np.int64).astype(object)
    return integers << (exponent - 53 - min_exponent).astype(object), 1 << (-min_exponent).astype(
        object
    )


def solve_tall_problem(X, y):
    """Like exact.solve_least_squares, but fast for many rows."""
    integers, units = _to_integers(np.column_stack([np.ones(len(y)), X, y]))
    moments = exact.to_rational(integers.T @ integers) / np.outer(units, units) / len(y)
    theta = exact.solve_linear_system(moments[:-1, :-1], moments[:-1, -1])
    square = moments[-1, -1] - theta @ moments[:-1, -1]
    variance = moments.diagonal() - moments[0] ** 2
    std = np.array([exact.compute_sqrt(value) for value in variance[1:]])
    sd = exact.compute_sqrt(square * len(y) / (len(y) - len(theta)))
    scores = float(square / 2), sd, float(1 - square / variance[-1])
    return exact.ExactFit(float(theta[0]), theta[1:].astype(float), *scores, std[:-1], std[-1])


def _make_collinear(X):
    X[:, 1] = X[:, 0] + 1e-7 * X[:, 1]


def _make_collinear_after_prefix(X):
    X[300:] *= 1e5
    X[300:, 1] = X[300:, 0] + 1e-7 * X[300:, 1]


def _make_collinear_prefix(X):
    X[: len(X) // 2, 1] = X[: len(X) // 2, 0]


def _make_outlier_row(X):
    X[5003] = 1e9


def _make_outlier_first_row(X):
    X[0] = [1e12, -1e3, 1e7]


def _make_single_nonzero(X):
    X[:, 2] = 0.0
    X[7001, 2] = 1e-200


def _make_nearly_constant(X):
    X[:, 2] = 1e6
    X[7001, 2] += 1e-3


def _make_sorted_times(X):
    X[:, 0] = 1.7e9 + np.sort(np.abs(X[:, 0])) ** 6


def _make_level_shift(X):
    X[50:] += [1e8, 0, -1e6]


# Modifications that make a sample of the rows unrepresentative.
ANOMALIES = {
    change.__name__.removeprefix("_make_"): change
    for change in (
        _make_collinear,
        _make_collinear_after_prefix,
        _make_collinear_prefix,
        _make_outlier_row,
        _make_outlier_first_row,
        _make_single_nonzero,
        _make_nearly_constant,
        _make_sorted_times,
        _make_level_shift,
    )
}


@cache
def make_tall_problem(condition=1.0, anomaly=None, noise=1.0):
    """Distinct rows, and enough of them for the float64 path and its pilot sample."""
    rng = np.random.default_rng(4)
    X = make_conditioned_matrix(rng, 12_000, 3, condition)
    if anomaly:
        ANOMALIES[anomaly](X)
    y = 3 + X @ [1, -2, 0.5] + noise * rng.normal(size=len(X))
    return Problem(X, y, {}, solve_tall_problem(X, y))
