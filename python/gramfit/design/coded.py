"""Categorical columns as one code for each row, beside dense numeric columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import numpy as np

from gramfit.core.coded_layout import CodedMoments
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, ldexp, match_precision
from gramfit.core.level_codes import LevelCodes
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.panel import pack_panel
from gramfit.core.polynomial_terms import PolynomialTerms, get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.solution import Solution
from gramfit.core.threads import ThreadPool
from gramfit.core.types import Float64Array, Precision, RealArray
from gramfit.design.accumulation import add_witness
from gramfit.design.coded_moments import compute_coded_moments, is_expansion_cheaper
from gramfit.design.coded_rows import (
    MAX_UNSHIFTED_SHARE,
    CodedPolynomials,
    CodedRows,
    compute_base_column,
    compute_group_exponent,
)
from gramfit.design.dense import PREDICTION_OVERFLOW, DenseDesign
from gramfit.design.level_expansion import expand_transform
from gramfit.design.level_sums import (
    accumulate_level_sums,
    compute_level_moments,
    sum_level_weights,
)
from gramfit.design.protocol import ColumnStatistics
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend
from gramfit.kernels.levels_protocol import Grouping
from gramfit.kernels.protocol import ResidualSums

_CODE_COST = 4  # of a gather and a scatter, in values read by the dense kernel


class CodedDesign(DenseDesign):
    """A DesignMatrix for a Dataset with CodedColumns. Its passes do not depend on the levels."""

    has_fast_moments = True

    def __init__(
        self, dataset: Dataset, terms: PolynomialTerms, backend: Backend, threads: int | None
    ) -> None:
        super().__init__(dataset, terms, backend, threads)
        self.rows = CodedRows(dataset, terms)

    @cached_property
    def _numeric_design(self) -> DenseDesign | None:
        """The design of the numeric variables, if all other terms are plain dummies."""
        if self.terms.degree > 1 or self.rows.multipliers:
            return None
        terms = self.rows.coded_terms.numeric_terms
        return DenseDesign(self.rows.numeric, terms, self.backend, self.threads)

    def estimate_pass_cost(self) -> int:
        terms = self.rows.coded_terms
        row_cost = 2 * (1 + terms.base_terms.count) + _CODE_COST * len(terms.groups)
        return self.dataset.n_rows * row_cost + self.terms.count

    def compute_moments(self, precision: Precision) -> MomentMatrix:
        if (moments := self.accumulate_moments(precision, None)) is None:
            raise ValueError(self.dataset.describe_empty())
        return moments

    def accumulate_moments(
        self, precision: Precision, total: MomentMatrix | None
    ) -> MomentMatrix | None:
        self.terms.check_size()
        moments = None
        if not is_expansion_cheaper(self.rows.coded_terms, self.dataset.n_rows):
            moments = compute_coded_moments(self.rows, precision, self.backend, self.threads, total)
        if moments is None:
            return super().accumulate_moments(precision, total)
        if total is not None:
            moments = replace(total, witness=None) + moments
        return add_witness(moments, self.dataset, total)

    def compute_level_moments(
        self, precision: Precision, earlier: MomentMatrix | None = None
    ) -> CodedMoments:
        """Return the moments of a linear model without multipliers, for any number of levels.

        They have the transform of `earlier`, moments of the same numeric columns, if it suits them.

        Raises:
            ValueError: If a value is invalid, or no row is active.
        """
        rows = self.rows
        terms = rows.coded_terms.numeric_terms
        with rows.name_invalid_values():
            levels = compute_level_moments(
                rows.numeric, rows.codes, terms, precision, self.backend, self.threads, earlier
            )
        if levels is None:
            raise ValueError(self.dataset.describe_empty())
        return CodedMoments(levels, rows.layout)

    def compute_predictions(self, solution: Solution) -> Float64Array:
        if self.rows.requires_expansion(solution.transform):
            return super().compute_predictions(solution)
        model = CodedPolynomials(self.rows, solution.transform, solution.transformed_coefficients)
        parts = []
        for span, block in self.rows.base.iterate_blocks():
            values = model.evaluate(span, block, self.backend, self.threads)
            is_active = True if block.weights is None else block.weights[:, None] != 0
            if not np.isfinite(values).all(where=is_active):
                self.dataset.validate()
                raise ValueError(PREDICTION_OVERFLOW)
            if block.weights is not None:
                values[block.weights == 0] = np.nan
            parts.append(values)
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.empty((0, solution.transform.n_targets)), *parts])

    def compute_column_statistics(self, centered: bool = True) -> ColumnStatistics:
        if self._numeric_design is None:
            return super().compute_column_statistics(centered)
        with self.rows.name_invalid_values():
            numeric = self._numeric_design.compute_column_statistics(centered)
        layout, columns = self.rows.layout, self.rows.coded_terms.numeric_columns
        mean, variance = np.zeros((2, 1 + layout.variable_count))
        mean[columns], variance[columns] = numeric.mean, numeric.variance
        level_weights = self._compute_level_weights(numeric.transform.weight_exponent)
        for dummies, weights in zip(layout.ranges, level_weights, strict=True):
            shares = weights[int(dummies.has_baseline) :] / numeric.total_weight
            if shares.max() > MAX_UNSHIFTED_SHARE:
                return super().compute_column_statistics(centered)
            span = slice(1 + dummies.start, 1 + dummies.stop)
            mean[span], variance[span] = shares, shares * (1 - shares)
        transform = expand_transform(numeric.transform, layout)
        return numeric._replace(transform=transform, mean=mean, variance=variance)

    def compute_column_range(self, transform: ColumnTransform) -> tuple[Float64Array, Float64Array]:
        if self._numeric_design is None:
            return super().compute_column_range(transform)
        bounds = np.zeros((2, transform.design_column_count))
        for dummies, weights in zip(
            self.rows.layout.ranges, self._compute_level_weights(0), strict=True
        ):
            is_used = weights[int(dummies.has_baseline) :] > 0
            is_constant = is_used & (np.count_nonzero(weights) == 1)
            bounds[:, 1 + dummies.start : 1 + dummies.stop] = is_constant, is_used
        bounds = np.ldexp(bounds, -transform.design_exponent)
        bounds[0, 0] = bounds[1, 0] = 1.0
        if len(self.rows.coded_terms.numeric_indices):
            numeric = self._numeric_design.compute_column_range(
                self.rows.make_base_transform(transform)
            )
            bounds[:, self.rows.coded_terms.numeric_columns] = numeric
        return bounds[0], bounds[1]

    def compute_cost(
        self, coefficients: Float64Array, transform: ColumnTransform
    ) -> tuple[Float64Array, float]:
        if self.rows.requires_expansion(transform):
            return super().compute_cost(coefficients, transform)
        count = coefficients.shape[1]
        constant = ColumnTransform.make_identity(get_polynomial_terms(0), count)
        constant = replace(constant, weight_exponent=transform.weight_exponent)
        squares, total_weight = np.zeros(count), 0.0
        for _, block in self._iterate_residuals(coefficients, transform, True):
            sums = self.backend.kernels.compute_cost(
                block._replace(x=()), constant, np.zeros((1, count)), self.threads
            )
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
        rows, terms = self.rows, self.rows.coded_terms
        if isinstance(coefficients, DoubleDouble) or rows.requires_expansion(transform):
            return super().compute_cost_and_gradient(
                coefficients, transform, with_targets=with_targets, pool=pool
            )
        count = coefficients.shape[1]
        base = rows.make_base_transform(_reset_targets(transform, count))
        zeros = np.zeros((base.design_column_count, count))
        squares, gradient, total_weight = np.zeros(count), np.zeros(coefficients.shape), 0.0
        for span, block in self._iterate_residuals(coefficients, transform, with_targets):
            sums = self.backend.kernels.compute_cost_and_gradient(block, base, zeros, self.threads)
            squares, total_weight = squares + sums.squares, total_weight + sums.weight
            gradient[terms.numeric_columns] -= sums.gradient[terms.base_columns]
            self._add_level_gradient(gradient, span, block, transform, base)
        if (unshifted := rows.remove_dummy_shifts(transform)) is not transform:
            gradient = transform.translate_monomials(gradient, unshifted.compute_offset(transform))
        return ResidualSums(squares, gradient, total_weight)

    def sum_design_columns(
        self, transform: ColumnTransform, codes: Sequence[LevelCodes], precision: Precision
    ) -> list[RealArray]:
        rows, terms = self.rows, self.rows.coded_terms
        if rows.requires_expansion(transform):
            return super().sum_design_columns(transform, codes, precision)
        base, unshifted = rows.make_base_transform(transform), rows.remove_dummy_shifts(transform)
        widths = {group.columns: 1 + group.factor for group in terms.groups}  # the last is largest
        widths[()] = base.design_column_count
        indices = range(len(rows.codes), len(rows.codes) + len(codes))
        groupings = [Grouping((*key, j), width) for j in indices for key, width in widths.items()]
        arguments = base, [*rows.codes, *codes], groupings, precision, self.backend, self.threads
        results, totals = iter(accumulate_level_sums(rows.base, *arguments)), []
        for column in codes:
            tables = {key: next(results).sums for key in widths}
            shape = transform.design_column_count, column.level_count
            sums = match_precision(tables[()], np.zeros(shape))
            sums[terms.numeric_columns] = tables[()].T[terms.base_columns]
            for group in terms.groups:
                cell_shape = (*(terms.level_counts[j] for j in group.columns), column.level_count)
                values = tables[group.columns][:, group.factor].reshape(cell_shape)[group.levels]
                exponent = compute_group_exponent(group, transform, base)
                sums[group.indices] = ldexp(values, exponent) if exponent.any() else values
            if unshifted is not transform:
                sums = transform.translate_monomials(sums, unshifted.compute_offset(transform))
            totals.append(sums.T)
        return totals

    def _compute_level_weights(self, weight_exponent: int) -> list[Float64Array]:
        """Return Σ w by level for each categorical column."""
        arguments = Precision.FLOAT64, self.backend, self.threads
        results = sum_level_weights(self.dataset, weight_exponent, self.rows.codes, *arguments)
        return [result.sums[:, 0] for result in results]

    def _iterate_residuals(
        self, coefficients: Float64Array, transform: ColumnTransform, with_targets: bool
    ) -> Iterator[tuple[slice, RowBlock]]:
        """Yield blocks of the base variables, with the residuals r as their targets."""
        output = _reset_targets(transform, coefficients.shape[1])
        model = CodedPolynomials(self.rows, output, coefficients)
        targets = slice(transform.terms.n_variables, None)
        target_transform = ColumnTransform(
            get_polynomial_terms(0), transform.shift[targets], transform.exponent[targets]
        )
        for span, block in self.rows.base.iterate_blocks():
            residuals = model.evaluate(span, block, self.backend, self.threads)
            if with_targets:
                with np.errstate(all="ignore"):
                    residuals -= pack_panel(RowBlock((), block.y), target_transform)[1:].T
            yield span, block._replace(y=(residuals,))

    @np.errstate(all="ignore")
    def _add_level_gradient(
        self,
        gradient: Float64Array,
        span: slice,
        block: RowBlock,
        transform: ColumnTransform,
        base: ColumnTransform,
    ) -> None:
        """Add Σ w f r over `block`, whose targets are r, for each design column f with a dummy."""
        terms, count = self.rows.coded_terms, gradient.shape[1]
        codes = [column.select_rows(span) for column in self.rows.codes]
        constant = ColumnTransform.make_identity(get_polynomial_terms(0), count)
        constant = replace(constant, weight_exponent=base.weight_exponent)
        for factor, run in groupby(terms.groups, lambda group: group.factor):
            groups, [values] = list(run), block.y
            if factor:
                values = (
                    values * compute_base_column(block, base, factor, Precision.FLOAT64)[:, None]
                )
            results = self.backend.levels.compute_level_sums(
                RowBlock((), (values,), block.weights),
                constant,
                codes,
                [Grouping(group.columns, 1 + count) for group in groups],
                Precision.FLOAT64,
                self.threads,
            )
            for group, (sums, _) in zip(groups, results, strict=True):
                sums = sums.reshape(*(terms.level_counts[j] for j in group.columns), -1)
                exponent = compute_group_exponent(group, transform, base)
                gradient[group.indices] += np.ldexp(sums[group.levels][:, 1:], exponent)


def _reset_targets(transform: ColumnTransform, count: int) -> ColumnTransform:
    """Return `transform` with `count` targets that have no shift and no scale."""
    variables = slice(transform.terms.n_variables)
    shift = np.append(transform.shift[variables], np.zeros(count))
    exponent = np.append(transform.exponent[variables], np.zeros(count, np.int64))
    return replace(transform, shift=shift, exponent=exponent)
