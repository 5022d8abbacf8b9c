"""The kernels of each backend's `batched` module, which solve thousands of small fits at once.

The *centered moments* of some rows are their count and weight, the mean of each column of [X y],
and the sums of products about the means. A mean is stored as a shift, the value in the row of
maximum weight, plus an offset, so errors are small relative to the rows' standard deviation.
Moments are merged and never subtracted, so a row affects only the fits that contain it. In double-
double, each column and the weights are divided by a power of four, which keeps squares in range.

Moments are float64 arrays whose last axis is private to the kernels. Zeros represent no rows. A
non-finite value in an active row makes the weight NaN.

A *position* is an index into `order`, or the row itself without one. A *segment* is a range of
positions. `decay` has one factor for each position, or a single one for all: it multiplies the
weights of all earlier rows, so moments are weighted as of their last position. The kernels use one
thread and release the GIL.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gramfit.core.row_block import RowBlock
from gramfit.core.types import BoolArray, Float64Array, Int64Array, Precision

# Status codes. cpp/src/kernels/batched.hpp has the same ones, except the last.
UNDECIDED, OK, TOO_FEW_ROWS, NOT_FINITE, REDUNDANT, OVERFLOW, ABSENT_LEVEL = range(7)

_MAX_LANES = 8
_SEGMENT_OVERHEAD_ROWS = 4  # the fixed cost of a segment
_TASK_PRODUCTS = 1 << 21


class BatchedOptions(NamedTuple):
    """The model, and the tolerances that decide a fit's status."""

    precision: Precision
    intercept: bool
    standard_errors: bool
    ridge: float
    min_rows: float
    squared_storage_error: Float64Array  # relative, for each variable
    moment_error: float  # of a sum of products, relative to the norms of its two columns
    # A float64 fit stays UNDECIDED unless its error bounds are within these tolerances.
    coefficient_tolerance: float  # also for R²
    residual_tolerance: float  # for standard errors
    storage_error_tolerance: float  # the fraction of a pivot that storage rounding may explain
    max_sum: float  # float64 sums lie in [1 / max_sum, max_sum]; its cube bounds pivots and ridges

    @property
    def is_double_double(self) -> bool:
        return self.precision is Precision.DOUBLE_DOUBLE


class BatchedResults(NamedTuple):
    """One row for each fit. Kernels write only the rows whose status is UNDECIDED."""

    status: NDArray[np.uint8]
    n_rows: Int64Array
    r2: Float64Array
    intercept: Float64Array
    coef: Float64Array
    errors: Float64Array  # residual_sd and standard errors, intercept first; empty by default
    # An input, with no rows by default: the variables that each fit omits. Each gets coefficient 0,
    # and adds 1 to the row count, so that it takes no degree of freedom.
    excluded: BoolArray


class WindowSegments(NamedTuple):
    """Segments of window ends, and the earlier rows that their windows contain.

    The window that ends at position i of a segment is the union of the suffix rows from its start,
    the middle moments, and the segment's rows up to i. Its result is that of the row at position i.
    """

    order: Int64Array | None
    decay: Float64Array | None
    starts: Int64Array | None  # by position; None: the segment's window k omits k suffix rows
    first: Int64Array
    length: Int64Array
    suffix_first: Int64Array
    suffix_length: Int64Array
    middle_moments: Float64Array | None  # of the positions between the suffix and the segment
    middle_decay: Float64Array | None  # the product of `decay` over these positions


class BatchedKernels(Protocol):
    def get_segments_per_task(self, n_columns: int, rows: int, fits: int) -> int:
        """Return how many segments to pass per call, if each has `rows` rows and `fits` fits."""

    def sort_rows(self, codes: NDArray[np.int32], n_groups: int) -> tuple[Int64Array, Int64Array]:
        """Return the row indices stably sorted by code, without code -1, and the code counts."""

    def find_window_starts(
        self, times: NDArray[Any], count: Int64Array, duration: float
    ) -> Int64Array:
        """Return for each position the first of its group that is less than `duration` earlier.

        The groups are consecutive, with `count` positions each, and their `times` ascend. These are
        float64, or uint64 with an integer `duration`; differences are then taken modulo 2**64.
        """

    def split_windows(self, starts: Int64Array, max_length: int) -> Int64Array:
        """Split the positions greedily into segments, and return the first position of each.

        A segment has at most `max_length` positions. Their `starts`, which ascend, differ by at
        most `max_length`, and none is after the segment's first position.
        """

    def compute_segment_moments(
        self,
        block: RowBlock,
        order: Int64Array | None,
        first: Int64Array,
        count: Int64Array,
        options: BatchedOptions,
        decay: Float64Array | None,
    ) -> Float64Array:
        """Return the moments of each segment: `count` rows from `first`, in `order` if given."""

    def merge_moments(
        self,
        left: Float64Array,
        right: Float64Array,
        options: BatchedOptions,
        left_decay: Float64Array | None,
    ) -> Float64Array:
        """Return the moments of the union of the rows, for two arrays of the same shape.

        `left_decay` has one factor for each entry, which multiplies the weights of `left`.
        """

    def solve_moments(
        self,
        moments: Float64Array,
        fit_indices: Int64Array,
        options: BatchedOptions,
        results: BatchedResults,
    ) -> None:
        """Solve moments[i] into row fit_indices[i] of `results`."""

    def solve_windows(
        self,
        block: RowBlock,
        windows: WindowSegments,
        options: BatchedOptions,
        results: BatchedResults,
    ) -> None:
        """Solve the windows that end in each segment."""


def get_compiled_segments_per_task(n_columns: int, rows: int, fits: int) -> int:
    """Return a multiple of the SIMD lane count that takes about a millisecond."""
    products = (max(rows, fits) + _SEGMENT_OVERHEAD_ROWS) * n_columns**2
    return _MAX_LANES * max(1, _TASK_PRODUCTS // (products * _MAX_LANES))
