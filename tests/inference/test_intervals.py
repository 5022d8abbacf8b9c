import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import gramfit
from exact import compute_sqrt
from exact_inference import build_design_matrix, compute_covariance

k = np.arange(30)
a, b, y = k % 5.0, k * k % 7.0, k % 5 + np.sin(k * k)


@pytest.mark.parametrize(
    ("X", "degree", "scale"),
    [
        (np.column_stack([a, a + b / 2**30]), 1, 1.0),
        (1.75e9 + k, 3, 1.0),
        (a * 1e170, 1, 1e170),
        (a * 1e-170, 1, 1e-170),
    ],
)
def test_widths_against_exact_arithmetic(backend, X, degree, scale):
    fit = gramfit.fit(X, y * scale, degree=degree, backend=backend)
    lower, upper = fit.interval(X[:6], kind="confidence")
    rows, matrix = (
        build_design_matrix(X[:6], degree=degree),
        compute_covariance(X, y * scale, degree=degree),
    )
    errors = np.array([compute_sqrt(row @ matrix @ row) for row in rows])
    assert_allclose((upper - lower) / 2, errors * stats.t.ppf(0.975, 30 - len(matrix)), rtol=1e-8)


def test_weights_of_new_rows(backend):
    weights, A = 1 + b, sm.add_constant(a)
    expected = sm.WLS(y, A, weights).fit().get_prediction(A, weights=weights).conf_int(obs=True)
    for scale in (1.0, 1e-30):
        fit = gramfit.fit(a, y, weights=weights * scale, backend=backend)
        assert_allclose(fit.interval(a, weights=weights * scale), expected.T, rtol=1e-9)
    assert_allclose(fit.interval(a, weights=2), fit.interval(a, weights=np.full(30, 2.0)))
    for bad in (-1.0, np.nan, [1.0, 2.0]):
        with pytest.raises(ValueError, match="weights must be"):
            fit.interval(a, weights=bad)


@pytest.mark.parametrize("redundant", ["share", "drop"])
def test_rows_outside_the_span_have_no_interval(backend, redundant):
    celsius = 1.7 * k
    with pytest.warns(gramfit.RankWarning):
        X = np.column_stack([celsius, celsius + 273.15, np.full(30, 0.1)])
        fit = gramfit.fit(X, y, redundant=redundant, backend=backend)
    new = np.array([[3.3, 276.45, 0.1], [1e5, 100273.15, 0.1], [3.3, 276.5, 0.1], [3.3, 276.45, 1]])
    limits = np.array(fit.interval(new))
    assert_allclose(limits[:, :2], gramfit.fit(celsius, y).interval(new[:2, 0]), rtol=1e-9)
    assert np.isnan(limits[:, 2:]).all()
    assert np.isfinite(fit.interval(new[:1].astype(np.float32))).all()


def test_frames_with_missing_values_and_several_targets(backend):
    frame = pd.DataFrame({"a": a, "kind": np.where(b > 1, "p", "q"), "y": y, "z": y[::-1]})
    fit = gramfit.fit(frame, ["y", "z"], missing="drop", backend=backend)
    new = pd.DataFrame({"kind": ["q", None, "p"], "a": [1.0, 2.0, 3.0]})
    lower, upper = fit.interval(new)
    assert lower.shape == upper.shape == (3, 2)
    assert np.isnan(lower[1]).all()
    single_target = gramfit.fit(np.column_stack([a, b <= 1]), y[::-1], backend=backend)
    assert_allclose([lower[::2, 1], upper[::2, 1]], single_target.interval([[1, 1], [3, 0]]))


def test_many_rows_and_none(backend):
    fit = gramfit.fit(a, y, cov="HC1", backend=backend)
    assert_allclose(fit.interval(np.tile(a, 10_000)), np.tile(fit.interval(a), 10_000), rtol=1e-12)
    assert fit.interval(a[:0])[0].shape == (0,)


def test_bad_arguments_are_refused(backend):
    fit = gramfit.fit(a, y, backend=backend)
    with pytest.raises(ValueError, match="kind must be"):
        fit.interval(a, kind="mean")
    with pytest.raises(ValueError, match="level must be"):
        fit.interval(a, level=95)
    with pytest.raises(ValueError, match="NaN"):
        fit.interval([1.0, np.nan])


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_prediction_interval_reads_the_weight_column(make_frame, tmp_path):
    weights = 1e4 * (1 + b)
    frame = make_frame({"a": a, "y": y, "w": weights})
    expected = gramfit.fit(a, y, weights=weights).interval(a, weights=weights)
    original = gramfit.fit(frame, "y", weights="w")
    original.save(tmp_path / "fit.json")
    streamed = gramfit.fit_batches([frame[:9], frame[9:]], target="y", weights="w")
    for fit in (original, gramfit.load(tmp_path / "fit.json"), streamed):
        assert_allclose(fit.interval(frame), expected)
        assert_allclose(fit.interval(make_frame({"a": a, "v": weights}), weights="v"), expected)
        assert_allclose(fit.interval(frame, weights=2), fit.interval(a, weights=2))
        with pytest.raises(ValueError, match=r"weights=.*column 'w'"):
            fit.interval(make_frame({"a": a}))
        with pytest.raises(ValueError, match="'v'"):
            fit.interval(frame, weights="v")


@pytest.mark.parametrize("weights", [1 + b, np.full(30, 4.0), 1 / (1 + b), 2.0 ** (k % 3 - 1)])
@pytest.mark.parametrize("solver", ["auto", "gd"])
def test_weighted_fit_needs_weights_only_for_prediction_intervals(backend, weights, solver):
    fit = gramfit.fit(a, y, weights=weights, solver=solver, backend=backend)
    with pytest.raises(ValueError, match="The fit is weighted"):
        fit.interval(a)
    assert np.isfinite(fit.interval(a, kind="confidence")).all()


def test_boolean_weights_select_rows(backend):
    fit = gramfit.fit(a, y, weights=k < 20, backend=backend)
    assert_allclose(fit.interval(a), gramfit.fit(a[:20], y[:20]).interval(a))


def test_missing_weight_gives_no_limits_with_drop():
    frame = pd.DataFrame({"a": a, "y": y, "w": np.where(k == 2, np.nan, 1 + b)})
    lower, _ = gramfit.fit(frame, "y", weights="w", missing="drop").interval(frame)
    assert np.flatnonzero(np.isnan(lower)).tolist() == [2]
