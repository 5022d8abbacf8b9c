"""Cost, gradient and predictions. These kernels are bound by memory bandwidth."""

from typing import Any

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array
from gramfit.kernels.numba import in_place
from gramfit.kernels.numba.jit import compile_kernel, inline_function
from gramfit.kernels.numba.panel import (
    PanelLayout,
    RowSpan,
    apply_weights,
    map_row_spans,
    pack_panel,
    pad_row_count,
)
from gramfit.kernels.numba.simd import (
    LANES,
    STRIP,
    UNROLL,
    get_pointer,
    load,
    load_register,
    load_strip,
    multiply_add,
    store,
    sum_lanes,
    zeros,
)
from gramfit.kernels.protocol import ResidualSums


@inline_function
def _predict_strip(columns: Any, stride: int, size: int, coefficients: Any) -> Any:
    """Return the predictions for STRIP rows."""
    values = zeros(UNROLL)
    for column in range(size):
        design = load_strip(columns + column * stride)
        values = multiply_add(design, coefficients[column], values)
    return values


@inline_function
def _add_products(columns: Any, stride: int, rows: int, other: Any, out: Any) -> None:
    """Add the inner products of UNROLL columns with `other` to `out`."""
    even, odd = zeros(UNROLL), zeros(UNROLL)
    for row in range(0, rows, 2 * LANES):
        cell, factors = columns + row, other + row
        even = multiply_add(load(cell, stride, UNROLL, LANES), load_register(factors), even)
        cell, factors = cell + LANES, factors + LANES
        odd = multiply_add(load(cell, stride, UNROLL, LANES), load_register(factors), odd)
    store(out, 0, load(out, 0, 1, UNROLL) + sum_lanes(even + odd, UNROLL))


@compile_kernel
def _accumulate_residuals(
    layout: PanelLayout,
    span: RowSpan,
    panel: Float64Array,
    coefficients: Float64Array,
    sums: Float64Array,
) -> None:
    """Add to each target's row of `sums`: lanes of Σ w r², lanes of Σ w, then any gradient."""
    columns, stride, size = get_pointer(panel), panel.shape[2], layout.design_column_count
    residuals = columns + (layout.weight_column + 1) * stride
    start, stop, block_rows = span
    for first in range(start, stop, block_rows):
        rows = min(block_rows, stop - first)
        pack_panel(layout, first, rows, panel)
        apply_weights(layout, rows, panel)
        rows = pad_row_count(rows)
        for target in range(len(coefficients)):
            out = get_pointer(sums) + target * sums.shape[1]
            squares, weight = zeros(UNROLL), zeros(UNROLL)
            for row in range(0, rows, STRIP):
                cell = columns + row
                model = _predict_strip(
                    cell, stride, size, get_pointer(coefficients) + target * size
                )
                residual = model - load_strip(cell + (size + target) * stride)
                store(residuals + row, LANES, residual)
                root = load_strip(cell)
                squares = multiply_add(residual, residual, squares)
                weight = multiply_add(root, root, weight)
            store(out, LANES, load_strip(out) + squares)
            store(out + STRIP, LANES, load_strip(out + STRIP) + weight)
            for column in range(0, sums.shape[1] - 2 * STRIP, UNROLL):
                _add_products(
                    columns + column * stride, stride, rows, residuals, out + (2 * STRIP + column)
                )


def _compute_residual_sums(
    block: RowBlock,
    transform: ColumnTransform,
    coefficients: Float64Array,
    threads: int | None,
    gradient_rows: int,
) -> ResidualSums:
    if in_place.is_supported(block, transform):
        direct = in_place.compute_residual_sums(
            block, transform, coefficients, threads, gradient_rows > 0
        )
        if np.isfinite(direct.squares[0]) and np.isfinite(direct.gradient).all():
            return direct
    layout = PanelLayout.from_block(block, transform)
    by_target = np.array(coefficients.T, np.float64, order="C")
    total = np.zeros((len(by_target), 2 * STRIP + gradient_rows + -gradient_rows % UNROLL))

    def run_task(span: RowSpan, panel: Float64Array) -> Float64Array:
        sums = np.zeros(total.shape)
        _accumulate_residuals(layout, span, panel, by_target, sums)
        return sums

    with np.errstate(all="ignore"):
        for sums in map_row_spans(layout, block.n_rows, len(by_target), threads, run_task):
            total += sums
        gradient = total[:, 2 * STRIP : 2 * STRIP + gradient_rows].T.copy()
        weight = float(total[0, STRIP : 2 * STRIP].sum())
        return ResidualSums(total[:, :STRIP].sum(axis=1), gradient, weight)


def compute_cost(
    block: RowBlock, transform: ColumnTransform, coefficients: Float64Array, threads: int | None
) -> tuple[Float64Array, float]:
    squares, _, weight = _compute_residual_sums(block, transform, coefficients, threads, 0)
    return squares, weight


def compute_cost_and_gradient(
    block: RowBlock, transform: ColumnTransform, coefficients: Float64Array, threads: int | None
) -> ResidualSums:
    return _compute_residual_sums(
        block, transform, coefficients, threads, transform.design_column_count
    )


@compile_kernel
def _predict_rows(
    layout: PanelLayout,
    span: RowSpan,
    panel: Float64Array,
    coefficients: Float64Array,
    units: Float64Array,
    out: Float64Array,
) -> bool:
    columns, stride, size = get_pointer(panel), panel.shape[2], layout.design_column_count
    values, targets = columns + (layout.weight_column + 1) * stride, len(coefficients)
    finite = True
    start, stop, block_rows = span
    for first in range(start, stop, block_rows):
        rows = min(block_rows, stop - first)
        pack_panel(layout, first, rows, panel)
        for target in range(targets):
            for row in range(0, rows, STRIP):
                model = _predict_strip(
                    columns + row, stride, size, get_pointer(coefficients) + target * size
                )
                store(values + row, LANES, model * units[0, target] + units[1, target])
            column = get_pointer(out) + (first * targets + target)
            for row in range(rows):
                column[row * targets] = values[row]
                finite &= abs(values[row]) < np.inf
    return finite


def compute_predictions(
    block: RowBlock, transform: ColumnTransform, coefficients: Float64Array, threads: int | None
) -> tuple[Float64Array, bool]:
    layout = PanelLayout.from_block(RowBlock(block.x), transform)
    by_target = np.array(coefficients.T, np.float64, order="C")
    units = np.array(
        [np.ldexp(1.0, transform.target_exponent), transform.shift[layout.n_variables :]]
    )
    out = np.empty((block.n_rows, len(by_target)))

    def run_task(span: RowSpan, panel: Float64Array) -> bool:
        return bool(_predict_rows(layout, span, panel, by_target, units, out))

    finite = list(map_row_spans(layout, block.n_rows, len(by_target), threads, run_task))
    return out, all(finite)
