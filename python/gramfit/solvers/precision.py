"""Whether a solve meets the accuracy guarantee."""

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.solution import CholeskyFactor
from gramfit.core.types import Float64Array
from gramfit.kernels.protocol import Kernels
from gramfit.solvers.rank import solve_cholesky

# The error of a float64 moment and of its factor, relative to the norms of the two columns.
FLOAT64_MOMENT_ERROR = 8e-15
COEFFICIENT_TOLERANCE = 1e-10
RESIDUAL_TOLERANCE = 5e-9
RANK_SAFETY_MARGIN = 1e-3  # double-double decides the rank once rounding is this part of a pivot
RESIDUAL_ROUNDING_THRESHOLD = 1e-28  # residuals of about 50 units in the last place, squared
_CANCELLATION_THRESHOLD = 1e-20  # below this, Σ w r² from double-double moments has under 8 digits
_PROBE_COUNT = 8


def compute_error_norms(moments: MomentMatrix, transform: ColumnTransform) -> Float64Array:
    """Return the norm to which each design column's error is relative, under `transform`.

    It exceeds the column's own norm where the translation cancels, as in a product of two dummies.
    """
    norms = np.sqrt(moments.diagonal[: transform.design_column_count, None])
    offset = np.abs(moments.transform.compute_offset(transform).hi)
    return np.asarray(transform.translate_monomials(norms, offset)[:, 0])


def is_float64_sufficient(
    moments: MomentMatrix,
    solved: MomentMatrix,
    factor: CholeskyFactor,
    coefficients: Float64Array,
    residual: Float64Array,
    rounding_error_bound: Float64Array,
    kernels: Kernels,
    eliminated_norms: Float64Array | None = None,
) -> bool:
    """Estimate the forward error from random perturbations of size FLOAT64_MOMENT_ERROR.

    `solved` holds the same rows as `moments`, under the transform of `factor` and `coefficients`.
    If `factor` is that of a Schur complement, its errors are relative to `eliminated_norms`.
    """
    transform, size = solved.transform, len(coefficients)
    norms = (
        compute_error_norms(moments, transform) if eliminated_norms is None else eliminated_norms
    )
    magnitude = np.sqrt(((norms[:, None] * coefficients) ** 2).sum(axis=0) + solved.diagonal[size:])
    if not (FLOAT64_MOMENT_ERROR * magnitude**2 <= RESIDUAL_TOLERANCE * residual).all():
        return False

    response = solve_cholesky(factor.matrix, norms[:, None] * make_probes(size), kernels)
    # The error of the moments counts too: with a constant target, no other check can fail.
    pivot_errors = rounding_error_bound.diagonal() + FLOAT64_MOMENT_ERROR * norms**2
    proximity = pivot_errors * _compute_root_mean_square(response)
    if not (proximity / np.where(norms > 0, norms, np.inf)).sum() <= RANK_SAFETY_MARGIN:
        return False

    if eliminated_norms is not None:
        # An eliminated dummy takes up the mean error of the other terms in its rows.
        fitted_error = np.sqrt((response * (moments.gram @ response)).sum(axis=0).mean())
        tolerance = COEFFICIENT_TOLERANCE * np.sqrt(moments.compute_total_squares(centered=True))
        if not (FLOAT64_MOMENT_ERROR * magnitude * fitted_error <= tolerance).all():
            return False

    response = transform.translate_coefficients(response, transform.unshifted)
    error = FLOAT64_MOMENT_ERROR * magnitude * _compute_root_mean_square(response)[:, None]
    theta = transform.transform_solution(coefficients, transform.unshifted)
    means = moments.products[0] / moments.total_weight
    deviations = np.sqrt(np.maximum(moments.diagonal / moments.total_weight - means**2, 0.0))
    deviations[0] = 0.0
    # An upper bound on the standard deviation of each reported term; exact at degree 1.
    offset = np.abs(moments.transform.compute_offset(moments.transform.unshifted).hi)
    term_deviations = transform.translate_monomials(deviations[:size, None], offset)
    term_deviations[0] = 1.0
    scale = np.maximum(np.abs(theta) * term_deviations, deviations[size:])
    return bool((error * term_deviations <= COEFFICIENT_TOLERANCE * scale).all())


def has_residual_cancellation(
    moments: MomentMatrix, coefficients: Float64Array, residual: Float64Array
) -> bool:
    """Whether `residual`, Σ w r², is above the rounding of y but below what `moments` resolve."""
    size = len(coefficients)
    magnitude = moments.diagonal[:size] @ coefficients**2 + moments.diagonal[size:]
    is_cancelled = residual < _CANCELLATION_THRESHOLD * magnitude
    if not is_cancelled.any():
        return False
    total = np.maximum(magnitude, moments.compute_total_squares(False))
    return bool((is_cancelled & (residual > RESIDUAL_ROUNDING_THRESHOLD * total)).any())


def make_probes(size: int) -> Float64Array:
    """Return fixed pseudo-random numbers of unit variance, as (size, _PROBE_COUNT)."""
    bits = np.arange(1, size * _PROBE_COUNT + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
    return (bits.reshape(size, _PROBE_COUNT) / 2.0**32 - 0.5) * 12**0.5


def _compute_root_mean_square(rows: Float64Array) -> Float64Array:
    return np.asarray(np.sqrt((rows**2).mean(axis=1)))
