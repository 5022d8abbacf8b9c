"""Formulas, effects, instruments, covariances and missing values in one model."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

import gramfit

COVARIANCES = [
    {"cov": "HC1"},
    {"clusters": "firm"},
    {"clusters": ["firm", "year"]},
    {"cov": gramfit.NeweyWest(2)},
    {"cov": gramfit.NeweyWest(2, "year", "firm")},
    {"cov": gramfit.DriscollKraay("year")},
]


@pytest.fixture(scope="module")
def firms():
    frame = sm.datasets.grunfeld.load_pandas().data
    return frame.assign(size=frame.groupby("firm").value.transform("max"))


def fit_frame(frame, formula, is_streamed, **options):
    if is_streamed:
        return gramfit.fit_batches([frame[:90], frame[90:]], target=formula, **options)
    return gramfit.fit(frame, formula, **options)


@pytest.mark.parametrize("options", COVARIANCES)
def test_a_streamed_mean_has_robust_errors(firms, options, backend):
    fit = fit_frame(firms, "invest ~ 1", True, backend=backend, **options)
    expected = gramfit.fit(firms.assign(one=1.0), "invest ~ 0 + one", **options)
    assert_allclose(fit.covariance, expected.covariance, rtol=1e-11)


@pytest.mark.filterwarnings("ignore::gramfit.RankWarning")
@pytest.mark.parametrize("options", [{}, *COVARIANCES])
@pytest.mark.parametrize("terms", ["1", "size"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_effects_may_leave_no_term_to_estimate(firms, options, terms, is_streamed, backend):
    fit = fit_frame(firms, f"invest ~ {terms} | firm", is_streamed, backend=backend, **options)
    assert_allclose(fit.predict(firms), firms.groupby("firm").invest.transform("mean"))
    assert fit.covariance.shape == (len(fit.names),) * 2
    assert np.isnan(fit.covariance).all() and np.isnan(fit.summary().std_error).all()


@pytest.mark.parametrize(
    ("formula", "options", "column"),
    [
        ("invest ~ [value ~ capital]", {}, "capital"),
        ("invest ~ [value ~ log(capital)] | year", {"clusters": "firm"}, "capital"),
        ("invest ~ value", {"clusters": ["firm", "year"]}, "year"),
        ("invest ~ value", {"cov": gramfit.NeweyWest(2, "year", "firm")}, "firm"),
        ("invest ~ C(year) | firm", {}, "firm"),
        ("invest", {"clusters": "firm"}, "firm"),
    ],
)
@pytest.mark.parametrize("is_streamed", [False, True])
def test_diagnostics_drop_the_rows_that_the_fit_dropped(
    firms, formula, options, column, is_streamed, tmp_path
):
    is_kept = (firms.year != 1940) & (firms.index % 17 > 0)
    frame = firms.assign(**{column: firms[column].where(is_kept)})
    fit_frame(frame, formula, is_streamed, missing="drop", **options).save(tmp_path / "fit.json")
    residuals = gramfit.load(tmp_path / "fit.json").compute_diagnostics(frame).residuals
    expected = gramfit.fit(frame[is_kept], formula, **options).predict(frame[is_kept])
    assert_array_equal(pd.notna(residuals), is_kept)
    assert_allclose(residuals[is_kept], frame.invest[is_kept] - expected, atol=1e-8)


def test_the_first_stage_f_counts_effects_that_are_nested_in_clusters(firms):
    summary = gramfit.fit(firms, "invest ~ [value ~ capital] | firm", clusters="firm").summary()
    expected = smf.ols("value ~ capital + firm", firms).fit().tvalues["capital"] ** 2
    assert summary.first_stage_f["value"] == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_saved_fit_with_effects_does_not_load_as_moments(firms, is_streamed, tmp_path):
    frame = firms[["invest", "value", "firm"]].assign(similar=firms.value + 1e-7 * firms.capital)
    fit_frame(frame, "invest", is_streamed, absorb="firm").save(tmp_path / "fit.json")
    with pytest.raises(ValueError, match="absorbed effects"):
        gramfit.Moments.load(tmp_path / "fit.json")


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2020-01-01", periods=3),
        pd.date_range("2020-01-01", periods=3, freq="h"),
        pd.date_range("2020-01-01", periods=3, tz="US/Eastern"),
        pd.to_timedelta([0, 1, 2], "D"),
    ],
)
@pytest.mark.parametrize("formula", ["y ~ C(t)", "y ~ 1 | t"])
def test_dates_are_the_same_levels_in_every_container(times, formula):
    frame = pd.DataFrame({"t": times.repeat(2), "y": [0.0, 2, 3, 5, 8, 10]})
    containers = [frame, frame.astype({"t": "category"}), frame.to_dict("records")]
    for training in containers:
        fit = gramfit.fit(training, formula)
        for rows in containers:
            assert_allclose(fit.predict(rows), [1, 1, 4, 4, 9, 9])
        assert_allclose(fit.predict(containers[2][-1], unseen="baseline"), [9])
        assert np.isnan(fit.predict({"t": times[2] + pd.Timedelta(1, "s")}, unseen="nan")).all()
