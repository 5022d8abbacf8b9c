"""A column of times, and durations in its unit."""

import datetime
import numbers
import re
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.options import validate_number
from gramfit.core.types import BoolArray
from gramfit.inputs.arrays import convert_to_vector
from gramfit.inputs.dataset import make_nonfinite_error
from gramfit.inputs.frames import wrap_series
from gramfit.inputs.frames.protocol import ColumnKind
from gramfit.inputs.key_alignment import convert_time_objects
from gramfit.inputs.labels import read_labels

_SECONDS_BY_UNIT = {"W": 604_800, "D": 86_400, "h": 3600, "m": 60, "s": 1} | {
    unit: Fraction(1, 1000**power)
    for power, unit in enumerate(("ms", "us", "ns", "ps", "fs", "as"), 1)
}
_MONTHS_BY_UNIT = {"Y": 12, "M": 1}
# "m" and "M" are not here: pandas and polars disagree on minutes and months.
_UNIT_BY_SUFFIX = {"w": "W", "d": "D", "min": "m"} | {
    u: u for u in ("W", "D", "h", "s", "ms", "us", "ns")
}
_DURATION_TEXT = re.compile(rf"\s*(\d{{1,30}}(?:\.\d{{1,30}})?)\s*({'|'.join(_UNIT_BY_SUFFIX)})\s*")


class Times(NamedTuple):
    """One time for each row."""

    values: NDArray[Any]  # int64, uint64 or float64
    missing_mask: BoolArray | None  # None if no time is missing
    unit: tuple[str, int] | None  # as from np.datetime_data, or None for plain numbers

    def convert_duration(self, argument: str, value: Any) -> Any:
        """Return the positive duration `value` in the unit of `values`, without rounding."""
        if self.unit is None:
            if isinstance(value, str | datetime.timedelta | np.timedelta64):
                raise TypeError(
                    f"time holds numbers, so {argument} must be a number, not {value!r}."
                )
            number = validate_number(argument, value, allow_zero=False)
            return int(value) if isinstance(value, numbers.Integral) else number
        (amount, unit), (time_unit, multiple) = _read_duration(argument, value), self.unit
        if amount <= 0:
            raise ValueError(f"{argument} must be a positive duration, not {value!r}.")
        for sizes in (_SECONDS_BY_UNIT, _MONTHS_BY_UNIT):
            if unit in sizes and time_unit in sizes:
                return amount * sizes[unit] / (multiple * sizes[time_unit])
        raise ValueError(
            f"{argument} has the unit {unit!r} and time has the unit {time_unit!r}, but months and "
            "years have no fixed length. Give both in months, or both in days or a finer unit."
        )


def read_times(column: Any) -> Times:
    """Read numbers, dates or durations. Dates with a time zone are compared in UTC."""
    series = wrap_series(column)
    if series is None:
        values = convert_to_vector(column, "time", "value")
    elif series.kind in (ColumnKind.NUMBER, ColumnKind.TEMPORAL):
        values = series.to_numpy()
    else:
        values = np.empty(0, object)
    if values.dtype == object:
        keys, codes, _ = read_labels(column, "time")
        values, is_missing = _convert_objects(keys)[codes], codes < 0
    elif series is not None and len(values) < len(series):
        is_missing, present = series.compute_null_mask(), values
        values = np.zeros(len(series), present.dtype)
        values[~is_missing] = present
    else:
        values, is_missing = (
            np.asarray(values),
            np.ma.getmaskarray(values)
            if type(values) is not np.ndarray
            else np.zeros(len(values), bool),
        )
    kind, unit = values.dtype.kind, None
    if kind not in "iufmM":
        raise TypeError(
            f"time must hold numbers, dates or durations, but it has dtype {values.dtype}. "
            "Convert text to dates first, with pandas.to_datetime, and periods with to_timestamp."
        )
    if kind in "fmM":
        is_missing = is_missing | np.isnan(values)
    if kind == "f" and (is_infinite := np.isinf(values) & ~is_missing).any():
        raise make_nonfinite_error("time", np.inf, int(is_infinite.argmax()))
    if kind in "mM":
        unit = np.datetime_data(values.dtype)
        values = values.astype(values.dtype.newbyteorder("="), copy=False).view(np.int64)
    values = values.astype({"f": np.float64, "u": np.uint64}.get(kind, np.int64), copy=False)
    return Times(values, is_missing if is_missing.any() else None, unit)


def _convert_objects(keys: NDArray[Any]) -> NDArray[Any]:
    """Return distinct times in a NumPy type if they have one. There is at least one entry."""
    if not len(keys):
        return np.zeros(1)
    if keys.dtype != object:
        return keys
    if isinstance(keys[0], datetime.date | np.datetime64):
        return convert_time_objects(keys, "M")
    if isinstance(keys[0], datetime.timedelta | np.timedelta64):
        return convert_time_objects(keys, "m")
    return np.array(keys.tolist()) if isinstance(keys[0], numbers.Real) else keys


def _read_duration(argument: str, value: Any) -> tuple[Fraction, str]:
    """Return an amount and its NumPy unit."""
    if isinstance(value, str) and (match := _DURATION_TEXT.fullmatch(value)):
        return Fraction(match[1]), _UNIT_BY_SUFFIX[match[2]]
    if isinstance(value, datetime.timedelta):
        value = convert_time_objects(np.array([value], object), "m")[0]
    if isinstance(value, np.timedelta64):
        unit, multiple = np.datetime_data(value.dtype)
        return Fraction(int(value.astype(np.int64)) * multiple), unit
    raise (ValueError if isinstance(value, str) else TypeError)(
        f'time holds dates or durations, so {argument} must be a timedelta or text such as "30D", '
        f"not {value!r}. The units are W, D, h, min, s, ms, us and ns. "
        "To count rows, leave out time."
    )
