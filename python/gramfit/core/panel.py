"""Packing a block of rows into a cache-resident panel, under a column transform."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, add_exactly, ldexp, sqrt, to_double_double
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.row_block import LOW_BITS, RowBlock
from gramfit.core.types import Float64Array, Precision, RealArray


def pack_panel(
    block: RowBlock,
    transform: ColumnTransform,
    precision: Precision = Precision.FLOAT64,
    order: Literal["C", "F"] = "C",
) -> RealArray:
    """Return sqrt(w) times each design column and target, as (columns, rows of `block`).

    With `order="F"`, packing a row-major block needs no transposition.
    """
    is_double_double = precision is Precision.DOUBLE_DOUBLE
    size, n_variables = transform.design_column_count, transform.terms.n_variables
    panel: RealArray = np.empty((size + block.n_columns - n_variables, block.n_rows), order=order)
    if is_double_double:
        panel = to_double_double(panel)
    panel[0] = 1.0
    column = 0
    for part in block.parts:
        row = 1 + column if column < n_variables else size + column - n_variables
        columns = slice(column, column + part.shape[1])
        out = panel[row : row + part.shape[1]]
        _shift_and_scale(
            part.T, transform.shift[columns, None], transform.exponent[columns, None], out
        )
        column = columns.stop
    expand_monomials(panel, transform.terms)
    if block.weights is not None:
        weights = np.ldexp(block.weights.astype(np.float64), -transform.weight_exponent)
        weights[block.weights < 0] = np.nan  # also where scaling has rounded them to zero
        panel *= sqrt(to_double_double(weights) if is_double_double else weights)
        panel[:, block.weights == 0] = 0.0
    elif transform.weight_exponent:
        panel = ldexp(panel, -transform.weight_exponent // 2)
    return panel


def expand_monomials(panel: RealArray, terms: PolynomialTerms) -> None:
    """Fill the terms of degree 2 and above from the variables in panel[1 : 1 + n_variables]."""
    parent, factor = terms.recurrence
    for term in range(terms.n_variables, terms.count):
        panel[1 + term] = panel[parent[term]] * panel[1 + factor[term]]


def split_int64(values: NDArray[np.int64 | np.uint64]) -> DoubleDouble:
    """Convert `values` to double-double without rounding."""
    low = values & LOW_BITS
    return add_exactly((values - low).astype(np.float64), low * 1.0)


def _shift_and_scale(
    values: NDArray[Any], shift: Float64Array, exponent: NDArray[Any], out: RealArray
) -> None:
    shifted: RealArray = values
    if values.dtype.kind in "iu" and np.abs(values, dtype=np.float64).max(initial=0) >= 2.0**53:
        shifted = split_int64(values)
    elif isinstance(out, DoubleDouble):
        shifted = to_double_double(values.astype(np.float64))
    if exponent.any():
        shifted = shifted if isinstance(shifted, DoubleDouble) else shifted.astype(np.float64)
        shifted, shift = ldexp(shifted, -exponent), np.ldexp(shift, -exponent)
    if isinstance(out, DoubleDouble):
        out[:] = shifted - shift
    elif isinstance(shifted, DoubleDouble):
        out[:] = (shifted - shift).hi
    else:
        np.subtract(shifted, shift, out=out)
