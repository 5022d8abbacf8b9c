"""Solving LANES fits at once. Matrices are square, with y last, and use the upper triangle.

A condition is a vector of 1 and 0, so a product of conditions is their conjunction.
"""

import math
from typing import Any, NamedTuple

from gramfit.kernels.batched_protocol import (
    NOT_FINITE,
    OK,
    OVERFLOW,
    REDUNDANT,
    TOO_FEW_ROWS,
    UNDECIDED,
    BatchedOptions,
    BatchedResults,
)
from gramfit.kernels.numba.batched_moments import (
    COUNT,
    MAX_WEIGHT,
    CenteredMoments,
    exclude_columns,
)
from gramfit.kernels.numba.batched_numbers import (
    add_product,
    advance,
    get_data,
    is_double_double,
    make_number,
    maximum,
    negate_number,
    replace_zero,
    select_number,
    to_float64,
    view_array,
)
from gramfit.kernels.numba.jit import inline_function
from gramfit.kernels.numba.simd import LANES, minimum, select_if_less, select_if_zero, sqrt, zeros

_STATUS, _N_ROWS, _R2, _INTERCEPT, _SD, _INTERCEPT_ERROR, _OUTPUT_COUNT = range(7)


class _SolverState(NamedTuple):
    matrix: Any
    mean: Any
    row: Any
    sum_of_squares: Any
    diagonal: Any
    storage_error: Any
    penalty: Any
    reciprocal: Any
    coef: Any
    variance: Any
    outputs: Any


class _Estimates(NamedTuple):
    intercept: Any
    leverage: Any  # of the origin
    residual: Any  # Σ w r²


def count_scratch_vectors(q: int) -> int:
    """Return the scratch size of `solve_lanes`."""
    return 2 * q * (q + 2) + 7 * q + _OUTPUT_COUNT


@inline_function
def solve_lanes(
    moments: CenteredMoments,
    q: int,
    fit_indices: Any,
    options: BatchedOptions,
    results: BatchedResults,
    scratch: Any,
) -> None:
    """Solve each lane into row fit_indices[lane] of `results`. An index of -1 skips the lane."""
    has_undecided = False
    for lane in range(LANES):
        if fit_indices[lane] >= 0 and results.status[fit_indices[lane]] != UNDECIDED:
            fit_indices[lane] = -1
        has_undecided |= fit_indices[lane] >= 0
    if not has_undecided:
        return
    for lane in range(LANES if len(results.excluded) else 0):
        if fit_indices[lane] >= 0:
            exclude_columns(moments, lane, results.excluded[fit_indices[lane]], q)
    prototype = moments.weight[0]
    matrix = view_array(scratch, prototype)
    arrays = advance(matrix, q * (q + 2), 0.0)
    state = _SolverState(
        matrix,
        advance(matrix, q * q, prototype),
        advance(matrix, q * (q + 1), prototype),
        arrays,
        advance(arrays, q, 0.0),
        advance(arrays, 2 * q, 0.0),
        advance(arrays, 3 * q, 0.0),
        advance(arrays, 4 * q, 0.0),
        advance(arrays, 5 * q, 0.0),
        advance(arrays, 6 * q, 0.0),
        advance(arrays, 7 * q, 0.0),
    )
    _prepare_state(state, moments, q, options)
    total, is_resolved = state.diagonal[q - 1], zeros(1) + 1.0
    if not options.intercept and (is_double_double(prototype) or options.ridge > 0):
        # R² is centered if the columns span a constant, that is if centering lowers their rank.
        # In float64 without a penalty, `_is_accurate` has a cheaper test.
        centered_rank = _count_rank(state, moments, q, False, 0.0, options)
        if is_double_double(prototype):
            rank = _count_rank(state, moments, q, True, 0.0, options)
            total = select_if_less(centered_rank, rank, state.sum_of_squares[q - 1], total)
        else:
            is_resolved = 1.0 - (centered_rank < q - 1.0)
    if is_double_double(prototype):
        rank = _count_rank(state, moments, q, not options.intercept, 1.0, options)
        is_resolved = 1.0 - (rank < q - 1.0)
        # Centered sums are more accurate, so the mean is added as a rank-one update.
        _fill_matrix(state, moments, q, False, 1.0)
        _factorize_ldl(state, q, options.moment_error, options)
        if not options.intercept:
            _add_mean_row(state, moments.weight[0], q)
    else:
        _fill_matrix(state, moments, q, not options.intercept, 1.0)
        is_resolved = is_resolved * (1.0 - (_factorize_ldl(state, q, 0.0, options) < q - 1.0))
    estimates = _compute_estimates(state, q, options.intercept)
    if not is_double_double(prototype):
        weight = to_float64(moments.weight[0])
        is_resolved = is_resolved * _is_accurate(state, q, weight, estimates, options)
    _compute_outputs(state, moments, q, is_resolved, estimates, options)
    state.outputs[_R2] = 1.0 - select_if_less(0.0, total, estimates.residual / total, 0.0)
    _write_results(state, q - 1, fit_indices, options, results)


