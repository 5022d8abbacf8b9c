"""Sparse X gives the answer of dense X, without becoming dense."""

import pickle
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import gramfit
from exact import assert_within_error_bound
from exact_minimum_norm import fit_recording_warnings, solve_minimum_norm
from gramfit.design import sparse_moments
from peak_memory import measure_peak_memory

ROWS = 60


@pytest.fixture
def sparse_products(monkeypatch):
    """Tables as small as these would otherwise be read a dense block at a time."""
    monkeypatch.setattr(sparse_moments, "_PRODUCT_COST", 0)


def make_one_hot(codes, levels):
    return sparse.csr_array(
        (np.ones(len(codes)), (np.arange(len(codes)), codes)), (len(codes), levels)
    )


@cache
def make_case(name):
    rng = np.random.default_rng(0)
    first, second = rng.integers(0, 4, ROWS), rng.integers(0, 3, ROWS)
    X = np.hstack([np.eye(5)[first], np.eye(3)[second], rng.integers(1, 999, (ROWS, 1))])
    y, weights = rng.integers(0, 99, ROWS) / 4, None
    if name == "unscaled":
        X[:, -1] *= 1e6
    elif name == "offset":
        X[:, -1] += 1.75e9
    elif name == "nanoseconds":
        X = X.astype(np.int64)
        X[:, -1] += 1_750_000_000_000_000_000
    elif name == "weights":
        weights = rng.integers(0, 5, ROWS) * 1e-30
    elif name == "heavy row":
        weights = np.where(np.arange(ROWS) == 9, 1e30, 1.0)
    elif name == "shuffled":
        X = X[:, rng.permutation(X.shape[1])]
    elif name == "nested":
        X[:, 5:8] = np.eye(3)[first // 2]
    elif name == "copies":
        X = np.column_stack([X[:, 1], X, 1024 * X[:, -1] + 7, np.full(ROWS, 0.1), X[:, 2] / 64])
    elif name == "tiny":
        X = X * 2.0**-560
    elif name == "full rank":
        X = X[:, [1, 2, 3, 6, 7, 8]]
    return X, y, weights


CASES = ["unscaled", "offset", "nanoseconds", "weights", "shuffled", "nested", "copies", "tiny"]
MODELS = {
    "share": {},
    "drop": {"redundant": "drop"},
    "ridge": {"ridge": 2.0},
    "faint ridge": {"ridge": 2.0**-30},
    "no intercept": {"intercept": False},
}
# Without an intercept, an offset is a true near-dependence that only a direct solve resolves.
PAIRS = [
    (name, model)
    for name in [*CASES, "full rank"]
    for model in MODELS
    if model != "no intercept" or name not in ("offset", "nanoseconds")
]


@cache
def solve_case_exactly(name, model):
    options = dict(MODELS[model])
    return solve_minimum_norm(
        *make_case(name), drop=options.pop("redundant", None) == "drop", **options
    )


@pytest.mark.parametrize(("name", "model"), PAIRS)
@pytest.mark.parametrize("route", ["auto", "cg", "dense cg"])
def test_matches_exact_arithmetic(backend, sparse_products, route, name, model):
    X, y, weights = make_case(name)
    exact, redundant = solve_case_exactly(name, model)
    held, solver = (X, "cg") if route == "dense cg" else (sparse.csr_array(X), route)
    fit, messages = fit_recording_warnings(
        held, y, weights=weights, solver=solver, backend=backend, **MODELS[model]
    )
    assert_within_error_bound(fit.intercept, fit.coef, exact)
    assert fit.cost == pytest.approx(exact.cost, rel=1e-8)
    assert (fit.redundant, fit.rank) == (redundant, X.shape[1] - len(redundant))
    assert (fit.converged, len(messages)) == (True, int(bool(redundant)))
    assert fit.solver == ("normal" if route == "auto" else "cg")
    np.testing.assert_allclose(fit.predict(sparse.coo_array(X)), fit.predict(X), rtol=1e-12)


def test_one_overwhelming_weight(backend, sparse_products):
    X, y, weights = make_case("heavy row")
    fit, _ = fit_recording_warnings(sparse.csr_array(X), y, weights=weights, backend=backend)
    assert_within_error_bound(fit.intercept, fit.coef, solve_case_exactly("heavy row", "share")[0])


@pytest.mark.parametrize("weighted", [False, True])
def test_sparse_moments_are_double_double(backend, sparse_products, weighted):
    rng = np.random.default_rng(3)
    codes, x = rng.integers(0, 70, 400), rng.normal(size=400) * (rng.random(400) < 0.5)
    X = np.column_stack([np.eye(70)[codes][:, 1:], x, x * (1 + 1e-8 * rng.normal(size=400))])
    X = np.column_stack([X, 1e9 + rng.normal(size=400)])[:, [*X.any(axis=0), True]]
    Y, weights = rng.normal(size=(400, 2)), rng.random(400) if weighted else None
    dense, _ = fit_recording_warnings(X, Y, weights=weights, backend=backend)
    fit, _ = fit_recording_warnings(sparse.csr_array(X), Y, weights=weights, backend=backend)
    np.testing.assert_allclose(fit.coef, dense.coef, rtol=1e-11, atol=1e-12)
    np.testing.assert_allclose(fit.summary().std_error, dense.summary().std_error, rtol=1e-8)


@pytest.mark.parametrize("solver", ["auto", "cg"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32, np.longdouble])
def test_formats_and_dtypes_and_nothing_changes(backend, solver, dtype):
    rng = np.random.default_rng(1)
    rows, columns = np.sort(rng.integers(0, 40, 150)), rng.integers(0, 6, 150)
    values, y = rng.integers(0, 5, 150).astype(dtype), rng.normal(size=40)
    pointers = np.searchsorted(rows, np.arange(41))
    coo = sparse.coo_matrix((values, (rows, columns)), (40, 6))
    dense = gramfit.fit(coo.toarray(), y, backend=backend)
    unsorted = sparse.csr_matrix((values, columns, pointers), (40, 6))
    transposed = sparse.csc_array((values, columns, pointers), (6, 40)).T
    for X in (coo, sparse.coo_array(coo), unsorted, transposed, coo.tocsc(), coo.tolil()):
        before = pickle.dumps(X)
        fit = gramfit.fit(X, y, solver=solver, backend=backend)
        np.testing.assert_allclose(fit.theta, dense.theta, rtol=1e-9)
        np.testing.assert_allclose(dense.predict(X), dense.predict(coo.toarray()), atol=1e-13)
        assert pickle.dumps(X) == before


@pytest.mark.parametrize("solver", ["auto", "cg"])
def test_missing_and_bad_values(backend, solver):
    X, y, _ = make_case("full rank")
    X, y = X.copy(), y.copy()
    X[17, 4] = np.nan
    options = {"solver": solver, "backend": backend}
    with pytest.raises(ValueError, match="X has NaN or a missing value in row 17, column 4"):
        gramfit.fit(sparse.csc_array(X), y, **options)
    y[30] = np.nan
    fit = gramfit.fit(sparse.csc_array(X), y, missing="drop", **options)
    kept = np.delete(np.arange(ROWS), [17, 30])
    assert_within_error_bound(fit.intercept, fit.coef, solve_minimum_norm(X[kept], y[kept])[0])
    assert np.flatnonzero(np.isnan(fit.predict(sparse.csr_array(X)))).tolist() == [17]
    X[50, 1] = -np.inf
    with pytest.raises(ValueError, match="X has infinity in row 50, column 1"):
        gramfit.fit(sparse.csr_array(X), y, missing="drop", **options)
    with pytest.raises(ValueError, match="All weights are zero"):
        gramfit.fit(sparse.csr_array(X), y, weights=np.zeros(ROWS), **options)
    with pytest.raises(TypeError, match="complex"):
        gramfit.fit(sparse.csr_array(X.astype(complex)), y, **options)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(1, 14), st.integers(1, 12), st.booleans())
