"""The least-squares fit of the effects alone, to any columns, from their sums by level."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, to_double_double
from gramfit.core.effects import EffectComponents
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Int64Array, Precision
from gramfit.kernels import Backend
from gramfit.solvers.absorption.cells import Cells, find_singletons, iterate_fitted_values
from gramfit.solvers.absorption.graph import EffectGraph
from gramfit.solvers.absorption.schur import SchurSystem

_RELATIVE_TOLERANCE = 1e-13  # of the norm of a column's level means
_SUM_ERROR = 2e-15  # of the sums by level, relative to the norm of a column


class EffectFit(NamedTuple):
    """Norms and products are weighted sums over the rows. Vectors have an entry for each column."""

    values: list[Float64Array]  # (levels, columns) for each effect
    error: Float64Array  # the estimated norm of the error of the fitted values
    mean: Float64Array  # without the singleton rows
    products: Float64Array  # of the columns, minus those of their residuals: (columns, columns)
    squares: Float64Array  # of the fitted values about `mean`, without the singleton rows
    singleton_norms: Float64Array  # of the singleton rows
    value_norms: Float64Array  # of the effects one by one, which may cancel in their sum


class EffectSystem:
    """The effects of `cells`, where each level has `row_counts` rows and `level_weights`.

    Attributes:
        graph: Of the cells that are not singletons.
        level_weights: Without the singleton rows.
    """

    def __init__(
        self,
        cells: Cells,
        row_counts: Sequence[Int64Array],
        level_weights: Sequence[Float64Array],
        backend: Backend,
        threads: int | None,
    ) -> None:
        self._backend, self._threads = backend, threads
        self.singletons = singletons = find_singletons(cells, row_counts)
        self.row_count = int(singletons.row_counts[0].sum())
        if not self.row_count:
            raise ValueError(
                f"All {len(singletons.indices):,} rows are singletons: the absorbed effects fit "
                "them exactly, which leaves nothing to estimate. Absorb fewer or coarser effects."
            )
        self.graph = self.full_graph = EffectGraph(cells, [c > 0 for c in row_counts], backend)
        if singletons.steps:
            is_kept = np.ones(len(cells.codes[0]), bool)
            is_kept[singletons.indices] = False
            cells = cells.select_cells(is_kept)
            self.graph = self.graph.select_cells(cells, [c > 0 for c in singletons.row_counts])
            level_weights = [
                counts.astype(np.float64)
                if cells.weights is None
                else np.bincount(codes, cells.weights, len(counts)).astype(np.float64)
                for codes, counts in zip(cells.codes, singletons.row_counts, strict=True)
            ]
        self.level_weights, self.total_weight = level_weights, float(level_weights[0].sum())
        self.schur = SchurSystem(self.graph, level_weights, backend, threads)

    def solve(self, sums: Sequence[Float64Array], norms: Float64Array) -> EffectFit:
        """Fit columns with these `sums` by level, which are overwritten, and rough `norms`."""
        row_sums, width = self.singletons.eliminate_rows(sums), len(norms)
        tolerance = _SUM_ERROR * norms
        if len(sums) > 1:
            inverses = [1 / np.where(w > 0, w, np.inf) for w in self.level_weights]
            tolerance = np.maximum(
                tolerance, _RELATIVE_TOLERANCE * self._compute_norms(sums, inverses)
            )
        values, error, products = self.schur.solve(sums, tolerance)
        products = sum(map(self._multiply_columns, values, sums, strict=True), products)
        total = np.einsum("ij->j", min(sums, key=len))
        mean, value_norms = (
            total / self.total_weight,
            self._compute_norms(values, self.level_weights),
        )
        squares = np.maximum(products.diagonal() - total * mean, 0.0)
        rows = self.singletons.back_substitute(values, row_sums)
        singleton_products = np.zeros((width, width))
        if rows:
            singleton_products = self._multiply_columns(np.vstack(rows), np.vstack(row_sums))
        products = (products + products.T) / 2 + singleton_products
        singleton_norms = np.sqrt(singleton_products.diagonal())
        return EffectFit(values, error, mean, products, squares, singleton_norms, value_norms)

    def _multiply_columns(self, left: Float64Array, right: Float64Array) -> Float64Array:
        """Return leftᵀ right, with the same bits for any thread count."""
        width = left.shape[1]
        identity = ColumnTransform.make_identity(get_polynomial_terms(width), width)
        sums = self._backend.kernels.compute_moments(
            RowBlock((left,), (right,)), identity, Precision.FLOAT64, self._threads
        )
        return np.asarray(sums.products[1:, 1 + width :])

    def _compute_norms(
        self, tables: Sequence[Float64Array], weights: Sequence[Float64Array]
    ) -> Float64Array:
        """Return the weighted norm of each column, over the rows of all `tables`."""
        width = tables[0].shape[1]
        identity = ColumnTransform.make_identity(get_polynomial_terms(0), width)
        squares = [
            self._backend.kernels.compute_moments(
                RowBlock((), (table,), table_weights), identity, Precision.FLOAT64, self._threads
            ).squares
            for table, table_weights in zip(tables, weights, strict=True)
        ]
        return np.asarray(np.sqrt(np.sum(squares, axis=0)))

    def measure_values(self, values: Sequence[DoubleDouble]) -> tuple[Float64Array, Float64Array]:
        """Return `EffectFit.mean` and `squares` for refined `values`, by a pass over cells."""
        cells, width = self.graph.cells, values[0].shape[1]
        origin = sum(table[codes[:1]] for table, codes in zip(values, cells.codes, strict=True))
        values = [values[0] - origin, *values[1:]]
        transform = ColumnTransform.make_identity(get_polynomial_terms(0), width)
        total, squares = to_double_double(np.zeros(width)), to_double_double(np.zeros(width))
        for span, fitted in iterate_fitted_values(cells, values, self._backend, self._threads):
            block = RowBlock((), (fitted.hi,), cells.select_cells(span).weights)
            sums = self._backend.kernels.compute_moments(
                block, transform, Precision.DOUBLE_DOUBLE, self._threads
            )
            total, squares = total + sums.products[0, 1:], squares + sums.squares
        mean = total / self.total_weight
        return (origin + mean).hi[0], np.maximum((squares - total * mean).hi, 0.0)

    def compute_nested_rank(self) -> int:
        """Return the rank, less 1, of the effects that are nested in the clusters, or 0."""
        nested = self.graph.find_nested_effects()
        if len(nested) == len(self.level_weights):
            return self.schur.rank - 1
        return max(min(self.graph.compute_rank_bound(nested), self.schur.rank) - 1, 0)

    def normalize_values(self, values: Sequence[Float64Array]) -> None:
        """Move the level of every later effect to the first, in each connected component."""
        graph = self.full_graph
        for effect in range(1, len(values)):
            first_labels, labels = graph.get_components(0, effect).labels
            references = graph.find_reference_levels(0, effect)
            offsets = np.zeros((len(first_labels) + len(labels), values[0].shape[1]))
            offsets[labels[references]] = values[effect][references]
            values[effect][:] -= offsets.take(labels, axis=0)
            values[0][:] += offsets.take(first_labels, axis=0)

    def list_components(self) -> tuple[EffectComponents, ...]:
        """Return the components, over the levels with a row, of each pair that has several."""
        graph, results = self.full_graph, []
        for pair in combinations(range(len(graph.order)), 2):
            first, second = graph.get_components(*pair).labels
            first, second = first[graph.used_masks[pair[0]]], second[graph.used_masks[pair[1]]]
            if (second != second[0]).any():
                results.append(EffectComponents(pair, (first, second)))
        return tuple(results)
