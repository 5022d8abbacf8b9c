"""Double-double inner products from BLAS, by Ozaki's splitting into slices with exact products."""

from collections.abc import Callable

import numpy as np

from gramfit.core.double_double import DoubleDouble, add_exactly
from gramfit.core.types import Float64Array

_SLICE_BITS = 26


def split_slices(
    rows: DoubleDouble,
) -> tuple[Float64Array, Float64Array, Float64Array, Float64Array]:
    """Return four matrices that sum to `rows`, each about 2**-21 of the previous one."""
    first, remainder = _extract_slice(rows.hi)
    second, remainder = _extract_slice(remainder)
    third, remainder = _extract_slice(remainder)
    return first, second, third, remainder + rows.lo


def _extract_slice(rows: Float64Array) -> tuple[Float64Array, Float64Array]:
    # Each row is rounded to a grid 26 bits below its norm. By Cauchy-Schwarz, every partial sum
    # of products of two such rows fits 53 bits, in whatever order BLAS adds them.
    norm = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    bias = np.ldexp(1.5, np.frexp(norm)[1] + 52 - _SLICE_BITS)
    leading = (rows + bias) - bias
    return leading, rows - leading


def compute_inner_products(
    left: tuple[Float64Array, ...],
    right: tuple[Float64Array, ...],
    multiply: Callable[[Float64Array, Float64Array], Float64Array],
) -> DoubleDouble:
    """Apply `multiply` to two sliced matrices, with an error of 2**-100 of the rows' norms."""
    a1, a2, a3, a4 = left
    b1, b2, b3, b4 = right
    b34 = b3 + b4
    small = (
        multiply(a1, b4) + multiply(a4, b1 + b2 + b34) + multiply(a2, b34) + multiply(a3, b2 + b34)
    )
    total = add_exactly(multiply(a2, b2), small)
    for a, b in ((a1, b3), (a3, b1), (a1, b2), (a2, b1), (a1, b1)):
        total = total + multiply(a, b)
    return total
