"""NumPy arrays, and whatever converts to one."""

import math
import numbers
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.errors import InvalidTypeError
from gramfit.core.row_block import KERNEL_DTYPES
from gramfit.core.types import BoolArray
from gramfit.inputs.column_block import ColumnBlock

_INT64_MAX = 2**63 - 1
_MAX_EXACT_INTEGER = np.float64(2**53)
_EPSILON_BY_ITEMSIZE = {2: 2.0**-10, 4: 2.0**-23}  # wider floats are read as float64
_MIN_RANGE_IN_ULPS = 2**20  # rounding to float64 must leave 6 digits of a column's range


class ArrayColumns(ColumnBlock):
    """The columns of a 2-D array of real numbers, with an optional mask of missing entries."""

    def __init__(
        self,
        values: NDArray[Any],
        mask: BoolArray | None = None,
        storage_epsilon: float | None = None,
    ) -> None:
        self.values, self.mask, self.shape, dtype = values, mask, values.shape, values.dtype
        self._is_kernel_input = dtype in KERNEL_DTYPES and values.flags.aligned
        self.in_place = mask is None and self._is_kernel_input
        if storage_epsilon is not None:
            self.storage_epsilon = storage_epsilon
        elif dtype.kind == "f":
            self.storage_epsilon = _EPSILON_BY_ITEMSIZE.get(dtype.itemsize, sys.float_info.epsilon)

    def read(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        values = self.values[rows]
        if not self._is_kernel_input:
            is_narrow_float = values.dtype.kind == "f" and values.dtype.itemsize <= 4
            dtype: type = np.float32 if is_narrow_float else np.float64
            if values.dtype.kind in "iu" and values.dtype.itemsize == 8:  # keep all 64 bits
                dtype = np.int64 if values.max(initial=0) <= _INT64_MAX else np.uint64
            with np.errstate(over="ignore"):
                values = values.astype(dtype)
        return values, None if self.mask is None else self.mask[rows]


def read_array(value: Any, argument: str) -> tuple[ArrayColumns, bool]:
    """Return `value` as columns, and whether it was 1-D. `argument` names it in errors."""
    try:
        values = np.ma.array(value) if _has_masked_rows(value) else np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{argument} is not a rectangular table of numbers: {error}") from None
    if values.ndim not in (1, 2):
        actual = f"shape {values.shape}" if values.ndim else f"a single {type(value).__name__}"
        raise ValueError(f"{argument} must have 1 or 2 dimensions, but it is {actual}.")
    is_vector = values.ndim == 1
    if is_vector:
        values = values[:, None]
    mask = None
    if type(values) is not np.ndarray:
        mask = np.ma.getmaskarray(values) if np.ma.is_masked(values) else None
        values = np.asarray(values)
    if values.dtype == object:
        return convert_objects(values, mask, argument), is_vector
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{argument} {_describe_unusable_dtype(values.dtype)}")
    return ArrayColumns(values, mask), is_vector


def convert_to_vector(values: Any, subject: str, noun: str) -> NDArray[Any]:
    """Return `values` as a 1-D array with the type of every entry intact. `noun` names one."""
    is_sequence = isinstance(values, list | tuple)
    if is_sequence and any(issubclass(t, str | tuple) for t in set(map(type, values))):
        return np.fromiter(values, object, len(values))  # NumPy would turn 1 and NaN into text
    try:
        vector = np.asanyarray(values)
    except ValueError:
        raise ValueError(f"{subject} must have one {noun} for each row, not a list.") from None
    if is_sequence and vector.dtype.kind == "f" and (abs(vector) >= _MAX_EXACT_INTEGER).any():
        vector = np.array(values, object)  # or large integers would be rounded
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        actual = f"it has shape {vector.shape}" if vector.ndim else f"it is {values!r}"
        raise ValueError(f"{subject} must have one {noun} for each row, but {actual}.")
    return vector


def _has_masked_rows(value: Any) -> bool:
    if not isinstance(value, list | tuple) or "numpy.ma" not in sys.modules:
        return False
    return any(issubclass(row_type, np.ma.MaskedArray) for row_type in set(map(type, value)))


def _describe_unusable_dtype(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "c":
        return "holds complex numbers. Only real numbers can be fitted."
    if dtype.kind in "SUT":
        return "holds text. Convert it to numbers, or pass a data frame to get dummies."
    if dtype.kind in "mM":
        return "holds dates or durations. Convert them to numbers, such as days."
    return f"has dtype {dtype}, but it must hold real numbers."


def is_null(value: object) -> bool:
    """Return whether `value` is None, NaN, NaT or pandas' NA."""
    return value is None or value is _get_pandas_na() or bool(value != value)


def _get_pandas_na() -> object:
    return getattr(sys.modules.get("pandas"), "NA", None)


def convert_objects(
    values: NDArray[np.object_], mask: BoolArray | None, argument: str, name: str | None = None
) -> ArrayColumns:
    """Return 2-D Python objects as numbers. None is a missing value, and text is never parsed.

    `name` is that of the frame's column, if `values` is one.
    """
    if mask is not None:
        values = np.where(mask, 0, values)
    types, null_types = set(map(type, values.flat)), {type(None), type(_get_pandas_na())}
    if invalid_types := {t for t in types - null_types if not _is_real_type(t)}:
        (row, column), cell = next(e for e in np.ndenumerate(values) if type(e[1]) in invalid_types)
        content = "text" if isinstance(cell, str) else f"a {type(cell).__name__} value"
        raise InvalidTypeError(
            f"{argument} holds {content}",
            f"It is {cell!r}, but it must be a real number.",
            argument,
            row,
            column if values.shape[1] > 1 else name,
        )
    if types & null_types:
        nulls = np.array([type(value) in null_types for value in values.flat]).reshape(values.shape)
        return convert_objects(values, nulls if mask is None else nulls | mask, argument, name)
    try:
        rounded = values.astype(np.float64)
    except OverflowError:
        raise ValueError(f"{argument} holds a number that is too large for float64.") from None
    has_floats = any(issubclass(value_type, float | np.floating) for value_type in types)
    if has_floats or not np.isfinite(rounded).all():
        return ArrayColumns(rounded, mask)
    # The remaining types are exact: int, Decimal and Fraction.
    if (rounded == np.rint(rounded)).all() and np.abs(rounded).max(initial=0) <= 2.0**64:
        integers = np.fromiter(map(int, values.flat), object).reshape(values.shape)
        minimum, maximum = integers.min(initial=0), integers.max(initial=0)
        for dtype in (np.iinfo(np.int64), np.iinfo(np.uint64)):
            if dtype.min <= minimum and maximum <= dtype.max and (integers == values).all():
                return ArrayColumns(integers.astype(dtype.dtype), mask)
    for index, cells in enumerate(values.T):
        if len(cells := cells if mask is None else cells[~mask[:, index]]):
            check_resolution(cells.min(), cells.max(), f"Column {name!r}" if name else argument)
    return ArrayColumns(rounded, mask)


def _is_real_type(value_type: type) -> bool:
    if issubclass(value_type, numbers.Complex):
        return issubclass(value_type, numbers.Real)
    return issubclass(value_type, numbers.Number | np.bool_)  # Decimal is only a Number


def check_resolution(minimum: Any, maximum: Any, subject: str) -> None:
    """Raise a ValueError if float64 cannot resolve the range of a column of an exact type."""
    if 0 < maximum - minimum < _MIN_RANGE_IN_ULPS * math.ulp(maximum):
        raise ValueError(
            f"{subject} runs from {minimum} to {maximum}, which differ only in digits that "
            f"float64 would lose. Subtract an offset, such as {minimum}, from the column."
        )
