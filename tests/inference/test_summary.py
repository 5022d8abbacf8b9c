import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.stats.outliers_influence import variance_inflation_factor

import gramfit
from exact_inference import compute_standard_errors

NIST = Path(__file__).parents[3] / "shared" / "nist" / "strd.json"
COVARIANCES = ["classical", "HC0", "HC1", "HC2", "HC3", "cluster"]
STATSMODELS_NAMES = {
    "estimate": "params",
    "std_error": "bse",
    "t": "tvalues",
    "p_value": "pvalues",
    "r2": "rsquared",
    "adjusted_r2": "rsquared_adj",
    "f_statistic": "fvalue",
    "f_p_value": "f_pvalue",
    "log_likelihood": "llf",
    "aic": "aic",
    "bic": "bic",
    "df_model": "df_model",
    "df_residual": "df_resid",
}
INFERRED = ("std_error", "t", "p_value", "lower", "upper")


def make_sample(n=60, p=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, 1 + X @ np.arange(1, p + 1) + rng.normal(size=n) * (1 + np.abs(X[:, 0]))


def make_covariance_options(cov, n):
    return {"clusters": np.arange(n) % 11} if cov == "cluster" else {"cov": cov}


def fit_statsmodels(A, y, weights, cov):
    model = sm.WLS(y, A, 1.0 if weights is None else weights)
    if cov == "cluster":
        return model.fit(cov_type=cov, cov_kwds={"groups": np.arange(len(y)) % 11}, use_t=True)
    return model.fit(cov_type="nonrobust" if cov == "classical" else cov, use_t=True)


def assert_matches_statsmodels(summary, expected):
    for attribute, statsmodels_attribute in STATSMODELS_NAMES.items():
        assert_allclose(
            getattr(summary, attribute),
            getattr(expected, statsmodels_attribute),
            rtol=1e-8,
            err_msg=attribute,
        )
    limits = np.column_stack([summary.lower, summary.upper])
    assert_allclose(limits, expected.conf_int(1 - summary.level), rtol=1e-8)
    assert_allclose(summary.residual_sd**2, expected.scale, rtol=1e-8)


def assert_summaries_match(summary, expected, rows=slice(None)):
    for name in ("estimate", *INFERRED):
        assert_allclose(getattr(summary, name)[rows], getattr(expected, name), rtol=1e-8)
    for name in ("r2", "adjusted_r2", "f_statistic", "aic", "df_model", "df_residual"):
        assert_allclose(getattr(summary, name), getattr(expected, name), rtol=1e-8, err_msg=name)


@pytest.mark.parametrize("name", ["stackloss", "ccard", "statecrime", "engel"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
def test_real_data_agree_with_statsmodels(backend, name, weighted, intercept):
    data = getattr(sm.datasets, name).load_pandas()
    X, y = data.exog.to_numpy(float), data.endog.to_numpy(float)
    weights = 0.5 + np.arange(len(y)) % 4 if weighted else None
    A = sm.add_constant(X) if intercept else X
    for cov in COVARIANCES:
        keywords = make_covariance_options(cov, len(y))
        fit = gramfit.fit(X, y, weights=weights, intercept=intercept, backend=backend, **keywords)
        summary, expected = fit.summary(level=0.9), fit_statsmodels(A, y, weights, cov)
        assert summary.cov == cov
        assert_matches_statsmodels(summary, expected)
        frame = expected.get_prediction(A[:3] * 1.0, weights=np.ones(1))
        frame.df = 10 if cov == "cluster" else frame.df
        frame.dist_args = (frame.df,)
        frame = frame.summary_frame(0.1)
        for kind, column in (("confidence", "mean_ci"), ("prediction", "obs_ci")):
            limits = frame[[f"{column}_lower", f"{column}_upper"]].T
            assert_allclose(fit.interval(X[:3], 0.9, kind, weights=1), limits, rtol=1e-8)


@pytest.mark.parametrize("cov", COVARIANCES)
def test_many_blocks_agree_with_statsmodels(backend, cov):
    X, y = make_sample(30_000, 9)
    y, weights = y - X @ np.arange(1, 10) * 0.99, 1.0 + np.arange(len(y)) % 3
    fit = gramfit.fit(
        X, y, weights=weights, backend=backend, **make_covariance_options(cov, len(y))
    )
    assert_matches_statsmodels(fit.summary(), fit_statsmodels(sm.add_constant(X), y, weights, cov))


@pytest.mark.parametrize("cov", ["classical", "HC3", "cluster"])
@pytest.mark.parametrize("n", [60, 6000])
def test_column_of_ones_spans_the_constant(backend, cov, n):
    X, y = make_sample(n)
    A = np.column_stack([X[:, 0] + 50, np.ones(n), X[:, 1:] / 99])
    fit = gramfit.fit(A, y, intercept=False, backend=backend, **make_covariance_options(cov, n))
    assert_matches_statsmodels(fit.summary(), fit_statsmodels(A, y, None, cov))
    assert np.isnan(fit.summary().vif[1])


@pytest.mark.parametrize("n", [60, 6000])
def test_a_constant_is_found_in_dummies_but_not_in_an_offset(backend, n):
    X, y = make_sample(n)
    A = np.column_stack([np.eye(3)[np.arange(n) % 3], X[:, 0]])
    summary = gramfit.fit(A, y, intercept=False, backend=backend).summary()
    assert_matches_statsmodels(summary, fit_statsmodels(A, y, None, "classical"))
    assert gramfit.fit(1e10 + X[:, 0], y, intercept=False, backend=backend).summary().df_model == 1


def test_the_textbook_example(backend):
    summary = gramfit.fit(range(1, 7), [13, 14, 20, 21, 25, 30], backend=backend).summary()
    assert summary.names == ("intercept", "x0")
    assert_allclose(summary.std_error, [1.2489995997, 0.3207134903], rtol=1e-10)


@pytest.mark.skipif(not NIST.exists(), reason="../shared/nist is absent")
def test_nist_standard_errors_have_11_digits(backend):
    for name, case in json.loads(NIST.read_text()).items():
        X, y = np.array(case["x"], float), np.array(case["y"], float)
        fit = gramfit.fit(X, y, degree=case["degree"], intercept=case["intercept"], backend=backend)
        certified, summary = np.array(case["standard_errors"], float), fit.summary()
        if certified.any():
            assert_allclose(summary.std_error, certified, rtol=1e-11, err_msg=name)
        else:
            assert (summary.std_error < 1e-8).all()


def make_hard_cases():
    k = np.arange(24)
    a, b, noise = k % 5, k * k % 7, np.sin(k * k)
    t = 1980.0 + k
    return {
        "collinear": (np.column_stack([a, a + b / 2**30]), a + noise, {}),
        "offset": (1.75e9 + k, 1e12 + k + noise, {}),
        "nanoseconds": (np.column_stack([1_750 * 10**15 + k * 37, b]), k + noise, {}),
        "raw powers": (np.column_stack([t, t**2, t**3]), k + noise, {}),
        "polynomial": (t, k + noise, {"degree": 4}),
        "interactions": (np.column_stack([t, b]), k + noise, {"degree": 2}),
        "no intercept": (np.column_stack([1e8 + a, 1e8 + b]), k + noise, {"intercept": False}),
        "tiny residuals": (np.column_stack([a, b]), a / 3 - b + noise * 1e-11, {}),
        "huge": (np.column_stack([a * 1e170, b * 1e-100]), (k + noise) * 1e170, {}),
        "tiny": (np.column_stack([a * 1e-170, b]), (k + noise) * 1e-170, {}),
        "one heavy row": (a, k + noise, {"weights": np.where(k == 3, 1e16, 1.0)}),
        "light rows": (a, k + noise, {"weights": (1 + b) * 1e-30}),
        "outlier": (np.where(k == 3, 1e7, a), k + noise, {}),
        "unequal groups": (k % 2, noise * np.where(k % 2, 1e6, 1), {}),
    }


@pytest.mark.parametrize("case", make_hard_cases())
@pytest.mark.parametrize("cov", ["classical", "HC0", "HC3", "cluster"])
def test_hard_inputs_against_exact_arithmetic(backend, case, cov):
    X, y, keywords = make_hard_cases()[case]
    keywords |= make_covariance_options(cov, len(y))
    summary = gramfit.fit(X, y, backend=backend, **keywords).summary()
    assert_allclose(summary.std_error, compute_standard_errors(X, y, **keywords), rtol=1e-8)
    assert np.isfinite([summary.log_likelihood, summary.r2]).all()


@pytest.mark.parametrize(
    "case", ["collinear", "offset", "tiny residuals", "unequal groups", "huge"]
)
def test_hard_inputs_with_many_rows(backend, case):
    X, y, _ = make_hard_cases()[case]
    copies = np.arange(24 * 4096) % 24
    summary = gramfit.fit(X[copies], y[copies], cov="HC0", backend=backend).summary()
    assert_allclose(summary.std_error * 64, compute_standard_errors(X, y, cov="HC0"), rtol=1e-8)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 999),
    separation=st.integers(0, 8),
    offset=st.integers(0, 6),
    cov=st.sampled_from(COVARIANCES),
    intercept=st.booleans(),
)
def test_random_problems_against_exact_arithmetic(
    backend, seed, separation, offset, cov, intercept
):
    X, y = make_sample(14, 2, seed)
    X[:, 1] = X[:, 0] + X[:, 1] / 10**separation
    X += 10**offset * intercept
    keywords = {"weights": 1 + np.arange(14) % 3, "intercept": intercept}
    keywords |= make_covariance_options(cov, 14)
    summary = gramfit.fit(X, y, backend=backend, **keywords).summary()
    assert_allclose(summary.std_error, compute_standard_errors(X, y, **keywords), rtol=1e-8)


@pytest.mark.parametrize("cov", ["classical", "HC1", "HC3", "cluster"])
def test_zero_weight_and_dropped_rows_are_ignored(backend, cov):
    X, y = make_sample(200)
    weights, keywords = np.where(np.arange(200) < 20, 1.0 + np.arange(200) % 2, 0.0), {"cov": cov}
    if cov == "cluster":
        keywords = {"clusters": np.arange(200) // 4}
    subset_options = {
        name: value[:20] if name == "clusters" else value for name, value in keywords.items()
    }
    expected = gramfit.fit(
        X[:20], y[:20], weights=weights[:20], backend=backend, **subset_options
    ).summary()
    X[20:, 1] = np.nan
    for exclusion in (
        {"weights": weights},
        {"weights": 1.0 + np.arange(200) % 2, "missing": "drop"},
    ):
        summary = gramfit.fit(X, y, backend=backend, **keywords, **exclusion).summary()
        assert_summaries_match(summary, expected)
        assert (summary.n_rows, summary.n_clusters) == (20, expected.n_clusters)


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_each_target_has_its_own_statistics(backend, cov):
    X, y = make_sample()
    Y = np.column_stack([y, 1e60 * y[::-1]])
    summary = gramfit.fit(X, Y, cov=cov, backend=backend).summary()
    assert summary.std_error.shape == (2, 4)
    for target in range(2):
        single_target = gramfit.fit(X, Y[:, target], cov=cov, backend=backend).summary()
        for name in ("estimate", *INFERRED, "r2", "f_statistic", "bic"):
            assert_allclose(getattr(summary, name)[target], getattr(single_target, name), rtol=1e-9)
    assert list(summary.to_frame()["target"]) == ["y0"] * 4 + ["y1"] * 4
    assert str(summary).count("Regression of") == 2


@pytest.mark.parametrize("cov", ["classical", "HC3"])
@pytest.mark.parametrize(("shift", "unidentified"), [(0.0, [1, 4]), (273.15, [0, 1, 4])])
def test_only_unidentified_coefficients_lose_their_errors(backend, cov, shift, unidentified):
    X, y = make_sample()
    X[:, 0] += 2000
    wider = np.column_stack([X, 0.0929 * X[:, 0] + shift])
    expected = gramfit.fit(X, y, cov=cov, backend=backend).summary()
    with pytest.warns(gramfit.RankWarning):
        shared = gramfit.fit(wider, y, cov=cov, backend=backend).summary()
        dropped = gramfit.fit(wider, y, cov=cov, redundant="drop", backend=backend).summary()
    for name in INFERRED:
        assert_array_equal(np.flatnonzero(np.isnan(getattr(shared, name))), unidentified)
    assert_allclose(shared.std_error[2:4], expected.std_error[2:4], rtol=1e-8)
    assert_allclose(shared.vif, [np.nan, np.inf, *expected.vif[2:], np.inf], rtol=1e-8)
    assert_allclose(shared.f_statistic, expected.f_statistic, rtol=1e-8)
    assert "'x0', 'x3'" in shared.notes[0]
    assert_summaries_match(dropped, expected, slice(4))
    assert np.isnan(dropped.std_error[4])


@pytest.mark.parametrize("n", [60, 6000])
@pytest.mark.parametrize("value", [0.0, 0.1, 1.0])
def test_intercept_is_identified_beside_a_constant_column(backend, n, value):
    X, y = make_sample(n)
    with pytest.warns(gramfit.RankWarning):
        summary = gramfit.fit(np.column_stack([X, np.full(n, value)]), y, backend=backend).summary()
    assert_summaries_match(summary, gramfit.fit(X, y, backend=backend).summary(), slice(4))
    assert np.isnan([summary.std_error[4], summary.vif[4]]).all()


def test_a_polynomial_with_a_dropped_square_is_the_smaller_model(backend):
    X, y = make_sample()
    x, flag = X[:, 0] + 9, 5.0 + 2 * (X[:, 1] > 0)
    with pytest.warns(gramfit.RankWarning):
        fit = gramfit.fit(
            np.column_stack([x, flag]), y, degree=2, redundant="drop", backend=backend
        )
    smaller = gramfit.fit(np.column_stack([x, flag, x * x, x * flag]), y, backend=backend)
    assert_summaries_match(fit.summary(), smaller.summary(), slice(5))


@pytest.mark.parametrize("intercept", [True, False])
def test_variance_inflation_and_condition(backend, intercept):
    data = sm.datasets.ccard.load_pandas()
    X = data.exog.to_numpy(float)
    summary = gramfit.fit(X, data.endog, intercept=intercept, backend=backend).summary()
    expected = [variance_inflation_factor(sm.add_constant(X), j) for j in range(1, 5)]
    assert_allclose(summary.vif[-4:], expected, rtol=1e-8)
    centered = X - X.mean(axis=0) * intercept
    assert_allclose(summary.condition, np.linalg.cond(centered / np.linalg.norm(centered, axis=0)))


@pytest.mark.parametrize("separation", [1.0, 1e-7])
def test_condition_of_many_columns(separation):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 450))
    X[:, 7] = X[:, 3] + separation * X[:, 7]
    centered = X - X.mean(axis=0)
    expected = np.linalg.cond(centered / np.linalg.norm(centered, axis=0))
    assert_allclose(gramfit.fit(X, rng.normal(size=900)).condition, expected, rtol=2e-3)


