"""Scatter plots of the rows, with the fitted curve or as residuals."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.types import Float64Array
from gramfit.design.selection import make_design
from gramfit.inference.intervals import (
    check_interval_kind,
    compute_half_widths,
    read_new_weights,
    validate_level,
)
from gramfit.inference.protocol import InferenceError
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.read import read_prediction_dataset
from gramfit.inputs.schema import Schema
from gramfit.plot import common
from gramfit.plot.common import Axes
from gramfit.plot.points import draw_points
from gramfit.results.fit import Fit
from gramfit.results.labeled_rows import read_fitted_rows
lazy from gramfit.plot.formula_curve import FormulaInputs

_CURVE_POINT_COUNT = 201


class _ActiveRows:
    """The targets, predictions and weights of the active rows, for one target."""

    def __init__(
        self, fit: Fit, X: Any, y: Any, weights: Any, absorb: Any, target: int | str
    ) -> None:
        target_names = common.get_target_names(fit)
        self.target_index = common.resolve_index("target", target, target_names)
        self.target_name, self._solution = target_names[self.target_index], fit.solution
        dataset, fitted, effects = read_fitted_rows(fit, X, y, weights, absorb)
        linear_terms = get_polynomial_terms(fit.schema.n_variables)
        self.design = make_design(dataset, linear_terms, fit.loaded_backend, fit.options.threads)
        self.dataset = dataset
        self._rows = slice(None) if dataset.active_mask is None else dataset.active_mask
        targets = np.hstack([block.read(slice(None))[0] for block in dataset.y])
        self.y = targets[self._rows, self.target_index].astype(np.float64)
        self.fitted = fitted[self._rows, self.target_index]
        self.median_weight, self.mean_effect, row_weights = None, 0.0, None
        if dataset.weights is not None:
            row_weights = dataset.weights.read(slice(None))[0][self._rows, 0]
            self.median_weight = np.median(row_weights)
        if effects is not None:
            self.mean_effect = np.average(effects[self._rows, self.target_index], None, row_weights)

    def read_variable(self, index: int) -> Float64Array:
        """Return variable `index`, as the prediction of a model with one coefficient of 1."""
        transform = ColumnTransform.make_identity(self.design.terms, 1)
        unit_vector = np.eye(transform.design_column_count, 1, -1 - index)
        selector = replace(
            self._solution, transform=transform, transformed_coefficients=unit_vector
        )
        return self.design.compute_predictions(selector)[self._rows, 0]


class _Curve(NamedTuple):
    """`dataset` has the rows of the curve, in which the column `name` has the values `curve_x`."""

    name: str
    x: Float64Array  # of the active rows
    curve_x: Float64Array
    dataset: Dataset
    has_other_columns: bool


def _make_curve(fit: Fit, X: Any, rows: _ActiveRows, column: int | str) -> _Curve:
    """Vary a numeric input of the formula if `column` is one, or else a variable."""
    inputs = FormulaInputs(X, rows.dataset) if fit.schema.formula else None
    names = inputs.numeric_names if inputs else []
    grid = np.zeros((_CURVE_POINT_COUNT, fit.schema.n_variables))
    if grid.shape[1] > 1:
        grid[:] = rows.design.compute_column_statistics().compute_data_mean()
    if inputs and names and (column in names or not isinstance(column, str)):
        name = names[common.resolve_index("column", column, names)]
        x, column_count = inputs.read_column(name), len(fit.schema.input_names)
        curve_x = np.linspace(x.min(), x.max(), _CURVE_POINT_COUNT)
        inputs.fill_grid(grid, name, curve_x)
    else:
        index = common.resolve_index("column", column, fit.schema.variables)
        name, x, column_count = (
            fit.schema.variables[index],
            rows.read_variable(index),
            grid.shape[1],
        )
        grid[:, index] = curve_x = np.linspace(x.min(), x.max(), _CURVE_POINT_COUNT)
    # The grid holds the variables themselves, after any formula, and no labels of effects.
    dataset = read_prediction_dataset(grid, Schema(grid.shape[1], fit.schema.n_targets))
    return _Curve(name, x, curve_x, dataset, column_count > 1)


def line(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    column: int | str = 0,
    target: int | str = 0,
    weights: Any = None,
    absorb: Any = None,
    level: float | None = 0.95,
    kind: str = "confidence",
    ax: Axes | None = None,
) -> Axes:
    """Plot the rows and the fitted curve along `column`, with the other columns at their means.

    X, y, `weights` and `absorb` are as for `gramfit.fit`; `column` and `target` are names or
    indices. Each point is the curve plus its residual. The band is `fit.interval` for `level` and
    `kind` at the median weight, and is omitted if `level` is None or the fit has no intervals.

    With a formula, `column` counts its numeric input columns, so a spline is one curve. The
    categorical inputs that interact with it have the levels of the most frequent combination.

    Returns `ax`, or new Axes if it is None. Raises ValueError for an unknown name or invalid rows.
    """
    rows = _ActiveRows(fit, X, y, weights, absorb, target)
    check_interval_kind(fit.options, kind)
    x_label, x, curve_x, dataset, has_other_columns = _make_curve(fit, X, rows, column)

    def select_target(values: Float64Array) -> Float64Array:
        return values.reshape(_CURVE_POINT_COUNT, -1)[:, rows.target_index]

    solution, terms = fit.solution, fit.solution.transform.terms
    design = make_design(dataset, terms, fit.loaded_backend, fit.options.threads)
    curve_y = select_target(design.compute_predictions(solution)) + rows.mean_effect
    point_y, y_label = rows.y, rows.target_name
    if has_other_columns or solution.effects is not None:
        point_y = np.interp(x, curve_x, curve_y) + (rows.y - rows.fitted)
        y_label += ", other columns at their means"
    band: list[Float64Array] = []
    if level is not None and solution.effects is None:
        with suppress(InferenceError):
            inference, new_weights = fit.make_inference(), None
            if kind == "prediction":
                new_weights = read_new_weights(inference, None, dataset, rows.median_weight)
            half_widths = compute_half_widths(
                inference, dataset, validate_level(level), fit.residual_sd, new_weights
            )
            band = [curve_y + sign * select_target(half_widths) for sign in (-1, 1)]

    ax = common.ensure_axes(ax)
    draw_points(ax, x, point_y)
    ax.plot(curve_x, curve_y, color="C3", label="fit")
    if level is not None and np.isfinite(band).any():
        name = f"{100 * level:g}% {kind} interval"
        ax.fill_between(curve_x, *band, color="C3", alpha=0.2, linewidth=0, label=name)
    common.set_labels(ax, x_label, y_label)
    # loc="best" takes time proportional to the number of points.
    ax.legend(loc="upper left" if curve_y[-1] >= curve_y[0] else "upper right", fontsize="small")
    return ax


def residuals(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    column: int | str | None = None,
    target: int | str = 0,
    weights: Any = None,
    absorb: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot y minus the fitted value against `column`, or against the fitted value if it is None.

    The other arguments, the result and the errors are those of `line`.
    """
    rows = _ActiveRows(fit, X, y, weights, absorb, target)
    x, x_label = rows.fitted, f"fitted {rows.target_name}"
    if column is not None:
        column = common.resolve_index("column", column, fit.schema.variables)
        x, x_label = rows.read_variable(column), fit.schema.variables[column]
    ax = common.ensure_axes(ax)
    draw_points(ax, x, rows.y - rows.fitted)
    ax.axhline(0.0, color="C3", linewidth=1)
    common.set_labels(ax, x_label, "residual")
    return ax
