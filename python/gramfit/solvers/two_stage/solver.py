"""The solver: rank decisions, identification and the second stage."""

import operator
from dataclasses import fields, replace
from functools import partial

import numpy as np

from gramfit.core.double_double import to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.polynomial_terms import MAX_TERMS, get_polynomial_terms
from gramfit.core.solution import CholeskyFactor, FitMetrics, Solution
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.design.accumulation import select_witness_rows
from gramfit.inputs.schema import format_list
from gramfit.solvers import rank
from gramfit.solvers.normal_equation import (
    compute_finite_theta,
    solve_moments,
    sum_squared_residuals,
)
from gramfit.solvers.precision import compute_error_norms, has_residual_cancellation
from gramfit.solvers.problem import Problem, SourceProblem
from gramfit.solvers.two_stage.precision import is_two_stage_float64_sufficient
from gramfit.solvers.two_stage.stages import Stages, get_column_order, sum_squares
from gramfit.sources.protocol import DataSource

# Every other option must have its default.
_SUPPORTED_OPTIONS = frozenset(
    {"intercept", "interactions", "missing", "redundant", "cov", "lags", "solver", "threads"}
)


class TwoStageSolver:
    """A Solver for a Problem whose schema has instruments.

    Its Solution has the regressors' columns only. `moments` and `factor` are those of the second
    stage, and `metrics` those of the residuals y - Xθ.
    """

    def get_unsupported_reason(self, problem: Problem) -> str | None:
        options = problem.options
        if options.solver_name not in ("auto", "normal"):
            return (
                f"Instruments need the normal equation, not solver={options.solver_name!r}. "
                "Leave solver out."
            )
        if not problem.schema.endogenous_count:
            return "The model has instruments but no endogenous term. Remove the instruments."
        if options.degree > 1:
            return "degree cannot be combined with instruments. Write the powers in the formula."
        if problem.schema.n_variables > MAX_TERMS:
            return (
                f"There are {problem.schema.n_variables:,} terms and instruments, and the limit is "
                f"{MAX_TERMS:,}. Absorb the column with the most levels: write it after `|`."
            )
        for name, default in ((field.name, field.default) for field in fields(options)):
            if name not in _SUPPORTED_OPTIONS and getattr(options, name) != default:
                return (
                    f"{name} cannot be combined with instruments: two-stage least squares has no "
                    f"penalty, constraint or other loss. Leave {name} out."
                )
        return None

    def solve(self, problem: Problem) -> Solution:
        """Return the solution, or raise ValueError if the instruments do not identify the model."""
        moments = problem.get_moments(Precision.FLOAT64)
        if not moments.is_double_double and (solution := _solve(problem, moments)):
            return solution
        solution = _solve(problem, problem.get_moments(Precision.DOUBLE_DOUBLE))
        assert solution is not None
        return solution