def test_variance_inflation_is_that_of_the_reported_powers(backend):
    x = 20.0 + np.arange(30)
    powers = gramfit.fit(np.column_stack([x, x**2, x**3]), np.sin(x), backend=backend).summary()
    assert_allclose(gramfit.fit(x, np.sin(x), degree=3, backend=backend).summary().vif, powers.vif)


@pytest.mark.parametrize(
    ("keywords", "n", "cause"),
    [
        ({"ridge": 1.0}, 60, "ridge"),
        ({"ridge": 1.0, "cov": "HC3"}, 60, "ridge"),
        ({"positive": True}, 60, "positive"),
        ({}, 4, "no degree of freedom"),
        ({"cov": "HC3"}, 4, "no degree of freedom"),
    ],
)
def test_statistics_are_nan_where_inference_does_not_apply(backend, keywords, n, cause):
    X, y = make_sample(n)
    fit = gramfit.fit(X, y, backend=backend, **keywords)
    summary = fit.summary()
    assert_array_equal(summary.estimate, fit.theta)
    for name in (*INFERRED, "f_statistic", "aic", "adjusted_r2"):
        assert np.isnan(getattr(summary, name)).all()
    assert cause in summary.notes[0]
    assert "std error" not in str(summary)
    assert "nan" not in str(summary)
    with pytest.raises(ValueError, match=cause):
        fit.interval(X)


