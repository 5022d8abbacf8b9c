"""Predicting each row from one of many fits."""

import numpy as np

from gramfit.core.types import Float64Array, Int64Array
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.dataset import Dataset
from gramfit.solvers.batched.solver import BatchedSolution

_BLOCK_VALUES = 1 << 17  # the temporaries of one block stay in cache


@np.errstate(all="ignore")
def predict_rows(
    solution: BatchedSolution, dataset: Dataset, fit_indices: Int64Array
) -> Float64Array:
    """Predict row i of `dataset` from fit `fit_indices[i]`.

    The prediction is NaN for the index -1, a dropped row, and a level that the fit lacks.
    """
    results, absent_levels = solution
    predictions = np.empty(dataset.n_rows)
    for rows in dataset.split_rows(_BLOCK_VALUES):
        fits = fit_indices[rows]
        values = np.hstack(dataset.read_block(rows).x, dtype=np.float64)
        terms = np.einsum("ij,ij->i", values, results.coef.take(fits, axis=0))
        predictions[rows] = terms + results.intercept[fits]
    is_undefined = (fit_indices < 0) | np.isinf(predictions)
    if dataset.missing_mask is not None:
        is_undefined |= dataset.missing_mask
    for index, is_absent in () if absent_levels is None else absent_levels.absent.items():
        columns = dataset.x[index]
        assert isinstance(columns, CodedColumns)
        levels = np.minimum(columns.level_codes.decode(), is_absent.shape[1] - 1)
        is_undefined |= is_absent[fit_indices, levels]
    predictions[is_undefined] = np.nan
    return predictions
