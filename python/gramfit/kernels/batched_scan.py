"""Prefix and suffix scans of centered moments, by a tree of merges."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gramfit.core.types import Float64Array, Int64Array

type Merge = Callable[[Float64Array, Float64Array, Float64Array | None], Float64Array]


class MomentSequence(NamedTuple):
    """The moments of consecutive ranges of rows, along the first axis."""

    moments: Float64Array
    decay: Float64Array | None = None  # the factor by which each range decays all earlier rows
    blocks: Int64Array | None = None  # ascending; a scan restarts where the value changes

    def select_ranges(self, index: slice) -> MomentSequence:
        moments, decay, blocks = self
        return MomentSequence(
            moments[index],
            None if decay is None else decay[index],
            None if blocks is None else blocks[index],
        )


def scan_prefixes(sequence: MomentSequence, merge: Merge) -> MomentSequence:
    """Merge each range with all earlier ones of its block, by `merge(left, right, left_decay)`."""
    return _scan_ranges(sequence, lambda a, b: merge(a.moments, b.moments, b.decay))


def scan_suffixes(sequence: MomentSequence, merge: Merge) -> MomentSequence:
    """Merge each range with all later ones of its block, by `merge(left, right, left_decay)`."""
    backward = slice(None, None, -1)
    return _scan_ranges(
        sequence.select_ranges(backward), lambda a, b: merge(b.moments, a.moments, a.decay)
    ).select_ranges(backward)


def _scan_ranges(
    sequence: MomentSequence, merge: Callable[[MomentSequence, MomentSequence], Float64Array]
) -> MomentSequence:
    def combine_ranges(a: MomentSequence, b: MomentSequence) -> MomentSequence:
        if a.blocks is not None and not (continues := a.blocks == b.blocks).all():
            decay = None if a.decay is None else np.where(continues, a.decay, 1.0)
            a = MomentSequence(np.where(continues[:, None], a.moments, 0.0), decay)
        decay = None if a.decay is None or b.decay is None else a.decay * b.decay
        return MomentSequence(merge(a, b), decay, b.blocks)

    length, blocks = len(sequence.moments), sequence.blocks
    if length < 2 or (blocks is not None and (blocks[1:] != blocks[:-1]).all()):
        return sequence
    odd, even = slice(1, None, 2), slice(2, None, 2)
    pairs = combine_ranges(sequence.select_ranges(slice(0, -1, 2)), sequence.select_ranges(odd))
    pairs = _scan_ranges(pairs, merge)
    parts = [(slice(1), sequence.select_ranges(slice(1))), (odd, pairs)]
    if length > 2:
        earlier = pairs.select_ranges(slice((length - 1) // 2))
        parts.append((even, combine_ranges(earlier, sequence.select_ranges(even))))
    moments = np.empty_like(sequence.moments)
    decay = None if sequence.decay is None else np.empty(sequence.decay.shape)
    for index, part in parts:
        moments[index] = part.moments
        if decay is not None:
            decay[index] = part.decay
    return MomentSequence(moments, decay, blocks)
