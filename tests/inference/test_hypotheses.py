"""Covariance matrices, Wald tests and ANOVA, against exact arithmetic and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gramfit
from exact import solve_linear_system, to_rational
from exact_inference import build_design_matrix, compute_covariance

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.RankWarning")


def compute_exact_f(X, y, R, q=0.0, weights=None, intercept=True, degree=1, **keywords):
    A, R = build_design_matrix(X, intercept, degree), to_rational(R)
    w = to_rational(np.ones(len(y)) if weights is None else weights)
    theta = solve_linear_system(A.T @ (w[:, None] * A), A.T @ (w * to_rational(y)))
    covariance = compute_covariance(X, y, weights, intercept, degree, **keywords)
    effect = R @ theta - to_rational(q)
    return float(effect @ solve_linear_system(R @ covariance @ R.T, effect) / len(R))


def make_problem(kind, row_count=24):
    rng = np.random.default_rng(1)
    X, noise = rng.normal(size=(row_count, 3)), rng.normal(size=row_count)
    if kind == "polynomial":
        return 2000 + np.arange(row_count) / 4, noise, {"degree": 4}
    y = X @ [1, 0.5, 0] + noise
    if kind == "collinear":
        X[:, 1] = X[:, 0] + 1e-10 * X[:, 1]
    if kind == "offset":
        X, y = X + np.array([1.75e9, -3e6, 0]), y + 1e9
    if kind == "units":
        X, y = X * [1e-90, 1e70, 1], y * 1e40
    return X, y, {"intercept": kind != "origin"}


@pytest.fixture(scope="module")
def wages():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(120, 3)), columns=["a", "b", "y"])
    frame["city"] = rng.choice(["Bonn", "New York", "Paris", "a, b=(c"], 120)
    frame["y"] += frame.a + (frame.city == "Paris")
    return frame


@pytest.mark.parametrize("cov", ["classical", "HC3", "clusters"])
@pytest.mark.parametrize("kind", ["origin", "collinear", "offset", "units", "polynomial"])
def test_covariance_and_f_keep_eight_digits(backend, kind, cov):
    X, y, options = make_problem(kind, 16)
    options |= {"clusters": np.arange(16) % 8} if cov == "clusters" else {"cov": cov}
    options["weights"] = 1.0 + np.arange(16) % 3
    fit = gramfit.fit(X, y, backend=backend, **options)
    expected, errors = compute_covariance(X, y, **options).astype(float), fit.summary().std_error
    scale = np.outer(errors, errors)
    assert_allclose(fit.covariance / scale, expected / scale, atol=1e-9)
    identity = np.eye(len(errors))
    for R, q in [
        (identity, 0.0),
        (identity[-1:] + identity[-2], 0.0),
        (identity[:2], fit.theta[:2] + errors[:2]),
    ]:
        expected = compute_exact_f(X, y, R, q, **options)
        assert fit.test_hypothesis((R, q)).statistic == pytest.approx(expected, rel=1e-8)


def test_a_combination_may_cancel_a_large_offset():
    X, y, _ = make_problem("offset", 200)
    R = [[1, 1.75e9, -3e6, 0]]
    test = gramfit.fit(X, y).test_hypothesis((R, 1e9))
    assert test.statistic == pytest.approx(compute_exact_f(X, y, R, 1e9), rel=1e-8)


def test_correlations_beyond_double_double_are_refused():
    fit = gramfit.fit(1.75e9 + np.arange(9.0), np.arange(9) % 4, degree=4)
    with pytest.raises(ValueError, match="subtract an origin"):
        fit.test_hypothesis(np.eye(5))


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_tests_agree_with_statsmodels_on_public_data(cov):
    data = sm.datasets.statecrime.load_pandas().data[["murder", "poverty", "single", "urban"]]
    fit = gramfit.fit(data, "murder", cov=cov)
    reference = smf.ols("murder ~ poverty + single + urban", data).fit(
        cov_type={"classical": "nonrobust"}.get(cov, cov), use_t=True
    )
    assert_allclose(fit.covariance, reference.cov_params(), rtol=1e-9)
    assert_allclose(list(fit.get_coefficients().values()), reference.params, rtol=1e-9)
    text = "poverty = single, 2*urban = -0.01"
    test, expected = fit.test_hypothesis(text), reference.f_test(text)
    assert_allclose([test.statistic, test.p_value], [expected.fvalue, expected.pvalue], rtol=1e-9)
    assert test.df == (2, 47)
    test, expected = (
        fit.test_hypothesis("poverty + single = 1"),
        reference.t_test("poverty + single = 1"),
    )
    actual = [test.estimate, test.std_error, test.p_value]
    assert_allclose(actual, [expected.effect[0], expected.sd[0, 0], expected.pvalue], rtol=1e-9)


@pytest.mark.parametrize(
    ("text", "R", "q"),
    [
        ("a", [[0, 1, 0, 0, 0, 0]], 0),
        ("a == -1e-1", [[0, 1, 0, 0, 0, 0]], -0.1),
        ("a/-2 - -b*-3 = +.5 - intercept", [[1, -0.5, -3, 0, 0, 0]], 0.5),
        ("a = b = 1", [[0, 1, -1, 0, 0, 0], [0, 0, 1, 0, 0, 0]], [0, 1]),
        ("2*(city[New York]-city[Paris])=1", [[0, 0, 0, 2, -2, 0]], 1),
        (["city[a, b=(c]", "`b` = 2"], [[0, 0, 0, 0, 0, 1], [0, 0, 1, 0, 0, 0]], [0, 2]),
        ("city[NewYork] = 0, 3*city[New York] = 0", [[0, 0, 0, 1, 0, 0]], 0),
    ],
)
def test_text_means_its_matrix(wages, text, R, q):
    fit = gramfit.fit(wages, "y")
    test, expected = fit.test_hypothesis(text), fit.test_hypothesis((R, q))
    assert (test.statistic, test.df) == (pytest.approx(expected.statistic, rel=1e-12), expected.df)


def test_names_of_powers_and_numbers_are_usable(wages):
    fit = gramfit.fit(wages[["a", "b", "y"]].rename(columns={"b": "2"}), "y", degree=2)
    coefficients = fit.get_coefficients()
    assert fit.test_hypothesis("a*2 = 0").estimate == pytest.approx(coefficients["a*2"])
    assert fit.test_hypothesis("a * 2 = 0").estimate == pytest.approx(2 * coefficients["a"])
    assert fit.test_hypothesis("2*`2` + 2^2 = 2").estimate == pytest.approx(
        2 * coefficients["2"] + coefficients["2^2"]
    )


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("", "lacks an expression"),
        ("a = ", "lacks an expression at position 4"),
        ("a b", "lacks an operator"),
        ("(a", "unbalanced"),
        ("a * b = 0", "not linear"),
        ("a / 0", "divides by zero"),
        ("a = 1e999", "too large"),
        ("a = 1e300 * 1e300", "NaN or infinite"),
        ("a - a = 1", "involves no coefficient"),
        ("1 = 1", "involves no coefficient"),
        ("a = 1, b = 2, a = b", "'a = b' contradicts"),
        ("Intercept", "nearest names are 'intercept'"),
        ("city[Bonn] = 0", "baseline level"),
        ("print('x') = 0", 'no coefficient "print'),
        ("a" * 100_001, "limit is 100,000"),
        (np.eye(3), r"shape \(3, 3\)"),
        ((np.eye(6), [0, 1]), "q must be"),
        ((np.eye(6), np.nan), "NaN"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_hypotheses_are_refused(wages, hypothesis, message):
    with pytest.raises(ValueError, match=message):
        gramfit.fit(wages, "y").test_hypothesis(hypothesis)


@pytest.fixture(scope="module")
def wage_fit(wages):
    return gramfit.fit(wages, "y")


@given(st.lists(st.sampled_from([*"ab+-*/=,()` .0", "2", "1e3", "city[Paris]", "["]), max_size=9))
def test_any_text_gives_a_test_or_a_value_error(wage_fit, tokens):
    try:
        statistic = wage_fit.test_hypothesis("".join(tokens)).statistic
    except ValueError:
        statistic = 0.0
    assert statistic >= 0


def test_only_identified_combinations_are_tested(backend):
    X, y, _ = make_problem("plain")
    X = np.round(X * 64)
    reduced = gramfit.fit(X, y, backend=backend)
    X = np.c_[X, X[:, 0] + 2 * X[:, 1] + 5, np.full(len(y), 3.0)]
    fit = gramfit.fit(X, y, backend=backend)
    expected = reduced.test_hypothesis("x0 = 1, x2").statistic
    assert fit.test_hypothesis("x0 + x3 = 1, x2").statistic == pytest.approx(expected, rel=1e-9)
    assert np.isfinite(fit.covariance).sum() == 1
    assert fit.compute_anova().df.tolist() == [0, 0, 1, 0, 0]
    with pytest.raises(ValueError, match="do not identify 'x0'"):
        fit.test_hypothesis("x0, x2")
    dropped = gramfit.fit(X, y, redundant="drop", backend=backend)
    assert_allclose(dropped.covariance[:4, :4], reduced.covariance, rtol=1e-9)
    assert dropped.test_hypothesis("x0 = 1, x2").statistic == pytest.approx(expected, rel=1e-9)
    assert_allclose(dropped.compute_anova().statistic[:3], reduced.summary().t[1:] ** 2, rtol=1e-9)
    with pytest.raises(ValueError, match="do not identify 'x3'"):
        dropped.test_hypothesis("x3")


def test_a_singular_covariance_gives_no_statistic(wages):
    fit = gramfit.fit(wages, "y", clusters=np.arange(120) % 3)
    with pytest.raises(ValueError, match="3 constraints needs more than 3 clusters"):
        fit.test_hypothesis("a, b, intercept")
    assert np.isnan(fit.compute_anova().statistic).tolist() == [False, False, True]
    # The scores of the dummies are zero in each cluster, which leaves a covariance of rank 1.
    fit = gramfit.fit(wages[["a", "city", "y"]], "y", clusters=wages.city)
    with pytest.raises(ValueError, match="singular"):
        fit.test_hypothesis("a, city[Paris]")
    assert "No test of 'city'" in repr(fit.compute_anova())


def test_fits_without_errors_and_ambiguous_names_are_refused(wages):
    fit = gramfit.fit(wages, "y", ridge=1)
    for call in (lambda: fit.covariance, lambda: fit.test_hypothesis("a"), fit.compute_anova):
        with pytest.raises(ValueError, match="ridge"):
            call()
    fit = gramfit.fit(wages.rename(columns={"a": "intercept"}), "y")
    for call in (fit.get_coefficients, lambda: fit.test_hypothesis("intercept")):
        with pytest.raises(ValueError, match="named 'intercept'"):
            call()


def test_several_targets_and_loaded_fits_match_single_fits(wages, tmp_path):
    gramfit.fit(wages, ["y", "b"], cov="HC2").save(tmp_path / "fit.json")
    both, single = (
        gramfit.load(tmp_path / "fit.json"),
        gramfit.fit(wages.drop(columns="y"), "b", cov="HC2"),
    )
    assert_allclose(both.covariance[1], single.covariance, rtol=1e-10)
    assert both.get_coefficients()["a"][1] == pytest.approx(single.get_coefficients()["a"])
    for call in (lambda f: f.test_hypothesis("a = 1, city[Paris]"), lambda f: f.compute_anova()):
        result, expected = call(both), call(single)
        assert_allclose(result.statistic[1], expected.statistic, rtol=1e-10)
        table = result.to_frame().query("target == 'b'")
        assert_allclose(table.p_value, expected.to_frame("polars")["p_value"], rtol=1e-9)


def compute_sum_of_squares(*blocks, y):
    design = np.column_stack([np.ones(len(y)), *blocks]).astype(float)
    return np.sum((y - design @ np.linalg.lstsq(design, y, rcond=1e-10)[0]) ** 2)


def test_anova_of_a_polynomial_respects_marginality(wages):
    table = gramfit.fit(wages[["a", "city", "y"]], "y", degree=2).compute_anova()
    a, city, y = wages[["a"]].to_numpy(), pd.get_dummies(wages.city).to_numpy(), wages.y
    assert (table.terms, table.df.tolist()) == (("a", "city", "a^2", "a*city"), [1, 3, 1, 3])
    cases = [
        ([city], a),
        ([a, a**2], city),
        ([a, city, a * city], a**2),
        ([a, city, a**2], a * city),
    ]
    expected = [
        compute_sum_of_squares(*others, y=y) - compute_sum_of_squares(*others, term, y=y)
        for others, term in cases
    ]
    assert_allclose(table.sum_of_squares, expected, rtol=1e-9)


def test_anova_counts_the_identified_levels_of_nested_columns(wages):
    frame = wages.assign(region=wages.city.isin(["Bonn", "Paris"]).map({True: "EU", False: "US"}))
    table = gramfit.fit(frame, "y").compute_anova()
    assert table.df.tolist() == [1, 1, 2, 0]
    others = frame.a, frame.b, frame.region == "EU"
    full = compute_sum_of_squares(*others, pd.get_dummies(frame.city), y=frame.y)
    expected = compute_sum_of_squares(*others, y=frame.y) - full
    assert table.sum_of_squares[2] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_anova_of_a_formula_agrees_with_statsmodels(cov):
    data = sm.datasets.fair.load_pandas().data
    formula = "affairs ~ C(religious) * C(rate_marriage) + age * educ + age:C(religious)"
    table = gramfit.fit(data, formula, cov=cov).compute_anova().to_frame().set_index("term")
    robust = None if cov == "classical" else "hc3"
    expected = sm.stats.anova_lm(smf.ols(formula, data).fit(), typ=2, robust=robust)[:-1]
    assert_allclose(
        table.sort_values("statistic")[["df", "statistic", "p_value"]],
        expected.sort_values("F")[["df", "F", "PR(>F)"]],
        rtol=1e-8,
    )


def test_anova_with_an_empty_cell_compares_nested_models(wages):
    frame = wages.assign(group=np.where((wages.b > 0) & (wages.city != "Bonn"), "u", "v"))
    table = gramfit.fit(frame, "y ~ city * group").compute_anova()
    city, group = pd.get_dummies(frame.city).to_numpy(), (frame[["group"]] == "u").to_numpy()
    sums = [
        compute_sum_of_squares(*x, y=frame.y)
        for x in ([city], [group], [city, group], [city, city * group])
    ]
    assert table.df.tolist() == [3, 1, 2]
    expected = [sums[1] - sums[2], sums[0] - sums[2], sums[2] - sums[3]]
    assert_allclose(table.sum_of_squares, expected, rtol=1e-9)


def test_results_print_names_as_text(wages):
    fit = gramfit.fit(wages.rename(columns={"a": "<b>\x1b"}), "y")
    for result in (fit.test_hypothesis("<b>\x1b = 0"), fit.compute_anova()):
        assert "<b>\\x1b" in repr(result)
        assert "&lt;b&gt;" in result._repr_html_()


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.normal(size=(1200, 4)), columns=["a", "b", "z", "y"])
    return frame.assign(firm=np.arange(1200) % 300, year=np.arange(1200) // 300, w=1 + frame.z**2)


@pytest.mark.parametrize("options", [{}, {"cov": "HC1"}, {"intercept": False}])
def test_eliminated_levels_match_dense_dummies(panel, options):
    frame = panel[["a", "b", "y", "w"]].assign(firm=panel.firm.astype("category"))
    fit = gramfit.fit(frame, "y", weights="w", **options)
    assert fit.solution.elimination is not None
    X = pd.get_dummies(frame[["a", "b", "firm"]], drop_first=fit.options.intercept, dtype=float)
    dense = gramfit.fit(X, frame.y, weights=frame.w, **options)
    assert_allclose(fit.covariance, dense.covariance, rtol=1e-8, atol=1e-12)
    identity = np.eye(302)
    expected = dense.test_hypothesis(identity[2 + fit.options.intercept :]).statistic
    assert fit.compute_anova().statistic[2] == pytest.approx(expected, rel=1e-8)
    R = identity[[1, 7]] - identity[9]
    assert fit.test_hypothesis(R).statistic == pytest.approx(
        dense.test_hypothesis(R).statistic, rel=1e-9
    )
    result = fit.compute_diagnostics(frame)
    expected = dense.compute_diagnostics(X, frame.y, weights=frame.w)
    assert_allclose(result.to_frame(), expected.to_frame(), rtol=1e-8)
    assert_allclose(result.breusch_pagan, expected.breusch_pagan, rtol=1e-8)


def test_anova_of_very_many_levels_needs_no_covariance_matrix():
    rng = np.random.default_rng(0)
    y, shop = rng.normal(size=(3, 6000)), np.tile(np.arange(6000), 3)
    frame = pd.DataFrame({"shop": pd.Categorical(shop), "y": y.ravel()})
    fit = gramfit.fit(frame, "y")
    expected = 3 * y.mean(axis=0).var(ddof=1) / y.var(axis=0, ddof=1).mean()
    assert fit.compute_anova().statistic[0] == pytest.approx(expected, rel=1e-10)
    with pytest.raises(ValueError, match="limit is 5,000"):
        _ = fit.covariance
    assert "limit is 5,000" in gramfit.fit(frame, "y", cov="HC1").compute_anova().notes[0]


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ a + b | firm", {"weights": "w"}),
        ("y ~ a + b | firm + year", {"clusters": ["firm", "year"]}),
        ("y ~ a + b", {"cov": gramfit.NeweyWest(1, time="year", unit="firm")}),
        ("y ~ a + b | firm", {"cov": gramfit.DriscollKraay("year", 1)}),
        ("y ~ a + [b ~ z + w]", {}),
        ("y ~ a + [b ~ z + w] | year", {"clusters": "firm"}),
    ],
)
def test_tests_follow_the_summary_of_any_fit(panel, formula, options, tmp_path):
    gramfit.fit(panel, formula, **options).save(tmp_path / "fit.json")
    fit = gramfit.load(tmp_path / "fit.json")
    summary, anova = fit.summary(), fit.compute_anova()
    assert_allclose(np.sqrt(fit.covariance.diagonal()), summary.std_error, rtol=1e-10)
    assert_allclose(anova.p_value, summary.p_value[-2:], rtol=1e-9)
    assert np.isnan(anova.sum_of_squares).all() == ("weights" not in options)
    expected = fit.coef @ np.linalg.solve(fit.covariance[-2:, -2:], fit.coef) / 2
    assert fit.test_hypothesis("a, b").statistic == pytest.approx(expected, rel=1e-9)
    assert_allclose(
        fit.compute_diagnostics(panel).residuals, panel.y - fit.predict(panel), atol=1e-12
    )
