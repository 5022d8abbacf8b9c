"""Conjugate gradient on a zero target, which takes a random point to its null-space component."""

from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import linalg

from gramfit.core.types import BoolArray, Float64Array
from gramfit.solvers.conjugate_gradient.projector import Projector
from gramfit.solvers.conjugate_gradient.recurrence import (
    Operator,
    compute_norms,
    dot_columns,
    iterate_steps,
)
from gramfit.solvers.conjugate_gradient.system import EPSILON, PROBE_SEED, NormalSystem

ZERO_NORM = (
    1e-5  # a random point has a smaller component in a given direction with probability 1e-5
)
_MAX_RESTARTS = 3
_MIN_STORAGE_ERROR = 1e-24  # a smaller one is below the tolerance of a run


class ProbeResult(NamedTuple):
    remainder: Float64Array | None  # the component that no step reduced; None if it vanished
    min_eigenvalue: float  # the smallest Ritz value


def run_probe(
    system: NormalSystem, multiply: Operator, known: Projector, storage_error: Float64Array
) -> ProbeResult:
    """Probe `multiply` outside the `known` null space. Stop early at the level `storage_error`."""
    start = np.random.default_rng(PROBE_SEED).standard_normal((len(system.scale), 1))
    start = known.remove_span(start * system.is_active[:, None])
    result = _reduce_point(system, multiply, known, storage_error, start, np.sqrt(len(start)))
    for _ in range(_MAX_RESTARTS):
        if (point := result.remainder) is None:
            break
        # A run stops at the rounding error of its start, which can leave small eigenvalues.
        if multiply(point)[0][0] <= ((EPSILON + storage_error) * point[:, 0] ** 2).sum():
            break
        norm = compute_norms(point)[0]
        point, eigenvalue = _reduce_point(system, multiply, known, storage_error, point, norm)
        result = ProbeResult(point, min(eigenvalue, result.min_eigenvalue))
    return result


def _reduce_point(
    system: NormalSystem,
    multiply: Operator,
    known: Projector,
    storage_error: Float64Array,
    start: Float64Array,
    start_norm: float,
) -> ProbeResult:
    first_residual = -multiply(start)[1]
    tolerance = 8 * EPSILON * (start_norm + 4 * compute_norms(first_residual))
    is_low_precision = storage_error.max() > _MIN_STORAGE_ERROR

    def is_done(point: Float64Array, residual: Float64Array) -> BoolArray:
        squares, limit = dot_columns(residual, residual), tolerance**2
        if is_low_precision:  # further steps would fit the rounding errors
            error = dot_columns(point, storage_error[:, None] * point)
            limit = np.maximum(limit, error * min(energies, default=1))
        return (compute_norms(point) <= ZERO_NORM) | (squares <= limit)

    point, step_sizes, energies = start, [], []
    min_square, best = dot_columns(start, start)[0], (np.inf, start, 0)
    steps = iterate_steps(multiply, known.remove_span, start, first_residual, is_done)
    for point, residual, step_size, energy in islice(steps, system.max_steps):
        if step_size[0]:
            step_sizes.append(step_size[0])
            energies.append(energy[0])
        square, residual_square = dot_columns(point, point)[0], dot_columns(residual, residual)[0]
        # Exact steps only shorten the point. Growth means that they amplify rounding errors.
        if not square <= 2 * min_square:
            _, point, count = best
            del step_sizes[count:], energies[count:]
            break
        min_square = min(min_square, square)
        best = (residual_square, point, len(step_sizes)) if residual_square < best[0] else best
    eigenvalue = _compute_min_ritz_value(np.array(step_sizes), np.array(energies))
    return ProbeResult(None if compute_norms(point)[0] <= ZERO_NORM else point, eigenvalue)


def _compute_min_ritz_value(step_sizes: Float64Array, energies: Float64Array) -> float:
    """Return the smallest eigenvalue of the Lanczos matrix that the steps define."""
    if not len(step_sizes):
        return 1.0
    ratios = energies[1:] / energies[:-1]
    diagonal = 1 / step_sizes + np.append(0.0, ratios / step_sizes[:-1])
    off_diagonal = np.sqrt(ratios) / step_sizes[:-1]
    values = linalg.eigvalsh_tridiagonal(diagonal, off_diagonal, select="i", select_range=(0, 0))
    return max(float(values[0]), EPSILON**2)
