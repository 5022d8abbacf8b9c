"""Saved moments, and saved fits that were solved from moments, load as Moments."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import exact
import gramfit
from gramfit import Moments
from in_memory import assert_same_errors, assert_same_fit, make_drifting_data, make_house_frame

FORMAT_1_FIT = Path(__file__).parents[1] / "data" / "fit-from-moments-format-1.json"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "moments.json"


def test_a_round_trip_keeps_every_bit(backend, path):
    order = pd.CategoricalDtype(["Rome", "Nice", "Agen", "Paris", "Lyon"])
    frame = make_house_frame().astype({"city": order}).assign(w=np.arange(120) % 5)
    frame.loc[3, "area"] = np.nan
    options = {"degree": 2, "interactions": False, "missing": "drop", "backend": backend}
    first, second = (Moments.of(part, "price", "w", **options) for part in (frame[:60], frame[60:]))
    first.save(path)
    loaded = Moments.load(path)
    assert (repr(loaded), loaded.n_dropped) == (repr(first), 1)
    fit, expected = (loaded + second).solve(backend=backend), (first + second).solve()
    assert (fit.schema, fit.options, fit.backend) == (expected.schema, expected.options, backend)
    assert (fit.theta == expected.theta).all()
    assert fit.n_dropped == 1


def test_arrays_and_moments_without_rows(path):
    X, y, w = make_drifting_data()
    Y = np.column_stack([y, y * y])
    with pytest.raises(ValueError, match="batch 0") as caught:
        gramfit.fit_batches([(X * np.nan, Y)])
    for empty in (caught.value.moments, Moments.of(X, Y, 0 * w)):
        empty.save(path)
        (Moments.load(path) + Moments.of(X, Y, w)).save(path)
        assert_same_errors(Moments.load(path).solve(), gramfit.fit(X, Y, weights=w))


def test_float32_columns_keep_their_rank(path):
    k = np.arange(1000.0)
    X = np.column_stack([1.7e9 + 1.2 * k, np.sin(k)]).astype(np.float32)
    Moments.of(X, k).save(path)
    assert_same_fit(Moments.load(path).solve(), gramfit.fit(X.astype(float), k))


def test_float32_columns_with_new_levels(path):
    k = np.arange(1000)
    time = (1.7e9 + 1.2 * k).astype(np.float32)
    frame = pd.DataFrame({"time": time, "city": np.array(list("cba"))[k // 400], "y": k % 7 + k})
    expected = gramfit.fit(frame.astype({"time": float}), "y")
    first, second = Moments.of(frame[:900], "y"), Moments.of(frame[900:], "y")
    assert_same_fit((second + first).solve(), expected)
    for saved in (first, first.solve()):
        saved.save(path)
        assert_same_fit((Moments.load(path) + second).solve(), expected)


def test_a_format_1_fit_loads_as_moments():
    k = np.arange(40)  # the file holds rows 0 to 23
    city = np.where(k > 35, "Agen", np.array(["Lyon", "Nice", "Paris"])[k % 3])
    frame = pd.DataFrame(
        {"x": k**2 % 7 + k / 4, "city": city, "w": 1.0 + k % 4, "y": k**3 % 11 + k / 2}
    )
    fit = (Moments.load(FORMAT_1_FIT) + Moments.of(frame[24:], "y", "w")).solve()
    X = np.column_stack([frame.x, *(city == level for level in ("Lyon", "Nice", "Paris"))])
    expected = exact.solve_least_squares(X, frame.y.to_numpy(), frame.w.to_numpy())
    exact.assert_within_error_bound(fit.intercept, fit.coef, expected)


@pytest.mark.filterwarnings("ignore::gramfit.RankWarning")
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("degree", "interactions"), [(1, True), (2, True), (3, False)])
def test_a_saved_fit_regains_its_baselines(path, intercept, degree, interactions):
    frame = make_house_frame().assign(
        side=["north", "south"] * 60, kind=["flat"] * 90 + ["barn"] * 30
    )
    terms = {"degree": degree, "interactions": interactions}
    gramfit.fit_batches([frame[:70]], target="price", intercept=intercept, **terms).save(path)
    total = Moments.load(path) + Moments.of(frame[70:], "price", **terms)
    options = {"intercept": not intercept, "redundant": "drop"}
    assert_same_fit(total.solve(**options), gramfit.fit(frame, "price", **options, **terms))


def test_invalid_files_are_refused(path):
    X, y, _ = make_drifting_data()
    Moments.of(X, y).save(path)
    with pytest.raises(ValueError, match=r"saved moments.*Moments\.load"):
        gramfit.load(path)
    content = json.loads(path.read_text())
    for data, message in [
        (path.read_bytes()[:-40], "not valid JSON"),
        (pickle.dumps(Moments.of(X, y)), "not valid JSON"),
        (json.dumps(content | {"n_read": 1}).encode(), "checksum does not match"),
        (json.dumps(content | {"format": 99}).encode(), "upgrade gramfit"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=message):
            Moments.load(path)
    gramfit.fit(*np.random.default_rng(0).normal(size=(2, 50_000))).save(path)
    with pytest.raises(ValueError, match="not solved from double-double moments"):
        Moments.load(path)
