"""Centered moments of LANES sets of rows, and their merge. `q` counts the columns of [X y]."""

from typing import Any, NamedTuple

from gramfit.core.types import Precision
from gramfit.kernels.numba.batched_numbers import (
    add_product,
    advance,
    compute_scale,
    get_data,
    is_double_double,
    make_number,
    maximum,
    negate_number,
    replace_zero,
    scale_number,
    select_number,
    subtract,
    to_float64,
    view_array,
)
from gramfit.kernels.numba.jit import inline_function
from gramfit.kernels.numba.simd import LANES, select_if_less, select_if_zero, zeros

COUNT, MAX_WEIGHT, _HEADER = range(3)
MERGE_SCRATCH_ARRAYS = 4  # a merge needs this many times q + 1 vectors of scratch


class CenteredMoments(NamedTuple):
    """Consecutive arrays of numbers."""

    header: Any
    shift: Any
    scale: Any  # only in double-double: the divisor of each column, then of the weights
    weight: Any
    offset: Any
    products: Any  # the upper triangle, row by row


def count_fields(q: int, precision: Precision) -> int:
    sums = 1 + q + q * (q + 1) // 2
    return _HEADER + q + (q + 1 + 2 * sums if precision is Precision.DOUBLE_DOUBLE else sums)


@inline_function
def view_moments(start: Any, q: int, prototype: Any) -> CenteredMoments:
    header = view_array(start, 0.0)
    shift = advance(header, _HEADER, 0.0)
    scale = advance(shift, q, 0.0)
    weight = advance(scale, q + 1 if is_double_double(prototype) else 0, prototype)
    return CenteredMoments(
        header,
        shift,
        scale,
        weight,
        advance(weight, 1, prototype),
        advance(weight, 1 + q, prototype),
    )


@inline_function
def clear_moments(moments: CenteredMoments, fields: int) -> None:
    for field in range(fields):
        moments.header[field] = zeros(1)


@inline_function
def read_moments(moments: CenteredMoments, source: Any, lanes: int, fields: int) -> None:
    """Transpose `lanes` consecutive records at `source` into lanes. Other lanes become empty."""
    clear_moments(moments, fields)
    for lane in range(lanes):
        for field in range(fields):
            get_data(moments.header)[field * LANES + lane] = source[lane * fields + field]


@inline_function
def copy_lane(source: CenteredMoments, target: CenteredMoments, lane: int, fields: int) -> None:
    for index in range(lane, fields * LANES, LANES):
        get_data(target.header)[index] = get_data(source.header)[index]


