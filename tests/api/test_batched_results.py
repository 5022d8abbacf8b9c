"""Predictions, t values and absent levels of group and rolling fits."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gramfit
from exact_batched import assert_fit, assert_unfitted


def make_frame():
    """Group 0 has every color, 1 lacks the last, 2 the baseline, and 3 has only one."""
    rng = np.random.default_rng(0)
    colors = [*"abc" * 8, *"ab" * 12, *"bc" * 12, *"c" * 24]
    frame = pd.DataFrame({"key": np.arange(96) // 24, "color": colors, "x": rng.normal(size=96)})
    return frame.assign(y=frame.x + frame.color.map({"a": 1, "b": 3, "c": 7}) + rng.normal(size=96))


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("kind", ["groups", "windows", "times"])
@pytest.mark.parametrize(
    ("formula", "unidentified"),
    [
        (
            "y ~ x + color",
            ["", "color[c]", "intercept color[b] color[c]", "intercept color[b] color[c]"],
        ),
        ("y ~ 0 + x + color", ["", "color[c]", "color[a]", "color[a] color[b]"]),
        ("y ~ x * color", ["", "color[c] x:color[c]", "all", "all"]),
    ],
)
def test_only_unidentified_coefficients_are_nan(backend, kind, formula, unidentified, offset):
    frame = make_frame()
    frame["x"] += offset
    options = {"standard_errors": True, "backend": backend}
    if kind == "groups":
        fits, indices = gramfit.fit_groups(frame, formula, "key", **options), range(4)
        predictions = fits.predict(frame)
    elif kind == "times":
        fits, indices = (
            gramfit.fit_rolling(frame, formula, 1, time="key", **options),
            [3, 27, 51, 75],
        )
        predictions = fits.predict(frame, lag=0)
    else:
        fits, indices = gramfit.fit_rolling(frame, formula, 24, **options), [23, 47, 71, 95]
        predictions = fits.predict(frame, lag=0)
    has_intercept = "0 +" not in formula
    names = ["intercept"] * has_intercept + list(fits.names)
    assert fits.status[indices].tolist() == ["ok"] + ["absent level"] * 3
    for key, index in enumerate(indices):
        rows = frame[frame.key == key]
        single = gramfit.fit(rows, formula if key < 3 else "y ~ x", backend="numpy")
        summary = single.summary()
        estimates = np.r_[[fits.intercept[index]] * has_intercept, fits.coef[index]]
        expected_nan = names if unidentified[key] == "all" else unidentified[key].split()
        assert np.array(names)[np.isnan(estimates)].tolist() == expected_nan
        assert np.array(names)[np.isnan(fits.std_error[index])].tolist() == expected_nan
        for name in set(names) & set(summary.names) - set(expected_nan):
            actual, expected = names.index(name), summary.names.index(name)
            assert estimates[actual] == pytest.approx(summary.estimate[expected], rel=1e-9)
            assert fits.t[index, actual] == pytest.approx(summary.t[expected], rel=1e-8)
        assert fits.n_rows[index] == 24
        assert fits.r2[index] == pytest.approx(single.r2, rel=1e-9)
        assert fits.residual_sd[index] == pytest.approx(single.residual_sd, rel=1e-8)
        assert predictions[rows.index[-1]] == pytest.approx(single.predict(rows)[-1], abs=1e-5)


def test_a_row_with_a_level_that_its_group_lacks_is_predicted_as_nan():
    fits = gramfit.fit_groups(make_frame(), "y", "key")
    new = pd.DataFrame({"key": np.arange(12) // 3, "color": [*"abc" * 4], "x": 0.5})
    assert np.flatnonzero(np.isnan(fits.predict(new))).tolist() == [5, 6, 9, 10]
    assert "1 ok, 3 absent level" in repr(fits)


def test_absent_levels_need_no_rows_and_hide_no_other_status(backend):
    frame = make_frame().assign(w=1.0)
    frame.loc[(frame.key == 0) & (frame.color == "b"), "w"] = 0
    frame.loc[frame.key == 1, "x"] = 2.0
    frame.loc[50, "x"] = np.nan
    fits = gramfit.fit_groups(frame[:74], "y", "key", weights="w", backend=backend)
    assert fits.status[[0, 3]].tolist() == ["absent level"] * 2
    assert fits.n_rows.tolist() == [16, 24, 24, 2]
    assert_unfitted(fits, 1, "redundant column")
    assert_unfitted(fits, 2, "missing or non-finite value")
    strict = gramfit.fit_groups(frame[:74], "y", "key", weights="w", min_rows=17, backend=backend)
    assert_unfitted(strict, [0, 3], "too few rows")


def test_a_relation_to_rounding_is_verified_without_the_absent_levels(backend):
    k = np.arange(200.0)
    celsius = 20 + 7 * np.sin(k)
    columns = np.r_[np.c_[1.7e9 + 6 * k, celsius], np.c_[celsius, celsius + 273.15]]
    frame = pd.DataFrame(columns.astype(np.float32), columns=["u", "v"])
    frame = frame.assign(color=[*"ab" * 100, *"bc" * 100], y=np.cos(np.arange(400)))
    fits = gramfit.fit_groups(frame, "y", np.arange(400) // 200, backend=backend)
    assert fits.status.tolist() == ["absent level", "redundant column"]


def test_group_predictions_match_keys_by_value():
    frame = make_frame().drop(columns="color").assign(half=["p", "q"] * 48)
    fits = pickle.loads(pickle.dumps(gramfit.fit_groups(frame, "y", ["key", "half"])))
    new = frame.sample(30, random_state=0).astype({"key": float})
    index = (2 * new.key + (new.half == "q")).astype(int)
    expected = fits.intercept[index] + fits.coef[index, 0] * new.x
    for arguments in [
        (new,),
        (pl.from_pandas(new), ["half", "key"]),
        (new.x.values, [new.key.values, new.half.values]),
    ]:
        np.testing.assert_allclose(fits.predict(*arguments), expected)
    assert fits.predict({"x": 0.0, "key": 3, "half": "p"}).tolist() == [fits.intercept[6]]


def test_unseen_keys_and_missing_values_in_group_predictions():
    frame = make_frame()
    fits = gramfit.fit_groups(frame.x, frame.y, frame.key)
    x, keys = np.array([1, 1, np.nan, 1, np.inf]), [0, None, 1, 9, 2]
    assert np.isnan(fits.predict(x, keys, unseen="nan")).tolist() == [False, True, True, True, True]
    for groups, message in [
        (keys, "key without a fit in row 3"),
        ([*"abcde"], "cannot be matched"),
        (keys[1:], "X has 5 rows, but groups has 4"),
        (np.zeros((5, 2)), "2 key columns, but the fits have 1"),
        (None, "groups is missing"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fits.predict(x, groups)
    with pytest.raises(ValueError, match="X has NaN"):
        gramfit.fit_groups(frame.x, frame.y, frame.key, missing="raise").predict(x, [0] * 5)


@pytest.mark.parametrize("lag", [0, 1, 3, 10**30])
@pytest.mark.parametrize("is_timed", [False, True])
def test_rolling_predictions_come_from_earlier_rows_of_the_same_group(lag, is_timed):
    rng = np.random.default_rng(1)
    (x, y), keys = rng.normal(size=(2, 120)), rng.integers(0, 3, 120)
    times = rng.integers(0, 15, 120) if is_timed else np.arange(120)
    fits = gramfit.fit_rolling(x, y, groups=keys, time=times if is_timed else None)
    expected = np.full(120, np.nan)
    for row in range(120):
        earlier = np.unique(times[(keys == keys[row]) & (times <= times[row])])[::-1]
        if lag < len(earlier) and (rows := (keys == keys[row]) & (times <= earlier[lag])).sum() > 1:
            expected[row] = np.polyval(np.polyfit(x[rows], y[rows], 1), x[row])
    np.testing.assert_allclose(fits.predict(x, lag), expected, rtol=1e-8)


def test_rolling_predictions_need_the_rows_of_the_fits():
    frame = make_frame()
    frame.loc[95, "y"] = np.nan
    fits = gramfit.fit_rolling(frame, "y ~ x", 10)
    assert fits.predict(frame)[95] == fits.intercept[94] + fits.coef[94, 0] * frame.x[95]
    for arguments, message in [
        ((frame[1:],), "95 rows, but there are 96 fits"),
        ((frame[::-1],), "another index"),
        ((frame, -1), "lag must be at least 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            fits.predict(*arguments)
    with pytest.raises(AttributeError, match="t was not computed"):
        _ = fits.t


def test_uint64_values_above_the_range_of_int64(backend):
    k = np.arange(12, dtype=np.uint64)
    X, y = (np.uint64(2**63 + 5) + k**2)[:, None], np.uint64(2**64 - 100) + k % np.uint64(5)
    options = {"weights": np.uint64(2**63) * (k > 0), "backend": backend}
    weights = options["weights"].astype(float)
    assert_fit(gramfit.fit_groups(X, y, np.zeros(12), **options), 0, X, y, weights)
    assert_fit(gramfit.fit_rolling(X, y, 12, **options), 11, X, y, weights)
    assert_fit(
        gramfit.fit_groups(pd.DataFrame({"x": X[:, 0], "y": y}), "y", k * 0, backend=backend),
        0,
        X,
        y,
    )
