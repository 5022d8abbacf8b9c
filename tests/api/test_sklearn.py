import inspect
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import linear_model
from sklearn.exceptions import NotFittedError, SkipTestWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.utils import estimator_checks

import exact
from gramfit.sklearn import LinearRegression, Ridge
from gramfit.solvers import conjugate_gradient

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3)) * [1, 10, 0.5] + [0, 5, -2]
Y = X @ rng.normal(size=(3, 3)) + rng.normal(size=(60, 3)) + 4
y, WEIGHTS = Y[:, 0], rng.uniform(0.5, 2, 60)
both = pytest.mark.parametrize("kind", [LinearRegression, Ridge])


def get_sklearn_class(kind):
    return getattr(linear_model, kind.__name__)


def assert_same(estimator, reference, rows=X, tolerance=1e-9):
    for actual, expected in [
        (estimator.coef_, reference.coef_),
        (estimator.intercept_, reference.intercept_),
        (estimator.predict(rows), reference.predict(rows)),
    ]:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@both
def test_check_estimator(kind, backend):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SkipTestWarning)
        results = estimator_checks.check_estimator(kind(backend=backend))
    assert sum(result["status"] == "passed" for result in results) > 50
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind(backend=backend))


@both
def test_the_parameters_are_those_of_the_sklearn_class(kind):
    assert get_sklearn_class(kind)().get_params().items() <= kind().get_params().items()
    assert {"degree", "solver", "backend"} <= set(inspect.signature(kind).parameters)


@both
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("target", [y, Y[:, :1], Y], ids=["flat", "column", "three"])
@pytest.mark.parametrize("weights", [None, WEIGHTS, 3.0], ids=["plain", "weights", "scalar"])
def test_results_match_in_value_and_shape(kind, intercept, target, weights, backend):
    estimator = kind(fit_intercept=intercept, backend=backend).fit(X, target, weights)
    reference = get_sklearn_class(kind)(fit_intercept=intercept).fit(X, target, weights)
    assert_same(estimator, reference)
    assert estimator.rank_ == 3
    if kind is LinearRegression:
        assert estimator.singular_ == pytest.approx(reference.singular_)


@pytest.mark.parametrize("shape", [(60, 3), (20, 130)])
def test_an_alpha_for_each_target(shape, backend):
    rows, alpha = np.random.default_rng(1).normal(size=shape) + 3, np.array([30.0, 0.1, 30.0])
    reference = linear_model.Ridge(alpha).fit(rows, Y[: len(rows)])
    assert_same(Ridge(alpha, backend=backend).fit(rows, Y[: len(rows)]), reference, rows)
    assert_same(Ridge(alpha, backend=backend).partial_fit(rows, Y[: len(rows)]), reference, rows)
    with pytest.raises(ValueError, match="3 values for 1 targets"):
        Ridge(alpha).fit(X, y)


@pytest.mark.parametrize("solver", ["svd", "cholesky", "lsqr", "sag", "normal", "cg", "gd"])
def test_solver_names(solver):
    estimator = Ridge(solver=solver, max_iter=5000).fit(X, y)
    assert_same(estimator, linear_model.Ridge().fit(X, y), tolerance=1e-5)


def test_positive(backend):
    reference = linear_model.LinearRegression(positive=True).fit(X, Y)
    assert (reference.coef_ == 0).any()
    assert_same(LinearRegression(positive=True, backend=backend).fit(X, Y), reference)
    estimator = LinearRegression(positive=True, backend=backend).partial_fit(X[:9], Y[:9])
    assert_same(estimator.partial_fit(X[9:], Y[9:]), reference)


@both
def test_sparse_input(kind, backend):
    sparse = scipy.sparse.coo_array(X)
    reference = get_sklearn_class(kind)().fit(X, y)
    assert_same(kind(backend=backend).fit(sparse, y), reference, sparse)
    assert_same(kind(backend=backend).partial_fit(sparse, y), reference, sparse)


@both
def test_frames_are_read_as_scikit_learn_reads_them(kind):
    mixed = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 5, "c": np.arange(60) % 4})
    for frame in (mixed, mixed.astype({"c": "category"}), pl.from_pandas(mixed)):
        target = pd.Series(y, index=np.arange(60)[::-1])
        estimator = kind().fit(frame, target)
        assert_same(estimator, get_sklearn_class(kind)().fit(mixed, y), frame)
        assert (
            estimator.feature_names_in_.tolist() == list(estimator.result_.names) == ["a", "b", "c"]
        )
        with pytest.raises(ValueError, match="same order"):
            estimator.predict(frame[["b", "a", "c"]])


def test_degree_is_polynomial_features(backend):
    reference = make_pipeline(
        PolynomialFeatures(2, include_bias=False), linear_model.LinearRegression()
    )
    estimator = LinearRegression(degree=2, backend=backend).fit(X, y)
    assert estimator.predict(X) == pytest.approx(reference.fit(X, y).predict(X))
    assert estimator.coef_ == pytest.approx(reference[-1].coef_)
    assert estimator.singular_ == pytest.approx(reference[-1].singular_)


@settings(max_examples=8)
@given(cuts=st.sets(st.integers(1, 59), max_size=5), alpha=st.sampled_from([0.0, 2.0]))
def test_partial_fit_is_exact_on_hard_data(cuts, alpha, backend):
    hard = np.column_stack([1e9 + np.arange(60), X[:, 0], X[:, 0] + 1e-7 * X[:, 1]])
    model = Ridge(alpha, backend=backend)
    for rows in np.split(np.arange(60), sorted(cuts)):
        model = pickle.loads(pickle.dumps(model.partial_fit(hard[rows], y[rows], WEIGHTS[rows])))
    expected = exact.solve_least_squares(hard, y, WEIGHTS, ridge=alpha)
    exact.assert_within_error_bound(model.intercept_, model.coef_, expected)


