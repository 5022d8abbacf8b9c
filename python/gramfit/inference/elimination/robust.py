"""HC0 to HC3 and one-way clusters, without the covariances between different levels."""

import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from gramfit.core.double_double import DoubleDouble, to_double_double
from gramfit.core.level_codes import LevelCodes
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array, Int64Array
from gramfit.design.level_sums import sum_by_level
from gramfit.inference.elimination.scores import LevelScoreBlock, LevelScoreContext
from gramfit.inference.elimination.whitening import BlockWhitening, restore_factor
from gramfit.inference.protocol import LevelCovariance, RobustCovariance, validate_cluster_counts
from gramfit.inference.scores import OuterProducts
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.key_alignment import align_keys
from gramfit.solvers.problem import SourceProblem


@np.errstate(all="ignore")
def estimate_level_covariance(problem: SourceProblem, solution: Solution) -> RobustCovariance:
    """Return the covariance that `problem` asks for, from one pass over its rows."""
    whitening = BlockWhitening(restore_factor(solution, problem.options, problem.backend))
    residual_norm = solution.metrics.scale_residual_norm(solution.transform)
    context, source = LevelScoreContext(whitening, residual_norm), problem.source
    products = OuterProducts(problem.backend, source.threads)
    row_count, residual_df = solution.n_rows, solution.residual_df
    if names := problem.cluster_names:
        accumulate = partial(_sum_clusters, names[0], context, products)
        sums = source.reduce_batches(accumulate, operator.add).merge_parts()
        count = validate_cluster_counts((len(sums.keys),), names)
        scale = count / (count - 1) * (row_count - 1) / residual_df
        return _make_cluster_covariance(sums, scale, whitening, products)
    kind = problem.options.cov
    totals = source.reduce_batches(partial(_sum_rows, kind, context, products), operator.add)
    scale = row_count / residual_df if kind == "HC1" else 1.0
    by_level, scales = scale * totals.level_sums, whitening.level_scales
    levels = LevelCovariance(
        by_level[..., :-1] * scales[:, None],
        by_level[..., -1] * scales**2,
        True,
        totals.unit_leverage_levels,
        totals.unit_leverage_rows[:, -1],
    )
    root = products.factorize_sums(totals.products, scale)
    return RobustCovariance(
        kind, root, totals.unit_leverage_rows[:, :-1], residual_df, levels=levels
    )


@dataclass(frozen=True, eq=False)
class _RowSums:
    products: list[DoubleDouble]  # Σ (w r)² z zᵀ for each target
    level_sums: Float64Array  # Σ (w r)² [z, 1]: (targets, levels, coordinates + 1)
    unit_leverage_rows: Float64Array  # the last coordinate is that of the row's level
    unit_leverage_levels: Int64Array

    def __add__(self, other: _RowSums) -> _RowSums:
        return _RowSums(
            list(map(operator.add, self.products, other.products, strict=True)),
            self.level_sums + other.level_sums,
            np.vstack([self.unit_leverage_rows, other.unit_leverage_rows]),
            np.append(self.unit_leverage_levels, other.unit_leverage_levels),
        )


@np.errstate(all="ignore")
def _sum_rows(
    kind: str, context: LevelScoreContext, products: OuterProducts, batch: Dataset
) -> _RowSums:
    whitening = context.whitening
    level_count, size = len(whitening.level_scales), whitening.inverse.shape[1]

    def sum_block(block: LevelScoreBlock) -> _RowSums:
        weights, unit_leverage = block.weights, np.zeros(0, np.int64)
        if (complements := block.complements) is not None:
            is_exact = complements == 0
            unit_leverage = np.flatnonzero(is_exact & ~whitening.is_singleton[block.levels])
            complements[is_exact] = np.inf
            weights = weights / (complements if kind == "HC3" else np.sqrt(complements))
        squares, rows = (block.residuals.T * weights) ** 2, block.coordinates
        codes, levels = LevelCodes(block.levels, level_count), block.levels[unit_leverage]
        extended = np.column_stack([rows, np.ones(len(rows))])
        directions = np.column_stack([rows[unit_leverage], whitening.level_scales[levels]])
        return _RowSums(
            [products.sum_outer_products(rows, row_weights, 1) for row_weights in squares],
            np.array(
                [sum_by_level(extended * s[:, None], codes, products.backend, 1) for s in squares]
            ),
            directions * np.sqrt(block.weights[unit_leverage, None]),
            levels,
        )

    target_count = batch.schema.n_targets
    empty = _RowSums(
        [to_double_double(np.zeros((size, size)))] * target_count,
        np.zeros((target_count, level_count, size + 1)),
        np.zeros((0, size + 1)),
        np.zeros(0, np.int64),
    )
    blocks = context.map_blocks(
        sum_block,
        batch,
        products.threads,
        needs_leverage=kind in ("HC2", "HC3"),
        min_row_count=level_count,  # amortizes the table of each block
    )
    return reduce(operator.add, blocks, empty)


