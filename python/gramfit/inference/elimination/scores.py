"""The residuals, whitened coordinates and leverages of training rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gramfit.core.double_double import match_precision, to_double_double, to_float64
from gramfit.core.threads import map_ordered
from gramfit.core.types import Float64Array, Int64Array, Precision
from gramfit.design.block_rows import BlockRows, SplitBlock
from gramfit.inference.elimination.whitening import BlockWhitening, multiply_rows
from gramfit.inference.polynomials import MAX_FLOAT64_CANCELLATION
from gramfit.inference.scores import HIGH_LEVERAGE, LEVERAGE_MARGIN
from gramfit.inputs.dataset import Dataset
from gramfit.solvers.precision import FLOAT64_MOMENT_ERROR
from gramfit.solvers.rank import DOUBLE_DOUBLE_PIVOT_TOLERANCE


class LevelScoreBlock(NamedTuple):
    """The active rows of one block of a batch, under the transform of the moments."""

    indices: slice | Int64Array
    levels: Int64Array
    coordinates: Float64Array  # (rows, coordinates), without those of the levels
    residuals: Float64Array  # (rows, targets)
    weights: Float64Array
    complements: Float64Array | None  # 1 - leverage, and 0 for a row that is fitted exactly


class LevelScoreContext:
    """What a pass over the rows needs from a solution. It pickles, to run on any worker."""

    def __init__(self, whitening: BlockWhitening, residual_norm: Float64Array) -> None:
        self.whitening, schur = whitening, whitening.schur
        coefficients = whitening.factor.solve(schur.moments.cross)
        shifted = schur.transform.transform_solution(coefficients, schur.blocks.others.transform)
        self._coefficients, self._level_coefficients = shifted, schur.back_substitute(shifted)
        target_norms = np.sqrt(schur.blocks.others.diagonal[schur.blocks.size :])
        magnitudes = np.hypot(whitening.compute_magnitudes(shifted), target_norms)
        cancels = (magnitudes > MAX_FLOAT64_CANCELLATION * residual_norm).any()
        self._precision = Precision.DOUBLE_DOUBLE if cancels else whitening.precision
        is_precise = schur.blocks.others.is_double_double
        error = DOUBLE_DOUBLE_PIVOT_TOLERANCE if is_precise else FLOAT64_MOMENT_ERROR
        tolerance = LEVERAGE_MARGIN * error * whitening.amplification**2
        self._unit_leverage_tolerance = min(tolerance, 1 - HIGH_LEVERAGE)

    def map_blocks[Result](
        self,
        map_block: Callable[[LevelScoreBlock], Result],
        batch: Dataset,
        threads: int | None,
        *,
        needs_leverage: bool,
        min_row_count: int = 0,
    ) -> Iterator[Result]:
        """Apply `map_block` to the blocks of `batch` in parallel. Yield the results in order."""
        rows = BlockRows(batch, self.whitening.blocks)

        @np.errstate(all="ignore")
        def run_block(span: slice) -> Result:
            block = rows.read_block(span, self._precision)
            levels = block.levels
            centered = self.whitening.subtract_means(block.columns, block.dummies)
            coordinates = to_float64(multiply_rows(centered, self.whitening.inverse))
            fitted = multiply_rows(block.columns, self._coefficients)
            effects = match_precision(fitted, self._level_coefficients)[levels]
            residuals = np.array(to_float64(block.targets - fitted - effects))
            scores = LevelScoreBlock(
                block.indices, levels, coordinates, residuals, block.weights, None
            )
            if needs_leverage:
                scores = self._add_complements(
                    scores, lambda: rows.read_block(span, Precision.DOUBLE_DOUBLE)
                )
            return map_block(scores)

        return map_ordered(run_block, rows.split_rows(min_row_count), threads)

    def _add_complements(
        self, scores: LevelScoreBlock, read_precisely: Callable[[], SplitBlock]
    ) -> LevelScoreBlock:
        """Where 1 - h cancels so do the residuals. Recompute both there in double-double."""
        whitening, levels, weights = self.whitening, scores.levels, scores.weights
        squares = np.einsum("ij,ij->i", scores.coordinates, scores.coordinates)
        complements = 1 - weights * (squares + whitening.level_scales[levels] ** 2)
        is_singleton = whitening.is_singleton[levels]
        complements[is_singleton] = scores.residuals[is_singleton] = 0.0
        high = np.flatnonzero((complements < 1 - HIGH_LEVERAGE) & ~is_singleton)
        if len(high):
            block, schur = read_precisely(), whitening.schur
            columns = to_double_double(block.columns[high])
            centered = to_double_double(whitening.subtract_means(columns, block.dummies[high]))
            whitened = centered @ whitening.inverse
            leverage = to_double_double(schur.inverse_pivots[levels[high]])
            if whitened.shape[1]:
                leverage = leverage + (whitened * whitened).sum(1)
            precise = (1.0 - leverage * weights[high]).hi
            complements[high] = np.where(precise > self._unit_leverage_tolerance, precise, 0.0)
            fitted = columns @ self._coefficients + self._level_coefficients[levels[high]]
            scores.residuals[high] = (block.targets[high] - fitted).hi
        return scores._replace(complements=complements)