def test_random_patterns_by_conjugate_gradient(backend, seed, rows, columns, intercept):
    rng = np.random.default_rng(seed)
    X = rng.integers(1, 4, (rows, columns)) * (rng.random((rows, columns)) < 0.3)
    X, y = X * 2.0 ** rng.integers(-6, 6, columns), rng.integers(0, 9, rows)
    exact, redundant = solve_minimum_norm(X, y, intercept=intercept)
    fit, _ = fit_recording_warnings(
        sparse.csr_array(X), y, intercept=intercept, solver="cg", backend=backend
    )
    np.testing.assert_allclose(fit.coef, exact.coef, atol=1e-8 * (1 + np.abs(exact.coef).max()))
    assert fit.redundant == redundant


def test_many_levels_stay_sparse_and_minimum_norm():
    rng = np.random.default_rng(2)
    rows, levels = 30_000, 3000
    first, second = rng.integers(0, levels - 1, rows), rng.integers(0, levels, rows)
    price = 1e9 + 1e5 * rng.normal(size=(rows, 1))
    X = sparse.hstack(
        [make_one_hot(first, levels), make_one_hot(second, levels), price], format="csr"
    )
    effects = rng.normal(size=(2, levels))
    for effect, codes in zip(effects, (first, second), strict=True):
        used = np.bincount(codes, minlength=levels) > 0
        effect[:] = np.where(used, effect - effect[used].mean(), 0.0)
    y = 3 + effects[0, first] + effects[1, second] + 1e-5 * (price[:, 0] - 1e9)
    fit_recording_warnings(X[:50, :5], y[:50], solver="cg")  # imports
    with measure_peak_memory() as usage:
        fit, messages = fit_recording_warnings(X, y)
    assert usage.peak_bytes < 30e6
    assert (fit.solver, len(messages)) == ("cg", 1)
    assert {"x2998", "x2999", "x5999"} <= set(fit.redundant)
    np.testing.assert_allclose(fit.coef[:-1], effects.ravel(), atol=1e-9)
    np.testing.assert_allclose(fit.predict(X), y, atol=1e-9)


