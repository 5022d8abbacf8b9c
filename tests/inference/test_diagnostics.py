"""Residual diagnostics, against exact arithmetic and statsmodels."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from statsmodels.stats.diagnostic import het_breuschpagan
from statsmodels.stats.stattools import durbin_watson

import gramfit
from exact import compute_sqrt, solve_linear_system, to_rational
from exact_inference import build_design_matrix

FIELDS = ("residuals", "leverage", "studentized_residuals", "cooks_distance")


@pytest.fixture(scope="module")
def crime():
    return sm.datasets.statecrime.load_pandas().data[["murder", "poverty", "single", "urban"]]


def compute_exact_diagnostics(X, y, weights, degree):
    A, y, w = build_design_matrix(X, degree=degree), to_rational(y), to_rational(weights)
    (n, k), solved = A.shape, solve_linear_system(A.T @ (w[:, None] * A), A.T * w)
    r, h = y - A @ (solved @ y), (A * solved.T).sum(axis=1)
    total, deleted = w @ r**2, w * r**2 / (1 - h)
    squares = deleted * (n - k - 1) / (total - deleted)
    studentized = np.sign(r) * [compute_sqrt(square) for square in squares]
    return np.array([r, h, studentized, deleted * h / (1 - h) * (n - k) / total / k], float)


def test_diagnostics_agree_with_statsmodels_on_public_data(crime):
    result = gramfit.fit(crime, "murder", cov="HC3").compute_diagnostics(crime)
    reference = sm.OLS(crime.murder, sm.add_constant(crime.iloc[:, 1:])).fit()
    influence = reference.get_influence()
    expected = [
        reference.resid,
        influence.hat_matrix_diag,
        influence.resid_studentized_external,
        influence.cooks_distance[0],
    ]
    assert_allclose(result.to_frame()[list(FIELDS)].T, expected, rtol=1e-9)
    assert_allclose(result.scaled_residuals, reference.resid_pearson, rtol=1e-9)
    statistic, p_value = het_breuschpagan(reference.resid, reference.model.exog)[:2]
    assert_allclose(result.breusch_pagan, [statistic, 3, p_value], rtol=1e-9)
    assert result.durbin_watson == pytest.approx(durbin_watson(reference.resid), rel=1e-10)
    assert repr(result).splitlines()[3].startswith("row 8 ")  # the District of Columbia


@pytest.mark.parametrize("kind", ["collinear", "offset", "polynomial", "outlier", "leverage"])
def test_diagnostics_keep_eight_digits(backend, kind):
    rng = np.random.default_rng(2)
    X, y, weights, degree = rng.normal(size=(14, 2)), rng.normal(size=14), rng.uniform(1, 9, 14), 1
    if kind == "collinear":
        X[:, 1] = X[:, 0] + 1e-10 * X[:, 1]
    elif kind == "offset":
        X, y = X + 1.75e9, y + 1e9 * X[:, 0]
    elif kind == "polynomial":
        X, degree = 2000 + np.arange(14.0), 5
    elif kind == "outlier":
        y[3] = 1e9
    else:
        X[3, 0] = 1e7
    fit = gramfit.fit(X, y, weights=weights, degree=degree, backend=backend)
    result = fit.compute_diagnostics(X, y, weights=weights)
    actual = [getattr(result, name) for name in FIELDS]
    assert_allclose(actual, compute_exact_diagnostics(X, y, weights, degree), rtol=1e-8)


def test_inactive_rows_are_nan_and_targets_are_independent(crime, tmp_path):
    data = crime.assign(w=np.arange(51) % 4, urban=crime.urban.mask(np.arange(51) == 5))
    gramfit.fit(data, ["murder", "single"], weights="w", missing="drop").save(tmp_path / "fit.json")
    result = gramfit.load(tmp_path / "fit.json").compute_diagnostics(data)
    is_active = ((data.w > 0) & data.urban.notna()).to_numpy()
    rows = data[is_active].drop(columns="murder")
    expected = gramfit.fit(rows, "single", weights="w").compute_diagnostics(rows)
    table = result.to_frame().query("target == 'single'")[list(FIELDS)]
    assert table[~is_active].isna().all(axis=None)
    assert_allclose(table[is_active], expected.to_frame()[list(FIELDS)], rtol=1e-9)
    weighted = np.sqrt(rows.w) * expected.residuals
    statistic = het_breuschpagan(weighted, sm.add_constant(rows[["poverty", "urban"]]))[0]
    assert result.breusch_pagan.statistic[1] == pytest.approx(statistic, rel=1e-9)
    assert result.durbin_watson[1] == pytest.approx(durbin_watson(weighted), rel=1e-9)


@pytest.mark.filterwarnings("ignore::gramfit.RankWarning")
def test_redundant_and_sparse_columns_change_nothing(crime):
    X, y = crime.iloc[:, 1:].to_numpy(), crime.murder.to_numpy()
    expected = gramfit.fit(X, y).compute_diagnostics(X, y)
    for other in (np.c_[X, 2 * X[:, 0]], sparse.csr_array(X)):
        result = gramfit.fit(other, y).compute_diagnostics(other, y)
        assert_allclose(result.to_frame(), expected.to_frame(), rtol=1e-8)
        assert_allclose(result.breusch_pagan, expected.breusch_pagan, rtol=1e-8)


def test_a_level_with_one_row_has_unit_leverage(crime):
    data = crime.assign(kind=np.where(np.arange(51) == 8, "district", "state"))
    result = gramfit.fit(data, "murder").compute_diagnostics(data)
    assert result.leverage[8] == 1
    assert np.flatnonzero(np.isnan(result.cooks_distance)).tolist() == [8]
    assert "leverage of 1" in repr(result)


def test_statistics_that_do_not_apply_are_nan_with_a_note(crime):
    fit = gramfit.fit(crime, "murder", ridge=5.0)
    result = fit.compute_diagnostics(crime)
    assert_allclose(result.residuals, crime.murder - fit.predict(crime))
    assert np.isnan([*result.leverage, result.breusch_pagan.statistic]).all()
    assert "ridge" in repr(result)
    x = np.arange(9) / 7
    result = gramfit.fit(x, 3 * x + 1).compute_diagnostics(x, 3 * x + 1)
    assert np.isnan([*result.studentized_residuals, result.durbin_watson]).all()
    assert "exact up to rounding" in result._repr_html_()


def test_other_rows_are_refused(crime):
    fit = gramfit.fit(crime, "murder")
    with pytest.raises(ValueError, match="50 usable rows, but the fit had 51"):
        fit.compute_diagnostics(crime[1:])
    with pytest.raises(ValueError, match="residuals of this data differ"):
        fit.compute_diagnostics(crime, weights=np.arange(1, 52))
    with pytest.raises(TypeError, match="y is missing"):
        fit.compute_diagnostics(crime.iloc[:, 1:].to_numpy())
    with pytest.raises(TypeError, match="in memory"):
        fit.compute_diagnostics(pl.from_pandas(crime).lazy())


def test_absorbed_effects_leave_out_singletons_and_rows_without_a_level(crime):
    X, y, groups = crime.iloc[:, 1:].to_numpy(), crime.murder, np.arange(51.0) % 6
    groups[:2] = 99, np.nan
    result = gramfit.fit(X, y, absorb=groups, missing="drop").compute_diagnostics(
        X, y, absorb=groups
    )
    dummies = np.c_[X, groups[:, None] == np.arange(1, 6)][2:]
    expected = gramfit.fit(dummies, y[2:]).compute_diagnostics(dummies, y[2:])
    assert_allclose(
        result.scaled_residuals, [np.nan, np.nan, *expected.scaled_residuals], rtol=1e-9
    )
    assert result.durbin_watson == pytest.approx(expected.durbin_watson, rel=1e-9)
    assert np.isnan(result.leverage).all()
    assert "absorbed effects" in result.notes[0]
