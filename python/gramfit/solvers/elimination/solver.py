"""The normal equation, with the dummies of one categorical column eliminated."""

import operator
from dataclasses import replace
from functools import partial

import numpy as np

from gramfit.core.coded_layout import CodedMoments
from gramfit.core.double_double import to_double_double, to_float64
from gramfit.core.options import FitOptions
from gramfit.core.solution import (
    MAX_REPORTED_RELATIONS,
    CholeskyFactor,
    Elimination,
    FitMetrics,
    Solution,
)
from gramfit.core.types import Float64Array, Precision, RealArray
from gramfit.design.block_moments import BlockMoments
from gramfit.design.block_rows import BlockRows
from gramfit.inputs.dataset import Dataset
from gramfit.solvers import precision, rank
from gramfit.solvers.elimination.null_space import (
    BlockFactor,
    EliminationError,
    factorize_dummies_first,
    restore_term_order,
)
from gramfit.solvers.elimination.schur import SchurComplement
from gramfit.solvers.normal_equation import (
    compute_finite_theta,
    refine_unshifted_coefficients,
    solve_double_double,
)
from gramfit.solvers.problem import Problem, SourceProblem


@np.errstate(all="ignore")
def solve_by_elimination(problem: Problem) -> Solution:
    """Solve in float64 if that meets the accuracy guarantee, and otherwise in double-double.

    Raises:
        EliminationError: If the redundant terms are too many, or cannot be verified.
    """
    needs_double_double = not problem.options.intercept or problem.has_robust_covariance
    coded = problem.get_coded_moments(
        Precision.DOUBLE_DOUBLE if needs_double_double else Precision.FLOAT64
    )
    if not coded.levels.numeric.is_double_double:
        if solution := _solve_float64(problem, _make_complement(problem, coded)):
            return solution
        coded = problem.get_coded_moments(Precision.DOUBLE_DOUBLE)
    factor = factorize_dummies_first(_make_complement(problem, coded))
    factor = restore_term_order(_verify_relations(problem, factor))
    schur, coefficients = factor.schur, factor.solve(factor.schur.moments.cross)
    if not schur.intercept:
        moments, kernels = schur.shifted_moments, schur.kernels
        if len(factor.dropped_others) and moments.total_weight:
            _check_unshifted_rank(factor)
        coefficients = refine_unshifted_coefficients(
            coefficients, moments, factor.upper, schur.other_penalty, kernels
        )
    return _make_solution(problem, factor, coefficients)


def _make_complement(problem: Problem, coded: CodedMoments) -> SchurComplement:
    blocks, options = BlockMoments.from_coded(coded), problem.options
    penalty = np.zeros(1 + coded.layout.variable_count)
    if options.ridge:
        penalty = problem.penalty.compute_gram_diagonal(blocks.transform)
    kernels = problem.backend.kernels
    return SchurComplement(blocks, penalty, options.intercept, kernels, options.threads)


def _solve_float64(problem: Problem, schur: SchurComplement) -> Solution | None:
    """Return None if a nonzero term may be redundant, or if the result may break the guarantee."""
    others, kernels, schur = schur.blocks.others, schur.kernels, schur.exclude_empty_levels()
    tolerance = precision.FLOAT64_MOMENT_ERROR * schur.error_squares
    factor = BlockFactor(schur, kernels.factorize_cholesky(schur.gram, tolerance, schur.threads))
    if not factor.is_kept.all():
        return None
    coefficients = factor.solve(schur.moments.cross)
    try:
        solution = _make_solution(problem, factor, coefficients)
    except ValueError:  # an overflow, which double-double either avoids or reports
        return None
    residual = solution.metrics.scale_residual_norm(others.transform) ** 2
    is_sufficient = precision.is_float64_sufficient(
        others,
        others,
        CholeskyFactor(others.transform, factor.upper),
        coefficients,
        residual,
        schur.rounding_error_bound,
        kernels,
        eliminated_norms=schur.error_norms,
    )
    return solution if is_sufficient else None


def _verify_relations(problem: Problem, factor: BlockFactor) -> BlockFactor:
    """Check the relations that moments cannot prove on the witness rows of the numeric columns."""
    blocks = factor.schur.blocks
    levels, layout = blocks.coded
    numeric = levels.numeric
    if not len(factor.dropped_others) or not numeric.needs_witness:
        return factor
    is_uneven = numeric.has_extreme_weights
    doubtful = factor.dropped_others if is_uneven else factor.find_inexact_relations()
    doubtful = doubtful[blocks.others.diagonal[doubtful] > 0]
    if not len(doubtful):
        return factor
    options = FitOptions(redundant="drop", threads=problem.options.threads)
    proposed = solve_double_double(replace(numeric, witness=None), options, problem.backend)
    variables = blocks.other_columns[doubtful] - 1
    for variable in np.setdiff1d(variables, layout.numeric_indices[list(proposed.redundant)])[:1]:
        cause = "the weights are too uneven" if is_uneven else "it is rounded too coarsely"
        raise EliminationError(
            f"{problem.schema.variables[variable]!r} is nearly a combination of dummies and other "
            f"terms, and {cause} to tell whether it is redundant. Remove that column, or add a "
            "ridge."
        )
    verified = solve_double_double(numeric, options, problem.backend)
    if verified.redundant == proposed.redundant or verified.moments is None:
        return factor
    numeric = replace(numeric, storage_epsilon=verified.moments.storage_epsilon)
    coded = CodedMoments(replace(levels, numeric=numeric), layout)
    return factorize_dummies_first(_make_complement(problem, coded))


