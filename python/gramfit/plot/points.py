"""Scatter plots whose drawing time does not grow with the number of points."""

import numpy as np

from gramfit.core.types import Float64Array, Int64Array
from gramfit.plot.common import Axes

_MAX_POINT_COUNT = 10_000
_BIN_COUNTS = (200, 140)  # each bin has about the size of a marker


def draw_points(ax: Axes, x: Float64Array, y: Float64Array) -> None:
    """Above _MAX_POINT_COUNT, draw one point per nonempty bin, colored by the bin's count."""
    if len(x) <= _MAX_POINT_COUNT:
        ax.scatter(x, y, s=20 if len(x) <= 500 else 6, color="C0", alpha=0.7, linewidths=0)
        return
    bins = _compute_bins(x, _BIN_COUNTS[0]) * _BIN_COUNTS[1] + _compute_bins(y, _BIN_COUNTS[1])
    counts = np.bincount(bins)
    row_of_bin = np.empty(len(counts), np.int64)
    row_of_bin[bins] = np.arange(len(bins))
    nonempty = np.flatnonzero(counts)
    nonempty = nonempty[np.argsort(counts[nonempty])]
    color, rows = np.log2(1 + counts[nonempty]), row_of_bin[nonempty]
    # A negative vmin keeps a bin with one point dark enough to see.
    ax.scatter(x[rows], y[rows], 7, color, cmap="Blues", vmin=-0.6 * color.max(), linewidths=0)


def _compute_bins(values: Float64Array, bin_count: int) -> Int64Array:
    return ((values - values.min()) / (np.ptp(values) or 1.0) * (bin_count - 1)).astype(np.int64)
