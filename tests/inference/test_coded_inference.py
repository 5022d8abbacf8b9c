"""Standard errors, intervals, cross-validation and streams with categorical columns as codes."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gramfit
from exact import assert_within_error_bound, solve_least_squares
from exact_inference import compute_standard_errors
from gramfit.inference import scores
from gramfit.inputs.coded_columns import CodedColumns

NAMES = [*(f"g[{level}]" for level in "bcdefgh"), "x", "h[v]", "h[w]"]


@pytest.fixture(autouse=True)
def without_dummies(monkeypatch):
    """Take the route of large tables, and fail if dummies are built for more than a few rows."""
    read = CodedColumns.read

    def read_few_rows(block, rows):
        assert len(block.level_codes.codes[rows]) <= 2
        return read(block, rows)

    monkeypatch.setattr(scores, "_SMALL_VALUE_COUNT", 0)
    monkeypatch.setattr(CodedColumns, "read", read_few_rows)


def make_frame(row_count=200):
    rng = np.random.default_rng(0)
    g, h = rng.choice(list("abcdefgh"), row_count), rng.choice(list("uvw"), row_count)
    x = rng.integers(0, 64, row_count) / 8 + 100
    y = x + (g == "c") + rng.integers(-8, 9, row_count) / 4 * (1 + (h == "v"))
    frame = pd.DataFrame({"g": g, "x": x, "h": h, "y": y, "z": rng.integers(0, 9, row_count)})
    columns = [*(g == level for level in "bcdefgh"), x, h == "v", h == "w"]
    return frame, np.array(columns, float).T, rng.integers(0, 4, row_count) / 2


def split_frame(frame, count):
    return [frame.iloc[rows] for rows in np.array_split(np.arange(len(frame)), count)]


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3", "cluster"])
def test_robust_errors_match_exact_arithmetic(backend, cov):
    frame, X, weights = make_frame()
    keywords = {"clusters": np.arange(len(X)) % 23} if cov == "cluster" else {"cov": cov}
    y = frame.y.to_numpy()
    frame.loc[0, "x"], weights[0] = np.nan, 0.0
    fit = gramfit.fit(
        frame, ["z", "y"], weights=weights, missing="drop", backend=backend, **keywords
    )
    kept = weights > 0
    if cov == "cluster":
        keywords = {"clusters": keywords["clusters"][kept]}
    expected = compute_standard_errors(X[kept], y[kept], weights=weights[kept], **keywords)
    np.testing.assert_allclose(fit.summary().std_error[1], expected, rtol=1e-11)


@pytest.mark.parametrize("cov", ["HC0", "HC3"])
def test_a_level_with_one_row_leaves_the_other_errors_unchanged(backend, cov):
    frame, X, _ = make_frame(400)
    frame = frame.drop(columns="z")
    expected = gramfit.fit(X[1:], frame.y[1:].to_numpy(), cov=cov, backend="numpy").summary()
    frame.loc[0, "g"] = "single"
    errors = gramfit.fit(frame, "y", cov=cov, backend=backend).summary().std_error
    np.testing.assert_allclose(np.delete(errors, 8), expected.std_error, rtol=1e-11)


def test_intervals_and_cross_validation_equal_those_of_explicit_dummies(backend):
    frame, X, weights = make_frame()
    frame, y = frame[["g", "x", "h"]], frame.y.to_numpy()
    coded, dense = (gramfit.fit(data, y, cov="HC1", backend=backend) for data in (frame, X))
    np.testing.assert_allclose(coded.interval(frame), dense.interval(X), rtol=1e-12)
    for keywords in ({}, {"shuffle": True, "seed": 1}):
        coded, dense = (
            gramfit.cross_validate(
                data, y, weights=weights, ridges=[0.0], backend=backend, **keywords
            )
            for data in (frame, X)
        )
        np.testing.assert_allclose(coded.scores, dense.scores, rtol=1e-10)


@pytest.mark.parametrize("batch_count", [2, 40])
def test_batches_gain_levels_and_keep_their_codes(backend, batch_count):
    frame, X, _ = make_frame()
    order = np.argsort(frame.g.to_numpy(), kind="stable")[::-1]
    batches = split_frame(frame.drop(columns="z").iloc[order], batch_count)
    batches[1] = batches[1][["y", "h", "x", "g"]]
    fit = gramfit.fit_batches([(batch, "y") for batch in batches], cov="HC1", backend=backend)
    assert list(fit.names) == NAMES
    assert_within_error_bound(fit.intercept, fit.coef, solve_least_squares(X, frame.y))
    expected = compute_standard_errors(X, frame.y, cov="HC1")
    np.testing.assert_allclose(fit.summary().std_error, expected, rtol=1e-11)


def test_moments_add_by_name_and_select_columns(backend):
    frame, X, weights = make_frame()
    first, second = split_frame(frame.assign(w=weights), 2)
    total = gramfit.Moments.of(first, ["y", "z"], "w", backend=backend)
    total += gramfit.Moments.of(second.iloc[:, ::-1], ["z", "y"], "w", backend=backend)
    for columns, indices in ((None, range(10)), (["h", "g"], [8, 9, *range(7)]), (["x"], [7])):
        fit = total.solve(columns=columns)
        for index, target in enumerate("yz"):
            exact = solve_least_squares(X[:, indices], frame[target], weights)
            assert_within_error_bound(fit.intercept[index], fit.coef[index], exact)


def test_the_size_of_moments_grows_with_the_levels_and_their_combinations(backend):
    rng, row_count = np.random.default_rng(1), 24_000
    codes = {"g": np.arange(row_count) % 6000, "h": rng.integers(0, 2000, row_count)}
    frame = pd.DataFrame(codes).astype("category").assign(x=rng.normal(size=row_count), y=1.0)
    total = sum(gramfit.Moments.of(part, "y", backend=backend) for part in split_frame(frame, 2))
    assert total.n_rows == row_count
    assert len(pickle.dumps(total)) < 100 * 8000 + 30 * row_count
