"""The argument `absorb`, and the encoding of an effect's labels as levels.

Each column of each effect is one entry of `ColumnRoles.labels`. Its key, such as "absorb='firm'" or
"absorb=('state', 'year')[1]", is the column's name in errors and identifies its effect.
"""

import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any
lazy from ast import literal_eval

import numpy as np
from numpy.typing import NDArray

from gramfit.core.effects import EffectLevels
from gramfit.core.types import Int32Array, Int64Array
from gramfit.inputs.dataset import Labels
from gramfit.inputs.frames import wrap_frame, wrap_series
from gramfit.inputs.key_alignment import align_keys
from gramfit.inputs.labels import argsort_keys, compute_used_mask, remap_codes
from gramfit.inputs.lazy import is_lazy_collection

type EffectColumns = tuple[str, ...]

_PREFIX = "absorb="
_MAX_NAME_COUNT = 32
_MAX_TABLE_ENTRIES_PER_ROW = 4


def make_effect_labels(absorb: Any, known: Sequence[str] = ()) -> dict[str, Any]:
    """Return the entries of `ColumnRoles.labels` for the argument `absorb`.

    Args:
        absorb: None, one effect, a list of effects, or a dict from names to arrays of labels. An
            effect is a column name, an array of labels, or a tuple of column names in a list.
        known: The columns of a fit's effects. They name the arrays of labels, in order.
    """
    if absorb is None:
        return {}
    named = _list_named_effects(absorb, known)
    labels: dict[str, Any] = {}
    for index, (name, value) in enumerate(named):
        values = tuple(value) if not known and _is_name_list(value) else (value,)
        are_names = _is_name_list(values)
        if name is not None:
            if are_names and not known and values != (name,):
                raise ValueError(
                    f"absorb[{name!r}] must be an array of labels. Pass column names in a list."
                )
            columns: EffectColumns = (name,)
        elif are_names:
            columns = tuple(map(str, values))
        elif len(named) == len(known):
            columns = (known[index],)
        else:
            name = series.name if (series := wrap_series(value)) is not None else None
            is_usable = name and get_label_names((name,))[0] not in labels
            columns = (name if name and is_usable else f"effect{index}",)
        label_names = get_label_names(columns)
        if label_names[0] in labels:
            raise ValueError(f"absorb lists {':'.join(columns)!r} twice. Remove one.")
        labels |= zip(label_names, values, strict=True)
    return labels


def get_label_names(columns: EffectColumns) -> list[str]:
    """Return the keys in `Dataset.labels` of the `columns` of one effect."""
    if len(columns) == 1:
        return [f"{_PREFIX}{str(columns[0])!r}"]
    return [f"{_PREFIX}{tuple(map(str, columns))!r}[{index}]" for index in range(len(columns))]


def list_effects(label_names: Iterable[str]) -> list[EffectColumns]:
    """Return the columns of each effect that has entries among `label_names`."""
    texts = [name.removeprefix(_PREFIX) for name in label_names if name.startswith(_PREFIX)]
    return [
        literal_eval(text.removesuffix("[0]")) if text[0] == "(" else (literal_eval(text),)
        for text in texts
        if text[0] != "(" or text.endswith("[0]")
    ]


def select_labels(labels: Mapping[str, Labels], columns: EffectColumns) -> list[Labels]:
    return [labels[name] for name in get_label_names(columns)]


def encode_levels(
    columns: EffectColumns, labels: Sequence[Labels]
) -> tuple[EffectLevels, Int32Array]:
    """Return the levels of the rows with these `labels`, and each row's code: -1 if missing."""
    keys = tuple(column.keys for column in labels)
    if len(labels) == 1:
        return EffectLevels(columns, keys), labels[0].codes.astype(np.int32, copy=False)
    shape = tuple(map(len, keys))
    if (size := math.prod(shape)) >= 2**63:
        raise ValueError(
            f"The columns of the effect {':'.join(columns)!r} have more than 2**63 possible "
            "combinations. Combine them into one column of labels."
        )
    indices = _ravel_codes([column.codes for column in labels], shape)
    if size <= _MAX_TABLE_ENTRIES_PER_ROW * len(indices):
        combinations = np.flatnonzero(compute_used_mask(indices, size))
        codes = remap_codes(indices, combinations, size)
    else:
        combinations, inverse = np.unique(indices, return_inverse=True)
        codes = inverse.astype(np.int32)
        if len(combinations) and combinations[0] < 0:
            combinations, codes = combinations[1:], codes - 1
    return EffectLevels(columns, keys, combinations), codes.astype(np.int32)


