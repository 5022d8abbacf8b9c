"""The condition number and the centered R² of a solution whose dummies were eliminated."""

import numpy as np

from gramfit.core.double_double import to_float64
from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array
from gramfit.inference.elimination.whitening import (
    BlockWhitening,
    factorize_with_constant,
    restore_factor,
)
from gramfit.inference.r_squared import replace_r2
from gramfit.kernels import Backend
from gramfit.solvers.condition import estimate_condition_number


def center_eliminated_r2(solution: Solution, options: FitOptions, backend: Backend) -> Solution:
    """Center the R² of a `solution` without an intercept, if its terms span a constant."""
    factor = factorize_with_constant(restore_factor(solution, options, backend))
    if not BlockWhitening(factor).null_support[0].any():
        return solution
    others = factor.schur.blocks.others
    return replace_r2(solution, others.transform, others.compute_total_squares(centered=True))


def compute_eliminated_condition(
    solution: Solution, options: FitOptions, backend: Backend
) -> float:
    """Return the condition number of the retained terms, after centering and scaling."""
    factor = restore_factor(solution, options, backend)
    schur, blocks = factor.schur, factor.schur.blocks
    size, is_other = blocks.size, factor.is_kept & (np.arange(blocks.size) > 0)
    is_kept, transform = np.append(is_other, schur.is_eliminated), blocks.others.transform
    penalty = np.where(is_kept, np.append(schur.other_penalty, schur.level_penalty), 0.0)
    sums, weights = blocks.sums.to_float64()[:, :size], to_float64(blocks.weights)
    gram, total = to_float64(blocks.others.gram), blocks.others.total_weight
    inverse, inverse_pivots = (
        to_float64(BlockWhitening(factor).inverse),
        to_float64(schur.inverse_pivots),
    )
    # A term is its shifted column plus `offsets` times the constant: centered, or else unshifted.
    means = np.append(gram[0], weights) / total
    offsets = -means
    if not options.intercept:
        offsets = np.zeros(len(means))
        offsets[1:size] = transform.compute_offset(transform.unshifted).hi[: size - 1]
    squares = np.append(gram.diagonal(), weights) + total * offsets * (2 * means + offsets)
    scales = np.sqrt(squares + penalty)[is_kept]

    def multiply(vector: Float64Array) -> Float64Array:
        slopes = np.zeros(len(is_kept))
        slopes[is_kept] = vector.ravel() / scales
        slopes[0] = offsets @ slopes
        others, levels = slopes[:size], slopes[size:]
        products = np.append(gram @ others + sums.T @ levels, sums @ others + weights * levels)
        return np.asarray((products + offsets * products[0] + penalty * slopes)[is_kept] / scales)

    def solve(vector: Float64Array) -> Float64Array:
        products = np.zeros(len(is_kept))
        products[is_kept] = vector.ravel() * scales
        # The inverse of the terms is a block of the inverse that includes the constant.
        levels = products[size:] * inverse_pivots
        others = inverse @ (inverse.T @ (products[:size] - sums.T @ levels))
        return np.asarray(
            np.append(others, levels - sums @ others * inverse_pivots)[is_kept] * scales
        )

    return estimate_condition_number(multiply, solve, len(scales))
