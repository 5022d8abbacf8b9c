"""Covariances of least squares in rational arithmetic."""

from fractions import Fraction

import numpy as np

from exact import compute_sqrt, expand_terms, solve_linear_system, to_rational


def build_design_matrix(X, intercept=True, degree=1):
    terms = expand_terms(X, degree)
    return np.column_stack([to_rational(np.ones(len(terms))), terms]) if intercept else terms


def compute_covariance(
    X, y, weights=None, intercept=True, degree=1, cov="classical", clusters=None
):
    A, y = build_design_matrix(X, intercept, degree), to_rational(y)
    w = to_rational(np.ones(len(y)) if weights is None else weights)
    n, k = A.shape
    bread = solve_linear_system(A.T @ (w[:, None] * A), to_rational(np.eye(k)))
    influence = (A @ bread) * w[:, None]
    residuals = y - A @ (y @ influence)
    if clusters is not None:
        labels = np.unique(clusters)
        sums = np.array([residuals[clusters == g] @ influence[clusters == g] for g in labels])
        return sums.T @ sums * Fraction(len(labels) * (n - 1), (len(labels) - 1) * (n - k))
    if cov == "classical":
        return bread * (w @ residuals**2) / (n - k)
    slack = 1 - (influence * A).sum(axis=1)
    scale = {"HC0": 1, "HC1": Fraction(n - k, n), "HC2": slack, "HC3": slack**2}[cov]
    return influence.T @ (influence * (residuals**2 / scale)[:, None])


def compute_standard_errors(X, y, **keywords):
    return np.array(
        [compute_sqrt(variance) for variance in compute_covariance(X, y, **keywords).diagonal()]
    )