def merge_levels(parts: Sequence[EffectLevels]) -> tuple[EffectLevels, list[Int32Array]]:
    """Return the union of `parts`, and for each part the indices of its levels in the union."""
    columns, labels = parts[0].columns, []
    key_indices = [part.compute_key_indices() for part in parts]
    for position, column in enumerate(columns):
        subject = f"Column {column!r}"
        keys, indices = align_keys([part.keys[position] for part in parts], subject)
        order = argsort_keys(keys, subject)
        codes = [new[old[position]] for new, old in zip(indices, key_indices, strict=True)]
        labels.append(Labels(keys[order], remap_codes(np.concatenate(codes), order, len(keys))))
    levels, level_codes = encode_levels(columns, labels)
    return levels, np.split(level_codes, np.cumsum([len(part) for part in parts[:-1]], dtype=int))


def find_levels(levels: EffectLevels, labels: Sequence[Labels]) -> Int32Array:
    """Return the index in `levels` of each row with these `labels`: -1 if missing or unseen."""
    codes = [
        np.append(_find_keys(levels, position, column.keys), -1).take(column.codes)
        for position, column in enumerate(labels)
    ]
    if levels.combinations is None:
        return codes[0].astype(np.int32)
    return _search_sorted(levels.combinations, _ravel_codes(codes, levels.shape)).astype(np.int32)


def _find_keys(levels: EffectLevels, position: int, keys: NDArray[Any]) -> Int64Array:
    """Return the index of each of `keys` in the column at `position` of `levels`, or -1."""
    known = levels.keys[position]
    if not len(keys) or (known.dtype == keys.dtype and keys.dtype != object):
        return _search_sorted(known, keys)
    is_text = isinstance(known[0], str) and isinstance(keys[0], str)
    if is_text or (known.dtype.kind in "biuf" and keys.dtype.kind in "biuf"):
        index_by_key = levels.index_by_key[position]
        return np.array([index_by_key.get(key, -1) for key in keys.tolist()], np.int64)
    try:
        union, (known_indices, indices) = align_keys([known, keys], "absorb")
    except ValueError:  # labels of different kinds never match
        return np.full(len(keys), -1)
    return remap_codes(indices, known_indices, len(union)).astype(np.int64)


def _search_sorted(known: NDArray[Any], values: NDArray[Any]) -> Int64Array:
    if not len(values):
        return np.zeros(0, np.int64)
    indices = np.searchsorted(known, values).clip(max=len(known) - 1)
    return np.where(known[indices] == values, indices, -1)


def _ravel_codes(codes: Sequence[NDArray[np.signedinteger]], shape: tuple[int, ...]) -> Int64Array:
    """Return the flat index of each row's `codes`, or -1 if one of them is negative."""
    indices, is_missing = np.zeros(len(codes[0]), np.int64), np.zeros(len(codes[0]), bool)
    for column, count in zip(codes, shape, strict=True):
        indices = indices * count + column
        is_missing |= column < 0
    indices[is_missing] = -1
    return indices


def _is_name_list(value: Any) -> bool:
    """Labels without a repetition would all be singletons, so a few distinct values are names."""
    if not isinstance(value, list | tuple) or not 0 < len(value) <= _MAX_NAME_COUNT:
        return False
    return all(type(item) in (str, np.str_, int) for item in value) and len(set(value)) == len(
        value
    )


def _list_named_effects(absorb: Any, known: Sequence[str]) -> list[tuple[str | None, Any]]:
    if isinstance(absorb, Mapping):
        return [(str(name), value) for name, value in absorb.items()]
    if isinstance(absorb, list | tuple):
        item_types = set(map(type, absorb))
        has_arrays = any(
            issubclass(t, Sized) and not issubclass(t, str | bytes) for t in item_types
        )
        are_names = _is_name_list(absorb) and (not known or set(absorb) <= set(known))
        if has_arrays or are_names or not (absorb or known):
            return [(None, value) for value in absorb]
    elif isinstance(absorb, np.ndarray) and absorb.ndim == 2:
        return [(None, column) for column in absorb.T]
    elif not is_lazy_collection(absorb) and (frame := wrap_frame(absorb)) is not None:
        return [(name, frame.get_native(name)) for name in frame.names]
    return [(None, absorb)]
