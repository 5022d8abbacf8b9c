"""Wald tests and covariances of linear combinations of theta, for any Inference."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from gramfit.core.double_double import to_double_double
from gramfit.core.types import BoolArray, Float64Array, Int64Array
from gramfit.inference.protocol import Combinations, Inference, InferenceError
from gramfit.inference.whitening import compute_row_norms
from gramfit.kernels.protocol import Kernels

MAX_COMBINATION_COUNT = 5000  # the work grows as its cube, and the memory as its square
_MAX_FLOAT64_AMPLIFICATION = 1e3  # of rounding errors, by the correlation of the combinations
_MAX_TOTAL_AMPLIFICATION = 1e23  # double-double weights then still have 8 digits
_REGULARIZATION = 1e-12  # bounds the amplification of one decorrelation


class Elimination(NamedTuple):
    """Row i of `combinations` @ matrix is zero unless is_pivot[i]."""

    is_pivot: BoolArray  # the rows that are independent of all earlier ones
    combinations: Float64Array  # unit lower triangular


def check_combination_count(count: int) -> None:
    if count > MAX_COMBINATION_COUNT:
        raise InferenceError(
            f"This needs the joint covariance of {count:,} coefficients or constraints, and the "
            f"limit is {MAX_COMBINATION_COUNT:,}."
        )


def select_coefficients(inference: Inference, columns: Int64Array) -> Combinations:
    """Return theta[columns], as one combination for each column."""
    check_combination_count(len(columns))
    return inference.compute_combinations(columns, to_double_double(np.eye(len(columns))))


@np.errstate(all="ignore")
def compute_covariance(inference: Inference, columns: Int64Array) -> Float64Array:
    """Return the covariance of theta[columns] for each target, with NaN where it is undefined."""
    roots = select_coefficients(inference, columns).roots
    covariance = np.array([root @ root.T for root in roots])
    is_undefined = inference.find_unidentified()[columns] | np.isnan(roots).any(axis=2)
    covariance[is_undefined[:, :, None] | is_undefined[:, None, :]] = np.nan
    return covariance


def eliminate_rows(matrix: Float64Array, tolerance: float) -> Elimination:
    """Run Gaussian elimination in the order of the rows, with column pivoting.

    An entry is zero if it is within `tolerance` of its summands, whatever the units are.
    """
    width = matrix.shape[1]
    rows, is_pivot = np.hstack([matrix, np.eye(len(matrix))]), np.zeros(len(matrix), bool)
    magnitudes, scale = np.abs(matrix), np.abs(matrix).max(axis=0, initial=np.finfo(float).tiny)
    for index, row in enumerate(rows):
        row[:width][np.abs(row[:width]) <= tolerance * magnitudes[index]] = 0.0
        if row[:width].any():
            is_pivot[index], pivot = True, (np.abs(row[:width]) / scale).argmax()
            later = index + 1 + np.flatnonzero(rows[index + 1 :, pivot])
            factors = rows[later, pivot, None] / row[pivot]
            rows[later] -= factors * row
            magnitudes[later] += np.abs(factors * row[:width])
    return Elimination(is_pivot, rows[:, width:])


@np.errstate(all="ignore")
def compute_whitened_effects(
    inference: Inference,
    kernels: Kernels,
    columns: Int64Array,
    constraints: Float64Array,
    combinations: Combinations,
) -> Float64Array:
    """Return z = L⁻¹ (R·θ - q) as (targets, rows), where L Lᵀ is the covariance of R·θ.

    L is lower triangular. So |z|² is the Wald statistic, and the sum over the last rows tests them
    after the first. z is NaN for a target whose covariance is singular or undefined.

    Args:
        inference, kernels: Those of the fit.
        columns: The rows of theta to which the columns of R refer.
        constraints: [R q], with independent and identified rows.
        combinations: What `inference` returns for R.
    """
    effects = np.full(combinations.estimates.shape, np.nan)
    for target, effect in enumerate(effects):
        rows, current, total_amplification = to_double_double(constraints), combinations, 1.0
        while total_amplification < _MAX_TOTAL_AMPLIFICATION:
            errors = compute_row_norms(current.roots[target])
            if not (np.isfinite(errors) & (errors > 0)).all():
                break
            upper, inverse = _factorize_correlation(current.roots[target] / errors[:, None])
            amplification = compute_row_norms(inverse).max()
            if amplification <= _MAX_FLOAT64_AMPLIFICATION:
                effect[:] = ((current.estimates[target] - rows[:, -1]).hi / errors) @ inverse
                break
            # float64 cannot resolve these correlations. L⁻¹ [R q] states the same hypothesis, and
            # is much less correlated even if L is inexact.
            rows = rows / errors[:, None]
            rows = to_double_double(kernels.solve_triangular(to_double_double(upper), rows, True))
            current = inference.compute_combinations(columns, rows[:, :-1])
            total_amplification *= amplification
        else:
            raise InferenceError(
                "The tested coefficients are too strongly correlated for an accurate test. If they "
                "belong to a polynomial, subtract an origin from X."
            )
    return effects


def _factorize_correlation(unit_rows: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return U and U⁻¹, where UᵀU = `unit_rows` @ `unit_rows`ᵀ + _REGULARIZATION² I."""
    identity = np.eye(len(unit_rows))
    upper = np.linalg.qr(np.vstack([unit_rows.T, _REGULARIZATION * identity]), "r")
    upper *= np.sign(upper.diagonal())[:, None]
    return upper, linalg.solve_triangular(upper, identity)
