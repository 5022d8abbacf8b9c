"""The exact median of values that are read in batches, in bounded memory.

Nonnegative floats have the order of their bit patterns, the keys. A pass counts the keys of one
range in bins, and keeps them if they are few. The next pass reads the bin of the middle rank.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gramfit.core.types import Float64Array, Int64Array
from gramfit.inputs.dataset import Dataset
from gramfit.sources.protocol import DataSource

MAX_KEPT_KEYS = 1 << 20  # 8 MB
_BIN_BITS = 16
_MAX_KEY = 2**63 - 1
_GUESS_RADIUS = 1 << 47  # in keys: about 3% of a value

type ValueFunction = Callable[[Dataset], Float64Array]


class _KeyRange(NamedTuple):
    first: int
    last: int

    @property
    def bin_shift(self) -> int:
        return max(0, (self.last - self.first).bit_length() - _BIN_BITS)


class _KeyCounts(NamedTuple):
    below_count: int
    bin_counts: Int64Array
    keys: Int64Array | None  # those in the range, unless they are too many


def compute_array_median(values: Float64Array) -> float:
    """Return the median of the nonnegative `values`, which are reordered."""
    middle, keys = len(values) // 2, values.view(np.int64)
    keys.partition(middle)
    lower = float(values[middle] if len(values) % 2 else values[:middle].max())
    return lower + (float(values[middle]) - lower) / 2


def compute_source_median(
    source: DataSource, read_values: ValueFunction, count: int, guess: float | None
) -> float:
    """Return the median of the `count` nonnegative values of `source`.

    A `guess` within 3% usually saves a pass.
    """
    key_range = _KeyRange(0, _MAX_KEY)
    if guess is not None and count > MAX_KEPT_KEYS:
        key = int(np.float64(guess).view(np.int64))
        key_range = _KeyRange(max(0, key - _GUESS_RADIUS), key + _GUESS_RADIUS)
    keys = _select_keys(source, read_values, sorted({(count - 1) // 2, count // 2}), key_range)
    return compute_array_median(np.array(keys, np.int64).view(np.float64))


def _select_keys(
    source: DataSource, read_values: ValueFunction, ranks: list[int], key_range: _KeyRange
) -> list[int]:
    """Return the keys of `ranks`, in any order. The first pass reads `key_range`."""
    counts = source.reduce_batches(partial(_count_keys, read_values, key_range), _combine_counts)
    cumulative, shift = counts.bin_counts.cumsum(), key_range.bin_shift
    keys, pending = [], defaultdict(list)
    for rank in ranks:
        index = rank - counts.below_count
        first = key_range.first + (int(cumulative.searchsorted(index, "right")) << shift)
        if index < 0:
            pending[_KeyRange(0, key_range.first - 1)].append(rank)
        elif index >= cumulative[-1]:
            pending[_KeyRange(key_range.last + 1, _MAX_KEY)].append(rank)
        elif counts.keys is not None:
            keys.append(int(np.partition(counts.keys, index)[index]))
        elif shift == 0:
            keys.append(first)
        else:
            pending[_KeyRange(first, min(first + (1 << shift) - 1, key_range.last))].append(rank)
    for next_range, next_ranks in pending.items():
        keys += _select_keys(source, read_values, next_ranks, next_range)
    return keys


def _count_keys(read_values: ValueFunction, key_range: _KeyRange, dataset: Dataset) -> _KeyCounts:
    keys = read_values(dataset).view(np.int64)
    is_below = keys < key_range.first
    keys = keys[~is_below & (keys <= key_range.last)]
    bins = np.bincount((keys - key_range.first) >> key_range.bin_shift, minlength=1 << _BIN_BITS)
    return _KeyCounts(int(is_below.sum()), bins, keys if len(keys) <= MAX_KEPT_KEYS else None)


def _combine_counts(left: _KeyCounts, right: _KeyCounts) -> _KeyCounts:
    bin_counts, keys = left.bin_counts + right.bin_counts, None
    if left.keys is not None and right.keys is not None and bin_counts.sum() <= MAX_KEPT_KEYS:
        keys = np.concatenate([left.keys, right.keys])
    return _KeyCounts(left.below_count + right.below_count, bin_counts, keys)
