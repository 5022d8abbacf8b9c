"""Plots for choosing a penalty."""

import numpy as np

from gramfit.core.errors import import_extra
from gramfit.core.options import validate_integer
from gramfit.core.types import Float64Array
from gramfit.plot.common import PLAIN_TEXT, Axes, ensure_axes, set_labels
from gramfit.results.cross_validation import CrossValidation
from gramfit.results.lasso_path import LassoPath

_MAX_NAMED_CURVES = 10  # the length of matplotlib's color cycle
_MAX_GRAY_CURVES = 2000
_MAX_MARKED_POINTS = 30
_MAX_LABEL_LENGTH = 30
_MIN_LOG_SCALE_RATIO = 20.0  # of the largest score to the smallest


def path(result: LassoPath, *, target: int = 0, ax: Axes | None = None) -> Axes:
    """Plot each coefficient against the lasso. The legend names the first terms to enter.

    Args:
        result: From `gramfit.fit_path`.
        target: The index of the target, after a 2-D y.
        ax: The Axes to draw on. The default is a new figure.

    Returns:
        The Axes.
    """
    if not isinstance(result, LassoPath):
        raise TypeError(f"path takes the result of fit_path, not a {type(result).__name__}.")
    coef = result.coef.reshape(len(result.lassos), -1, len(result.names))
    coef, ax = coef[:, validate_integer("target", target, 0, coef.shape[1] - 1)], ensure_axes(ax)
    terms = np.flatnonzero(coef.any(axis=0))
    entries = (coef[:, terms] != 0).argmax(axis=0)
    terms = terms[np.lexsort((-np.abs(coef[entries, terms]), entries))]
    named, others = terms[:_MAX_NAMED_CURVES], terms[_MAX_NAMED_CURVES:]
    ax.axhline(0, color="black", linewidth=0.6)
    marker = "o" if len(result.lassos) <= _MAX_MARKED_POINTS else ""
    lines = ax.plot(result.lassos, coef[:, named], marker=marker, markersize=3, zorder=3)
    labels = [_shorten(result.names[term]) for term in named]
    if len(others):
        others_coef = coef[:, others[:_MAX_GRAY_CURVES]]
        lines.append(ax.plot(result.lassos, others_coef, color="0.75", linewidth=0.6)[0])
        labels.append(f"{len(others):,} more")
    _set_penalty_scale(ax, result.lassos)
    set_labels(ax, "lasso", "coefficient")
    _add_legend(ax, lines, labels)
    return ax


def cross_validation(result: CrossValidation, *, ax: Axes | None = None) -> Axes:
    """Plot the held-out error, with a band of one standard error over the folds.

    The horizontal axis is the first of the lasso, the ridge and the degree that has several
    values. The ten best combinations of the other settings get a curve each.

    Args:
        result: From `gramfit.cross_validate`.
        ax: The Axes to draw on. The default is a new figure.

    Returns:
        The Axes.
    """
    if not isinstance(result, CrossValidation):
        kind = type(result).__name__
        raise TypeError(f"cross_validation takes the result of cross_validate, not a {kind}.")
    grids = {"degree": result.degrees, "ridge": result.ridges, "lasso": result.lassos or (0.0,)}
    best = {"degree": result.best_degree, "ridge": result.best_ridge, "lasso": result.best_lasso}
    scores = result.fold_scores.reshape(*map(len, grids.values()), -1)
    name = next((key for key in reversed(grids) if len(grids[key]) > 1), "degree")
    scores = np.moveaxis(scores, list(grids).index(name), 2)
    values = np.array(grids.pop(name), np.float64)
    order, fold_count, ax = np.argsort(values), scores.shape[3], ensure_axes(ax)
    with np.errstate(all="ignore"):
        means = scores.mean(axis=3)[:, :, order]
        errors = scores.std(axis=3)[:, :, order] / np.sqrt(max(fold_count - 1, 1))
    marker = "o" if len(values) <= _MAX_MARKED_POINTS else ""
    lines, labels = [], []
    for curve in np.sort(np.argsort(means.min(axis=2), axis=None)[:_MAX_NAMED_CURVES]):
        index = np.unravel_index(curve, means.shape[:2])
        (line,) = ax.plot(values[order], means[index], marker=marker, markersize=4)
        limits = means[index] - errors[index], means[index] + errors[index]
        ax.fill_between(values[order], *limits, color=line.get_color(), alpha=0.15, linewidth=0)
        settings = zip(grids.items(), index, strict=True)
        label = ", ".join(f"{key} {grid[i]:g}" for (key, grid), i in settings if len(grid) > 1)
        lines.append(line)
        labels.append(label or "mean over folds")
    lines.append(ax.axvline(best[name], color="black", linestyle=":", linewidth=1))
    labels.append(f"best: {name} {best[name]:.3g}")
    if name == "degree":
        ticker = import_extra("matplotlib.ticker", "plot")
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    else:
        _set_penalty_scale(ax, values)
    if means.min() > 0 and means.max() > _MIN_LOG_SCALE_RATIO * means.min():
        ax.set_yscale("log")
        ax.set_ylim(bottom=means.min() / 2)
    set_labels(ax, name, "mean squared error")
    _add_legend(ax, lines, labels)
    return ax


def _set_penalty_scale(ax: Axes, penalties: Float64Array) -> None:
    if penalties.all():
        ax.set_xscale("log")
    elif penalties.any():
        threshold = 10 ** np.floor(np.log10(penalties[penalties > 0].min()))
        ax.set_xscale("symlog", linthresh=threshold)
        ax.set_xlim(-threshold / 10, penalties.max() * 1.3)


def _add_legend(ax: Axes, lines: list[object], labels: list[str]) -> None:
    if lines:
        legend = ax.legend(
            lines, labels, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5)
        )
        for text in legend.get_texts():
            text.set(**PLAIN_TEXT)


def _shorten(name: str) -> str:
    return name if len(name) <= _MAX_LABEL_LENGTH else name[: _MAX_LABEL_LENGTH - 1] + "…"
