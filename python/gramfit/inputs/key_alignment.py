"""Matching label keys across batches that store them with different dtypes."""

import datetime
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.types import Int64Array

type Keys = NDArray[Any]

_MAX_EXACT_INTEGER = 2**53  # in float64
# Each kind of label, with its dtype kinds and its Python types. Labels of two kinds never match.
_LABEL_KINDS = {
    "text": ("UT", str),
    "dates": ("M", datetime.date | np.datetime64),
    "durations": ("m", datetime.timedelta | np.timedelta64),
    "numbers": ("biuf", numbers.Number | np.bool_),
    "bytes": ("S", bytes),
}


def align_keys(key_arrays: Sequence[Keys], argument_name: str) -> tuple[Keys, list[Int64Array]]:
    """Return the distinct keys of all `key_arrays`, and for each array its indices into them.

    Keys match by value: 1 matches 1.0, and a date matches the same instant in any unit. The order
    of the result is deterministic, but not necessarily sorted.

    Raises:
        ValueError: If the arrays hold different kinds of labels, such as numbers and text.
    """
    arrays = [keys for keys in key_arrays if len(keys)]
    check_label_kinds(arrays, argument_name)
    joined = _concatenate_exactly(arrays, argument_name) if arrays else np.empty(0, object)
    if joined.dtype == object:
        index_of: dict[object, int] = {}
        indices = np.array([index_of.setdefault(key, len(index_of)) for key in joined], np.int64)
        distinct = np.fromiter(index_of, object, len(index_of))
    else:
        distinct, indices = np.unique(joined, return_inverse=True)
    return distinct, np.split(
        indices, np.cumsum([len(keys) for keys in key_arrays[:-1]], dtype=int)
    )


def check_label_kinds(key_arrays: Sequence[Keys], argument_name: str) -> None:
    """Raise ValueError unless all of the nonempty `key_arrays` hold one kind of label."""
    examples = {_get_label_kind(keys): keys[-1] for keys in key_arrays if len(keys)}
    if len(examples) > 1:
        kinds = " and ".join(f"{kind} such as {str(key)!r}" for kind, key in examples.items())
        raise ValueError(
            f"{argument_name} holds {kinds} in different batches, so its labels cannot be matched. "
            "Give it the same type in every batch, for example where the data are read."
        )


def _get_label_kind(keys: Keys) -> str:
    for kind, (dtype_kinds, python_type) in _LABEL_KINDS.items():
        if keys.dtype.kind in dtype_kinds or isinstance(keys[0], python_type):
            return kind
    return f"{type(keys[0]).__name__} values"


def _concatenate_exactly(arrays: list[Keys], argument_name: str) -> Keys:
    """Concatenate keys of one kind, in a dtype that holds all of them without rounding."""
    kind = _get_label_kind(arrays[0])
    if len({keys.dtype for keys in arrays}) == 1:
        return np.concatenate(arrays)
    if kind in ("dates", "durations"):
        arrays = [convert_time_objects(keys, _LABEL_KINDS[kind][0]) for keys in arrays]
        dtype = np.result_type(*arrays)
        try:
            if all((keys.astype(dtype).astype(keys.dtype) == keys).all() for keys in arrays):
                return np.concatenate(arrays, dtype=dtype)
        except OverflowError:
            pass
        raise ValueError(
            f"{argument_name} holds {kind} outside the range of {dtype}, which another batch "
            "uses. Give it the same unit in every batch."
        )
    if kind == "numbers" and all(
        keys.dtype != object
        and -_MAX_EXACT_INTEGER < keys.min().item() <= keys.max().item() < _MAX_EXACT_INTEGER
        for keys in arrays
    ):
        return np.concatenate(arrays)
    return np.concatenate([keys.astype(object) for keys in arrays])  # Python compares exactly


def convert_time_objects(keys: Keys, dtype_kind: str) -> Keys:
    """Convert Python and pandas dates or durations to datetime64 in UTC, or to timedelta64."""
    if keys.dtype != object:
        return keys

    def convert(key: Any) -> Any:
        if getattr(key, "tzinfo", None) is not None:
            key = key.astimezone(datetime.UTC).replace(tzinfo=None)
        return getattr(key, "asm8", key)  # NumPy would truncate pandas' nanoseconds

    return np.array([convert(key) for key in keys], f"{dtype_kind}8")
