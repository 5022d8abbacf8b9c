"""The one encoder for labels: categorical regressors, clusters, groups and folds."""

import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.types import BoolArray, Int64Array
from gramfit.inputs.arrays import convert_to_vector, is_null
from gramfit.inputs.dataset import Labels
from gramfit.inputs.encoder import Encoder
from gramfit.inputs.frames import wrap_series
from gramfit.inputs.frames.protocol import ColumnKind, Series

_MAX_RANGE_PER_ROW = 4  # integers within this range are encoded by a lookup table, with no sort
_MAX_PYTHON_ROW_COUNT = 1000  # up to here, a dict encodes text faster than a library call


def read_labels(values: Any, argument: str, encoder: Encoder | None = None) -> Labels:
    """Return the sorted distinct labels of `values`, and the int32 code of each row.

    The code is -1 for None, NaN, NaT, null and blank text. Text is normalized unless its type is
    categorical. Dates are datetime64, in UTC if they have a time zone. `argument` names `values`
    in errors. The default `encoder` uses one thread.
    """
    series, encoder = wrap_series(values), encoder or Encoder.create()
    if series is None:
        labels = normalize_labels(
            _encode_array(convert_to_vector(values, argument, "label"), argument, encoder)
        )
    else:
        labels = encode_series(series, argument, encoder=encoder)
        if series.kind is ColumnKind.CATEGORY:
            used = np.flatnonzero(compute_used_mask(labels.codes, len(labels.keys)))
            labels = _select_keys(labels, used[argsort_keys(labels.keys[used], argument)])
    return Labels(labels.keys, labels.codes.astype(np.int32, copy=False))


def encode_series(
    series: Series, subject: str, *, normalizes: bool = True, encoder: Encoder | None = None
) -> Labels:
    """Return the labels of a column. The keys are sorted and used, unless it is a CATEGORY."""
    if series.kind is ColumnKind.CATEGORY:
        labels = series.factorize()
        assert labels is not None
        return labels
    encoder = encoder or Encoder.create()
    if series.kind is ColumnKind.TEXT:
        labels = _encode_text(series, subject, encoder)
    else:
        chunks = series.get_chunks()
        values = chunks[0] if len(chunks) == 1 else series.to_numpy()
        labels = _restore_nulls(_encode_array(values, subject, encoder), series)
    return normalize_labels(labels) if normalizes else labels


def is_normalized(texts: Sequence[str]) -> bool:
    """Return whether no text is blank, and `normalize_text` would change none."""
    joined = "\n".join(texts)
    if not all(texts) or not unicodedata.is_normalized("NFC", joined):
        return False
    return "\n".join(map(str.strip, texts)) == joined


def normalize_text[T](key: T) -> T | str:
    """Return text without surrounding white space, in Unicode NFC. Other keys are unchanged."""
    return unicodedata.normalize("NFC", key.strip()) if isinstance(key, str) else key


def normalize_labels(labels: Labels) -> Labels:
    """Merge the keys that are equal after `normalize_text`, and make blank ones missing."""
    if labels.keys.dtype.kind not in "OUT":
        return labels
    keys = labels.keys.tolist()
    if set(map(type, keys)) == {str} and is_normalized(keys):
        return labels
    normalized = list(map(normalize_text, keys))
    if normalized == keys and "" not in keys:
        return labels
    merged = _encode_objects(normalized, "labels", _is_null_or_blank)
    codes = np.append(merged.codes, np.int32(-1))[labels.codes]
    return Labels(merged.keys if labels.keys.dtype == object else merged.keys.astype(str), codes)


def get_time_zone(values: Any) -> str | None:
    """Return the name of the time zone of a column of timestamps, if it has one."""
    series = wrap_series(values)
    return None if series is None else series.time_zone


def compute_used_mask(codes: NDArray[np.signedinteger], key_count: int) -> BoolArray:
    """Return which keys occur in `codes`."""
    used_mask = np.zeros(key_count + 1, bool)
    used_mask[codes] = True
    return used_mask[:-1]


def remap_codes(
    codes: NDArray[np.signedinteger], order: Int64Array, key_count: int
) -> NDArray[np.int32]:
    """Convert codes into keys to codes into keys[order]. Other keys become -1."""
    table = np.full(key_count + 1, -1, np.int32)
    table[order] = np.arange(len(order))
    return table[codes]  # `take` would first copy narrow codes to int64


def argsort_keys(keys: NDArray[Any], subject: str) -> Int64Array:
    """Return the indices that sort `keys`, or raise a TypeError if their types are mixed."""
    if keys.dtype != object:
        return np.argsort(keys)
    items = keys.tolist()
    try:
        return np.array(sorted(range(len(items)), key=items.__getitem__), np.int64)
    except TypeError:
        raise _make_unsortable_error(items, subject) from None


def sort_keys(keys: Sequence[Any], subject: str) -> list[Any]:
    """Return `keys` in ascending order, or raise a TypeError if their types are mixed."""
    try:
        return sorted(keys)
    except TypeError:
        raise _make_unsortable_error(keys, subject) from None


def _make_unsortable_error(keys: Sequence[Any], subject: str) -> TypeError:
    type_names = " and ".join(sorted({type(key).__name__ for key in keys}))
    return TypeError(
        f"{subject} holds labels of type {type_names}, which cannot be sorted. Convert them all to "
        "one type, such as text."
    )


