"""The minimum-norm solution, where dependent terms give the objective many minima."""

import numpy as np
from scipy.linalg import qr
lazy from scipy.optimize import nnls
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import connected_components

from gramfit.core.types import Float64Array

_NNLS_STEPS_PER_TERM = 30
_ZERO_TOLERANCE = 1e-13  # of a coefficient, relative to the terms that cancel in it


def compute_sharing_step(
    point: Float64Array,
    null_vectors: Float64Array,
    signs: Float64Array,
    units: Float64Array,
    norms: Float64Array,
) -> tuple[Float64Array, Float64Array]:
    """Minimize ‖units·x‖ over x = `point` + `null_vectors` @ step, subject to `signs`·x ≥ 0.

    `norms` are those of the terms, and decide which coefficients are only rounding error.

    Returns:
        The step, and x with exact zeros. A sign of 0 leaves its coefficient free.
    """
    step, rounding_error = np.zeros(null_vectors.shape[1]), np.zeros(len(point))
    is_involved = null_vectors != 0
    labels = np.arange(len(step))
    if is_involved.sum(axis=1).max(initial=0) > 1:
        # Relations that have no term in common are separate problems.
        incidence = csr_array(is_involved)
        labels = connected_components(incidence.T @ incidence, directed=False)[1]
    for label in np.unique(labels):
        vectors = (labels == label).nonzero()[0]
        terms = is_involved[:, vectors].any(axis=1).nonzero()[0]
        scale = units[terms] / units[terms].max()
        directions = null_vectors[terms[:, None], vectors] * scale[:, None]
        solve = _solve_least_distance if len(vectors) > 1 else _solve_on_line
        step[vectors] = solve(point[terms] * scale, directions, signs[terms])
        rounding_error[terms] = _ZERO_TOLERANCE * np.abs(point[terms]) @ norms[terms]
    shared = point + null_vectors @ step
    shared[(np.abs(shared) * norms < rounding_error) | (shared * signs < 0)] = 0.0
    return step, shared


def _solve_on_line(
    point: Float64Array, directions: Float64Array, signs: Float64Array
) -> Float64Array:
    direction = directions[:, 0]
    limits, slopes = -point / direction, signs * direction
    bounds = limits[slopes > 0].max(initial=-np.inf), limits[slopes < 0].min(initial=np.inf)
    return np.array([np.clip(-(point @ direction) / (direction @ direction), *bounds)])


def _solve_least_distance(
    point: Float64Array, directions: Float64Array, signs: Float64Array
) -> Float64Array:
    """Solve by the dual problem, which is non-negative least squares in the constraints."""
    if not (norm := np.linalg.norm(point)):
        return np.zeros(directions.shape[1])
    basis, triangle = qr(directions, mode="economic")
    coordinates = -basis.T @ point / norm
    # The minimum without constraints. What remains is min ‖u‖ subject to normals @ u ≥ bounds.
    normals, bounds = signs[:, None] * basis, -signs * (point / norm + basis @ coordinates)
    if (bounds > _ZERO_TOLERANCE).any():
        # The slack keeps a feasible set that is a single point from being empty after rounding.
        matrix = np.vstack([normals.T, bounds - _ZERO_TOLERANCE / 100])
        target = np.eye(len(matrix))[-1]
        is_binding = nnls(matrix, target, maxiter=_NNLS_STEPS_PER_TERM * len(point))[0] > 0
        coordinates += np.linalg.lstsq(normals[is_binding], bounds[is_binding])[0]
    return np.asarray(np.linalg.solve(triangle, coordinates * norm))
