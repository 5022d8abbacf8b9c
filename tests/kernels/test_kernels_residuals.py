"""Cost, gradient, prediction and column range in every backend, against exact arithmetic."""

from functools import cache

import numpy as np
import pytest

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from kernel_cases import (
    LAYOUTS,
    assert_within,
    compute_exact_columns,
    from_fixed_point,
    kernel_sets,
    make_random_case,
    matmul_fixed_point,
    multiply_fixed_point,
    to_fixed_point,
)

kernels = kernel_sets

ERROR = 4e-15  # relative to the same sums of absolute values


def add_exact_results(block, transform):
    coefficients = np.random.default_rng(0).normal(
        size=(transform.design_column_count, transform.n_targets)
    )
    design, targets, weights = compute_exact_columns(block, transform)
    model = matmul_fixed_point(design, to_fixed_point(coefficients))
    weighted = multiply_fixed_point(model - targets, weights)
    model_size = np.abs(from_fixed_point(design)) @ np.abs(coefficients)
    size = model_size + np.abs(from_fixed_point(targets))
    units, shift = (
        np.ldexp(1.0, transform.target_exponent),
        transform.shift[transform.terms.n_variables :],
    )
    exact = {
        "squares": (
            multiply_fixed_point(weighted, model - targets).sum(0),
            (from_fixed_point(weights) * size**2).sum(0),
        ),
        "gradient": (
            matmul_fixed_point(design.T, weighted),
            np.abs(from_fixed_point(multiply_fixed_point(design, weights))).T @ size,
        ),
        "weight": (weights.sum(), from_fixed_point(weights.sum())),
        "values": (
            multiply_fixed_point(model, to_fixed_point(units)) + to_fixed_point(shift),
            model_size * units + np.abs(shift),
        ),
    }
    return block, transform, coefficients, exact


@cache
def get_case(*shape, **features):
    return add_exact_results(*make_random_case(*shape, **features))


def assert_residual_kernels(kernels, block, transform, coefficients, exact):
    active = block if block.weights is None else block.select_rows(block.weights > 0)
    sums = kernels.compute_cost_and_gradient(block, transform, coefficients, None)
    squares, weight = kernels.compute_cost(block, transform, coefficients, None)
    values, finite = kernels.compute_predictions(active, transform, coefficients, None)
    actual = [*sums._asdict().items(), ("squares", squares), ("weight", weight), ("values", values)]
    for name, value in actual:
        assert_within(value, exact[name][0], ERROR * exact[name][1])
    assert finite

    minima, maxima = kernels.compute_column_range(block, None)
    columns = np.hstack(active.parts, dtype=np.float64)
    assert minima.tolist() == columns.min(axis=0).tolist()
    assert maxima.tolist() == columns.max(axis=0).tolist()


@pytest.mark.parametrize("layout", ["C", "F"])
@pytest.mark.parametrize("columns", [2, 9])
def test_row_counts_around_tile_boundaries(kernels, layout, columns):
    edges = (edge + d for edge in (4, 8, 16, 32, 64, 256, 512) for d in (-1, 0, 1))
    for rows in [1, 2, *edges, 1030]:
        assert_residual_kernels(
            kernels, *get_case(rows, columns, layout=layout, weighted=rows % 3 == 0)
        )


@pytest.mark.parametrize("layout", ["C", "F"])
def test_column_counts_around_tile_boundaries(kernels, layout):
    for columns in [*range(1, 19), 31, 32, 33, 63, 64, 65, 129, 601]:
        assert_residual_kernels(
            kernels, *get_case(38, columns, layout=layout, shifted=columns % 3 > 0)
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dtypes_and_layouts(kernels, layout):
    for dtype in (np.float64, np.float32, np.int64):
        for columns in (1, 3, 11):
            assert_residual_kernels(kernels, *get_case(42, columns, dtype=dtype, layout=layout))


@pytest.mark.parametrize("weighted", [True, False])
def test_targets_and_polynomials(kernels, weighted):
    for targets, degree in [(2, 1), (5, 1), (17, 1), (1, 2), (3, 3)]:
        assert_residual_kernels(
            kernels, *get_case(75, 4, targets, degree=degree, weighted=weighted)
        )
    assert_residual_kernels(
        kernels, *get_case(75, 4, degree=3, interactions=False, weighted=weighted)
    )


def test_parts_of_mixed_types(kernels):
    block, transform = make_random_case(70, 12, weighted=True)
    (x,) = block.x
    parts = x[:, :6], x[:, 6:7].astype(np.int64) + 2**60, np.asfortranarray(x[:, 7:], np.float32)
    transform.shift[6] = 2.0**60
    assert_residual_kernels(kernels, *add_exact_results(block._replace(x=parts), transform))


@pytest.mark.parametrize("layout", ["C", "F"])
def test_rows_of_weight_zero_are_ignored(kernels, layout):
    block, transform = make_random_case(100, 9, weighted=True, layout=layout)
    for part in block.parts:
        part[block.weights == 0] = np.resize([np.nan, np.inf, -1e308], part.shape[1])
    assert_residual_kernels(kernels, *add_exact_results(block, transform))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("rows", "columns"), [(1_100_003, 2), (140_001, 17), (1100, 2051)])