@np.errstate(all="ignore")
def _solve(problem: Problem, moments: MomentMatrix) -> Solution | None:
    """Return None if `moments` are float64 and too inaccurate."""
    schema, options, kernels = problem.schema, problem.options, problem.backend.kernels
    is_float64, source = not moments.is_double_double, _get_replayable_source(problem)
    reduced = _solve_columns(problem, moments, get_column_order(schema))
    if reduced is None or (reduced.redundant and is_float64):
        return None
    if reduced.redundant and source and moments.needs_witness and not moments.witness:
        select_rows = partial(select_witness_rows, terms=problem.terms)
        moments = replace(moments, witness=source.reduce_batches(select_rows, operator.add))
        reduced = _solve_columns(problem, moments, get_column_order(schema))
    ordinary = _solve_columns(
        problem, moments, np.arange(len(moments.gram) - schema.instrument_count)
    )
    if ordinary is None:
        return None
    assert reduced and reduced.factor and ordinary.factor and ordinary.moments
    transform, shifted = ordinary.factor.transform, ordinary.transform
    solved = moments if options.intercept else moments.apply_transform(moments.transform.unshifted)
    stages = Stages(schema, replace(solved, witness=None), reduced.factor.matrix, kernels)
    second = stages.project_moments(ordinary.moments.apply_transform(transform))

    # A first stage is zero if it is within the rounding error of its regressor.
    diagonal = compute_error_norms(ordinary.moments, transform) ** 2
    error_bound = rank.compute_rounding_error_bound(ordinary.moments)
    margin = error_bound + np.diag(rank.DOUBLE_DOUBLE_PIVOT_TOLERANCE * diagonal)
    tolerance = np.where(to_float64(ordinary.factor.matrix).diagonal() == 0, np.inf, 0.0)
    upper = rank.factorize_rank_revealing(second.gram, margin, tolerance, kernels, options.threads)
    factor, dropped = CholeskyFactor(transform, upper), np.array(ordinary.redundant, int) + 1
    if len(unidentified := np.setdiff1d(rank.get_dropped_columns(upper), dropped)):
        if is_float64:
            return None
        raise ValueError(_describe_unidentified(stages, unidentified, dropped))

    coefficients = rank.solve_cholesky(upper, second.cross, kernels)
    residuals = stages.compute_residuals(coefficients)
    unexplained = _compute_unexplained(reduced, stages, None if is_float64 else source)
    squares = unexplained + sum_squares(residuals)
    if is_float64 and not is_two_stage_float64_sufficient(
        moments, stages, factor, coefficients, squares
    ):
        return None
    if len(dropped) and options.redundant == "share":
        null = rank.compute_null_vectors(ordinary.factor, dropped, diagonal, error_bound, kernels)
        basic = coefficients
        coefficients = rank.compute_minimum_norm_solution(
            basic, null, transform, kernels, options.threads
        )
        rank.check_cancellation(second, basic, coefficients)
    total = ordinary.moments.compute_total_squares(options.intercept)
    return replace(
        ordinary,
        theta=compute_finite_theta(
            transform.transform_solution(coefficients, shifted.unshifted), shifted
        ),
        transformed_coefficients=to_float64(transform.transform_solution(coefficients, shifted)),
        metrics=FitMetrics.from_sums(shifted, moments.total_weight, squares, total, 0.0),
        moments=second.apply_transform(shifted),
        factor=factor,
        first_stage=stages.first_stage,
        instrument_statistics=stages.compute_statistics(
            residuals, unexplained, ordinary.factor.matrix
        ),
    )


def _get_replayable_source(problem: Problem) -> DataSource | None:
    if isinstance(problem, SourceProblem) and problem.source.is_replayable:
        return problem.source
    return None


def _solve_columns(problem: Problem, moments: MomentMatrix, columns: Int64Array) -> Solution | None:
    """Return ordinary least squares on some design `columns`, the constant first."""
    terms, variables = get_polynomial_terms(len(columns) - 1), (columns[1:] - 1).tolist()
    options = replace(problem.options, redundant="drop")
    return solve_moments(moments.select_terms(terms, variables), options, problem.backend)


def _compute_unexplained(
    reduced: Solution, stages: Stages, source: DataSource | None
) -> Float64Array:
    """Return Σ w r² of the regression on all columns, from the rows if the moments cancel."""
    assert reduced.moments is not None
    squares = reduced.metrics.scale_residual_norm(reduced.transform) ** 2
    if source and has_residual_cancellation(
        reduced.moments, reduced.transformed_coefficients, squares
    ):
        coefficients: RealArray = stages.kernels.solve_triangular(
            stages.upper, stages.effects, False
        )[np.argsort(get_column_order(stages.schema))]
        map_batch = partial(
            sum_squared_residuals, transform=stages.moments.transform, coefficients=coefficients
        )
        return np.asarray(source.reduce_batches(map_batch, operator.add))
    return squares


def _describe_unidentified(stages: Stages, unidentified: Int64Array, dropped: Int64Array) -> str:
    schema, instrument_rank = stages.schema, int(stages.get_instrument_mask().sum())
    count = schema.endogenous_count - int((dropped >= stages.exogenous_count).sum())
    terms = f"{count} endogenous term{'s' * (count > 1)}"
    if instrument_rank < count:
        reason = f"it has {terms} but {instrument_rank} independent instrument"
        reason += "s." if instrument_rank != 1 else "."
        if redundant := stages.list_redundant_instruments():
            reason += (
                " These are combinations of the exogenous terms, the absorbed effects or other "
                f"instruments: {format_list(redundant)}."
            )
    else:
        names = format_list([schema.variables[column - 1] for column in unidentified])
        reason = (
            f"the first stage has rank {count - len(unidentified)} for {terms}. The instruments "
            f"explain nothing of {names} beyond the other terms."
        )
    return f"The model is not identified: {reason} Add instruments, or remove endogenous terms."
