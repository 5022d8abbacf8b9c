"""The moments kernel of every backend, against exact arithmetic."""

from functools import cache

import numpy as np
import pytest

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, to_float64
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Precision
from gramfit.kernels import select_backend
from gramfit.solvers.precision import FLOAT64_MOMENT_ERROR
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

# Relative to the norms of the two columns.
ERROR = {Precision.FLOAT64: 3e-15, Precision.DOUBLE_DOUBLE: 3e-29}
ROW_COUNTS = [1, 2, 3, *(edge + d for edge in (8, 16, 32, 64, 128, 256, 512) for d in (-1, 0, 1))]


def compute_exact_moments(block, transform):
    design, targets, weights = compute_exact_columns(block, transform)
    products = matmul_fixed_point(
        multiply_fixed_point(design, weights).T, np.hstack([design, targets])
    )
    return (
        products,
        multiply_fixed_point(multiply_fixed_point(targets, weights), targets).sum(0),
        weights,
    )


@cache
def get_case(*shape, **features):
    block, transform = make_random_case(*shape, **features)
    return block, transform, compute_exact_moments(block, transform)


def assert_moments(kernels, block, transform, exact=None):
    products, squares, weights = exact or compute_exact_moments(block, transform)
    norms = np.sqrt(from_fixed_point(np.concatenate([products.diagonal(), squares])))
    for precision, error in ERROR.items():
        sums = kernels.compute_moments(block, transform, precision, None)
        assert (
            isinstance(sums.products, DoubleDouble)
            == isinstance(sums.squares, DoubleDouble)
            == (precision is Precision.DOUBLE_DOUBLE)
        )
        assert_within(sums.products, products, error * np.outer(norms[: len(products)], norms))
        assert_within(sums.squares, squares, error * from_fixed_point(squares))
        assert (sums.n_rows, sums.max_weight) == (len(weights), from_fixed_point(weights.max()))
        if precision is Precision.DOUBLE_DOUBLE:
            assert (sums.products.hi + sums.products.lo == sums.products.hi).all()


@pytest.mark.parametrize("layout", ["C", "F"])
def test_row_counts_around_tile_boundaries(kernels, layout):
    for rows in [*ROW_COUNTS, 1025, 4099]:
        assert_moments(kernels, *get_case(rows, 3, layout=layout, weighted=rows % 3 == 0))


