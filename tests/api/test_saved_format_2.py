"""The files in tests/data/format-2 stay unedited, and every later version must read them."""

import copy
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gramfit
from elimination_cases import force_elimination
from gramfit.results.serialization import compute_checksum
from gramfit.results.serialization.format2 import SECTIONS

DIRECTORY = Path(__file__).parents[1] / "data" / "format-2"
k = np.arange(48)
FRAME = pd.DataFrame(
    {
        "x": 1.0 + k * k % 17,
        "z": 0.5 * (k * k % 17) + k % 5,
        "v": k**3 % 11 - 5.0,
        "city": np.array(["Rome", "Lyon", "Oslo", "Bern"])[k % 4],
        "size": np.array(["large", "small"])[k // 7 % 2],
        "y": 100.25 + k**3 % 29,
    }
)
CASES = {
    "plain": ("y", {"cov": "HC1", "weights": 1.0 + k % 3}),
    "elimination": ("y", {"cov": "HC3"}),
    "descent": ("y", {"solver": gramfit.GradientDescent(scaling="range", max_iter=5)}),
    "penalties": ("y", {"lasso": {"x": 0.1, "city": 0.2}, "ridge": 1.0, "standardize": True}),
    "instruments": ("y ~ center(v) + [x ~ z] | city", {"clusters": [k % 7, k // 6]}),
    "hac": ("y ~ log(x) + size", {"cov": gramfit.NeweyWest(lags=2)}),
    "huber": ("y", {"loss": gramfit.Huber(threshold=1.0)}),
}


def fit_case(name):
    target, options = CASES[name]
    with warnings.catch_warnings(action="ignore", category=gramfit.ConvergenceWarning):
        if name != "elimination":
            return gramfit.fit(FRAME, target, backend="numpy", **options)
        with force_elimination():
            return gramfit.fit(FRAME, target, backend="numpy", **options)


def read_content(name):
    return json.loads((DIRECTORY / f"{name}.json").read_bytes())


def test_the_files_cover_every_section():
    names = {name for case in CASES for name in read_content(case)["sections"]}
    assert names == {section.name for section in SECTIONS}


@pytest.mark.parametrize("name", CASES)
def test_a_file_of_format_2_stays_readable(name):
    fit, expected = gramfit.load(DIRECTORY / f"{name}.json"), fit_case(name)
    assert (fit.names, fit.options) == (expected.names, expected.options)
    assert fit.predict(FRAME) == pytest.approx(expected.predict(FRAME), rel=1e-10)
    for field in ("estimate", "std_error", "p_value", "r2", "f_statistic"):
        actual, value = getattr(fit.summary(), field), getattr(expected.summary(), field)
        assert actual == pytest.approx(value, rel=1e-8, nan_ok=True)


def iterate_paths(value, path):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value[:1]):
        if isinstance(key, str):
            yield (*path, key)
        if isinstance(child, dict | list) and key not in ("values", "shape"):
            yield from iterate_paths(child, (*path, key))


@pytest.mark.parametrize("name", CASES)
def test_a_damaged_field_of_a_section_is_refused(name, tmp_path):
    saved, path = read_content(name), tmp_path / "fit.json"
    for *parents, key in iterate_paths(saved["sections"], ("sections",)):
        content = owner = copy.deepcopy(saved)
        for parent in parents:
            owner = owner[parent]
        owner[key] = [[]]
        path.write_text(json.dumps(content | {"sha256": compute_checksum(content)}))
        with pytest.raises(ValueError, match="is damaged"):
            gramfit.load(path)
