"""Predictions, summaries and saved files of fits with absorbed effects."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gramfit
from gramfit.results.serialization import compute_checksum


@pytest.fixture(scope="module")
def frame():
    """Workers a to d are at firms 0 and 1, and e to h at firms 2 and 3."""
    k = np.arange(48)
    columns = {"x": k**2 % 7.0, "y": k**3 % 11.0, "worker": np.repeat(list("abcdefgh"), 6)}
    day = np.datetime64("2020-01-01") + k % 3
    return pd.DataFrame(columns | {"firm": 2 * (k // 24) + k % 2, "day": day})


@pytest.fixture(scope="module")
def fit(frame):
    return gramfit.fit(frame, "y", absorb=["worker", "firm", "day"], cov="HC1")


def test_labels_match_by_value_across_libraries_and_dtypes(frame, fit):
    expected = fit.predict(frame)
    dummies = pd.get_dummies(
        frame.drop(columns="y"), columns=["worker", "firm", "day"], dtype=float
    )
    assert_allclose(expected, dummies @ np.linalg.lstsq(dummies, frame.y)[0], atol=1e-10)
    other = frame.astype({"firm": float, "worker": "category", "day": "datetime64[ns]"})
    assert_array_equal(fit.predict(other), expected)
    assert_array_equal(fit.predict(pl.from_pandas(other)), expected)
    labels = [frame[name].to_numpy() for name in ("worker", "firm", "day")]
    assert_array_equal(fit.predict(frame[["x"]].to_numpy(), absorb=labels), expected)
    assert_array_equal(
        fit.predict(frame.drop(columns="firm"), absorb={"firm": labels[1]}), expected
    )
    assert fit.predict(frame[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"worker": ["a", "z"]}, "unseen level 'z' in row 1, column 'worker'"),
        ({"firm": [0, 2]}, "levels of 'worker' and 'firm' that no training rows connect in row 1"),
    ],
)
def test_a_row_whose_effects_are_unknown_is_refused_or_nan(frame, fit, change, message):
    rows = frame[:2].assign(**change)
    with pytest.raises(ValueError, match=message):
        fit.predict(rows)
    assert_array_equal(fit.predict(rows, unseen="nan"), [fit.predict(frame)[0], np.nan])


def test_predictions_need_the_labels(frame, fit):
    with pytest.raises(ValueError, match="predict needs their labels"):
        fit.predict(frame[["x"]].to_numpy())
    with pytest.raises((KeyError, ValueError), match="firm"):
        fit.predict(frame.drop(columns="firm"))
    with pytest.raises(ValueError, match="the fit absorbed 'worker', 'firm', 'day'"):
        fit.predict(frame, absorb=[frame.firm.to_numpy()])
    with pytest.raises(ValueError, match="no absorbed effects"):
        gramfit.fit(frame.x, frame.y).predict(frame.x, absorb=frame.firm)


def test_single_rows_and_short_lists_of_labels(frame, fit):
    expected = fit.predict(frame)[7]
    for row in (frame.iloc[7], frame.iloc[7].to_dict(), [frame.iloc[7].to_dict()]):
        assert_allclose(fit.predict(row), expected, rtol=1e-14)
    one_way = gramfit.fit(frame.x.to_numpy(), frame.y, absorb=frame.worker.tolist())
    values = one_way.fixed_effects["effect0"]
    assert_allclose(one_way.predict([0, 0], absorb=["b", "a"]), [values["b"], values["a"]])


def test_integers_name_the_columns_of_a_frame(frame):
    numbered = pd.DataFrame(frame[["x", "y", "firm", "worker"]].to_numpy()).infer_objects()
    fit = gramfit.fit(numbered, 1, absorb=[2, 3])
    expected = gramfit.fit(frame.x, frame.y, absorb=frame[["firm", "worker"]]).predict(frame)
    assert_array_equal(fit.predict(numbered), expected)


def test_python_dates_survive_saving(frame, tmp_path):
    frame = frame[["x", "y"]].assign(day=frame.day.dt.date)
    fit = gramfit.fit(frame, "y", absorb="day")
    fit.save(tmp_path / "fit.json")
    assert_array_equal(gramfit.load(tmp_path / "fit.json").predict(frame), fit.predict(frame))


def test_intervals_are_refused(frame, fit):
    with pytest.raises(ValueError, match="absorbed effects"):
        fit.interval(frame)


def test_the_summary_lists_the_effects(fit):
    text = " ".join(repr(fit.summary()).split())
    assert "Absorbed effects: worker (8 levels), firm (4 levels), day (3 levels)." in text
    assert "intercept" not in text
    assert "uncentered" not in text + repr(fit)
    assert fit.is_r2_centered


@pytest.mark.parametrize("absorb", [["worker", "firm", "day"], [("worker", "day"), "firm"]])
@pytest.mark.parametrize("options", [{}, {"cov": "HC1"}, {"clusters": "worker"}, {"ridge": 2.0}])
def test_a_fit_survives_saving_and_pickling(frame, absorb, options, tmp_path):
    fit = gramfit.fit(frame[["x", "y", "worker", "firm", "day"]], "y", absorb=absorb, **options)
    fit.save(tmp_path / "fit.json")
    for copy in (gramfit.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert_array_equal(copy.predict(frame), fit.predict(frame))
        assert_array_equal(copy.summary().p_value, fit.summary().p_value)
        assert repr(copy.summary()) == repr(fit.summary())
        assert copy.fixed_effects == fit.fixed_effects


@pytest.mark.parametrize("dtype", ["O", "no such type", "<i4"])
def test_a_damaged_file_is_refused(fit, dtype, tmp_path):
    fit.save(path := tmp_path / "fit.json")
    content = json.loads(path.read_text())
    content["sections"]["effects"]["effects"][1]["columns"][0]["dtype"] = dtype
    path.write_text(json.dumps(content | {"sha256": compute_checksum(content)}))
    with pytest.raises(ValueError, match="effects"):
        gramfit.load(path)
