"""The passes of a Huber fit over its rows, in memory or in batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble
from gramfit.core.huber import compute_huber_weights
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.panel import split_int64
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array, Precision
from gramfit.design.selection import make_design
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.schema import Schema
from gramfit.kernels import Backend
from gramfit.solvers.huber.median import compute_array_median, compute_source_median
from gramfit.solvers.problem import MemoryProblem, Problem, SourceProblem

# A larger weight than Huber's, on a residual that is clipped to match, has the same gradient.
_MIN_ROW_WEIGHT = 1e-18
_MAX_EXACT_INTEGER = 2**53

type DatasetFunction = Callable[[Dataset], Dataset]


class ClippedSums(NamedTuple):
    gradient: Float64Array  # Σ w f ψ(r), as (design columns, 1), for the clipped residuals ψ(r)
    inlier_count: int  # the active rows within the cutoff


class Residuals(NamedTuple):
    """Of one target in one batch. Inactive rows hold NaN."""

    dataset: Dataset
    weights: Float64Array | None
    remainders: Float64Array  # the fitted values minus `TargetModel.center`
    values: Float64Array  # r
    magnitudes: Float64Array  # sqrt(w) |r|

    def select_active(self) -> Float64Array:
        """Return a copy of the `magnitudes` of the active rows."""
        mask = self.dataset.active_mask
        return self.magnitudes.copy() if mask is None else self.magnitudes[mask]

    @np.errstate(all="ignore")
    def clip_values(self, cutoff: float) -> Float64Array:
        """Return the residuals, limited to sqrt(w) |r| <= `cutoff`."""
        limit = cutoff if self.weights is None else cutoff / np.sqrt(self.weights)
        return np.clip(self.values, -limit, limit)

    @np.errstate(all="ignore")
    def reweight(self, cutoff: float) -> Dataset:
        """Return the rows whose least-squares fit is one step of reweighting."""
        factors, values = compute_huber_weights(self.magnitudes, cutoff), self.values
        if factors.min(initial=1.0) < _MIN_ROW_WEIGHT:
            values = values * np.minimum(factors / _MIN_ROW_WEIGHT, 1.0)
            factors = np.maximum(factors, _MIN_ROW_WEIGHT)
        if self.weights is not None:
            factors *= self.weights
        return replace(
            self.dataset,
            y=(ArrayColumns(values[:, None]),),
            weights=ArrayColumns(factors[:, None]),
            schema=select_one_target(self.dataset.schema),
        )


class TargetModel(NamedTuple):
    """The fitted values of `target` are `center` plus the predictions of `remainder`.

    Subtracting `center` first keeps the digits of residuals that are small beside y.
    """

    target: int
    center: float
    remainder: Solution
    backend: Backend
    threads: int | None

    @classmethod
    def from_coefficients(
        cls, problem: SourceProblem, template: Solution, target: int, coefficients: DoubleDouble
    ) -> TargetModel:
        """`coefficients` are under `template.transform`, which has one target without a shift."""
        values = np.vstack([coefficients.lo[:1], coefficients.hi[1:]])
        center = float(np.ldexp(coefficients.hi[0, 0], template.transform.target_exponent[0]))
        remainder = replace(template, transformed_coefficients=values)
        return cls(target, center, remainder, problem.backend, problem.source.threads)

    def sum_clipped(self, residuals: Residuals, cutoff: float) -> ClippedSums:
        dataset, transform = residuals.dataset, self.remainder.transform
        y = (ArrayColumns(residuals.clip_values(cutoff)[:, None]),)
        dataset = replace(dataset, y=y, schema=select_one_target(dataset.schema))
        design = make_design(dataset, transform.terms, self.backend, self.threads)
        with np.errstate(all="ignore"):
            sums = design.compute_cost_and_gradient(np.zeros_like(self.remainder.theta), transform)
        return ClippedSums(-sums.gradient, int(np.count_nonzero(residuals.magnitudes <= cutoff)))

    @np.errstate(all="ignore")
    def compute_residuals(self, dataset: Dataset) -> Residuals:
        targets, weights = read_target(dataset, self.target)
        if targets.dtype.kind in "iu" and abs(self.center) >= _MAX_EXACT_INTEGER / 2:
            values = (split_int64(targets) - self.center).hi
        else:
            values = np.subtract(targets, self.center, dtype=np.float64)
        terms = self.remainder.transform.terms
        design = make_design(replace(dataset, y=()), terms, self.backend, self.threads)
        remainders = design.compute_predictions(self.remainder)[:, 0]
        values -= remainders
        magnitudes = np.abs(values)
        if weights is not None:
            magnitudes *= np.sqrt(weights)
        return Residuals(dataset, weights, remainders, values, magnitudes)


@dataclass(frozen=True, eq=False)
class MemoryResiduals:
    """The residuals of rows in memory, which are computed once."""

    problem: MemoryProblem
    model: TargetModel
    residuals: Residuals

    def compute_median(self, guess: float | None) -> float:
        return compute_array_median(self.residuals.select_active())

    def sum_clipped(self, cutoff: float) -> ClippedSums:
        return self.model.sum_clipped(self.residuals, cutoff)

    def make_step_problem(self, cutoff: float) -> Problem:
        problem = self.problem
        return MemoryProblem(self.residuals.reweight(cutoff), problem.options, problem.backend)


@dataclass(frozen=True, eq=False)
class SourceResiduals:
    """The residuals of batches, which each pass computes again."""

    problem: SourceProblem
    model: TargetModel

    def compute_median(self, guess: float | None) -> float:
        read_values = partial(_read_magnitudes, self.model)
        count = self.model.remainder.n_rows
        return compute_source_median(self.problem.source, read_values, count, guess)

    def sum_clipped(self, cutoff: float) -> ClippedSums:
        return self.problem.source.reduce_batches(
            partial(_sum_clipped, self.model, cutoff), _add_sums
        )

    def make_step_problem(self, cutoff: float) -> Problem:
        convert = partial(_reweight_batch, self.model, cutoff)
        return make_converted_problem(self.problem, convert, select_one_target(self.problem.schema))


def evaluate_model(problem: SourceProblem, model: TargetModel) -> MemoryResiduals | SourceResiduals:
    if isinstance(problem, MemoryProblem):
        return MemoryResiduals(problem, model, model.compute_residuals(problem.dataset))
    return SourceResiduals(problem, model)


def make_converted_problem(
    problem: SourceProblem, convert: DatasetFunction, schema: Schema
) -> Problem:
    """Return the problem of the rows after `convert`, which gives them `schema`."""
    options, backend, source = problem.options, problem.backend, problem.source
    if isinstance(problem, MemoryProblem):
        return MemoryProblem(convert(problem.dataset), options, backend)

    def compute_moments(precision: Precision) -> MomentMatrix:
        arguments = convert, options.get_terms(schema.n_variables), backend, source.threads
        moments = source.reduce_batches(partial(_compute_batch_moments, *arguments), _add_moments)
        assert moments is not None
        return moments

    return Problem(schema, options, backend, compute_moments)


def read_target(dataset: Dataset, target: int) -> tuple[NDArray[Any], Float64Array | None]:
    """Return one column of y as it is stored, and the weights."""
    block = replace(dataset, x=()).read_block(slice(None))
    column = [part[:, index] for part in block.y for index in range(part.shape[1])][target]
    return column, None if block.weights is None else np.asarray(block.weights, np.float64)


def select_one_target(schema: Schema) -> Schema:
    return replace(schema, n_targets=1, single_target=True, targets=None)


def make_target_transform(transform: ColumnTransform, target: int) -> ColumnTransform:
    """Return `transform` for one `target`, without its shift, which outliers may dominate."""
    count = transform.terms.n_variables
    return replace(
        transform,
        shift=np.append(transform.shift[:count], 0.0),
        exponent=np.append(transform.exponent[:count], transform.target_exponent[target]),
    )


def _read_magnitudes(model: TargetModel, dataset: Dataset) -> Float64Array:
    return model.compute_residuals(dataset).select_active()


def _sum_clipped(model: TargetModel, cutoff: float, dataset: Dataset) -> ClippedSums:
    return model.sum_clipped(model.compute_residuals(dataset), cutoff)


def _add_sums(left: ClippedSums, right: ClippedSums) -> ClippedSums:
    return ClippedSums(left.gradient + right.gradient, left.inlier_count + right.inlier_count)


def _reweight_batch(model: TargetModel, cutoff: float, dataset: Dataset) -> Dataset:
    return model.compute_residuals(dataset).reweight(cutoff)


def _compute_batch_moments(
    convert: DatasetFunction,
    terms: PolynomialTerms,
    backend: Backend,
    threads: int | None,
    dataset: Dataset,
) -> MomentMatrix | None:
    """Always in double-double, which costs less than reading a source twice."""
    design = make_design(convert(dataset), terms, backend, threads)
    return design.accumulate_moments(Precision.DOUBLE_DOUBLE, None)


def _add_moments(left: MomentMatrix | None, right: MomentMatrix | None) -> MomentMatrix | None:
    return left + right if left and right else left or right
