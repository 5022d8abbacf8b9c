"""The preconditioned conjugate gradient recurrence, for several right-hand sides at once."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gramfit.core.types import BoolArray, Float64Array

# Rounding moves about 1e-14 of the first residual into the null space, where steps that try to
# remove it diverge. So a run stops at this ratio to its first residual, and is restarted.
MIN_RESIDUAL_RATIO = 1e-11

type Operator = Callable[[Float64Array], tuple[Float64Array, Float64Array]]  # d to dᵀAd and Ad


class Step(NamedTuple):
    point: Float64Array
    residual: Float64Array
    step_size: Float64Array
    energy: Float64Array  # rᵀM⁻¹r before the step, which lowers the cost by step_size·energy


def dot_columns(a: Float64Array, b: Float64Array) -> Float64Array:
    """Avoids BLAS, whose threads take longer to wake than the sum takes."""
    return np.asarray(np.einsum("ij,ij->j", a, b))


def compute_norms(columns: Float64Array) -> Float64Array:
    return np.sqrt(dot_columns(columns, columns))


def iterate_steps(
    multiply: Operator,
    precondition: Callable[[Float64Array], Float64Array],
    point: Float64Array,
    residual: Float64Array,
    is_done: Callable[[Float64Array, Float64Array], BoolArray],
) -> Iterator[Step]:
    """Update each column of `point` until `is_done(point, residual)` holds for it."""
    direction, previous = np.zeros_like(point), np.ones(point.shape[1])
    is_active = ~is_done(point, residual)
    while is_active.any():
        preconditioned = precondition(residual)
        energy = dot_columns(residual, preconditioned)
        direction = preconditioned + direction * np.where(is_active, energy / previous, 0.0)
        curvature, product = multiply(direction)
        is_active &= (energy > 0) & (curvature > 0)
        size = np.where(is_active, energy / curvature, 0.0)
        point, residual, previous = point + size * direction, residual - size * product, energy
        yield Step(point, residual, size, energy)
        is_active &= ~is_done(point, residual)