def test_more_redundancy_than_can_be_named():
    rng = np.random.default_rng(4)
    X = sparse.random_array((150, 3000), density=0.02, rng=rng, format="csr")
    X, y = sparse.hstack([X, 1e4 * rng.normal(size=(150, 1))]), rng.normal(size=150)
    direct, _ = fit_recording_warnings(X, y)
    fit, messages = fit_recording_warnings(X, y, solver="cg")
    assert (direct.solver, direct.rank, fit.rank, len(messages)) == ("normal", 149, None, 1)
    np.testing.assert_allclose(fit.coef, direct.coef, atol=1e-9)
    with pytest.raises(ValueError, match=r'more ways than conjugate gradient can name.*"normal"'):
        gramfit.fit(X, y, solver="cg", redundant="drop")


def test_cost_gradient_and_constrained_fits(backend, sparse_products):
    X, y, _ = make_case("full rank")
    options = {"weights": np.arange(ROWS) % 4, "ridge": 0.5, "backend": backend}
    theta = np.arange(7) / 8
    dense, actual = (
        gramfit.cost_and_gradient(x, y, theta, **options) for x in (X, sparse.coo_array(X))
    )
    np.testing.assert_allclose(np.hstack(actual), np.hstack(dense), rtol=1e-13)
    dense, actual = (gramfit.fit(x, y, positive=True, **options) for x in (X, sparse.csc_array(X)))
    np.testing.assert_allclose(actual.theta, dense.theta, rtol=1e-10)