def _check_unshifted_rank(factor: BlockFactor) -> None:
    """Raise ValueError if columns are dependent only for lack of a shift."""
    shifted = factorize_dummies_first(replace(factor.schur, intercept=True))
    shifted_rank = shifted.is_kept.sum() + shifted.schur.is_eliminated.sum()
    # The constant accounts for one dimension.
    if factor.is_kept.sum() + factor.schur.is_eliminated.sum() < shifted_rank - 1:
        raise EliminationError(
            "X is too far from the origin: its terms agree to 14 digits. With intercept=False the "
            "model depends on the origin. Subtract an origin from X, or fit with an intercept."
        )


def _make_solution(problem: Problem, factor: BlockFactor, coefficients: RealArray) -> Solution:
    """Complete the `coefficients` of the other design columns, under `factor.schur.transform`."""
    schur, blocks, options = factor.schur, factor.schur.blocks, problem.options
    transform, other_columns = blocks.others.transform, blocks.other_columns
    shifted = schur.transform.transform_solution(coefficients, transform)
    level_coefficients = schur.back_substitute(shifted)
    residual = _compute_residual_squares(problem, schur, shifted, level_coefficients)

    joined, null_vectors = blocks.join_rows(coefficients, level_coefficients), None
    if len(factor.redundant_columns):
        joined, null_vectors = _apply_redundancy_rule(factor, joined, options.redundant)
    shifted, unshifted = np.array(to_float64(joined)), np.array(to_float64(joined))
    for rows, target in ((shifted, transform), (unshifted, transform.unshifted)):
        rows[0] = to_float64(schur.transform.transform_solution(joined[other_columns], target))[0]
    penalty = np.zeros(transform.n_targets)
    if options.ridge:
        penalty = np.where(schur.penalty < np.inf, schur.penalty, 0.0) @ unshifted**2
    levels, layout = blocks.coded
    is_centered = options.intercept or not (
        blocks.has_baseline_rows and all(dummies.has_baseline for dummies in layout.ranges)
    )
    total = blocks.others.compute_total_squares(is_centered)
    coded = CodedMoments(replace(levels, numeric=replace(levels.numeric, witness=None)), layout)
    return Solution(
        theta=compute_finite_theta(unshifted, blocks.transform),
        transform=blocks.transform,
        transformed_coefficients=shifted,
        metrics=FitMetrics.from_sums(
            transform, blocks.others.total_weight, residual, total, penalty
        ),
        n_rows=blocks.others.n_rows,
        rank=layout.variable_count - len(factor.redundant_columns),
        redundant=tuple((factor.redundant_columns - 1).tolist()),
        null_vectors=null_vectors,
        elimination=Elimination(coded, schur.penalty, factor.upper),
        is_r2_centered=is_centered,
    )


def _compute_residual_squares(
    problem: Problem, schur: SchurComplement, shifted: RealArray, level_coefficients: RealArray
) -> Float64Array:
    """Return Σ w r² from the moments, or from the rows if it cancels in double-double."""
    blocks, residual = schur.blocks, schur.shifted_moments.compute_residual_products(shifted)[1]
    if problem.options.ridge:
        penalty = np.where(schur.is_eliminated, schur.level_penalty, 0.0)[:, None]
        residual = residual - (level_coefficients * penalty * level_coefficients).sum(0)
    squares: Float64Array = to_float64(residual)
    if (
        blocks.others.is_double_double
        and isinstance(problem, SourceProblem)
        and problem.source.is_replayable
        and precision.has_residual_cancellation(blocks.others, to_float64(shifted), squares)
    ):
        map_batch = partial(_sum_squared_residuals, blocks, shifted, level_coefficients)
        return problem.source.reduce_batches(map_batch, operator.add)
    return squares


@np.errstate(all="ignore")
def _sum_squared_residuals(
    blocks: BlockMoments, shifted: RealArray, level_coefficients: RealArray, batch: Dataset
) -> Float64Array:
    squares, rows = np.zeros(shifted.shape[1]), BlockRows(batch, blocks)
    for span in rows.split_rows():
        block = rows.read_block(span, Precision.DOUBLE_DOUBLE)
        fitted = to_double_double(block.columns) @ shifted + level_coefficients[block.levels]
        squares += block.weights @ to_float64(block.targets - fitted) ** 2
    return squares


def _apply_redundancy_rule(
    factor: BlockFactor, basic: RealArray, rule: str
) -> tuple[RealArray, Float64Array]:
    """Return the coefficients under `rule`, and the first null vectors in the data's units."""
    schur, blocks, coefficients = factor.schur, factor.schur.blocks, basic
    transform = blocks.transform if schur.intercept else blocks.transform.unshifted
    reported = factor.redundant_columns[:MAX_REPORTED_RELATIONS]
    null_vectors = np.zeros((len(basic), len(reported)))
    null_vectors[reported, np.arange(len(reported))] = 1.0  # all that a dummy of zeros has
    if len(factor.null_columns):
        null = factor.compute_null_vectors()
        if rule == "share":
            coefficients = rank.compute_minimum_norm_solution(
                basic, null, transform, schur.kernels, schur.threads
            )
            rank.check_cancellation(blocks, basic, coefficients)
        positions, indices = np.nonzero(reported[:, None] == factor.null_columns)
        unshifted = transform.translate_coefficients(null[:, indices], transform.unshifted)
        null_vectors[:, positions] = to_float64(unshifted)
    exponent = transform.design_exponent
    return coefficients, np.ldexp(null_vectors, exponent[reported] - exponent[:, None])
