"""The factor and the triangular solves of every backend, by their exact residuals."""

from functools import cache

import numpy as np
import pytest

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import (
    DoubleDouble,
    ldexp,
    match_precision,
    to_double_double,
    to_float64,
)
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Precision
from gramfit.kernels import select_backend
from kernel_cases import (
    assert_within,
    from_fixed_point,
    kernel_sets,
    matmul_fixed_point,
    to_fixed_point,
)

kernels = kernel_sets

ERROR = {Precision.FLOAT64: 2e-15, Precision.DOUBLE_DOUBLE: 1e-29}
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 97, 130, 261]

pytestmark = pytest.mark.parametrize("precision", ERROR)


@cache
def make_gram(size, precision):
    """A Gram matrix whose columns differ widely in scale."""
    rng = np.random.default_rng(size)
    block = RowBlock((rng.normal(0.3, 1, (size + 9, size)),))
    sums = select_backend("numpy").kernels.compute_moments(
        block, ColumnTransform.make_identity(get_polynomial_terms(size), 0), precision, 1
    )
    exponent = rng.integers(-20, 20, size)
    return ldexp(sums.products[1:, 1:], exponent + exponent[:, None])


def sample_columns(size):
    """Enough columns to check a large matrix exactly in little time."""
    return np.unique(np.linspace(0, size - 1, 6).astype(int))


def test_factor(kernels, precision):
    for size in SIZES:
        gram = make_gram(size, precision)
        before = gram.copy()
        upper = kernels.factorize_cholesky(gram, np.zeros(size), 2)
        assert isinstance(upper, DoubleDouble) == (precision is Precision.DOUBLE_DOUBLE)
        assert not np.tril(to_fixed_point(upper), -1).any()
        assert (to_float64(upper).diagonal() > 0).all()
        assert not to_float64(gram - before).any()
        norms, columns = np.sqrt(to_float64(gram).diagonal()), sample_columns(size)
        exact, allowed = to_fixed_point(upper), ERROR[precision] * np.outer(norms, norms[columns])
        assert_within(gram[:, columns], matmul_fixed_point(exact.T, exact[:, columns]), allowed)


@pytest.mark.parametrize("transposed", [True, False])
def test_solve(kernels, precision, transposed):
    rng = np.random.default_rng(0)
    for size, count in [(1, 1), (2, 70), (7, 33), (9, 8), (33, 3), (64, 1), (67, 9), (130, 2)]:
        upper = kernels.factorize_cholesky(make_gram(size, precision), np.zeros(size), None)
        matrix = upper.T if transposed else upper
        units = np.linalg.norm(to_float64(upper), axis=0)[:, None]
        right_hand_side = match_precision(
            upper, to_double_double(rng.normal(size=(count, size)).T) / 3.0
        )
        right_hand_side = right_hand_side * units if transposed else right_hand_side
        x = kernels.solve_triangular(upper, right_hand_side, transposed)
        assert isinstance(x, DoubleDouble) == (precision is Precision.DOUBLE_DOUBLE)
        sizes = np.linalg.norm(to_float64(x) * (1 if transposed else units), axis=0)
        allowed = 4 * ERROR[precision] * sizes * (units if transposed else 1)
        assert_within(
            right_hand_side, matmul_fixed_point(to_fixed_point(matrix), to_fixed_point(x)), allowed
        )


def test_float64_right_hand_side_works_in_both_precisions(kernels, precision):
    upper = match_precision(make_gram(1, precision), np.array([[3.0, 1.0], [0.0, 2.0]]))
    x = kernels.solve_triangular(upper, np.array([[2.0], [2.0]]), False)
    assert_within(x, to_fixed_point(np.array([[1], [3]])) // 3, ERROR[precision])


@pytest.mark.parametrize("size", [5, 40, 70])
def test_columns_below_the_pivot_tolerance_are_dropped(kernels, precision, size):
    rng = np.random.default_rng(size)
    exact = np.triu(rng.integers(-2, 3, (size, size)), 1) + 16.0 * np.eye(size)
    dropped = [0, 2, size - 2]
    exact[dropped] = 0.0
    gram = exact.T @ exact
    gram[2, 2] += 1  # a pivot equal to its tolerance
    gram[0, 0] = 5  # a positive pivot with an infinite tolerance
    pivot_tolerance = np.r_[np.inf, np.ones(size - 1)]
    upper = kernels.factorize_cholesky(
        match_precision(make_gram(1, precision), gram), pivot_tolerance, None
    )
    assert not to_float64(upper - exact).any()

    expected = rng.integers(1, 9, (size, 2)) * 1.0
    expected[dropped] = 0.0
    for transposed, matrix in ((True, exact.T), (False, exact)):
        right_hand_side = matrix @ expected
        right_hand_side[dropped] = 7.0
        x = kernels.solve_triangular(upper, right_hand_side, transposed)
        assert (from_fixed_point(to_fixed_point(x)) == expected).all()


def test_a_negative_pivot_is_dropped(kernels, precision):
    gram = match_precision(make_gram(1, precision), np.array([[4.0, 4, 2], [4, 3, 5], [2, 5, 10]]))
    upper = kernels.factorize_cholesky(gram, np.zeros(3), None)
    assert to_float64(upper).tolist() == [[2, 2, 1], [0, 0, 0], [0, 0, 3]]
