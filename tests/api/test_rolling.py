import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gramfit
from exact_batched import assert_fit, assert_same_bits, assert_unfitted, make_hard_cases


def make_sample(n_rows, columns=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, columns))
    return X, 1 + X @ np.arange(1, columns + 1) + rng.normal(size=n_rows)


def assert_window(fits, row, X, y, weights=None, **options):
    rows = slice(max(0, row + 1 - (fits.window or len(y))), row + 1)
    assert_fit(fits, row, X[rows], y[rows], None if weights is None else weights[rows], **options)


@pytest.mark.parametrize("collinear", [False, True])
@pytest.mark.parametrize("window", [8, 50, 256, 257, 700, 2000, None])
def test_every_window_holds_exactly_its_rows(backend, window, collinear):
    # Small integers, so that the differences of cumulative sums below are exact.
    rng = np.random.default_rng(3)
    x, other, y = rng.integers(-1000, 1000, (3, 1500))
    weights = rng.integers(1, 4, 1500)
    X = np.c_[x, other + x * 2**24 * collinear]
    fits = gramfit.fit_rolling(X, y, window, min_rows=6, weights=weights, backend=backend)
    rows = np.c_[np.ones(1500), x, other, y]
    sums = np.cumsum(weights[:, None, None] * rows[:, :, None] * rows[:, None], axis=0)
    if window:
        sums[window:] -= sums[:-window].copy()
    theta = np.linalg.solve(sums[5:, :3, :3], sums[5:, :3, 3:])[..., 0]
    assert_unfitted(fits, slice(5), "too few rows")
    np.testing.assert_allclose(fits.intercept[5:], theta[:, 0], rtol=0, atol=1e-7)
    np.testing.assert_allclose(fits.coef[5:, 1], theta[:, 2], rtol=0, atol=1e-10)
    assert fits.n_rows.tolist() == [min(row + 1, window or 1500) for row in range(1500)]


@pytest.mark.parametrize("spike", [1e9, -1e300, np.nan, np.inf])
@pytest.mark.parametrize(("window", "row"), [(50, 100), (50, 123), (50, 149), (300, 0), (300, 410)])
def test_a_spike_changes_only_its_own_windows(backend, spike, window, row):
    X, y = make_sample(row + 2 * window + 20, 1)
    clean = gramfit.fit_rolling(X, y, window, backend=backend)
    X[row, 0] = spike
    fits = gramfit.fit_rolling(X, y, window, backend=backend)
    assert_same_bits(fits, clean, np.r_[:row, row + window : len(y)])
    assert_window(fits, row + window, X, y)
    if np.isfinite(spike):
        for end in (max(row, window - 1), row + window - 1):
            assert_window(fits, end, X, y)
    else:
        affected = slice(max(row, window - 1), row + window)
        assert_unfitted(fits, affected, "missing or non-finite value")


@pytest.mark.parametrize("skipped", [0, 5])
def test_hard_windows_in_one_series_meet_the_error_bound(backend, skipped):
    cases = list(make_hard_cases().values())
    cases.insert(0, [part[:skipped] for part in cases[0]])
    X, y, weights = (np.concatenate(parts) for parts in zip(*cases, strict=True))
    fits = gramfit.fit_rolling(X, y, 12, weights=weights, standard_errors=True, backend=backend)
    for row in range(skipped + 11, len(y), 12):
        assert_window(fits, row, X, y, weights, errors=True)


@pytest.mark.parametrize("window", [30, 270, None])
def test_drifting_data_meet_the_error_bound(backend, window):
    X, y = make_sample(600)
    X = np.c_[1.75e9 + 60.0 * np.arange(600), 1e6 + np.cumsum(X[:, 0]) + np.arange(600) ** 2]
    y = X[:, 1] + 1e-2 * y
    fits = gramfit.fit_rolling(X, y, window, standard_errors=True, backend=backend)
    for row in (269, 405, 599):
        assert_window(fits, row, X, y, errors=True)


def test_only_the_long_windows_that_need_double_double_are_solved_again(backend):
    X, y = make_sample(2400)
    X[1400:1800, 1] = X[1400:1800, 0] + 1e-7 * X[1400:1800, 1]
    X[:350, 1] = 3.0
    fits = gramfit.fit_rolling(X, y, 300, backend=backend)
    assert_unfitted(fits, slice(299, 350), "redundant column")
    assert fits.ok[350:].all()
    for row in (350, 1699, 1799, 1800):
        assert_window(fits, row, X, y)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(1, 6), st.booleans(), st.sampled_from([0.0, 0.3]))