def test_large_blocks_of_integers_are_summed_exactly(kernels, order, rows, columns):
    rng = np.random.default_rng(1)
    x = np.array(rng.integers(-9, 9, (rows, columns), np.int8), np.float64, order=order)
    y, theta = rng.integers(-9, 9, (rows, 1)) * 1.0, rng.integers(-3, 3, (1 + columns, 1)) * 1.0
    x[-1, 0], x[rows // 2, 1] = 10, -10
    block, transform = (
        RowBlock((x,), (y,)),
        ColumnTransform.make_identity(get_polynomial_terms(columns), 1),
    )
    residuals = x @ theta[1:] + theta[0] - y
    sums = kernels.compute_cost_and_gradient(block, transform, theta, 2)
    assert (sums.squares[0], sums.weight) == ((residuals**2).sum(), rows)
    assert (sums.gradient == np.vstack([residuals.sum(), x.T @ residuals])).all()
    assert kernels.compute_cost(block, transform, theta, 2)[0] == sums.squares
    assert (kernels.compute_predictions(block, transform, theta, 2)[0] == residuals + y).all()
    minima, maxima = kernels.compute_column_range(RowBlock((x,)), 2)
    assert (maxima[0], minima[1]) == (10, -10)


@pytest.mark.parametrize("layout", ["C", "F"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_values_propagate_even_where_the_coefficient_is_zero(kernels, layout, value):
    for columns in (2, 9):
        for row in (0, 33, 69):
            block, transform = make_random_case(70, columns, layout=layout)
            block.x[0][row, -1] = value
            zeros = np.zeros((1 + columns, 1))
            assert not np.isfinite(kernels.compute_cost(block, transform, zeros, None)[0]).any()
            assert not np.isfinite(
                kernels.compute_cost_and_gradient(block, transform, zeros, None)[0]
            ).any()
            values, finite = kernels.compute_predictions(block, transform, zeros, None)
            assert not finite
            assert np.flatnonzero(~np.isfinite(values)).tolist() == [row]


def test_a_negative_weight_gives_a_nonfinite_cost(kernels):
    for columns in (2, 9):
        block, transform = make_random_case(70, columns, weighted=True)
        block.weights[68] = -1e-30
        assert not np.isfinite(
            kernels.compute_cost(block, transform, np.ones((1 + columns, 1)), None)[0]
        ).any()


def test_no_rows(kernels):
    block, transform = make_random_case(0, 6, 2)
    sums = kernels.compute_cost_and_gradient(block, transform, np.ones((7, 2)), None)
    assert not sums.squares.any() and not sums.gradient.any() and sums.weight == 0
    values, finite = kernels.compute_predictions(block, transform, np.ones((7, 2)), None)
    assert values.shape == (0, 2) and finite


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_triangular_models_are_exact_and_propagate_nonfinite_values_to_every_target(kernels, value):
    rng = np.random.default_rng(2)
    x, models = rng.integers(-9, 9, (70, 6)) * 1.0, np.triu(rng.integers(1, 9, (7, 5))) * 1.0
    expected, transform = (
        models[0] + x @ models[1:],
        ColumnTransform.make_identity(get_polynomial_terms(6), 5),
    )
    x[33, -1] = value
    values, finite = kernels.compute_predictions(RowBlock((x,)), transform, models, None)
    assert not finite and np.isnan(values[33]).all()
    assert (np.delete(values, 33, 0) == np.delete(expected, 33, 0)).all()
