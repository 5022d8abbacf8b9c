"""Contour and surface plots of the cost, with the path of gradient descent."""

from typing import Any

import numpy as np

from gramfit.core.errors import import_extra
from gramfit.core.types import Float64Array
from gramfit.plot import common
from gramfit.plot.common import Axes
from gramfit.plot.quadratic import Limits, Parameters, build_quadratic
from gramfit.results.fit import Fit

_CONTOUR_GRID_SIZE = 301
_SURFACE_GRID_SIZE = 41
_SURFACE_TICK_COUNT = 5
_SURFACE_TICK_MARGIN = 0.04  # of the range of an axis
_FIXED_POINT_EXPONENTS = (-2, 4)  # tick labels of other magnitudes share a factor
_LEVEL_COUNT = 12
_MAX_MARKER_COUNT = 40


def contour(
    fit: Fit,
    X: Any = None,
    y: Any = None,
    *,
    parameters: Parameters = None,
    limits: Limits = None,
    coordinates: str = "descent",
    target: int | str = 0,
    weights: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the level curves of the cost over two parameters, and the path of descent, if any.

    `parameters` are two names or indices into `fit.theta`; the others stay as fitted. The default
    is the first two coefficients, or the intercept and the only one. `limits` has (low, high) for
    each. `target` is a name or an index. X, y and `weights` are needed if the fit has no moments.

    A descent is drawn on the centered, scaled terms on which it ran, and `limits` are in those
    units. `coordinates="data"` draws the parameters as `fit.theta` has them.

    Returns `ax`, or new Axes if it is None. Raises ValueError for an invalid argument.
    """
    cost = build_quadratic(fit, (X, y, weights), parameters, limits, target, coordinates)
    first, second = cost.make_grid(_CONTOUR_GRID_SIZE)
    excess, ax = cost.compute_excess(first, second), common.ensure_axes(ax)
    # A level curve narrower than a few grid cells would be drawn as disconnected loops.
    min_widths = 2 * np.ptp(cost.limits, axis=1) / _CONTOUR_GRID_SIZE
    low = max(float((cost.hessian.diagonal() * min_widths**2).min()), excess.max() / 1000)
    levels = np.unique(cost.minimum + np.geomspace(low or 1.0, excess.max() or 1.0, _LEVEL_COUNT))
    grays = [str(gray) for gray in np.linspace(0.25, 0.75, len(levels))]
    lines = ax.contour(first, second, cost.minimum + excess, levels, colors=grays, linewidths=0.9)
    ax.clabel(lines, levels[-2:3:-2], fmt="%.3g", fontsize="x-small")
    _draw_path(ax, cost.path.T, cost.minimizer)
    ax.set(xlim=cost.limits[0], ylim=cost.limits[1])
    ax.ticklabel_format(scilimits=_FIXED_POINT_EXPONENTS)
    if cost.is_isometric:
        ax.set_aspect("equal")
    common.set_labels(ax, *cost.names)
    return ax


def surface(
    fit: Fit,
    X: Any = None,
    y: Any = None,
    *,
    parameters: Parameters = None,
    limits: Limits = None,
    coordinates: str = "descent",
    target: int | str = 0,
    weights: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Like `contour`, with the cost on a third axis. `ax` must have projection="3d"."""
    if ax is not None and ax.name != "3d":
        raise ValueError('ax must be three-dimensional: use add_subplot(projection="3d").')
    cost = build_quadratic(fit, (X, y, weights), parameters, limits, target, coordinates)
    first, second = cost.make_grid(_SURFACE_GRID_SIZE)
    ax = common.ensure_axes(ax, "3d")
    ax.computed_zorder = False  # draws the path in front of the surface
    values = cost.minimum + cost.compute_excess(first, second)
    ax.plot_surface(first, second, values, cmap="viridis", alpha=0.6, linewidth=0)
    path = [*cost.path.T, cost.minimum + cost.compute_excess(*cost.path.T)]
    _draw_path(ax, np.array(path), np.r_[cost.minimizer, cost.minimum])
    axes, ranges = (ax.xaxis, ax.yaxis, ax.zaxis), (*cost.limits, (values.min(), values.max()))
    for axis, name, (low, high) in zip(axes, [*cost.names, "cost J"], ranges, strict=True):
        _label_surface_axis(axis, name, low, high)
    ax.set_box_aspect(None, zoom=0.88)  # keeps the z label inside the figure
    return ax


def _label_surface_axis(axis: Any, name: str, low: float, high: float) -> None:
    """Use few, short tick labels. Their common factor and offset go into the axis label."""
    ticker = import_extra("matplotlib.ticker", "plot")
    locator = ticker.MaxNLocator(_SURFACE_TICK_COUNT, steps=[1, 2, 5, 10])
    ticks = locator.tick_values(low, high)
    margin = _SURFACE_TICK_MARGIN * (high - low)  # ticks of adjacent axes meet at the corners
    inner = ticks[(ticks >= low + margin) & (ticks <= high - margin)]
    axis.set_major_locator(ticker.FixedLocator(inner if len(inner) > 1 else ticks))
    formatter = ticker.ScalarFormatter(useOffset=True, useMathText=False)
    formatter.set_powerlimits(_FIXED_POINT_EXPONENTS)
    axis.set_major_formatter(formatter)
    axis.set_view_interval(low, high, ignore=True)
    formatter.set_locs(axis.get_majorticklocs())
    axis.get_offset_text().set_visible(False)
    if offset := formatter.get_offset():
        name += f" ({'' if offset[0] in '+−-' else '×'}{offset})"
    axis.set_label_text(name, **common.PLAIN_TEXT)
    axis.set_tick_params(labelsize="small", pad=0)


def _draw_path(ax: Axes, path: Float64Array, minimizer: Float64Array) -> None:
    if path.shape[1] > 1:
        marked = slice(0, _MAX_MARKER_COUNT)
        ax.plot(*path, ".-", color="C3", markevery=marked, linewidth=1.2, label="descent")
        ax.plot(*path[:, :1], "o", color="C3", label="start")
    ax.plot(*minimizer[:, None], "*", color="C0", markersize=12, label="minimum")
    ax.legend(loc="upper right", fontsize="small")
