"""Solving a batch of fits at once. Each matrix is (columns, columns, fits), with y last."""

import numpy as np

from gramfit.core.double_double import match_precision, to_float64
from gramfit.core.types import BoolArray, Float64Array, Int64Array, RealArray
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
from gramfit.kernels.numpy.batched_moments import (
    CenteredMoments,
    get_triangle_indices,
    scale_number,
    select_number,
)


def solve_unpacked(
    moments: CenteredMoments,
    fit_indices: Int64Array,
    options: BatchedOptions,
    results: BatchedResults,
) -> None:
    p = len(options.squared_storage_error)
    if len(results.excluded):
        moments = moments.exclude_columns(np.pad(results.excluded[fit_indices].T, ((0, 1), (0, 0))))
    on_x, on_all = (np.arange(p),) * 2, (np.arange(p + 1),) * 2
    weight, mean = to_float64(moments.weight), moments.offset + moments.shift
    centered = match_precision(mean, np.zeros((p + 1, p + 1, len(fit_indices))))
    centered[get_triangle_indices(p + 1)] = moments.products
    sum_of_squares = to_float64(centered)[on_all]
    remaining_fraction = np.maximum(to_float64(moments.weight - moments.max_weight), 0.0) / weight
    stored = sum_of_squares + weight * to_float64(mean) ** 2 * remaining_fraction
    storage_error = options.squared_storage_error[:, None] * stored[:p]

    def add_mean(matrix: RealArray) -> RealArray:
        return matrix + (mean * moments.weight)[:, None] * mean

    # R² is centered if the columns span a constant, that is if centering lowers their rank.
    may_span_constant = np.zeros(len(fit_indices), bool)
    if not options.intercept and options.is_double_double:
        rank = _count_rank(add_mean(centered), storage_error, options)
        may_span_constant = _count_rank(centered, storage_error, options) < rank
    elif not options.intercept and options.ridge:  # the penalty hides it from `leverage`
        may_span_constant = _count_rank(centered, storage_error, options) < p

    root = np.sqrt(moments.scale) if options.is_double_double else np.ones((p + 2, 1))
    penalty = np.zeros((p, 1))
    if options.ridge:
        scaled_root = np.sqrt(options.ridge) / root[-1] / root[:p] ** 2
        penalty = np.minimum(scaled_root**2, options.max_sum**3)
        centered[on_x] = centered[on_x] + penalty
    gram = centered if options.intercept else add_mean(centered)
    diagonal = to_float64(gram)[on_all]

    if options.is_double_double:
        is_resolved = _count_rank(gram, storage_error, options) == p
        # Centered sums are more accurate, so the mean is added as a rank-one update.
        upper = centered
        pivots = _factorize_ldl(
            upper,
            np.append(options.moment_error * sum_of_squares[:p], 0 * sum_of_squares[p:], axis=0),
        )
        if not options.intercept:
            _add_row(upper, pivots, mean.copy(), moments.weight)
    else:
        upper = gram
        pivots = _factorize_ldl(upper, np.zeros(p + 1))
    inverse = _invert_triangle(upper)
    pivots = to_float64(pivots)
    coef = -to_float64(inverse)[:p, p]
    projected = to_float64((mean[:, None] * inverse).sum(0))
    intercept = projected[p] if options.intercept else np.zeros(len(fit_indices))
    variances = (to_float64(inverse)[:p, :p] ** 2 / pivots[:p]).sum(axis=1)
    leverage = (projected[:p] ** 2 / pivots[:p]).sum(axis=0)
    residual = np.maximum(pivots[p] - (penalty * coef * coef).sum(axis=0), 0.0)
    total = np.where(may_span_constant, sum_of_squares[p], diagonal[p])
    r2 = 1 - np.where(total > 0, residual / total, 0.0)

    if not options.is_double_double:
        # Propagate `moment_error` through the solve. The bounds are squared.
        inflation = (variances * diagonal[:p]).sum(axis=0)
        magnitude = (coef**2 * diagonal[:p]).sum(axis=0) + diagonal[p]
        squared_ratio = (options.moment_error / options.coefficient_tolerance) ** 2
        error = squared_ratio * magnitude * inflation
        allowed = np.maximum(coef**2, sum_of_squares[p] / diagonal[:p])
        storage_ratio = (storage_error * variances).sum(axis=0)
        is_resolved = (
            _is_in_range(np.vstack([diagonal, weight]), options)
            & ~may_span_constant
            & (pivots[:p] > 0).all(axis=0)
            & (options.moment_error * inflation <= options.residual_tolerance)
            & (options.moment_error * magnitude <= options.coefficient_tolerance * diagonal[p])
            & (storage_ratio <= options.storage_error_tolerance)
            & (error * variances <= allowed).all(axis=0)
        )
        if options.intercept:
            parts = ((mean[:p] * coef) ** 2).sum(axis=0) + mean[p] ** 2 + magnitude / weight
            allowed = np.maximum(intercept**2, sum_of_squares[p] / weight)
            is_resolved &= error * leverage + squared_ratio * parts <= allowed
        elif not options.ridge:
            # The fraction of a constant's squared norm outside the span of the columns.
            is_resolved &= (
                1 - weight * leverage
                > storage_ratio + 4 * (p + 1) * options.moment_error * inflation
            )
        if options.standard_errors:
            is_resolved &= options.moment_error * magnitude <= options.residual_tolerance * residual

    # Apply the scale in two halves, so that no intermediate value overflows.
    unit = root[p] / root[:p]
    coef, intercept = coef * unit * unit + 0.0, intercept * root[p] ** 2 + 0.0
    finite = np.isfinite(coef).all(axis=0) & np.isfinite(intercept)
    status = np.select(
        [moments.count < options.min_rows, np.isnan(weight), ~is_resolved, ~finite],
        [TOO_FEW_ROWS, NOT_FINITE, REDUNDANT if options.is_double_double else UNDECIDED, OVERFLOW],
        OK,
    )
    columns = [(results.r2, r2), (results.intercept, intercept), (results.coef, coef)]
    if options.standard_errors:
        residual_df = moments.count - p - options.intercept
        sd = np.sqrt(residual / np.where(residual_df > 0, residual_df, np.nan))
        errors = [
            sd * root[p] * root[-1] * root[p],
            sd * np.sqrt(1 / weight + leverage) * root[p] ** 2,
            sd * np.sqrt(variances) * unit * unit,
        ]
        columns.append((results.errors, np.vstack(errors)))
    is_undecided = results.status[fit_indices] == UNDECIDED
    rows = fit_indices[is_undecided]
    results.status[rows], results.n_rows[rows] = status[is_undecided], moments.count[is_undecided]
    for out, values in columns:
        out[rows] = np.where(status == OK, values, np.nan)[..., is_undecided].T


