"""Whether two-stage least squares from float64 moments meets the accuracy guarantee."""

import numpy as np

from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.solution import CholeskyFactor
from gramfit.core.types import Float64Array
from gramfit.solvers.precision import (
    COEFFICIENT_TOLERANCE,
    FLOAT64_MOMENT_ERROR,
    RESIDUAL_TOLERANCE,
    compute_error_norms,
)
from gramfit.solvers.two_stage.stages import Stages, get_column_order, sum_squares


def is_two_stage_float64_sufficient(
    moments: MomentMatrix,
    stages: Stages,
    factor: CholeskyFactor,
    coefficients: Float64Array,
    squares: Float64Array,
) -> bool:
    """Bound the first-order effect of an error E in the `moments` of all columns.

    The solution changes by G⁻¹ (Πᵀ E ρ + (I - Π)ᵀ E γ). G is the Gram matrix of the second stage,
    with this `factor`. Π is the first stage, ρ combines the columns to the residual, whose sums of
    squares are `squares`, and γ regresses that residual on the instruments.
    """
    transform, kernels, size = factor.transform, stages.kernels, len(coefficients)
    norms = compute_error_norms(moments, stages.moments.transform)[:, None]

    def compute_magnitudes(combinations: Float64Array) -> Float64Array:
        return np.sqrt(sum_squares(norms[: len(combinations)] * combinations))

    first, count = stages.exogenous_count, stages.schema.instrument_count
    explained = np.zeros((len(norms), len(squares)))
    explained[first : first + count] = stages.compute_residuals(coefficients)[:count]
    gamma = kernels.solve_triangular(stages.upper, explained, False)
    gamma = compute_magnitudes(gamma[np.argsort(get_column_order(stages.schema))])
    rho = np.sqrt(compute_magnitudes(coefficients) ** 2 + stages.moments.diagonal[len(norms) :])

    inverse = kernels.solve_triangular(factor.matrix, np.eye(size), False)
    projection = stages.first_stage.coefficients
    amplification = (compute_magnitudes(projection @ inverse) + compute_magnitudes(inverse)).max()
    # Σ w r² is not at its minimum, so an error in the coefficients changes it to first order.
    squares_error = rho**2 + 2 * amplification**2 * (rho + gamma) * np.sqrt(squares)
    if not (FLOAT64_MOMENT_ERROR * squares_error <= RESIDUAL_TOLERANCE * squares).all():
        return False

    response = inverse @ transform.translate_coefficients(inverse, transform.unshifted).T
    projected = compute_magnitudes(projection @ response)[:, None]
    errors = projected * rho + (projected + compute_magnitudes(response)[:, None]) * gamma
    mean, square = moments.compute_mean_and_square()
    deviations = np.sqrt(np.maximum(square - mean**2, 0.0))
    term_deviations = np.append(1.0, deviations[: size - 1])[:, None]
    theta = transform.transform_solution(coefficients, transform.unshifted)
    scale = np.maximum(np.abs(theta) * term_deviations, deviations[len(norms) - 1 :])
    errors *= FLOAT64_MOMENT_ERROR * term_deviations
    return bool((errors <= COEFFICIENT_TOLERANCE * scale).all())
