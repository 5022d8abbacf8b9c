import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import gramfit
from elimination_cases import (
    COLUMN_KINDS,
    expand_dummies,
    fit_eliminated,
    force_elimination,
    make_table,
)
from exact import compute_sqrt
from exact_inference import build_design_matrix, compute_covariance
from exact_minimum_norm import fit_recording_warnings

COVARIANCES = ("classical", "HC0", "HC1", "HC2", "HC3", "crossed", "nested", "fine")


def get_covariance_options(kind, frame):
    levels, rows = frame["g"].cat.codes.to_numpy(np.int64), np.arange(len(frame))
    clusters = {"crossed": rows % 5, "nested": levels // 2, "fine": 10 * levels + rows % 4}
    return {"clusters": clusters[kind]} if kind in clusters else {"cov": kind}


@pytest.mark.parametrize("kind", COVARIANCES)
@pytest.mark.parametrize("case", ["plain", "no intercept", "collinear"])
def test_errors_and_intervals_match_exact_arithmetic(case, kind, backend):
    frame, y = make_table(1, ["number", "category", "offset"], 1, row_count=30, level_count=5)
    if case == "collinear":
        frame["x2"] = frame["x0"] + 1e-7 * (frame["x2"] - 1e6)
    options = get_covariance_options(kind, frame)
    options |= {"weights": 1.0 + np.arange(30) % 3, "intercept": case != "no intercept"}
    fit, _ = fit_eliminated(frame, np.column_stack([y[::-1], y]), backend=backend, **options)
    X = expand_dummies(frame, fit.names)
    covariance = compute_covariance(X, y, **options)
    expected = [compute_sqrt(variance) for variance in covariance.diagonal()]
    assert fit.summary().std_error[1] == pytest.approx(expected, rel=1e-8)
    A = build_design_matrix(X[:6], options["intercept"])
    expected = np.array([compute_sqrt(row @ covariance @ row) for row in A])
    critical_value = (fit.summary().upper - fit.theta)[1, -1] / fit.summary().std_error[1, -1]
    for rows in (frame[:6], X[:6], sparse.csr_array(X[:6])):
        lower, upper = fit.interval(rows, kind="confidence")
        assert (upper - lower)[:, 1] / 2 == pytest.approx(critical_value * expected, rel=1e-7)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    kinds=st.lists(st.sampled_from(COLUMN_KINDS), max_size=3),
    position=st.integers(0, 3),
    intercept=st.booleans(),
    redundant=st.sampled_from(["share", "drop"]),
    kind=st.sampled_from(COVARIANCES),
    row_count=st.sampled_from([24, 60]),
    sparse_sums=st.booleans(),
)
def test_random_tables_have_the_summary_of_their_dummies(
    seed, kinds, position, intercept, redundant, kind, row_count, sparse_sums
):
    """The dense fit stands for the rules on which values are undefined."""
    frame, y = make_table(seed, kinds, position, row_count)
    options = get_covariance_options(kind, frame) | {"intercept": intercept, "redundant": redundant}
    dense, _ = fit_recording_warnings(frame, y, **options)
    new_rows = frame.assign(g=frame["g"].to_numpy()[::-1])
    with force_elimination(sparse_sums):
        fit, _ = fit_recording_warnings(frame, y, **options)
        summary, limits = fit.summary(), fit.interval(new_rows, kind="confidence")
    expected = dense.summary()
    for field in ("std_error", "vif", "f_statistic", "adjusted_r2", "aic", "df_model"):
        np.testing.assert_allclose(
            getattr(summary, field), getattr(expected, field), 1e-6, err_msg=field
        )
    assert summary.notes == expected.notes
    np.testing.assert_allclose(limits, dense.interval(new_rows, kind="confidence"), 1e-6, 1e-6)


@pytest.mark.parametrize("kind", ["classical", "HC3", "crossed"])
@pytest.mark.parametrize("options", [{}, {"ridge": 2.0}, {"intercept": False}])
def test_an_eliminated_fit_survives_to_the_bit(kind, options, tmp_path):
    frame, y = make_table(2, ["nested", "flag", "category", "number"], 2)
    fit, _ = fit_eliminated(frame, y, **options, **get_covariance_options(kind, frame))
    fit.save(tmp_path / "fit.json")
    for loaded in (gramfit.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert (repr(loaded), str(loaded.summary())) == (repr(fit), str(fit.summary()))
        assert loaded.summary().std_error.tobytes() == fit.summary().std_error.tobytes()
        assert loaded.predict(frame).tobytes() == fit.predict(frame).tobytes()


@pytest.mark.parametrize("kind", ["classical", "HC1", "HC3", "nested"])
@pytest.mark.parametrize("redundant", ["share", "drop"])
@pytest.mark.parametrize(
    "kinds", [["offset", "category"], ["by level", "number", "constant", "flag"]]
)
def test_covariances_tests_and_diagnostics_are_those_of_the_dummies(kinds, redundant, kind):
    frame, y = make_table(3, kinds, 1, row_count=60)
    options = get_covariance_options(kind, frame) | {"redundant": redundant}
    dense, _ = fit_recording_warnings(frame, y, **options)
    fit, _ = fit_eliminated(frame, y, **options)
    np.testing.assert_allclose(fit.covariance, dense.covariance, 1e-7, 1e-10)
    if kind != "nested":
        np.testing.assert_allclose(
            fit.compute_anova().statistic, dense.compute_anova().statistic, 1e-7
        )
    row = np.append(1.0, expand_dummies(frame, fit.names)[7])[None]
    test, expected = (each.test_hypothesis((row, [50.0])) for each in (fit, dense))
    assert (test.estimate, test.std_error) == pytest.approx((expected.estimate, expected.std_error))
    with force_elimination():
        diagnostics = fit.compute_diagnostics(frame, y)
    expected = dense.compute_diagnostics(frame, y)
    for field in ("residuals", "leverage", "studentized_residuals", "breusch_pagan"):
        np.testing.assert_allclose(
            getattr(diagnostics, field), getattr(expected, field), 1e-7, 1e-9
        )


def test_crossed_clusters_refuse_covariances_between_levels():
    frame, y = make_table(4)
    fit, _ = fit_eliminated(frame, y, **get_covariance_options("crossed", frame))
    assert fit.test_hypothesis("g[2] = x0").std_error > 0
    with pytest.raises(ValueError, match=r'no covariances between the dummies.*solver="normal"'):
        fit.test_hypothesis("g[2] = g[3]")


@pytest.mark.parametrize("kind", ["classical", "HC1", "HC3", "crossed", "fine"])
def test_errors_of_level_means_match_exact_arithmetic(kind, backend):
    frame, y = make_table(1, [], row_count=30, level_count=5)
    options = get_covariance_options(kind, frame) | {"intercept": False}
    fit, _ = fit_eliminated(frame, y, backend=backend, **options)
    covariance = compute_covariance(expand_dummies(frame, fit.names), y, **options)
    expected = [compute_sqrt(variance) for variance in covariance.diagonal()]
    assert fit.summary().std_error == pytest.approx(expected, rel=1e-8)