def test_descent_has_standard_errors_only_at_the_minimum(backend):
    X, y = make_sample(600)
    expected = gramfit.fit(X, y, cov="HC1", backend=backend).summary()
    summary = gramfit.fit(X, y, cov="HC1", solver="gd", backend=backend).summary()
    assert_allclose(summary.std_error, expected.std_error, rtol=1e-8)
    for stop in ({"max_iter": 1, "tol": None}, {"cost_tol": 0.1}):
        solver = gramfit.GradientDescent(learning_rate=0.1, **stop)
        summary = gramfit.fit(X, y, solver=solver, backend=backend).summary()
        assert np.isnan(summary.std_error).all()
        assert 'solver="normal"' in summary.notes[0]


def test_exact_fit_has_a_note(backend):
    x = np.arange(10.0)
    for y in (1 + x / 3, np.full(10, 7.0)):
        for cov in ("classical", "HC3"):
            summary = gramfit.fit(x, y, cov=cov, backend=backend).summary()
            assert "exact up to rounding" in str(summary)
            assert not (summary.std_error > 1e-13).any()


def test_names_are_escaped(backend):
    X, y = make_sample()
    frame = pd.DataFrame({"<b>&": X[:, 0], "two\nlines": X[:, 1], "面積": X[:, 2], "<i>": y})
    summary = gramfit.fit(frame, "<i>", backend=backend).summary()
    page = summary._repr_html_()
    assert "&lt;b&gt;&amp;" in page
    assert "<b>" not in page
    assert "<i>" not in page
    header, _, *rows = str(summary).splitlines()[2:7]
    assert [len(header) - len(row) for row in rows] == [0, 0, 2]
    assert rows[1].startswith("two\\nlines")


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_the_table_converts_to_a_frame(library):
    summary = gramfit.fit(*make_sample()).summary()
    frame = summary.to_frame(library)
    assert type(frame).__module__.startswith(library)
    assert_array_equal(np.asarray(frame["std_error"]), summary.std_error)
    assert tuple(np.asarray(frame["term"])) == summary.names


