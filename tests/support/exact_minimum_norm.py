"""Minimum-norm and ridge solutions of any shape and rank, in rational arithmetic."""

import warnings
from fractions import Fraction

import numpy as np

import gramfit
from exact import ExactFit, compute_sqrt, solve_linear_system, to_rational


def find_independent_columns(matrix):
    """The columns that are no combination of earlier ones."""
    rest, kept = matrix.copy(), []
    for j in range(rest.shape[1]):
        rows = np.flatnonzero(rest[:, j] != 0)
        if len(rows):
            kept.append(j)
            rest = rest - np.outer(rest[:, j] / rest[rows[0], j], rest[rows[0]])
    return kept


def solve_minimum_norm(X, y, weights=None, intercept=True, ridge=0.0, drop=False):
    """The exact fit of one target, and the names of its redundant columns."""
    w = to_rational(np.ones(len(y)) if weights is None else weights)
    X, y, w = to_rational(X)[w > 0], to_rational(y)[w > 0], w[w > 0]
    x_mean, y_mean = w @ X / w.sum(), w @ y / w.sum()
    A, b = (X - x_mean, y - y_mean) if intercept else (X, y)
    kept = list(range(A.shape[1])) if ridge else find_independent_columns(A)
    coef = to_rational(np.zeros(A.shape[1]))
    if ridge and len(A) > len(kept):
        gram = A.T @ (w[:, None] * A) + np.diag([Fraction(ridge)] * len(kept))
        coef = solve_linear_system(gram, A.T @ (w * b))
    elif ridge:
        coef = A.T @ solve_linear_system(A @ A.T + np.diag(Fraction(ridge) / w), b)
    elif kept:
        coef[kept] = solve_linear_system(
            A[:, kept].T @ (w[:, None] * A[:, kept]), A[:, kept].T @ (w * b)
        )
        if not drop:
            rows = A[find_independent_columns(A[:, kept].T)]
            coef = rows.T @ solve_linear_system(rows @ rows.T, rows @ coef)
    cost = (w @ (b - A @ coef) ** 2 + Fraction(ridge) * (coef @ coef)) / (2 * w.sum())
    exact = ExactFit(
        float(y_mean - x_mean @ coef) if intercept else 0.0,
        coef.astype(float),
        float(cost),
        np.nan,
        np.nan,
        np.array([compute_sqrt(square) for square in w @ (X - x_mean) ** 2 / w.sum()]),
        compute_sqrt(w @ (y - y_mean) ** 2 / w.sum()),
    )
    return exact, tuple(f"x{j}" for j in range(A.shape[1]) if j not in kept)


def fit_recording_warnings(*args, **options):
    """The fit, and the texts of its rank warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gramfit.RankWarning)
        return gramfit.fit(*args, **options), [str(each.message) for each in caught]
