import datetime
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gramfit
from exact_batched import assert_fit, assert_same_bits, assert_unfitted, make_hard_cases
from peak_memory import measure_peak_memory


def make_sample(sizes, columns=2, seed=0):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = rng.normal(size=(len(groups), columns))
    return X, groups + X @ np.arange(1, columns + 1) + rng.normal(size=len(X)), groups


@pytest.mark.parametrize("errors", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
def test_hard_groups_in_one_call_meet_the_error_bound(backend, intercept, errors):
    cases = make_hard_cases(intercept)
    X, y, weights = (np.concatenate(parts) for parts in zip(*cases.values(), strict=True))
    order = np.argsort(np.tile(np.arange(12), len(cases)), kind="stable")
    fits = gramfit.fit_groups(
        X[order],
        y[order],
        np.repeat(list(cases), 12)[order],
        weights=weights[order],
        intercept=intercept,
        standard_errors=errors,
        backend=backend,
    )
    assert fits.keys.tolist() == sorted(cases)
    for index, key in enumerate(fits.keys):
        assert_fit(fits, index, *cases[key], intercept, errors=errors)


@pytest.mark.parametrize("columns", [1, 2, 3, 4, 5, 6, 9])
def test_every_width(backend, columns):
    X, y, groups = make_sample([11, 14], columns)
    fits = gramfit.fit_groups(X, y, groups, standard_errors=True, backend=backend)
    assert fits.coef.shape == (2, columns)
    for key in (0, 1):
        assert_fit(fits, key, X[groups == key], y[groups == key], errors=True)


@pytest.mark.parametrize("collinear", [False, True])
def test_groups_of_any_size(backend, collinear):
    X, y, groups = make_sample([3, 4, 255, 256, 257, 9, 1300, 600])
    if collinear:
        X[:, 1] = X[:, 0] + 1e-7 * X[:, 1]
    X[np.flatnonzero(groups == 6)[0]] *= 100 if collinear else 1e6
    fits = gramfit.fit_groups(X, y, groups, backend=backend)
    for key in fits.keys:
        assert_fit(fits, key, X[groups == key], y[groups == key])


def test_an_invalid_group_gets_a_status_and_affects_no_other(backend):
    X, y, groups = make_sample([20, 1, 20, 20, 20, 20, 20, 20, 700, 20])
    weights = np.ones(len(y))
    clean = gramfit.fit_groups(X, y, groups, weights=weights, backend=backend)
    X[groups == 2, 1] = 0.1
    X[groups == 3, 1] = 1.7 * X[groups == 3, 0] + 273.15
    X[np.flatnonzero(groups == 4)[5], 0] = np.nan
    y[np.flatnonzero(groups == 5)[0]] = np.inf
    weights[groups == 6] = 0.0
    X[groups == 7] *= 1e-300
    y[groups == 7] *= 1e100
    weights[np.flatnonzero(groups == 8)[400]] = np.nan
    fits = gramfit.fit_groups(X, y, groups, weights=weights, backend=backend)
    assert_unfitted(fits, [1, 6], "too few rows")
    assert_unfitted(fits, [2, 3], "redundant column")
    assert_unfitted(fits, [4, 5, 8], "missing or non-finite value")
    assert_unfitted(fits, [7], "coefficient overflow")
    assert fits.n_rows.tolist() == [20, 1, 20, 20, 20, 20, 0, 20, 700, 20]
    assert_same_bits(fits, clean, [0, 9])
    for key in (0, 9):
        assert_fit(fits, key, X[groups == key], y[groups == key])


@pytest.mark.filterwarnings("ignore::gramfit.RankWarning")
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_rank_rule_is_that_of_fit(backend, dtype, intercept):
    rng = np.random.default_rng(1)
    x, noise, y = rng.normal(size=(3, 30))
    parts = [np.c_[x + 100, 3 * x + 300 + 10.0**-digits * noise] for digits in range(1, 18)]
    parts = np.array(parts, dtype)
    groups = np.repeat(np.arange(17), 30)
    fits = gramfit.fit_groups(
        np.vstack(parts), np.tile(y, 17), groups, intercept=intercept, backend=backend
    )

    def has_full_rank(X):
        try:
            return gramfit.fit(X, y, intercept=intercept, backend="numpy").rank == 2
        except ValueError as error:
            assert "too far from the origin" in str(error)
            return False

    full = list(map(has_full_rank, parts))
    assert fits.ok.tolist() == full
    assert 2 < sum(full) < 15


def test_explicit_constant_and_full_dummies_without_an_intercept(backend):
    X, y, groups = make_sample([15, 15], 1)
    level = np.arange(30) % 3
    for design in (np.c_[X + 1e8, np.ones(30)], np.c_[np.eye(3)[level], X + 1e8]):
        fits = gramfit.fit_groups(
            design, y, groups, intercept=False, standard_errors=True, backend=backend
        )
        for key in (0, 1):
            rows = groups == key
            assert_fit(fits, key, design[rows], y[rows], intercept=False, errors=True)


@pytest.mark.filterwarnings("ignore::gramfit.RankWarning")
def test_float32_columns_are_redundant_only_if_every_row_agrees(backend):
    k = np.arange(200.0)
    celsius, net = 20 + 7 * np.sin(k), np.r_[1e9, k[1:]]
    parts = [
        np.c_[1.7e9 + 6 * k, celsius],
        np.c_[celsius, celsius + 273.15],
        np.c_[2020 + k % 5, (2020 + k % 5) ** 2],
        np.c_[net, net + k % 4],
        np.c_[celsius, 1.8 * celsius + 32],
        np.c_[np.where(k == 9, 1.7e9 + 1024, 1.7e9), celsius],
    ]
    parts, y = np.array(parts, np.float32), np.cos(k)
    X, Y = np.vstack(parts), np.tile(y, 6)
    order = np.argsort(np.tile(k, 6), kind="stable")
    groups = gramfit.fit_groups(X[order], Y[order], order // 200, backend=backend)
    windows = gramfit.fit_rolling(X, Y, 200, backend=backend)
    assert_unfitted(groups, [1, 4], "redundant column")
    assert_unfitted(windows, [399, 999], "redundant column")
    for index in (0, 2, 3, 5):
        assert_fit(groups, index, parts[index], y)
        assert_fit(windows, 200 * index + 199, parts[index], y)
    for row in range(199, 1200, 67):
        rank = gramfit.fit(X[row - 199 : row + 1], y, backend=backend).rank
        assert windows.ok[row] == (rank == 2)


@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_r2_is_centered_only_in_groups_that_span_a_constant(backend, ridge):
    X, y, groups = make_sample([20, 20, 20])
    X[groups == 1, 0] = 3.0
    X[groups == 2, 1] = 1 - X[groups == 2, 0]  # holds only to rounding
    options = {"intercept": False, "ridge": ridge, "backend": backend}
    fits = gramfit.fit_groups(X, y + 9, groups, **options)
    expected = [gramfit.fit(X[groups == g], y[groups == g] + 9, **options).r2 for g in range(3)]
    np.testing.assert_allclose(fits.r2, expected, rtol=0, atol=1e-9)


def test_a_constant_target_and_an_exact_fit(backend):
    x, y = np.arange(8.0), np.array([0.1, 0.1, 0.1, 0, 0, 0, 1, 4])
    fits = gramfit.fit_groups(x, y, x // 3, standard_errors=True, backend=backend)
    assert fits.coef.tolist() == [[0], [0], [3]]
    assert fits.intercept.tolist() == [0.1, 0, -17]
    assert fits.r2.tolist() == [1, 1, 1]
    np.testing.assert_array_equal(fits.std_error, [[0, 0], [0, 0], [np.nan, np.nan]])


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("ridge", [1e-12, 2.5])
def test_ridge_fits_short_constant_and_extreme_groups(backend, ridge, intercept):
    X, y, groups = make_sample([1, 2, 10, 10, 10, 10])
    X[groups == 2, 0] = 4.0
    X[groups == 3] *= 1e170
    X[groups == 4] *= 1e-170
    weights = 1.0 + np.arange(len(y)) % 3
    options = {"intercept": intercept, "ridge": ridge}
    fits = gramfit.fit_groups(X, y, groups, weights=weights, backend=backend, **options)
    for key in fits.keys:
        rows = groups == key
        assert_fit(fits, key, X[rows], y[rows], weights[rows], **options)


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(0, 8), st.integers(0, 6), st.integers(0, 9))
def test_random_problems_meet_the_error_bound(
    backend, seed, collinearity_digits, offset, noise_digits
):
    rng = np.random.default_rng(seed)
    X, _, groups = make_sample([6, 9, 13], 3, seed)
    X[:, 2] = X[:, 0] + X[:, 2] * 10.0**-collinearity_digits
    X = (X + 10.0 ** min(offset, 11 - collinearity_digits)) * 10.0 ** rng.integers(-9, 9, 3)
    y = (X / X.std(axis=0)) @ rng.normal(size=3) + rng.normal(size=28) * 10.0**-noise_digits
    weights = rng.lognormal(0, 1, 28)
    errors = bool(seed % 2)
    fits = gramfit.fit_groups(
        X, y, groups, weights=weights, standard_errors=errors, backend=backend
    )
    for key in fits.keys:
        rows = groups == key
        assert_fit(fits, key, X[rows], y[rows], weights[rows], errors=errors)


def test_int64_nanoseconds_keep_every_digit(backend):
    X, y, groups = make_sample([12, 12, 12])
    timestamps = np.c_[
        1_750_000_000_000_000_000 + (X[:, 0] * 50).astype(int), np.arange(36) ** 2 % 7
    ]
    masked = np.ma.array(timestamps, mask=np.c_[groups == 2, groups < 0])
    for X_input in (timestamps, masked):
        fits = gramfit.fit_groups(X_input, y, groups, backend=backend)
        for key in (0, 1):
            assert_fit(fits, key, timestamps[groups == key], y[groups == key])
    assert_unfitted(fits, 2, "missing or non-finite value")


@pytest.mark.parametrize("missing", ["flag", "drop", "raise"])
def test_empty_rows_of_a_frame_are_dropped(missing):
    pandas = pytest.importorskip("pandas")
    X, y, groups = make_sample([9, 9], 1)
    frame = pandas.DataFrame({"x": X[:, 0], "y": y, "key": groups}).reindex(range(20))
    fits = gramfit.fit_groups(frame, "y", "key", missing=missing)
    assert_same_bits(fits, gramfit.fit_groups(X, y, groups))


def test_uint64_columns_keep_every_digit(backend):
    x = np.uint64(2**63 + 2**62) + np.arange(12, dtype=np.uint64)
    fits = gramfit.fit_groups(x, np.arange(12.0) * 3, np.arange(12) % 2, backend=backend)
    np.testing.assert_allclose(fits.coef, 3, rtol=1e-12)


def test_dtypes_and_layouts_give_the_same_bits(backend):
    X, y, groups = make_sample([30, 40, 300])
    X, y, weights = np.rint(X * 20), np.rint(y * 20), np.arange(370.0) % 4
    expected = gramfit.fit_groups(X, y, groups, weights=weights, backend=backend)
    for change in (
        np.asfortranarray,
        lambda a: a.astype(np.float32),
        lambda a: a.astype(np.int64),
        lambda a: a.astype(np.int16),
        lambda a: a.astype(">f8"),
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.repeat(a, 2, axis=0)[::2],
        lambda a: a.tolist(),
    ):
        fits = gramfit.fit_groups(
            change(X), change(y), change(groups), weights=change(weights), backend=backend
        )
        assert_same_bits(fits, expected)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([2**62, -5, 7]),
        np.array([2**64 - 1, 0, 7], np.uint64),
        np.array([np.inf, -0.5, 7.25]),
        np.array(["pear", "apple", "fig"]),
        np.array(["pear", "apple", "fig"], object),
        np.array(["2024-03", "1960-01", "2001-09"], "datetime64[M]"),
        np.array([datetime.date(2024, 3, day) for day in (9, 1, 5)]),
    ],
    ids=lambda labels: str(labels.dtype),
)
@pytest.mark.parametrize("codes", [[0, 1, 2] * 8, np.repeat([0, 1, 2], 8), np.arange(24) // 4 % 3])
def test_keys_of_any_type_come_sorted(backend, labels, codes):
    x, codes = np.arange(24.0), np.asarray(codes)
    fits = gramfit.fit_groups(x, x * (codes + 1), labels[codes], backend=backend)
    assert fits.keys.tolist() == labels[[1, 2, 0]].tolist()
    np.testing.assert_allclose(fits.coef[:, 0], [2, 3, 1], rtol=1e-12)


def test_missing_values_are_flagged_dropped_or_refused(backend):
    X, y, groups = make_sample([10, 10])
    row = np.flatnonzero(groups == 1)[3]
    X[row, 1] = np.nan
    assert gramfit.fit_groups(X, y, groups, backend=backend).ok.tolist() == [True, False]
    fits = gramfit.fit_groups(X, y, groups, missing="drop", backend=backend)
    kept = (groups == 1) & (np.arange(20) != row)
    assert_fit(fits, 1, X[kept], y[kept])
    with pytest.raises(ValueError, match=f"NaN or a missing value in row {row}, column 1"):
        gramfit.fit_groups(X, y, groups, missing="raise", backend=backend)

    keys = np.where(np.arange(20) == row, np.nan, groups)
    with pytest.raises(ValueError, match=f"groups has NaN or a missing value in row {row}"):
        gramfit.fit_groups(X, y, keys, backend=backend)
    X[row, 1] = 5.0
    assert_fit(gramfit.fit_groups(X, y, keys, missing="drop", backend=backend), 1, X[kept], y[kept])


def test_min_rows(backend):
    fits = gramfit.fit_groups(*make_sample([9, 10, 11]), min_rows=10, backend=backend)
    assert fits.status.tolist() == ["too few rows", "ok", "ok"]


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_frames_in_and_out(backend, library):
    module = pytest.importorskip(library)
    narwhals = pytest.importorskip("narwhals")
    X, y, groups = make_sample([20, 20, 20, 20], 1)
    city, year = np.array(["Oslo", "Bern"])[groups // 2], 2020 + groups % 2
    big, weights = np.arange(80) % 2, 1.0 + np.arange(80) % 3
    kind = [["flat", "house"][b] for b in big]
    kind[np.flatnonzero(groups == 3)[0]] = None
    columns = {"city": city, "r2": X[:, 0], "year": year, "kind": kind, "w": weights, "y": y}
    frame = module.table(columns) if library == "pyarrow" else module.DataFrame(columns)
    fits = gramfit.fit_groups(
        frame, "y", ["city", "year"], weights="w", standard_errors=True, backend=backend
    )
    assert fits.names == ("r2", "kind[house]")
    assert fits.keys.tolist() == [("Bern", 2020), ("Bern", 2021), ("Oslo", 2020), ("Oslo", 2021)]
    assert_unfitted(fits, 1, "missing or non-finite value")
    for index, key in ((0, 2), (2, 0), (3, 1)):
        rows = groups == key
        assert_fit(fits, index, np.c_[X, big][rows], y[rows], weights[rows], errors=True)

    table = narwhals.from_native(fits.to_frame(library))
    assert table.columns == [
        *("city", "year", "intercept", "r2", "kind[house]", "r2_", "n_rows", "status"),
        *("residual_sd", "intercept_std_error", "r2_std_error", "kind[house]_std_error"),
    ]
    assert table["city"].to_list() == ["Bern", "Bern", "Oslo", "Oslo"]
    assert table["status"].to_list() == fits.status.tolist()
    assert table["r2"][0] == fits.coef[0, 0]
    assert table["r2_"][0] == fits.r2[0]
    by_city = gramfit.fit_groups(frame, "y", "city", missing="drop", backend=backend)
    assert by_city.keys.tolist() == ["Bern", "Oslo"]
    assert by_city.names == ("r2", "year", "kind[house]", "w")


def test_keys_of_several_columns_in_any_form():
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("polars")
    X, y, groups = make_sample([8, 8, 8, 8])
    expected, pairs = gramfit.fit_groups(X, y, groups), np.c_[groups // 2, groups % 2]
    tuples = list(map(tuple, pairs.tolist()))
    frame, index = pandas.DataFrame(pairs), pandas.MultiIndex.from_tuples(tuples)
    for keys in (pairs, list(pairs.T), frame, index, tuples):
        fits = gramfit.fit_groups(X, y, keys)
        assert fits.keys.tolist() == [(0, 0), (0, 1), (1, 0), (1, 1)]
        assert_same_bits(fits, expected)
    assert fits.to_frame("polars")["key"][1] == "(0, 1)"


def test_the_thread_count_changes_no_bit(backend):
    X, y, groups = make_sample([40] * 4000 + [30_000], 4)
    X[groups % 2 == 0, 3] = X[groups % 2 == 0, 3] * 1e-6 + X[groups % 2 == 0, 0]
    one, three = (gramfit.fit_groups(X, y, groups, backend=backend, threads=t) for t in (1, 3))
    assert one.ok.all()
    assert_same_bits(one, three)
    for key in (0, 3999, 4000):
        single = gramfit.fit(X[groups == key], y[groups == key], backend="numpy")
        np.testing.assert_allclose(one.coef[key], single.coef, rtol=2e-10)


def test_sorted_rows_are_not_copied(backend):
    X, y, _ = make_sample([400_000], 8)
    groups = np.arange(400_000) // 200
    gramfit.fit_groups(X[:400], y[:400], groups[:400], backend=backend)
    with measure_peak_memory() as usage:
        gramfit.fit_groups(X, y, groups, backend=backend, threads=1)
    assert usage.peak_bytes < X.nbytes / 2


def test_the_result_prints_and_pickles():
    fits = gramfit.fit_groups(*make_sample([1] + [5] * 30))
    lines = repr(fits).splitlines()
    assert lines[0].startswith("Fits of 31 groups")
    assert lines[0].endswith("30 ok, 1 too few rows")
    assert lines[1].split() == ["key", "intercept", "x0", "x1", "R²", "rows", "status"]
    assert len(lines) == 13
    assert_same_bits(pickle.loads(pickle.dumps(fits)), fits)
    with pytest.raises(AttributeError, match="standard_errors=True"):
        _ = fits.std_error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": [0, 1]}, "X has 6 rows, but groups has 2"),
        ({"groups": None}, "one key for each row"),
        ({"groups": 3}, "one label for each row"),
        ({"groups": "city"}, "not a data frame"),
        ({"groups": [np.nan] * 6, "missing": "drop"}, "key is missing in all"),
        ({"y": np.ones((6, 2))}, "one target"),
        ({"X": np.broadcast_to(0.0, (6, 101))}, "limit of fit_groups is 100"),
        ({"X": np.ones((0, 1)), "y": [], "groups": []}, "no rows"),
        ({"weights": [1, np.nan, -2, 1, 1, 1]}, "negative value in row 2"),
        ({"ridge": 1.0, "standard_errors": True}, "need ridge=0"),
        ({"missing": "skip"}, "missing must be one of"),
        ({"min_rows": 0}, "min_rows must be at least 1"),
    ],
)
def test_invalid_input_is_refused_with_its_cause(change, message):
    arguments = {"X": np.arange(6.0), "y": np.arange(6.0), "groups": [0, 0, 0, 1, 1, 1]}
    with pytest.raises((TypeError, ValueError), match=message):
        gramfit.fit_groups(**arguments | change)


def test_chunked_and_sparse_input_give_the_same_bits(backend):
    pyarrow, sparse = pytest.importorskip("pyarrow"), pytest.importorskip("scipy.sparse")
    X, y, groups = make_sample([30, 30])
    expected = gramfit.fit_groups(X, y, groups, backend=backend)
    whole = pyarrow.table({"a": X[:, 0], "b": X[:, 1], "y": y, "key": groups})
    table = pyarrow.concat_tables([whole[:17], whole[17:]])
    assert_same_bits(gramfit.fit_groups(table, "y", "key", backend=backend), expected)
    assert_same_bits(gramfit.fit_groups(sparse.csr_array(X), y, groups, backend=backend), expected)


def test_the_maximum_column_count(backend):
    X, y, groups = make_sample([130, 300], 100)
    X[groups == 1, 99] = X[groups == 1, 99] * 1e-6 + X[groups == 1, 0]
    fits = gramfit.fit_groups(X, y, groups, backend=backend)
    for key in (0, 1):
        single = gramfit.fit(X[groups == key], y[groups == key], backend="numpy")
        np.testing.assert_allclose(fits.coef[key], single.coef, rtol=1e-9)


def test_large_weights_do_not_change_the_rank(backend):
    X, y, groups = make_sample([12, 12], 3)
    X[groups == 1, 2] = 1.7 * X[groups == 1, 0] + 273.15
    X, weights = X.astype(np.float32), np.ones(24)
    for key in (0, 1):
        weights[np.flatnonzero(groups == key)[:2]] = 1e16
    fits = gramfit.fit_groups(X, y, groups, weights=weights, backend=backend)
    assert_fit(fits, 0, X[groups == 0], y[groups == 0], weights[groups == 0])
    assert_unfitted(fits, 1, "redundant column")
    order = np.argsort(groups, kind="stable")
    windows = gramfit.fit_rolling(X[order], y[order], 12, weights=weights[order], backend=backend)
    assert_fit(windows, 11, X[groups == 0], y[groups == 0], weights[groups == 0])
    assert_unfitted(windows, 23, "redundant column")
