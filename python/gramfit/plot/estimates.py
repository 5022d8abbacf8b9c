"""The coefficients of one or several fits, with their confidence intervals."""

from collections.abc import Mapping, Sequence

import numpy as np

from gramfit.plot import common
from gramfit.plot.common import PLAIN_TEXT, Axes
from gramfit.results.fit import Fit
from gramfit.results.formatting import escape_text

_MAX_TERM_COUNT = 200
_MAX_LABEL_LENGTH = 40
_INCHES_PER_INTERVAL = 0.16
_GROUP_HEIGHT = 0.6  # of the intervals of one term, relative to the distance between terms


def coefficients(
    fits: Fit | Sequence[Fit] | Mapping[str, Fit],
    *,
    terms: Sequence[str] | None = None,
    level: float = 0.95,
    target: int | str = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot each coefficient as a point, and its confidence interval at `level` as a line.

    `fits` is a fit, a list of fits, or a dict of them by their label. `terms` are names of
    coefficients or of categorical columns; the default is all but the intercept. `target` is a
    name or an index. A coefficient without a standard error has no line.

    Returns `ax`, or new Axes if it is None. Raises ValueError for an unknown name, or for more
    than 200 coefficients.
    """
    if not isinstance(fits, Mapping):
        fits = fits if isinstance(fits, list | tuple) else [fits]  # type: ignore[list-item]
        fits = {f"({number})": fit for number, fit in enumerate(fits, 1)}
    indices = [
        common.resolve_index("target", target, common.get_target_names(f)) for f in fits.values()
    ]
    positions = {name: row for row, name in enumerate(_select_names(list(fits.values()), terms))}
    summaries = [fit.summary(level) for fit in fits.values()]
    if ax is None:
        ax = common.ensure_axes(ax)
        ax.figure.set_figheight(
            max(2.4, 1 + _INCHES_PER_INTERVAL * len(positions) * len(fits) ** 0.8)
        )
    offsets = (np.arange(len(fits)) - (len(fits) - 1) / 2) * _GROUP_HEIGHT / len(fits)
    markers = []
    for summary, index, offset in zip(summaries, indices, offsets, strict=True):
        shown = [column for column, name in enumerate(summary.names) if name in positions]
        rows = np.array([positions[summary.names[column]] for column in shown]) + offset
        estimate, lower, upper = (
            np.atleast_2d(values)[index, shown]
            for values in (summary.estimate, summary.lower, summary.upper)
        )
        markers += ax.plot(estimate, rows, "o", markersize=4.5)
        ax.hlines(rows, lower, upper, color=markers[-1].get_color(), linewidth=1.5)
    ax.axvline(0.0, color="0.6", linewidth=0.8, zorder=0)
    ax.set_yticks(range(len(positions)), list(map(_shorten_label, positions)), **PLAIN_TEXT)
    ax.set_ylim(len(positions) - 0.5, -0.5)
    has_intervals = any(summary.cov for summary in summaries)
    ax.set_xlabel(
        "estimate" + f" and {100 * level:g}% confidence interval" * has_intervals, **PLAIN_TEXT
    )
    if len(fits) > 1:
        legend = ax.legend(markers, [" "] * len(fits), loc="upper left", bbox_to_anchor=(1, 1))
        for text, label in zip(legend.get_texts(), fits, strict=True):
            text.set(text=_shorten_label(str(label)), **PLAIN_TEXT)
    return ax


def _select_names(fits: Sequence[Fit], terms: Sequence[str] | None) -> list[str]:
    """Return the distinct names of the coefficients to draw, in order."""
    names = [name for fit in fits for name in fit.names]
    if terms is not None:
        choices = {
            name: [name] for name in ["intercept"] * any(f.options.intercept for f in fits) + names
        }
        for fit in fits:
            for term in fit.schema.model_terms:
                variables = [fit.schema.variables[index] for index in term.variables]
                choices.setdefault(term.name, []).extend(variables)
        names, keys = [], list(choices)
        for name in [terms] if isinstance(terms, str) else terms:
            names += choices[keys[common.resolve_index("each of terms", name, keys)]]
    names = list(dict.fromkeys(names))
    if not 0 < len(names) <= _MAX_TERM_COUNT:
        raise ValueError(
            f"There are {len(names):,} coefficients to plot, but there must be from 1 to "
            f"{_MAX_TERM_COUNT}. Choose some with terms=."
        )
    return names


def _shorten_label(label: str) -> str:
    """Escape `label`, and cut out its middle if it is long: levels differ at the end."""
    label, half = escape_text(label), _MAX_LABEL_LENGTH // 2
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[:half]}…{label[1 - half :]}"
