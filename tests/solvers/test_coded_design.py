"""Categorical columns as codes, against exact arithmetic on their dummies."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import gramfit
from exact import assert_within_error_bound, solve_least_squares, to_rational
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import to_double_double
from gramfit.core.level_codes import LevelCodes
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.types import Precision
from gramfit.design import coded_moments
from gramfit.design.selection import make_design
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.schema import Schema
from gramfit.kernels import select_backend


@pytest.fixture
def without_dummies(monkeypatch):
    """Fail if a block of dummies is built, also for tables so small that it would be faster."""
    monkeypatch.setattr(coded_moments, "_MIN_SAVING", np.inf)
    monkeypatch.setattr(CodedColumns, "read", lambda *_: pytest.fail("Dummies were expanded."))


def make_frame(row_count=150, offset=0.0):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "g": rng.choice(list("abcde"), row_count, p=[0.1, 0.6, 0.1, 0.1, 0.1]),
            "x": offset + rng.normal(size=row_count),
            "h": pd.Categorical(rng.choice(list("uvw"), row_count), list("tuvw")),
            "count": int(offset) * 2**30 + rng.integers(0, 50, row_count),
        }
    )
    noise = rng.normal(size=(row_count, 2))
    y = offset + noise + (frame.x - offset + 3 * (frame.g == "c")).to_numpy()[:, None]
    return frame, y, rng.integers(0, 4, row_count) / 3


def expand_frame(frame):
    """Return the variables of `make_frame` as Python numbers, in the order of a fit."""
    columns = [*(frame.g == level for level in "bcde"), frame.x]
    columns += [*(frame.h == level for level in "vw"), frame["count"]]
    return np.array([(column * 1).tolist() for column in columns], object).T


@pytest.mark.usefixtures("without_dummies")
@pytest.mark.parametrize("is_weighted", [False, True])
def test_fit_and_predictions_match_exact_arithmetic(backend, is_weighted):
    frame, y, weights = make_frame()
    weights = weights if is_weighted else None
    X, is_kept = expand_frame(frame), np.arange(len(frame)) > 2
    frame.loc[0, "g"], frame.loc[1, "x"], y[2, 1] = None, np.nan, np.nan
    fit = gramfit.fit(frame, y, weights=weights, missing="drop", backend=backend)
    assert fit.names == ("g[b]", "g[c]", "g[d]", "g[e]", "x", "h[v]", "h[w]", "count")
    predictions = fit.predict(frame)
    assert np.isnan(predictions[:2]).all()
    for target in range(2):
        kept_weights = weights[is_kept] if is_weighted else None
        exact = solve_least_squares(X[is_kept], y[is_kept, target], kept_weights)
        assert_within_error_bound(fit.intercept[target], fit.coef[target], exact)
        expected = fit.intercept[target] + X[2:].astype(float) @ fit.coef[target]
        np.testing.assert_allclose(predictions[2:, target], expected, atol=1e-13)


def test_large_offsets_and_integers_keep_their_digits(backend):
    frame, y, weights = make_frame(offset=1e9)
    fit = gramfit.fit(frame, y[:, 0], weights=weights, backend=backend)
    exact = solve_least_squares(expand_frame(frame), y[:, 0], weights)
    assert_within_error_bound(fit.intercept, fit.coef, exact)


def test_an_invalid_value_is_reported_under_its_own_name(backend, without_dummies):
    frame, y, _ = make_frame()
    fit = gramfit.fit(frame, y, backend=backend)
    frame.loc[7, "x"] = np.inf
    for call in (lambda: gramfit.fit(frame, y, backend=backend), lambda: fit.predict(frame)):
        with pytest.raises(ValueError, match="infinity in row 7, column 'x'"):
            call()


def make_dataset(has_products, row_count=40):
    """Return a weighted Dataset with a dropped row, and its variables in rational arithmetic."""
    rng = np.random.default_rng(1)
    g, h = rng.integers(0, 3, (2, row_count))
    x, y = rng.normal(50, 1, (row_count, 2)), rng.normal(5, 1, (row_count, 2))
    codes, slope = LevelCodes(g, 3), ArrayColumns(1e-30 * x[:, :1] ** 2)
    blocks = [CodedColumns(codes, True), ArrayColumns(x), CodedColumns(LevelCodes(h, 3), False)]
    if has_products:
        blocks += [CodedColumns(codes, False, slope), CodedColumns(LevelCodes(h, 3), True, slope)]
        blocks.append(CodedColumns(codes, True, ArrayColumns(rng.integers(-9, 9, (row_count, 1)))))
    variables = np.hstack(
        [
            block.values
            if isinstance(block, ArrayColumns)
            else np.eye(3)[block.level_codes.codes, int(block.has_baseline) :]
            * (1 if block.multiplier is None else block.multiplier.values)
            for block in blocks
        ]
    )
    weights = rng.random((row_count, 1)) * 1e20
    x[0], slope.values[0] = np.nan, np.nan
    schema, missing_mask = Schema(variables.shape[1], 2, False), np.arange(row_count) == 0
    dataset = Dataset(tuple(blocks), (ArrayColumns(y),), ArrayColumns(weights), schema, True)
    dataset = replace(dataset, missing_mask=missing_mask)
    return dataset, to_rational(np.hstack([variables, y])[1:]), to_rational(weights[1:])


def transform_exactly(values, weights, transform):
    scale = np.array([Fraction(2) ** int(exponent) for exponent in transform.exponent])
    u, terms = (values - to_rational(transform.shift)) / scale, transform.terms
    columns = [np.prod(u[:, list(monomial)], axis=1) for monomial in terms.monomials]
    weights = weights / Fraction(2) ** transform.weight_exponent
    return np.array(columns).T, u[:, terms.n_variables :], weights


MODELS = [(False, 1, True), (True, 1, True), (False, 2, True), (False, 3, False)]


@pytest.mark.usefixtures("without_dummies")
@pytest.mark.parametrize(("has_products", "degree", "interactions"), MODELS)
@pytest.mark.parametrize("precision", Precision)
def test_moments_meet_their_error_bound(backend, has_products, degree, interactions, precision):
    dataset, values, weights = make_dataset(has_products, 14)
    terms = get_polynomial_terms(dataset.schema.n_variables, degree, interactions)
    design = make_design(dataset, terms, select_backend(backend), None)
    moments = design.compute_moments(precision)
    f, y, weights = transform_exactly(values, weights, moments.transform)
    columns, actual = np.hstack([f, y]), to_double_double(moments.products)
    errors = to_rational(actual.hi) + to_rational(actual.lo) - (weights * f).T @ columns
    norms = np.sqrt((weights * columns**2).sum(axis=0).astype(float))
    tolerance = 8e-15 if precision is Precision.FLOAT64 else 1e-29
    assert (np.abs(errors.astype(float)) <= tolerance * np.outer(norms[: f.shape[1]], norms)).all()


@pytest.mark.usefixtures("without_dummies")
@pytest.mark.parametrize(("has_products", "degree", "interactions"), MODELS)
def test_cost_and_gradient_match_exact_arithmetic(backend, has_products, degree, interactions):
    dataset, values, weights = make_dataset(has_products)
    terms = get_polynomial_terms(dataset.schema.n_variables, degree, interactions)
    design, rng = (
        make_design(dataset, terms, select_backend(backend), None),
        np.random.default_rng(2),
    )
    shift, exponent = rng.random(values.shape[1]), rng.integers(-2, 3, values.shape[1])
    shift[7:-2], exponent[7:12] = 0.0, exponent[7:12] - 90 * has_products
    transform = ColumnTransform(terms, shift, exponent, 60)
    coefficients = rng.normal(size=(1 + terms.count, 2))
    f, y, weights = transform_exactly(values, weights, transform)
    for with_targets in (False, True):
        residuals = f @ to_rational(coefficients) - y * int(with_targets)
        sums = design.compute_cost_and_gradient(coefficients, transform, with_targets=with_targets)
        squares = (weights * residuals**2).sum(axis=0).astype(float)
        norms = np.sqrt((weights * f**2).sum(axis=0).astype(float) + sums.weight)
        errors = sums.gradient - ((weights * f).T @ residuals).astype(float)
        assert (np.abs(errors) <= 1e-12 * np.outer(norms, np.sqrt(squares))).all()
        np.testing.assert_allclose(sums.squares, squares, rtol=1e-12)
    np.testing.assert_allclose(design.compute_cost(coefficients, transform)[0], squares, rtol=1e-12)


@pytest.mark.usefixtures("without_dummies")
@pytest.mark.parametrize(("has_products", "degree", "interactions"), MODELS)
@pytest.mark.parametrize("precision", Precision)
def test_design_columns_are_summed_by_cluster(
    backend, has_products, degree, interactions, precision
):
    dataset, values, weights = make_dataset(has_products, 20)
    terms = get_polynomial_terms(dataset.schema.n_variables, degree, interactions)
    shift, exponent = np.zeros(values.shape[1]), np.arange(values.shape[1]) % 3
    shift[:7] = 0.25
    transform = ColumnTransform(terms, shift, exponent, 60)
    clusters = [LevelCodes(np.arange(20) % count, count) for count in (2, 3)]
    design = make_design(dataset, terms, select_backend(backend), None)
    f, _, weights = transform_exactly(values, weights, transform)
    bound = (weights * (np.abs(f) + np.abs(f).max(axis=0))).sum(axis=0)
    bound *= Fraction(1e-14 if precision is Precision.FLOAT64 else 1e-28)
    results = design.sum_design_columns(transform, clusters, precision)
    for sums, (codes, count, _) in zip(map(to_double_double, results), clusters, strict=True):
        expected = np.array([(weights * f)[codes[1:] == k].sum(axis=0) for k in range(count)])
        assert (np.abs(to_rational(sums.hi) + to_rational(sums.lo) - expected) <= bound).all()


@pytest.mark.usefixtures("without_dummies")
@pytest.mark.parametrize("has_numeric_columns", [False, True])
def test_column_statistics_and_ranges(backend, has_numeric_columns):
    dataset, values, weights = make_dataset(False)
    if not has_numeric_columns:
        dataset = replace(dataset, x=dataset.x[::2], schema=Schema(5, 2, False))
        values = np.delete(values, [2, 3], axis=1)
    terms = get_polynomial_terms(dataset.schema.n_variables)
    design = make_design(dataset, terms, select_backend(backend), None)
    statistics = design.compute_column_statistics()
    f, _, weights = transform_exactly(values, weights, statistics.transform)
    mean = (weights * f).sum(axis=0) / weights.sum()
    variance = (weights * (f - mean) ** 2).sum(axis=0) / weights.sum()
    np.testing.assert_allclose(statistics.mean, mean.astype(float), atol=1e-14)
    np.testing.assert_allclose(statistics.variance, variance.astype(float), rtol=1e-13)
    minimum, maximum = design.compute_column_range(statistics.transform)
    assert minimum.tolist() == [1, *values[:, :-2].min(axis=0)]
    assert maximum.tolist() == [1, *values[:, :-2].max(axis=0)]


@pytest.mark.parametrize("source", ["memory", "moments"])
def test_a_level_with_nearly_all_the_weight_keeps_the_guarantee(backend, source):
    frame, y, _ = make_frame(60)
    weights, y = np.where(frame.g == "b", 1e18, 1.0), y[:, 0]
    if source == "memory":
        fit = gramfit.fit(frame, y, weights=weights, backend=backend)
    else:
        fit = gramfit.Moments.of(frame, y, weights, backend=backend).solve()
    exact = solve_least_squares(expand_frame(frame), y, weights)
    assert_within_error_bound(fit.intercept, fit.coef, exact)
