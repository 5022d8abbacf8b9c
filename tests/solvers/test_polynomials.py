"""Polynomial regression: terms, names, original units and predictions far from the origin."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import exact
import gramfit
from peak_memory import measure_peak_memory


def test_names_follow_scikit_learn(backend):
    from sklearn.preprocessing import PolynomialFeatures

    X = np.random.default_rng(0).normal(size=(40, 3))
    names = PolynomialFeatures(3, include_bias=False).fit(X).get_feature_names_out()
    fit = gramfit.fit(X, X[:, 0], degree=3, backend=backend)
    assert fit.names == tuple(name.replace(" ", "*") for name in names)
    fit = gramfit.fit(X[:, :2], X[:, 0], degree=2, interactions=False, backend=backend)
    assert fit.names == ("x0", "x1", "x0^2", "x1^2")


@pytest.mark.parametrize("interactions", [True, False])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("ridge", [0, 0.5])
def test_options_combine(backend, interactions, intercept, ridge):
    rng = np.random.default_rng(1)
    X, y = np.round(rng.normal([200, -3], [5, 0.1], (20, 2)), 2), rng.normal(size=20)
    options = {"weights": rng.integers(1, 9, 20), "degree": 3, "interactions": interactions}
    options |= {"intercept": intercept, "ridge": ridge}
    fit, answer = (
        gramfit.fit(X, y, backend=backend, **options),
        exact.solve_least_squares(X, y, **options),
    )
    exact.assert_within_error_bound(fit.intercept, fit.coef, answer)
    assert_allclose([fit.cost, fit.r2], [answer.cost, answer.r2], rtol=1e-8)


@pytest.mark.parametrize("origin", [0, 2000, 1.75e9, 1_750_000_000_000_000_000])
def test_predictions_keep_their_digits_far_from_the_origin(backend, origin):
    def evaluate_quartic(u):
        return 5 + u * (2 - u * (3 - u * (1 + u)))

    u, new = np.arange(-10, 11), np.arange(-15, 16)
    fit = gramfit.fit(origin + u, evaluate_quartic(u), degree=4, backend=backend)
    assert_allclose(fit.predict(origin + new), evaluate_quartic(new), rtol=1e-12, atol=1e-10)
    assert fit.coef[-1] == pytest.approx(1, rel=1e-13)


@pytest.mark.parametrize(("degree", "scale"), [(12, 1), (6, 1e-40), (6, 1e40)])
def test_high_degrees_and_extreme_scales(backend, degree, scale):
    x = np.arange(1, 25) / 8
    fit = gramfit.fit(x * scale, np.sin(5 * x), degree=degree, backend=backend)
    answer = exact.solve_least_squares(x * scale, np.sin(5 * x), degree=degree)
    exact.assert_within_error_bound(fit.intercept, fit.coef, answer)


def test_the_expanded_matrix_is_never_held(backend):
    X = np.random.default_rng(2).normal(size=(200_000, 4))
    curve = 1 + X[:, 0] * X[:, 3] ** 2
    y = curve + 0.1 * np.sin(np.arange(len(X)))
    gramfit.fit(X[:999], y[:999], degree=3, backend=backend).predict(X[:9])
    with measure_peak_memory() as usage:
        fit = gramfit.fit(X, y, degree=3, backend=backend, threads=1)
        predicted = fit.predict(X)
    assert usage.peak_bytes < len(X) * len(fit.coef) * 8 / 4
    assert_allclose(predicted, curve, rtol=0, atol=0.1)
