"""From times to whole numbers of steps, which is what lags count."""

import numbers
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.types import Int64Array
from gramfit.inputs.key_alignment import convert_time_objects
from gramfit.inputs.libraries import is_instance

_SECONDS_BY_UNIT = {"month": 2_629_746, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
# The seconds by which a whole number of these units may differ from its mean length. The last
# business day of a month moves by several days, and daylight saving time by an hour.
_CALENDAR_TOLERANCES = {"month": 6 * 86_400, "day": 3601}
_FRACTION_TOLERANCE = 0.15  # of a step; allows for months written as years with two decimals
_MAX_GAP = 2**53
_MIN_CODED_YEAR, _MAX_CODED_YEAR = 1600, 2200  # of integers that are read as calendar codes


class TimeSteps(NamedTuple):
    order: Int64Array  # the indices that sort the times
    gaps: Int64Array  # between consecutive sorted times, in steps
    step: str  # its length, such as "3 months"


def compute_time_steps(times: NDArray[Any]) -> TimeSteps:
    """Find the longest step that divides all differences between two or more distinct `times`.

    Raises:
        TypeError: If `times` are neither numbers nor dates.
        ValueError: If fractional times are not evenly spaced, apart from gaps.
    """
    times = _convert_times(times)
    order = np.argsort(times, kind="stable")
    times = times[order]
    if times.dtype.kind == "f":
        if not np.isfinite(times).all():
            raise ValueError("time has an infinite value. Only finite times can be used.")
        if (times % 1).any() or np.abs(times).max() > _MAX_GAP:
            return TimeSteps(order, *_divide_fractional_gaps(np.diff(times.astype(np.float64))))
    if times.dtype.kind in "iuf":
        times = _decode_calendar_codes(times)
    # Unsigned differences of sorted values are exact even where signed ones overflow.
    integers = times if times.dtype == np.uint64 else times.astype(np.int64)
    gaps: NDArray[Any] = np.diff(integers.view(np.uint64))
    if not gaps.all():
        raise ValueError(
            f"time spells {times[gaps.argmin()]} in two ways. Convert it to numbers or dates."
        )
    seconds = 0.0
    if times.dtype.kind in "mM":
        gaps, seconds = _divide_date_gaps(gaps, times.dtype)
    step = 1 if gaps.min() == 1 else int(np.gcd.reduce(gaps))
    gaps = np.minimum(gaps // step if step > 1 else gaps, _MAX_GAP).astype(np.int64)
    return TimeSteps(order, gaps, _format_duration(step, seconds) if seconds else f"{step:,}")


def _format_duration(count: int, seconds: float) -> str:
    """Describe `count` units of this many `seconds`."""
    name, length = next(
        (name, length)
        for name, length in _SECONDS_BY_UNIT.items()
        if name == "second" or count * seconds % length == 0
    )
    value = count * seconds / length
    return f"{value:,.9g} {name}{'s' * (value != 1)}"


def _convert_times(times: NDArray[Any]) -> NDArray[Any]:
    """Return numbers, datetime64 or timedelta64."""
    if times.dtype.kind in "biufmM":
        return times
    first = times[0]
    try:
        if is_instance(first, "pandas", "Period"):
            return np.array([period.ordinal for period in times])
        if isinstance(first, numbers.Number):
            converted = np.array(times.tolist())
            return converted.astype(np.float64) if converted.dtype == object else converted
        if all(isinstance(time, str) and time.removeprefix("-").isdecimal() for time in times):
            return np.array(list(map(int, times)), np.int64)
        return convert_time_objects(times.astype(object), "M")
    except ValueError, TypeError, OverflowError:
        raise TypeError(
            "time must hold numbers, dates or ISO 8601 text, so that lags have a length, but it "
            f"holds labels such as {str(first)!r}. Convert them."
        ) from None


def _decode_calendar_codes(times: NDArray[Any]) -> NDArray[Any]:
    """Return sorted whole `times` as dates if all are YYYYQ, YYYYMM or YYYYMMDD, or else as is."""
    for scale in (10, 100, 10_000):
        if not _MIN_CODED_YEAR * scale <= int(times[0]) <= int(times[-1]) < _MAX_CODED_YEAR * scale:
            continue
        years, periods = np.divmod(times.astype(np.int64), scale)
        months, days = np.divmod(periods, 100) if scale == 10_000 else (periods, np.int64(1))
        months = 3 * months if scale == 10 else months
        starts = (12 * (years - 1970) + months - 1).astype("M8[M]")
        dates = starts.astype("M8[D]") + (days - 1).astype("m8[D]")
        is_valid = (months >= 1) & (months <= 12) & (dates.astype("M8[M]") == starts)
        if is_valid.all() and (years[0] < years[-1] or scale == 10_000):
            return np.asarray(dates)
    return times


def _divide_date_gaps(gaps: NDArray[Any], dtype: np.dtype[Any]) -> tuple[NDArray[Any], float]:
    """Return `gaps` in months or days if they fit, or else unchanged, and the unit in seconds."""
    unit, count = np.datetime_data(dtype)
    if unit in ("Y", "M"):
        return gaps, count * (12 if unit == "Y" else 1) * _SECONDS_BY_UNIT["month"]
    seconds = float(np.ones((), f"m8[{count}{unit}]") / np.timedelta64(1, "s"))
    for name, tolerance in _CALENDAR_TOLERANCES.items():
        length = _SECONDS_BY_UNIT[name]
        counts = np.rint(gaps * seconds / length)
        if counts.all() and (np.abs(gaps * seconds - counts * length) <= tolerance).all():
            return counts.astype(np.uint64), length
    return gaps, seconds


def _divide_fractional_gaps(gaps: NDArray[np.float64]) -> tuple[Int64Array, str]:
    step = gaps[gaps < 1.5 * gaps.min()].mean()
    counts = np.rint(gaps / step)
    if (errors := np.abs(gaps / step - counts)).max() > _FRACTION_TOLERANCE:
        raise ValueError(
            f"time is not evenly spaced: it has differences of {gaps.min():.6g} and "
            f"{gaps[errors.argmax()]:.6g}, so lags have no length. Pass whole numbers of steps."
        )
    return np.minimum(counts, _MAX_GAP).astype(np.int64), f"{step:.6g}"