def _count_rank(
    gram: RealArray, storage_error: Float64Array, options: BatchedOptions
) -> Int64Array:
    """Count the columns of X whose pivot exceeds the errors of storage and of `gram`."""
    p = len(storage_error)
    tolerance = options.moment_error if options.is_double_double else options.residual_tolerance
    reduced, on_x = gram[:p, :p].copy(), (np.arange(p),) * 2
    reduced[on_x] = reduced[on_x] - (storage_error + tolerance * to_float64(gram)[on_x])
    pivots = to_float64(_factorize_ldl(reduced, np.zeros(p)))
    return np.asarray((pivots > options.max_sum**-3).sum(axis=0))


def _is_in_range(sums: Float64Array, options: BatchedOptions) -> BoolArray:
    return np.asarray(((sums < options.max_sum) & (sums > 1 / options.max_sum)).all(axis=0))


def _factorize_ldl(matrix: RealArray, pivot_tolerance: Float64Array) -> RealArray:
    """Overwrite the upper triangle with the unit triangular U of matrix = UᵀDU, and return D.

    A pivot at or below its `pivot_tolerance` becomes zero, as does the rest of its row.
    """
    pivots = matrix[0].copy()
    for j in range(len(matrix)):
        kept = to_float64(matrix)[j, j] > pivot_tolerance[j]
        pivots[j] = scale_number(matrix[j, j], kept)
        row = matrix[j, j + 1 :].copy()
        matrix[j, j + 1 :] = scale_number(row, kept) / (pivots[j] + ~kept * 1.0)
        matrix[j + 1 :, j + 1 :] -= row[:, None] * matrix[j, j + 1 :]
    return pivots


def _add_row(upper: RealArray, pivots: RealArray, row: RealArray, weight: RealArray) -> None:
    """Update the factors for one more row, by Givens rotations without square roots."""
    one = match_precision(weight, np.ones(weight.shape))
    for j in range(len(upper)):
        weighted = weight * row[j]
        pivot = pivots[j] + weighted * row[j]
        is_zero = to_float64(pivot) == 0
        divisor = select_number(is_zero, one, pivot)
        cosine, sine = select_number(is_zero, one, pivots[j] / divisor), weighted / divisor
        rest = row[j + 1 :].copy()
        row[j + 1 :] = rest - upper[j, j + 1 :] * row[j]
        upper[j, j + 1 :] = upper[j, j + 1 :] * cosine + rest * sine
        pivots[j], weight = pivot, weight * cosine


def _invert_triangle(upper: RealArray) -> RealArray:
    """Invert a unit upper triangle. The last column of the result is minus the coefficients."""
    inverse = match_precision(upper, np.zeros(upper.shape))
    for j in reversed(range(len(upper))):
        inverse[j, j] = 1.0
        inverse[:j, j:] -= upper[:j, j, None] * inverse[j, j:]
    return inverse
