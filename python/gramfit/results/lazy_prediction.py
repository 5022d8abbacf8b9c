"""Lazy predictions for a Dask collection."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
lazy import pandas
lazy from dask.array import blockwise

from gramfit.core.options import FitOptions
from gramfit.core.types import Float64Array
from gramfit.inputs.schema import Schema
from gramfit.sources.dask_partitions import get_task_threads, is_frame, merge_column_chunks

type Predict = Callable[[Any], Float64Array]


def predict_lazily(
    X: Any, schema: Schema, options: FitOptions, make_predictor: Callable[[FitOptions], Predict]
) -> Any:
    """Return a Dask array for an array, and a Series or DataFrame for a DataFrame."""
    X = merge_column_chunks(X, "X")
    predict = make_predictor(replace(options, threads=get_task_threads(options.threads, X)))
    # Predicting zero rows validates the columns now, and gives the type of the result.
    if is_frame(X):
        predict_frame = partial(_predict_frame, predict, schema)
        return X.map_partitions(predict_frame, meta=predict_frame(X._meta))
    widths = [schema.n_variables if np.isnan(width) else width for width in X.shape[1:]]
    meta = predict(np.empty((0, *widths), X.dtype))
    new_axes = {} if schema.single_target else {"t": schema.n_targets}
    output, axes = "it"[: meta.ndim], "ij"[: X.ndim]
    return blockwise(predict, output, X, axes, new_axes=new_axes, concatenate=True, meta=meta)


def _predict_frame(predict: Predict, schema: Schema, frame: Any) -> Any:
    values, targets = predict(frame), schema.targets
    if schema.single_target:
        return pandas.Series(values, frame.index, name=targets[0] if targets else None)
    return pandas.DataFrame(values, frame.index, targets)
