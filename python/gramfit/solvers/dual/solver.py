"""The normal equation for more columns than rows, with no matrix larger than rows × rows."""

import numpy as np
lazy from scipy.linalg import qr

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, add_exactly, ldexp, to_double_double
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.solution import MAX_REPORTED_RELATIONS, FitMetrics, Solution
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.design.column_reader import ColumnReader
from gramfit.design.shifts import Targets
from gramfit.solvers.dual.basis import OrthonormalBasis, compute_basis
from gramfit.solvers.dual.minimum_norm import DualSolution, MinimumNormSolver
from gramfit.solvers.normal_equation import compute_finite_theta
from gramfit.solvers.problem import MemoryProblem
from gramfit.solvers.rank import DOUBLE_DOUBLE_PIVOT_TOLERANCE, solve_cholesky


@np.errstate(all="ignore")
def solve_dual(problem: MemoryProblem) -> Solution:
    intercept, ridge = problem.options.intercept, problem.options.get_uniform_ridge("The dual form")
    reader, targets = problem.design.make_column_reader(intercept)
    transform, columns = reader.transform, np.arange(problem.schema.n_variables)
    redundant, null_vectors = columns[:0], None
    if ridge:
        slopes, residuals = _solve_minimum_norm(problem, reader, columns, targets, targets.values)
    else:
        basis = compute_basis(problem, reader)
        slopes, residuals = _solve_without_ridge(problem, reader, basis, targets)
        redundant = np.delete(columns, basis.pivots)
        null_vectors = basis.compute_null_vectors(redundant[:MAX_REPORTED_RELATIONS])

    exponent = reader.exact_shift.exponent
    coefficients = to_double_double(np.zeros((1 + len(columns), transform.n_targets)))
    coefficients[1:] = slopes
    if intercept:
        row = int(targets.weights.argmax())
        values = np.ldexp(reader.read_row(row), -exponent)[:, None]
        coefficients[0] = targets.values[row] - residuals[row] - (slopes * values).sum(0)
    unshifted = transform.transform_solution(coefficients, transform.unshifted)
    # The square root of the penalty is within float64's range even where its factors are not.
    units = -exponent[:, None] - transform.weight_exponent // 2
    penalty = (np.ldexp(slopes.hi * np.sqrt(ridge), units) ** 2).sum(axis=0)
    squares, total = targets.weights @ residuals.hi**2, targets.compute_total_squares(intercept)
    return Solution(
        theta=compute_finite_theta(unshifted, transform),
        transform=transform,
        transformed_coefficients=coefficients.hi,
        metrics=FitMetrics.from_sums(transform, targets.weights.sum(), squares, total, penalty),
        n_rows=len(reader.rows),
        rank=len(columns) - len(redundant),
        redundant=tuple(redundant.tolist()),
        null_vectors=null_vectors if len(redundant) else None,
    )


def _solve_without_ridge(
    problem: MemoryProblem, reader: ColumnReader, basis: OrthonormalBasis, targets: Targets
) -> DualSolution:
    """The pivot columns determine the fitted values, and those the minimum-norm coefficients."""
    _, half_range, magnitude = reader.exact_shift
    is_varying = half_range > problem.dataset.storage_epsilon * magnitude
    is_varying[basis.pivots] = True
    # Columns that are exactly zero change nothing, and leaving them out would need a copy.
    columns = np.flatnonzero(is_varying | (half_range == 0))
    is_interpolation, is_shared = (
        basis.rank == basis.row_count,
        problem.options.redundant == "share",
    )
    if is_interpolation and is_shared:
        return _solve_minimum_norm(problem, reader, columns, targets, targets.values)

    weights = None if is_interpolation else targets.weights
    slopes, fitted = _solve_on_pivots(problem, reader, basis.pivots, targets.values, weights)
    if is_shared and len(basis.pivots):
        rows = np.sort(qr(basis.vectors, mode="r", pivoting=True)[1][: basis.rank])
        subset = Targets(fitted.hi[rows], np.ones(len(rows)))
        reader = reader.select_rows(rows)
        slopes = _solve_minimum_norm(problem, reader, columns, subset, fitted[rows]).coefficients
    return DualSolution(slopes, (targets.values - fitted) * float(not is_interpolation))


def _solve_on_pivots(
    problem: MemoryProblem,
    reader: ColumnReader,
    pivots: Int64Array,
    y: Float64Array,
    weights: Float64Array | None,
) -> tuple[DoubleDouble, DoubleDouble]:
    """Return the slopes and fitted values of least squares on the columns `pivots`."""
    kernels, threads = problem.backend.kernels, problem.options.threads
    intercept, exponent = problem.options.intercept, reader.exact_shift.exponent
    x = reader.read_columns(pivots, exponent[pivots])
    # A row of dominant weight would cancel the sums of the others, unless it is the origin.
    row = 0 if weights is None else int(weights.argmax())
    x_shift, y_shift = x[row] * intercept, y[row] * intercept
    shift, terms = np.append(x_shift, y_shift), get_polynomial_terms(len(pivots))
    transform = ColumnTransform(terms, shift, np.zeros(len(shift), np.int64))
    block = RowBlock((x,) if len(pivots) else (), (y,), weights)
    products = kernels.compute_moments(block, transform, Precision.DOUBLE_DOUBLE, threads).products
    tolerance = DOUBLE_DOUBLE_PIVOT_TOLERANCE * products.hi.diagonal()
    tolerance[0] = 0.0 if intercept else np.inf
    factor = kernels.factorize_cholesky(products[:, : len(tolerance)], tolerance, threads)
    coefficients = solve_cholesky(factor, products[:, len(tolerance) :], kernels)
    slopes = to_double_double(np.zeros((len(exponent), y.shape[1])))
    slopes[pivots] = coefficients[1:]
    return slopes, add_exactly(x, -x_shift) @ coefficients[1:] + coefficients[0] + y_shift


def _solve_minimum_norm(
    problem: MemoryProblem,
    reader: ColumnReader,
    columns: Int64Array,
    targets: Targets,
    y: RealArray,
) -> DualSolution:
    """Solve on `columns` for `y`, which is `targets.values` in either precision."""
    options, half_range = problem.options, reader.exact_shift.half_range
    if len(y) == options.intercept or not half_range[columns].any():
        residuals = targets.values - targets.compute_mean() * options.intercept
        slopes = np.zeros((len(half_range), y.shape[1]))
        return DualSolution(to_double_double(slopes), to_double_double(residuals))
    reference = int(targets.weights.argmax()) if options.intercept else None
    ridge, ridge_exponent = np.frexp(options.get_uniform_ridge("The dual form"))
    weights, weight_exponents = np.frexp(targets.weights)
    slack = to_double_double(np.full(len(y), ridge)) / weights
    slack = ldexp(slack, np.minimum(-weight_exponents, 900))
    y_scale = np.sqrt(targets.compute_total_squares(options.intercept) / targets.weights.sum())
    solver = MinimumNormSolver(reader, columns, reference, problem.backend.kernels, options.threads)
    return solver.solve(y, slack, int(ridge_exponent) - reader.transform.weight_exponent, y_scale)