def _select_keys(labels: Labels, order: Int64Array) -> Labels:
    """Return the labels with the keys at the indices `order`."""
    keys, codes, _ = labels
    if np.array_equal(order, np.arange(len(keys))):
        return Labels(keys, codes)
    return Labels(keys[order], remap_codes(codes, order, len(keys)))


def _encode_text(series: Series, subject: str, encoder: Encoder) -> Labels:
    """Return the labels of a TEXT column, with blank text as a key."""
    compiled, threads = encoder
    storage = None if compiled is None else series.get_storage()
    if compiled and storage is not None and (encoded := compiled.encode_text(storage, threads)):
        return Labels(*encoded[:2])
    if len(series) > _MAX_PYTHON_ROW_COUNT and (labels := series.factorize()):
        keys = np.fromiter(map(str.__str__, labels.keys), object)
        return _select_keys(labels._replace(keys=keys), argsort_keys(keys, subject))
    values = series.to_numpy()
    if compiled and values.dtype.kind == "U":
        keys, codes = compiled.encode_array(values, threads)
        return _restore_nulls(Labels(keys.astype(object), codes), series)
    keys, codes, _ = _encode_objects(values.tolist(), subject, is_null)
    # Subclasses of str, such as NumPy's, become str.
    return _restore_nulls(Labels(np.fromiter(map(str.__str__, keys), object), codes), series)


def _encode_array(values: NDArray[Any], subject: str, encoder: Encoder) -> Labels:
    """Return labels whose keys are sorted and all used. Blank text may be a key."""
    kind = values.dtype.kind
    missing_mask = np.ma.getmaskarray(values) if np.ma.is_masked(values) else None
    values = np.asarray(values)
    if kind in "fmM":
        missing_mask = np.isnan(values) if missing_mask is None else missing_mask | np.isnan(values)
    if missing_mask is not None and missing_mask.any():
        return _insert_missing(_encode_array(values[~missing_mask], subject, encoder), missing_mask)
    if labels := _encode_compiled(values, encoder):
        return labels
    if kind in "OSUT":
        keys, codes, _ = _encode_objects(values.tolist(), subject, _is_null_or_blank)
        return Labels(keys.astype(values.dtype, copy=False), codes)
    if kind not in "biufmM":
        raise TypeError(
            f"{subject} has dtype {values.dtype}. Use numbers, text or dates as labels."
        )
    if not len(values):
        return Labels(values, np.empty(0, np.int32))
    if (values[1:] >= values[:-1]).all():
        starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
        lengths = np.diff(starts, append=len(values))
        return Labels(values[starts], np.repeat(np.arange(len(starts), dtype=np.int32), lengths))
    if kind in "iu":
        minimum, maximum = int(values.min()), int(values.max())
        size = maximum - minimum + 1
        if size <= _MAX_RANGE_PER_ROW * len(values) and maximum < 2**63:
            offsets = values.astype(np.int64, copy=False)
            offsets = offsets - minimum if minimum else offsets
            used = np.flatnonzero(compute_used_mask(offsets, size))
            return Labels((used + minimum).astype(values.dtype), remap_codes(offsets, used, size))
    return Labels(*np.unique(values, return_inverse=True))


def _encode_compiled(values: NDArray[Any], encoder: Encoder) -> Labels | None:
    """Return None if there is no compiled encoder for `values`, which hold no NaN or NaT."""
    (compiled, threads), kind = encoder, values.dtype.kind
    if compiled is not None and kind == "O":
        encoded = compiled.encode_text(values, threads)
        return encoded and Labels(*encoded[:2])
    is_padded = kind == "f" and values.dtype.itemsize > 8
    if compiled is None or kind not in "biufmMSU" or is_padded:
        return None
    keys, codes = compiled.encode_array(values, threads)
    if kind == "f" and np.count_nonzero(keys == 0) > 1:  # the bytes of 0.0 and -0.0 differ
        keys, codes = compiled.encode_array(values + 0, threads)
    return Labels(keys, codes)


def _encode_objects(
    values: list[Any], subject: str, is_missing: Callable[[object], bool]
) -> Labels:
    try:
        code_by_key = dict.fromkeys(values, -1)
    except TypeError as error:
        raise TypeError(f"{subject} holds a value that cannot be a label: {error}.") from None
    keys = np.fromiter((key for key in code_by_key if not is_missing(key)), object)
    keys = keys[argsort_keys(keys, subject)]
    code_by_key.update(zip(keys, range(len(keys)), strict=True))
    return Labels(keys, np.fromiter(map(code_by_key.__getitem__, values), np.int32, len(values)))


def _is_null_or_blank(key: object) -> bool:
    return not key.strip() if isinstance(key, str) else is_null(key)


def _restore_nulls(labels: Labels, series: Series) -> Labels:
    """Return the `labels` of `series.to_numpy()` with a code for every row of `series`."""
    is_complete = len(labels.codes) == len(series)
    return labels if is_complete else _insert_missing(labels, series.compute_null_mask())


def _insert_missing(labels: Labels, missing_mask: BoolArray) -> Labels:
    codes = np.full(len(missing_mask), -1, np.int32)
    codes[~missing_mask] = labels.codes
    return Labels(labels.keys, codes)
