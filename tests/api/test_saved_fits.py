import copy
import dataclasses
import json
import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gramfit
from gramfit.core.double_double import DoubleDouble
from gramfit.results.serialization import compute_checksum

FORMAT_1 = Path(__file__).parents[1] / "data" / "fit-format-1.json"
k = np.arange(40)
FRAME = pd.DataFrame(
    {
        "área": 1e3 + 1.5 * (k * k % 17),
        "city": np.array(["Rome", "Lyon", '"Paris"\n'])[k % 3],
        "rooms": pd.Categorical(k % 2 + 1),
        "price": 100.25 + k**3 % 29,
    }
)
WEIGHTS = 1.0 + k % 4
X, y = np.random.default_rng(0).normal(size=(40, 60)) + 7, FRAME["price"].to_numpy()
DESCENT = gramfit.GradientDescent(learning_rate=0.1, scaling="range", start=[1, 2, 3])
CASES = {
    "frame": (FRAME, "price", {"weights": WEIGHTS}),
    "no intercept": (FRAME, "price", {"intercept": False, "missing": "drop"}),
    "targets": (FRAME, ["price", "área"], {"cov": "HC3"}),
    "clusters": (FRAME, "price", {"clusters": k % 7}),
    "leverage 1": (np.c_[X[:, 0], k == 3], y, {"cov": "HC2"}),
    "polynomial": (X[:, :2], X[:, 2:5], {"degree": 3}),
    "ridge": (X, y, {"ridge": 2.0, "threads": 1}),
    "redundant": (X[:, [0, 1, 0]], y, {}),
    "wide": (np.tile(X, 3) ** np.repeat([1, 2, 3], 60), y, {}),
    "positive": (X[:, :5], y, {"positive": True}),
    "descent": (X[:, :2], y, {"solver": DESCENT}),
    "descent, targets": (X[:, :2], X[:, 2:4], {"solver": "gd", "intercept": False}),
    "cg": (X[:, :5], y, {"solver": "cg"}),
    "infinite cost": (X[:, :2], y * 1e200, {}),
}


def format_1_fit():
    return gramfit.fit(FRAME, "price", weights=WEIGHTS, cov="HC1", backend="numpy")


def assert_identical(actual, expected):
    """Field by field, so that a field which the format forgets fails here."""
    if dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            assert_identical(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, DoubleDouble):
        assert_identical((actual.hi, actual.lo), (expected.hi, expected.lo))
    elif isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def reject_constant(constant):
    raise AssertionError(f"{constant} is not JSON")


@pytest.mark.parametrize("case", CASES)
def test_everything_survives_to_the_bit(case, backend, tmp_path):
    rows, target, options = CASES[case]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gramfit.RankWarning)
        fit = gramfit.fit(rows, target, backend=backend, **options)
    fit.save(path := tmp_path / "fit.json")
    json.loads(path.read_text("ascii"), parse_constant=reject_constant)
    for again in (gramfit.load(path), pickle.loads(pickle.dumps(fit))):
        assert (again.names, again.options, repr(again)) == (fit.names, fit.options, repr(fit))
        assert again.predict(rows).tobytes() == fit.predict(rows).tobytes()
        assert_identical(
            (again.reported_solution, again.robust_covariance),
            (fit.reported_solution, fit.robust_covariance),
        )
        assert_identical(again.summary(), fit.summary())
        if fit.summary().cov is not None:
            keywords = {"kind": "confidence"}
            assert_identical(again.interval(rows, **keywords), fit.interval(rows, **keywords))


def test_a_file_of_format_1_stays_readable():
    fit, fresh = gramfit.load(FORMAT_1), format_1_fit()
    assert fit.names == ("área", "city[Lyon]", "city[Rome]", "rooms[2]")
    assert fit.predict(FRAME) == pytest.approx(fresh.predict(FRAME), rel=1e-12)
    for field in ("estimate", "std_error", "aic", "vif"):
        expected = getattr(fresh.summary(), field)
        assert getattr(fit.summary(), field) == pytest.approx(expected, rel=1e-9, nan_ok=True)
    with pytest.raises(ValueError, match="unseen level 'Oslo'"):
        fit.predict(FRAME.assign(city="Oslo"))


