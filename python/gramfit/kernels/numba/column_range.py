"""The minimum and maximum of each column."""

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array
from gramfit.kernels.numba.jit import compile_kernel
from gramfit.kernels.numba.panel import PanelLayout, RowSpan, map_row_spans, pack_panel
from gramfit.kernels.numba.simd import (
    LANES,
    get_pointer,
    load_register,
    minimum,
    negate,
    select_if_zero,
    store,
)


@compile_kernel
def _accumulate_minima(
    layout: PanelLayout, span: RowSpan, panel: Float64Array, minima: Float64Array
) -> None:
    """Update minima[column] with the lane-wise minima of the column and of its negation."""
    columns, stride = get_pointer(panel), panel.shape[2]
    start, stop, block_rows = span
    for first in range(start, stop, block_rows):
        rows = min(block_rows, stop - first)
        pack_panel(layout, first, rows, panel)
        for column in range(len(minima)):
            out = get_pointer(minima) + column * 2 * LANES
            lowest, negated_highest = load_register(out), load_register(out + LANES)
            for row in range(0, rows, LANES):
                weight = load_register(columns + (layout.weight_column * stride + row))
                values = load_register(columns + ((1 + column) * stride + row))
                lowest = minimum(lowest, select_if_zero(weight, np.inf, values))
                negated_highest = minimum(
                    negated_highest, select_if_zero(weight, np.inf, negate(values))
                )
            store(out, 0, lowest)
            store(out + LANES, 0, negated_highest)


def compute_column_range(block: RowBlock, threads: int | None) -> tuple[Float64Array, Float64Array]:
    layout = PanelLayout.from_block(
        block, ColumnTransform.make_identity(get_polynomial_terms(block.n_columns), 0)
    )
    total = np.full((block.n_columns, 2), np.inf)

    def run_task(span: RowSpan, panel: Float64Array) -> Float64Array:
        minima = np.full((*total.shape, LANES), np.inf)
        _accumulate_minima(layout, span, panel, minima)
        return np.asarray(minima.min(axis=2))

    for minima in map_row_spans(layout, block.n_rows, 0, threads, run_task):
        np.minimum(total, minima, out=total)
    return total[:, 0].copy(), -total[:, 1]
