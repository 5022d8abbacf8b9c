import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression

import gramfit
from exact import expand_terms, solve_linear_system, to_rational


def solve_nonnegative_exactly(X, y, weights=None, intercept=True, ridge=0.0, degree=1):
    """theta and J, from the one set of free terms that meets the optimality conditions."""
    A, y = np.column_stack([to_rational(np.ones(len(y))), expand_terms(X, degree)]), to_rational(y)
    w = to_rational(np.ones(len(y)) if weights is None else weights)
    gram, right = A.T @ (w[:, None] * A), A.T @ (w * y)
    for j in range(1, len(gram)):
        gram[j, j] += Fraction(ridge)
    for choice in itertools.product([False, True], repeat=len(gram) - 1):
        free, theta = np.array([intercept, *choice]), to_rational(np.zeros(len(gram)))
        if free.any():
            theta[free] = solve_linear_system(gram[np.ix_(free, free)], right[free])
        if (theta[1:] >= 0).all() and ((right - gram @ theta)[1:] <= 0).all():
            return theta.astype(float), float((w @ y**2 - theta @ right) / (2 * w.sum()))
    raise AssertionError("no solution")


def assert_exact(X, y, backend, **keywords):
    fit = gramfit.fit(X, y, positive=True, backend=backend, **keywords)
    theta, cost = solve_nonnegative_exactly(X, y, **keywords)
    assert_allclose([fit.intercept, *fit.coef], theta, rtol=1e-9)
    assert_allclose(fit.cost, cost, rtol=1e-8)
    return fit


@settings(max_examples=40)
@given(
    seed=st.integers(0, 9999),
    gap=st.integers(0, 8),
    intercept=st.booleans(),
    ridge=st.sampled_from([0.0, 0.0, 2.0]),
    sign=st.sampled_from([1, -1]),
)
def test_random_problems_against_exact_arithmetic(backend, seed, gap, intercept, ridge, sign):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(12, 4))
    X[:, 1] = sign * X[:, 0] + X[:, 1] / 10**gap
    y = X @ rng.normal(size=4) + rng.normal(size=12) / 10 ** rng.integers(9)
    X *= 10.0 ** rng.integers(-6, 6, 4)
    assert_exact(X, y, backend, weights=rng.integers(1, 4, 12), intercept=intercept, ridge=ridge)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("start", [-5.0, 1980.0])
@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_polynomials_constrain_the_reported_coefficients(backend, intercept, start, ridge):
    x = start + np.arange(15)
    y = 3 * x + x**2 / 9 + 20 * np.sin(x)
    fit = assert_exact(x, y, backend, degree=3, intercept=intercept, ridge=ridge)
    assert_allclose(fit.predict(x), np.polyval([*fit.coef[::-1], fit.intercept], x), 1e-9, 1e-13)


def test_offsets_and_extreme_magnitudes(backend):
    k = np.arange(12.0)
    X, y = np.column_stack([1.75e9 + k, k * k % 7, k % 5]), k - k * k % 7 + 2 * (k % 5)
    for scale in (1.0, 1e170, 1e-170):
        assert_exact(X * scale, y, backend)


@pytest.mark.parametrize("degree", [1, 2])
def test_many_rows_and_targets_agree_with_scikit_learn(backend, degree):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 8)) + 1
    Y = X @ rng.normal(size=(8, 3)) + rng.normal(size=(5000, 3))
    fit = gramfit.fit(X, Y, positive=True, degree=degree, interactions=False, backend=backend)
    terms = np.hstack([X**power for power in range(1, degree + 1)])
    expected = LinearRegression(positive=True).fit(terms, Y)
    assert_allclose(fit.coef, expected.coef_, rtol=1e-8)
    assert_allclose(fit.predict(X), expected.predict(terms), atol=1e-9)


def test_all_coefficients_may_be_zero(backend):
    x = np.arange(6.0)
    fit = gramfit.fit(x, 10 - x, positive=True, backend=backend)
    assert_array_equal(fit.theta, [7.5, 0])
    assert fit.r2 == pytest.approx(0, abs=1e-15)


def test_redundant_columns_do_not_fit_their_rounding(backend):
    celsius = 1.7 * np.arange(40)
    X, y = np.column_stack([celsius, -273.15 - celsius]), np.sin(celsius) - 2 * celsius
    with pytest.warns(gramfit.RankWarning):
        shared = gramfit.fit(X, y, positive=True, backend=backend)
        dropped = gramfit.fit(X, y, positive=True, redundant="drop", backend=backend)
    assert_allclose(shared.coef, [0, -gramfit.fit(celsius, y).coef[0]], rtol=1e-10)
    assert_array_equal(dropped.coef, [0, 0])


@pytest.mark.parametrize("n_columns", [20, 60])
def test_more_columns_than_rows(backend, n_columns):
    rng = np.random.default_rng(3)
    X, y = rng.normal(size=(15, n_columns)), rng.normal(size=15)
    with pytest.warns(gramfit.RankWarning):
        fit = gramfit.fit(X, y, positive=True, backend=backend)
    assert (fit.coef >= 0).all()
    assert_allclose(fit.predict(X), LinearRegression(positive=True).fit(X, y).predict(X), atol=1e-9)


@pytest.mark.parametrize("solver", ["gd", "cg"])
def test_iterative_solvers_are_refused(solver):
    with pytest.raises(ValueError, match="positive=True needs the normal equation"):
        gramfit.fit([1, 2, 3], [1, 2, 4], positive=True, solver=solver)
