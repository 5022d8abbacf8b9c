"""Every entry point gives the exact fit of dense, sparse and categorical problems."""

from functools import cache
from typing import NamedTuple

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import exact
import gramfit
from gramfit.sklearn import LinearRegression, Ridge

pytestmark = pytest.mark.filterwarnings("ignore::gramfit.RankWarning")

ROW_COUNT = 60
BATCHES = [slice(0, 7), slice(7, 8), slice(8, 41), slice(41, ROW_COUNT)]


class Case(NamedTuple):
    X: object  # as the user passes it
    columns: np.ndarray  # the same variables as a dense array, dummies included
    y: np.ndarray
    weights: np.ndarray | None


@cache
def make_case(storage, is_weighted):
    rng = np.random.default_rng(11)
    columns = rng.normal(size=(ROW_COUNT, 3))
    if storage == "dense":
        X = columns = columns * [1, 1e-3, 50] + [0, 0, 2020]
    elif storage == "collinear":
        X = columns = columns[:, :1] + 1e-5 * columns
    elif storage == "float32":
        X = columns = (columns + np.array([0, 300, 1e4])).astype(np.float32)
    elif storage == "sparse":
        columns = columns * (rng.random(columns.shape) < 0.4)
        X = sparse.csr_array(columns)
    else:
        # The baseline level first appears in the last batch.
        city = np.repeat(["Paris", "Nice", "Agen"], 20)
        kind = np.array(["flat", "house"])[np.arange(ROW_COUNT) % 2]
        X = pd.DataFrame({"city": city, "area": 70 + 20 * columns[:, 0], "kind": kind})
        columns = np.column_stack([city == "Nice", city == "Paris", X.area, kind == "house"])
    y = 5 + columns @ rng.normal(size=columns.shape[1]) + rng.normal(size=ROW_COUNT)
    weights = rng.integers(0, 6, ROW_COUNT) / 2 if is_weighted else None
    return Case(X, columns, y, weights)


@cache
def compute_exact_fit(storage, is_weighted, ridge):
    case = make_case(storage, is_weighted)
    return exact.solve_least_squares(case.columns, case.y, case.weights, ridge=ridge)


def split_batches(case):
    arrays = (case.X, case.y) if case.weights is None else (case.X, case.y, case.weights)
    return [tuple(array[rows] for array in arrays) for rows in BATCHES]


def fit_in_memory(case, **options):
    return gramfit.fit(case.X, case.y, weights=case.weights, **options)


def fit_batches(case, **options):
    return gramfit.fit_batches(split_batches(case), **options)


def fit_moments(case, backend, degree=1, **options):
    batches = reversed(split_batches(case))
    parts = (gramfit.Moments.of(*batch, degree=degree, backend=backend) for batch in batches)
    return sum(parts).solve(**options)


def fit_dask(case, **options):
    if isinstance(case.X, pd.DataFrame):
        X = dd.from_pandas(case.X, npartitions=3)
    else:
        X = da.from_array(case.X, chunks=(25, -1), asarray=False)
    return gramfit.fit(X, case.y, weights=case.weights, **options)


def fit_lazy_frame(case, **options):
    X = case.X if isinstance(case.X, pd.DataFrame) else pd.DataFrame(case.columns).add_prefix("x")
    frame = pl.from_pandas(X.assign(y=case.y))
    if case.weights is not None:
        frame, options = frame.with_columns(w=case.weights), options | {"weights": "w"}
    return gramfit.fit(frame.lazy(), "y", **options)


def fit_cross_validated(case, ridge=0.0, degree=1, **options):
    options |= {"ridges": [ridge], "degrees": [degree], "weights": case.weights}
    return gramfit.cross_validate(case.X, case.y, folds=np.arange(ROW_COUNT) % 3, **options).best


def make_estimator(ridge=0.0, intercept=True, redundant="share", **options):
    options["fit_intercept"] = intercept
    return Ridge(ridge, **options) if ridge else LinearRegression(**options)