@inline_function
def decay_moments(moments: CenteredMoments, factor: Any, q: int) -> None:
    """Multiply the weight of every row by `factor`."""
    multiplier = make_number(moments.weight[0], factor)
    moments.header[MAX_WEIGHT] = moments.header[MAX_WEIGHT] * factor
    moments.weight[0] = moments.weight[0] * multiplier
    for index in range(q * (q + 1) // 2):
        moments.products[index] = moments.products[index] * multiplier


@inline_function
def exclude_columns(moments: CenteredMoments, lane: int, is_excluded: Any, q: int) -> None:
    """Replace columns by unit vectors orthogonal to all others, each in a row of its own."""
    index = 0
    for i in range(q - 1):
        if is_excluded[i]:
            get_data(moments.header)[COUNT * LANES + lane] += 1.0
            _set_lane(moments.shift, i, lane, 0.0)
            _set_lane(moments.offset, i, lane, 0.0)
        for j in range(i, q):
            if is_excluded[i] or (j < q - 1 and is_excluded[j]):
                _set_lane(moments.products, index, lane, 1.0 if i == j else 0.0)
            index += 1


@inline_function
def _set_lane(array: Any, index: int, lane: int, value: float) -> None:
    data = get_data(advance(array, index, 0.0))
    data[lane] = value
    if is_double_double(array[0]):
        data[LANES + lane] = 0.0


@inline_function
def write_moments(moments: CenteredMoments, target: Any, lanes: int, fields: int) -> None:
    for lane in range(lanes):
        for field in range(fields):
            target[lane * fields + field] = get_data(moments.header)[field * LANES + lane]


@inline_function
def merge_lanes(
    a: CenteredMoments, b: CenteredMoments, out: CenteredMoments, q: int, scratch: Any
) -> None:
    """Merge `a` and `b` into `out`, which may alias either.

    The mean is updated from the operand with the maximum weight, so an outlier of small weight
    causes no rounding error of its own magnitude.
    """
    prototype = a.weight[0]
    a_ratios = view_array(scratch, 0.0)
    b_ratios = advance(a_ratios, q + 1, 0.0)
    mean_difference = advance(b_ratios, q + 1, prototype)
    if is_double_double(prototype):
        for j in range(q + 1):
            scale = compute_scale(maximum(a.scale[j], b.scale[j]))
            inverse = 1.0 / scale
            a_ratios[j] = a.scale[j] * inverse
            b_ratios[j] = b.scale[j] * inverse
            out.scale[j] = scale
    a_max = _rescale(a.header[MAX_WEIGHT], a_ratios, q, prototype)
    b_max = _rescale(b.header[MAX_WEIGHT], b_ratios, q, prototype)
    a_weight = scale_number(a.weight[0], a_ratios[q])
    b_weight = scale_number(b.weight[0], b_ratios[q])
    weight = a_weight + b_weight
    fraction = select_number(a_weight, b_weight, a_max, b_max) / replace_zero(weight)
    step = select_number(negate_number(fraction), fraction, a_max, b_max)
    joint_weight = fraction * select_number(b_weight, a_weight, a_max, b_max)
    out.header[COUNT] = a.header[COUNT] + b.header[COUNT]
    out.header[MAX_WEIGHT] = maximum(b_max, a_max)
    out.weight[0] = weight
    for j in range(q):
        a_shift = _rescale(a.shift[j], a_ratios, j, prototype)
        b_shift = _rescale(b.shift[j], b_ratios, j, prototype)
        a_offset = scale_number(a.offset[j], a_ratios[j])
        b_offset = scale_number(b.offset[j], b_ratios[j])
        delta = subtract(prototype, b_shift, a_shift) + (b_offset - a_offset)
        mean_difference[j] = delta
        out.shift[j] = select_if_less(a_max, b_max, b_shift, a_shift)
        out.offset[j] = add_product(select_number(b_offset, a_offset, a_max, b_max), delta, step)
    index = 0
    for i in range(q):
        weighted = mean_difference[i] * joint_weight
        a_ratio, b_ratio = (a_ratios[i] * a_ratios[q], b_ratios[i] * b_ratios[q])
        for j in range(i, q):
            total = scale_number(a.products[index], a_ratio * a_ratios[j])
            total = total + scale_number(b.products[index], b_ratio * b_ratios[j])
            out.products[index] = add_product(total, weighted, mean_difference[j])
            index += 1


@inline_function
def _rescale(value: Any, ratios: Any, j: int, prototype: Any) -> Any:
    return value * ratios[j] if is_double_double(prototype) else value


@inline_function
def add_row(
    a: CenteredMoments,
    row: Any,
    factor: Any,
    out: CenteredMoments,
    row_moments: CenteredMoments,
    q: int,
    scratch: Any,
) -> None:
    """Merge `a` with one `row`: its values, its weight, then the lo components of its values.

    `factor` multiplies the weight. The products of `row_moments` must be zero. A row of weight 0
    may hold any value.
    """
    prototype, weight = a.weight[0], row[q]
    count, nan_flag = select_if_zero(weight, 0.0, 1.0), weight * 0.0
    for j in range(q):
        value = select_if_zero(count, 0.0, row[j])
        nan_flag = add_product(nan_flag, value, 0.0)
        inverse = zeros(1) + 1.0
        if is_double_double(prototype):
            row_moments.scale[j] = compute_scale(value)
            inverse = 1.0 / compute_scale(value)
        row_moments.shift[j] = value * inverse
        row_moments.offset[j] = make_number(prototype, row[q + 1 + j] * count * inverse)
    if is_double_double(prototype):
        row_moments.scale[q] = compute_scale(weight)
        weight = weight / compute_scale(weight)
    weight = weight * factor
    row_moments.header[COUNT] = count
    row_moments.header[MAX_WEIGHT] = weight
    row_moments.weight[0] = make_number(prototype, weight + nan_flag)
    merge_lanes(a, row_moments, out, q, scratch)


@inline_function
def recenter(moments: CenteredMoments, q: int) -> None:
    """Move each shift to the mean, so that an outlier costs no digits in later merges."""
    for j in range(q):
        shift, offset = moments.shift[j], moments.offset[j]
        mean = shift + to_float64(offset)
        moments.offset[j] = offset - subtract(offset, mean, shift)
        moments.shift[j] = mean
