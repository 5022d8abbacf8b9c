"""Checks of batched fits against rational arithmetic."""

from fractions import Fraction

import numpy as np

import exact
from exact_minimum_norm import find_independent_columns


def assert_fit(fits, index, X, y, weights=None, intercept=True, ridge=0.0, errors=False):
    """Fit `index` meets the accuracy guarantee for these rows."""
    assert fits.status[index] == "ok", (index, fits.status[index])
    if weights is not None:
        X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    reference = _solve_scaled(X, y, weights, intercept, ridge)
    exact.assert_within_error_bound(fits.intercept[index], fits.coef[index], reference)
    r2 = reference.r2
    if not intercept and _spans_constant(X):
        r2 = _compute_centered_r2(X, y, weights, ridge)
    assert abs(fits.r2[index] - r2) <= 1e-9 * max(1, abs(r2))
    assert fits.n_rows[index] == len(y)
    if errors and not reference.residual_sd <= 1e-10 * reference.y_std:
        np.testing.assert_allclose(fits.residual_sd[index], reference.residual_sd, rtol=1e-8)
        expected = _compute_standard_errors(X, weights, intercept, reference.residual_sd)
        np.testing.assert_allclose(fits.std_error[index], expected, rtol=1e-8)


def assert_unfitted(fits, index, status):
    assert (np.asarray(fits.status[index]) == status).all(), fits.status[index]
    assert not fits.ok[index].any()
    for values in (fits.coef, fits.intercept, fits.r2):
        assert np.isnan(values[index]).all()


def assert_same_bits(a, b, index=slice(None)):
    for field in ("coef", "intercept", "r2", "n_rows", "status"):
        np.testing.assert_array_equal(getattr(a, field)[index], getattr(b, field)[index])


def _spans_constant(X):
    columns = np.column_stack([exact.expand_terms(X), exact.to_rational(np.ones(len(X)))])
    return columns.shape[1] - 1 not in find_independent_columns(columns)


def _compute_centered_r2(X, y, weights, ridge):
    A, y = exact.expand_terms(X), exact.to_rational(y)
    w = exact.to_rational(np.ones(len(y)) if weights is None else weights)
    gram = A.T @ (w[:, None] * A) + exact.to_rational(ridge * np.eye(A.shape[1]))
    residuals = y - A @ exact.solve_linear_system(gram, A.T @ (w * y))
    total = w @ (y - w @ y / w.sum()) ** 2
    return float(1 - w @ residuals**2 / total) if total else 1.0


def _solve_scaled(X, y, weights, intercept, ridge):
    """A huge y is scaled first, because its cost would be beyond float64."""
    unit = 2.0**600 if np.abs(y).max() > 1e100 else 1
    reference = exact.solve_least_squares(X, y / unit if unit > 1 else y, weights, intercept, ridge)
    scaled = ("intercept", "coef", "residual_sd", "y_std")
    return reference._replace(**{name: getattr(reference, name) * unit for name in scaled})


def _compute_standard_errors(X, weights, intercept, residual_sd):
    if np.isnan(residual_sd):
        return np.nan
    A = exact.expand_terms(X)
    ones = exact.to_rational(np.ones(len(A)))
    A = np.column_stack([ones, A]) if intercept else A
    w = ones if weights is None else exact.to_rational(weights)
    inverse = exact.solve_linear_system(
        A.T @ (w[:, None] * A), exact.to_rational(np.eye(A.shape[1]))
    )
    return [exact.compute_sqrt(value * Fraction(residual_sd) ** 2) for value in inverse.diagonal()]


def make_hard_cases(intercept=True):
    """Well-posed problems of 12 rows and 2 columns that break naive solvers: (X, y, weights)."""
    rng = np.random.default_rng(5)
    k = np.arange(12.0)
    a, b, noise, ones = k % 5, k * k % 7, rng.normal(size=12), np.ones(12)
    ordinary, y = rng.normal(size=(12, 2)), 3 + 2 * a + 5 * b + noise
    cases = {
        "ordinary": (ordinary, y, ones),
        "mixed units": (np.c_[a * 2.0**20, b / 2**10], y, ones),
        "offset": (np.c_[1.75e9 + k, b], y, ones),
        "offset that cancels": (np.c_[1e9 + k, b], 1e9 + k + 1e-3 * noise, ones),
        "nearly collinear": (np.c_[a, a + b / 2**24], y, ones),
        "collinear to 1e-8": (np.c_[noise, noise + 1e-8 * ordinary[:, 0]], y, ones),
        "collinear to 1e-3": (np.c_[noise, noise + 1e-3 * ordinary[:, 0]], y, ones),
        "powers": (np.c_[1980 + k, (1980 + k) ** 2], (k - 5) ** 3, ones),
        "nearly exact": (ordinary, ordinary @ [1, 2] + 1e-7 * noise, ones),
        "tiny": (ordinary * 1e-170, y, ones),
        "huge": (ordinary * 1e170, y, ones),
        "tiny and huge": (ordinary * [1e-160, 1e160], y * 1e20, ones),
        "ends of the range": (ordinary * 5e307, y * 1e306, ones),
        "tiny y": (ordinary, y * 1e-200, ones),
        "outlier in the first row": (np.r_[[[1e12, 0.5]], ordinary[1:]], y, ones),
        "outlier of small weight": (np.r_[[[1e12, 0.5]], ordinary[1:]], y, np.r_[1e-30, ones[1:]]),
        "weight 1e16": (ordinary + 10, y, np.where(k == 7, 1e16, 1.0)),
        "weight 1e60": (ordinary + 10, y, np.where(k == 7, 1e60, 1.0)),
        "tiny weights": (ordinary, y, (1 + a) * 1e-30),
        "huge weights": (ordinary, y, (1 + a) * 1e307),
        "growing weights": (np.c_[8.0**-k * 1e9, b], y, 64.0**k),
        "zero weights": (np.where(a[:, None] == 0, np.nan, ordinary), y, a),
    }
    if not intercept:
        del cases["weight 1e60"]  # about zero, that row dominates and the rank is 1
    return cases