def test_random_options_meet_the_error_bound(backend, seed, columns, intercept, ridge):
    rng = np.random.default_rng(seed)
    window = int(rng.integers(columns + 4, 16))
    X, y = make_sample(60, columns, seed)
    X = ((X + 10.0 ** rng.integers(0, 4)) * 10.0 ** rng.integers(-2, 3)).astype(
        np.float32 if seed % 2 else np.float64, order="F" if seed % 3 else "C"
    )
    weights = rng.lognormal(0, 2, 60) * (np.arange(60) % 7 != 0)
    options = {"intercept": intercept, "ridge": ridge}
    fits = gramfit.fit_rolling(
        X, y, window, weights=weights, standard_errors=not ridge, backend=backend, **options
    )
    assert_unfitted(fits, slice(window - 1), "too few rows")
    assert_window(fits, int(rng.integers(window, 60)), X, y, weights, errors=not ridge, **options)


def test_when_fits_start(backend):
    X, y = make_sample(10)

    def find_first_fit(window, **options):
        fits = gramfit.fit_rolling(X, y, window, backend=backend, **options)
        assert len(fits) == 10
        assert set(fits.status[~fits.ok]) <= {"too few rows"}
        return int(fits.ok.argmax()) if fits.ok.any() else None

    assert find_first_fit(6) == 5
    assert find_first_fit(6, min_rows=4) == 3
    assert find_first_fit(6, min_rows=1) == 2
    assert find_first_fit(None) == 2
    assert find_first_fit(None, min_rows=8) == 7
    assert find_first_fit(10) == 9
    assert find_first_fit(10**30) is None
    assert find_first_fit(10**30, min_rows=5) == 4
    assert find_first_fit(1, ridge=1.0) == 0


def test_dropped_rows_keep_their_position_in_the_window(backend):
    X, y = make_sample(40)
    y[[15, 16]] = np.nan
    fits = gramfit.fit_rolling(X, y, 10, missing="drop", backend=backend)
    for row in (15, 20, 25, 26):
        assert_window(fits, row, X, y, np.isfinite(y) * 1.0)
    strict = gramfit.fit_rolling(X, y, 10, min_rows=9, missing="drop", backend=backend)
    assert np.flatnonzero(~strict.ok).tolist() == [*range(8), *range(16, 25)]


def test_a_frame_in_and_out(backend):
    pandas = pytest.importorskip("pandas")
    X, y = make_sample(30)
    weights = 1.0 + np.arange(30) % 3
    frame = pandas.DataFrame({"a": X[:, 0], "y": y, "w": weights, "b": X[:, 1]})
    frame.index = pandas.date_range("2024-01-01", periods=30)
    fits = gramfit.fit_rolling(frame, "y", 10, weights="w", backend=backend)
    assert_window(fits, 17, X, y, weights)
    table = fits.to_frame()
    assert list(table.columns) == ["intercept", "a", "b", "r2", "n_rows", "status"]
    np.testing.assert_array_equal(table[["a", "b"]], fits.coef)
    assert table.index.equals(frame.index)
    assert repr(fits).startswith("Fits of 30 windows of 10 rows")


@pytest.mark.parametrize("window", [40, 5000, None])
def test_the_thread_count_changes_no_bit(backend, window):
    X, y = make_sample(100_000, 4)
    X[9000:9100, 3] = X[9000:9100, 0] + 1e-6 * X[9000:9100, 3]
    one, three = (gramfit.fit_rolling(X, y, window, backend=backend, threads=t) for t in (1, 3))
    assert_same_bits(one, three)
    for row in (9099, 99_999):
        rows = slice(row + 1 - (window or row + 1), row + 1)
        single = gramfit.fit(X[rows], y[rows], backend="numpy")
        np.testing.assert_allclose(one.coef[row], single.coef, rtol=2e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be at least 1"),
        ({"window": 2.5}, "window must be an integer"),
        ({"window": 2}, "too short for 3 coefficients"),
        ({"window": 5, "min_rows": 6}, "at most window=5"),
    ],
)
def test_invalid_windows_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gramfit.fit_rolling(*make_sample(10), **options)
