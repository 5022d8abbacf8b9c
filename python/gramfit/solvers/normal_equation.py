"""The normal equation, in the cheapest precision that meets the accuracy guarantee."""

import operator
from dataclasses import replace
from functools import partial

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import ldexp, to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.panel import pack_panel
from gramfit.core.penalty import Penalty
from gramfit.core.solution import CholeskyFactor, FitMetrics, Solution
from gramfit.core.types import Float64Array, Precision, RealArray
from gramfit.core.witness import WitnessRows
from gramfit.design.accumulation import accumulate_moments, select_witness_rows
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.schema import Schema
from gramfit.kernels import Backend
from gramfit.kernels.protocol import Kernels
from gramfit.solvers import rank
from gramfit.solvers.precision import (
    FLOAT64_MOMENT_ERROR,
    compute_error_norms,
    has_residual_cancellation,
    is_float64_sufficient,
)
from gramfit.solvers.problem import MemoryProblem, Problem, SourceProblem
from gramfit.sources.protocol import DataSource

_SMALL_PROBLEM_SIZE = 1 << 14  # rows * columns²; below this, double-double is as fast as float64
_MIN_PILOT_STRIDE = 32
_REFINEMENT_STEPS = 4  # each gains 3 digits or more, given the pivot tolerance
_RESIDUAL_BLOCK_VALUES = 1 << 16


class NormalEquationSolver:
    """A Solver for any Problem with at most MAX_TERMS terms."""

    def get_unsupported_reason(self, problem: Problem) -> str | None:
        return None

    def solve(self, problem: Problem) -> Solution:
        options, backend = problem.options, problem.backend
        problem.terms.check_size()
        precision = Precision.FLOAT64
        if isinstance(problem, MemoryProblem) and not problem.has_cached_moments:
            if backend.solvers and options.has_uniform_ridge and problem.dataset.in_place:
                return _solve_compiled(problem)
            precision = _predict_precision(problem)
        moments = problem.get_moments(precision)
        if isinstance(problem, MemoryProblem):
            moments = moments.to_precision(precision)  # sparse sums come in double-double
        if not moments.is_double_double and (solution := solve_moments(moments, options, backend)):
            return solution
        moments = problem.get_moments(Precision.DOUBLE_DOUBLE)
        if isinstance(problem, SourceProblem) and problem.source.is_replayable:
            return solve_double_double(moments, options, backend, problem.source)
        return solve_double_double(moments, options, backend)


def _solve_compiled(problem: MemoryProblem) -> Solution:
    """Run the C++ counterpart of `NormalEquationSolver.solve`, on rows that it reads in place."""
    assert problem.backend.solvers is not None
    dataset, block = problem.dataset, problem.dataset.read_block(slice(None))
    try:
        solution: Solution = problem.backend.solvers.fit_normal_equation(
            block, dataset.storage_epsilon, problem.options
        )
    except ValueError:
        dataset.validate()  # raises the same error with the user's column names
        if not dataset.active_row_count:
            raise ValueError(dataset.describe_empty()) from None
        raise
    return solution


def _predict_precision(problem: MemoryProblem) -> Precision:
    """Guess from a pilot sample which precision is needed. The solve checks it on all rows."""
    dataset, terms, options = problem.dataset, problem.terms, problem.options
    width = 1 + terms.count + dataset.schema.n_targets
    if problem.design.has_fast_moments:
        return Precision.FLOAT64
    if dataset.n_rows * width**2 <= _SMALL_PROBLEM_SIZE or (dataset.n_rows <= 128 and width <= 32):
        return Precision.DOUBLE_DOUBLE
    stride = dataset.n_rows // max(256, 8 * (1 + terms.count))
    if stride < _MIN_PILOT_STRIDE:
        return Precision.FLOAT64
    try:
        pilot = accumulate_moments(
            dataset.sample_rows(stride | 1),
            terms,
            Precision.FLOAT64,
            problem.backend,
            options.threads,
        )
    except ValueError:
        return Precision.FLOAT64  # the full pass reports the first invalid row
    is_sufficient = pilot is None or solve_moments(pilot, options, problem.backend) is not None
    return Precision.FLOAT64 if is_sufficient else Precision.DOUBLE_DOUBLE


