"""Results of fixest 0.14.2 on data that statsmodels ships, from feols with fixef.tol = 1e-11."""

import json
from pathlib import Path

import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import gramfit
from gramfit import DriscollKraay, NeweyWest

REFERENCE = json.loads(
    (Path(__file__).parents[1] / "data" / "fixest-0.14.2-inference.json").read_text()
)
AFFAIRS = "affairs ~ age + yrs_married + rate_marriage"
INSTRUMENTED = "affairs ~ religious + [yrs_married + rate_marriage ~ age + children + educ]"
WITH_EFFECTS = f"{INSTRUMENTED} | occupation + occupation_husb"
CASES = {
    "macrodata, Newey-West": ("realinv ~ realgdp + tbilrate", {"cov": NeweyWest(5, "time")}),
    "fair, three-way": (AFFAIRS, {"clusters": ["occupation", "occupation_husb", "educ"]}),
    "fair, repaired": (f"{AFFAIRS} + children + educ", {"clusters": ["religious", "occupation"]}),
    "macrodata, instruments, Newey-West": (
        "realcons ~ tbilrate + [realdpi ~ realgovt + m1]",
        {"cov": NeweyWest()},
    ),
    "grunfeld, instruments, Driscoll-Kraay": (
        "invest ~ [value ~ capital] | firm",
        {"cov": DriscollKraay("year", 2)},
    ),
    "fair, instruments": (INSTRUMENTED, {}),
    "fair, instruments, weighted HC1": (INSTRUMENTED, {"cov": "HC1", "weights": "occupation"}),
    "fair, instruments, two-way": (INSTRUMENTED, {"clusters": ["occupation", "occupation_husb"]}),
    "fair, instruments, effects": (WITH_EFFECTS, {}),
    "fair, instruments, effects, clusters": (WITH_EFFECTS, {"clusters": "occupation"}),
}
CASES |= {
    f"grunfeld, {name}, {effects}": (f"invest ~ value + capital | {effects}".strip("| "), options)
    for effects in ("", "firm", "firm + year")
    for name, options in {
        "two-way": {"clusters": ["firm", "year"]},
        "Newey-West": {"cov": NeweyWest(time="year", unit="firm")},
        "Driscoll-Kraay": {"cov": DriscollKraay("year")},
        "weighted Driscoll-Kraay": {"cov": DriscollKraay("year", 4), "weights": "value"},
    }.items()
}


def load_frame(case):
    frame = getattr(sm.datasets, case.partition(",")[0]).load_pandas().data
    return frame.assign(time=frame.year + frame.quarter / 4) if "quarter" in frame else frame


def assert_agrees(summary, expected):
    assert sorted(summary.names) == sorted(expected["names"])
    order = [summary.names.index(name) for name in expected["names"]]
    for field in ("estimate", "std_error", "p_value"):
        assert_allclose(getattr(summary, field)[order], expected[field], rtol=1e-8, err_msg=field)
    if "first_stage_f" in expected:
        assert_allclose(list(summary.first_stage_f.values()), expected["first_stage_f"], rtol=1e-8)
    for field in {"sargan", "wu_hausman"} & expected.keys():
        test = getattr(summary, field)
        assert_allclose([test.statistic, test.p_value], expected[field], rtol=1e-8, err_msg=field)


@pytest.mark.parametrize("case", REFERENCE)
def test_fit_agrees_with_fixest(case, backend):
    formula, options = CASES[case]
    fit = gramfit.fit(load_frame(case), formula, backend=backend, **options)
    assert_agrees(fit.summary(), REFERENCE[case])


@pytest.mark.parametrize("case", REFERENCE)
def test_saved_fit_of_batches_agrees_with_fixest(case, tmp_path):
    (formula, options), frame = CASES[case], load_frame(case)
    size = len(frame) // 5
    batches = [frame[start : start + size] for start in range(0, len(frame), size)]
    fit = gramfit.fit_batches(batches, target=formula, **options)
    fit.save(tmp_path / "fit.json")
    loaded = gramfit.load(tmp_path / "fit.json")
    assert_agrees(loaded.summary(), REFERENCE[case])
    assert repr(loaded.summary()) == repr(fit.summary())
    assert loaded.options == fit.options