@inline_function
def _prepare_state(
    state: _SolverState, moments: CenteredMoments, q: int, options: BatchedOptions
) -> None:
    prototype = weight = moments.weight[0]
    remaining_weight = to_float64(weight - make_number(prototype, moments.header[MAX_WEIGHT]))
    remaining_fraction = maximum(remaining_weight, 0.0) / to_float64(weight)
    index = 0
    for j in range(q):
        mean = moments.offset[j] + make_number(prototype, moments.shift[j])
        centered = to_float64(moments.products[index])
        mean_square = to_float64(weight) * to_float64(mean) * to_float64(mean)
        ridge = zeros(1)
        if j < q - 1:
            stored = centered + mean_square * remaining_fraction
            state.storage_error[j] = options.squared_storage_error[j] * stored
            ridge = ridge + options.ridge
            if is_double_double(prototype) and options.ridge > 0:
                scaled_root = sqrt(ridge) / sqrt(moments.scale[q]) / moments.scale[j]
                ridge = minimum(scaled_root * scaled_root, options.max_sum**3)
        state.mean[j] = mean
        state.penalty[j] = ridge
        state.sum_of_squares[j] = centered
        state.diagonal[j] = (centered if options.intercept else centered + mean_square) + ridge
        index += q - j


@inline_function
def _fill_matrix(
    state: _SolverState, moments: CenteredMoments, q: int, about_zero: bool, penalty_factor: float
) -> None:
    index = 0
    for i in range(q):
        total = state.mean[i] * moments.weight[0]
        for j in range(i, q):
            entry = moments.products[index]
            if about_zero:
                entry = add_product(entry, total, state.mean[j])
            state.matrix[i * q + j] = entry
            index += 1
        penalty = make_number(total, state.penalty[i] * penalty_factor)
        state.matrix[i * q + i] = state.matrix[i * q + i] + penalty


@inline_function
def _factorize_ldl(
    state: _SolverState, q: int, relative_tolerance: float, options: BatchedOptions
) -> Any:
    """Overwrite the matrix with D and the unit triangular U of matrix = UᵀDU.

    A pivot of X at or below its tolerance becomes zero, as does its row. Return the rank of X.
    """
    matrix, rank = state.matrix, zeros(1)
    zero, one = make_number(matrix[0], 0.0), make_number(matrix[0], 1.0)
    for j in range(q - 1):
        pivot = matrix[j * q + j]
        pivot_tolerance = relative_tolerance * state.sum_of_squares[j] + 1 / options.max_sum**3
        inverse = select_number(one / pivot, zero, pivot_tolerance, to_float64(pivot))
        rank = rank + (pivot_tolerance < to_float64(pivot))
        state.reciprocal[j] = to_float64(inverse)
        matrix[j * q + j] = select_number(pivot, zero, pivot_tolerance, to_float64(pivot))
        for i in range(j + 1, q):
            multiplier = matrix[j * q + i] * inverse
            negated = negate_number(multiplier)
            for k in range(i, q):
                entry = add_product(matrix[i * q + k], negated, matrix[j * q + k])
                matrix[i * q + k] = entry
            matrix[j * q + i] = multiplier
    return rank


