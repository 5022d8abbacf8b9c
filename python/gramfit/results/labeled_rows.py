"""Reading rows with their targets for a fit, for its diagnostics and plots."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gramfit.core.types import Float64Array
from gramfit.design.selection import make_design
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.effects import find_levels
from gramfit.inputs.frames import wrap_frame
from gramfit.inputs.lazy import is_lazy_collection, is_lazy_source
from gramfit.inputs.read import read_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.results.effects import predict_effects, read_effect_labels
from gramfit.results.protocol import FittedModel
from gramfit.solvers.absorption.cells import Cells, find_singletons


class FittedRows(NamedTuple):
    """Rows and their predictions. Only the active rows have meaningful values."""

    dataset: Dataset
    fitted: Float64Array  # (rows, targets)
    effects: Float64Array | None  # the part of `fitted` that is due to absorbed effects


def read_labeled_rows(
    fit: FittedModel, X: Any, y: Any, weights: Any, required_columns: Sequence[str] = ()
) -> Dataset:
    """Return validated rows with targets. y and `weights` default to the fit's columns of X.

    A missing value in one of the `required_columns` that X has counts as one in a term.
    """
    if is_lazy_collection(X) or is_lazy_source(X):
        raise TypeError(f"The rows must be in memory, not a {type(X).__name__}. Load them first.")
    schema, frame = fit.schema, wrap_frame(X)
    if y is None and (schema.targets is None or frame is None):
        raise TypeError("y is missing. Pass the targets of the rows.")
    if weights is None and frame is not None and schema.weight_column in frame.names:
        weights = schema.weight_column
    labels = {repr(name): name for name in required_columns if frame and name in frame.position}
    roles = ColumnRoles(list(schema.targets or ()) if y is None else y, weights, labels)
    dataset = read_dataset(X, roles, missing=fit.options.missing, schema=schema)
    dataset.validate()
    if not dataset.active_row_count:
        raise ValueError(dataset.describe_empty())
    return dataset


def read_fitted_rows(
    fit: FittedModel, X: Any, y: Any, weights: Any, absorb: Any, *, is_training: bool = False
) -> FittedRows:
    """Read and predict the rows. With missing="drop", those without an effect become inactive.

    With `is_training`, so do the singletons, and the rows that lack an instrument or a label.
    """
    solution = fit.solution
    has_dropped_rows = is_training and fit.options.missing == "drop" and solution.dropped_row_count
    required = fit.schema.auxiliary_columns if has_dropped_rows else ()
    dataset = read_labeled_rows(fit, X, y, weights, required)
    design = make_design(dataset, solution.transform.terms, fit.loaded_backend, fit.options.threads)
    fitted, effects = design.compute_predictions(solution), solution.effects
    if effects is None:
        if absorb is not None:
            raise ValueError("absorb= does not apply: the fit has no absorbed effects.")
        return FittedRows(dataset, fitted, None)
    values = predict_effects(effects, X, absorb, dataset.n_rows, "drop", "nan")
    is_active = ~np.isnan(values[:, 0])
    if dataset.active_mask is not None:
        is_active &= dataset.active_mask
    if fit.options.missing != "drop" and is_active.sum() < dataset.active_row_count:
        predict_effects(effects, X, absorb, dataset.n_rows, "raise", "raise")  # names the row
    if not is_active.any():
        raise ValueError("No row has known levels of the absorbed effects.")
    if is_training and effects.singleton_count:
        labels, rows = (
            read_effect_labels(effects, X, absorb, len(values)),
            np.flatnonzero(is_active),
        )
        codes = [find_levels(e, [labels[name] for name in e.columns])[rows] for e in effects.levels]
        singletons = find_singletons(Cells(codes, None), [np.bincount(column) for column in codes])
        is_active[rows[singletons.indices]] = False
    return FittedRows(replace(dataset, missing_mask=~is_active), fitted + values, values)
