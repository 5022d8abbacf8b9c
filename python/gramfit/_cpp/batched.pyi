from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Int64Array
from gramfit.kernels.batched_protocol import BatchedOptions, BatchedResults, WindowSegments

def sort_rows(codes: NDArray[np.int32], n_groups: int, /) -> tuple[Int64Array, Int64Array]: ...
def find_window_starts(
    times: NDArray[Any], count: Int64Array, duration: float, /
) -> Int64Array: ...
def split_windows(starts: Int64Array, max_length: int, /) -> Int64Array: ...
def compute_segment_moments(
    block: RowBlock,
    order: Int64Array | None,
    first: Int64Array,
    count: Int64Array,
    options: BatchedOptions,
    decay: Float64Array | None,
    /,
) -> Float64Array: ...
def merge_moments(
    left: Float64Array,
    right: Float64Array,
    options: BatchedOptions,
    left_decay: Float64Array | None,
    /,
) -> Float64Array: ...
def solve_moments(
    moments: Float64Array,
    fit_indices: Int64Array,
    options: BatchedOptions,
    results: BatchedResults,
    /,
) -> None: ...
def solve_windows(
    block: RowBlock, windows: WindowSegments, options: BatchedOptions, results: BatchedResults, /
) -> None: ...
