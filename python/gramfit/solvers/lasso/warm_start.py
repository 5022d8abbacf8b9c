"""An approximate lasso solution. It only selects the first working set and its starting point."""

from collections.abc import Callable

import numpy as np

from gramfit.core.types import Float64Array

_STEP_COUNT = 10


def estimate_slopes(
    compute_gradient: Callable[[Float64Array], Float64Array],
    curvatures: Float64Array,
    thresholds: Float64Array,
    ridge: Float64Array,
    positive: bool,
) -> Float64Array:
    """Take proximal gradient steps from 0, with the step lengths of Barzilai and Borwein.

    `compute_gradient(x)` is c - Gx, and `curvatures` is the diagonal of G. Both exclude `ridge`.

    Returns:
        The iterate with the lowest objective, which is 0 if no step lowers it.
    """
    point = best_point = np.zeros(thresholds.shape)
    cross = gradient = compute_gradient(point)
    curvatures = np.where(curvatures > 0, curvatures + ridge, np.inf)
    step_length, best_objective = 1.0, 0.0
    for _ in range(_STEP_COUNT):
        trial = point + step_length * gradient / curvatures
        magnitudes = (trial if positive else np.abs(trial)) - step_length * thresholds / curvatures
        trial = np.where(magnitudes > 0, np.copysign(magnitudes, trial), 0.0)
        trial_gradient, change = compute_gradient(trial) - ridge * trial, trial - point
        objective = (thresholds * np.abs(trial) - trial * (cross + trial_gradient) / 2).sum()
        if objective < best_objective:
            best_point, best_objective = trial, objective
        curvature = (change * (gradient - trial_gradient)).sum()
        if not 0 < curvature < np.inf:
            break
        step_length = (curvatures * change**2).sum(where=change != 0) / curvature
        point, gradient = trial, trial_gradient
    return best_point
