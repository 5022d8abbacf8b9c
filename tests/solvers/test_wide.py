"""More columns than rows."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import gramfit
from exact import assert_within_error_bound
from exact_minimum_norm import fit_recording_warnings, solve_minimum_norm
from peak_memory import measure_peak_memory

ROWS, COLUMNS = 7, 110


def make_problem(seed=0, rows=ROWS, columns=COLUMNS):
    rng = np.random.default_rng(seed)
    return rng.integers(-50, 50, (rows, columns)) / 8, rng.integers(-99, 99, rows) / 4, rng


@cache
def make_case(name):
    X, y, rng = make_problem()
    weights = None
    if name == "offsets":
        X, y = X + 1.75e9, y + 1e6
    elif name == "mixed units":
        X = X * 2.0 ** rng.integers(-20, 20, COLUMNS)
    elif name == "one huge column":
        X[:, 40] = 1.75e18 + np.arange(ROWS) * 8.64e13
    elif name == "huge twins":
        X[:, 3] *= 2.0**60
        X[:, 50], X[:, 51] = 3 * X[:, 3], X[:, 51] * 2.0**30
    elif name == "extreme units":
        X[:, :2] *= 2.0**400
        X[:, 2:] *= 2.0**-400
    elif name in ("tiny", "huge"):
        X = X * (1e-170 if name == "tiny" else 1e170)
    elif name == "nanoseconds":
        X = (X * 8).astype(np.int64) + 1_750_000_000_000_000_001
    elif name == "duplicate rows":
        X[[4, 6]] = X[[0, 1]]
        weights = np.arange(1.0, ROWS + 1)
    elif name == "duplicate rows in mixed units":
        X[5] = X[2]
        X[:, 7] *= 2.0**50
    elif name == "nearly duplicate rows":
        X[5] = X[2] + X[5] * 2.0**-26
    elif name == "low rank":
        X = X[:, :3] @ rng.integers(-3, 4, (3, COLUMNS))
        X[:, -1] = rng.integers(0, 9, ROWS)
    elif name == "repeated and constant columns":
        X = np.repeat(X[:, :10], 11, axis=1)
        X[:, 0], X[:, 30] = 0.1, 0.0
    elif name == "zero weights":
        weights = np.array([1, 0, 2, 3, 0, 1, 0.5])
    elif name == "extreme weights":
        X[6], weights = X[3], np.array([1, 1, 1e30, 1, 1, 1, 2]) * 1e-30
    elif name == "float32":
        X = (X + 100).astype(np.float32)
    elif name == "int8":
        X = np.asfortranarray(X * 16, np.int8)
    return X, y, weights


CASES = [
    "plain", "offsets", "mixed units", "one huge column", "huge twins", "extreme units", "tiny",
    "huge", "nanoseconds", "duplicate rows", "duplicate rows in mixed units",
    "nearly duplicate rows", "low rank", "repeated and constant columns", "zero weights",
    "extreme weights", "float32", "int8",
]  # fmt: skip
MODELS = {
    "share": {},
    "drop": {"redundant": "drop"},
    "no intercept": {"intercept": False},
    "ridge": {"ridge": 2.0},
    "faint ridge": {"ridge": 2.0**-40},
}


@cache
def solve_case_exactly(name, model):
    options = dict(MODELS[model])
    return solve_minimum_norm(
        *make_case(name), drop=options.pop("redundant", None) == "drop", **options
    )


# Without an intercept, these two put the condition number far beyond the accuracy guarantee.
UNSUPPORTED_CASES = {("nanoseconds", "no intercept"), ("extreme weights", "no intercept")}
PAIRS = [pair for pair in product(CASES, MODELS) if pair not in UNSUPPORTED_CASES]


@pytest.mark.parametrize(("name", "model"), PAIRS)
def test_matches_exact_arithmetic(backend, name, model):
    X, y, weights = make_case(name)
    exact, redundant = solve_case_exactly(name, model)
    fit, messages = fit_recording_warnings(X, y, weights=weights, backend=backend, **MODELS[model])
    assert_within_error_bound(fit.intercept, fit.coef, exact)
    assert fit.cost == pytest.approx(exact.cost, rel=1e-8, abs=1e-25)
    assert (fit.redundant, fit.rank) == (redundant, COLUMNS - len(redundant))
    assert (fit.solver, len(messages)) == ("normal", int(bool(redundant)))


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.integers(1, 6), st.booleans(), st.sampled_from([0.0, 0.0, 0.5]))
def test_random_units_and_ranks(backend, seed, rows, intercept, ridge):
    X, y, rng = make_problem(seed, rows)
    X = X[rng.integers(0, rows, rows)] * (rng.random(COLUMNS) < 0.3)
    X = X * 2.0 ** rng.choice([-40, 0, 0, 0, 0, 0, 0, 3, 45], COLUMNS)
    options = {"weights": rng.integers(1, 9, rows), "intercept": intercept, "ridge": ridge}
    exact, redundant = solve_minimum_norm(X, y, **options)
    fit, _ = fit_recording_warnings(X, y, backend=backend, **options)
    assert_within_error_bound(fit.intercept, fit.coef, exact)
    assert fit.redundant == redundant


def test_low_rank_up_to_rounding(backend):
    rng = np.random.default_rng(1)
    left, right = rng.normal(size=(30, 4)), rng.normal(size=(4, 400))
    y = rng.normal(size=30)
    expected_coef = np.linalg.pinv(right) @ np.linalg.lstsq(left - left.mean(0), y)[0]
    for dtype, tolerance in ((np.float64, 1e-13), (np.float32, 1e-6)):
        fit, _ = fit_recording_warnings((left @ right).astype(dtype), y, backend=backend)
        assert fit.rank == 4
        np.testing.assert_allclose(fit.coef, expected_coef, atol=tolerance)


def test_targets_missing_values_and_predictions(backend):
    X, y, rng = make_problem(rows=9)
    X, Y = X + 1e9, np.column_stack([y, np.full(9, 0.1), rng.normal(size=9)])
    holed = np.ma.masked_array(X.copy(), np.zeros(X.shape, bool))
    holed[2, 5], holed[4, 9] = np.nan, np.ma.masked
    kept = [0, 1, 3, 5, 6, 7, 8]
    fit, _ = fit_recording_warnings(holed, Y, missing="drop", solver="normal", backend=backend)
    assert fit.n_rows == 7
    for target in range(3):
        exact = solve_minimum_norm(X[kept], Y[kept, target])[0]
        assert_within_error_bound(fit.intercept[target], fit.coef[target], exact)
    np.testing.assert_allclose(fit.predict(X[kept]), Y[kept], atol=1e-12)


def test_frames_and_sparse_matrices(backend):
    pandas = pytest.importorskip("pandas")
    X, y, _ = make_case("one huge column")
    exact = solve_case_exactly("one huge column", "share")[0]
    for held in (pandas.DataFrame(X).astype({40: np.int64, 3: np.float32}), sparse.csc_array(X)):
        fit, _ = fit_recording_warnings(held, y, backend=backend)
        assert_within_error_bound(fit.intercept, fit.coef, exact)


def test_the_warning_gives_the_relation(backend):
    X, y, _ = make_problem()
    X[:, 1] = 2 * X[:, 0] + 1000
    with pytest.warns(gramfit.RankWarning, match=r"x1 = 2·x0 \+ 1000\..*only 7 rows for 110"):
        gramfit.fit(X, y, backend=backend)
    with pytest.raises(ValueError, match="'x1' is redundant"):
        gramfit.fit(X, y, redundant="raise", backend=backend)


def test_bad_values_are_named(backend):
    X, y, _ = make_problem()
    with pytest.raises(ValueError, match="negative value in row 0"):
        gramfit.fit(X, y, weights=np.arange(ROWS) - 1.0, backend=backend)
    with pytest.raises(ValueError, match="All weights are zero"):
        gramfit.fit(X, y, weights=np.zeros(ROWS), backend=backend)
    X[3, 77] = np.inf
    with pytest.raises(ValueError, match="infinity in row 3, column 77"):
        gramfit.fit(X, y, backend=backend)


def test_memory_stays_below_the_size_of_x(backend):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 40_000)), rng.normal(size=100)
    fit_recording_warnings(X, y, backend=backend)  # imports, compilation and BLAS buffers
    with measure_peak_memory() as usage:
        fit, _ = fit_recording_warnings(X, y, backend=backend)
    assert usage.peak_bytes < 0.75 * X.nbytes  # about 0.47, allocator overhead included
    assert fit.rank == 99
    np.testing.assert_allclose(fit.predict(X), y, atol=1e-12)
