"""A regression with a dummy for every level of each effect, in rational arithmetic."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from exact import compute_sqrt, solve_linear_system, to_rational


class ExactEffectsFit(NamedTuple):
    coef: np.ndarray
    natural_scale: np.ndarray
    errors: dict  # by "classical", "HC0", "HC1" and "cluster"
    fitted: np.ndarray  # for every row, singletons included
    row_count: int
    residual_df: int
    r2: float
    within_r2: float


def find_kept_rows(effects):
    is_kept = np.ones(len(effects[0]), bool)
    while True:
        counts = [((codes[:, None] == codes) & is_kept).sum(axis=1) for codes in effects]
        is_singleton = is_kept & (np.min(counts, axis=0) == 1)
        if not is_singleton.any():
            return is_kept
        is_kept &= ~is_singleton


def project_out(columns, effects, weights):
    """Return `columns` minus their projections on the dummies, and the rank of the dummies."""
    dummies = np.column_stack([codes[:, None] == np.unique(codes) for codes in effects])
    table, rank = np.column_stack([to_rational(dummies * 1), columns]), 0
    for j in range(dummies.shape[1]):
        if len(rows := np.flatnonzero(table[:, j] != 0)):
            direction, later = table[rows, j], table[rows, j + 1 :]
            weighted, rank = direction * weights[rows], rank + 1
            table[rows, j + 1 :] = later - np.outer(
                direction, weighted @ later / (weighted @ direction)
            )
    return table[:, dummies.shape[1] :], rank


def solve_with_dummies(X, y, effects, weights=None, clusters=None, ridge=0):
    X, y = to_rational(X).reshape(len(y), -1), to_rational(y)
    weights, count = to_rational(np.ones(len(y)) if weights is None else weights), X.shape[1]
    all_within, rank = project_out(np.column_stack([X, y]), effects, weights)
    kept = find_kept_rows(effects)
    rank -= int(np.count_nonzero(~kept))
    w, within_x, within_y = weights[kept], all_within[kept, :count], all_within[kept, count]
    identity = to_rational(np.eye(count))
    inverse = solve_linear_system(
        within_x.T @ (w[:, None] * within_x) + Fraction(ridge) * identity, identity
    )
    coef = inverse @ (within_x.T @ (w * within_y))
    residuals, row_count = within_y - within_x @ coef, len(w)
    squares, residual_df = w @ residuals**2, row_count - rank - count
    influence = (within_x * (w * residuals)[:, None]) @ inverse
    variances = {"HC0": (influence**2).sum(axis=0)}
    if residual_df > 0:
        variances["classical"] = inverse.diagonal() * squares / residual_df
        variances["HC1"] = variances["HC0"] * row_count / residual_df
    if clusters is not None and residual_df > 0:
        labels = clusters[kept]
        sums = np.array([influence[labels == label].sum(axis=0) for label in np.unique(labels)])
        nested = [
            codes[kept]
            for codes in effects
            if len(set(zip(codes[kept], labels, strict=True))) == len(set(codes[kept]))
        ]
        nested_rank = project_out(within_y, nested, w)[1] - 1 if nested else 0
        factor = Fraction(
            len(sums) * (row_count - 1), (len(sums) - 1) * int(residual_df + nested_rank)
        )
        variances["cluster"] = (sums**2).sum(axis=0) * factor

    def compute_total(column):
        return w @ (column[kept] - w @ column[kept] / w.sum()) ** 2

    return ExactEffectsFit(
        coef.astype(float),
        np.array([compute_sqrt(compute_total(y) / compute_total(column)) for column in X.T]),
        {kind: np.array([compute_sqrt(v) for v in values]) for kind, values in variances.items()},
        (y - all_within[:, count] + all_within[:, :count] @ coef).astype(float),
        row_count,
        int(residual_df),
        float(1 - squares / compute_total(y)),
        float(1 - squares / (w @ within_y**2)),
    )


def assert_matches_exact(fit, expected, cov="classical"):
    """Check the accuracy guarantee of docs/accuracy.md, the counts and both R²."""
    bound = 1e-10 * np.maximum(abs(expected.coef), expected.natural_scale)
    assert (abs(fit.coef - expected.coef) <= bound).all(), (fit.coef, expected.coef)
    summary = fit.summary()
    assert (fit.n_rows, summary.df_residual) == (expected.row_count, expected.residual_df)
    np.testing.assert_allclose(summary.std_error, expected.errors[cov], rtol=1e-8)
    np.testing.assert_allclose(
        [fit.r2, fit.within_r2], [expected.r2, expected.within_r2], atol=1e-9
    )
