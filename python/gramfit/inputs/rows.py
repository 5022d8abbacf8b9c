"""Short input as one dict for each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gramfit.inputs.encoder import Encoder
from gramfit.inputs.frames import wrap_library_frame
from gramfit.inputs.frames.mapping import is_records, is_single_value
from gramfit.inputs.frames.protocol import ColumnKind, Series

_MAX_ROW_COUNT = 16  # beyond this, reading columns is faster than reading rows


def read_rows(X: Any, names: Sequence[str], encoder: Encoder) -> Sequence[Any] | None:
    """Return the rows of a dict of single values, or of a short list of dicts or frame.

    Of a frame, only the columns `names` are read, and must hold numbers or text with no nulls.
    The result is None for any other X.
    """
    if isinstance(X, dict):
        return [X] if is_single_value(next(iter(X.values()), ())) else None
    if is_records(X):
        return X if len(X) <= _MAX_ROW_COUNT else None
    frame = wrap_library_frame(X) if names else None
    if frame is None or not 0 < frame.n_rows <= _MAX_ROW_COUNT:
        return None
    if len(frame.position) < len(frame.names) or not frame.position.keys() >= set(names):
        return None
    indices, storages = list(map(frame.position.__getitem__, names)), frame.get_storages()
    items: list[Any] = [None] * len(indices)
    if encoder.compiled is not None:
        items = encoder.compiled.read_columns([storages[i] for i in indices], True, True, 1)
    columns = []
    for index, item in zip(indices, items, strict=True):
        if type(item) is np.ndarray:
            columns.append(item.tolist())
        elif item is not None and not item[2]:
            columns.append(item[0][item[1]].tolist())
        elif len(values := _read_values(frame.wrap_column(index))) == frame.n_rows:
            columns.append(values)
        else:
            return None
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _read_values(series: Series) -> list[Any]:
    """Return the values that are not null, or none if `series` needs the general reader."""
    if series.kind in (ColumnKind.NUMBER, ColumnKind.TEXT):
        return list(series.to_numpy().tolist())
    labels = series.factorize() if series.kind is ColumnKind.CATEGORY else None
    if labels is None:
        return []
    # Categories that are numbers must not pass for a numeric column.
    values = labels.keys[labels.codes[labels.codes >= 0]].tolist()
    return values if all(type(value) is str for value in values) else []
