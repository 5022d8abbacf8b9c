"""The minimum-norm coefficients that fit independent rows: theta = Xᵀα, where X Xᵀ α = y.

A ridge adds one slack column per row, of size sqrt(ridge / w), which absorbs the residual. An
intercept is eliminated by subtracting a reference row from the others.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg.lapack import dpstrf

from gramfit.core.column_transform import ColumnTransform, compute_scale_exponent
from gramfit.core.double_double import DoubleDouble, ldexp, to_double_double, to_float64
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.design.column_reader import ColumnReader
from gramfit.kernels.protocol import Kernels
from gramfit.solvers.rank import (
    DOUBLE_DOUBLE_PIVOT_TOLERANCE,
    factorize_rank_revealing,
    solve_cholesky,
)

_EPSILON = float(np.finfo(np.float64).eps)
_TOLERANCE = 3e-11  # for the error bound, below the guarantee of 1e-10
_FLOAT64_PIVOT_TOLERANCE = 1e-10  # relative; a smaller pivot has too few digits to refine
_FLOAT64_REFINEMENTS = 3
_MAX_DOUBLE_DOUBLE_CONDITION = 1e18  # of one Gram matrix for all the columns
_GROUP_BITS = 5  # columns whose exponents differ by less share a Gram matrix
_MAX_GROUP_GAP_BITS = 100  # a wider gap changes no digit, and could overflow
_EXPONENT_OF_ZERO = -2000
_GRAM_VALUES = 1 << 23
_CACHED_VALUES = 1 << 18


class DualSolution(NamedTuple):
    coefficients: DoubleDouble  # (columns, targets), under the reader's transform
    residuals: DoubleDouble  # (rows, targets)


class _ScaleGroup(NamedTuple):
    """Columns and slack columns of similar magnitude, all divided by 2**exponent."""

    columns: Int64Array
    slack: DoubleDouble  # the squares of the slack columns; 0 for those of other groups
    exponent: int


@dataclass(frozen=True, eq=False)
class MinimumNormSolver:
    reader: ColumnReader
    active: Int64Array  # the columns that may have nonzero coefficients
    reference: int | None  # the row from which differences are taken
    kernels: Kernels
    threads: int | None

    def solve(
        self, y: RealArray, slack: DoubleDouble, slack_exponent: int, y_scale: Float64Array
    ) -> DualSolution:
        """ridge / w is slack · 2**slack_exponent. `y_scale` is the standard deviation of y."""
        half_range = self.reader.exact_shift.half_range[self.active]
        exponents = np.where(half_range > 0, np.frexp(half_range)[1], _EXPONENT_OF_ZERO)
        slack_exponents = (np.frexp(slack.hi)[1] + slack_exponent) // 2
        slack_exponents[slack.hi == 0] = _EXPONENT_OF_ZERO

        def make_group(maximum: int, low: float, high: float) -> _ScaleGroup:
            exponent = int(compute_scale_exponent(np.ldexp(0.5, np.clip(maximum, -1000, 1000)), 1))
            group_slack = slack * ((low < slack_exponents) & (slack_exponents <= high))
            units = np.minimum(slack_exponent - 2 * exponent, 400 - np.frexp(slack.hi)[1])
            columns = self.active[(low < exponents) & (exponents <= high)]
            return _ScaleGroup(columns, ldexp(group_slack, units), exponent)

        group = make_group(max(exponents.max(), slack_exponents.min()), -np.inf, np.inf)
        solution = self._solve_float64(group, to_float64(y), y_scale)
        solution = solution or self._solve_double_double(group, to_double_double(y))
        if solution is not None:
            return solution
        maxima: list[int] = []
        for size in np.unique(np.concatenate([exponents, slack_exponents]))[::-1].tolist():
            if size > _EXPONENT_OF_ZERO and (not maxima or size <= maxima[-1] - _GROUP_BITS):
                maxima.append(size)
        groups = [make_group(maximum, maximum - _GROUP_BITS, maximum) for maximum in maxima]
        return self._solve_graded(groups, to_double_double(y))

    def _solve_float64(
        self, group: _ScaleGroup, y: Float64Array, y_scale: Float64Array
    ) -> DualSolution | None:
        """Solve with iterative refinement. Return None unless the error bounds meet _TOLERANCE."""
        gram = self._compute_gram(group, Precision.FLOAT64)
        reference_square = 0.0 if self.reference is None else gram[self.reference, self.reference]
        tolerance = _FLOAT64_PIVOT_TOLERANCE * (gram.diagonal() + reference_square)
        gram = self._subtract_reference(self._subtract_reference(gram).T)
        factor = self.kernels.factorize_cholesky(gram, tolerance[self._other_rows], self.threads)
        if not factor.diagonal().all():
            return None
        exact_shift = self.reader.exact_shift
        size = np.ldexp(exact_shift.half_range[group.columns], -group.exponent)
        shift = np.ldexp(exact_shift.shift[group.columns], -group.exponent)
        theta, alpha = np.zeros((len(exact_shift.half_range), y.shape[1])), np.zeros_like(y)
        step = solve_cholesky(factor, self._subtract_reference(y), self.kernels)
        for _ in range(_FLOAT64_REFINEMENTS):
            step = self._restore_reference(step)
            alpha += step
            fitted = group.slack.hi[:, None] * alpha
            for index in self.reader.split_columns(group.columns, _CACHED_VALUES):
                block = self.reader.read_columns(index, group.exponent)
                theta[index] += block.T @ step
                fitted += block @ theta[index]
            residual = self._subtract_reference(y - fitted)
            step = solve_cholesky(factor, residual, self.kernels)
            # The norm of the next correction, and the rounding of Xᵀα, which no residual shows.
            error = np.sqrt(np.abs((residual * step).sum(axis=0)))
            rounding_error = _EPSILON * np.linalg.norm(alpha, axis=0)
            if not (size.max() ** 2 * rounding_error <= _TOLERANCE * y_scale).all():
                return None
            intercept = np.maximum(np.abs(shift @ theta[group.columns]), y_scale)
            intercept_error = (
                np.linalg.norm(shift) * error + np.linalg.norm(shift * size) * rounding_error
            )
            is_accurate = size.max() * error <= _TOLERANCE * y_scale
            if (is_accurate & (intercept_error <= _TOLERANCE * intercept)).all():
                theta = np.ldexp(theta, (exact_shift.exponent - group.exponent)[:, None])
                alpha += self._restore_reference(step)
                return DualSolution(to_double_double(theta), group.slack[:, None] * alpha)
        return None

    def _solve_double_double(self, group: _ScaleGroup, y: DoubleDouble) -> DualSolution | None:
        """Use one Gram matrix. Return None if the columns' units make it too ill-conditioned."""
        gram = self._compute_gram(group, Precision.DOUBLE_DOUBLE)
        largest = (gram.hi.diagonal() - group.slack.hi).max()
        gram = self._subtract_reference(self._subtract_reference(gram).T)
        factor = self.kernels.factorize_cholesky(
            gram, DOUBLE_DOUBLE_PIVOT_TOLERANCE * gram.hi.diagonal(), self.threads
        )
        probes = to_double_double(np.random.default_rng(0).standard_normal((len(gram), 4)))
        inverse = (self.kernels.solve_triangular(factor, probes, True).hi ** 2).sum(axis=0).mean()
        if not factor.hi.diagonal().all() or not largest * inverse <= _MAX_DOUBLE_DOUBLE_CONDITION:
            return None
        alpha = solve_cholesky(factor, self._subtract_reference(y), self.kernels)
        return self._make_solution([group], [self._restore_reference(alpha)])

    def _solve_graded(self, groups: list[_ScaleGroup], y: DoubleDouble) -> DualSolution:
        """For magnitudes so far apart that small columns vanish in a sum with large ones.

        The rows are recombined so that each group, from the largest down, enters only as many new
        equations as its rank. Each equation then takes the scale of the first group that enters it.
        """
        remaining = self._subtract_reference(to_double_double(np.eye(len(y)))).T
        equations = to_double_double(np.zeros(remaining.shape))
        grams, ranks, levels = [], [], [0]
        for index, group in enumerate(groups):
            gram = self._compute_gram(group, Precision.DOUBLE_DOUBLE)
            start = equations.shape[1] - remaining.shape[1]
            if remaining.shape[1]:
                assigned, remaining = self._split_equations(remaining, gram)
                equations[:, start : start + assigned.shape[1]] = assigned
            rank = equations.shape[1] - remaining.shape[1]
            grams.append(self._apply_congruence(equations[:, :rank], gram))
            ranks.append(rank)
            if index:
                gap = groups[index - 1].exponent - group.exponent
                levels.append(levels[-1] - min(gap, _MAX_GROUP_GAP_BITS))
        counts = np.diff(ranks, prepend=0)
        scales = np.repeat(levels, counts)[:, None]
        total = to_double_double(np.zeros((len(scales), len(scales))))
        for gram, rank, level in zip(grams, ranks, levels, strict=True):
            total[:rank, :rank] += ldexp(gram, 2 * level - scales[:rank] - scales[:rank].T)
        factor = self.kernels.factorize_cholesky(
            total, DOUBLE_DOUBLE_PIVOT_TOLERANCE * total.hi.diagonal(), self.threads
        )
        right = ldexp(self._multiply_transposed(equations[:, : len(scales)], y), -scales)
        multipliers = ldexp(solve_cholesky(factor, right, self.kernels), scales)
        exponents = np.repeat([group.exponent for group in groups], counts)[:, None]
        alphas = [
            equations[:, :rank] @ ldexp(multipliers[:rank], 2 * (group.exponent - exponents[:rank]))
            for rank, group in zip(ranks, groups, strict=True)
        ]
        return self._make_solution(groups, alphas)

    def _split_equations(
        self, equations: DoubleDouble, gram: DoubleDouble
    ) -> tuple[DoubleDouble, DoubleDouble]:
        """Split `equations` into those in which a group has full rank, and those where it is 0."""
        projected = self._apply_congruence(equations, gram)
        order = (
            dpstrf(projected.hi, tol=0.0)[1] - 1
        )  # large pivots first keep the multipliers small
        equations, projected = equations[:, order], projected[np.ix_(order, order)]
        margin = (
            DOUBLE_DOUBLE_PIVOT_TOLERANCE
            * gram.hi.diagonal().max()
            * (equations.hi.T @ equations.hi)
        )
        factor = factorize_rank_revealing(projected, margin, 0.0, self.kernels, self.threads)
        is_zero = factor.hi.diagonal() == 0
        if not is_zero.any() or is_zero.all():
            return equations[:, ~is_zero], equations[:, is_zero]
        multipliers = self.kernels.solve_triangular(factor, factor[:, is_zero], False)[~is_zero]
        assigned = equations[:, ~is_zero]
        return assigned, equations[:, is_zero] - self._multiply_transposed(assigned.T, multipliers)

    def _make_solution(self, groups: list[_ScaleGroup], alphas: list[DoubleDouble]) -> DualSolution:
        exponent = self.reader.exact_shift.exponent
        theta = to_double_double(np.zeros((len(exponent), alphas[0].shape[1])))
        residuals = to_double_double(np.zeros(alphas[0].shape))
        for group, alpha in zip(groups, alphas, strict=True):
            residuals = residuals + group.slack[:, None] * alpha
            for index in self.reader.split_columns(group.columns, _CACHED_VALUES):
                block = self._multiply_transposed(
                    alpha, self.reader.read_columns(index, group.exponent)
                ).T
                theta[index] = ldexp(block, (exponent[index] - group.exponent)[:, None])
        return DualSolution(theta, residuals)

    def _compute_gram(self, group: _ScaleGroup, precision: Precision) -> RealArray:
        n_rows = len(group.slack)
        transform = ColumnTransform.make_identity(get_polynomial_terms(n_rows), 0)
        total: RealArray = DoubleDouble(np.diag(group.slack.hi), np.diag(group.slack.lo))
        total = total if precision is Precision.DOUBLE_DOUBLE else total.hi
        for index in self.reader.split_columns(group.columns, _GRAM_VALUES):
            block = RowBlock((self.reader.read_columns(index, group.exponent).T,))
            sums = self.kernels.compute_moments(block, transform, precision, self.threads)
            total = total + sums.products[1:, 1:]
        return total

    def _apply_congruence(self, outer: DoubleDouble, gram: DoubleDouble) -> DoubleDouble:
        return self._multiply_transposed(outer, self._multiply_transposed(outer, gram).T)

    def _multiply_transposed(self, left: DoubleDouble, right: RealArray) -> DoubleDouble:
        """Return leftᵀ right in double-double, from the moments kernel."""
        if not left.shape[1] or not right.shape[1]:
            return to_double_double(np.zeros((left.shape[1], right.shape[1])))
        scale = np.frexp(np.abs(left.hi).max(axis=0))[1]
        left, high = ldexp(left, -scale), to_float64(right)
        transform = ColumnTransform.make_identity(get_polynomial_terms(len(scale)), right.shape[1])
        sums = self.kernels.compute_moments(
            RowBlock((left.hi,), (high,)), transform, Precision.DOUBLE_DOUBLE, self.threads
        )
        low_order = left.lo.T @ high + (
            left.hi.T @ right.lo if isinstance(right, DoubleDouble) else 0.0
        )
        product: DoubleDouble = ldexp(
            sums.products[1:, 1 + len(scale) :] + low_order, scale[:, None]
        )
        return product

    @property
    def _other_rows(self) -> Int64Array:
        return np.flatnonzero(np.arange(len(self.reader.rows)) != self.reference)

    def _subtract_reference(self, rows: RealArray) -> RealArray:
        if self.reference is None:
            return rows
        return rows[self._other_rows] - rows[self.reference : self.reference + 1]

    def _restore_reference(self, multipliers: RealArray) -> RealArray:
        """Apply the transpose of `_subtract_reference`."""
        if self.reference is None:
            return multipliers
        rows = multipliers[np.insert(np.arange(len(multipliers)), self.reference, 0)]
        rows[self.reference] = -multipliers.sum(0)
        return rows
