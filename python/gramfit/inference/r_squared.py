"""The one R² of a fit: centered if the columns span a constant, whatever the solver or penalty."""

from dataclasses import replace

import numpy as np
lazy from scipy.sparse.linalg import LinearOperator, cg

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.solution import Solution, compute_r2
from gramfit.core.types import Float64Array
from gramfit.design.protocol import ColumnStatistics, DesignMatrix
from gramfit.inference.whitening import Whitening
from gramfit.kernels import Backend

_CONSTANT_TOLERANCE = 1e-15  # of a column's standard deviation, relative to its mean
_NULL_TOLERANCE = 1e-13  # of the variance of a unit combination of standardized columns
_CG_TOLERANCE = 1e-9
_MIN_CG_ITERATIONS = 200


def center_r2(solution: Solution, backend: Backend, threads: int | None) -> Solution:
    """Center the R² of a `solution` without an intercept, if its moments span a constant."""
    moments = solution.moments
    # They do if a null vector of [1, terms] includes the constant.
    if moments and Whitening.from_moments(moments, backend.kernels, threads).null_support[0].any():
        total = moments.compute_total_squares(centered=True)
        return replace_r2(solution, moments.transform, total)
    return solution


def center_r2_from_rows(solution: Solution, design: DesignMatrix) -> Solution:
    """Do what `center_r2` does for a `solution` that has no moments, by passes over `design`."""
    statistics = design.compute_column_statistics()
    max_iterations = max(_MIN_CG_ITERATIONS, 2 * solution.iterations)
    if _is_constant_in_span(design, statistics, max_iterations):
        total = statistics.total_weight * statistics.target_variance
        return replace_r2(solution, statistics.transform, total)
    return solution


def _is_constant_in_span(
    design: DesignMatrix, statistics: ColumnStatistics, max_iterations: int
) -> bool:
    """Search for a combination of the terms with zero variance and a nonzero mean.

    For the correlation matrix C and the unit vector m of standardized means, one exists if and
    only if the solution of (C + m mᵀ) v = m is a null vector of C.
    """
    transform, deviation = statistics.transform, np.sqrt(statistics.variance[1:])
    offset = transform.unshifted.compute_offset(transform)
    origin = transform.translate_monomials(np.eye(len(statistics.mean), 1), offset)
    mean = (statistics.mean - origin[:, 0])[1:]
    if (deviation < _CONSTANT_TOLERANCE * abs(mean)).any() or design.find_one_hot_groups(transform):
        return True
    scale = np.divide(1, deviation, out=np.zeros(len(mean)), where=deviation > 0)
    if not (mean_norm := np.linalg.norm(mean * scale)):
        return False
    direction = mean * scale / mean_norm

    def apply_correlation(vector: Float64Array) -> Float64Array:
        slopes = vector * scale
        coefficients = np.append(-slopes @ statistics.mean[1:], slopes)[:, None]
        sums = design.compute_cost_and_gradient(coefficients, transform, with_targets=False)
        return np.asarray(sums.gradient[1:, 0] * scale / sums.weight)

    operator = LinearOperator(
        (len(mean), len(mean)),
        lambda vector: apply_correlation(vector) + direction * (direction @ vector),
        dtype=np.float64,
    )
    vector, _ = cg(operator, direction, rtol=_CG_TOLERANCE, maxiter=max_iterations)
    return bool(vector @ apply_correlation(vector) <= _NULL_TOLERANCE * (vector @ vector))


def replace_r2(solution: Solution, transform: ColumnTransform, total: Float64Array) -> Solution:
    r2 = compute_r2(solution.metrics.scale_residual_norm(transform) ** 2, total)
    return replace(solution, metrics=solution.metrics._replace(r2=r2), is_r2_centered=True)
