"""The Huber loss, and the scale that a fit estimates for it."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gramfit.core.types import Float64Array


@dataclass(frozen=True)
class Huber:
    """The loss that is quadratic in small residuals and linear in large ones.

    Attributes:
        threshold: Where it turns linear, in units of the scale of the residuals. The default is
            95% as efficient as least squares for normal errors.

    Raises:
        ValueError, TypeError: If `threshold` is not a finite number above 0.
    """

    threshold: float = 1.345

    def __post_init__(self) -> None:
        if isinstance(self.threshold, bool) or not isinstance(self.threshold, numbers.Real):
            raise TypeError(f"threshold must be a number, not {self.threshold!r}.")
        if not 0 < self.threshold < math.inf:
            raise ValueError(f"threshold must be finite and above 0, not {self.threshold!r}.")
        object.__setattr__(self, "threshold", float(self.threshold))


class HuberScale(NamedTuple):
    """For each target, in the units of sqrt(w)·r."""

    scale: Float64Array  # the median magnitude over that of a standard normal variable
    resolution: Float64Array  # a smaller residual is rounding error


def validate_loss(loss: Any) -> Huber | str:
    """Return "squared" or a Huber."""
    if isinstance(loss, Huber):
        return loss
    if not (isinstance(loss, str) and loss in ("squared", "huber")):
        raise ValueError(f"loss must be 'squared', 'huber' or gramfit.Huber(...), not {loss!r}.")
    return Huber() if loss == "huber" else loss


@np.errstate(all="ignore")
def compute_huber_weights(magnitudes: Float64Array, cutoff: Float64Array | float) -> Float64Array:
    """Return min(1, cutoff / magnitudes), which is 1 for NaN."""
    weights: Float64Array = cutoff / magnitudes
    return np.fmin(weights, 1.0, out=weights)
