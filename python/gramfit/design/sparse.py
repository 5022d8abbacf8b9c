"""Sparse columns, on SciPy's products."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np
from scipy import sparse

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.row_block import RowBlock
from gramfit.core.solution import Solution
from gramfit.core.threads import ThreadPool
from gramfit.core.types import BoolArray, Float64Array, Int64Array, Precision, RealArray
from gramfit.design.column_reader import ColumnReader
from gramfit.design.dense import PREDICTION_OVERFLOW, DenseDesign
from gramfit.design.protocol import ColumnStatistics
from gramfit.design.shifts import ExactShift, Targets, make_linear_transform, subtract_shift
from gramfit.design.sparse_moments import compute_sparse_moments, is_sparse_product_faster
from gramfit.design.sparse_rows import SparseBlock, SparseRows, choose_transform, replace_values
from gramfit.inputs.dataset import Dataset, make_nonfinite_error
from gramfit.inputs.sparse import SparseColumns

_ENTRY_COST = 8  # of a stored entry in a gradient, relative to a dense value
_MIN_RELATIVE_VARIANCE = 1e-15  # relative to the mean square: its rounding error


class SparseDesign(DenseDesign):
    """A DesignMatrix for a linear model of a sparse X."""

    is_sparse = has_fast_moments = True
    _cached_rows: SparseRows | None = None

    def estimate_pass_cost(self) -> int:
        return int(_ENTRY_COST * (_get_columns(self.dataset).matrix.nnz + self.dataset.n_rows))

    def compute_moments(self, precision: Precision) -> MomentMatrix:
        self.terms.check_size()
        if is_sparse_product_faster(_get_columns(self.dataset).matrix):
            rows = SparseRows(*self._active_rows, self._choose_transform(True))
            if moments := compute_sparse_moments(rows, self.dataset.storage_epsilon, precision):
                return moments
        return super().compute_moments(precision)

    @np.errstate(all="ignore")
    def compute_predictions(self, solution: Solution) -> Float64Array:
        matrix, _, active_mask = _read_active_rows(self.dataset)
        transform, count = solution.transform, self.terms.n_variables
        shift, exponent = transform.shift[:count], transform.exponent[:count]
        coefficients = solution.transformed_coefficients
        constant, slopes = coefficients[0], coefficients[1:].copy()
        values = np.zeros((matrix.shape[0], transform.n_targets))
        if shift.any():
            # Offsets cancel unless they are subtracted first, which needs a dense copy.
            is_dense = 2 * np.bincount(matrix.indices, minlength=count) >= matrix.shape[0]
            dense = np.flatnonzero((shift != 0) & is_dense)
            block = subtract_shift(matrix[:, dense].toarray(), shift[dense])
            values += np.ldexp(block, -exponent[dense]) @ slopes[dense]
            slopes[dense] = 0.0
            constant = constant - np.ldexp(shift, -exponent) @ slopes
        entries = matrix.data.astype(np.float64, copy=False)
        if exponent.any():
            entries = np.ldexp(entries, -exponent[matrix.indices])
        values += replace_values(matrix, entries) @ slopes + constant
        if transform.target_exponent.any():
            values = np.ldexp(values, transform.target_exponent)
        values += transform.shift[count:]
        if not np.isfinite(values).all():
            raise ValueError(PREDICTION_OVERFLOW)
        if active_mask.all():
            return values
        predictions = np.full((len(active_mask), transform.n_targets), np.nan)
        predictions[active_mask] = values
        return predictions

    def compute_column_statistics(self, centered: bool = True) -> ColumnStatistics:
        rows = self._get_rows(self._choose_transform(centered))
        targets, weights = rows.targets, rows.targets.weights

        def sum_powers(block: SparseBlock) -> Float64Array:
            squared = copy(block.transposed)
            squared.data = squared.data**2
            return np.array([block.transposed @ weights[block.rows], squared @ weights[block.rows]])

        weight = float(weights.sum())
        mean, square = rows.sum_blocks(sum_powers, self.threads) / weight
        # Offsets are already subtracted, so this cancels only if one weight dominates.
        variance = np.maximum(square - mean**2, _MIN_RELATIVE_VARIANCE * square)
        columns = np.append(1.0, mean), np.append(0.0, variance)
        target_columns = targets.compute_mean(), targets.compute_total_squares(True) / weight
        return ColumnStatistics(rows.transform, weight, len(weights), *columns, *target_columns)

    def compute_cost(
        self, coefficients: Float64Array, transform: ColumnTransform
    ) -> tuple[Float64Array, float]:
        squares, _, total_weight = self.compute_cost_and_gradient(coefficients, transform)
        return squares, total_weight

    def compute_gram_matrix(
        self, term_indices: Int64Array, transform: ColumnTransform, center: Float64Array
    ) -> Float64Array:
        rows = self._get_rows(transform)
        block, weights = rows.x[:, term_indices], rows.targets.weights
        weighted = block.multiply(weights[:, None]) if rows.has_weights else block
        return np.asarray(block.T @ weighted - weights.sum() * np.outer(center, center))

    def find_one_hot_groups(self, transform: ColumnTransform) -> list[slice]:
        """A group has one entry per row, and its products with random integers sum to theirs."""
        rows = self._get_rows(transform)
        row_count, column_count = rows.x.shape
        keys = np.random.default_rng(0).integers(1, 2**52 // row_count, row_count)
        sums = rows.sum_blocks(lambda b: b.transposed @ (keys[b.rows] * 1.0), self.threads)
        sums = np.where((np.abs(sums) < 2.0**53) & (sums == np.rint(sums)), sums, 0.0)
        totals = np.append(0, np.cumsum(sums.astype(np.int64)))
        entries = np.append(0, np.cumsum(self._entry_counts))
        stops = np.minimum(np.searchsorted(entries, entries + row_count), column_count)
        is_group = (entries[stops] - entries == row_count) & (totals[stops] - totals == keys.sum())
        groups: list[slice] = []
        for start in np.flatnonzero(is_group).tolist():
            if not groups or start >= groups[-1].stop:
                groups.append(slice(start, int(stops[start])))
        return groups

    def make_column_reader(self, centered: bool) -> tuple[ColumnReader, Targets]:
        matrix, block = self._active_rows
        matrix = matrix.tocsc()
        minimum, maximum = (bound(axis=0).toarray() for bound in (matrix.min, matrix.max))
        exact = ExactShift.from_range(minimum, maximum, centered)
        transform = make_linear_transform(exact.shift, exact.exponent, block, centered)
        reader = ColumnReader(matrix, np.arange(matrix.shape[0]), exact.shift, exact, transform)
        return reader, Targets.from_block(block, transform)

    def _iterate_residual_sums(
        self,
        coefficients: RealArray,
        transform: ColumnTransform,
        with_targets: bool,
        pool: ThreadPool | None,
    ) -> Iterator[tuple[Float64Array, RealArray, float]]:
        if not self._keeps_zeros(transform):
            return super()._iterate_residual_sums(coefficients, transform, with_targets, pool)
        rows = self._get_rows(transform)
        function = partial(rows.compute_residual_sums, coefficients, with_targets)
        return (pool or ThreadPool(1)).map_ordered(function, rows.blocks)

    def _compute_range(self, dataset: Dataset) -> Float64Array:
        matrix = self._active_rows[0].astype(np.float64, copy=False)
        return np.array([matrix.min(axis=0).toarray(), matrix.max(axis=0).toarray()])

    @cached_property
    def _active_rows(self) -> tuple[sparse.csr_array, RowBlock]:
        matrix, block, _ = _read_active_rows(self.dataset)
        if not matrix.shape[0]:
            raise ValueError(self.dataset.describe_empty())
        return matrix, block

    @cached_property
    def _entry_counts(self) -> Int64Array:
        return np.bincount(self._active_rows[0].indices, minlength=self.terms.n_variables)

    def _choose_transform(self, centered: bool) -> ColumnTransform:
        matrix, block = self._active_rows
        # A column with no zero has an entry in the shortest row and in the last one.
        rows = int(np.diff(matrix.indptr).argmin()), matrix.shape[0] - 1
        common = np.intersect1d(*(matrix.indices[slice(*matrix.indptr[i : i + 2])] for i in rows))
        is_full = np.zeros(matrix.shape[1], bool)
        if len(common):
            is_full = self._entry_counts == matrix.shape[0]
        return choose_transform(matrix, is_full, block, centered)

    def _keeps_zeros(self, transform: ColumnTransform) -> bool:
        """Whether `transform`, which may be that of other rows, shifts no column with a zero."""
        if self._cached_rows is not None and self._cached_rows.transform is transform:
            return True
        row_count, shift = self.dataset.active_row_count, transform.shift[: self.terms.n_variables]
        return bool(row_count and not shift[self._entry_counts < row_count].any())

    def _get_rows(self, transform: ColumnTransform) -> SparseRows:
        """Cache the rows for the last `transform`, which an iterative solver uses in every step."""
        if self._cached_rows is None or self._cached_rows.transform is not transform:
            self._cached_rows = SparseRows(*self._active_rows, transform)
        return self._cached_rows


def _get_columns(dataset: Dataset) -> SparseColumns:
    return cast("SparseColumns", dataset.x[0])


def _read_active_rows(dataset: Dataset) -> tuple[sparse.csr_array, RowBlock, BoolArray]:
    """Validate `dataset`. Return X, the targets and weights of its active rows, and their mask."""
    columns, block = _get_columns(dataset), RowBlock(())
    matrix, missing_mask = columns.matrix, dataset.missing_mask
    active_mask = np.ones(dataset.n_rows, bool) if missing_mask is None else ~missing_mask
    if dataset.y:
        without_x = replace(dataset, x=())
        without_x.validate()
        block = without_x.read_block(slice(None))
        active_mask = active_mask if block.weights is None else block.weights > 0
    entries = np.flatnonzero(~np.isfinite(matrix.data))
    for entry in entries[active_mask[columns.find_rows(entries)]][:1]:
        row, column = int(columns.find_rows(entry)), int(matrix.indices[entry])
        raise make_nonfinite_error("X", matrix.data[entry], row, column)
    if active_mask.all():
        return matrix, block, active_mask
    return matrix[active_mask], block.select_rows(active_mask), active_mask
