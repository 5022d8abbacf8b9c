"""Rolling fits by group, in time and with a half-life."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gramfit
from exact_batched import assert_fit, assert_same_bits, assert_unfitted


def make_sample(n_rows, columns=1, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, columns))
    return X, 1 + X @ np.arange(1, columns + 1) + rng.normal(size=n_rows)


def find_window(row, keys, times, window, halflife):
    """Return the rows of one window and their decay, from the definition."""
    rows = np.flatnonzero(keys == keys[row])
    ages = (
        np.searchsorted(rows, row) - np.arange(len(rows))
        if times is None
        else times[row] - times[rows]
    )
    is_inside = (ages >= 0) & (ages < (window or np.inf))
    return rows[is_inside], 0.5 ** (ages[is_inside] / (halflife or np.inf))


@pytest.mark.parametrize("seed", range(48))
def test_every_window_has_the_rows_and_weights_of_its_definition(backend, seed):
    rng, n_rows = np.random.default_rng(seed), 1300
    window = [None, 9, 256, 420][seed % 4]
    halflife = [None, 7.5, 300][seed // 4 % 3]
    keys = rng.choice(4, n_rows, p=[0.6, 0.3, 0.097, 0.003]) * (seed // 12 % 2)
    keys = -np.sort(keys) if seed % 5 == 0 else keys
    times = None
    if seed >= 24:  # ties, bursts and gaps
        steps = rng.choice([0, 1, 2, 60], n_rows, p=[0.5, 0.4, 0.097, 0.003])
        steps[500:830] = 0
        times = steps.cumsum() - 300
        times = rng.permutation(times) if seed % 3 == 0 else times
        times = times * 1.0 if seed % 7 < 3 else times
    x, other, y = rng.integers(-1000, 1000, (3, n_rows))
    weights = rng.integers(0, 4, n_rows)
    X = np.c_[x, other + x * 2**24 * (rng.random() < 0.3)]  # some need double-double
    options = {"time": times, "halflife": halflife, "weights": weights, "backend": backend}
    fits = gramfit.fit_rolling(X, y, window, groups=keys, min_rows=5, **options)
    design = np.c_[np.ones(n_rows), x, other]
    for row in rng.choice(n_rows, 150, replace=False):
        rows, decay = find_window(row, keys, times, window, halflife)
        assert fits.n_rows[row] == np.count_nonzero(weights[rows])
        assert fits.ok[row] == (fits.n_rows[row] >= 5)
        if fits.ok[row]:
            root = np.sqrt(decay * weights[rows])
            theta = np.linalg.lstsq(design[rows] * root[:, None], y[rows] * root)[0]
            assert fits.coef[row, 1] == pytest.approx(theta[2], abs=1e-10)
            assert fits.intercept[row] == pytest.approx(theta[0], abs=1e-7)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize("window", [1, 4, 90, 10**6])
def test_time_windows_have_the_right_row_count_in_groups_of_any_size(backend, window, dtype):
    keys = np.repeat(np.arange(12), [*range(1, 12), 700])
    steps = np.random.default_rng(0).choice([0, 1, 3, 80], len(keys), p=[0.3, 0.4, 0.28, 0.02])
    times = (steps.cumsum() - 500).astype(dtype)
    X, y = make_sample(len(keys))
    fits = gramfit.fit_rolling(X, y, window, groups=keys, time=times, backend=backend)
    expected = [len(find_window(row, keys, times, window, None)[0]) for row in range(len(keys))]
    assert fits.n_rows.tolist() == expected


def test_integer_and_float_times_give_the_same_decay(backend):
    X, y = make_sample(600)
    times = np.random.default_rng(0).integers(0, 20, 600).cumsum() - 900
    actual, expected = (
        gramfit.fit_rolling(X, y, halflife=33, time=values, backend=backend)
        for values in (times, times * 1.0)
    )
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("window", [5, 300, None])
def test_interleaved_groups_equal_separate_calls(backend, window):
    X, y = make_sample(2100, 2)
    keys = np.array(["c", "a", "b"] * 700)
    fits = gramfit.fit_rolling(X, y, window, groups=keys, backend=backend)
    for key in "abc":
        single = gramfit.fit_rolling(X[keys == key], y[keys == key], window, backend=backend)
        np.testing.assert_allclose(fits.coef[keys == key], single.coef, rtol=1e-10)
        assert fits.status[keys == key].tolist() == single.status.tolist()


@pytest.mark.parametrize("spike", [1e9, 1e100])
@pytest.mark.parametrize(("window", "halflife"), [(40, None), (290, None), (None, 4), (290, 16)])
def test_fits_beside_a_spike_and_a_gap_meet_the_error_bound(backend, window, halflife, spike):
    X, y = make_sample(420)
    X += 1e6
    X[60, 0] = spike
    times, keys = 1_700_000_000 + np.arange(420), np.zeros(420)
    times[380:] += 200
    options = {"time": times, "halflife": halflife, "standard_errors": True, "backend": backend}
    fits = gramfit.fit_rolling(X, y, window, **options)
    for row in (59, 60, 61, 100, 350, 383, 419):
        rows, decay = find_window(row, keys, times, window, halflife)
        assert_fit(fits, row, X[rows], y[rows], decay, errors=True)


@pytest.mark.parametrize("options", [{"ridge": 3.0}, {"intercept": False}])
def test_the_newest_row_has_its_own_weight(backend, options):
    (X, y), weights = make_sample(300, 2), 1.0 + np.arange(300) % 3
    fits = gramfit.fit_rolling(X, y, 280, halflife=9, weights=weights, backend=backend, **options)
    rows, decay = find_window(295, np.zeros(300), None, 280, 9)
    assert_fit(fits, 295, X[rows], y[rows], decay * weights[rows], **options)


def test_a_half_life_does_not_underflow_on_a_long_series(backend):
    X, y = make_sample(20_000)
    X[100, 0] = 1e100
    fits = gramfit.fit_rolling(X, y, halflife=1, backend=backend)
    assert fits.ok[1:].all() and fits.n_rows[-1] == 20_000
    for row in (1500, 19_999):
        rows = slice(row - 99, row + 1)
        single = gramfit.fit(X[rows], y[rows], weights=0.5 ** np.arange(100)[::-1])
        np.testing.assert_allclose(fits.coef[row], single.coef, rtol=1e-10)


@pytest.mark.parametrize("gap", [300, 1000, 1050, 10**9])
def test_a_long_gap_gives_the_right_fit_or_a_status(backend, gap):
    X, y = make_sample(30)
    times = np.arange(30) + gap * (np.arange(30) >= 20)
    fits = gramfit.fit_rolling(X, y, time=times, halflife=1, backend=backend)
    if gap == 300:
        assert_fit(fits, 20, X[:21], y[:21], 0.5 ** (times[20] - times[:21]))
    else:
        assert_unfitted(fits, 20, "redundant column")
    single = gramfit.fit(X[20:], y[20:], weights=0.5 ** np.arange(10)[::-1])
    np.testing.assert_allclose(fits.coef[29], single.coef, rtol=1e-10)


def test_an_outlier_beyond_the_range_of_a_half_life_is_refused(backend):
    X, y = make_sample(30)
    assert gramfit.fit_rolling(X * 1e200, y, halflife=2, backend=backend).ok[1:].all()
    y[4] = -1e300
    with pytest.raises(ValueError, match=r"y has the value -1e\+300 in row 4"):
        gramfit.fit_rolling(X, y, halflife=2, backend=backend)


def test_windows_of_distinct_dates_match_pandas():
    X, y = make_sample(200)
    frame = pd.DataFrame({"x": X[:, 0], "y": y}, index=pd.bdate_range("2024-01-01", periods=200))
    fits = gramfit.fit_rolling(frame, "y", "14D", time=frame.index)
    windows = frame.x.rolling("14D")
    assert fits.n_rows.tolist() == windows.count().tolist()
    np.testing.assert_allclose(fits.coef[:, 0], windows.cov(frame.y) / windows.var(), rtol=1e-9)
    fits = gramfit.fit_rolling(frame, "y", halflife=10)
    windows = frame.x.ewm(halflife=10)
    np.testing.assert_allclose(fits.coef[:, 0], windows.cov(frame.y) / windows.var(), rtol=1e-9)


DAYS = np.datetime64("2024-03-20") + np.arange(30) ** 2 // 20


@pytest.mark.parametrize(
    ("times", "window"),
    [
        (DAYS, "1W"),
        (DAYS, "6.5d"),
        (DAYS.astype("M8[ns]"), np.timedelta64(168, "h")),
        (DAYS.tolist(), datetime.timedelta(days=7)),
        (DAYS - DAYS[0], pd.Timedelta(days=6, nanoseconds=1)),
        (pd.Series(DAYS).dt.tz_localize("UTC").dt.tz_convert("Europe/Paris"), "10080min"),
        (pd.Series(DAYS.tolist()), "7D"),
        (pl.Series(DAYS), "7D"),
        (pa.array(DAYS), "7D"),
        (DAYS.astype(int).astype("M8[M]"), np.timedelta64(7, "M")),
        (DAYS.astype(np.int32), 6.01),
        (DAYS.astype(np.uint64) + np.uint64(2**63 - 19_810), 7),
        ((DAYS - DAYS[20]).astype(int) * 2**58, 7 * 2**58),
        (DAYS.astype(int) / 4, 1.75),
    ],
)
def test_types_of_times_and_durations(backend, times, window):
    X, y = make_sample(30)
    expected = gramfit.fit_rolling(X, y, 7, time=DAYS.astype(int), backend=backend)
    assert_same_bits(gramfit.fit_rolling(X, y, window, time=times, backend=backend), expected)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_columns_by_name_with_missing_keys_and_times(backend, convert):
    X, y = make_sample(60)
    frame = pd.DataFrame({"firm": ["a", "b"] * 30, "day": DAYS.repeat(2), "x": X[:, 0], "y": y})
    frame.loc[10, "firm"], frame.loc[21, "day"], frame.loc[30, "x"] = None, pd.NaT, np.nan
    options = {"groups": "firm", "time": "day", "halflife": "3D", "backend": backend}
    expected = gramfit.fit_rolling(frame.dropna(), "y", "9D", **options)
    for target in ("y", "y ~ x", "y ~ ."):
        fits = gramfit.fit_rolling(convert(frame), target, "9D", missing="drop", **options)
        assert fits.names == ("x",)
        assert_unfitted(fits, [10, 21], "missing or non-finite value")
        np.testing.assert_allclose(fits.coef[frame.dropna().index], expected.coef, rtol=1e-10)
    assert repr(fits).startswith("Fits of 60 windows of 9D in 2 groups, half-life 3D (")
    with pytest.raises(ValueError, match="groups has NaN or a missing value in row 10"):
        gramfit.fit_rolling(convert(frame), "y", "9D", **options)
    with pytest.raises(ValueError, match="time has NaN or a missing value in row 10"):
        gramfit.fit_rolling(convert(frame[11:]), "y ~ x", "9D", **options)


def test_a_missing_value_flags_only_the_windows_of_its_group(backend):
    X, y = make_sample(40)
    y[20] = np.nan
    fits = gramfit.fit_rolling(X, y, 4, groups=np.arange(40) % 2, halflife=2, backend=backend)
    assert np.flatnonzero(~fits.ok).tolist() == [*range(6), 20, 22, 24, 26]


def test_the_thread_count_changes_no_bit_of_a_panel(backend):
    X, y = make_sample(12_000, 12)
    options = {"groups": np.arange(12_000) % 7, "time": np.arange(12_000) // 9, "halflife": 99}
    one, three = (
        gramfit.fit_rolling(X, y, 400, backend=backend, threads=t, **options) for t in (1, 3)
    )
    assert_same_bits(one, three)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "7D"}, "also pass time="),
        ({"halflife": 0}, "halflife must be finite and above 0"),
        ({"window": 7, "time": DAYS}, "window must be a timedelta or text"),
        ({"window": "1M", "time": DAYS}, "The units are W, D"),
        ({"window": np.timedelta64(1, "M"), "time": DAYS}, "no fixed length"),
        ({"halflife": "0D", "time": DAYS}, "halflife must be a positive duration"),
        ({"window": np.timedelta64("NaT", "D"), "time": DAYS}, "must be a positive duration"),
        ({"window": "7D", "time": np.arange(30)}, "window must be a number"),
        ({"time": DAYS.astype(str)}, "Convert text to dates"),
        ({"time": pd.Series(DAYS.astype(str))}, "Convert text to dates"),
        ({"time": np.r_[:29, np.inf]}, "time has infinity in row 29"),
        ({"time": DAYS[1:]}, "X has 30 rows, but time has 29"),
        ({"time": [None] * 30, "missing": "drop"}, "the time is missing in all 30"),
    ],
)
def test_invalid_times_and_durations_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gramfit.fit_rolling(*make_sample(30), **options)
