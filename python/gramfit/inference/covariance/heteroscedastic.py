"""The heteroscedasticity-consistent estimators HC0 to HC3 (MacKinnon and White)."""

import operator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from gramfit.core.double_double import DoubleDouble, to_double_double
from gramfit.core.types import Float64Array
from gramfit.inference.protocol import RobustCovariance
from gramfit.inference.scores import ScoreBlock, ScoreContext
from gramfit.inputs.dataset import Dataset

_COMPLEMENT_TOLERANCE = 2e-9  # the relative error allowed in 1 - h


@dataclass(frozen=True, eq=False)
class HeteroscedasticSums:
    products: list[DoubleDouble]  # (coordinates, coordinates) for each target
    unit_leverage_rows: Float64Array
    needs_double_double: bool = False

    def __add__(self, other: HeteroscedasticSums) -> HeteroscedasticSums:
        return HeteroscedasticSums(
            list(map(operator.add, self.products, other.products, strict=True)),
            np.vstack([self.unit_leverage_rows, other.unit_leverage_rows]),
            self.needs_double_double or other.needs_double_double,
        )


@dataclass(frozen=True)
class HeteroscedasticEstimator:
    """Σ (w r)² z zᵀ. HC1 multiplies by n / (n - k); HC2 divides r² by 1 - h, HC3 by (1 - h)²."""

    kind: str

    def accumulate_scores(self, batch: Dataset, context: ScoreContext) -> HeteroscedasticSums:
        if context.prefers_moments(batch):
            return self._sum_moments(batch, context)
        zeros = np.zeros((context.coordinate_count,) * 2)
        empty = HeteroscedasticSums([to_double_double(zeros)] * context.target_count, zeros[:0])
        blocks = context.map_blocks(partial(self._sum_block, context), batch)
        with np.errstate(all="ignore"):
            return reduce(operator.add, blocks, empty)

    def compute_covariance(
        self, sums: HeteroscedasticSums, context: ScoreContext
    ) -> RobustCovariance:
        scale = context.row_count / context.residual_df if self.kind == "HC1" else 1.0
        root = context.factorize_sums(sums.products, scale)
        return RobustCovariance(self.kind, root, sums.unit_leverage_rows, context.residual_df)

    def _sum_block(self, context: ScoreContext, block: ScoreBlock) -> HeteroscedasticSums:
        weights, sums = self._compute_weights(context, block)
        products = [
            context.sum_outer_products(block.coordinates, w, block.threads) for w in weights
        ]
        return replace(sums, products=products)

    def _sum_moments(self, batch: Dataset, context: ScoreContext) -> HeteroscedasticSums:
        weights = np.zeros((context.target_count, batch.n_rows))

        def store_block(block: ScoreBlock) -> HeteroscedasticSums:
            weights[:, block.indices], sums = self._compute_weights(context, block)
            return sums

        map_blocks = context.map_blocks if self._needs_leverage else context.map_residuals
        empty = HeteroscedasticSums([], np.zeros((0, context.coordinate_count)))
        sums = reduce(operator.add, map_blocks(store_block, batch), empty)
        return replace(sums, products=[context.sum_weighted_coordinates(batch, w) for w in weights])

    @property
    def _needs_leverage(self) -> bool:
        return self.kind in ("HC2", "HC3")

    def _compute_weights(
        self, context: ScoreContext, block: ScoreBlock
    ) -> tuple[Float64Array, HeteroscedasticSums]:
        """Return the factor of z zᵀ as (targets, rows), and the sums without their products."""
        if not self._needs_leverage:
            no_rows = np.zeros((0, context.coordinate_count))
            return (block.weights * block.residuals) ** 2, HeteroscedasticSums([], no_rows)
        complements, error = context.compute_leverage_complements(block), context.leverage_error
        needs_double_double = bool(error > _COMPLEMENT_TOLERANCE * complements.min())
        unit_leverage = np.flatnonzero(complements <= context.unit_leverage_tolerance)
        complements[unit_leverage] = np.inf
        weights = block.weights / (complements if self.kind == "HC3" else np.sqrt(complements))
        rows = block.coordinates[unit_leverage] * np.sqrt(block.weights[unit_leverage, None])
        return (weights * block.residuals) ** 2, HeteroscedasticSums([], rows, needs_double_double)