def find_redundant_columns(
    values: Float64Array,
    storage_epsilon: Float64Array,
    intercept: bool,
    backend: Backend,
    threads: int | None = None,
) -> tuple[int, ...]:
    """Return the indices of the columns of `values` that are combinations of earlier ones."""
    x = tuple(ArrayColumns(values[:, [j]], None, float(e)) for j, e in enumerate(storage_epsilon))
    y = (ArrayColumns(np.zeros((len(values), 1))),)
    dataset = Dataset(x, y, None, Schema(len(x)))
    options = FitOptions(intercept=intercept, redundant="drop", threads=threads)
    return NormalEquationSolver().solve(MemoryProblem(dataset, options, backend)).redundant


def solve_double_double(
    moments: MomentMatrix, options: FitOptions, backend: Backend, source: DataSource | None = None
) -> Solution:
    """Apply `solve_moments` to double-double `moments`, which always give a solution."""
    solution = solve_moments(moments, options, backend, source)
    assert solution is not None
    return solution


def solve_moments(
    moments: MomentMatrix, options: FitOptions, backend: Backend, source: DataSource | None = None
) -> Solution | None:
    """Return the least-squares solution, or None if `moments` are float64 and too inaccurate.

    A replayable `source` of the same rows is read only where the moments cannot decide the rank,
    or resolve the residual.
    """
    if backend.solvers is not None and options.has_uniform_ridge:
        # The compiled solver is given neither the witness rows nor the source, so it only proposes.
        proposal = replace(options, redundant="drop") if moments.witness else options
        solution: Solution | None = backend.solvers.solve_moments(moments, proposal)
        if solution is None:
            return None
        needs_rows = bool(
            solution.redundant and (moments.witness or (source and moments.needs_witness))
        )
        if source and not needs_rows:
            residual = solution.metrics.scale_residual_norm(moments.transform) ** 2
            coefficients = solution.transformed_coefficients
            needs_rows = has_residual_cancellation(moments, coefficients, residual)
        if not needs_rows:
            return replace(solution, moments=moments) if moments.witness else solution
    return _solve(moments, options, backend, source)


