"""Approximate inverses of the Schur complement."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gramfit.core.types import BoolArray, Float64Array
from gramfit.kernels import Backend
from gramfit.kernels.effects_protocol import CellGroups
from gramfit.solvers.rank import solve_cholesky

type Preconditioner = Callable[[Float64Array], Float64Array]

# Both are relative to the diagonal. The rank comes from the unweighted matrix, whose nonzero pivots
# are far larger.
_RANK_TOLERANCE = 1e-9
_WEIGHTED_PIVOT_TOLERANCE = 1e-13
_MIN_LAPLACIAN_LEVELS = 64  # a smaller effect adds few eigenvalues, so scaling it is enough


def make_jacobi_preconditioner(level_weights: Float64Array) -> Preconditioner:
    inverse = 1 / level_weights[:, None]
    return lambda residuals: residuals * inverse


def make_dense_preconditioner(
    groups: CellGroups, is_dependent: BoolArray, backend: Backend, threads: int | None
) -> tuple[Preconditioner, int]:
    """Return the Cholesky solve on a maximal independent set of levels, and the size of that set.

    `is_dependent` marks levels that are known to lie outside it.
    """
    kernels = backend.kernels

    def factorize(cells: CellGroups, is_excluded: BoolArray, tolerance: float) -> Float64Array:
        matrix = backend.effects.compute_schur_matrix(cells, threads)
        diagonal = matrix.diagonal()
        tolerances = np.where(is_excluded | (diagonal <= 0), np.inf, tolerance * diagonal)
        return np.asarray(kernels.factorize_cholesky(matrix, tolerances, threads))

    upper = factorize(replace(groups, weights=None), is_dependent, _RANK_TOLERANCE)
    rank = int(np.count_nonzero(upper.diagonal()))
    if groups.weights is not None:
        upper = factorize(groups, upper.diagonal() == 0, _WEIGHTED_PIVOT_TOLERANCE)
        if np.count_nonzero(upper.diagonal()) < rank:
            raise ValueError(
                "The weights differ too much: rows of large weight leave an absorbed effect "
                "undetermined, and the other rows are lost in rounding. Reduce the largest weights."
            )
    return lambda residuals: np.asarray(solve_cholesky(upper, residuals, kernels)), rank


def make_laplacian_preconditioner(
    groups: CellGroups, blocks: Sequence[slice], level_weights: Float64Array, backend: Backend
) -> Preconditioner:
    """Factorize the diagonal block of each effect, a graph Laplacian, approximately."""
    rng, factors = np.random.default_rng(0), []
    for column, block in enumerate(blocks):
        if (size := block.stop - block.start) < _MIN_LAPLACIAN_LEVELS and column:
            continue
        # Levels with few cells go first, which limits the fill. The jitter randomizes the order
        # among similar levels, since eliminating along a band gives a poor approximation.
        codes = groups.levels[:, column] - block.start
        order = np.argsort(np.bincount(codes, minlength=size) * rng.uniform(1, 2, size))
        levels = np.argsort(order).astype(np.int32).take(codes)[:, None]
        factor = backend.effects.factorize_laplacian(
            replace(groups, levels=levels, level_count=size)
        )
        factors.append((block.start + order, factor))
    apply_jacobi = make_jacobi_preconditioner(level_weights)

    def apply_factors(residuals: Float64Array) -> Float64Array:
        result = apply_jacobi(residuals)
        for indices, factor in factors:
            result[indices] = backend.effects.solve_laplacian(factor, residuals[indices])
        return result

    return apply_factors
