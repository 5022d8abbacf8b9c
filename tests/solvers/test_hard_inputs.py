"""Kinds of input that break regression libraries. Each has a known exact answer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import exact
import gramfit

k = np.arange(12)
a, b = k % 5, k * k % 7
t = 1980 + k
CUBIC = [-7_821_346_625, 11_820_675, -5955, 1]
NANOSECONDS = 1_750_000_000_000_000_000 + k * 86_400_000_000_000
FULL_RANK = {
    "mixed units": ([a * 2.0**20, b / 2**10], 3 + 2 * a + 5 * b, [3, 2.0**-19, 5120]),
    "large offset": ([1_750_000_000 + k], 20 + k / 4, [-437_499_980, 0.25]),
    "nanoseconds": ([NANOSECONDS, b], 5 + k + 2 * b, [5 - 1.75e18 / 8.64e13, 1 / 8.64e13, 2]),
    "single nanoseconds": ([NANOSECONDS[0] + k, b], 3 * k + b, [-5.25e18, 3, 1]),
    "nearly collinear": ([a, a + b / 2**24], 1 + 3 * a - 2 * (a + b / 2**24), [1, 3, -2]),
    "raw powers": ([t, t**2, t**3], (t - 1985) ** 3, CUBIC),
    "raw float powers": ([t * 1.0, t**2, t**3], (t - 1985) ** 3, CUBIC),
}


@pytest.mark.parametrize("copies", [1, 2000])
@pytest.mark.parametrize("name", FULL_RANK)
def test_full_rank(backend, name, copies):
    columns, y, theta = FULL_RANK[name]
    X, y = np.tile(np.column_stack(columns), (copies, 1)), np.tile(y, copies)
    fit = gramfit.fit(X, y, backend=backend)
    assert_allclose(fit.theta, theta, rtol=1e-13)
    assert (fit.rank, fit.redundant) == (len(columns), ())
    assert_allclose(fit.predict(X), y, rtol=0, atol=1e-6)


def test_cubic_in_the_year(backend):
    fit = gramfit.fit(t, (t - 1985) ** 3, degree=3, backend=backend)
    assert_allclose(fit.theta, CUBIC, rtol=1e-14)


def test_float32_is_summed_in_float64(backend):
    i = np.arange(150_000)
    X = np.column_stack([9950 + i % 100, 9950 + 7 * i % 97]).astype(np.float32)
    fit = gramfit.fit(X, 7 + 2 * X[:, 0] - X[:, 1], backend=backend)
    assert_allclose(fit.theta, [7, 2, -1], rtol=1e-10)


@pytest.mark.parametrize(("mode", "theta"), [("share", [-269.15, 1, 1]), ("drop", [4, 2, 0])])
def test_kelvin_beside_celsius(backend, mode, theta):
    c = 1.7 * k
    with pytest.warns(gramfit.RankWarning, match=r"x1 = x0 \+ 273.15"):
        fit = gramfit.fit(np.c_[c, c + 273.15], 4 + 2 * c, redundant=mode, backend=backend)
    assert_allclose(fit.theta, theta, rtol=1e-12)
    assert (fit.rank, fit.redundant) == (1, ("x1",))


def test_dummy_trap(backend):
    with pytest.warns(gramfit.RankWarning, match="x2 = -x0 - x1 \\+ 1"):
        fit = gramfit.fit(np.eye(3)[k % 3], np.array([10, 20, 60])[k % 3], backend=backend)
    assert_allclose(fit.theta, [30, -20, -10, 30], rtol=1e-13)
    assert (fit.rank, fit.redundant) == (2, ("x2",))


@pytest.mark.parametrize("weights", [None, 0.1 + b / 3])
def test_constant_column(backend, weights):
    with pytest.warns(gramfit.RankWarning, match="x0 = 0.1"):
        fit = gramfit.fit(np.c_[np.full(12, 0.1), a], b, weights=weights, backend=backend)
    assert (fit.coef[0], fit.redundant) == (0, ("x0",))
    exact.assert_within_error_bound(
        fit.intercept, fit.coef[1:], exact.solve_least_squares(a, b, weights)
    )


def test_more_columns_than_rows(backend):
    X = [[2104, 5, 1, 45], [1416, 3, 2, 40], [1534, 3, 2, 30], [852, 2, 1, 36]]
    with pytest.warns(gramfit.RankWarning, match="only 4 rows"):
        fit = gramfit.fit(X, [460, 232, 315, 178], backend=backend)
    theta = [225.48162737, 0.21242580, 22.72775806, -65.36240894, -5.79337552]
    assert_allclose(fit.theta, theta, rtol=0, atol=1e-8)
    assert fit.rank == 3


def test_rows_of_weight_zero_count_for_nothing(backend):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(200, 3)), rng.normal(size=200), np.zeros(200)
    kept = slice(7, None, 10)
    weights[kept] = rng.uniform(1, 2, 20)
    X[weights == 0] *= 1e200
    X[0], y[1] = np.nan, np.inf
    fit = gramfit.fit(X, y, weights=weights, backend=backend)
    few = gramfit.fit(X[kept], y[kept], weights=weights[kept], backend=backend)
    right = exact.solve_least_squares(X[kept], y[kept], weights[kept])
    exact.assert_within_error_bound(fit.intercept, fit.coef, right)
    assert fit.n_rows == 20
    assert_allclose([fit.cost, fit.r2, fit.residual_sd], [right.cost, right.r2, right.residual_sd])
    assert_allclose(fit.summary().std_error, few.summary().std_error, rtol=1e-10)


@pytest.mark.parametrize(
    "weights",
    [
        *(np.where(k == row, heavy, 1.0) for row in (0, 7) for heavy in (1e16, 1e30)),
        *((1 + b) * scale for scale in (1e-30, 1e-300, 5e-324, 1e300)),
    ],
)
def test_extreme_weights(backend, weights):
    X, y = np.c_[a, b] + 0.1, np.sin(k)
    fit = gramfit.fit(X, y, weights=weights, backend=backend)
    right = exact.solve_least_squares(X, y, weights)
    exact.assert_within_error_bound(fit.intercept, fit.coef, right)
    assert_allclose([fit.cost, fit.residual_sd], [right.cost, right.residual_sd], rtol=1e-8)
    assert_allclose(fit.predict(X), right.intercept + X @ right.coef, rtol=0, atol=1e-10)


@pytest.mark.parametrize("copies", [1, 500])
@pytest.mark.parametrize(
    ("x_scale", "y_scale"),
    [
        (1e-170, 1),
        (1e170, 1),
        (1e-300, 1),
        (1e307, 1e9),
        (1, 1e-170),
        (1e170, 1e170),
        ([1e-170, 1e170], 1),
    ],
)
def test_extreme_magnitudes(backend, x_scale, y_scale, copies):
    X, y = np.tile(np.c_[a, b - 2.5], (copies, 1)), np.tile(np.sin(k), copies)
    usual = gramfit.fit(X, y, backend=backend)
    fit = gramfit.fit(X * x_scale, y * y_scale, backend=backend)
    assert_allclose(fit.coef * x_scale / y_scale, usual.coef, rtol=1e-10)
    scaled = [fit.intercept / y_scale, fit.residual_sd / y_scale, fit.r2, fit.condition]
    assert_allclose(scaled, [usual.intercept, usual.residual_sd, usual.r2, usual.condition])
    assert_allclose(fit.predict(X * x_scale) / y_scale, usual.predict(X), atol=1e-12)


def test_integer_powers_do_not_wrap_around(backend):
    x = np.linspace(0, 100_000, 41).astype(np.int32)
    fit = gramfit.fit(x, 5 - 3.0 * x + 2.0 * x * x, degree=2, backend=backend)
    assert_allclose(fit.theta, [5, -3, 2], rtol=1e-10)


def test_masked_entries_are_missing(backend):
    X = np.ma.masked_equal(np.c_[a, np.where(k == 4, -9999, b)], -9999)
    with pytest.raises(ValueError, match="row 4, column 1"):
        gramfit.fit(X, 1 + a + b, backend=backend)
    fit = gramfit.fit(X, 1 + a + b, missing="drop", backend=backend)
    assert_allclose(fit.theta, [1, 1, 1], rtol=1e-13)
    assert fit.n_rows == 11


def test_textbook_line(backend):
    fit = gramfit.fit([1, 2, 3, 4, 5, 6], [13, 14, 20, 21, 25, 30], backend=backend)
    assert_allclose([*fit.theta, fit.cost], [8.6, 3.4, 0.6], rtol=1e-14)
    assert_allclose(fit.summary().std_error, [1.2489995997, 0.3207134903], rtol=1e-9)


def test_a_list_of_masked_rows_keeps_its_masks(backend):
    X = np.ma.masked_equal([[1.0], [2], [-9999], [4]], -9999)
    y = np.ma.masked_equal([3.0, 5, 0, 9], 0)
    for inputs in ((list(X), y.data), (X.data, list(y[:, None]))):
        assert_allclose(gramfit.fit(*inputs, missing="drop", backend=backend).theta.ravel(), [1, 2])
        with pytest.raises(ValueError, match="row 2"):
            gramfit.fit(*inputs, backend=backend)
