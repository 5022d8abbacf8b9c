"""Dense columns, which the kernels read in place or a block at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gramfit.core.column_transform import ColumnTransform, compute_scale_exponent
from gramfit.core.double_double import DoubleDouble, to_float64
from gramfit.core.level_codes import LevelCodes
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.panel import pack_panel
from gramfit.core.polynomial_terms import PolynomialTerms, get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.solution import Solution
from gramfit.core.threads import ThreadPool, split_range
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.design.accumulation import accumulate_moments
from gramfit.design.column_reader import ColumnReader, make_dense_column_reader
from gramfit.design.protocol import ColumnStatistics
from gramfit.design.shifts import Targets
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.schema import Schema
from gramfit.kernels import Backend
from gramfit.kernels.protocol import ResidualSums
lazy from gramfit.design.level_sums import accumulate_level_sums
lazy from gramfit.kernels.levels_protocol import Grouping

PREDICTION_OVERFLOW = "A prediction is too large for float64: X is far outside the data."
_GRAM_COLUMNS_PER_PASS = 64
_DOUBLE_DOUBLE_BLOCK_VALUES = 1 << 16


class DenseDesign:
    """A DesignMatrix on the kernels of `backend`. It can read any Dataset."""

    is_sparse = has_fast_moments = False

    def __init__(
        self, dataset: Dataset, terms: PolynomialTerms, backend: Backend, threads: int | None
    ) -> None:
        self.dataset, self.terms, self.backend, self.threads = dataset, terms, backend, threads

    def estimate_pass_cost(self) -> int:
        return self.dataset.n_rows * (1 + self.terms.count)

    def compute_moments(self, precision: Precision) -> MomentMatrix:
        return self._accumulate_moments(self.dataset, self.terms, precision)

    def accumulate_moments(
        self, precision: Precision, total: MomentMatrix | None
    ) -> MomentMatrix | None:
        arguments = self.dataset, self.terms, precision, self.backend, self.threads
        return accumulate_moments(*arguments, total)

    def compute_predictions(self, solution: Solution) -> Float64Array:
        if self.dataset.in_place:
            return self._predict_block(self.dataset.read_block(slice(None)), solution)
        predictions = np.empty((self.dataset.n_rows, solution.transform.n_targets))
        for rows, block in self.dataset.iterate_blocks():
            predictions[rows] = self._predict_block(block, solution)
        return predictions

    def compute_column_statistics(self, centered: bool = True) -> ColumnStatistics:
        moments, mean, variance = self._compute_variances(self.dataset)
        terms, shift, exponent = self.terms, moments.transform.shift, moments.transform.exponent
        if terms.degree > 1:
            magnitude = np.where(variance > 0, np.ldexp(np.sqrt(variance), exponent), np.abs(shift))
            change = exponent - compute_scale_exponent(magnitude, terms.degree)
            mean, variance = np.ldexp(mean, change), np.ldexp(variance, 2 * change)
            exponent = exponent - change
        transform = ColumnTransform(terms, shift, exponent, moments.transform.weight_exponent)
        output_transform = transform if centered else transform.unshifted
        offset, count = transform.compute_offset(output_transform).hi, terms.n_variables
        targets = mean[count:] + offset[count:], variance[count:]
        mean, variance = mean[:count], variance[:count]
        if terms.degree > 1:
            term_moments, mean, variance = self._compute_variances(self._expand(transform, offset))
            mean = term_moments.transform.shift + np.ldexp(mean, term_moments.transform.exponent)
            variance = np.ldexp(variance, 2 * term_moments.transform.exponent)
        mean = np.append(0.0, mean) + evaluate_monomials(transform, offset)
        totals = moments.total_weight, moments.n_rows
        return ColumnStatistics(output_transform, *totals, mean, np.append(0.0, variance), *targets)

    def compute_column_range(self, transform: ColumnTransform) -> tuple[Float64Array, Float64Array]:
        if self.terms.degree == 1:
            bounds = np.ldexp(self._compute_range(self.dataset), -transform.design_exponent[1:])
        else:
            offset = transform.compute_offset(transform.unshifted).hi
            bounds = self._compute_range(self._expand(transform, offset))
            bounds += evaluate_monomials(transform, offset)[1:]
        return np.append(1.0, bounds[0]), np.append(1.0, bounds[1])

    def compute_cost(
        self, coefficients: Float64Array, transform: ColumnTransform
    ) -> tuple[Float64Array, float]:
        squares, total_weight = np.zeros(transform.n_targets), 0.0
        for _, block in self.dataset.iterate_blocks():
            sums = self.backend.kernels.compute_cost(block, transform, coefficients, self.threads)
            squares, total_weight = squares + sums[0], total_weight + sums[1]
        return squares, total_weight

    def compute_cost_and_gradient(
        self,
        coefficients: RealArray,
        transform: ColumnTransform,
        *,
        with_targets: bool = True,
        pool: ThreadPool | None = None,
    ) -> ResidualSums:
        squares, total_weight = np.zeros(coefficients.shape[1]), 0.0
        gradient: RealArray = np.zeros(coefficients.shape)
        for sums in self._iterate_residual_sums(coefficients, transform, with_targets, pool):
            squares, gradient = sums[0] + squares, sums[1] + gradient
            total_weight += sums[2]
        return ResidualSums(squares, to_float64(gradient), total_weight)

    def sum_design_columns(
        self, transform: ColumnTransform, codes: Sequence[LevelCodes], precision: Precision
    ) -> list[RealArray]:
        groupings = [Grouping((j,), transform.design_column_count) for j in range(len(codes))]
        arguments = transform, codes, groupings, precision, self.backend, self.threads
        return [result.sums for result in accumulate_level_sums(self.dataset, *arguments)]

    def compute_gram_matrix(
        self, term_indices: Int64Array, transform: ColumnTransform, center: Float64Array
    ) -> Float64Array:
        gram = np.empty((len(term_indices), len(term_indices)))
        for span in split_range(len(term_indices), _GRAM_COLUMNS_PER_PASS):
            columns = np.zeros((transform.design_column_count, span.stop - span.start))
            columns[0] = -center[span]
            columns[1 + term_indices[span], np.arange(columns.shape[1])] = 1.0
            sums = self.compute_cost_and_gradient(columns, transform, with_targets=False).gradient
            gram[:, span] = sums[1 + term_indices] - center[:, None] * sums[0]
        return gram

    def find_one_hot_groups(self, transform: ColumnTransform) -> list[slice]:
        return []

    def make_column_reader(self, centered: bool) -> tuple[ColumnReader, Targets]:
        return make_dense_column_reader(self.dataset, centered)

    def _iterate_residual_sums(
        self,
        coefficients: RealArray,
        transform: ColumnTransform,
        with_targets: bool,
        pool: ThreadPool | None,
    ) -> Iterator[tuple[Float64Array, RealArray, float]]:
        """Yield the fields of ResidualSums for each block of rows."""
        dataset, (size, count) = self.dataset, coefficients.shape
        if not with_targets:
            shift = np.pad(transform.shift[: self.terms.n_variables], (0, count))
            exponent = np.pad(transform.exponent[: self.terms.n_variables], (0, count))
            transform = replace(transform, shift=shift, exponent=exponent)
        is_double_double = isinstance(coefficients, DoubleDouble)
        blocks = (block for _, block in dataset.iterate_blocks())
        if is_double_double:
            value_count = _DOUBLE_DOUBLE_BLOCK_VALUES * (1 + self.terms.n_variables) // size
            blocks = (dataset.read_block(rows) for rows in dataset.split_rows(value_count))
        for block in blocks:
            if not with_targets:
                block = block._replace(y=(np.broadcast_to(0.0, (block.n_rows, count)),))
            if is_double_double:
                panel = pack_panel(block, transform, Precision.DOUBLE_DOUBLE)
                residuals = (coefficients.T @ panel[:size] - panel[size:]).T
                squares = (residuals.hi**2).sum(axis=0)
                yield squares, panel[:size] @ residuals, float((panel.hi[0] ** 2).sum())
            else:
                yield self.backend.kernels.compute_cost_and_gradient(
                    block, transform, coefficients, self.threads
                )

    def _predict_block(self, block: RowBlock, solution: Solution) -> Float64Array:
        values, is_finite = self.backend.kernels.compute_predictions(
            block, solution.transform, solution.transformed_coefficients, self.threads
        )
        if block.weights is not None:
            is_finite = is_finite or bool(np.isfinite(values[block.weights > 0]).all())
            values[block.weights == 0] = np.nan
        if not is_finite:
            self.dataset.validate()
            raise ValueError(PREDICTION_OVERFLOW)
        return values

    def _accumulate_moments(
        self, dataset: Dataset, terms: PolynomialTerms, precision: Precision
    ) -> MomentMatrix:
        moments = accumulate_moments(dataset, terms, precision, self.backend, self.threads)
        if moments is None:
            raise ValueError(dataset.describe_empty())
        return moments

    def _compute_variances(
        self, dataset: Dataset
    ) -> tuple[MomentMatrix, Float64Array, Float64Array]:
        """Return moments of the columns of X and y, and each mean and variance in their units."""
        # The kernels never multiply two targets, so as targets the columns take linear time.
        as_targets = replace(dataset, x=(), y=dataset.x + dataset.y)
        try:
            moments = self._accumulate_moments(
                as_targets, get_polynomial_terms(0), Precision.FLOAT64
            )
        except ValueError, IndexError:
            self.dataset.validate()  # raises the same error with the right argument and column
            raise
        weight = moments.total_weight
        return moments, moments.cross[0] / weight, moments.compute_total_squares(True) / weight

    def _compute_range(self, dataset: Dataset) -> Float64Array:
        """Return the minimum and the maximum of each column of `dataset.x`, as two rows."""
        blocks = (block._replace(y=()) for _, block in dataset.iterate_blocks())
        kernels = self.backend.kernels
        bounds = np.array([kernels.compute_column_range(block, self.threads) for block in blocks])
        return np.array([bounds[:, 0].min(axis=0), bounds[:, 1].max(axis=0)], np.float64)

    def _expand(self, transform: ColumnTransform, offset: Float64Array) -> Dataset:
        columns = _TermColumns(self.dataset, transform, offset)
        return replace(self.dataset, x=(columns,), y=(), schema=Schema(self.terms.count, 0))


def evaluate_monomials(transform: ColumnTransform, values: Float64Array) -> Float64Array:
    """Return each design column of `transform` where the variables equal `values`."""
    constant = np.eye(transform.design_column_count, 1)
    return np.asarray(transform.translate_monomials(constant, values)[:, 0])


class _TermColumns(ColumnBlock):
    """The terms in u + `offset` minus their values at u = 0, which would cancel."""

    in_place, storage_epsilon = False, 0.0

    def __init__(self, dataset: Dataset, transform: ColumnTransform, offset: Float64Array) -> None:
        self.dataset, self.offset = dataset, offset
        self.transform = replace(transform, weight_exponent=0)
        self.shape = (dataset.n_rows, transform.terms.count)

    @np.errstate(all="ignore")  # rows of weight 0 may hold any value
    def read(self, rows: slice) -> tuple[Float64Array, None]:
        panel = pack_panel(RowBlock(self.dataset.read_block(rows).x), self.transform)
        panel[0] = 0.0
        if self.offset.any():
            panel = self.transform.translate_monomials(panel, self.offset)
        return panel[1:].T, None
