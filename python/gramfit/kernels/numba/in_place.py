"""Residual sums directly from a contiguous X, where packing a panel would double the time.

A fiber is a row or a column of X, whichever is contiguous. The predictions and the gradient are
then one inner product with each fiber and one linear combination of the fibers, in either order.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import map_ordered
from gramfit.core.types import Float64Array
from gramfit.kernels.numba.jit import compile_kernel, inline_function
from gramfit.kernels.numba.panel import (
    PanelLayout,
    RowSpan,
    apply_weights,
    pack_panel,
    pad_row_count,
    split_tasks,
)
from gramfit.kernels.numba.simd import (
    LANES,
    STRIP,
    UNROLL,
    allocate_aligned,
    broadcast,
    get_pointer,
    load_register,
    multiply_add,
    prefetch,
    read_masked,
    store,
    sum_lanes,
    sum_registers,
    zeros,
)
from gramfit.kernels.protocol import ResidualSums

_MIN_COLUMNS = 5  # shorter rows would leave most lanes empty
_BLOCK_VALUES_BY_ROW = 1 << 11  # the second pass over a block hits the L1 cache
_BLOCK_ROWS_BY_COLUMN = 512  # shorter column reads lose bandwidth


def is_supported(block: RowBlock, transform: ColumnTransform) -> bool:
    if not len(block.x) == transform.n_targets == transform.terms.degree == 1:
        return False
    X = block.x[0]
    return (
        X.dtype.kind == "f"
        and X.itemsize in X.strides
        and X.shape[1] >= _MIN_COLUMNS
        and not transform.exponent[:-1].any()
    )


@inline_function
def _read_fibers(address: int, step: int, remaining: int, size: int) -> Any:
    """Load the next register of UNROLL fibers that have `remaining` values left."""
    if remaining >= LANES:  # a constant lane count compiles to unmasked loads
        if size == 8:
            return read_masked(address, step, UNROLL, LANES, 8)
        return read_masked(address, step, UNROLL, LANES, 4)
    if size == 8:
        return read_masked(address, step, UNROLL, remaining, 8)
    return read_masked(address, step, UNROLL, remaining, 4)


@inline_function
def _prefetch_fibers(address: int, step: int, offset: int, length: int) -> None:
    """Prefetch two fibers in address order, which gives the highest bandwidth."""
    prefetch_address = address + 2 * offset + (step - length if 2 * offset >= length else 0)
    prefetch(prefetch_address)
    prefetch(prefetch_address + 8 * LANES)


@inline_function
def _multiply_fibers(
    fibers: Any,
    distance: int,
    fiber_shift: Any,
    shift: Any,
    per_fiber: Any,
    vector: Any,
    combine: bool,
) -> None:
    """vector += Σ per_fiber[i] * fiber i if `combine`, and else per_fiber[i] = fiber i · vector.

    It prefetches half as many fibers, `distance` bytes ahead, so the two calls on a block prefetch
    the whole next block.
    """
    address, fiber_step, count, length, size = fibers
    fiber = 0
    while fiber < count:
        # Each remaining fiber is processed alone, as UNROLL copies with a step of 0.
        is_unrolled = int(fiber + UNROLL <= count)
        start, step = address + fiber * fiber_step, fiber_step * is_unrolled
        shifts = broadcast(fiber_shift + fiber, is_unrolled, UNROLL)
        next_address = address + distance + fiber // 2 * fiber_step
        if combine:
            multipliers = broadcast(per_fiber + fiber, is_unrolled, UNROLL) * (
                1.0 if is_unrolled else 1 / UNROLL
            )
            for index in range(0, length, LANES):
                values = _read_fibers(start + index * size, step, length - index, size) - shifts
                values = (values - load_register(shift + index)) * multipliers
                store(vector + index, 0, load_register(vector + index) + sum_registers(values))
                _prefetch_fibers(next_address, fiber_step, index * size, length * size)
        else:
            sums = zeros(UNROLL)
            for index in range(0, length, LANES):
                values = _read_fibers(start + index * size, step, length - index, size) - shifts
                values = values - load_register(shift + index)
                sums = multiply_add(values, load_register(vector + index), sums)
                _prefetch_fibers(next_address, fiber_step, index * size, length * size)
            store(per_fiber + fiber, 0, sum_lanes(sums, UNROLL))
        fiber += UNROLL if is_unrolled else 1


@inline_function
def _fill_zeros(values: Any, count: int) -> None:
    for index in range(0, count, LANES):
        store(values + index, 0, zeros(1))


@compile_kernel
def _accumulate_residuals(
    x: tuple[int, int, int, int, int],
    target_layout: PanelLayout,
    span: RowSpan,
    panel: Float64Array,
    model: Float64Array,
    intercept: float,
    gradients: Float64Array,
    lanes: Float64Array,
) -> None:
    """Add the terms' gradient to gradients[0], unless empty, and Σ w r², Σ w r and Σ w to `lanes`.

    `model` holds the shifts, the coefficients and zeros. `target_layout` has y and the weights.
    """
    address, row_step, step, columns, size = x
    start, stop, block_rows = span
    roots, stride = get_pointer(panel), panel.shape[2]
    values, width = roots + (target_layout.weight_column + 1) * stride, model.shape[1]
    shift, coefficients = get_pointer(model), get_pointer(model) + width
    unshifted, total = shift + 2 * width, get_pointer(gradients)
    part = total + gradients.shape[1]
    by_row, distance = step == size, block_rows * row_step
    for first in range(start, stop, block_rows):
        rows, block_address = min(block_rows, stop - first), address + first * row_step
        pack_panel(target_layout, first, rows, panel)
        apply_weights(target_layout, rows, panel)
        _fill_zeros(values, pad_row_count(rows))
        _fill_zeros(part, gradients.shape[1])
        if by_row:
            fibers = block_address, row_step, rows, columns, size
            _multiply_fibers(fibers, distance, unshifted, shift, values, coefficients, False)
        else:
            fibers = block_address, step, columns, rows, size
            _multiply_fibers(fibers, distance, shift, unshifted, coefficients, values, True)
        squares, sums, weight = zeros(1), zeros(1), zeros(1)
        for row in range(0, pad_row_count(rows), LANES):
            root = load_register(roots + row)
            residual = (load_register(values + row) + intercept) * root
            residual = residual - load_register(roots + (stride + row))
            store(values + row, 0, residual * root)
            squares = multiply_add(residual, residual, squares)
            sums, weight = multiply_add(residual, root, sums), multiply_add(root, root, weight)
        _add_register(get_pointer(lanes), squares)
        _add_register(get_pointer(lanes) + LANES, sums)
        _add_register(get_pointer(lanes) + 2 * LANES, weight)
        if gradients.size and by_row:
            _multiply_fibers(
                fibers, distance + rows // 2 * row_step, unshifted, shift, values, part, True
            )
        elif gradients.size:
            _multiply_fibers(
                fibers, distance + columns // 2 * step, shift, unshifted, part, values, False
            )
        for column in range(0, gradients.shape[1], LANES):
            _add_register(total + column, load_register(part + column))


@inline_function
def _add_register(out: Any, register: Any) -> None:
    store(out, 0, load_register(out) + register)


def compute_residual_sums(
    block: RowBlock,
    transform: ColumnTransform,
    coefficients: Float64Array,
    threads: int | None,
    with_gradient: bool,
) -> ResidualSums:
    """Requires `is_supported`. A non-finite value makes the sums NaN, even at weight 0."""
    X = block.x[0]
    columns = X.shape[1]
    shift, exponent = transform.shift[-1:], transform.exponent[-1:]
    target_transform = replace(
        transform, terms=get_polynomial_terms(0), shift=shift, exponent=exponent
    )
    target_layout = PanelLayout.from_block(RowBlock((), block.y, block.weights), target_transform)
    if X.strides[1] == X.itemsize:
        block_rows = max(1, _BLOCK_VALUES_BY_ROW // (columns * UNROLL)) * UNROLL
    else:
        block_rows = _BLOCK_ROWS_BY_COLUMN
    block_rows -= block_rows % STRIP if block_rows > STRIP else 0
    model = allocate_aligned(3, (max(columns, block_rows) // LANES + 2) * LANES)
    model[0, :columns], model[1, :columns] = transform.shift[:-1], coefficients[1:, 0]
    x = X.ctypes.data, *X.strides, columns, X.itemsize
    width = (columns // LANES + 2) * LANES if with_gradient else 0

    def run_task(rows: slice) -> Float64Array:
        gradients, lanes = allocate_aligned(2, width), np.zeros((3, LANES))
        span, intercept = (rows.start, rows.stop, block_rows), float(coefficients[0, 0])
        panel = target_layout.allocate_panel(block_rows)
        _accumulate_residuals(x, target_layout, span, panel, model, intercept, gradients, lanes)
        return np.concatenate([lanes.ravel(), gradients[0]])

    total = np.zeros(3 * LANES + width)
    with np.errstate(all="ignore"):
        for sums in map_ordered(run_task, split_tasks(len(X), columns, block_rows), threads):
            total += sums
        squares, constant, weight = total[: 3 * LANES].reshape(3, LANES).sum(axis=1)
    gradient = np.append(constant, total[3 * LANES :][:columns])[:, None]
    return ResidualSums(np.array([squares]), gradient, float(weight))
