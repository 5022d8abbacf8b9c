"""From one key per row to the row indices of each group."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.types import BoolArray, Int64Array
from gramfit.inputs.frames import wrap_frame
from gramfit.inputs.key_alignment import align_keys
from gramfit.inputs.labels import read_labels
from gramfit.inputs.libraries import is_instance
from gramfit.inputs.schema import check_distinct


class Groups(NamedTuple):
    """Group g has the key keys[g], and count[g] rows from first[g] in `order`."""

    keys: NDArray[Any]
    first: Int64Array
    count: Int64Array  # type: ignore[assignment]  # hides tuple.count
    order: Int64Array | None  # None if the rows of each group are contiguous
    unlabeled_rows: Int64Array  # the rows whose key is missing

    def get_segments(self, indices: Int64Array) -> tuple[Int64Array | None, Int64Array, Int64Array]:
        return self.order, self.first[indices], self.count[indices]


def get_key_columns(groups: Any, X: Any) -> dict[str, Any]:
    """Return the key columns by name. Each is its values, or its name in the frame X."""
    if groups is None:
        raise TypeError("groups must have one key for each row, or name columns, but it is None.")
    if is_instance(groups, "pandas", "MultiIndex"):
        groups = [groups.get_level_values(level) for level in range(groups.nlevels)]
    key_frame = wrap_frame(groups)
    if key_frame is not None and key_frame.names:
        check_distinct(key_frame.names)
        return {name: key_frame.get_native(name) for name in key_frame.names}
    if isinstance(groups, np.ndarray) and groups.ndim == 2 and groups.shape[1]:
        groups = list(groups.T)
    if isinstance(groups, list) and groups and all(map(_is_column, groups)):
        names = [_get_name(column, f"key{index}") for index, column in enumerate(groups)]
        check_distinct(names)
        return dict(zip(names, groups, strict=True))
    if isinstance(groups, list | tuple) and groups and all(isinstance(g, str) for g in groups):
        frame = wrap_frame(X)
        if frame is not None and len(groups) < len(frame.names):
            all_are_columns = all(name in frame.names for name in groups)
            if all_are_columns or len(groups) != frame.n_rows:
                check_distinct(groups)
                return {name: name for name in groups}
    return {groups if isinstance(groups, str) else _get_name(groups, "key"): groups}


def get_key_arguments(columns: Mapping[str, Any]) -> dict[str, str]:
    """Return for each key column the name by which errors refer to it."""
    return {name: f"groups[{name!r}]" if len(columns) > 1 else "groups" for name in columns}


def find_key_indices(
    keys: NDArray[Any], columns: Mapping[str, Any]
) -> tuple[Int64Array, BoolArray]:
    """Return the index in `keys` of each row's key, or -1, and whether that key is missing.

    `keys` are from `find_groups`, and `columns` are in the order of their fields.
    """
    fields = (
        [keys[name] for name in keys.dtype.names]
        if len(columns) > 1 and keys.dtype.names
        else [keys]
    )
    joint, missing_masks = np.empty(0, np.int64), []
    for field, (name, values) in zip(fields, columns.items(), strict=True):
        argument = get_key_arguments(columns)[name]
        new_keys, codes, _ = read_labels(values, argument)
        try:
            distinct, (known, new) = align_keys([field, new_keys], argument)
        except ValueError:
            raise ValueError(
                f"{argument} has keys such as {new_keys[0]!r}, which cannot be matched with those "
                f"of the fits, such as {field[0]!r}. Convert them to the same type."
            ) from None
        # The codes of `keys` come first. Encoding after each column keeps them within int64.
        combined = np.concatenate([known, np.append(new, len(distinct))[codes]])
        if len(joint):
            pairs = joint * (len(distinct) + 1) + combined
            combined = read_labels(pairs, "groups").codes.astype(np.int64)
        joint = combined
        missing_masks.append(codes < 0)
    index_by_code = np.full(joint.max() + 1, -1)
    index_by_code[joint[: len(keys)]] = np.arange(len(keys))
    return index_by_code[joint[len(keys) :]], np.logical_or.reduce(missing_masks)


def _is_column(value: Any) -> bool:
    return len(getattr(value, "shape", ())) == 1


def _get_name(column: Any, default: str) -> str:
    name = getattr(column, "name", None)
    return name if name and isinstance(name, str) else default


def find_groups(
    columns: Mapping[str, Any],
    sort_rows: Callable[[NDArray[np.int32], int], tuple[Int64Array, Int64Array]],
) -> Groups:
    """Group the rows with the kernel `sort_rows`. Keys of several `columns` are records."""
    values = next(iter(columns.values()))
    if len(columns) > 1:
        keys, codes = _combine_labels(columns)
    else:
        if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biufmMSU":
            groups = _find_contiguous_groups(values)
            if groups is not None:
                return groups
        keys, codes, _ = read_labels(values, "groups")
    unlabeled_rows = np.flatnonzero(codes < 0) if codes.min() < 0 else np.empty(0, np.int64)
    groups = None if len(unlabeled_rows) else _find_contiguous_groups(codes)
    if groups is not None:
        return groups._replace(keys=keys)
    order, count = sort_rows(codes.astype(np.int32, copy=False), len(keys))
    return Groups(keys, np.cumsum(count) - count, count, order, unlabeled_rows)


def _find_contiguous_groups(values: NDArray[Any]) -> Groups | None:
    """Encode only the first row of each group, or return None if a group is not contiguous."""
    changes = values[1:] != values[:-1]
    if np.count_nonzero(changes) > len(values) // 2:
        return None
    starts = np.append(0, np.flatnonzero(changes) + 1)
    keys, codes, _ = read_labels(values[starts], "groups")
    if len(keys) < len(starts):
        return None
    first, count = np.empty((2, len(keys)), np.int64)
    first[codes], count[codes] = starts, np.diff(starts, append=len(values))
    return Groups(keys, first, count, None, np.empty(0, np.int64))


def _combine_labels(columns: Mapping[str, Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    labels = [read_labels(values, f"groups[{name!r}]")[:2] for name, values in columns.items()]
    labeled_rows = np.flatnonzero(np.logical_and.reduce([codes >= 0 for _, codes in labels]))
    # Encoding after each column keeps the product of the key counts within int64.
    joint = labels[0][1][labeled_rows]
    for keys, codes in labels[1:]:
        pairs = joint.astype(np.int64) * len(keys) + codes[labeled_rows]
        distinct, joint, _ = read_labels(pairs, "groups")
    representative = np.empty(len(distinct), np.int64)
    representative[joint] = labeled_rows
    fields = [(name, keys.dtype) for name, (keys, _) in zip(columns, labels, strict=True)]
    records = np.empty(
        len(representative), [(n, object if t.kind == "T" else t) for n, t in fields]
    )
    for name, (keys, codes) in zip(columns, labels, strict=True):
        records[name] = keys[codes[representative]]
    codes = np.full(len(labels[0][1]), -1)
    codes[labeled_rows] = joint
    return records, codes