@inline_function
def _count_rank(
    state: _SolverState,
    moments: CenteredMoments,
    q: int,
    about_zero: bool,
    penalty_factor: float,
    options: BatchedOptions,
) -> Any:
    """Count the columns of X whose pivot exceeds the errors of storage and of the moments."""
    _fill_matrix(state, moments, q, about_zero, penalty_factor)
    matrix, prototype = state.matrix, state.matrix[0]
    tolerance = options.moment_error if is_double_double(prototype) else options.residual_tolerance
    for j in range(q - 1):
        entry = matrix[j * q + j]
        margin = state.storage_error[j] + tolerance * to_float64(entry)
        matrix[j * q + j] = entry - make_number(prototype, margin)
    return _factorize_ldl(state, q, 0.0, options)


@inline_function
def _add_mean_row(state: _SolverState, weight: Any, q: int) -> None:
    """Update the factors by Givens rotations without square roots."""
    matrix, row = state.matrix, state.row
    for j in range(q):
        row[j] = state.mean[j]
    for j in range(q):
        before, weighted = matrix[j * q + j], weight * row[j]
        pivot = before + weighted * row[j]
        inverse = make_number(pivot, 1.0) / replace_zero(pivot)
        cosine = select_number(before * inverse, inverse, 0.0, to_float64(pivot))
        sine = weighted * inverse
        for k in range(j + 1, q):
            rest, entry = row[k], matrix[j * q + k]
            row[k] = rest - entry * row[j]
            matrix[j * q + k] = entry * cosine + rest * sine
        matrix[j * q + j] = pivot
        state.reciprocal[j] = to_float64(inverse)
        weight = weight * cosine


@inline_function
def _compute_estimates(state: _SolverState, q: int, has_intercept: bool) -> _Estimates:
    """Invert U in place, column by column. The last column becomes minus the coefficients."""
    matrix, intercept, leverage = state.matrix, zeros(1), zeros(1)
    for k in range(q):
        projected = state.mean[k]
        reciprocal = state.reciprocal[k] if k < q - 1 else zeros(1)
        for i in range(k):
            entry = matrix[i * q + k]
            for j in range(i + 1, k):
                entry = add_product(entry, matrix[i * q + j], matrix[j * q + k])
            state.coef[i] = coef = to_float64(entry)
            state.variance[i] = state.variance[i] + coef * reciprocal * coef
            matrix[i * q + k] = negate_number(entry)
            projected = add_product(projected, state.mean[i], negate_number(entry))
        state.variance[k] = reciprocal
        intercept = to_float64(projected)
        leverage = leverage + intercept * reciprocal * intercept
    residual = to_float64(matrix[q * q - 1])
    for j in range(q - 1):
        residual = residual - state.penalty[j] * state.coef[j] * state.coef[j]
    return _Estimates(intercept if has_intercept else zeros(1), leverage, maximum(residual, 0.0))


@inline_function
def _is_accurate(
    state: _SolverState, q: int, weight: Any, estimates: _Estimates, options: BatchedOptions
) -> Any:
    """Propagate `moment_error` through the solve, and compare the bounds with the tolerances."""
    intercept, leverage, residual = estimates
    total, y_sum_of_squares = state.diagonal[q - 1], state.sum_of_squares[q - 1]
    y_mean = to_float64(state.mean[q - 1])
    inflation, storage_ratio, magnitude, parts = zeros(1), zeros(1), total, y_mean * y_mean
    max_sum, min_sum = maximum(weight, total), minimum(weight, total)
    for j in range(q - 1):
        coef, diagonal, mean = (state.coef[j], state.diagonal[j], to_float64(state.mean[j]))
        inflation = inflation + state.variance[j] * diagonal
        storage_ratio = storage_ratio + state.variance[j] * state.storage_error[j]
        magnitude = magnitude + coef * coef * diagonal
        parts = parts + coef * coef * mean * mean
        max_sum, min_sum = maximum(max_sum, diagonal), minimum(min_sum, diagonal)
    ratio = options.moment_error / options.coefficient_tolerance
    error = ratio * ratio * magnitude * inflation
    is_accurate = (
        (max_sum < options.max_sum)
        * (1 / options.max_sum < min_sum)
        * (options.moment_error * inflation < options.residual_tolerance)
        * (ratio * magnitude < total)
        * (storage_ratio < options.storage_error_tolerance)
    )
    for j in range(q - 1):
        coef, diagonal = state.coef[j], state.diagonal[j]
        allowed = maximum(coef * coef * diagonal, y_sum_of_squares)
        is_accurate = is_accurate * (error * (state.variance[j] * diagonal) < allowed)
    if options.intercept:
        error = error * leverage * weight + ratio * ratio * (parts * weight + magnitude)
        allowed = maximum(intercept * intercept * weight, y_sum_of_squares)
        is_accurate = is_accurate * (error < allowed)
    elif options.ridge == 0:
        # The fraction of a constant's squared norm outside the span of the columns.
        bound = storage_ratio + 4.0 * q * options.moment_error * inflation
        is_accurate = is_accurate * (bound < 1.0 - weight * leverage)
    if options.standard_errors:
        allowed = options.residual_tolerance * residual
        is_accurate = is_accurate * (options.moment_error * magnitude < allowed)
    return is_accurate


