"""Least squares in rational arithmetic: the reference for every backend."""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np


def to_rational(values):
    """An object array of Fractions with exactly the stored values."""
    values = np.asarray(values)
    return np.array([Fraction(v) for v in values.ravel().tolist()], object).reshape(values.shape)


def expand_terms(X, degree=1, interactions=True):
    """The terms of each row, without the constant."""
    X = to_rational(X).reshape(len(X), -1)
    factors = [
        combination
        for power in range(1, degree + 1)
        for combination in itertools.combinations_with_replacement(range(X.shape[1]), power)
        if interactions or len(set(combination)) == 1
    ]
    return np.column_stack([X[:, combination].prod(axis=1) for combination in factors])


def solve_linear_system(matrix, right_hand_side):
    """Gauss-Jordan elimination of a positive definite system."""
    rows = np.column_stack([matrix, right_hand_side])
    for j in range(len(rows)):
        rows[j] = rows[j] / rows[j, j]
        for i in range(len(rows)):
            if i != j:
                rows[i] = rows[i] - rows[i, j] * rows[j]
    return rows[:, len(rows) :].reshape(np.shape(right_hand_side))


def compute_sqrt(value):
    """The square root of a Fraction of any size, as a float."""
    half = (value.numerator.bit_length() - value.denominator.bit_length()) // 2
    return math.ldexp(math.sqrt(value / Fraction(4) ** half), half)


class ExactFit(NamedTuple):
    intercept: float
    coef: np.ndarray
    cost: float
    residual_sd: float
    r2: float
    x_std: np.ndarray
    y_std: float


def solve_least_squares(X, y, weights=None, intercept=True, ridge=0.0, degree=1, interactions=True):
    """The exact fit of one target, for a system of full rank."""
    terms, y = expand_terms(X, degree, interactions), to_rational(y)
    w = to_rational(np.ones(len(y)) if weights is None else weights)
    A = np.column_stack([to_rational(np.ones(len(y))), terms]) if intercept else terms
    gram = A.T @ (w[:, None] * A)
    for j in range(int(intercept), len(gram)):
        gram[j, j] += Fraction(ridge)
    theta = solve_linear_system(gram, A.T @ (w * y))
    coef = theta[int(intercept) :]
    squares = w @ (y - A @ theta) ** 2

    def compute_variance(column):
        return w @ (column - w @ column / w.sum()) ** 2 / w.sum()

    total = compute_variance(y) * w.sum() if intercept else w @ y**2
    residual_df = int(np.count_nonzero(w)) - len(gram)
    return ExactFit(
        float(theta[0]) if intercept else 0.0,
        coef.astype(float),
        float((squares + Fraction(ridge) * (coef @ coef)) / (2 * w.sum())),
        compute_sqrt(squares / residual_df) if residual_df > 0 else math.nan,
        float(1 - squares / total) if total else 1.0,
        np.array([compute_sqrt(compute_variance(column)) for column in terms.T]),
        compute_sqrt(compute_variance(y)),
    )


def assert_within_error_bound(intercept, coef, exact, tolerance=1e-10):
    """Check the accuracy guarantee of docs/accuracy.md."""
    natural_scale = np.divide(
        exact.y_std, exact.x_std, out=np.zeros(len(coef)), where=exact.x_std > 0
    )
    error_bound = tolerance * np.maximum(np.abs(exact.coef), natural_scale)
    assert (np.abs(coef - exact.coef) <= error_bound).all(), (coef, exact.coef)
    error_bound = tolerance * max(abs(exact.intercept), exact.y_std)
    assert abs(intercept - exact.intercept) <= error_bound, (intercept, exact.intercept)
