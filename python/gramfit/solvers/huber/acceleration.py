"""Anderson acceleration of a fixed-point iteration x ← x + step(x)."""

from collections import deque

import numpy as np
from scipy.linalg import norm

from gramfit.core.double_double import DoubleDouble
from gramfit.core.types import Float64Array

_HISTORY_LENGTH = 6
_SINGULAR_VALUE_CUTOFF = 1e-8
_MAX_BACKOFF = 16


class AndersonAccelerator:
    """Extrapolates only while the steps shrink, so that it avoids repelling fixed points."""

    def __init__(self) -> None:
        # Each entry holds x + step, and the step in coordinates where its norm is its size.
        self._history: deque[tuple[DoubleDouble, Float64Array]] = deque(maxlen=_HISTORY_LENGTH)
        self._is_extrapolated = self._is_halved = False
        self._backoff = self._plain_step_count = 0

    def compute_next(
        self, point: DoubleDouble, step: DoubleDouble, whitened: Float64Array
    ) -> DoubleDouble:
        """Return the iterate after `point`, whose `step` has the coordinates `whitened`."""
        history, result, size = self._history, point + step, norm(whitened)
        if history and size >= norm(history[-1][1]):
            previous, previous_whitened = history[-1]
            if self._is_extrapolated and not self._is_halved:
                # It may have passed a scale of 0, beyond which the steps grow. Try half of it.
                self._is_halved = True
                return previous + (point - previous) * 0.5
            history.clear()
            if self._is_extrapolated:  # reject it, and take more plain steps after each rejection
                self._is_extrapolated = False
                self._backoff = self._plain_step_count = min(2 * self._backoff + 1, _MAX_BACKOFF)
                return previous
            if (whitened / size) @ previous_whitened < 0:  # damp an oscillation
                return point + step * 0.5
        self._plain_step_count -= 1
        self._is_halved = False
        self._is_extrapolated = bool(history) and self._plain_step_count < 0 < size
        extrapolated = result
        if self._is_extrapolated:
            differences = np.column_stack([whitened - other for _, other in history])
            norms = np.array([norm(column) for column in differences.T])
            factors = np.linalg.lstsq(differences / norms, whitened, _SINGULAR_VALUE_CUTOFF)[0]
            for factor, (other, _) in zip(factors / norms, history, strict=True):
                extrapolated = extrapolated + (other - result) * factor
        history.append((result, whitened))
        return extrapolated