def test_a_pickled_fit_has_the_same_summary(backend):
    fit = gramfit.fit(*make_sample(), cov="HC2", backend=backend)
    assert str(pickle.loads(pickle.dumps(fit)).summary()) == str(fit.summary())


@pytest.mark.parametrize("level", [0, 1, 95, np.nan, "0.95", True])
def test_a_bad_level_is_refused(level):
    with pytest.raises((ValueError, TypeError), match="level must be"):
        gramfit.fit(*make_sample()).summary(level)


def test_dropped_rows_and_baselines_are_reported(tmp_path):
    X, y = make_sample()
    frame = pd.DataFrame(
        {"x": X[:, 0], "city\x1b": np.tile(["Oslo", "Bern\a", "Rome"], 20), "y": y}
    )
    frame.loc[:12, "x"] = np.nan
    original = gramfit.fit(frame, "y", weights=np.arange(60) < 58, missing="drop")
    original.save(tmp_path / "fit.json")
    for fit in (original, gramfit.load(tmp_path / "fit.json")):
        summary = fit.summary()
        assert (fit.n_rows, fit.n_dropped, summary.n_dropped) == (45, 13, 13)
        assert summary.baselines == {"city\x1b": "Bern\a"}
        assert r"Baseline levels: city\x1b = 'Bern\x07'." in repr(summary)
        for text in (repr(fit), repr(summary)):
            assert "45 rows, 13 dropped" in text.splitlines()[0]
            assert text.replace("\n", "").isprintable()
    assert "dropped" not in repr(gramfit.fit(X, y))
