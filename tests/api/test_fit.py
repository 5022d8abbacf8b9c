"""The everyday fit: options, results and their shapes."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import exact
import gramfit

rng = np.random.default_rng(0)
X = rng.normal([5, -200, 0], [1, 30, 0.01], (25, 3))
Y = X @ rng.normal(size=(3, 2)) + rng.normal(3, 1, (25, 2))
WEIGHTS = rng.uniform(0.1, 3, 25)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("ridge", [0, 2.5])
def test_results_for_one_target_or_several(backend, weights, intercept, ridge):
    options = {"weights": weights, "intercept": intercept, "ridge": ridge}
    both = gramfit.fit(X, Y, backend=backend, **options)
    for target, y in enumerate(Y.T):
        answer = exact.solve_least_squares(X, y, **options)
        fit = gramfit.fit(X, y, backend=backend, **options)
        for name in ("coef", "intercept", "cost", "r2", "residual_sd"):
            assert_allclose(getattr(fit, name), getattr(answer, name), rtol=1e-10)
            assert_allclose(getattr(both, name)[target], getattr(answer, name), rtol=1e-10)
        assert_allclose(fit.predict(X), answer.intercept + X @ answer.coef, rtol=1e-10)
        assert_allclose(both.predict(X)[:, target], fit.predict(X), rtol=1e-10)


def test_shapes_follow_y(backend):
    flat, column = (gramfit.fit(X, y, backend=backend) for y in (Y[:, 0], Y[:, :1]))
    assert (flat.coef.shape, flat.predict(X).shape, type(flat.intercept)) == ((3,), (25,), float)
    assert (column.coef.shape, column.predict(X).shape) == ((1, 3), (25, 1))
    assert flat.predict(X[:0]).shape == (0,)


def test_the_fit_says_what_ran(backend):
    fit = gramfit.fit(X, Y[:, 0], backend=backend)
    assert (fit.backend, fit.solver, fit.converged) == (backend, "normal", True)
    assert (fit.names, fit.n_rows, fit.rank, fit.redundant) == (("x0", "x1", "x2"), 25, 3, ())
    for text in ("25 rows", backend, "intercept", "x2", f"{fit.coef[2]:.7g}", "R²"):
        assert text in repr(fit)


def test_ridge_is_scikit_learns_alpha(backend):
    from sklearn.linear_model import Ridge

    peer = Ridge(alpha=3.0).fit(X, Y, sample_weight=WEIGHTS)
    fit = gramfit.fit(X, Y, weights=WEIGHTS, ridge=3.0, backend=backend)
    assert_allclose(fit.coef, peer.coef_, rtol=1e-8)
    assert_allclose(fit.intercept, peer.intercept_, rtol=1e-8)


@pytest.mark.parametrize("ridge", [1e-300, 1e30, 1e200])
def test_extreme_ridge(backend, ridge):
    fit = gramfit.fit(X, Y[:, 0], ridge=ridge, backend=backend)
    answer = exact.solve_least_squares(X, Y[:, 0], ridge=ridge)
    assert_allclose([*fit.theta, fit.cost], [answer.intercept, *answer.coef, answer.cost], 1e-10)


@pytest.mark.parametrize("rows", [25, 10_000])
@pytest.mark.parametrize("value", [0.0, 0.1])
def test_a_constant_target(backend, rows, value):
    x = np.random.default_rng(1).normal(size=(rows, 2))
    fit = gramfit.fit(x, np.full(rows, value), backend=backend)
    assert (fit.theta.tolist(), fit.cost, fit.r2) == ([value, 0, 0], 0, 1)


def test_a_fit_is_independent_of_its_input_and_its_readers(backend):
    x, y = X.copy(), Y.copy()
    fit, reference = gramfit.fit(x, y, backend=backend), gramfit.fit(X, Y, backend=backend)
    x[:], y[:], fit.coef[:], fit.intercept[:] = 0, 0, 0, 0
    for same in (fit, pickle.loads(pickle.dumps(fit))):
        assert (same.theta == reference.theta).all() and (same.cost == reference.cost).all()
        assert (same.predict(X) == reference.predict(X)).all()


def test_missing_rows_are_dropped(backend):
    x, y, weights = X.copy(), Y.copy(), WEIGHTS.copy()
    x[0, 1], y[7, 0], weights[24] = np.nan, np.nan, np.nan
    kept = np.delete(np.arange(25), [0, 7, 24])
    fit = gramfit.fit(x, y, weights=weights, missing="drop", backend=backend)
    answer = exact.solve_least_squares(X[kept], Y[kept, 1], WEIGHTS[kept])
    exact.assert_within_error_bound(fit.intercept[1], fit.coef[1], answer)
    assert fit.n_rows == 22
    assert np.isnan(fit.predict(x)).any(axis=1).tolist() == [True] + [False] * 24