@np.errstate(all="ignore")
def _solve(
    moments: MomentMatrix, options: FitOptions, backend: Backend, source: DataSource | None
) -> Solution | None:
    kernels, threads, transform = backend.kernels, options.threads, moments.transform
    terms = transform.terms
    # Solve in shifted coordinates only if the objective is translation invariant.
    is_shifted = options.intercept and (not options.ridge or terms.degree == 1)
    solved = moments if is_shifted else moments.apply_transform(transform.unshifted)
    penalty = Penalty.from_options(options, terms.count).compute_gram_diagonal(transform)
    gram = solved.gram + np.diag(penalty) if options.ridge else solved.gram
    diagonal = compute_error_norms(moments, solved.transform) ** 2 + penalty

    def get_witness() -> WitnessRows | None:
        if moments.witness or not source or not moments.needs_witness:
            return moments.witness
        return source.reduce_batches(partial(select_witness_rows, terms=terms), operator.add)

    if moments.is_double_double:
        upper, is_revised = rank.decide_rank(
            solved, gram, diagonal, options.intercept, get_witness, kernels, threads
        )
    else:
        pivot_tolerance = FLOAT64_MOMENT_ERROR * diagonal
        pivot_tolerance[0] = 0.0 if options.intercept else np.inf
        upper, is_revised = kernels.factorize_cholesky(gram, pivot_tolerance, threads), False
    factor, dropped = CholeskyFactor(solved.transform, upper), rank.get_dropped_columns(upper)
    if not moments.is_double_double and diagonal[dropped].any():
        return None

    coefficients = rank.solve_cholesky(upper, solved.cross, kernels)
    if moments.is_double_double and not is_shifted:
        if len(dropped):
            rank.check_unshifted_rank(moments, gram, diagonal, kernels, threads)
        coefficients = refine_unshifted_coefficients(coefficients, moments, upper, penalty, kernels)

    error_bound, null_vectors = rank.compute_rounding_error_bound(solved), None
    if len(dropped):
        residuals = rank.compute_column_residuals(gram, upper, dropped)
        null = rank.compute_null_vectors(factor, dropped, diagonal, error_bound, kernels, residuals)
        basic = coefficients
        if options.redundant == "share":
            coefficients = rank.compute_minimum_norm_solution(
                basic, null, solved.transform, kernels, threads
            )
            rank.check_cancellation(solved, basic, coefficients)
        else:
            coefficients = rank.zero_dropped_coefficients(basic, null, dropped, solved.transform)
        exponent = transform.design_exponent
        null = to_float64(solved.transform.translate_coefficients(null, transform.unshifted))
        null_vectors = np.ldexp(null, exponent[dropped] - exponent[:, None])
    if is_revised:
        moments = rank.clear_unused_epsilons(moments, null_vectors)

    unshifted = solved.transform.transform_solution(coefficients, transform.unshifted)
    if options.redundant != "share":
        unshifted[dropped] = 0.0
    shifted = solved.transform.transform_solution(coefficients, transform)
    residual = to_float64(moments.compute_residual_products(shifted)[1])
    if not moments.is_double_double:
        if not is_float64_sufficient(
            moments, solved, factor, coefficients, residual, error_bound, kernels
        ):
            return None
    elif source and has_residual_cancellation(moments, to_float64(shifted), residual):
        map_batch = partial(sum_squared_residuals, transform=transform, coefficients=shifted)
        residual = source.reduce_batches(map_batch, operator.add)
    return Solution(
        theta=compute_finite_theta(unshifted, transform),
        transform=transform,
        transformed_coefficients=to_float64(shifted),
        metrics=FitMetrics.from_sums(
            transform,
            moments.total_weight,
            residual,
            moments.compute_total_squares(options.intercept),
            (penalty[:, None] * to_float64(unshifted) * to_float64(unshifted)).sum(axis=0),
        ),
        n_rows=moments.n_rows,
        rank=terms.count - len(dropped),
        redundant=tuple((dropped - 1).tolist()),
        null_vectors=null_vectors,
        moments=moments,
        factor=factor,
    )


@np.errstate(all="ignore")
def sum_squared_residuals(
    dataset: Dataset, transform: ColumnTransform, coefficients: RealArray
) -> Float64Array:
    """Return Σ w r² for each target, with each residual r computed in double-double."""
    squares, size = np.zeros(transform.n_targets), len(coefficients)
    for rows in dataset.split_rows(_RESIDUAL_BLOCK_VALUES):
        panel = pack_panel(dataset.read_block(rows), transform, Precision.DOUBLE_DOUBLE)
        squares += ((panel[size:] - coefficients.T @ panel[:size]).hi ** 2).sum(axis=1)
    return squares


def refine_unshifted_coefficients(
    coefficients: RealArray,
    moments: MomentMatrix,
    upper: RealArray,
    penalty: Float64Array,
    kernels: Kernels,
) -> RealArray:
    """Restore, from the shifted `moments`, the digits that the unshifted factor `upper` lost."""
    transform = moments.transform
    for _ in range(_REFINEMENT_STEPS):
        shifted = transform.unshifted.transform_solution(coefficients, transform)
        gradient = transform.translate_monomials(
            moments.compute_residual_products(shifted)[0],
            transform.compute_offset(transform.unshifted),
        )
        gradient = gradient - coefficients * penalty[:, None]
        coefficients = coefficients + rank.solve_cholesky(upper, gradient, kernels)
    return coefficients


def compute_finite_theta(unshifted: RealArray, transform: ColumnTransform) -> Float64Array:
    """Convert `unshifted` coefficients to the data's units. Raise ValueError on overflow."""
    theta: Float64Array = ldexp(to_float64(unshifted), transform.theta_exponent)
    if not np.isfinite(theta).all():
        raise ValueError("The coefficients are too large for float64. Rescale X or y.")
    return theta + 0.0  # no negative zero
