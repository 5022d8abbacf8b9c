"""Sparse rows under a column transform, in blocks for SciPy's products."""

from collections.abc import Callable
from functools import cached_property, reduce
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gramfit.core.column_transform import ColumnTransform, compute_scale_exponent
from gramfit.core.double_double import DoubleDouble, add_exactly, to_double_double
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import map_ordered, split_range
from gramfit.core.types import BoolArray, Float64Array, Int64Array, RealArray
from gramfit.design.shifts import ExactShift, Targets, make_linear_transform, subtract_shift
from gramfit.inputs.sparse import view_rows

_MAX_UNSCALED_MAGNITUDE = 2.0**100  # values within this factor of 1 need no scaling
_CACHED_VALUES = 1 << 15
_MIN_PAIR_ENTRIES = 1 << 19  # enough work for two blocks on separate threads
_MERGED_PAIRS = 4  # larger blocks where possible, since each task waits for the GIL


class SparseBlock(NamedTuple):
    rows: slice
    x: sparse.csr_array
    transposed: sparse.csc_array

    @classmethod
    def from_rows(cls, matrix: sparse.csr_array, rows: slice) -> SparseBlock:
        x = view_rows(matrix, rows)
        transposed = sparse.csc_array(x.shape[::-1])  # x.T would copy the arrays
        transposed.data, transposed.indices, transposed.indptr = x.data, x.indices, x.indptr
        return cls(rows, x, transposed)


class SparseRows:
    """The active rows in float64 under `transform`, which shifts only columns with no zero."""

    def __init__(
        self, matrix: sparse.csr_array, block: RowBlock, transform: ColumnTransform
    ) -> None:
        self.transform, self.targets = transform, Targets.from_block(block, transform)
        self.has_weights = bool((self.targets.weights != 1).any())
        shift, exponent = transform.shift[: matrix.shape[1]], transform.design_exponent[1:]
        is_shifted = shift != 0
        values = matrix.data.astype(np.float64, copy=bool(is_shifted.any()))
        if is_shifted.any():
            entries = _find_entries(matrix, is_shifted)
            values[entries] = subtract_shift(matrix.data[entries], shift[is_shifted])
        if exponent.any():
            values = np.ldexp(values, -exponent[matrix.indices])
        self.x = replace_values(matrix, values)

    @cached_property
    def blocks(self) -> list[SparseBlock]:
        """A partition of the rows that does not depend on the thread count."""
        row_count, column_count = self.x.shape
        # Each block returns a sum for every column, so it must hold many entries per column.
        max_pairs = (self.x.nnz + row_count) // max(_MIN_PAIR_ENTRIES, 16 * column_count)
        block_count = max(1, 2 * -(-max_pairs // _MERGED_PAIRS))
        spans = split_range(row_count, -(-row_count // block_count))
        return [SparseBlock.from_rows(self.x, rows) for rows in spans]

    def sum_blocks(
        self, function: Callable[[SparseBlock], Float64Array], threads: int | None
    ) -> Float64Array:
        return np.asarray(reduce(iadd, map_ordered(function, self.blocks, threads)))

    @np.errstate(all="ignore")
    def compute_residual_sums(
        self, coefficients: RealArray, with_targets: bool, block: SparseBlock
    ) -> tuple[Float64Array, RealArray, float]:
        """Return the fields of ResidualSums for `block`, in the precision of `coefficients`."""
        targets, weights = self.targets.values[block.rows], self.targets.weights[block.rows]
        total_weight = float(weights.sum() if self.has_weights else len(weights))
        if isinstance(coefficients, DoubleDouble):
            rows, columns = block.x.tocoo().coords
            residuals = _multiply(block.x.data, coefficients[1:], columns, rows, len(weights))
            residuals = residuals + coefficients[:1] - (targets if with_targets else 0.0)
            weighted = residuals * weights[:, None]
            sums = _multiply(block.x.data, weighted, rows, 1 + columns, len(coefficients))
            sums[0] = weighted.sum(0)
            return (residuals.hi * weighted.hi).sum(axis=0), sums, total_weight
        slopes, shape = coefficients[1:], (len(weights), coefficients.shape[1])
        errors = block.x @ slopes if slopes.any() else np.zeros(shape)
        errors += coefficients[0]
        if with_targets:
            errors -= targets
        products = errors * weights[:, None] if self.has_weights else errors
        gradient = np.concatenate([[np.einsum("ij->j", products)], block.transposed @ products])
        return np.einsum("ij,ij->j", errors, products), gradient, total_weight


def choose_transform(
    matrix: sparse.csr_array, is_full: BoolArray, block: RowBlock, centered: bool
) -> ColumnTransform:
    """If `centered`, shift the columns `is_full`, which have no zero. Scale extreme magnitudes."""
    shift, exponent = np.zeros(matrix.shape[1]), np.zeros(matrix.shape[1], np.int64)
    full_size = np.zeros(0)
    if centered and is_full.any():
        columns = np.asfortranarray(matrix.data[_find_entries(matrix, is_full)])
        exact = ExactShift.from_range(columns.min(axis=0), columns.max(axis=0), True)
        shift[is_full] = exact.shift
        full_size = np.where(exact.half_range > 0, exact.half_range, exact.magnitude)
    values = matrix.data.astype(np.float64, copy=False)
    if any(_needs_scaling(values[span]) for span in split_range(len(values), _CACHED_VALUES)):
        magnitude = np.zeros(len(shift))
        np.maximum.at(magnitude, matrix.indices, np.abs(values))
        magnitude[is_full & centered] = full_size
        exponent = compute_scale_exponent(magnitude, 1)
    return make_linear_transform(shift, exponent, block, centered)


def _needs_scaling(values: Float64Array) -> bool:
    magnitudes, limit = np.abs(values), _MAX_UNSCALED_MAGNITUDE
    return bool(magnitudes.max() >= limit or values[magnitudes < 1 / limit].any())


def replace_values(matrix: sparse.csr_array, values: Float64Array) -> sparse.csr_array:
    """Return a matrix of `values` that shares the sparsity pattern of `matrix`."""
    return sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _find_entries(matrix: sparse.csr_array, column_mask: BoolArray) -> Int64Array:
    """Return indices into `matrix.data`, as (rows, columns), for columns with no zero."""
    leading, trailing = int(column_mask.argmin()), int(column_mask[::-1].argmin())
    if leading + trailing != np.count_nonzero(column_mask):
        return np.flatnonzero(column_mask.take(matrix.indices)).reshape(matrix.shape[0], -1)
    # Columns at either end of a row need no search.
    first = [matrix.indptr[:-1] + k for k in range(leading)]
    return np.column_stack(first + [matrix.indptr[1:] - k for k in range(trailing, 0, -1)])


def _multiply(
    values: Float64Array, factors: DoubleDouble, columns: Int64Array, rows: Int64Array, count: int
) -> DoubleDouble:
    """Multiply the matrix of `values` at (`rows`, `columns`), with `count` rows, by `factors`."""
    result = to_double_double(np.zeros((count, factors.shape[1])))
    for index in range(factors.shape[1]):
        products = factors[columns, index] * values
        # Round to a grid on which the sum of each row is exact, and sum the remainders separately.
        bound = np.bincount(rows, np.abs(products.hi), count)
        anchor = np.ldexp(1.5, np.frexp(bound)[1] + 1)[rows]
        rounded = (products.hi + anchor) - anchor
        remainder = np.bincount(rows, (products.hi - rounded) + products.lo, count)
        result[:, index] = add_exactly(np.bincount(rows, rounded, count), remainder)
    return result
