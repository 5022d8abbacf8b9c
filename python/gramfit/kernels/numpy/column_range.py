"""The minimum and maximum of each column."""

import numpy as np

from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array
from gramfit.kernels.numpy.blocks import BLOCK_VALUES, map_blocks


def compute_column_range(block: RowBlock, threads: int | None) -> tuple[Float64Array, Float64Array]:
    def compute_block_range(part: RowBlock) -> Float64Array:
        if part.weights is not None:
            part = part.select_rows(part.weights != 0)
        values = np.vstack([np.array(part.T, np.float64, order="C") for part in part.parts])
        return np.array([values.min(1, initial=np.inf), -values.max(1, initial=-np.inf)])

    minima = np.full((2, block.n_columns), np.inf)
    rows = max(1, BLOCK_VALUES // block.n_columns)
    for part in map_blocks(block, rows, threads, compute_block_range, np.minimum.reduce):
        minima = np.minimum(minima, part)
    return minima[0], -minima[1]
