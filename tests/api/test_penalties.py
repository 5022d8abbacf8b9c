"""Penalties by term and the lasso, through every entry point."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gramfit
from exact_lasso import ExactLasso
from gramfit.results.serialization import compute_checksum

PENALTIES = [
    {"ridge": 5.0},
    {"ridge": 5.0, "standardize": True},
    {"ridge": {"area": 1e4, "city": 2.0}},
    {"lasso": 0.05},
    {"lasso": 0.05, "ridge": 1.0, "standardize": True, "positive": True},
    {"lasso": {"city": 0.1, "city[Nice]": 0.01, "age": 3.0}},
]


def make_houses(rows=120):
    rng = np.random.default_rng(0)
    city, kind = rng.integers(4, size=rows), rng.integers(2, size=rows)
    frame = pd.DataFrame(
        {
            "area": rng.uniform(30, 200, rows),
            "city": np.array(["Agen", "Lyon", "Nice", "Paris"])[city],
            "age": rng.integers(0, 60, rows),
            "kind": np.array(["flat", "house"])[kind],
        }
    )
    return frame.assign(price=frame.area / 20 + city**2 + 2 * kind + rng.normal(size=rows))


def fit_in_batches(frame, **options):
    return gramfit.fit_batches([frame[:7], frame[7:]], target="price", **options)


def fit_from_moments(frame, **options):
    return gramfit.Moments.of(frame, "price").solve(**options)


def fit_with_dask(frame, **options):
    collection = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=3)
    return gramfit.fit(collection, "price", **options)


def fit_by_formula(frame, **options):
    return gramfit.fit(frame, "price ~ area + city + age + kind", **options)


@pytest.mark.parametrize("options", PENALTIES)
@pytest.mark.parametrize("fit", [fit_in_batches, fit_from_moments, fit_with_dask, fit_by_formula])
def test_every_entry_point_gives_the_same_fit(fit, options):
    frame = make_houses()
    expected, actual = gramfit.fit(frame, "price", **options), fit(frame, **options)
    assert len(expected.names) == 8
    assert actual.get_coefficients() == pytest.approx(expected.get_coefficients(), abs=1e-9)


@pytest.mark.parametrize("options", PENALTIES)
def test_the_order_of_the_levels_does_not_matter(options, backend):
    frame = make_houses()
    renamed = frame.replace({"Agen": "Tours", "flat": "studio"})
    first, second = (gramfit.fit(f, "price", backend=backend, **options) for f in (frame, renamed))
    np.testing.assert_allclose(first.predict(frame), second.predict(renamed), rtol=1e-10)
    assert first.coef[1] == pytest.approx(second.get_coefficients()["city[Tours]"], abs=1e-10)


def test_groups_windows_and_the_cost_have_every_dummy_too():
    frame = make_houses()
    fit = gramfit.fit(frame, "price", ridge=3)
    groups = gramfit.fit_groups(frame, "price", np.zeros(120), ridge=3)
    windows = gramfit.fit_rolling(frame, "price", 120, ridge=3)
    np.testing.assert_allclose([groups.coef[0], windows.coef[-1]], [fit.coef] * 2, rtol=1e-9)
    for ridge in (3, {"city": 3}):
        fit = gramfit.fit(frame, "price", ridge=ridge)
        cost, gradient = gramfit.cost_and_gradient(frame, "price", fit.theta, ridge=ridge)
        assert cost == pytest.approx(fit.cost, rel=1e-12)
        np.testing.assert_allclose(gradient, 0, atol=1e-10)


@pytest.mark.parametrize("options", [*PENALTIES, {"lasso": [0.1] * 7 + [0], "ridge": [0] * 8}])
def test_saved_and_pickled_fits_keep_their_penalties(options, tmp_path):
    frame = make_houses()
    fit = gramfit.fit(frame, "price", **options)
    fit.save(tmp_path / "fit.json")
    for copy in (gramfit.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert (copy.options, copy.cost, copy.solver) == (fit.options, fit.cost, fit.solver)
        assert copy.predict(frame).tolist() == fit.predict(frame).tolist()
        assert str(copy.summary()) == str(fit.summary())


def test_a_ridge_fit_in_format_1_keeps_its_baseline():
    fit = gramfit.load(Path(__file__).parents[1] / "data" / "ridge-fit-format-1.json")
    assert (fit.names, fit.options.ridge) == (("city[Nice]",), 1.0)
    np.testing.assert_allclose(fit.predict({"city": ["Lyon", "Nice"]}), [3, 5], rtol=1e-15)


def test_a_saved_penalty_must_match_the_terms(tmp_path):
    gramfit.fit(make_houses(), "price", lasso={"age": 1}).save(path := tmp_path / "fit.json")
    content = json.loads(path.read_text())
    content["sections"]["penalties"]["lasso"]["names"] = ["height"]
    path.write_text(json.dumps(content | {"sha256": compute_checksum(content)}))
    with pytest.raises(ValueError, match="height"):
        gramfit.load(path)


@pytest.mark.parametrize("extra", [{}, {"cov": "HC1"}, {"clusters": np.arange(120) % 9}])
def test_the_summary_says_why_there_are_no_standard_errors(extra):
    summary = gramfit.fit(make_houses(), "price", lasso=0.1, **extra).summary()
    assert np.isnan(summary.std_error).all()
    assert "A lasso penalty selects the terms" in summary.notes[0]


@pytest.mark.parametrize(
    "options", [{"lasso": 0.2}, {"ridge": [9.0, 0.0]}, {"lasso": 0.1, "standardize": True}]
)
def test_absorbed_effects_are_not_penalized(options):
    frame = make_houses()
    X, y = frame[["area", "age"]], frame.price
    fit = gramfit.fit(X, y, absorb=frame.city, **options)
    X, y = (each - each.groupby(frame.city).transform("mean") for each in (X, y))
    np.testing.assert_allclose(fit.coef, gramfit.fit(X, y, **options).coef, rtol=1e-10)
    residuals = frame.price - fit.predict(frame[["area", "age"]], absorb=frame.city)
    np.testing.assert_allclose(residuals.groupby(frame.city).mean(), 0, atol=1e-10)


@pytest.mark.parametrize("solver", ["auto", "cg", "gd"])
@pytest.mark.parametrize("options", [{"ridge": [1, 50, 3]}, {"ridge": 20, "standardize": True}])
def test_every_solver_applies_a_ridge_by_term(solver, options, backend):
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(40, 3)) * [1, 10, 0.1], rng.normal(size=40)
    fit = gramfit.fit(X, y, solver=solver, backend=backend, **options)
    expected = gramfit.fit(X, y, backend=backend, **options)
    ExactLasso(X, y, **options).assert_is_minimum(expected.intercept, expected.coef)
    np.testing.assert_allclose(fit.theta, expected.theta, atol=1e-5)


@pytest.mark.parametrize(
    ("columns", "to_storage", "options"),
    [
        (150, np.asarray, {"ridge": 2.0, "standardize": True}),
        (150, sparse.csr_array, {"ridge": 1 + np.arange(150), "intercept": False}),
        (150, np.asarray, {"ridge": np.minimum(np.arange(150), 2)}),
        (15, np.asarray, {"ridge": 0.5, "degree": 2, "weights": np.arange(20) % 4}),
        (15, np.asarray, {"ridge": 0.5, "degree": 2, "standardize": True, "intercept": False}),
        (15, np.asarray, {"degree": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore::gramfit.RankWarning")
def test_wide_fits_equal_those_from_the_moments(columns, to_storage, options):
    rng = np.random.default_rng(2)
    X, y = rng.normal(2, 1, (20, columns)) * rng.uniform(0.5, 3, columns), rng.normal(size=20)
    fit = gramfit.fit(to_storage(X), y, **options)
    expected = gramfit.fit_batches(
        [(X, y, options.get("weights"))], **{k: v for k, v in options.items() if k != "weights"}
    )
    np.testing.assert_allclose(fit.theta, expected.theta, atol=1e-11)
    assert fit.solution.moments is None or not np.all(options.get("ridge", 1))
    np.testing.assert_allclose(fit.predict(X + 1), expected.predict(X + 1), atol=1e-10)
    assert (fit.cost, fit.redundant) == (pytest.approx(expected.cost), expected.redundant)


def test_a_standardized_ridge_on_more_columns_than_the_moments_can_hold():
    rng = np.random.default_rng(3)
    X, y = rng.normal(size=(10, 10_500)) * rng.uniform(0.1, 9, 10_500), rng.normal(size=10)
    expected = gramfit.fit(X / X.std(axis=0), y, ridge=50).coef / X.std(axis=0)
    np.testing.assert_allclose(gramfit.fit(X, y, ridge=50, standardize=True).coef, expected, 1e-8)


@pytest.mark.parametrize(
    "options",
    [
        {"ridge": {"g": 2.0}},
        {"ridge": {"x": 9.0}},
        {"ridge": 2.0, "standardize": True},
        {"lasso": 1e-3},
    ],
)
def test_a_column_with_many_levels(options):
    rng = np.random.default_rng(4)
    frame = pd.DataFrame({"g": pd.Categorical(np.arange(900) % 300), "x": rng.normal(size=900)})
    y = frame.x + np.arange(900) % 300 / 100 + rng.normal(size=900)
    fit = gramfit.fit(frame, y, **options)
    dense = pd.get_dummies(frame, dtype=float)[[f"g_{k}" for k in range(300)] + ["x"]].to_numpy()
    if isinstance(ridge := options.get("ridge"), dict):
        options = {"ridge": [ridge.get("g", 1e-9)] * 300 + [ridge.get("x", 0)]}
    np.testing.assert_allclose(fit.theta, gramfit.fit(dense, y, **options).theta, atol=1e-7)


def test_a_standardized_constant_column():
    X, y = np.column_stack([np.full(6, 0.1), np.arange(6)]), 5 + np.arange(6.0)
    assert gramfit.fit(X, y, ridge=1, standardize=True).coef[0] == 0
    with_intercept = gramfit.fit(X[:, 1], y, lasso=0.5, standardize=True).theta
    fit = gramfit.fit(X, y, lasso=0.5, standardize=True, intercept=False)
    np.testing.assert_allclose(fit.coef * [0.1, 1], with_intercept, rtol=1e-12)


def test_a_series_is_matched_by_name():
    frame = make_houses()[["area", "age", "price"]]
    fit = gramfit.fit(frame, "price", lasso=pd.Series({"age": 1e3, "area": 0.1}))
    assert fit.coef.tolist() == gramfit.fit(frame, "price", lasso=[0.1, 1e3]).coef.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lasso": -1}, "lasso must be finite and at least 0"),
        ({"lasso": "0.1"}, "lasso must be a number"),
        ({"lasso": [[1, 2], [3]]}, "one number per term or a dict"),
        ({"lasso": {"age": np.nan}}, r"lasso\['age'\] must be finite"),
        ({"ridge": [1, 2]}, "ridge has 2 values, but there are 8 terms"),
        ({"lasso": {"intercept": 1}}, "lasso names 'intercept', but the terms are"),
        ({"standardize": 1}, "standardize must be True or False"),
        ({"lasso": 1, "solver": "gd"}, "lasso needs the active-set method"),
        ({"ridge": {"age": 1}, "solver": "cg"}, "a ridge above 0 for every term"),
    ],
)
def test_bad_penalties_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gramfit.fit(make_houses(), "price", **options)


def test_batched_fits_and_instruments_refuse_what_they_cannot_apply():
    frame = make_houses().assign(z=np.arange(120.0))
    with pytest.raises(ValueError, match="fit_groups takes one ridge for all terms"):
        gramfit.fit_groups(frame, "price", "kind", ridge={"age": 1})
    with pytest.raises(ValueError, match=r"instrument|two-stage"):
        gramfit.fit(frame, "price ~ area + [age ~ z]", lasso=0.1)


def test_a_lasso_on_more_levels_than_the_moments_can_hold():
    rng = np.random.default_rng(5)
    levels, x = rng.permutation(36_000) % 12_000, rng.normal(size=36_000)
    y = x + 9 * (levels % 100 == 0) + rng.normal(size=36_000)
    fit = gramfit.fit(pd.DataFrame({"g": pd.Categorical(levels), "x": x}), y, lasso=3e-4)
    residuals = y - fit.intercept - fit.coef[levels] - fit.coef[-1] * x
    gradient = np.append(np.bincount(levels, residuals), x @ residuals) / 36_000
    assert np.flatnonzero(fit.coef).tolist() == list(range(0, 12_001, 100))
    np.testing.assert_allclose(gradient[::100], 3e-4, rtol=1e-10)
    assert np.abs(gradient[fit.coef == 0]).max() < 3e-4


def test_a_polynomial_of_dummies_has_the_same_lasso_in_a_path():
    frame = make_houses()
    fit = gramfit.fit(frame, "price", degree=2, lasso=0.05, standardize=True)
    path = gramfit.fit_path(frame, "price", degree=2, lassos=[1, 0.05], standardize=True)
    np.testing.assert_allclose(path.coef[1], fit.coef, atol=1e-9)
    in_batches = fit_in_batches(frame, degree=2, lasso=0.05, standardize=True)
    np.testing.assert_allclose(in_batches.predict(frame), fit.predict(frame), rtol=1e-9)


def test_series_is_matched_by_its_integer_index():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)))
    y = X[0] + X[1]
    for lasso in pd.Series({1: 1e3, 0: 0.0}), pd.Series([0.0, 1e3]):
        assert np.flatnonzero(gramfit.fit(X, y, lasso=lasso).coef).tolist() == [0]
    with pytest.raises(ValueError, match="lasso has several values for '0'"):
        gramfit.fit(X, y, lasso=pd.Series([1.0, 2.0], index=[0, 0]))


@pytest.mark.parametrize("term", ["x:city", "poly(x, 2)"])
def test_formula_term_name_stands_for_its_coefficients(term):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(30, 3)), columns=["x", "z", "y"])
    fit = gramfit.fit(frame.assign(city=["a", "b", "c"] * 10), f"y ~ z + {term}", lasso={term: 1e3})
    assert len(fit.coef) > 2
    assert [name for name, value in zip(fit.names, fit.coef, strict=True) if value] == ["z"]
