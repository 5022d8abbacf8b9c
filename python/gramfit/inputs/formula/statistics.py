"""Statistics of one column as passes over its active rows, in bounded memory."""

import math
import operator
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gramfit.core.types import Float64Array, Int64Array
from gramfit.inputs.formula.operations import Values

MAX_COLLECTED_COUNT = 1 << 22  # up to here, quantiles are computed from a copy of the values
_RADIX_BITS = 16
_SIGN_BIT = 1 << 63


class Reduction(NamedTuple):
    """One pass: `map_values` gets each nonempty block of values. Both functions must pickle."""

    map_values: Callable[[Values], Any]
    combine: Callable[[Any, Any], Any]


type Passes[T] = Generator[Reduction, Any, T]  # is sent the result of each Reduction that it yields


class ValueSummary(NamedTuple):
    """`norm` is the Euclidean norm of the deviations from `mean`."""

    row_count: int
    mean: float
    norm: float
    minimum: float
    maximum: float


def compute_summary() -> Passes[ValueSummary]:
    """Return the summary of the values, in one pass."""
    summary: ValueSummary = yield Reduction(_summarize_values, _combine_summaries)
    return summary


def compute_quantiles(
    probabilities: Float64Array, lower: float, upper: float
) -> Passes[list[float]]:
    """Return `np.quantile` of the values from `lower` to `upper`, or nothing if there is none."""
    count = yield Reduction(partial(_count_values, lower, upper), operator.add)
    if not count:
        return []
    if count <= MAX_COLLECTED_COUNT:
        blocks = yield Reduction(partial(_collect_values, lower, upper), operator.add)
        return list(map(float, np.quantile(np.concatenate(blocks), probabilities)))
    positions = probabilities * (count - 1)
    ranks = np.concatenate([np.floor(positions), np.ceil(positions)]).astype(np.int64)
    below, above = np.split((yield from _select_ranks(ranks.tolist(), lower, upper)), 2)
    return list(map(float, below + (above - below) * (positions % 1)))


def _summarize_values(values: Values) -> ValueSummary:
    minimum, maximum = values.min(), values.max()
    scale = (maximum - minimum) or 1.0
    scaled = (values - minimum) / scale
    mean = scaled.mean()
    norm = np.sqrt(np.square(scaled - mean).sum()) * scale
    return ValueSummary(len(values), *map(float, (minimum + mean * scale, norm, minimum, maximum)))


def _combine_summaries(a: ValueSummary, b: ValueSummary) -> ValueSummary:
    count, difference = a.row_count + b.row_count, b.mean - a.mean
    return ValueSummary(
        count,
        a.mean + difference * (b.row_count / count),
        math.hypot(a.norm, b.norm, difference * math.sqrt(a.row_count * b.row_count / count)),
        min(a.minimum, b.minimum),
        max(a.maximum, b.maximum),
    )


def _collect_values(lower: float, upper: float, values: Values) -> list[Float64Array]:
    rounded = values.astype(np.float64, copy=False)
    return [rounded[(rounded >= lower) & (rounded <= upper)]]


def _count_values(lower: float, upper: float, values: Values) -> int:
    return len(_collect_values(lower, upper, values)[0])


def _select_ranks(ranks: list[int], lower: float, upper: float) -> Passes[Float64Array]:
    """Return order statistics by radix selection: each pass determines 16 bits of their keys."""
    prefixes = [0] * len(ranks)
    for shift in range(64 - _RADIX_BITS, -1, -_RADIX_BITS):
        distinct = sorted(set(prefixes))
        counts = yield Reduction(partial(_count_digits, distinct, shift, lower, upper), np.add)
        for index, prefix in enumerate(prefixes):
            totals = np.cumsum(counts[distinct.index(prefix)])
            digit = int(np.searchsorted(totals, ranks[index], "right"))
            ranks[index] -= int(totals[digit - 1]) if digit else 0
            prefixes[index] = prefix << _RADIX_BITS | digit
    keys = np.array(prefixes, np.uint64)
    return np.where(keys >= _SIGN_BIT, keys ^ _SIGN_BIT, ~keys).view(np.float64)


def _count_digits(
    prefixes: Sequence[int], shift: int, lower: float, upper: float, values: Values
) -> Int64Array:
    """Return, for the keys with each prefix, the histogram of the digit at bit `shift`."""
    bits = _collect_values(lower, upper, values)[0].view(np.uint64)
    keys = np.where(bits >= _SIGN_BIT, ~bits, bits | _SIGN_BIT) >> shift  # ordered as the values
    leading, digits = keys >> _RADIX_BITS, keys.astype(np.uint16)
    return np.array(
        [np.bincount(digits[leading == prefix], minlength=1 << _RADIX_BITS) for prefix in prefixes]
    )
