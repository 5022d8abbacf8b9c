"""The rank decision, null vectors, and the minimum-norm solution."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import ldexp, match_precision, to_double_double, to_float64
from gramfit.core.moment_matrix import ROUNDING_ERROR_FACTOR as ROUNDING_ERROR_FACTOR
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.solution import CholeskyFactor
from gramfit.core.types import BoolArray, Float64Array, Int64Array, Precision, RealArray
from gramfit.core.witness import RESOLUTION, WitnessRows
from gramfit.kernels.protocol import Kernels
from gramfit.solvers.relations import RelationVerifier

DOUBLE_DOUBLE_PIVOT_TOLERANCE = RESOLUTION**2  # relative to a column's sum of squares
_MAX_SWEEPS = 8  # each one decides at least the first undecided column
_MAX_SHARE_ERROR = 64.0  # of a null vector's entry, in squares, relative to its residual
_MAX_CANCELLATION = 1e12  # in squares: fitted values keep 10 digits
_PROJECTION_PASSES = 3  # the later ones correct for rounding the null vectors to float64


def compute_rounding_error_bound(moments: MomentMatrix) -> Float64Array:
    """Return N such that kᵀNk bounds Σ w (f·k)² for a relation k that held before rounding."""
    terms = moments.transform.terms
    variance, squared_mean = moments.compute_variance_and_squared_mean()
    # A fit interpolates a row of dominant weight, so that row's rounding leaves no residual. The
    # row with the largest weight is taken to lie at the mean, and is left out.
    weight = moments.products[0, 0]
    other_weight = max(float(to_float64(weight - moments.max_weight)), 0.0)
    squares = variance * (moments.total_weight / (other_weight or np.inf)) + squared_mean
    errors = (ROUNDING_ERROR_FACTOR * moments.storage_epsilon) ** 2 * squares
    if terms.degree == 1:
        return np.diag(np.concatenate([[0.0], errors * other_weight]))
    means = moments.gram[:1] / weight
    gram = to_float64(moments.gram - means.T * means * moments.max_weight)
    bound = np.zeros_like(gram)
    for error, (index, lower, power) in zip(errors, terms.derivatives, strict=True):
        bound[np.ix_(index, index)] += error * np.outer(power, power) * gram[np.ix_(lower, lower)]
    # kᵀNk cancels for an exact relation, and N's own float64 error must not make it negative.
    bound[np.diag_indices_from(bound)] *= 1 + RESOLUTION
    return bound


def factorize_rank_revealing(
    gram: RealArray,
    margin: Float64Array,
    pivot_tolerance: Float64Array | float,
    kernels: Kernels,
    threads: int | None,
) -> RealArray:
    """Return the upper Cholesky factor of `gram`, with a zero row for each dependent column.

    A column is dependent if its pivot in `gram - margin` is at most `pivot_tolerance`.
    """
    tolerance = np.zeros(len(gram)) + pivot_tolerance
    trial = to_float64(kernels.factorize_cholesky(gram - margin, tolerance, threads))
    return kernels.factorize_cholesky(
        gram, np.where(trial.diagonal() == 0, np.inf, tolerance), threads
    )


def get_dropped_columns(upper: RealArray) -> Int64Array:
    """Return the design columns, other than the constant, that have a zero row in `upper`."""
    return 1 + np.flatnonzero(to_float64(upper).diagonal()[1:] == 0)


def compute_column_residuals(
    gram: RealArray, upper: RealArray, columns: Int64Array
) -> Float64Array:
    """Return the residual sum of squares of `columns`, each regressed on the earlier kept ones."""
    projections, pivots = upper[:, columns], upper[columns, columns]
    explained = (projections * projections).sum(0) - pivots * pivots
    residuals = to_float64(gram[columns, columns] - explained)
    return np.asarray(np.maximum(residuals, 0.0))


class RankDecision(NamedTuple):
    upper: RealArray  # the Cholesky factor, with a zero row for each redundant column
    is_revised: bool  # whether the rows refuted a relation that the moments proposed


def decide_rank(
    moments: MomentMatrix,
    gram: RealArray,
    diagonal: Float64Array,
    intercept: bool,
    get_witness: Callable[[], WitnessRows | None],
    kernels: Kernels,
    threads: int | None,
) -> RankDecision:
    """Factorize `gram`, the double-double Gram matrix of `moments` with any penalty.

    A column is dropped if the moments propose a relation and the witness rows confirm it.
    `diagonal` holds the sums of squares to which the errors of `gram` are relative.
    """
    resolution = DOUBLE_DOUBLE_PIVOT_TOLERANCE * diagonal
    margin = compute_rounding_error_bound(moments) + np.diag(resolution)

    def factorize(margin: Float64Array, is_excluded: BoolArray) -> RealArray:
        is_excluded[0] = not intercept
        tolerance = np.where(is_excluded, np.inf, 0.0)
        return factorize_rank_revealing(gram, margin, tolerance, kernels, threads)

    @cache
    def get_verifier() -> RelationVerifier | None:
        if (witness := get_witness()) is None:
            return None
        return RelationVerifier(witness, moments.transform, gram, margin, kernels)

    upper, is_revised = factorize(margin, np.zeros(len(gram), bool)), False
    for _ in range(_MAX_SWEEPS):
        is_kept = to_float64(upper).diagonal() != 0
        # Once a column is restored, a later one that was kept may depend on it.
        columns = np.arange(1, len(gram)) if is_revised else get_dropped_columns(upper)
        if not len(columns):
            break
        relations = to_float64(regress_columns(upper, columns, kernels))
        residuals = compute_column_residuals(gram, upper, columns)
        is_exact = residuals <= resolution @ relations**2
        is_proposed = ~is_kept[columns] | (residuals <= (relations * (margin @ relations)).sum(0))
        is_dropped = np.zeros(len(gram), bool)
        is_dropped[columns] = is_proposed
        for index in np.flatnonzero(is_proposed & (~is_exact | moments.has_extreme_weights)):
            verifier, column = get_verifier(), columns[index]
            if verifier and not verifier.verify_relation(
                column, relations[:, index], is_kept, is_exact[index]
            ):
                if is_exact[index]:
                    raise ValueError(
                        "The weights differ too much: rows of large weight leave a coefficient "
                        "undetermined, and the other rows are lost in rounding. Reduce the largest "
                        "weights."
                    )
                is_dropped[column] = False
        if np.array_equal(is_dropped[1:], ~is_kept[1:]):
            break
        upper, is_revised = factorize(np.diag(resolution), is_dropped), True
    return RankDecision(upper, is_revised)


def clear_unused_epsilons(moments: MomentMatrix, null_vectors: Float64Array | None) -> MomentMatrix:
    """Mark each variable outside `null_vectors` as exact, so that later stages keep the rank."""
    terms = moments.transform.terms
    is_used = np.zeros(terms.n_variables, bool)
    if null_vectors is not None:
        for column in np.flatnonzero(null_vectors.any(axis=1)):
            is_used[list(terms.monomials[column])] = True
    return replace(moments, storage_epsilon=moments.storage_epsilon * is_used)


def check_unshifted_rank(
    moments: MomentMatrix,
    gram: RealArray,
    diagonal: Float64Array,
    kernels: Kernels,
    threads: int | None,
) -> None:
    """Raise ValueError if the unshifted `gram` has lost columns that `moments` resolve."""

    def count_pivots(matrix: RealArray, squares: Float64Array) -> int:
        matrix = matrix - np.diag(DOUBLE_DOUBLE_PIVOT_TOLERANCE * squares)
        upper = kernels.factorize_cholesky(matrix, np.zeros(len(squares)), threads)
        return int(np.count_nonzero(to_float64(upper).diagonal()))

    # Variation in a float64 column's last few bits is not worth a refusal.
    epsilon = np.maximum(moments.storage_epsilon, RESOLUTION * (moments.storage_epsilon > 0))
    shifted = moments.gram - compute_rounding_error_bound(replace(moments, storage_epsilon=epsilon))
    if count_pivots(gram, diagonal) < count_pivots(shifted, moments.diagonal[: len(gram)]):
        raise ValueError(
            "X is too far from the origin: its terms agree to 14 digits. With intercept=False, or "
            "with a ridge on a polynomial, the model depends on the origin. Subtract an origin "
            "from X, or fit with an intercept and no ridge."
        )


def regress_columns(upper: RealArray, columns: Int64Array, kernels: Kernels) -> RealArray:
    """Return each of `columns` minus its projection on the earlier kept ones, as coefficients."""
    own_entries = columns, np.arange(len(columns))
    projections = upper[:, columns]
    projections[own_entries] = 0.0
    relations = -kernels.solve_triangular(upper, projections, False)
    relations[own_entries] = 1.0
    return relations


def compute_null_vectors(
    factor: CholeskyFactor,
    dropped: Int64Array,
    diagonal: Float64Array,
    rounding_error_bound: Float64Array,
    kernels: Kernels,
    residuals: Float64Array | float = np.inf,
) -> RealArray:
    """Return the combination of each `dropped` column with earlier ones that is 0 on the data.

    `residuals` are the sums of squares of these combinations, if they are known.
    """
    null = regress_columns(factor.matrix, dropped, kernels)
    # Rounding gives unrelated columns tiny entries, which their units could amplify in the norm.
    squares = to_float64(null) ** 2
    errors = compute_null_errors(squares, diagonal, rounding_error_bound, residuals)
    is_negligible = squares * diagonal[:, None] <= errors
    is_negligible[0] = is_negligible[dropped] = False
    null[is_negligible] = 0.0
    transform = factor.transform
    if transform.terms.degree == 1:
        return null
    # Undoing the shift introduces lower terms, which may be dropped ones: eliminate those.
    among_dropped = transform.translate_coefficients(null, transform.unshifted)[dropped]
    return kernels.solve_triangular(among_dropped, null.T, True).T


def compute_null_errors(
    squares: Float64Array,
    diagonal: Float64Array,
    rounding_error_bound: Float64Array,
    residuals: Float64Array | float,
) -> Float64Array:
    """Return the sum of squares that rounding explains, for null vectors with these `squares`."""
    errors = np.minimum(rounding_error_bound.diagonal() @ squares, _MAX_SHARE_ERROR * residuals)
    return np.asarray(errors + DOUBLE_DOUBLE_PIVOT_TOLERANCE * diagonal @ squares)


def zero_dropped_coefficients(
    coefficients: RealArray, null: RealArray, dropped: Int64Array, transform: ColumnTransform
) -> RealArray:
    """Return the equivalent solution whose reported coefficients are 0 on the `dropped` terms."""
    reported = transform.translate_coefficients(coefficients, transform.unshifted)
    return coefficients - null @ reported[dropped]


def compute_minimum_norm_solution(
    coefficients: RealArray,
    null: RealArray,
    transform: ColumnTransform,
    kernels: Kernels,
    threads: int | None,
) -> RealArray:
    """Return the equivalent solution whose reported slopes have the minimum Euclidean norm."""
    solution, null = to_double_double(coefficients), to_double_double(null)
    directions = transform.translate_coefficients(null, transform.unshifted)
    involved = 1 + np.flatnonzero(directions.hi[1:].any(axis=1))
    # Regress theta on the null vectors, in the data's units.
    directions, units = directions[involved], -transform.design_exponent[involved, None]
    exponents = np.where(directions.hi != 0, np.frexp(directions.hi)[1] + units, -(1 << 20)).max(0)
    block = RowBlock((ldexp(directions, units - exponents).hi,))
    identity = ColumnTransform.make_identity(get_polynomial_terms(len(exponents)), 0)
    sums = kernels.compute_moments(block, identity, Precision.DOUBLE_DOUBLE, threads)
    gram = sums.products[1:, 1:]
    pivot_tolerance = DOUBLE_DOUBLE_PIVOT_TOLERANCE * gram.hi.diagonal()
    upper = kernels.factorize_cholesky(gram, pivot_tolerance, threads)
    weighted = ldexp(directions, 2 * (units - exponents)).T
    relative = (exponents - exponents.max())[:, None]
    for _ in range(_PROJECTION_PASSES):
        theta = transform.translate_coefficients(solution, transform.unshifted)[involved]
        steps = solve_cholesky(upper, ldexp(weighted @ theta, relative), kernels)
        solution = solution - null @ ldexp(steps, -relative)
    return match_precision(coefficients, solution)


class SumsOfSquares(Protocol):
    @property
    def diagonal(self) -> Float64Array:
        """The sum of squares of each design column, then of each target."""


def check_cancellation(moments: SumsOfSquares, basic: RealArray, minimum_norm: RealArray) -> None:
    """Raise ValueError if the terms of `minimum_norm` cancel far more than those of `basic`."""
    column_squares, target_squares = np.split(moments.diagonal, [len(basic)])
    before, after = (column_squares @ to_float64(theta) ** 2 for theta in (basic, minimum_norm))
    if not (after <= _MAX_CANCELLATION * (before + target_squares)).all():
        raise ValueError(
            "The redundant columns differ too much in size for a minimum-norm solution. "
            'Rescale them, or pass redundant="drop".'
        )


def solve_cholesky(upper: RealArray, right_hand_side: RealArray, kernels: Kernels) -> RealArray:
    """Solve UᵀU x = right_hand_side."""
    intermediate = kernels.solve_triangular(upper, right_hand_side, True)
    return kernels.solve_triangular(upper, intermediate, False)