def test_no_row_and_no_cluster_label_is_saved(tmp_path):
    rows = np.random.default_rng(1).normal(size=(5000, 3))
    labels = [f"patient {index % 900}" for index in range(5000)]
    gramfit.fit(rows[:, :2], rows[:, 2], clusters=labels).save(tmp_path / "fit.json")
    text = (tmp_path / "fit.json").read_text()
    assert len(text) < 4000
    assert "patient" not in text
    assert not any(repr(value) in text for value in rows.ravel().tolist())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reformatting_does_no_harm(encoding, tmp_path):
    content = json.loads(FORMAT_1.read_bytes())
    text = json.dumps(content, indent=4, sort_keys=True, ensure_ascii=False)
    (tmp_path / "fit.json").write_text(text, encoding, newline="\r\n")
    assert_identical(gramfit.load(tmp_path / "fit.json").solution, gramfit.load(FORMAT_1).solution)


@settings(max_examples=150)
@given(st.floats(0, 0.999), st.sampled_from([None, b"", b"7", b"x", b"\xff", b"-", b"]"]))
def test_any_damage_is_noticed(tmp_path_factory, fraction, replacement):
    saved, path = FORMAT_1.read_bytes(), tmp_path_factory.getbasetemp() / "damaged.json"
    at = int(fraction * len(saved))
    path.write_bytes(saved[:at] + (b"" if replacement is None else replacement + saved[at + 1 :]))
    try:
        gramfit.load(path)
    except ValueError as error:
        assert str(error).startswith((f"'{path}' is damaged", f"'{path}' has format 7"))
    else:
        assert json.loads(path.read_bytes()) == json.loads(saved)


def list_paths(value, path=()):
    if isinstance(value, dict):
        for key, child in value.items():
            yield (*path, key)
            yield from list_paths(child, (*path, key))


@pytest.mark.parametrize("wrong", [[[]], [0.5] * 99, {}, ...])
def test_a_wrong_field_is_named_even_under_a_right_checksum(wrong, tmp_path):
    saved = json.loads(FORMAT_1.read_bytes())
    for *parents, key in list_paths(saved):
        if key in ("kind", "written_by", "sha256") or (key == "low" and wrong is ...):
            continue
        content = owner = copy.deepcopy(saved)
        for parent in parents:
            owner = owner[parent]
        owner[key] = wrong
        if wrong is ...:
            del owner[key]
        (tmp_path / "fit.json").write_text(
            json.dumps(content | {"sha256": compute_checksum(content)})
        )
        with pytest.raises(ValueError, match=f"damaged: {[*parents, key][0]}"):
            gramfit.load(tmp_path / "fit.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORMAT_1.read_text().replace('"format": 1', '"format": 3'), "format 3, from a newer"),
        (FORMAT_1.read_text().replace("Lyon", "Nice"), "checksum does not match"),
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "not a saved fit"),
        ('{"format": 1}', "not a saved fit"),
    ],
    ids=["newer", "edited", "empty", "deep", "list", "other"],
)
def test_other_files_are_refused(text, message, tmp_path):
    (tmp_path / "fit.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        gramfit.load(tmp_path / "fit.json")


@pytest.mark.parametrize("parents", [(), ("sections",), ("options",), ("predictor", "basis")])
def test_an_unknown_field_of_format_2_is_refused(parents, tmp_path):
    format_1_fit().save(path := tmp_path / "fit.json")
    content = owner = json.loads(path.read_bytes())
    assert content["format"] == 2
    for parent in parents:
        owner = owner[parent]
    owner["future"] = {}
    path.write_text(json.dumps(content | {"sha256": compute_checksum(content)}))
    field = ".".join([*parents, "future"])
    with pytest.raises(ValueError, match=f"field '{field}', from a newer version"):
        gramfit.load(path)


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(step, failure, tmp_path, monkeypatch):
    def fail(*_):
        raise failure

    (path := tmp_path / "fit.json").write_text("old")
    fit = gramfit.load(FORMAT_1)
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(failure)):
        fit.save(path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def test_saving_keeps_links_and_permissions(tmp_path):
    fit, path, link = gramfit.load(FORMAT_1), tmp_path / "fit.json", tmp_path / "latest.json"
    path.touch(0o600)
    link.symlink_to(path)
    fit.save(str(link))
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert gramfit.load(path).names == fit.names
    with pytest.raises(FileNotFoundError, match=r"nowhere.fit\.json"):
        fit.save(tmp_path / "nowhere" / "fit.json")
    with pytest.raises(IsADirectoryError):
        fit.save(tmp_path)