@pytest.mark.parametrize("layout", ["C", "F"])
def test_column_counts_around_tile_boundaries(kernels, layout):
    for columns in [*range(1, 20), 23, 24, 25, 31, 32, 33]:
        assert_moments(kernels, *get_case(19, columns, layout=layout, shifted=columns % 3 > 0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dtypes_and_layouts(kernels, layout):
    for dtype in (np.float64, np.float32, np.int64):
        for columns in (1, 2, 9, 18):
            assert_moments(kernels, *get_case(43, columns, 2, dtype=dtype, layout=layout))


def test_target_counts(kernels):
    for columns in (0, 1, 3, 6, 22):
        for targets in (2, 3, 4, 5, 9, 37):
            assert_moments(kernels, *get_case(21, columns, targets, weighted=targets % 2 == 0))


def test_no_target(kernels):
    block, _ = make_random_case(40, 5)
    assert_moments(
        kernels, RowBlock(block.x), ColumnTransform.make_identity(get_polynomial_terms(5), 0)
    )


@pytest.mark.parametrize("interactions", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_polynomials(kernels, interactions, weighted):
    for rows, columns, degree in [(300, 1, 2), (41, 1, 10), (41, 2, 4), (17, 5, 2)]:
        features = {"degree": degree, "interactions": interactions, "weighted": weighted}
        assert_moments(kernels, *get_case(rows, columns, 2, **features))


def test_parts_of_mixed_types(kernels):
    rng = np.random.default_rng(0)
    shapes = [(3, "f8", "C"), (1, "i8", "C"), (9, "f4", "C"), (2, "f8", "F"), (2, "i8", "C")]
    parts = [np.array(rng.normal(0, 99, (70, n)), dtype, order=order) for n, dtype, order in shapes]
    transform = ColumnTransform(
        get_polynomial_terms(13), rng.normal(size=17), rng.integers(0, 4, 17)
    )
    for dtype in ("f8", "f4", "i8"):
        weights = rng.integers(0, 9, 140).astype(dtype)[::-2]
        assert_moments(kernels, RowBlock(tuple(parts[:3]), tuple(parts[3:]), weights), transform)


def test_large_integers_keep_every_digit(kernels):
    rng = np.random.default_rng(1)
    centers = np.array([1_750_000_000_000_000_000, -(2**62), 0, 2**63 - 1024])
    values = centers + rng.integers(-1000, 1000, (50, 4))
    block = RowBlock((values[:, :3],), (values[:, 3:],))
    assert_moments(
        kernels,
        block,
        ColumnTransform(
            get_polynomial_terms(3), centers + np.array([0, 0, -1.1, 0]), np.zeros(4, int)
        ),
    )
    assert_moments(kernels, block, ColumnTransform.make_identity(get_polynomial_terms(3), 1))


@pytest.mark.parametrize("exponent", [-1000, -600, 600, 1000])
def test_scaling_comes_before_any_product(kernels, exponent):
    block, transform = make_random_case(50, 2, degree=2, weighted=True)
    x, y, weights = (np.ldexp(a, exponent) for a in (block.x[0], block.y[0], block.weights))
    shift = np.ldexp(transform.shift, exponent)
    rescaled = ColumnTransform(
        transform.terms, shift, transform.exponent + exponent, transform.weight_exponent + exponent
    )
    assert_moments(
        kernels, RowBlock((x,), (y,), weights), rescaled, compute_exact_moments(block, transform)
    )


def test_missing_weights_are_scaled_as_ones(kernels):
    block, transform = make_random_case(64, 2)
    assert_moments(
        kernels, block, ColumnTransform(transform.terms, transform.shift, transform.exponent, 44)
    )


def test_rows_of_very_different_sizes(kernels):
    block, transform = make_random_case(700, 3, shifted=False, weighted=True)
    block.x[0][:] *= np.random.default_rng(2).lognormal(0, 8, (700, 3))
    block.weights[300] = 1e16
    assert_moments(kernels, block, transform)


@pytest.mark.parametrize("columns", [3, 30])
@pytest.mark.parametrize("weight", [None, 0.3])
def test_errors_do_not_accumulate_over_equal_rows(kernels, weight, columns):
    """Equal rows round the same way at every step, which is the worst case for a sum."""
    rows, row = 200_003, np.append([0.1, -1 / 3, 0.7, 1.1], 1 / np.arange(7, 4 + columns))
    values, weights = np.tile(row, (rows, 1)), weight and np.full(rows, weight)
    block = RowBlock((values[:, :columns],), (values[:, columns:],), weights)
    transform = ColumnTransform.make_identity(get_polynomial_terms(columns), 1)
    products, squares, _ = compute_exact_moments(block.select_rows(slice(1)), transform)
    for precision, error in {
        Precision.FLOAT64: FLOAT64_MOMENT_ERROR,
        Precision.DOUBLE_DOUBLE: 1e-28,
    }.items():
        sums = kernels.compute_moments(block, transform, precision, None)
        assert_within(
            sums.products, products * rows, error * np.abs(from_fixed_point(products * rows))
        )
        assert_within(sums.squares, squares * rows, error * from_fixed_point(squares * rows))


@pytest.mark.parametrize(
    ("rows", "columns", "targets"),
    [
        (1_100_003, 1, 1),
        (70_001, 31, 2),
        (2100, 127, 1),
        (300, 255, 6),
        (4200, 257, 3),
        (70, 520, 1),
    ],
)
def test_large_blocks_of_integers_are_summed_exactly(kernels, rows, columns, targets):
    columns_with_constant = (
        np.random.default_rng(3).integers(-99, 99, (rows, 1 + columns + targets)) * 1.0
    )
    columns_with_constant[:, 0], size = 1.0, 1 + columns
    block = RowBlock((columns_with_constant[:, 1:size],), (columns_with_constant[:, size:],))
    exact = columns_with_constant.T @ columns_with_constant
    for precision in ERROR:
        sums = kernels.compute_moments(
            block,
            ColumnTransform.make_identity(get_polynomial_terms(columns), targets),
            precision,
            2,
        )
        assert (to_float64(sums.products - exact[:size]) == 0).all()
        assert (to_float64(sums.squares - exact.diagonal()[size:]) == 0).all()
        assert sums.n_rows == rows


@pytest.mark.parametrize("shape", [(9001, 20, 1), (530, 130, 2), (270, 300, 1)])
def test_backends_agree_on_larger_blocks(kernels, shape):
    block, transform = make_random_case(*shape, weighted=True)
    reference = select_backend("numpy").kernels.compute_moments(
        block, transform, Precision.DOUBLE_DOUBLE, None
    )
    norms = np.sqrt(np.concatenate([reference.products.hi.diagonal(), reference.squares.hi]))
    for precision, error in ERROR.items():
        difference = (
            reference.products - kernels.compute_moments(block, transform, precision, None).products
        )
        assert (np.abs(difference.hi) <= error * np.outer(norms[: len(difference)], norms)).all()


@pytest.mark.parametrize("columns", [17, 403])
@pytest.mark.parametrize("weighted", [True, False])
def test_wide_blocks_give_the_same_sums_however_they_are_stored(kernels, columns, weighted):
    block, transform = make_random_case(131, columns, 3, dtype=np.int64, weighted=weighted)
    X, reference = (
        block.x[0],
        select_backend("numpy").kernels.compute_moments(
            block, transform, Precision.DOUBLE_DOUBLE, None
        ),
    )
    norms = np.sqrt(np.concatenate([reference.products.hi.diagonal(), reference.squares.hi]))
    forms = [(arrange(X.astype(t)),) for t in ("f8", "f4") for arrange in LAYOUTS.values()]
    forms.append(tuple(X[:, [j]].astype(float) for j in range(columns)))
    forms.append((X[:, :9].astype("f4"), X[:, 9:11], X[:, 11:].astype(float)))
    for parts in forms:
        sums = kernels.compute_moments(block._replace(x=parts), transform, Precision.FLOAT64, None)
        difference = (reference.products - sums.products).hi
        assert (np.abs(difference) <= ERROR[Precision.FLOAT64] * np.outer(norms[:-3], norms)).all()


@pytest.mark.parametrize(("columns", "degree"), [(3, 2), (17, 1)])
def test_rows_of_weight_zero_are_ignored(kernels, columns, degree):
    block, transform = make_random_case(300, columns, 2, degree=degree, weighted=True)
    for part in block.parts:
        part[block.weights == 0] = np.resize([np.nan, np.inf, -1e308], part.shape[1])
    assert_moments(kernels, block, transform)


def test_no_active_rows_give_zeros(kernels):
    block, transform = make_random_case(20, 3)
    for empty in (block.select_rows(slice(0)), block._replace(weights=np.zeros(20))):
        for precision in ERROR:
            sums = kernels.compute_moments(empty, transform, precision, None)
            assert sums.n_rows == 0
            assert (
                not to_fixed_point(sums.products).any() and not to_fixed_point(sums.squares).any()
            )


@pytest.mark.parametrize("precision", ERROR)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("columns", [2, 16])
def test_nonfinite_values_propagate_to_the_sums(kernels, precision, value, columns):
    for row in (0, 255, 256, 298):
        for argument_index in range(3):
            block, transform = make_random_case(299, columns)
            block = block._replace(weights=np.ones(299))
            (block.x[0][:, 1], block.y[0][:, 0], block.weights)[argument_index][row] = value
            sums = kernels.compute_moments(block, transform, precision, None)
            diagonal = np.append(to_float64(sums.products).diagonal(), to_float64(sums.squares))
            assert not np.isfinite(diagonal).all()


@pytest.mark.parametrize("precision", ERROR)
def test_a_negative_weight_propagates_to_the_sums(kernels, precision):
    block, transform = make_random_case(40, 2, weighted=True)
    block.weights[37] = -1e-30
    assert not np.isfinite(
        to_float64(kernels.compute_moments(block, transform, precision, None).products)
    ).all()
