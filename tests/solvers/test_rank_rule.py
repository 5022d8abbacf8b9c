"""A relation counts only if it holds in every row, whatever the weights and the entry point."""

import pickle
import warnings
from itertools import pairwise

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import gramfit
from exact import assert_within_error_bound, solve_least_squares
from gramfit.sklearn import LinearRegression


def split_batches(X, y, weights):
    edges = [0, 1, 7, len(y) // 3, len(y)]
    rows = [slice(start, stop) for start, stop in pairwise(edges)]
    return [(X[r], y[r], None if weights is None else weights[r]) for r in rows]


def fit_in_memory(X, y, weights, **options):
    return gramfit.fit(X, y, weights=weights, **options)


def fit_stream(X, y, weights, **options):
    return gramfit.fit_batches(iter(split_batches(X, y, weights)), **options)


def fit_merged_moments(X, y, weights, backend, degree=1, **options):
    parts = [
        gramfit.Moments.of(*batch[:2], weights=batch[2], degree=degree, backend=backend)
        for batch in split_batches(X, y, weights)
    ]
    return sum(parts).solve(**options)


ENTRY_POINTS = [fit_in_memory, fit_stream, fit_merged_moments]


def make_rank_problem(seed):
    """Return X, y, weights and the indices of the columns that are redundant by construction."""
    rng = np.random.default_rng(seed)
    dtype = [np.float32, np.float32, np.float16, np.float64][seed % 4]
    epsilon, row_count = float(np.finfo(dtype).eps), int(rng.choice([40, 300, 900]))
    columns, redundant, sources = [], [], []
    for kind in rng.choice(["normal", "offset", "rare", "outlier", "derived", "derived"], 4):
        values = rng.normal(size=row_count) * rng.choice([0.1, 1, 10])
        if kind == "derived" and sources:
            redundant.append(len(columns))
            source = sources[rng.integers(len(sources))]
            columns.append(rng.choice([1.0, 0.3, 1.8]) * source + rng.choice([0, 32, 273.15]))
            continue
        if kind == "offset":
            values = 1000 * (1 + epsilon * rng.uniform(-8, 8, row_count))
        elif kind == "rare":
            values = np.full(row_count, 1700.0)
            values[rng.choice(row_count, 2, replace=False)] *= 1 + 16 * epsilon
        elif kind == "outlier" and dtype is np.float32:
            values = rng.uniform(0, 1000, row_count)
            values[rng.integers(row_count)] = 1e9
            columns.append(values + rng.integers(0, 4, row_count))
        else:
            sources.append(values)
        columns.append(values)
    weights = [None, rng.lognormal(size=row_count), np.ones(row_count)][rng.integers(3)]
    if weights is not None and rng.random() < 0.7:
        weights[rng.choice(row_count, rng.integers(1, 4))] = rng.choice([1e6, 1e12])
    return np.column_stack(columns).astype(dtype), rng.normal(size=row_count), weights, redundant


def check_rank_problem(seed, backend):
    X, y, weights, redundant = make_rank_problem(seed)
    kept = np.setdiff1d(np.arange(X.shape[1]), redundant)
    expected = solve_least_squares(X[:, kept], y, weights) if len(y) < 100 else None
    for fit_entry_point in ENTRY_POINTS:
        with warnings.catch_warnings(action="ignore", category=gramfit.RankWarning):
            fit = fit_entry_point(X, y, weights, backend=backend, redundant="drop")
        assert fit.redundant == tuple(f"x{j}" for j in redundant), (seed, fit_entry_point)
        if expected:
            assert_within_error_bound(fit.intercept, fit.coef[kept], expected)


def test_random_problems_have_their_constructed_rank(backend):
    for seed in range(24):
        check_rank_problem(seed, backend)


@pytest.mark.filterwarnings("ignore::gramfit.RankWarning")
@pytest.mark.parametrize("seed", [17, 21, 32, 40, 51, 64])
def test_estimators_cross_validation_and_dask_have_the_constructed_rank(seed):
    X, y, weights, redundant = make_rank_problem(seed)
    weights, half = np.ones(len(y)) if weights is None else weights, len(y) // 2
    estimator = LinearRegression().fit(X[:half], y[:half], weights[:half])
    chunked = [da.from_array(values, chunks={0: half}) for values in (X, y, weights)]
    ranks = [
        estimator.partial_fit(X[half:], y[half:], weights[half:]).rank_,
        gramfit.cross_validate(X, y, weights=weights).best.rank,
        gramfit.fit(*chunked[:2], weights=chunked[2]).rank,
    ]
    assert ranks == [X.shape[1] - len(redundant)] * 3


@pytest.mark.parametrize("fit_entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("heavy_row_count", [0, 1, 3])
def test_weights_keep_the_rank_of_a_polynomial(backend, fit_entry_point, heavy_row_count):
    celsius, index = np.random.default_rng(0).normal(15, 8, 400), np.arange(400)
    X = np.c_[celsius, celsius + 273.15, 2000 + index * 7 % 25].astype(np.float32)
    weights = np.where(index < heavy_row_count, 1e10, 1.0)
    with pytest.warns(gramfit.RankWarning):
        assert fit_entry_point(X, np.sin(index), weights, degree=2, backend=backend).rank == 5


def test_moments_without_witness_rows_keep_their_rank_in_a_sum(tmp_path):
    index = np.arange(1000)
    X, y = np.c_[1.6e9 + 1.2 * index, index > 400].astype(np.float32), np.sin(index)
    gramfit.fit(X[:900], y[:900]).save(tmp_path / "fit.json")
    exact = gramfit.Moments.of(X[:900].astype(np.int64), y[:900])
    for first in (gramfit.Moments.load(tmp_path / "fit.json"), exact):
        (first + gramfit.Moments.of(X[900:], y[900:])).save(tmp_path / "moments.json")
        assert_allclose(
            gramfit.Moments.load(tmp_path / "moments.json").solve().coef, gramfit.fit(X, y).coef
        )


def make_varying_columns():
    index = np.arange(600)
    year, amount = 2019.0 + index % 5, np.where(index == 77, 3e9, index)
    return {
        "few_ulps": 1.6e9 + 2.0 * index[:, None],
        "square": np.c_[year, year**2],
        "rare": np.where(np.arange(9000)[:, None] == 8765, 1.6e9 + 10_000, 1.6e9),
        "small_rows": np.c_[amount, amount + index % 3],
    }


@pytest.mark.parametrize("fit_entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("name", make_varying_columns())
def test_a_float32_column_that_varies_is_kept(backend, fit_entry_point, name):
    X = make_varying_columns()[name].astype(np.float32)
    y = np.sin(np.arange(len(X)))
    fit, expected = fit_entry_point(X, y, None, backend=backend), gramfit.fit(X.astype(float), y)
    assert_allclose(fit.coef, expected.coef, rtol=1e-8)
    assert_allclose(fit.summary().std_error, expected.summary().std_error, rtol=1e-6)


def test_a_sparse_float32_column_that_varies_is_kept(backend):
    index = np.arange(4000)
    timestamp = np.where(index == 5, 1.6e9 + 10_000, 1.6e9)
    X = np.c_[np.eye(80)[index % 80, 1:], timestamp].astype(np.float32)
    fit = gramfit.fit(sparse.csr_array(X), timestamp - 1.6e9, backend=backend)
    assert_allclose(fit.coef[-1], 10_000 / (float(X[5, -1]) - 1.6e9))


@pytest.mark.parametrize("fit_entry_point", ENTRY_POINTS)
def test_a_copy_of_a_restored_column_is_redundant(backend, fit_entry_point):
    seconds = 2.0 * np.arange(600)
    frame = pd.DataFrame({"time": (1.6e9 + seconds).astype(np.float32), "seconds": seconds})
    with pytest.warns(gramfit.RankWarning):
        fit = fit_entry_point(frame, np.sin(seconds), None, backend=backend)
    assert fit.rank == 1


@pytest.mark.parametrize("fit_entry_point", ENTRY_POINTS)
def test_a_heavy_row_at_the_origin_hides_no_relation(backend, fit_entry_point):
    x = 1.7 * np.arange(30)
    X, weights = np.c_[x, 0.3 * x].astype(np.float32), np.where(x == 0, 1e12, 1.0)
    with pytest.warns(gramfit.RankWarning, match="x1 = 0.3·x0"):
        fit_entry_point(X, np.sin(x), weights, backend=backend)


@pytest.mark.parametrize("count", [3, 60])
def test_a_float32_row_total_is_redundant(backend, count):
    parts = np.random.default_rng(0).uniform(size=(3000, count)).astype(np.float32)
    with pytest.warns(gramfit.RankWarning):
        fit = gramfit.fit(np.c_[parts, parts.cumsum(axis=1)[:, -1]], parts[:, 0], backend=backend)
    assert fit.redundant == (f"x{count}",)


@pytest.mark.parametrize("seed", range(6))
def test_exact_relations_are_found_beside_float32(backend, seed):
    rng = np.random.default_rng(seed)
    frame = pd.get_dummies(rng.integers(0, 3, 400), prefix="level")
    frame.insert(0, "year", rng.integers(1990, 2020, 400).astype(np.float32))
    with pytest.warns(gramfit.RankWarning):
        assert gramfit.fit(frame, rng.normal(size=400), degree=2, backend=backend).rank == 6


def test_the_witness_rows_of_a_long_stream_stay_few():
    rng, moments = np.random.default_rng(0), 0
    for _ in range(150):
        celsius = rng.normal(10, 10, 300)
        moments += gramfit.Moments.of(np.c_[celsius, celsius + 273.15].astype("f4"), celsius)
    assert len(pickle.dumps(moments)) < 12_000


def test_no_rows_are_kept_at_full_rank_or_in_a_fit():
    X = np.random.default_rng(0).normal(size=(2000, 3)).astype(np.float32)
    assert len(pickle.dumps(gramfit.Moments.of(X, X[:, 0]))) < 4000
    with pytest.warns(gramfit.RankWarning):
        fit = gramfit.fit_batches([(np.c_[X, X[:, 0] + 273.15], X[:, 1])])
    assert fit.solution.moments.witness is None


@pytest.mark.parametrize("fit_entry_point", ENTRY_POINTS)
def test_powers_that_agree_to_14_digits_are_refused_without_an_intercept(backend, fit_entry_point):
    hours = np.arange(50.0)
    with pytest.raises(ValueError, match="intercept=False"):
        fit_entry_point(
            1.6e9 + 600 * hours, hours, None, degree=5, intercept=False, backend=backend
        )


@pytest.mark.parametrize("fit_entry_point", ENTRY_POINTS)
def test_weights_beyond_double_double_are_refused(backend, fit_entry_point):
    k = np.arange(30.0)
    with pytest.raises(ValueError, match="weights differ too much"):
        fit_entry_point(np.c_[k, np.sin(k)], np.cos(k), np.where(k < 2, 1e40, 1.0), backend=backend)


@pytest.mark.parametrize("seed", range(4))
def test_constant_target_does_not_change_the_rank(seed, backend):
    X = np.random.default_rng(seed).normal(size=(2000, 9))
    X[:, 7] = X[:, 6] + X[:, 7] / 1000
    X[:, 8] = X[:, 7] - X[:, 6]
    with pytest.warns(gramfit.RankWarning):
        fit = gramfit.fit(X, np.full(2000, 3.0), backend=backend)
    assert (fit.rank, fit.redundant) == (8, ("x8",))
