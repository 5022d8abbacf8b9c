"""Matrices with one row for each level of a categorical column, dense or sparse."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
lazy from scipy import sparse

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import (
    DoubleDouble,
    add_exactly,
    ldexp,
    match_precision,
    multiply_split,
    round_to_bits,
    to_double_double,
    to_float64,
)
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import split_range
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.kernels.protocol import Kernels
lazy from gramfit.design.sparse_moments import compute_sparse_products
lazy from gramfit.design.sparse_rows import replace_values

_BLOCK_VALUES = 1 << 16  # keeps double-double temporaries in cache
_SPARSE_PRODUCT_COST = 400  # of a product in a sparse Gram matrix, relative to a dense one
_MAX_DENSE_VALUES_PER_ENTRY = 16
_MAX_SMALL_VALUE_COUNT = 1 << 17  # up to here, the overhead of sparse matrices dominates

type Entries = tuple[Int64Array, Int64Array, RealArray]  # rows, columns and values


class LevelMatrix(Protocol):
    """A matrix A in either precision. Results have the precision of A."""

    def scale_rows(self, factors: RealArray) -> Self:
        """Return diag(factors) A."""

    def select_rows(self, rows: slice | Int64Array) -> Self: ...

    def to_dense(self) -> RealArray: ...

    def to_float64(self) -> Any:
        """Return a NumPy array or a SciPy sparse array."""

    def multiply(self, right: RealArray) -> RealArray:
        """Return A @ right. In double-double, entries keep about 21 digits of their terms."""

    def compute_products(
        self, size: int, kernels: Kernels, threads: int | None
    ) -> tuple[RealArray, RealArray]:
        """Return the first `size` rows of AᵀA and the rest of its diagonal."""


def make_level_matrix(
    values: RealArray, columns: Int64Array, entries: Sequence[Entries], width: int
) -> LevelMatrix:
    """Return the matrix with `values` in `columns`, and the `entries` in its other columns."""
    if not entries:
        return DenseLevelMatrix(values)
    level_count = len(values)
    lengths = len(columns) + sum(np.bincount(rows, minlength=level_count) for rows, _, _ in entries)
    lengths, value_count = np.asarray(lengths, np.float64), level_count * width
    if value_count <= _MAX_SMALL_VALUE_COUNT or (
        value_count <= _MAX_DENSE_VALUES_PER_ENTRY * lengths.sum()
        and value_count * width <= _SPARSE_PRODUCT_COST * (lengths**2).sum()
    ):
        dense = match_precision(values, np.zeros((level_count, width)))
        dense[:, columns] = values
        for rows, entry_columns, weights in entries:
            dense[rows, entry_columns] = weights
        return DenseLevelMatrix(dense)
    dense_rows = np.repeat(np.arange(level_count), len(columns))
    parts = [(dense_rows, np.tile(columns, level_count), values.reshape((-1,))), *entries]
    coordinates = tuple(np.concatenate([part[axis] for part in parts]) for axis in (0, 1))
    data = match_precision(values, np.zeros(len(coordinates[0])))
    start = 0
    for _, _, weights in parts:
        data[start : (start := start + len(weights))] = weights
    positions = sparse.csr_array((np.arange(len(data)), coordinates), (level_count, width))
    return SparseLevelMatrix.from_positions(positions, data)


@dataclass(frozen=True, eq=False)
class DenseLevelMatrix:
    values: RealArray

    def scale_rows(self, factors: RealArray) -> DenseLevelMatrix:
        if not isinstance(self.values, DoubleDouble):
            return DenseLevelMatrix(self.values * factors[:, None])
        scaled = to_double_double(np.empty(self.values.shape))
        for rows in self._split_rows():
            scaled[rows] = self.values[rows] * factors[rows, None]
        return DenseLevelMatrix(scaled)

    def select_rows(self, rows: slice | Int64Array) -> DenseLevelMatrix:
        return DenseLevelMatrix(self.values[rows])

    def to_dense(self) -> RealArray:
        return self.values

    def to_float64(self) -> Any:
        return to_float64(self.values)

    def multiply(self, right: RealArray) -> RealArray:
        if not isinstance(self.values, DoubleDouble):
            return self.values @ to_float64(right)
        product = to_double_double(np.empty((len(self.values), right.shape[1])))
        for rows in self._split_rows():
            product[rows] = multiply_split(self.values[rows], to_double_double(right))
        return product

    def compute_products(
        self, size: int, kernels: Kernels, threads: int | None
    ) -> tuple[RealArray, RealArray]:
        high, values = to_float64(self.values), self.values
        identity = ColumnTransform.make_identity(get_polynomial_terms(size), high.shape[1] - size)
        block = RowBlock((high[:, :size],), (high[:, size:],))
        sums = kernels.compute_moments(block, identity, _get_precision(values), threads)
        products, squares = sums.products[1:, 1:], sums.squares
        if isinstance(values, DoubleDouble):
            correction = high.T @ values.lo
            correction = correction + correction.T
            return products + correction[:size], squares + correction.diagonal()[size:]
        return products, squares

    def _split_rows(self) -> list[slice]:
        row_count, width = self.values.shape
        return list(split_range(row_count, max(width, _BLOCK_VALUES // width)))


@dataclass(frozen=True, eq=False)
class SparseLevelMatrix:
    matrix: sparse.csr_array  # rounded to float64
    values: RealArray  # in the order of `matrix.data`

    @classmethod
    def from_positions(cls, positions: sparse.csr_array, data: RealArray) -> SparseLevelMatrix:
        """Return the matrix whose entries are those of `data` at the indices `positions.data`."""
        values = data[positions.data]
        return cls(replace_values(positions, to_float64(values)), values)

    def scale_rows(self, factors: RealArray) -> SparseLevelMatrix:
        values = self.values * factors[self._compute_entry_rows()]
        return SparseLevelMatrix(replace_values(self.matrix, to_float64(values)), values)

    def select_rows(self, rows: slice | Int64Array) -> SparseLevelMatrix:
        indices, pointers = np.arange(self.matrix.shape[0])[rows], self.matrix.indptr
        lengths = pointers[indices + 1] - pointers[indices]
        starts = np.append(0, np.cumsum(lengths))
        entries = np.arange(starts[-1]) + np.repeat(pointers[indices] - starts[:-1], lengths)
        shape = len(indices), self.matrix.shape[1]
        positions = sparse.csr_array((entries, self.matrix.indices[entries], starts), shape)
        return self.from_positions(positions, self.values)

    def to_dense(self) -> RealArray:
        dense = match_precision(self.values, np.zeros(self.matrix.shape))
        dense[self._compute_entry_rows(), self.matrix.indices] = self.values
        return dense

    def to_float64(self) -> Any:
        return self.matrix

    def multiply(self, right: RealArray) -> RealArray:
        matrix = self.matrix
        if not isinstance(self.values, DoubleDouble):
            return matrix @ to_float64(right)
        # As `multiply_split`, with one grid for all the rows.
        maximum = np.zeros(matrix.shape[1])
        np.maximum.at(maximum, matrix.indices, np.abs(matrix.data))
        exponent = np.frexp(maximum)[1]
        left, right = ldexp(self.values, -exponent[matrix.indices]), ldexp(right, exponent[:, None])
        bits = (52 - int(np.diff(matrix.indptr).max(initial=0)).bit_length()) // 2
        left_high = round_to_bits(to_float64(left), bits, None)
        right_high = round_to_bits(to_float64(right), bits, 0)
        leading = replace_values(matrix, left_high)
        remainder = replace_values(matrix, to_float64(left - left_high)) @ to_float64(right)
        remainder += leading @ to_float64(right - right_high)
        return add_exactly(leading @ right_high, remainder)

    def compute_products(
        self, size: int, kernels: Kernels, threads: int | None
    ) -> tuple[RealArray, RealArray]:
        values = self.values
        products, squares = compute_sparse_products(
            self.matrix, values, size, _get_precision(values)
        )
        return match_precision(values, products), match_precision(values, squares)

    def _compute_entry_rows(self) -> Int64Array:
        return np.repeat(np.arange(self.matrix.shape[0]), np.diff(self.matrix.indptr))


def _get_precision(values: RealArray | Float64Array) -> Precision:
    return Precision.DOUBLE_DOUBLE if isinstance(values, DoubleDouble) else Precision.FLOAT64
