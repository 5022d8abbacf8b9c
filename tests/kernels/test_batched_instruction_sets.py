"""The C++ kernels for groups and windows have other lane counts, and maybe no FMA, on each set."""

import numpy as np
import pytest

import gramfit
from exact_batched import assert_fit, make_hard_cases

cpp = pytest.importorskip("gramfit.kernels.cpp", exc_type=ImportError)


@pytest.fixture(params=cpp.list_instruction_sets(), autouse=True)
def instruction_set(request):
    before = cpp.get_instruction_set()
    cpp.set_instruction_set(request.param)
    yield
    cpp.set_instruction_set(before)


@pytest.mark.parametrize("intercept", [True, False])
def test_hard_groups_and_windows_meet_the_error_bound(intercept):
    cases = list(make_hard_cases(intercept).values())
    X, y, weights = (np.concatenate(parts) for parts in zip(*cases, strict=True))
    options = {"weights": weights, "intercept": intercept, "standard_errors": True}
    groups = gramfit.fit_groups(X, y, np.arange(len(y)) // 12, backend="cpp", **options)
    options["weights"] = np.r_[1.0, weights]
    windows = gramfit.fit_rolling(np.r_[X[:1], X], np.r_[0.0, y], 12, backend="cpp", **options)
    for index, case in enumerate(cases):
        assert_fit(groups, index, *case, intercept, errors=True)
        assert_fit(windows, 12 * (index + 1), *case, intercept, errors=True)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("columns", range(1, 8))
def test_long_groups_and_windows_agree_with_single_fits(columns, dtype):
    rng = np.random.default_rng(columns)
    X, y = (rng.normal(size=(3000, columns)) * 1000).astype(dtype), rng.normal(size=3000)
    keys = rng.integers(0, 11, 3000)
    groups = gramfit.fit_groups(X, y, keys, backend="cpp")
    windows = gramfit.fit_rolling(X, y, 600, backend="cpp")
    for fits, index, rows in [(groups, 10, keys == 10), (windows, 2900, slice(2301, 2901))]:
        single = gramfit.fit(X[rows], y[rows], backend="numpy")
        np.testing.assert_allclose(fits.coef[index], single.coef, rtol=0, atol=1e-13)
        assert fits.intercept[index] == pytest.approx(single.intercept, abs=1e-10)


@pytest.mark.parametrize("window", [50, 700, None])
def test_time_windows_with_a_half_life_agree_with_single_fits(window):
    rng = np.random.default_rng(0)
    X, y, times = rng.normal(size=(3000, 2)), rng.normal(size=3000), rng.integers(0, 1500, 3000)
    keys = rng.integers(0, 3, 3000)
    fits = gramfit.fit_rolling(X, y, window, groups=keys, time=times, halflife=99, backend="cpp")
    for row in np.flatnonzero(times > 1000)[:5]:
        ages = times[row] - times
        rows = (keys == keys[row]) & (ages >= 0) & (ages < (window or np.inf))
        single = gramfit.fit(X[rows], y[rows], weights=0.5 ** (ages[rows] / 99), backend="numpy")
        np.testing.assert_allclose(fits.coef[row], single.coef, rtol=0, atol=1e-13)
