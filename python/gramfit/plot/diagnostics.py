"""Plots of the studentized residuals and the leverage of the training rows."""

from typing import Any

import numpy as np
from scipy import special

from gramfit.core.types import Float64Array, Int64Array
from gramfit.plot import common
from gramfit.plot.common import Axes
from gramfit.plot.points import draw_points
from gramfit.results.diagnostics import Diagnostics
from gramfit.results.fit import Fit

# The offset in points and the alignment of each label, from left to right.
_LABEL_POSITIONS = ((-4, 0, "right", "center"), (0, -4, "center", "top"), (4, 0, "left", "center"))
_CURVE_POINT_COUNT = 201
_COOKS_DISTANCES = {0.5: "--", 1.0: ":"}  # the line style of each level curve


def qq(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    target: int | str = 0,
    weights: Any = None,
    absorb: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the sorted studentized residuals against normal quantiles.

    Normal errors lie near the diagonal. X, y, `weights` and `absorb` are as for
    `Fit.compute_diagnostics`, and `target` is a name or an index. A fit without leverages, such as
    one with absorbed effects, has its `scaled_residuals` drawn instead.

    Returns `ax`, or new Axes if it is None. Raises ValueError if these are not the fit's rows.
    """
    index = common.resolve_index("target", target, common.get_target_names(fit))
    result = fit.compute_diagnostics(X, y, weights=weights, absorb=absorb)
    values, label = _select_target(result.studentized_residuals, index), "studentized residual"
    if np.isnan(result.leverage).all():
        values, label = _select_target(result.scaled_residuals, index), "scaled residual"
    values = np.sort(values[_find_finite_rows(values, result)])
    quantiles = special.ndtri((np.arange(len(values)) + 0.5) / len(values))
    ax = common.ensure_axes(ax)
    draw_points(ax, quantiles, values)
    ax.axline((0, 0), slope=1, color="C3", linewidth=1)
    common.set_labels(ax, "normal quantile", f"{label} of {result.targets[index]}")
    return ax


def leverage(
    fit: Fit,
    X: Any,
    y: Any = None,
    *,
    target: int | str = 0,
    weights: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the studentized residuals against the leverage, with level curves of Cook's distance.

    The three rows with the largest distance are labeled with their position in X. The arguments and
    the result are those of `qq`. Raises ValueError also if the fit has no leverages.
    """
    index = common.resolve_index("target", target, common.get_target_names(fit))
    result = fit.compute_diagnostics(X, y, weights=weights)
    values = _select_target(result.studentized_residuals, index)
    rows, ax = _find_finite_rows(values, result), common.ensure_axes(ax)
    draw_points(ax, result.leverage[rows], values[rows])
    ax.axhline(0.0, color="0.6", linewidth=0.8)
    ax.margins(0.08)
    ax.set(xlim=(0.0, ax.get_xlim()[1]), ylim=ax.get_ylim())
    distances = _select_target(result.cooks_distance, index)[rows]
    labeled = rows[np.argsort(-distances)[: len(_LABEL_POSITIONS)]]
    # Labels point away from each other, so that those of close rows do not overlap.
    labeled = labeled[np.argsort(result.leverage[labeled])]
    for row, (x, y, horizontal, vertical) in zip(labeled, _LABEL_POSITIONS, strict=False):
        style = {"ha": horizontal, "va": vertical, "fontsize": "small"}
        point = result.leverage[row], values[row]
        ax.annotate(str(row), point, (x, y), textcoords="offset points", **style)
    _draw_distance_curves(ax, fit.n_rows - fit.solution.residual_df, fit.solution.residual_df)
    common.set_labels(ax, "leverage", f"studentized residual of {result.targets[index]}")
    return ax


def _draw_distance_curves(ax: Axes, parameter_count: int, residual_df: int) -> None:
    """Draw the curves that are within the limits of `ax`."""
    h = np.linspace(0.0, min(ax.get_xlim()[1], 1.0), _CURVE_POINT_COUNT)[1:]
    for distance, style in _COOKS_DISTANCES.items():
        squares = distance * parameter_count * (1 - h) / h  # internally studentized
        squares[squares >= residual_df] = np.nan
        curve = np.sqrt(squares * (residual_df - 1) / (residual_df - squares))
        if (curve < np.abs(ax.get_ylim()).max()).any():
            x, y = np.r_[h, np.nan, h], np.r_[curve, np.nan, -curve]
            ax.plot(x, y, style, color="C3", linewidth=1, label=f"{distance:g}")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(title="Cook's distance", loc="best", fontsize="small", title_fontsize="small")


def _select_target(values: Float64Array, index: int) -> Float64Array:
    return values.reshape(len(values), -1)[:, index]


def _find_finite_rows(values: Float64Array, result: Diagnostics) -> Int64Array:
    if not len(rows := np.flatnonzero(np.isfinite(values))):
        raise ValueError(f"There is nothing to plot. {' '.join(result.notes)}")
    return rows
