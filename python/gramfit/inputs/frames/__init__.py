"""Data frames and series behind one interface, with one adapter for each library."""

import sys
from typing import Any

import numpy as np
lazy import narwhals.stable.v2 as nw

from gramfit.inputs.frames import arrow, mapping, pandas, polars
from gramfit.inputs.frames.protocol import Frame, Series
from gramfit.inputs.lazy import is_lazy_collection, is_lazy_source
from gramfit.inputs.libraries import is_sparse

_ADAPTERS = {"pandas": pandas, "polars": polars, "pyarrow": arrow}
_BUILTIN_TYPES = (type(None), np.ndarray, list, tuple, range, str, int)


def wrap_series(value: Any) -> Series | None:
    """Return `value` in its adapter, or None if it is not a column of a data frame library."""
    if not isinstance(value, _BUILTIN_TYPES):
        for library, adapter in _ADAPTERS.items():
            if sys.modules.get(library) and (series := adapter.wrap_series(value)) is not None:
                return series
    return None


def wrap_library_frame(value: Any) -> Frame | None:
    """Return a frame of pandas, polars or pyarrow in its adapter, and None for anything else."""
    for library, adapter in _ADAPTERS.items():
        if sys.modules.get(library) and (frame := adapter.wrap_frame(value)):
            return frame
    return None


def wrap_frame(value: Any) -> Frame | None:
    """Return `value` as a Frame, or None if it is not a data frame, dict or list of dicts.

    Raises:
        TypeError: If the rows of `value` are not in memory.
    """
    if isinstance(value, dict) and not is_sparse(value):  # the DOK format is a dict
        return mapping.wrap_dict(value, wrap_series)
    if mapping.is_records(value):
        return mapping.wrap_records(value)
    if isinstance(value, _BUILTIN_TYPES) or is_sparse(value):
        return None
    if frame := wrap_library_frame(value):
        return frame
    if wrap_series(value) is not None:
        return None
    is_lazy = is_lazy_collection(value) or is_lazy_source(value)
    other = None if is_lazy else nw.from_native(value, pass_through=True)
    if is_lazy or isinstance(other, nw.LazyFrame):
        raise TypeError(f"This needs rows in memory. Collect the {type(value).__name__} first.")
    return arrow.wrap_frame(other.to_arrow()) if isinstance(other, nw.DataFrame) else None
