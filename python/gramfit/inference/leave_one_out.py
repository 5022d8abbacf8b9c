"""Exact leave-one-out residuals of ridge fits: r / (1 - h), for residual r and leverage h."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gramfit.core.blas_threads import limit_blas_threads
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, to_double_double, to_float64
from gramfit.core.options import FitOptions
from gramfit.core.panel import pack_panel
from gramfit.core.penalty import Penalty
from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.core.threads import run_tasks
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.design.splits import read_targets, repeat_rows
from gramfit.inference.whitening import Whitening
from gramfit.inputs.dataset import Dataset
from gramfit.kernels import Backend
from gramfit.solvers.grid_search import GridScores, get_target_exponent
from gramfit.solvers.normal_equation import NormalEquationSolver
from gramfit.solvers.problem import MemoryProblem
from gramfit.solvers.protocol import SolveFunction, is_moment_matrix_large
lazy from gramfit.solvers.dual.held_out import compute_wide_leave_one_out

_BLOCK_VALUES = 1 << 17
_MIN_ROW_MAJOR_COLUMNS = 16  # shorter rows are faster to transpose than to loop over
_MIN_LEVERAGE_COMPLEMENT = 1e-3  # a row with less is left out in a fit of its own
_MAX_FLOAT64_AMPLIFICATION = 1e4
_MAX_SHRINKAGE = 1e8  # of a direction, relative to the ridge whose factor is used
_MAX_RESIDUAL_COUNT = 1 << 28  # 2 GB


class _RidgeBasis(NamedTuple):
    """Coordinates z = `columns`ᵀ f in which the normal equations of several ridges are diagonal."""

    transform: ColumnTransform
    columns: RealArray  # (design columns, coordinates)
    inverses: Float64Array  # of the diagonals, as (ridges, coordinates)
    cross: Float64Array  # Σ w z y, as (coordinates, targets)


def score_leave_one_out(
    dataset: Dataset, grid: list[list[FitOptions]], backend: Backend, solve: SolveFunction
) -> GridScores:
    """Return what GridSearch would for one fold per row. `grid` varies the degree and the ridge."""
    scores = np.empty((len(grid), len(grid[0]), 1, dataset.active_row_count))
    exponent, totals = get_target_exponent(dataset), {}
    for index, candidates in enumerate(grid):
        problem = MemoryProblem(dataset, candidates[0], backend)
        ridges = [options.get_uniform_ridge("Leave-one-out") for options in candidates]
        residuals = compute_leave_one_out_residuals(problem, ridges, solve)
        residuals *= 2.0**-exponent
        scores[index, :, 0] = np.einsum("ijk,ijk->ij", residuals, residuals) / residuals.shape[2]
        if problem.has_cached_moments:
            totals[problem.terms.degree] = problem.get_moments(Precision.FLOAT64)
    return GridScores(scores, exponent, np.zeros(1), totals[max(totals)] if totals else None)


def compute_leave_one_out_residuals(
    problem: MemoryProblem, ridges: Sequence[float], solve: SolveFunction
) -> Float64Array:
    """Return y minus its prediction from the other rows, as (ridges, active rows, targets).

    `problem` has no lasso, constraint or standardization. `solve` fits the rows of high leverage.
    """
    dataset, candidates = problem.dataset, [replace(problem.options, ridge=r) for r in ridges]
    shape = len(ridges), dataset.active_row_count, dataset.schema.n_targets
    if np.prod(shape) > _MAX_RESIDUAL_COUNT:
        raise ValueError(
            f"The leave-one-out residuals of {len(ridges):,} ridges are too large to hold: the "
            f"limit is {_MAX_RESIDUAL_COUNT // (shape[1] * shape[2]):,} ridges for these rows."
        )
    if min(problem.terms.count, shape[1]) > MAX_TERMS:
        raise ValueError(
            f"Leave-one-out is limited to {MAX_TERMS:,} terms or rows, but there are "
            f"{problem.terms.count:,} terms and {shape[1]:,} rows. Pass a number of folds."
        )
    residuals = np.full(shape, np.nan)
    with np.errstate(all="ignore"):
        if is_moment_matrix_large(problem) and problem.terms.count >= shape[1]:
            if (wide := compute_wide_leave_one_out(problem, candidates)) is not None:
                return wide
            dataset.validate()
        else:
            order = np.argsort(ridges, kind="stable")
            while len(order):
                basis = _make_basis(problem, np.take(ridges, order))
                indices, order = np.split(order, [len(basis.inverses)])
                _fill_residuals(problem, basis, residuals, indices)
    is_missing = np.isnan(residuals[:, :, 0])
    for row in np.flatnonzero(is_missing.any(axis=0)).tolist():
        indices = np.flatnonzero(is_missing[:, row])
        options = [candidates[index] for index in indices]
        residuals[indices, row] = _refit_without_row(problem, options, row, solve)
    return residuals


def _make_basis(problem: MemoryProblem, ridges: Float64Array) -> _RidgeBasis:
    """Return a basis for the first of the ascending `ridges`, and as many more as stay accurate."""
    first = problem.with_options(replace(problem.options, ridge=float(ridges[0]), redundant="drop"))
    solution = NormalEquationSolver().solve(first)
    assert solution.moments is not None
    assert solution.factor is not None
    problem.set_moments(solution.moments)
    whitening = Whitening.from_factor(solution.moments, solution.factor, problem.backend.kernels)
    transform, ones = whitening.transform, np.ones(problem.terms.count)
    roots = np.sqrt(Penalty(ones, ones).compute_gram_diagonal(transform))
    penalized = roots[:, None] * to_float64(whitening.inverse)
    _, singular_values, rotation = np.linalg.svd(penalized, full_matrices=False)
    shrinkage = (np.sqrt(ridges - ridges[0])[:, None] * singular_values) ** 2
    # A factor that has dropped terms, or that is unshifted only with a ridge, serves one value.
    is_general = not solution.redundant and (ridges[0] > 0 or problem.terms.degree == 1)
    is_served = (ridges == ridges[0]) | is_general & (shrinkage <= _MAX_SHRINKAGE).all(axis=1)
    columns = to_float64(whitening.inverse) @ rotation.T
    if whitening.amplification > _MAX_FLOAT64_AMPLIFICATION:
        columns = to_double_double(whitening.inverse) @ rotation.T
    cross = rotation @ to_float64(whitening.whitened_coefficients)[whitening.independent]
    return _RidgeBasis(transform, columns, 1 / (1 + shrinkage[is_served]), cross)


def _fill_residuals(
    problem: MemoryProblem, basis: _RidgeBasis, residuals: Float64Array, indices: Int64Array
) -> None:
    """Set `residuals[indices]` in one pass, with NaN for the rows of high leverage."""
    dataset = problem.dataset
    spans = dataset.split_rows(
        _BLOCK_VALUES * (1 + dataset.schema.n_variables) // len(basis.columns)
    )
    mask = dataset.active_mask
    counts = [span.stop - span.start if mask is None else int(mask[span].sum()) for span in spans]
    starts = np.cumsum([0, *counts])

    def fill_block(index: int) -> None:
        values = _compute_block_residuals(dataset, basis, spans[index])
        residuals[indices, starts[index] : starts[index + 1]] = values

    with limit_blas_threads(1):
        run_tasks(fill_block, np.flatnonzero(counts).tolist(), problem.options.threads)


@np.errstate(all="ignore")
def _compute_block_residuals(dataset: Dataset, basis: _RidgeBasis, rows: slice) -> Float64Array:
    block, size = dataset.read_block(rows), len(basis.columns)
    if dataset.active_mask is not None:
        block = block.select_rows(dataset.active_mask[rows])
    is_double_double = isinstance(basis.columns, DoubleDouble)
    precision = Precision.DOUBLE_DOUBLE if is_double_double else Precision.FLOAT64
    is_row_major = (
        basis.transform.terms.degree == 1
        and not is_double_double
        and all(
            part.flags.c_contiguous and part.shape[1] >= _MIN_ROW_MAJOR_COLUMNS for part in block.x
        )
    )
    panel = pack_panel(block, basis.transform, precision, "F" if is_row_major else "C")
    coordinates = to_float64(basis.columns.T @ panel[:size])
    coefficients = basis.inverses[:, None, :] * basis.cross.T
    fitted = coefficients.reshape(len(coefficients) * len(basis.cross.T), -1) @ coordinates
    residuals = to_float64(panel[size:]) - fitted.reshape(len(coefficients), -1, block.n_rows)
    complements = 1 - basis.inverses @ np.square(coordinates, out=coordinates)
    complements[complements < _MIN_LEVERAGE_COMPLEMENT] = np.nan
    residuals /= (complements * to_float64(panel[0]))[:, None]  # panel[0] is √w
    if basis.transform.target_exponent.any():
        residuals = np.ldexp(residuals, basis.transform.target_exponent[:, None])
    return np.asarray(residuals.transpose(0, 2, 1))


def _refit_without_row(
    problem: MemoryProblem, candidates: list[FitOptions], active_row: int, solve: SolveFunction
) -> Float64Array:
    dataset = problem.dataset
    mask = dataset.active_mask
    is_left_out = np.zeros(dataset.n_rows)
    is_left_out[active_row if mask is None else np.flatnonzero(mask)[active_row]] = 1.0
    make_problem = partial(MemoryProblem, options=problem.options, backend=problem.backend)
    training = make_problem(repeat_rows(dataset, 1 - is_left_out))
    test = make_problem(repeat_rows(dataset, is_left_out))
    solutions = (solve(training.with_options(options)) for options in candidates)
    predictions = [test.design.compute_predictions(each)[is_left_out > 0][0] for each in solutions]
    return np.asarray(read_targets(test.dataset)[0] - predictions)
