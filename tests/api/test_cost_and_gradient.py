"""The public cost and gradient, against their definitions in exact arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import exact
import gramfit

rng = np.random.default_rng(0)
X, Y, WEIGHTS = rng.normal(1, 2, (30, 6)), rng.normal(size=(30, 2)), rng.uniform(0, 2, 30)


def compute_reference_cost(y, theta, weights=None, intercept=True, ridge=0, degree=1):
    w, theta = (
        exact.to_rational(np.ones(30) if weights is None else weights),
        exact.to_rational(theta),
    )
    terms = exact.expand_terms(X, degree)
    A = np.column_stack([np.ones(30, object), terms]) if intercept else terms
    residuals, penalised = A @ theta - exact.to_rational(y), theta.copy()
    penalised[:intercept] = 0
    cost = (w @ residuals**2 + ridge * penalised @ penalised) / (2 * w.sum())
    return float(cost), ((A.T @ (w * residuals) + ridge * penalised) / w.sum()).astype(float)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"intercept": False},
        {"weights": WEIGHTS, "ridge": 3},
        {"weights": WEIGHTS * 1e-320},
        {"weights": WEIGHTS * 1e307},
        {"degree": 2, "ridge": 1, "intercept": False},
    ],
)
def test_the_definition(backend, options):
    size = (27 if "degree" in options else 6) + options.get("intercept", True)
    thetas = np.random.default_rng(1).normal(size=(2, size))
    costs, gradients = gramfit.cost_and_gradient(X, Y, thetas, backend=backend, **options)
    for target, (y, theta) in enumerate(zip(Y.T, thetas, strict=True)):
        cost, gradient = compute_reference_cost(y, theta, **options)
        assert_allclose(
            [gramfit.cost(X, y, theta, backend=backend, **options), costs[target]], cost, 1e-13
        )
        for actual in (
            gramfit.gradient(X, y, theta, backend=backend, **options),
            gradients[target],
        ):
            assert_allclose(actual, gradient, rtol=1e-11)


def test_the_gradient_vanishes_at_the_fit(backend):
    options = {"weights": WEIGHTS, "ridge": 2, "backend": backend}
    fit = gramfit.fit(X, Y, **options)
    cost, gradient = gramfit.cost_and_gradient(X, Y, fit.theta, **options)
    assert_allclose(cost, fit.cost, rtol=1e-12)
    assert np.abs(gradient).max() < 1e-13


def test_missing_values(backend):
    x, theta = X.copy(), np.ones(7)
    x[29, 2] = np.nan
    with pytest.raises(ValueError, match="row 29, column 2"):
        gramfit.cost(x, Y[:, 0], theta, backend=backend)
    cost, gradient = gramfit.cost_and_gradient(x, Y[:, 0], theta, missing="drop", backend=backend)
    right = compute_reference_cost(Y[:, 0], theta, np.arange(30) < 29)
    assert_allclose([cost, *gradient], [right[0], *right[1]], rtol=1e-12)


@pytest.mark.parametrize(
    ("theta", "message"),
    [(np.ones(6), r"theta.*\(7,\)"), ([np.nan] * 7, "theta has NaN"), ([1e200] * 7, "too large")],
)
def test_a_bad_theta_is_refused(backend, theta, message):
    with pytest.raises(ValueError, match=message):
        gramfit.cost(X, Y[:, 0], theta, backend=backend)


@pytest.mark.parametrize("options", [{}, {"ridge": 2.0, "intercept": False}, {"degree": 2}])
def test_arrays_and_lists_give_the_same_answer(backend, options):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(30, 2)), rng.normal(size=30), rng.integers(0, 3, 30)
    theta = np.ones_like(gramfit.fit(X, y, **options).theta)
    actual = gramfit.cost_and_gradient(X, y, theta, weights=weights, backend=backend, **options)
    lists = X.tolist(), y.tolist(), theta.tolist()
    expected = gramfit.cost_and_gradient(*lists, weights=weights, backend=backend, **options)
    np.testing.assert_allclose(np.append(*actual), np.append(*expected), 1e-14)


def test_y_is_not_rounded_to_the_size_of_terms_that_cancel(backend):
    k = np.arange(12.0)
    theta = np.array([20 - 1.75e15 / 4, 0.25])
    cost = gramfit.cost(1.75e15 + k, 20.03 + k / 4, theta, backend=backend)
    assert cost == pytest.approx(0.03**2 / 2, rel=1e-10)


def test_small_weights_do_not_make_a_small_cost_vanish(backend):
    x, weights = np.full(6, 1e-120), np.full(6, 1e-99)
    cost = gramfit.cost(x, x, np.zeros(2), weights=weights, backend=backend)
    assert cost == pytest.approx(0.5e-240, rel=1e-14, abs=0)


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="no option 'solver'"):
        gramfit.cost([1.0], [1.0], [0, 0], solver="gd")
