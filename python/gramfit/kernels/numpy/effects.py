"""Absorbed effects, on SciPy's sparse matrices. See EffectKernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csc_array, csr_array, diags_array, eye_array
lazy from scipy.sparse.csgraph import connected_components
lazy from scipy.sparse.linalg import spsolve_triangular

from gramfit.core.double_double import to_double_double
from gramfit.core.panel import split_int64
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import run_tasks, split_range
from gramfit.core.types import Float64Array, Int32Array, Int64Array
from gramfit.kernels.effects_protocol import MAX_EDGE_MULTIPLICITY, CellGroups, LaplacianFactor
from gramfit.kernels.numpy.batched import sort_rows
from gramfit.kernels.numpy.blocks import BLOCK_VALUES

_SAMPLED_EDGES_PER_VERTEX = 16
_MAX_TABLE_ENTRIES_PER_CELL = 2


def subtract_effects(
    block: RowBlock,
    codes: Sequence[Int32Array],
    values: Sequence[Float64Array],
    is_compensated: bool,
    threads: int | None,
) -> tuple[Float64Array, Float64Array]:
    high = np.empty((block.n_rows, block.n_columns), order="F")
    low = np.empty((block.n_rows * is_compensated, block.n_columns), order="F")

    @np.errstate(all="ignore")
    def subtract_rows(rows: slice) -> None:
        terms = [
            table.take(column[rows], axis=0, mode="clip")
            for column, table in zip(codes, values, strict=True)
        ]
        if not is_compensated:
            terms = [sum(terms[1:], terms[0])]
        start = 0
        for part in block.select_rows(rows).parts:
            columns = slice(start, start := start + part.shape[1])
            if not is_compensated:
                np.subtract(part.T, terms[0].T[columns], out=high.T[columns, rows])
                continue
            is_integer = part.dtype.kind in "iu"
            total = split_int64(part) if is_integer else to_double_double(part.astype(np.float64))
            for term in terms:
                total = total - term[:, columns]
            high[rows, columns], low[rows, columns] = total.hi, total.lo

    block_rows = 1 + BLOCK_VALUES // max(1, block.n_columns)
    run_tasks(subtract_rows, split_range(block.n_rows, block_rows), threads)
    return high, low


def label_components(
    left: Int32Array, right: Int32Array, left_count: int, right_count: int
) -> Int32Array:
    # Each left vertex joins its neighbors to one of them, so the search needs only the right side.
    anchors = np.full(left_count, -1, np.int32)
    anchors[left] = right
    first, right_labels = anchors.take(left), np.arange(right_count, dtype=np.int32)
    count = right_count
    # A sample of the edges usually joins nearly everything, and leaves few for the second round.
    for stride in (1 + len(left) // (_SAMPLED_EDGES_PER_VERTEX * right_count) | 1, 1):
        is_new = first != right
        first, right = first[is_new], right[is_new]
        edges = first[::stride], right[::stride]
        graph = csr_array((np.ones(len(edges[0]), bool), edges), (count, count))
        count, merged = connected_components(graph, directed=False)
        right_labels = merged[right_labels]
        if count == 1:
            break
        first, right = merged[first], merged[right]
    left_labels = np.append(right_labels, 0).take(anchors)
    left_labels[anchors < 0] = count + np.arange(np.count_nonzero(anchors < 0))
    labels = np.concatenate([left_labels, right_labels])
    smallest = np.full(len(labels), len(labels), np.int32)
    np.minimum.at(smallest, labels, np.arange(len(labels), dtype=np.int32))
    return smallest.take(labels)


def group_cells(
    group_codes: Int32Array,
    group_count: int,
    codes: Sequence[Int32Array],
    level_by_code: Sequence[Int32Array],
    weights: Float64Array | None,
) -> tuple[Int64Array, Int32Array, Float64Array | None]:
    if (group_codes[1:] < group_codes[:-1]).any():
        order, _ = sort_rows(group_codes.astype(np.int64), group_count)
        codes = [column.take(order) for column in codes]
        weights = None if weights is None else weights.take(order)
    offsets = np.append(0, np.cumsum(np.bincount(group_codes, minlength=group_count)))
    levels = [table.take(column) for table, column in zip(level_by_code, codes, strict=True)]
    return offsets, np.column_stack(levels), weights


def apply_schur(
    groups: CellGroups, values: Float64Array, group_sums: Float64Array | None, threads: int | None
) -> tuple[Float64Array, Float64Array]:
    matrices = _get_matrices(groups)
    group_values = matrices.cross @ -values
    if group_sums is not None:
        group_values += group_sums
    group_values *= matrices.inverse_weights[:, None]
    products = matrices.gram @ values + matrices.cross.T @ group_values
    return products, group_values[: 0 if group_sums is None else None]


def compute_schur_matrix(groups: CellGroups, threads: int | None) -> Float64Array:
    matrices = _get_matrices(groups)
    cross = _merge_duplicates(matrices.cross)
    matrix = (matrices.gram - cross.T @ (diags_array(matrices.inverse_weights) @ cross)).toarray()
    totals = np.repeat(cross.sum(axis=1) / groups.levels.shape[1], np.diff(cross.indptr))
    diagonal = np.bincount(cross.indices, cross.data * (1 - cross.data / totals), len(matrix))
    np.fill_diagonal(matrix, diagonal)
    return np.asarray(matrix)


def factorize_laplacian(groups: CellGroups) -> LaplacianFactor:
    rng, size = np.random.default_rng(0), groups.level_count
    graph, columns = _sample_cliques(_merge_duplicates(_get_matrices(groups).cross), rng), []
    multiplicity = len(groups.levels) // (graph.data.imag.sum() + 1)
    graph.data.imag *= np.clip(multiplicity, 1, MAX_EDGE_MULTIPLICITY)
    while graph.nnz:
        # A level with no lower neighbor gains no more edges, so all such levels are independent.
        is_blocked = np.zeros(size, bool)
        is_blocked[graph.indices] = True
        stars = _select_rows(graph, ~is_blocked)
        graph = _select_rows(graph, is_blocked) + _sample_cliques(stars, rng)
        columns.append((_expand_offsets(stars.indptr), stars.indices, stars.data.real))
    empty = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    levels, neighbors, weights = map(np.concatenate, zip(*columns or empty, strict=True))
    pivots = np.bincount(levels, weights, size)
    inverse_pivots = np.divide(1, pivots, out=np.zeros(size), where=pivots > 0)
    factor = csr_array((weights * inverse_pivots[levels], (levels, neighbors)), (size, size))
    offsets, neighbors = factor.indptr.astype(np.int64), factor.indices.astype(np.int32)
    return LaplacianFactor(offsets, neighbors, factor.data, inverse_pivots)


def solve_laplacian(factor: LaplacianFactor, right_hand_side: Float64Array) -> Float64Array:
    size = len(factor.inverse_pivots)
    entries = factor.multipliers, factor.neighbors, factor.offsets.astype(np.int32)
    lower = eye_array(size, format="csc") - csc_array(entries, (size, size))
    values = spsolve_triangular(lower, right_hand_side, unit_diagonal=True)
    values *= factor.inverse_pivots[:, None]
    return np.asarray(spsolve_triangular(lower.T, values, lower=False, unit_diagonal=True))


class _Matrices:
    """DᵀWF as `cross`, FᵀWF as `gram`, and the diagonal of (DᵀWD)⁻¹."""

    def __init__(self, groups: CellGroups) -> None:
        (cell_count, effect_count), size = groups.levels.shape, groups.level_count
        weights = np.ones(cell_count) if groups.weights is None else groups.weights
        entries = np.repeat(weights, effect_count), groups.levels.ravel()
        index_type = np.int32 if groups.levels.size < 2**31 else np.int64
        offsets = (groups.offsets * effect_count).astype(index_type)
        self.cross = csr_array((*entries, offsets), (len(offsets) - 1, size))
        totals = self.cross @ np.ones(size) / effect_count
        self.inverse_weights = np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)
        self.gram = diags_array(np.bincount(entries[1], entries[0], size), format="csr")
        for first in range(effect_count):
            for second in range(first):
                table = _tabulate(groups.levels[:, first], groups.levels[:, second], weights, size)
                self.gram = self.gram + table + table.T


def _tabulate(rows: Any, columns: Any, weights: Float64Array, size: int) -> Any:
    """Return the square sparse matrix that sums `weights`. A dense table avoids a sort."""
    first_row, first_column = int(rows.min()), int(columns.min())
    height, width = int(rows.max()) + 1 - first_row, int(columns.max()) + 1 - first_column
    if height * width <= _MAX_TABLE_ENTRIES_PER_CELL * len(weights):
        table = np.bincount((rows - first_row) * np.intp(width) + (columns - first_column), weights)
        rows, columns = np.divmod(indices := np.flatnonzero(table), width)
        rows, columns, weights = rows + first_row, columns + first_column, table[indices]
    return csr_array((weights, (rows, columns)), (size, size))


def _get_matrices(groups: CellGroups) -> _Matrices:
    if "matrices" not in groups.cache:
        groups.cache["matrices"] = _Matrices(groups)
    matrices: _Matrices = groups.cache["matrices"]
    return matrices


def _merge_duplicates(matrix: Any) -> Any:
    """A product merges entries without the sort of `sum_duplicates`."""
    return matrix @ eye_array(matrix.shape[1], format="csr")


def _expand_offsets(offsets: Int64Array) -> Int64Array:
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def _select_rows(matrix: Any, mask: Any) -> Any:
    """Return `matrix` with the entries outside the rows in `mask` removed."""
    counts = np.diff(matrix.indptr)
    is_kept, offsets = np.repeat(mask, counts), np.append(0, np.cumsum(counts * mask))
    return csr_array((matrix.data[is_kept], matrix.indices[is_kept], offsets), matrix.shape)


def _sample_cliques(stars: Any, rng: np.random.Generator) -> Any:
    """Return an upper triangular adjacency matrix with random edges for each row of `stars`.

    An entry is weight + multiplicity·i, so that both add when parallel edges merge.
    """
    centers, size = _expand_offsets(stars.indptr), stars.shape[1]
    order = np.lexsort((stars.data.real, centers))
    levels, weights = stars.indices[order], stars.data.real[order]
    shares = weights / np.bincount(centers, weights)[centers]
    cumulative, last = np.cumsum(shares), stars.indptr[1:][centers] - 1
    counts = stars.data.imag[order].clip(1, MAX_EDGE_MULTIPLICITY).astype(int)
    counts[np.arange(len(levels)) == last] = 0
    first = np.repeat(np.arange(len(levels)), counts)
    samples = np.arange(len(first)) - (np.cumsum(counts) - counts)[first]
    remainder = cumulative[last[first]] - cumulative[first]
    fractions = (samples + rng.random(len(levels))[first]) / counts[first]
    second = np.searchsorted(cumulative, cumulative[first] + fractions * remainder)
    ends = np.sort([levels[first], levels[second.clip(first + 1, last[first])]], axis=0)
    entries = weights[first] * remainder / counts[first] + 1j
    return csr_array((entries, tuple(ends)), (size, size))
