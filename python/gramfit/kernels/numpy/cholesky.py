"""Cholesky factorization and triangular solves, in float64 or double-double."""

import numpy as np

from gramfit.core.double_double import DoubleDouble, ldexp, match_precision, sqrt, to_float64
from gramfit.core.threads import split_range
from gramfit.core.types import Float64Array, RealArray
from gramfit.kernels.numpy.inner_products import compute_inner_products, split_slices

_BLOCK = 32  # rows eliminated one by one between two matrix products


def _multiply_transposed(a: RealArray, b: RealArray) -> RealArray:
    """aᵀ b."""
    if isinstance(a, DoubleDouble):
        return compute_inner_products(
            split_slices(a.T), split_slices(b.T), lambda left, right: left @ right.T
        )
    return a.T @ b


@np.errstate(all="ignore")
def factorize_cholesky(
    gram: RealArray, pivot_tolerance: Float64Array, threads: int | None
) -> RealArray:
    upper = gram.copy()
    for rows in split_range(len(gram), _BLOCK):
        start, stop = rows.start, rows.stop
        if start:
            upper[rows, start:] -= _multiply_transposed(upper[:start, rows], upper[:start, start:])
        for j in range(start, stop):
            upper[j, :j] = 0.0
            if not to_float64(upper)[j, j] > pivot_tolerance[j]:
                upper[j] = 0.0
                continue
            upper[j, j:] = upper[j, j:] / sqrt(upper[j, j])
            upper[j + 1 : stop, j + 1 :] -= upper[j, j + 1 : stop, None] * upper[j, j + 1 :]
    return upper


@np.errstate(all="ignore")
def solve_triangular(
    cholesky_factor: RealArray, right_hand_side: RealArray, transposed: bool
) -> RealArray:
    right_hand_side = match_precision(cholesky_factor, right_hand_side)
    if transposed:
        return _substitute_forward(cholesky_factor, right_hand_side)
    # The error of a sliced product is relative to the norms, so equilibrate the columns.
    exponent = np.frexp(np.abs(to_float64(cholesky_factor)).max(axis=0))[1]
    reversed_factor = ldexp(cholesky_factor, -exponent)[::-1, ::-1].T
    return ldexp(
        _substitute_forward(reversed_factor, right_hand_side[::-1])[::-1], -exponent[:, None]
    )


def _substitute_forward(upper: RealArray, right: RealArray) -> RealArray:
    x = right.copy()
    for rows in split_range(len(upper), _BLOCK):
        start, stop = rows.start, rows.stop
        if start:
            x[rows] -= _multiply_transposed(upper[:start, rows], x[:start])
        for j in range(start, stop):
            x[j] = x[j] / upper[j, j] if to_float64(upper)[j, j] else 0.0
            x[j + 1 : stop] -= upper[j, j + 1 : stop, None] * x[j]
    return x
