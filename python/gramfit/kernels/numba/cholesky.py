"""Cholesky factorization and triangular solves, in float64 or double-double.

Both substitute row by row: x[i] = (b[i] - Σ U[k, i] x[k]) / U[i, i]. They work on strips of STRIP
columns, stored as (strips, components, rows, STRIP), whose rows fill a few registers.
"""

from functools import partial
from typing import Any

import numpy as np

from gramfit.core.double_double import DoubleDouble, match_precision
from gramfit.core.threads import map_ordered, split_range
from gramfit.core.types import Float64Array, RealArray
from gramfit.kernels.numba.double_double import (
    add_exactly,
    compute_sqrt_error,
    divide_pairs,
    multiply_pairs,
)
from gramfit.kernels.numba.jit import compile_kernel, inline_function
from gramfit.kernels.numba.simd import (
    LANES,
    STRIP,
    UNROLL,
    allocate_aligned,
    get_pointer,
    load_strip,
    multiply_add,
    sqrt,
    store,
    zeros,
)

_TASK_STEPS = 1 << 18  # updates of one row of a strip: about a millisecond
_NORMALIZATION_INTERVAL = 16  # unnormalized lo components lose digits over more steps


def _get_components(matrix: RealArray) -> tuple[Float64Array, ...]:
    return (matrix.hi, matrix.lo) if isinstance(matrix, DoubleDouble) else (matrix,)


def _to_strips(matrix: RealArray) -> Float64Array:
    components, spans = _get_components(matrix), split_range(matrix.shape[1], STRIP)
    strips = allocate_aligned(len(spans), len(components), len(matrix), STRIP)
    for strip, span in zip(strips, spans, strict=True):
        for out, component in zip(strip, components, strict=True):
            out[:, : span.stop - span.start] = component[:, span]
    return strips


def _from_strips(strips: Float64Array, columns: int) -> RealArray:
    components = np.empty((*strips.shape[1:3], columns))
    for strip, span in zip(strips, split_range(columns, STRIP), strict=True):
        components[:, :, span] = strip[:, :, : span.stop - span.start]
    return DoubleDouble(*components) if len(components) == 2 else components[0]


@inline_function
def _eliminate_row(
    out: Any, x: Any, lo_offset: int, u: Any, u_lo: Any, u_step: int, count: int
) -> None:
    """out -= Σ u[k] x[k]. The lo components are at `lo_offset`, which is 0 in float64."""
    hi = load_strip(out)
    if lo_offset:
        lo = load_strip(out + lo_offset)
        for k in range(count):
            row = x + k * STRIP
            values, values_lo = (load_strip(row), load_strip(row + lo_offset))
            term, term_lo = multiply_pairs(values, values_lo, -u[k * u_step], -u_lo[k * u_step])
            hi, error = add_exactly(hi, term)
            lo = lo + (error + term_lo)
            if (count - 1 - k) % _NORMALIZATION_INTERVAL == 0:
                hi, lo = add_exactly(hi, lo)
        store(out + lo_offset, LANES, lo)
    else:
        total = zeros(UNROLL)
        for k in range(count):
            total = multiply_add(load_strip(x + k * STRIP), u[k * u_step], total)
        hi = hi - total
    store(out, LANES, hi)


@inline_function
def _divide_row(out: Any, lo_offset: int, pivot: float, pivot_lo: float) -> None:
    """out /= pivot. A pivot of 0 marks a dropped column, and gives zeros."""
    hi, lo = load_strip(out), load_strip(out + lo_offset)
    if pivot == 0:
        hi = lo = zeros(UNROLL)
    elif lo_offset:
        hi, lo = divide_pairs(hi, lo, pivot, pivot_lo)
    else:
        hi = hi / pivot
    store(out + lo_offset, LANES, lo)
    store(out, LANES, hi)


@compile_kernel
def _factorize_rows(
    strips: Float64Array, pivot_tolerance: Float64Array, diagonal_strip: int, first: int, stop: int
) -> None:
    """Compute, in strips `first` to `stop`, the rows whose diagonal is in `diagonal_strip`."""
    _, component_count, size, _ = strips.shape
    lo_offset = (component_count - 1) * size * STRIP
    diagonal = get_pointer(strips) + diagonal_strip * component_count * size * STRIP
    for strip in range(first, stop):
        x = get_pointer(strips) + strip * component_count * size * STRIP
        for lane in range(min(STRIP, size - diagonal_strip * STRIP)):
            row = diagonal_strip * STRIP + lane
            out, u = x + row * STRIP, diagonal + lane
            _eliminate_row(out, x, lo_offset, u, u + lo_offset, STRIP, row)
            pivot, pivot_lo = u[row * STRIP], u[lo_offset + row * STRIP]
            if strip == diagonal_strip:
                root = sqrt(pivot) if pivot > pivot_tolerance[row] else 0.0
                pivot, pivot_lo = root, compute_sqrt_error(root, pivot, pivot_lo)
                for earlier in range(lane):
                    out[earlier] = out[lo_offset + earlier] = 0.0
            _divide_row(out, lo_offset, pivot, pivot_lo)


def factorize_cholesky(
    gram: RealArray, pivot_tolerance: Float64Array, threads: int | None
) -> RealArray:
    strips, pivot_tolerance = _to_strips(gram), np.array(pivot_tolerance, np.float64)

    def factorize_strips(index: int, span: slice) -> None:
        _factorize_rows(
            strips, pivot_tolerance, index, index + 1 + span.start, index + 1 + span.stop
        )

    for index in range(len(strips)):
        strips[index, :, (index + 1) * STRIP :] = 0.0
        _factorize_rows(strips, pivot_tolerance, index, index, index + 1)
        spans = split_range(len(strips) - index - 1, 1 + _TASK_STEPS // ((index + 1) * STRIP**2))
        list(map_ordered(partial(factorize_strips, index), spans, threads))
    return _from_strips(strips, len(gram))


@compile_kernel
def _substitute_strips(
    upper: Float64Array, upper_lo: Float64Array, transposed: bool, strips: Float64Array
) -> None:
    count, component_count, size, _ = strips.shape
    lo_offset = (component_count - 1) * size * STRIP
    hi, lo = get_pointer(upper), get_pointer(upper_lo)
    for strip in range(count):
        x = get_pointer(strips) + strip * component_count * size * STRIP
        for solved_count in range(size):
            row = solved_count if transposed else size - 1 - solved_count
            out, diagonal = x + row * STRIP, row * size + row
            solved = x if transposed else out + STRIP
            index, step = (row, size) if transposed else (diagonal + 1, 1)
            _eliminate_row(out, solved, lo_offset, hi + index, lo + index, step, solved_count)
            _divide_row(out, lo_offset, hi[diagonal], lo[diagonal])


def solve_triangular(
    cholesky_factor: RealArray, right_hand_side: RealArray, transposed: bool
) -> RealArray:
    strips = _to_strips(match_precision(cholesky_factor, right_hand_side))
    components = [
        np.require(component, np.float64, ("C", "A", "W"))
        for component in _get_components(cholesky_factor)
    ]
    for span in split_range(len(strips), 1 + _TASK_STEPS // max(1, len(cholesky_factor)) ** 2):
        _substitute_strips(components[0], components[-1], bool(transposed), strips[span])
    return _from_strips(strips, right_hand_side.shape[1])
