"""The extreme eigenvalues of the Hessian, and the learning rates that follow from them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gramfit.core.types import Float64Array

LANCZOS_STEPS = 48  # finds the maximum eigenvalue to well within the 5% margin below
_BREAKDOWN_TOLERANCE = 1e-10
_GOLDEN_RATIO_CONJUGATE = 0.6180339887498949
# Keeps the rate at or below 1.9 / maximum, where the steepest direction still decays quickly.
_MIN_EIGENVALUE_RATIO = 1 / 19


class Curvature(NamedTuple):
    """Ritz values, which lie inside the spectrum of the Hessian."""

    minimum: float
    maximum: float

    @property
    def max_stable_rate(self) -> float:
        """Descent converges at every rate below this one."""
        return 2 / self.maximum if self.maximum > 0 else math.inf

    @property
    def optimal_rate(self) -> float:
        if not self.maximum > 0:
            return 1.0
        return 2 / (self.maximum + max(self.minimum, _MIN_EIGENVALUE_RATIO * self.maximum))


def estimate_curvature(
    multiply_hessian: Callable[[Float64Array], Float64Array], diagonal: Float64Array
) -> Curvature:
    """Run the Lanczos process from a fixed vector. `diagonal` is that of the Hessian."""
    scale = float(diagonal.max())
    if not scale > 0:
        return Curvature(0.0, 0.0)
    vector = (0.5 + np.arange(1, len(diagonal) + 1) * _GOLDEN_RATIO_CONJUGATE % 1) * (diagonal > 0)
    vectors = np.empty((min(LANCZOS_STEPS, int(np.count_nonzero(diagonal))), len(diagonal)))
    tridiagonal = np.zeros((len(vectors) + 1, len(vectors)))
    for k in range(len(vectors)):
        vectors[k] = vector / np.linalg.norm(vector)
        vector = multiply_hessian(vectors[k]) / scale
        tridiagonal[k, k] = vectors[k] @ vector
        for _ in range(2):
            vector -= (vectors[: k + 1] @ vector) @ vectors[: k + 1]
        tridiagonal[k + 1, k] = np.linalg.norm(vector)
        if tridiagonal[k + 1, k] <= _BREAKDOWN_TOLERANCE:
            break
    values = np.linalg.eigvalsh(tridiagonal[: k + 1, : k + 1]) * scale
    return Curvature(max(float(values[0]), 0.0), float(values[-1]))
