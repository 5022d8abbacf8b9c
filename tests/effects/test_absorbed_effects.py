"""Fits with absorbed effects, against exact dummy-variable fits and published numbers."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import gramfit
from exact_effects import assert_matches_exact, find_kept_rows, solve_with_dummies
from gramfit.solvers.absorption import schur


def draw_panel(seed, level_counts=(12, 6), row_count=48):
    rng = np.random.default_rng(seed)
    effects = [rng.integers(count, size=row_count) for count in level_counts]
    total = sum(
        rng.integers(-9, 9, count)[c] for count, c in zip(level_counts, effects, strict=True)
    )
    X = rng.integers(-40, 40, (row_count, 2)) / 8 + total[:, None]
    return X, X @ [1.0, -2.0] + total + rng.integers(-40, 40, row_count) / 16, effects


def make_chain(row_count):
    """Each worker links two adjacent firms. `v` is orthogonal to both effects."""
    k = np.arange(row_count)
    return k // 4, k // 4 + k % 2, np.tile([1.0, 1, -1, -1], row_count // 4)


def test_singletons_are_removed_until_none_is_left(backend):
    worker, firm = [0, 0, 0, 1, 1, 1, 2, 2, 3], [0, 1, 1, 0, 0, 1, 1, 2, 2]
    x, y = [1, 2, 4, 3, 1, 5, 2, 6, 3], [2, 3, 8, 5, 4, 9, 1, 7, 4]
    fit = gramfit.fit(x, y, absorb=[worker, firm], cov="HC1", backend=backend)
    summary = fit.summary()
    assert (fit.n_rows, summary.n_singletons, summary.df_residual, fit.n_dropped) == (6, 3, 2, 0)
    assert_allclose([fit.coef[0], summary.std_error[0]], [19 / 13, 0.81316825], rtol=1e-8)
    assert_allclose(fit.predict(x, absorb=[worker, firm])[6:], y[6:], rtol=1e-12)


def test_an_effect_nested_in_the_clusters_counts_as_one_parameter(backend):
    k = np.arange(12)
    fit = gramfit.fit(k**2 % 7, k**3 % 11, absorb=k // 2, clusters=k // 4, backend=backend)
    assert_allclose([fit.coef[0], fit.summary().std_error[0]], [-7 / 19, 0.74202662], rtol=1e-8)


def test_a_regressor_that_the_effects_absorb_is_named(backend):
    worker, firm, v = make_chain(800)
    frame = pd.DataFrame({"y": 2 * v - firm, "x": firm * 1.0, "v": v, "w": worker, "f": firm})
    with pytest.warns(gramfit.RankWarning, match="'x' is redundant: the effects absorb it"):
        fit = gramfit.fit(frame, "y", absorb=["w", "f"], backend=backend)
    assert fit.redundant == ("x",)
    assert_allclose(fit.coef, [0, 2], rtol=1e-12)
    with pytest.raises(ValueError, match="'x' is redundant"):
        gramfit.fit(frame, "y", absorb=["w", "f"], redundant="raise", backend=backend)


def test_a_poorly_connected_panel_converges(backend):
    worker, firm, v = make_chain(800)
    fit = gramfit.fit(v + firm, 2 * v - firm, absorb=[worker, firm], backend=backend)
    assert_allclose(fit.coef, [2], rtol=1e-12)
    assert_allclose(list(fit.fixed_effects["effect1"].values()), -3 * np.arange(201), atol=1e-8)


@pytest.mark.parametrize("has_third_effect", [False, True])
def test_a_long_chain_converges_in_few_iterations(backend, has_third_effect, monkeypatch):
    monkeypatch.setattr(schur, "MAX_ITERATIONS", 40)
    worker, firm, v = make_chain(40_000)
    effects = [worker, firm] + [worker % 7 + firm % 2] * has_third_effect
    trend = np.sqrt(worker) + np.sin(firm / 1000)
    fit = gramfit.fit(v + trend, 2 * v - 3 * trend, absorb=effects, backend=backend)
    assert_allclose(fit.coef, [2], rtol=1e-12)
    assert_allclose(fit.predict(v + trend, absorb=effects), 2 * v - 3 * trend, atol=1e-9)


def test_each_connected_component_lowers_the_rank(backend):
    k = np.arange(8)
    fit = gramfit.fit(k**2 % 7, k**3 % 11, absorb=[k // 2, 2 * (k // 4) + k % 2], backend=backend)
    assert fit.summary().df_residual == 1
    assert_allclose([fit.coef[0], fit.summary().std_error[0]], 2 / 3, rtol=1e-12)


def test_the_values_of_the_effects_are_weighted(backend):
    x, y, weights = [0, 1, 2, 0, 1, 2], [1, 2, 6, 4, 7, 7], [1, 1, 4, 2, 1, 1]
    fit = gramfit.fit(x, y, absorb={"group": list("aaabbb")}, weights=weights, backend=backend)
    assert_allclose(fit.coef, [2.24], rtol=1e-13)
    assert fit.fixed_effects == {"group": pytest.approx({"a": 1.14, "b": 3.82}, rel=1e-13)}


@pytest.mark.parametrize("level_counts", [(14,), (16, 9), (4, 20), (10, 8, 3), (3, 12, 5, 4)])
@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_match_exact_dummy_variable_fits(backend, level_counts, seed):
    X, y, effects = draw_panel(seed, level_counts)
    weights = np.random.default_rng(seed).integers(1, 9, len(y)) / 4 if seed else None
    clusters = effects[0] // 2 if seed % 2 else np.arange(len(y)) % 7
    expected = solve_with_dummies(X, y, effects, weights, clusters)
    for cov in ("classical", "HC0", "HC1", "cluster"):
        option = {"clusters": clusters} if cov == "cluster" else {"cov": cov}
        fit = gramfit.fit(X, y, absorb=effects, weights=weights, backend=backend, **option)
        assert_matches_exact(fit, expected, cov)
    assert_allclose(fit.predict(X, absorb=effects), expected.fitted, atol=1e-9)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("max_jacobi_iterations", [0, 30])
def test_sparse_graphs_with_many_components(backend, seed, max_jacobi_iterations, monkeypatch):
    monkeypatch.setattr(schur, "_MAX_JACOBI_ITERATIONS", max_jacobi_iterations)
    X, y, (worker, firm) = draw_panel(seed, (30, 8), 70)
    effects = [worker, firm + 8 * (worker % 3)]
    fit = gramfit.fit(X, y, absorb=effects, backend=backend)
    expected = solve_with_dummies(X, y, effects)
    assert_matches_exact(fit, expected)
    assert_allclose(fit.predict(X, absorb=effects), expected.fitted, atol=1e-9)


def test_the_rank_of_three_collinear_effects_is_exact(backend):
    X, y, (age, period) = draw_panel(0, (5, 6), 80)
    effects = [age, period, period - age]
    fit = gramfit.fit(X, y, absorb=effects, backend=backend)
    assert_matches_exact(fit, solve_with_dummies(X, y, effects))


def test_collinear_effects_converge_without_a_dense_factor(backend, monkeypatch):
    monkeypatch.setattr(schur, "MAX_DENSE_LEVELS", 0)
    X, y, (age, period) = draw_panel(0, (5, 6), 80)
    effects = [age, period, period - age, age // 2]
    fit, expected = (
        gramfit.fit(X, y, absorb=effects, backend=backend),
        solve_with_dummies(X, y, effects),
    )
    assert_allclose(fit.coef, expected.coef, rtol=1e-11)
    assert fit.summary().df_residual == expected.residual_df - 1  # the linear trend is counted


def make_hard_columns(kind, X, y, effects):
    rng = np.random.default_rng(1)
    level_values = rng.normal(size=12)[effects[0]] + rng.normal(size=6)[effects[1]]
    match kind:
        case "dominant effects":
            return X + 1e11 * level_values[:, None], y - 1e9 * level_values
        case "offset":
            return X + 1e13, y - 1e12
        case "collinear":
            return np.c_[X[:, 0], X[:, 0] + 1e-7 * X[:, 1]] + level_values[:, None], y
        case "large integers":
            return (X * 8).astype(np.int64) + 2**60 + 2**35 * effects[0][:, None], y
        case "tiny residuals":
            return X, X @ [1.0, 3.0] + level_values + 1e-7 * y
        case "float32":
            return X.astype(np.float32) / 3, y
        case "units":
            return X * [1e-160, 1e140], y * 1e100


@pytest.mark.parametrize(
    "kind",
    [
        "dominant effects",
        "offset",
        "collinear",
        "large integers",
        "tiny residuals",
        "float32",
        "units",
    ],
)
def test_hard_columns_keep_the_guarantee(backend, kind):
    X, y, effects = draw_panel(4)
    X, y = make_hard_columns(kind, X, y, effects)
    expected = solve_with_dummies(X, y, effects)
    assert_matches_exact(gramfit.fit(X, y, absorb=effects, backend=backend), expected)
    assert_matches_exact(
        gramfit.fit(X, y, absorb=effects, cov="HC1", backend=backend), expected, "HC1"
    )


@pytest.mark.parametrize("ratio", [1e-200, 1e-9, 1e9])
def test_uneven_weights_keep_the_guarantee(backend, ratio):
    X, y, effects = draw_panel(5)
    weights = np.where(np.arange(48) % 5 * (ratio > 1e-100), 1.0, ratio)
    fit = gramfit.fit(X, y, absorb=effects, weights=weights, backend=backend)
    assert_matches_exact(fit, solve_with_dummies(X, y, effects, weights))


def test_an_outlier_in_a_singleton_row_changes_nothing(backend):
    X, y, effects = draw_panel(6)
    effects[0][0], X[0], y[0] = 99, 1e17, -1e19
    fit = gramfit.fit(X, y, absorb=effects, backend=backend)
    assert_matches_exact(fit, solve_with_dummies(X, y, effects))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_relation_through_the_effects_is_judged_by_the_original_rounding(backend, dtype):
    X, y, effects = draw_panel(7)
    age = (X[:, 0] / 3 + 1000 / (effects[0] + 7.0)).astype(dtype)
    with pytest.warns(gramfit.RankWarning, match=r"x2 = 0.3333\d*·x0 \+ absorbed effects"):
        fit = gramfit.fit(
            np.c_[X.astype(dtype), age], y, absorb=effects, redundant="drop", backend=backend
        )
    expected = solve_with_dummies(X, y, effects)
    assert_allclose(fit.coef, [*expected.coef, 0], rtol=1e-10)
    assert_allclose(fit.summary().std_error[:2], expected.errors["classical"], rtol=1e-8)


def test_a_float32_column_that_varies_in_one_row_is_kept(backend):
    group = np.arange(20_000) % 10
    x, y = (1000 + group).astype(np.float32), np.zeros(20_000)
    x[0], y[0] = 1000.015625, 1.0
    assert_allclose(gramfit.fit(x, y, absorb=group, backend=backend).coef, [64], rtol=1e-10)


def test_an_unconverged_answer_is_never_returned(monkeypatch):
    monkeypatch.setattr(schur, "MAX_ITERATIONS", 1)
    worker, firm, v = make_chain(800)
    with pytest.raises(ValueError, match="did not converge"):
        gramfit.fit(v + firm + worker**2, 2 * v - firm, absorb=[worker, firm])


def test_ridge_penalizes_the_terms_and_not_the_effects(backend):
    X, y, effects = draw_panel(8)
    fit = gramfit.fit(X, y, absorb=effects, ridge=30, backend=backend)
    expected = solve_with_dummies(X, y, effects, ridge=30)
    assert_allclose([*fit.coef, fit.r2], [*expected.coef, expected.r2], rtol=1e-10)
    assert_allclose(fit.predict(X, absorb=effects), expected.fitted, atol=1e-9)


def test_several_targets_with_missing_values_and_a_categorical_regressor(backend):
    X, y, effects = draw_panel(9, row_count=70)
    kind, weights = np.array(list("abc"))[np.arange(70) % 3], 1.0 + np.arange(70) % 4
    frame = pd.DataFrame({"x": X[:, 0], "kind": kind, "y": y, "z": X[:, 1], "w": weights})
    frame["worker"], frame["firm"] = effects[0] * 1.0, effects[1].astype(str)
    frame.loc[0, "x"] = frame.loc[1, "worker"] = frame.loc[2, "firm"] = frame.loc[3, "z"] = np.nan
    frame.loc[4, "w"] = 0
    options = {"absorb": ["worker", "firm"], "weights": "w", "cov": "HC1", "backend": backend}
    fit = gramfit.fit(frame, ["y", "z"], missing="drop", **options)
    assert (fit.names, fit.n_dropped) == (("x", "kind[b]", "kind[c]"), 4)
    columns, summary = np.c_[X[:, 0], kind == "b", kind == "c"][5:], fit.summary()
    for target, values in enumerate([y, X[:, 1]]):
        expected = solve_with_dummies(columns, values[5:], [e[5:] for e in effects], weights[5:])
        assert_allclose(fit.coef[target], expected.coef, rtol=1e-10)
        assert_allclose(summary.std_error[target], expected.errors["HC1"], rtol=1e-8)
        assert_allclose(fit.within_r2[target], expected.within_r2, rtol=1e-9)
        assert_allclose(fit.predict(frame)[5:, target], expected.fitted, atol=1e-9)
    assert np.isnan(fit.predict(frame)[:3]).all()
    with pytest.raises(ValueError, match=r"absorb='worker' has NaN or a missing value in row 1"):
        gramfit.fit(frame.fillna({"x": 0, "z": 0}), ["y", "z"], **options)


def test_effects_without_a_regressor(backend):
    _, y, effects = draw_panel(10)
    fit = gramfit.fit(pd.DataFrame({"y": y, "g": effects[0]}), "y", absorb="g", backend=backend)
    means = pd.Series(y).groupby(effects[0]).mean()
    assert fit.fixed_effects == {"g": pytest.approx(means.to_dict())}
    assert_allclose(fit.predict(pd.DataFrame({"g": effects[0]})), means[effects[0]])
    kept = find_kept_rows(effects[:1])
    assert_allclose(fit.r2, means[effects[0][kept]].var(ddof=0) / y[kept].var())
    assert fit.summary().df_residual == 48 - len(means)
    assert "within R²" in repr(fit.summary())


def test_combined_effects_and_sparse_regressors():
    X, y, (first, second) = draw_panel(11, (4, 3))
    expected = solve_with_dummies(X, y, [first * 3 + second])
    frame = pd.DataFrame({"u": X[:, 0], "v": X[:, 1], "y": y, "a": first, "b": second.astype(str)})
    fit = gramfit.fit(frame, "y", absorb=[("a", "b")])
    assert_matches_exact(fit, expected)
    assert (0, "1") in fit.fixed_effects["a:b"]
    assert_allclose(fit.predict(frame), expected.fitted, atol=1e-9)
    assert_matches_exact(gramfit.fit(sparse.csr_array(X), y, absorb=first * 3 + second), expected)


def test_the_bits_do_not_depend_on_the_thread_count(backend):
    X, y, effects = draw_panel(12, (30_000, 300, 5), 270_000)
    fits = [gramfit.fit(X, y, absorb=effects, threads=n, backend=backend) for n in (1, 3)]
    assert_array_equal(fits[0].coef, fits[1].coef)
    assert fits[0].fixed_effects == fits[1].fixed_effects


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.01293303375124, 0.02104860414377]),
        ({"cov": "HC1"}, [0.01910075342127, 0.05287010984035]),
        ({"clusters": "firm"}, [0.01147547751653, 0.04788372755703]),
        ({"clusters": "year"}, [0.01886382038088, 0.04962771423878]),
        ({"clusters": ["firm", "year"]}, [0.01134758065562, 0.04353710701443]),
    ],
)
def test_the_grunfeld_data_agree_with_fixest(backend, options, expected):
    """The numbers are those of feols(invest ~ value + capital | firm + year) in fixest 0.14."""
    frame = sm.datasets.grunfeld.load_pandas().data
    fit = gramfit.fit(frame, "invest", absorb=["firm", "year"], backend=backend, **options)
    summary, effects = fit.summary(), fit.fixed_effects
    assert_allclose(summary.std_error, expected, rtol=1e-10)
    assert_allclose(fit.coef, [0.1166811320969, 0.3514356941574], rtol=1e-11)
    assert_allclose(
        [summary.r2, summary.adjusted_r2, summary.within_r2, summary.log_likelihood, summary.aic],
        [0.9526976271860, 0.9448977678390, 0.7252669941887, -1153.01185329, 2370.023706581],
        rtol=1e-10,
    )
    values = [effects["firm"]["IBM"], effects["year"][1935], effects["year"][1954]]
    assert_allclose(values, [11.63036047535, 0, -81.79390962612], rtol=1e-10)
    assert summary.effects == {"firm": 11, "year": 20}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "HC3"}, "leverage"),
        ({"degree": 2}, "degree=2 cannot be combined"),
        ({"solver": "gd"}, "solver='gd' cannot be combined"),
        ({"absorb": np.arange(48)}, "All 48 rows are singletons"),
        ({"absorb": [np.zeros(48), np.zeros(47)]}, "absorb='effect1' has 47"),
        ({"absorb": "firm"}, "^absorb='firm' names a column"),
        ({"absorb": {"a": "b"}}, "must be an array of labels"),
        ({"weights": -np.ones(48)}, "weights has a negative value"),
        ({"weights": np.zeros(48)}, "All weights are zero"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    X, y, effects = draw_panel(0)
    with pytest.raises((ValueError, TypeError), match=message):
        gramfit.fit(X, y, **{"absorb": effects} | options)


@pytest.mark.parametrize("row", [0, 1])
def test_a_value_that_is_not_finite_is_located(backend, row):
    X, y, effects = draw_panel(0, row_count=1000)
    X[row, 1] = np.inf
    with pytest.raises(ValueError, match=f"X has infinity in row {row}, column 1"):
        gramfit.fit(X, y, absorb=effects, backend=backend)
