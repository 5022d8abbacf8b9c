"""Axes, labels and argument handling for all plots."""

from collections.abc import Sequence
from typing import Any

from gramfit.core.errors import import_extra
from gramfit.core.options import validate_integer
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.design.protocol import DesignMatrix
from gramfit.design.selection import make_design
from gramfit.inputs.schema import format_list
from gramfit.results.fit import Fit
from gramfit.results.labeled_rows import read_labeled_rows

type Axes = Any  # matplotlib is optional
PLAIN_TEXT = {"parse_math": False, "usetex": False}  # a `$` in a column name is literal


def ensure_axes(ax: Axes | None, projection: str | None = None) -> Axes:
    if ax is not None:
        return ax
    figure = import_extra("matplotlib.pyplot", "plot").figure(layout="constrained")
    return figure.add_subplot(projection=projection)


def set_labels(ax: Axes, x_label: str, y_label: str) -> None:
    ax.set_xlabel(x_label, **PLAIN_TEXT)
    ax.set_ylabel(y_label, **PLAIN_TEXT)


def resolve_index(argument_name: str, value: int | str, names: Sequence[str]) -> int:
    """Return the index into `names` of `value`, which is a name or an index."""
    if not isinstance(value, str):
        return validate_integer(argument_name, value, 0, len(names) - 1)
    if value not in names:
        raise ValueError(f"{argument_name} must be one of {format_list(names)}, not {value!r}.")
    return names.index(value)


def get_target_names(fit: Fit) -> tuple[str, ...]:
    if not isinstance(fit, Fit):
        raise TypeError(f"The first argument must be a Fit, not a {type(fit).__name__}.")
    return fit.schema.target_names


def read_design(fit: Fit, X: Any, y: Any, weights: Any, terms: PolynomialTerms) -> DesignMatrix:
    """Validate the rows. If y is None, the frame X must contain the fit's target columns."""
    dataset = read_labeled_rows(fit, X, y, weights)
    return make_design(dataset, terms, fit.loaded_backend, fit.options.threads)