class _ClusterScores(NamedTuple):
    keys: NDArray[Any]  # distinct; each cluster has an active row
    scores: Float64Array  # Σ w r z: (clusters, targets, coordinates)
    level_scores: sparse.csr_array  # Σ w r: (clusters, levels × targets)


@dataclass(frozen=True, eq=False)
class _ClusterSums:
    parts: tuple[_ClusterScores, ...]  # a key may occur in several

    def __add__(self, other: _ClusterSums) -> _ClusterSums:
        total = _ClusterSums(self.parts + other.parts)
        # Merging only when the entries have doubled keeps the time of a stream linear.
        sizes = [part.level_scores.nnz for part in total.parts]
        return _ClusterSums((total.merge_parts(),)) if sum(sizes) >= 2 * sizes[0] else total

    def merge_parts(self) -> _ClusterScores:
        if len(self.parts) == 1:
            return self.parts[0]
        keys, part_indices = align_keys([part.keys for part in self.parts], "clusters")
        scores = np.zeros((len(keys), *self.parts[0].scores.shape[1:]))
        for indices, part in zip(part_indices, self.parts, strict=True):
            scores[indices] += part.scores
        entries = sparse.vstack([part.level_scores for part in self.parts], format="coo")
        coordinates = np.concatenate(part_indices)[entries.row], entries.col
        shape = len(keys), entries.shape[1]
        return _ClusterScores(keys, scores, sparse.csr_array((entries.data, coordinates), shape))


def _sum_clusters(
    name: str, context: LevelScoreContext, products: OuterProducts, batch: Dataset
) -> _ClusterSums:
    keys, codes = batch.labels[name][:2]
    whitening, target_count = context.whitening, batch.schema.n_targets
    size, targets = whitening.inverse.shape[1], np.arange(target_count)

    def sum_block(block: LevelScoreBlock) -> tuple[Float64Array, tuple[NDArray[Any], ...]]:
        clusters, residuals = codes[block.indices], block.residuals * block.weights[:, None]
        scores = residuals[:, :, None] * block.coordinates[:, None]
        scores = scores.reshape(len(clusters), target_count * size)
        sums = sum_by_level(scores, LevelCodes(clusters, len(keys)), products.backend, 1)
        columns = block.levels[:, None] * target_count + targets
        return sums, (residuals.ravel(), np.repeat(clusters, target_count), columns.ravel())

    scores = np.zeros((len(keys), target_count * size))
    entries = [(np.zeros(0), np.zeros(0, np.int32), np.zeros(0, np.int32))]
    for sums, block_entries in context.map_blocks(
        sum_block, batch, products.threads, needs_leverage=False, min_row_count=len(keys)
    ):
        scores += sums
        entries.append(block_entries)  # type: ignore[arg-type]
    values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    shape = len(keys), len(whitening.level_scales) * target_count
    level_scores = sparse.csr_array((values, (rows, columns)), shape)
    used = np.flatnonzero(np.diff(level_scores.indptr))
    scores = scores.reshape(len(keys), target_count, size)
    return _ClusterSums((_ClusterScores(keys[used], scores[used], level_scores[used]),))


def _make_cluster_covariance(
    sums: _ClusterScores, scale: float, whitening: BlockWhitening, products: OuterProducts
) -> RobustCovariance:
    count, target_count, _ = sums.scores.shape
    scales, level_scores = np.repeat(whitening.level_scales, target_count), sums.level_scores
    # The residuals of a level sum to zero, so a level within one cluster has no score.
    scales[np.bincount(level_scores.indices, minlength=len(scales)) == 1] = 0.0
    level_scores.data *= scales[level_scores.indices]
    level_scores.eliminate_zeros()
    by_target = [level_scores[:, target::target_count] for target in range(target_count)]
    scores = sums.scores.swapaxes(0, 1)
    levels = LevelCovariance(
        scale * np.array([part.T @ rows for part, rows in zip(by_target, scores, strict=True)]),
        scale * np.array([part.power(2).sum(axis=0) for part in by_target]),
        all(np.diff(part.indptr).max() <= 1 for part in by_target),
        np.zeros(0, np.int64),
        np.zeros(0),
    )
    outer = [products.sum_outer_products(rows, None, products.threads) for rows in scores]
    root = products.factorize_sums(outer, scale)
    return RobustCovariance("cluster", root, root[0, :0], count - 1, count, levels=levels)
