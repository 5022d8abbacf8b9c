"""Cluster-robust estimators: one-way (Liang and Zeger), multiway (Cameron, Gelbach and Miller)."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from gramfit.core.double_double import DoubleDouble
from gramfit.core.types import Float64Array
from gramfit.design.level_sums import sum_by_level
from gramfit.inference.covariance.cells import (
    CellSums,
    accumulate_cell_sums,
    encode_cells,
    select_active_labels,
)
from gramfit.inference.covariance.heteroscedastic import HeteroscedasticEstimator
from gramfit.inference.covariance.indefinite import factorize_indefinite
from gramfit.inference.covariance.protocol import FinalSums
from gramfit.inference.protocol import RobustCovariance
from gramfit.inference.scores import ScoreContext
from gramfit.inputs.dataset import Dataset, Labels
from gramfit.inputs.labels import compute_used_mask

MAX_CLUSTER_DIMENSIONS = 6  # each subset of them takes a pass over the cells
_MAX_CELLS_PER_ROW = 64  # bytes for the mask that finds a repeated cell


@dataclass(frozen=True)
class ClusterEstimator:
    """G / (G - 1) · (n - 1) / (n - k) · Σ s sᵀ, where s sums the scores of one of G clusters.

    Over several dimensions, the labels `names`, the sums for the intersections of an odd number of
    them are added and the others are subtracted. G is then the smallest count.
    """

    names: tuple[str, ...]

    def __post_init__(self) -> None:
        if len(self.names) > MAX_CLUSTER_DIMENSIONS:
            raise ValueError(
                f"clusters has {len(self.names):,} dimensions, but the limit is "
                f"{MAX_CLUSTER_DIMENSIONS}. Pass a label for each row, or a short list of columns."
            )

    def accumulate_scores(self, batch: Dataset, context: ScoreContext) -> CellSums | FinalSums:
        if len(self.names) > 1 and batch.active_row_count == context.row_count:
            labels = select_active_labels(batch, self.names)
            if _has_one_row_per_cell(labels):
                return FinalSums(self._compute_from_rows(batch, labels, context))
        return accumulate_cell_sums(batch, self.names, context)

    def compute_covariance(self, sums: CellSums, context: ScoreContext) -> RobustCovariance:
        cells, backend, threads = sums.merge_parts(), context.backend, context.threads
        counts = self._count_clusters(cells.labels)
        tables = (
            sum_by_level(cells.scores, encode_cells(subset, backend)[0], backend, threads)
            for subset in _list_proper_subsets(cells.labels)
        )
        finest = context.sum_score_products(cells.scores, None, threads)
        return _make_covariance(tables, finest, counts, context)

    def _compute_from_rows(
        self, batch: Dataset, active_labels: Sequence[Labels], context: ScoreContext
    ) -> RobustCovariance:
        """Do without a table of cells, as in a panel, where each cell is one row."""
        counts = self._count_clusters(active_labels)
        subsets = _list_proper_subsets([batch.labels[name] for name in self.names])
        codes = [encode_cells(subset, context.backend)[0] for subset in subsets]
        finest = HeteroscedasticEstimator("HC0").accumulate_scores(batch, context).products
        return _make_covariance(context.sum_scores_by_level(batch, codes), finest, counts, context)

    def _count_clusters(self, labels: Sequence[Labels]) -> tuple[int, ...]:
        counts = tuple(int(compute_used_mask(c.codes, len(c.keys)).sum()) for c in labels)
        if min(counts) < 2:
            dimension = f" of {self.names[counts.index(min(counts))]}" * (len(counts) > 1)
            raise ValueError(
                f"All active rows are in a single cluster{dimension}, but cluster-robust standard "
                'errors need at least 2. Pass finer clusters, or cov="HC3" and no clusters.'
            )
        return counts


def _list_proper_subsets[T](items: Sequence[T]) -> list[tuple[T, ...]]:
    return [subset for size in range(1, len(items)) for subset in combinations(items, size)]


def _has_one_row_per_cell(labels: Sequence[Labels]) -> bool:
    """Return whether no two rows have the same `labels`, as far as that is cheap to find."""
    cell_count, row_count = math.prod(len(column.keys) for column in labels), len(labels[0].codes)
    if not row_count <= cell_count <= _MAX_CELLS_PER_ROW * row_count:
        return False
    cells = labels[0].codes.astype(np.int64)
    for column in labels[1:]:
        cells *= len(column.keys)
        cells += column.codes
    return bool(np.count_nonzero(compute_used_mask(cells, cell_count)) == row_count)


def _make_covariance(
    tables: Iterable[Float64Array],
    finest: list[DoubleDouble],
    counts: tuple[int, ...],
    context: ScoreContext,
) -> RobustCovariance:
    """Combine the scores by level of each proper subset of dimensions, and Σ s sᵀ over cells."""
    count = min(counts)
    scale = context.compute_correction(count)
    if len(counts) == 1:
        root = context.factorize_sums(finest, scale)
        return RobustCovariance("cluster", root, root[0, :0], count - 1, count)
    totals = {len(counts) % 2: finest}  # by the parity of the number of dimensions
    for subset, table in zip(_list_proper_subsets(counts), tables, strict=True):
        products, parity = context.sum_score_products(table, None, context.threads), len(subset) % 2
        if parity in totals:
            products = list(map(operator.add, totals[parity], products, strict=True))
        totals[parity] = products
    results = [factorize_indefinite(*a, context) for a in zip(totals[1], totals[0], strict=True)]
    root = np.array([root for root, _ in results]) * np.sqrt(scale)
    is_repaired = any(is_repaired for _, is_repaired in results)
    return RobustCovariance("cluster", root, root[0, :0], count - 1, count, counts, is_repaired)