def encode_categories(case):
    """scikit-learn's estimators take numbers only."""
    return case._replace(X=case.columns) if isinstance(case.X, pd.DataFrame) else case


def fit_estimator(case, **options):
    X, _, y, weights = encode_categories(case)
    return make_estimator(**options).fit(X, y, weights).result_


def fit_estimator_incrementally(case, **options):
    estimator = make_estimator(**options)
    for batch in reversed(split_batches(encode_categories(case))):
        estimator.partial_fit(*batch)
    return estimator.result_


ROBUST_ENTRY_POINTS = [fit_in_memory, fit_batches, fit_dask, fit_lazy_frame]
FRAME_ENTRY_POINTS = [*ROBUST_ENTRY_POINTS, fit_moments, fit_cross_validated]
ENTRY_POINTS = [*FRAME_ENTRY_POINTS, fit_estimator, fit_estimator_incrementally]
STORAGES = ["dense", "collinear", "float32", "sparse", "categorical"]


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("fit_case", ENTRY_POINTS)
def test_fit_is_exact(backend, fit_case, storage):
    settings = [(False, 0.0), (True, 0.0), (True, 2.5)]
    for is_weighted, ridge in settings[: 2 if storage == "categorical" else 3]:
        case = make_case(storage, is_weighted)
        expected = compute_exact_fit(storage, is_weighted, ridge)
        fit = fit_case(case, ridge=ridge, backend=backend)
        exact.assert_within_error_bound(fit.intercept, fit.coef, expected)
        assert_allclose([fit.cost, fit.r2], [expected.cost, expected.r2], rtol=1e-8)
        assert fit.rank == case.columns.shape[1]
        assert fit.n_rows == (np.count_nonzero(case.weights) if is_weighted else ROW_COUNT)


@pytest.mark.parametrize(
    "options",
    [{"degree": 2}, {"intercept": False}, {"positive": True}, {"ridge": 2.5}],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("storage", ["dense", "sparse", "categorical"])
@pytest.mark.parametrize("fit_case", FRAME_ENTRY_POINTS[1:])
def test_options_give_the_in_memory_fit(fit_case, storage, options):
    case = make_case(storage, True)
    fit, expected = (run(case, backend="auto", **options) for run in (fit_case, fit_in_memory))
    assert (fit.names, fit.redundant, fit.rank) == (
        expected.names,
        expected.redundant,
        expected.rank,
    )
    assert_allclose(fit.theta, expected.theta, rtol=1e-8, atol=1e-12)
    assert_allclose(fit.r2, expected.r2, rtol=1e-9)
    assert_allclose(fit.predict(case.X), expected.predict(case.X), rtol=1e-9)
    assert_allclose(fit.summary().std_error, expected.summary().std_error, rtol=1e-7)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("fit_case", ENTRY_POINTS)
def test_redundant_columns_get_the_minimum_norm_solution(backend, fit_case, dtype):
    case = make_case("dense", True)
    celsius = 10 * case.columns[:, 0]
    X = np.column_stack([celsius, celsius + 273.15]).astype(dtype)
    fit = fit_case(case._replace(X=X, columns=X, y=4 + 2 * celsius), backend=backend)
    assert (fit.rank, fit.redundant) == (1, ("x1",))
    assert_allclose(fit.coef, [1, 1], rtol=1e-5)


@pytest.mark.parametrize("storage", ["dense", "sparse", "categorical"])
@pytest.mark.parametrize("fit_case", ROBUST_ENTRY_POINTS)
def test_hc0_errors_are_exact(backend, fit_case, storage):
    case = make_case(storage, False)
    design = exact.to_rational(np.column_stack([np.ones(ROW_COUNT), case.columns]))
    influence = exact.solve_linear_system(design.T @ design, design.T)
    residuals = exact.to_rational(case.y) - design @ (influence @ exact.to_rational(case.y))
    expected = np.sqrt(((influence * residuals) ** 2).sum(axis=1).astype(float))
    fit = fit_case(case, cov="HC0", backend=backend)
    assert_allclose(fit.summary().std_error, expected, rtol=1e-8)
