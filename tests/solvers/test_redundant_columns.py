"""Singular systems: the rank decision, the minimum-norm solution and the warning."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import exact
import gramfit
import problems


def fit_redundant(X, y, match=None, **options):
    with pytest.warns(gramfit.RankWarning, match=match) as caught:
        fit = gramfit.fit(X, y, **options)
    assert [warning.filename for warning in caught] == [__file__]
    return fit


def make_houses(rows):
    rng = np.random.default_rng(0)
    area, age = rng.uniform(500, 4000, rows), rng.uniform(0, 80, rows)
    return area, age, 50 + 0.1 * area - age + rng.normal(size=rows)


def test_the_minimum_norm_solution(backend):
    for seed in range(40):
        X, y, options, expected = problems.make_singular_problem(seed)
        fit = fit_redundant(X, y, backend=backend, **options)
        assert np.linalg.norm(fit.coef - expected.coef) <= 1e-10 * np.linalg.norm(expected.coef)
        assert_allclose([fit.intercept, fit.cost], [expected.intercept, expected.cost], 1e-9, 1e-20)
        distinct = np.unique(X, axis=0)
        distinct = distinct - distinct[0] * options["intercept"]
        assert fit.rank == np.linalg.matrix_rank(distinct / (np.abs(distinct).max(axis=0) + 1e-300))
        assert len(fit.redundant) == X.shape[1] - fit.rank


@pytest.mark.parametrize("rows", [30, 20_000])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_later_column_is_named_with_its_relation(backend, rows, dtype):
    area, age, y = make_houses(rows)
    X = np.c_[area, age, 0.0929 * area].astype(dtype)
    fit = fit_redundant(
        X, y, "'x2' is redundant: x2 = 0.0929·x0\\. .*minimum-norm", backend=backend
    )
    assert (fit.rank, fit.redundant) == (2, ("x2",))
    alone = gramfit.fit(X[:, :2], y, backend=backend)
    share = alone.coef[0] / (1 + 0.0929**2)
    tolerance = 1000 * np.finfo(dtype).eps + 1e-10
    assert_allclose(fit.coef, [share, alone.coef[1], 0.0929 * share], rtol=tolerance)
    assert_allclose(fit.residual_sd, alone.residual_sd, rtol=tolerance)

    dropped = fit_redundant(X, y, redundant="drop", backend=backend)
    assert_allclose(dropped.theta, [*alone.theta, 0], rtol=1e-9)
    with pytest.raises(ValueError, match=r"x2 = 0\.0929·x0"):
        gramfit.fit(X, y, redundant="raise", backend=backend)


@pytest.mark.parametrize("rows", [30, 20_000])
@pytest.mark.parametrize("units", [(1, 1, 1), (1e-9, 1e9, 1), (1e120, 1, 1e-120), (3, 1e-200, 7e5)])
def test_units_never_change_the_decision(backend, rows, units):
    area, age, y = make_houses(rows)
    total = area + age
    fit = fit_redundant(np.c_[area, age, total] * units, y, backend=backend)
    assert fit.redundant == ("x2",)
    alone = gramfit.fit(np.c_[area, age], y, backend=backend)
    assert_allclose(
        fit.predict(np.c_[area, age, total] * units), alone.predict(np.c_[area, age]), 0, 1e-7
    )
    noisy = total * (1 + 1e-7 * np.sin(np.arange(rows)))
    assert gramfit.fit(np.c_[area, age, noisy] * units, y, backend=backend).rank == 3


def test_float32_is_judged_at_its_own_rounding(backend):
    area, _, y = make_houses(200)
    X = np.c_[area, area / 3].astype(np.float32)
    assert fit_redundant(X, y, backend=backend).rank == 1
    assert gramfit.fit(X.astype(np.float64), y, backend=backend).rank == 2


def test_a_small_difference_of_large_columns_is_redundant(backend):
    rng = np.random.default_rng(1)
    start, duration = 1.7e9 + rng.uniform(0, 1e7, 100), rng.uniform(0, 60, 100)
    X = np.c_[start, start + duration, duration]
    assert fit_redundant(X, rng.normal(size=100), backend=backend).redundant == ("x2",)


@pytest.mark.parametrize("rows", [30, 20_000])
@pytest.mark.parametrize("value", [0.0, 0.1, -1e15, 1e-200])
def test_a_constant_is_redundant_beside_an_intercept(backend, rows, value):
    area, _, y = make_houses(rows)
    fit = fit_redundant(np.c_[area, np.full(rows, value)], y, backend=backend)
    assert fit.redundant == ("x1",)
    assert_allclose(fit.theta, [*gramfit.fit(area, y, backend=backend).theta, 0], rtol=1e-9)


def test_a_constant_replaces_a_missing_intercept(backend):
    area, _, y = make_houses(30)
    fit = gramfit.fit(np.c_[np.full(30, 0.5), area], y, intercept=False, backend=backend)
    assert_allclose(fit.coef * [0.5, 1], gramfit.fit(area, y, backend=backend).theta, rtol=1e-12)


def test_constant_on_the_active_rows(backend):
    area, age, y = make_houses(30)
    X = np.c_[area, np.where(age > 40, 0.3, age)]
    assert fit_redundant(X, y, weights=(age > 40) * area, backend=backend).redundant == ("x1",)


def test_a_single_row(backend):
    fit = fit_redundant([[2.0, 3.0]], [7.0], backend=backend)
    assert (fit.theta.tolist(), fit.rank) == ([7, 0, 0], 0)
    assert np.isnan(fit.residual_sd)
    fit = fit_redundant([[3.0, 4.0]], [50.0], intercept=False, backend=backend)
    assert_allclose(fit.coef, [6, 8], rtol=1e-14)


def test_many_more_columns_than_rows(backend):
    rng = np.random.default_rng(2)
    X, y = rng.normal(size=(15, 60)), rng.normal(size=(15, 2))
    fit = fit_redundant(X, y, "41 more", backend=backend)
    assert_allclose(fit.coef.T, np.linalg.pinv(X - X.mean(0), 1e-10) @ y, rtol=0, atol=1e-12)
    assert fit.redundant == tuple(f"x{column}" for column in range(14, 60))


@pytest.mark.parametrize("ridge", [1e-9, 1.0])
def test_ridge_makes_the_solution_unique(backend, ridge):
    area, age, y = make_houses(20)
    X = np.c_[area, age, area]
    fit = gramfit.fit(X, y, ridge=ridge, backend=backend)
    exact.assert_within_error_bound(
        fit.intercept, fit.coef, exact.solve_least_squares(X, y, ridge=ridge)
    )


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("levels", [(0, 1), (10, 12)])
def test_powers_of_a_column_with_two_values(backend, intercept, levels):
    _, age, y = make_houses(20)
    X, options = np.c_[np.resize(levels, 20), age], {"degree": 3, "intercept": intercept}
    fit = fit_redundant(X, y, backend=backend, **options)
    expected = exact.solve_least_squares(X, y, ridge=problems.TINY_RIDGE, **options)
    assert_allclose([fit.intercept, *fit.coef], [expected.intercept, *expected.coef], rtol=1e-8)
    dropped = fit_redundant(X, y, redundant="drop", backend=backend, **options)
    assert "x0^3" in dropped.redundant
    assert not dropped.coef[np.isin(dropped.names, dropped.redundant)].any()
    terms = exact.expand_terms(X, 3).astype(float)
    assert_allclose(dropped.intercept + terms @ dropped.coef, fit.predict(X), rtol=1e-9)


def test_sharing_that_would_spoil_the_fitted_values_is_refused(backend):
    huge = np.array([-0.27, 0.45, -0.17, -1.71]) * 1e60
    X, y = np.column_stack([huge, [-0.94, 1.02, -2.27, 0.09], 3.3 * huge]), np.array([3, 1, 4, 1.5])
    with pytest.raises(ValueError, match="differ too much in size"):
        gramfit.fit(X, y, degree=2, backend=backend)
    with pytest.warns(gramfit.RankWarning):
        fit = gramfit.fit(X, y, degree=2, redundant="drop", backend=backend)
    assert np.allclose(fit.predict(X), y, rtol=1e-12)