def test_partial_fit_continues_fit_and_fit_starts_again(backend):
    rows = np.random.default_rng(2).normal(size=(800, 3))
    rows[-50:] += 1e6
    target = rows @ [1, 2, 3] + np.sin(np.arange(800))
    model = LinearRegression(backend=backend).partial_fit(X, y).fit(rows[:-50], target[:-50])
    model.partial_fit(rows[-50:], target[-50:]).partial_fit(X, y, np.zeros(60))
    exact.assert_within_error_bound(
        model.intercept_, model.coef_, exact.solve_least_squares(rows, target)
    )


@both
def test_bad_rows_get_the_usual_errors_and_change_nothing(kind, backend):
    bad = np.where(X > 12, np.nan, X)
    with pytest.raises(ValueError, match="Input X contains NaN"):
        (model := kind(backend=backend)).fit(bad, y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    model.partial_fit(X[:30], y[:30])
    for rows in (bad, np.ma.masked_greater(X, 12)):
        with pytest.raises(ValueError, match="Input X contains NaN"):
            model.predict(rows)
        with pytest.raises(ValueError, match="Input X contains NaN"):
            model.fit(rows[:, :2], y)
    with pytest.raises(ValueError, match="3 targets, but earlier calls had 1"):
        model.partial_fit(X, Y)
    with pytest.raises(ValueError, match="degree has changed"):
        model.set_params(degree=2).partial_fit(X, y)
    model.set_params(degree=1).partial_fit(X[30:], y[30:])
    assert_same(model, get_sklearn_class(kind)().fit(X, y))


def test_nulls_in_frames_get_the_usual_error():
    columns = {"a": [None, *range(59)], "b": X[:, 0]}
    for frame in (pl.DataFrame(columns), pd.DataFrame(columns).convert_dtypes()):
        with pytest.raises(ValueError, match="Input X contains NaN"):
            LinearRegression().fit(frame, y)


def test_assigned_coefficients_are_used():
    for model in (LinearRegression(), LinearRegression().fit(X, y)):
        model.coef_, model.intercept_ = np.array([1.0, 2, 3]), 4.0
        assert model.predict(X) == pytest.approx(X @ [1, 2, 3] + 4)


def test_pipelines_and_searches():
    labels = (np.arange(60) % 3)[:, None]
    one_hot = make_pipeline(OneHotEncoder(), LinearRegression()).fit(labels, y)
    assert one_hot.predict([[1]]) == pytest.approx([y[1::3].mean()])
    assert (
        linear_model.RANSACRegressor(LinearRegression(), random_state=0).fit(X, y).score(X, y) > 0
    )
    grid = {"ridge__alpha": [0.1, 10.0]}
    estimator, reference = (
        GridSearchCV(make_pipeline(StandardScaler(), model), grid, n_jobs=jobs).fit(X, y)
        for model, jobs in ((Ridge(), 2), (linear_model.Ridge(), 1))
    )
    scores = "mean_test_score"
    assert estimator.cv_results_[scores] == pytest.approx(reference.cv_results_[scores])


def test_importing_gramfit_and_fitting_arrays_loads_no_heavy_library():
    script = (
        "import sys, gramfit; gramfit.fit([1, 2, 4], [1, 2, 3], backend='numpy');"
        "print(*{'sklearn', 'scipy', 'numba', 'matplotlib', 'narwhals'} & set(sys.modules))"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout.strip() == ""


def test_dask_input_is_collected_as_scikit_learn_does():
    import dask.dataframe as dd

    lazy = dd.from_pandas(pd.DataFrame({"a": [1.0, 2, 4], "y": [3.0, 5, 9]}), npartitions=2)
    np.testing.assert_allclose(LinearRegression().fit(lazy[["a"]], lazy.y).coef_, [2])


@pytest.mark.parametrize(("closeness", "solver"), [(1, "cg"), (2**-20, "normal")])
@pytest.mark.parametrize("alpha", [0, 2**-10])
def test_wide_fits_use_float32_where_it_meets_the_error_bound(
    backend, monkeypatch, closeness, solver, alpha
):
    monkeypatch.setattr(conjugate_gradient, "_MIN_FLOAT32_COLUMNS", 32)
    draw = np.random.default_rng(1).integers
    X, y, weights = draw(-99, 99, (120, 32)) + 1000.0, draw(-99, 99, 120) * 1.0, draw(0, 4, 120)
    X[:, 1] = X[:, 0] + closeness * X[:, 1]
    model = Ridge(alpha, backend=backend).fit(X, y, weights)
    assert (model.solver_, model.rank_) == (solver, 32)
    expected = exact.solve_least_squares(X, y, weights, ridge=alpha)
    exact.assert_within_error_bound(model.intercept_, model.coef_, expected)
    assert Ridge(alpha, solver="normal", backend=backend).fit(X, y).solver_ == "normal"
    X[5, 7] = np.nan
    with pytest.raises(ValueError, match="Input X contains NaN"):
        model.fit(X, y)


def test_a_missing_weight_is_refused_in_scikit_learns_words():
    with pytest.raises(ValueError, match="Input sample_weight contains NaN"):
        LinearRegression().fit([[1], [2], [3]], [1, 2, 4], [1, np.nan, 1])
