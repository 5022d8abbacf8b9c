"""The normal equation of the effects, after the one with the most levels is eliminated."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from gramfit.core.types import Float64Array
from gramfit.kernels import Backend
from gramfit.kernels.effects_protocol import CellGroups
from gramfit.solvers.absorption.graph import EffectGraph
from gramfit.solvers.absorption.preconditioners import (
    make_dense_preconditioner,
    make_jacobi_preconditioner,
    make_laplacian_preconditioner,
)

MAX_DENSE_LEVELS = 1500
MAX_ITERATIONS = 5000
_MIN_JACOBI_ITERATIONS = 3
_MAX_JACOBI_ITERATIONS = 30  # about the cost of a Laplacian factor and the iterations with it
# The system is singular, so the residual grows again once it reaches the rounding error of the
# right-hand side. These ratios of squared norms detect that.
_MAX_STAGNATION_LEVEL = 1e6  # of the smallest residual to the tolerance
_STAGNATION_GROWTH = 16.0  # of the residual to the smallest one
_DIVERGENCE_GROWTH = 1e14


class _Iterate(NamedTuple):
    values: Float64Array
    squares: Float64Array  # rᵀM⁻¹r of each column, for the residual r and the preconditioner M
    iteration_count: int
    is_slow: bool = False  # whether it stopped for a better preconditioner


class SchurSystem:
    """Solves for the values of several effects, given their sums by level.

    Attributes:
        rank: Of all the effects. With three or more and no dense factor, it is an upper bound.
        iteration_count: Of conjugate gradient, over all solves.
    """

    def __init__(
        self,
        graph: EffectGraph,
        level_weights: Sequence[Float64Array],
        backend: Backend,
        threads: int | None,
    ) -> None:
        self._backend, self._threads, self.iteration_count = backend, threads, 0
        self._first, self._first_weights = graph.order[0], level_weights[graph.order[0]]
        self.rank, dependent = (
            graph.compute_rank_bound(graph.order),
            graph.find_dependent_levels(graph.order),
        )
        # An effect that a larger one spans keeps the value 0.
        self._levels = {
            effect: np.flatnonzero(graph.used_masks[effect])
            for effect in graph.order[1:]
            if len(dependent[effect]) < graph.level_counts[effect]
        }
        if not self._levels:
            return
        starts = accumulate(map(len, self._levels.values()), initial=0)
        self._blocks = [slice(start, stop) for start, stop in pairwise(starts)]
        self._groups, self._weights = self._group_cells(graph), self._stack_levels(level_weights)
        self._is_jacobi = len(self._levels) == 1 or len(self._weights) > MAX_DENSE_LEVELS
        if self._is_jacobi:
            self._precondition = make_jacobi_preconditioner(self._weights)
            return
        masks = [np.isin(levels, dependent[effect]) for effect, levels in self._levels.items()]
        self._precondition, rank = make_dense_preconditioner(
            self._groups, np.concatenate(masks), backend, threads
        )
        self.rank = graph.level_counts[self._first] + rank

    def solve(
        self, sums: Sequence[Float64Array], tolerance: Float64Array
    ) -> tuple[list[Float64Array], Float64Array, Float64Array]:
        """Return the values A of each effect, an estimate of each column's error, and Aᵀ residual.

        `tolerance` and the error are weighted norms, over the rows, of the fitted effects.
        """
        values = [np.zeros(t.shape) if e != self._first else t for e, t in enumerate(sums)]
        first_sums, kernels = sums[self._first], self._backend.effects
        if not self._levels:
            weights = self._first_weights[:, None]
            values[self._first] = first_sums / np.where(weights > 0, weights, np.inf)
            return values, np.zeros(len(tolerance)), np.zeros((len(tolerance),) * 2)
        other_sums = self._stack_levels(sums)
        iterate = _Iterate(np.zeros(other_sums.shape), tolerance, 0, is_slow=True)
        while True:
            products, values[self._first] = kernels.apply_schur(
                self._groups, iterate.values, first_sums, self._threads
            )
            if not iterate.is_slow:
                break
            iterate = self._iterate(iterate.values, other_sums - products, tolerance**2)
            self.iteration_count += iterate.iteration_count
            if iterate.is_slow:
                self._is_jacobi = False
                self._precondition = make_laplacian_preconditioner(
                    self._groups, self._blocks, self._weights, self._backend
                )
        for (effect, levels), block in zip(self._levels.items(), self._blocks, strict=True):
            values[effect][levels] = iterate.values[block]
        # The error is at most sqrt(condition number) times the preconditioned residual, and the
        # iteration count grows like that square root.
        error = np.sqrt(abs(iterate.squares)) * (1 + iterate.iteration_count / 8)
        return values, error, np.einsum("ij,ik->jk", iterate.values, other_sums - products)

    @np.errstate(all="ignore")
    def _iterate(
        self, values: Float64Array, residuals: Float64Array, target: Float64Array
    ) -> _Iterate:
        """Run preconditioned conjugate gradient on all columns. Return the best iterate of each."""
        directions = self._precondition(residuals)
        squares = _dot_columns(residuals, directions)
        best_values, best, is_active = values.copy(), squares, squares > target
        for count in range(MAX_ITERATIONS):
            if not is_active.any():
                return _Iterate(best_values, best, count)
            products = self._backend.effects.apply_schur(
                self._groups, directions, None, self._threads
            )[0]
            curvature = _dot_columns(directions, products)
            is_active &= curvature > 0
            step = np.where(is_active, squares / curvature, 0.0)
            values += step * directions
            residuals -= step * products
            preconditioned = self._precondition(residuals)
            previous, squares = squares, _dot_columns(residuals, preconditioned)
            np.copyto(best_values, values, where=True if (squares < best).all() else squares < best)
            best = np.fmin(best, squares)
            is_near = best <= _MAX_STAGNATION_LEVEL * target
            growth = np.where(is_near, _STAGNATION_GROWTH, _DIVERGENCE_GROWTH)
            is_active &= (squares > target) & (squares < growth * best)
            contraction = np.where(is_active, squares / previous, 0.0)
            if self._is_jacobi and count + 1 >= _MIN_JACOBI_ITERATIONS:
                predicted = squares * contraction.clip(max=1) ** (_MAX_JACOBI_ITERATIONS - count)
                # Conjugate gradient ends within as many iterations as there are levels.
                is_late = count >= _MAX_JACOBI_ITERATIONS
                is_large = len(values) > _MAX_JACOBI_ITERATIONS
                if (is_active & (is_late or (is_large and predicted > target))).any():
                    return _Iterate(values, squares, count + 1, is_slow=True)
            directions *= contraction
            directions += preconditioned
        return _Iterate(best_values, best, MAX_ITERATIONS)

    def _stack_levels(self, tables: Sequence[Float64Array]) -> Float64Array:
        return np.concatenate([tables[effect][levels] for effect, levels in self._levels.items()])

    def _group_cells(self, graph: EffectGraph) -> CellGroups:
        cells, group_count = graph.cells, len(self._first_weights)
        tables = [
            np.cumsum(graph.used_masks[effect], dtype=np.int32) + (block.start - 1)
            for effect, block in zip(self._levels, self._blocks, strict=True)
        ]
        codes = [cells.codes[effect] for effect in self._levels]
        arrays = self._backend.effects.group_cells(
            cells.codes[self._first], group_count, codes, tables, cells.weights
        )
        return CellGroups(*arrays, self._blocks[-1].stop)


def _dot_columns(left: Float64Array, right: Float64Array) -> Float64Array:
    return np.asarray(np.einsum("ij,ij->j", left, right))
