"""Arguments that take one set of labels or several, such as clusters=["firm", "year"]."""

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np

from gramfit.inputs.frames import wrap_frame
from gramfit.inputs.lazy import is_lazy_collection, is_lazy_source
from gramfit.inputs.roles import is_column_reference


def split_labels(argument: str, value: Any, X: Any = None) -> dict[str, Any]:
    """Return each set of labels in `value` by its key for `ColumnRoles.labels`.

    One set has the key `argument`, and several have `argument[0]`, `argument[1]` and so on.

    Args:
        argument: The name of the argument.
        value: None, a column name, a label for each row, a list of such names and arrays, or a
            table with a column for each set.
        X: The table that names refer to. None stands for a stream of frames.
    """
    parts = _list_parts(value, X)
    if len(parts) == 1:
        return {argument: parts[0]}
    return {f"{argument}[{index}]": part for index, part in enumerate(parts)}


def select_label_names(names: Iterable[str], argument: str) -> tuple[str, ...]:
    """Return the `names` that `split_labels` made for `argument`."""
    return tuple(name for name in names if name.partition("[")[0] == argument)


def _list_parts(value: Any, X: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        is_table = value.ndim == 2 and 1 < value.shape[1] < len(value)
        return list(value.T) if is_table else [value]
    if isinstance(value, list | tuple):
        is_list = any(map(_is_label_array, [*value[:1], *value[-1:]])) or _is_name_list(value, X)
        return list(value) if is_list else [value]
    if not is_lazy_collection(value) and (frame := wrap_frame(value)) and frame.names:
        return [frame.wrap_column(index).native for index in range(len(frame.names))]
    return [value]


def _is_label_array(value: Any) -> bool:
    """A tuple is one label, and a sequence of length 1 is a row of a column vector."""
    if isinstance(value, str | bytes | tuple):
        return False
    return is_lazy_collection(value) or (isinstance(value, Sized) and len(value) > 1)


def _is_name_list(values: list[Any] | tuple[Any, ...], X: Any) -> bool:
    """Return whether strings name columns of X, instead of labeling its rows."""
    if not is_column_reference(values):
        return False
    if X is None or is_lazy_source(X):
        return True
    if is_lazy_collection(X):
        return len(set(values)) == len(values) <= len(getattr(X, "columns", ()))
    frame = wrap_frame(X)
    if frame is None or (type(values) is tuple and values in frame.keys):
        return False
    if len(values) == frame.n_rows:
        return len(set(values)) == len(values) and set(values) <= set(frame.names)
    return len(values) <= len(frame.names)