@inline_function
def _compute_outputs(
    state: _SolverState,
    moments: CenteredMoments,
    q: int,
    is_resolved: Any,
    estimates: _Estimates,
    options: BatchedOptions,
) -> None:
    """Compute the status and the results in the data's units. Variances become standard errors."""
    intercept, leverage, residual = estimates
    double_double, weight = (is_double_double(moments.weight[0]), to_float64(moments.weight[0]))
    count, one = moments.header[COUNT], zeros(1) + 1.0
    y_root = sqrt(moments.scale[q - 1]) if double_double else one
    sd = zeros(1)
    if options.standard_errors:
        residual_df = count - float(q - 1 + options.intercept)
        sd = select_if_less(0.0, residual_df, sqrt(residual / residual_df), math.nan)
        weight_root = sqrt(moments.scale[q]) if double_double else one
        state.outputs[_SD] = sd * y_root * weight_root * y_root
        state.outputs[_INTERCEPT_ERROR] = sd * sqrt(1.0 / weight + leverage) * (y_root * y_root)
    intercept = intercept * (y_root * y_root) + 0.0
    overflow = intercept * 0.0
    for j in range(q - 1):
        # Apply the scale in two halves, so that no intermediate value overflows.
        unit = y_root / sqrt(moments.scale[j]) if double_double else one
        state.coef[j] = state.coef[j] * unit * unit + 0.0
        overflow = overflow + state.coef[j] * 0.0
        if options.standard_errors:
            state.variance[j] = sd * sqrt(state.variance[j]) * unit * unit
    status = select_if_zero(overflow, float(OK), float(OVERFLOW))
    status = select_if_zero(is_resolved, float(REDUNDANT if double_double else UNDECIDED), status)
    status = select_if_less(-1.0, weight, status, float(NOT_FINITE))
    state.outputs[_STATUS] = select_if_less(count, options.min_rows, float(TOO_FEW_ROWS), status)
    state.outputs[_N_ROWS] = count
    state.outputs[_INTERCEPT] = intercept


@inline_function
def _write_results(
    state: _SolverState, p: int, fit_indices: Any, options: BatchedOptions, results: BatchedResults
) -> None:
    for lane in range(LANES):
        fit, outputs = fit_indices[lane], get_data(state.outputs) + lane
        if fit < 0:
            continue
        status = int(outputs[_STATUS * LANES])
        mask = 1.0 if status == OK else math.nan
        results.status[fit] = status
        results.n_rows[fit] = int(outputs[_N_ROWS * LANES])
        results.r2[fit] = outputs[_R2 * LANES] * mask
        results.intercept[fit] = outputs[_INTERCEPT * LANES] * mask
        for j in range(p):
            results.coef[fit, j] = get_data(state.coef)[j * LANES + lane] * mask
        if options.standard_errors:
            results.errors[fit, 0] = outputs[_SD * LANES] * mask
            results.errors[fit, 1] = outputs[_INTERCEPT_ERROR * LANES] * mask
            for j in range(p):
                results.errors[fit, 2 + j] = get_data(state.variance)[j * LANES + lane] * mask
