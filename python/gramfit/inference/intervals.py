"""Confidence and prediction intervals."""

import math
import numbers
from typing import Any

import numpy as np
from scipy import special

from gramfit.core.options import FitOptions, check_choice
from gramfit.core.types import Float64Array
from gramfit.inference.protocol import Inference
from gramfit.inputs.arrays import read_array
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.frames import wrap_frame
from gramfit.inputs.numeric import read_numeric_columns


def check_interval_kind(options: FitOptions, kind: Any) -> None:
    """Raise ValueError unless a fit under `options` has intervals of this `kind`."""
    check_choice("kind", kind, ("prediction", "confidence"))
    if kind == "prediction":
        options.check_squared_loss(
            "prediction intervals, which assume normal errors", 'Pass kind="confidence".'
        )


def validate_level(level: Any) -> float:
    if isinstance(level, bool) or not isinstance(level, numbers.Real):
        raise TypeError(f"level must be a number, not {level!r}.")
    if not 0 < float(level) < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    return float(level)


def compute_critical_value(inference: Inference, level: float) -> float:
    """Return the half-width of a two-sided interval at `level`, in standard errors."""
    return -float(special.stdtrit(inference.test_df, (1 - level) / 2))


@np.errstate(all="ignore")
def compute_half_widths(
    inference: Inference,
    dataset: Dataset,
    level: float,
    residual_sd: float | Float64Array,
    weights: Float64Array | None,
) -> Float64Array:
    """Return (rows, targets): for new observations with `weights`, or for means with None."""
    errors = inference.compute_mean_errors(dataset)
    if weights is not None:
        errors = np.hypot(errors, residual_sd / np.sqrt(weights))
    return compute_critical_value(inference, level) * errors


def read_new_weights(inference: Inference, X: Any, dataset: Dataset, weights: Any) -> Float64Array:
    """Return the weights of the new rows X, of shape (rows, 1) or (1, 1).

    Raises:
        ValueError: If a weight is invalid, or if the fit is weighted and there are none.
    """
    weight_column = dataset.schema.weight_column
    frame = wrap_frame(X) if weights is None or isinstance(weights, str) else None
    if weights is None and frame is not None and weight_column in frame.names:
        weights = weight_column
    if weights is None:
        if _has_unit_weights(inference):
            return np.ones((1, 1))
        alternative = f", or include the column {weight_column!r} in X" if weight_column else ""
        raise ValueError(
            "The fit is weighted, so the variance of a new row depends on its weight. "
            f"Pass weights=, as one number or one for each row{alternative}."
        )
    if isinstance(weights, str):
        if frame is None:
            raise TypeError(f"weights={weights!r} names a column, but X is not a data frame.")
        frame.require([weights], "for weights")
        [column] = read_numeric_columns([(weights, frame.get_series(weights))], "weights")
    else:
        is_scalar = np.ndim(weights) == 0
        column, _ = read_array([weights] if is_scalar else weights, "weights")
        if column.shape != (1 if is_scalar else dataset.n_rows, 1):
            raise ValueError(
                f"weights must be one number, or one for each of the {dataset.n_rows} rows of X, "
                f"not shape {np.shape(weights)}."
            )
    values, mask = column.read(slice(None))
    values = values.astype(np.float64) if mask is None else np.where(mask, np.nan, values)
    is_valid = np.isfinite(values) & (values >= 0) | np.isnan(values) & dataset.drop_missing
    if not is_valid.all():
        row = is_valid.argmin()
        raise ValueError(
            f"weights must be finite and at least 0, but row {row} has {values[row, 0]}."
        )
    return values


def _has_unit_weights(inference: Inference) -> bool:
    """Return whether all positive weights were 1: their maximum is 1, and so is their product."""
    moments = inference.moments
    max_weight = math.ldexp(moments.max_weight, int(moments.transform.weight_exponent))
    return max_weight == 1 and moments.log_weights == 0
