"""Text and categorical columns: one integer code for each row."""

import datetime
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.errors import InvalidValueError
from gramfit.core.level_codes import LevelCodes
from gramfit.core.types import BoolArray
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.dataset import Labels
from gramfit.inputs.key_alignment import convert_time_objects
from gramfit.inputs.labels import argsort_keys, compute_used_mask, normalize_text
from gramfit.inputs.levels import check_level_count, check_levels, check_text_cells
from gramfit.inputs.schema import FrameColumn, Level, format_list

UNSEEN_CHOICES = ("raise", "nan", "baseline")
UNSEEN_HINT = 'predict and interval also take unseen="nan" or unseen="baseline".'
_MIN_LEVELS_PER_KEY = 8  # from here on, a binary search for each key is faster than a dict


class CategoricalColumn(CodedColumns):
    """The dummies of a column of labels. Its codes stay as the library encoded them."""

    def __init__(
        self, labels: Labels, column: FrameColumn, active_mask: BoolArray | None = None
    ) -> None:
        """Raise an InvalidValueError if an active row has none of the levels of `column`."""
        level_codes = match_levels(labels, column)
        if (unseen_mask := find_unseen_rows(level_codes, active_mask)) is not None:
            row = int(unseen_mask.argmax())
            (key,) = _convert_to_levels(labels.keys[labels.codes[row : row + 1]])
            remedy = (
                f"The fit knows {format_list(column.levels or ())}. Use one of those, leave the "
                f"row out, or fit again on data with this level. {UNSEEN_HINT}"
            )
            problem = f"X has the unseen level {key!r}"
            raise InvalidValueError(problem, remedy, "X", row, column.name)
        super().__init__(level_codes, column.baseline)


def match_levels(labels: Labels, column: FrameColumn) -> LevelCodes:
    """Return the index in `column.levels` of each row's label. It is -1 for an unseen label."""
    levels, keys = column.levels or (), _convert_to_levels(labels.keys)
    if keys == levels:
        return LevelCodes(labels.codes, len(levels))
    if (indices := search_levels(levels, keys)) is not None:
        return LevelCodes(labels.codes, len(levels), indices)
    index_by_level = dict(zip(levels, range(len(levels)), strict=True))
    indices = np.fromiter(map(index_by_level.get, keys, repeat(-1)), np.int32, len(keys))
    if indices.min(initial=0) < 0:
        # An exact match comes first: the levels of a categorical type or of a saved fit may differ
        # only in white space, and one instant has a different text in each time zone.
        is_date = isinstance(labels.keys[0], datetime.date | np.datetime64)
        normalize: Callable[[Level], object] = _parse_instant if is_date else normalize_text
        normalized = dict(zip(map(normalize, levels), range(len(levels)), strict=True))
        normalized.update(index_by_level.items())
        for code in np.flatnonzero(indices < 0).tolist():
            key = keys[code]
            indices[code] = normalized.get(key, normalized.get(normalize(key), -1))
    return LevelCodes(labels.codes, len(levels), indices)


def search_levels(levels: Sequence[Any], keys: Sequence[Any]) -> NDArray[np.int32] | None:
    """Return the index in `levels` of each of a few `keys`, without a pass over `levels`.

    None if `keys` are many or a binary search misses one, as it may if `levels` are not sorted.
    """
    if len(keys) * _MIN_LEVELS_PER_KEY > len(levels):
        return None
    try:
        indices = [bisect_left(levels, key, hi=len(levels) - 1) for key in keys]
    except TypeError:  # text beside numbers
        return None
    is_found = [levels[index] for index in indices] == list(keys)
    return np.array(indices, np.int32) if is_found else None


def find_unseen_rows(codes: LevelCodes, active_mask: BoolArray | None) -> BoolArray | None:
    """Return the active rows that have a label but no level, or None if there is no such row."""
    if codes.level_by_code is None or codes.level_by_code.min(initial=0) >= 0:
        return None
    is_unseen = np.append(codes.level_by_code < 0, False)[codes.codes]
    is_unseen &= True if active_mask is None else active_mask
    return is_unseen if is_unseen.any() else None


def replace_unseen_labels(labels: Labels, column: FrameColumn) -> Labels:
    """Return `labels` with the first level of `column` in place of each key that is no level."""
    indices = match_levels(labels, column).level_by_code
    if indices is None or not column.levels:
        return labels
    keys = map(column.levels.__getitem__, np.maximum(indices, 0).tolist())
    return Labels(np.fromiter(keys, object, len(indices)), labels.codes)


def infer_levels(
    name: str, labels: Labels, is_text: bool, active_mask: BoolArray | None, is_batch: bool
) -> FrameColumn:
    """Return the column `name` with the levels of its active rows.

    `labels` come from `encode_series`. For a batch, `check_levels` is left to the caller that has
    seen all the rows.
    """
    if is_text:
        check_text_cells(labels, name, is_batch)
    keys, codes = labels.keys, labels.codes if active_mask is None else labels.codes[active_mask]
    if is_text and active_mask is None:  # the keys of text are sorted and all used
        column = FrameColumn(name, tuple(keys.tolist()))
    else:
        used = np.flatnonzero(compute_used_mask(codes, len(keys)))
        check_level_count(name, len(used))
        if not labels.declared and not is_text:
            used = used[argsort_keys(keys[used], f"Column {name!r}")]
        declared = None if is_text else _convert_to_levels(keys) if labels.declared else ()
        column = FrameColumn(name, _convert_to_levels(keys[used]), declared=declared)
    if is_batch:
        check_level_count(name, len(column.levels or ()))
    else:
        check_levels(column, len(codes))
    return column


def mask_blank_labels(labels: Labels, column: FrameColumn) -> Labels:
    """Return `labels` with blank text as missing, unless it is a level of `column`."""
    for code, key in enumerate(labels.keys.tolist() if labels.keys.dtype.kind in "OU" else ()):
        if isinstance(key, str) and not key.strip() and key not in (column.levels or ()):
            labels = labels._replace(codes=np.where(labels.codes == code, -1, labels.codes))
    return labels


def _parse_instant(level: Level) -> Level | datetime.datetime:
    """Return the instant that `level` spells, in UTC if it has no offset; or else `level`."""
    try:
        instant = datetime.datetime.fromisoformat(str(level))
    except ValueError:
        return level
    return instant.replace(tzinfo=instant.tzinfo or datetime.UTC)


def _convert_to_levels(keys: NDArray[Any]) -> tuple[Level, ...]:
    """Return `keys` as values that JSON can hold. Intervals, dates and the like become text."""
    if keys.dtype == object and len(keys):
        if all(isinstance(key, datetime.datetime) and key.tzinfo is None for key in keys):
            keys = convert_time_objects(keys, "M")
        elif all(isinstance(key, datetime.timedelta) for key in keys):
            keys = convert_time_objects(keys, "m")
    if keys.dtype.kind == "M":
        return tuple(np.datetime_as_string(keys, unit="auto").tolist())
    if keys.dtype.kind == "m":
        return tuple(f"{seconds!r}s" for seconds in (keys / np.timedelta64(1, "s")).tolist())
    items = keys.tolist()
    if keys.dtype.kind in "biuU" or set(map(type, items)) <= {str, int, bool}:
        return tuple(items)
    scalars = (key.item() if isinstance(key, np.generic) else key for key in items)
    return tuple(
        key if type(key) in (str, int, bool) or (type(key) is float and np.isfinite(key))
        else str(key)
        for key in scalars
    )  # fmt: skip
