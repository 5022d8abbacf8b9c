"""Accumulating sums by level and cross-tabulations over the rows of a Dataset."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.cross_tabulation import MAX_DENSE_CELL_COUNT, CrossTabulation
from gramfit.core.double_double import to_double_double, to_float64
from gramfit.core.level_codes import LevelCodes
from gramfit.core.level_moments import LevelMoments
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.polynomial_terms import PolynomialTerms, get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.threads import split_range
from gramfit.core.types import Float64Array, Precision
from gramfit.design.accumulation import accumulate_moments
from gramfit.inputs.dataset import BLOCK_VALUES, Dataset
from gramfit.kernels import Backend
from gramfit.kernels.levels_protocol import Grouping, LevelSums

MAX_LEVEL_VALUES = 1 << 27  # in one table with a row for each level: 1 GB in float64
_MAX_CELL_COUNT = 1 << 30
_MIN_BLOCK_ROWS_PER_CELL = 4  # amortizes adding the tables of two blocks
_MAX_BLOCK_VALUES = 1 << 23  # 64 MB, unless the table is larger
_ADDITION_VALUES = 1 << 14  # the temporaries of a double-double addition stay in cache


def check_table_size(level_count: int, width: int, purpose: str) -> None:
    """Raise ValueError if `width` sums for each level, which serve `purpose`, are too many."""
    if level_count * width > MAX_LEVEL_VALUES:
        raise ValueError(
            f"A column with {level_count:,} levels needs {width:,} sums for each, for {purpose}, "
            f"and the limit is {MAX_LEVEL_VALUES:,} in all. Use fewer columns or targets, or pass "
            "categorical columns as absorb=."
        )


def compute_level_moments(
    dataset: Dataset,
    codes: Sequence[LevelCodes],
    terms: PolynomialTerms,
    precision: Precision,
    backend: Backend,
    threads: int | None,
    earlier: MomentMatrix | None = None,
) -> LevelMoments | None:
    """Return the moments of the numeric `dataset` and the categorical columns `codes`.

    `dataset.x` may be empty. The result is None if no row is active. For `earlier`, see
    `compute_numeric_moments`.
    """
    level_count = max((column.level_count for column in codes), default=0)
    check_table_size(
        level_count, 1 + terms.count + dataset.schema.n_targets, "the numeric columns and targets"
    )
    numeric = compute_numeric_moments(dataset, terms, precision, backend, threads, earlier)
    if numeric is None:
        return None
    precision = Precision.DOUBLE_DOUBLE if numeric.is_double_double else Precision.FLOAT64
    transform, column_count = numeric.transform, len(codes)
    shapes = {
        (i, j): (codes[i].level_count, codes[j].level_count)
        for i, j in combinations(range(column_count), 2)
    }
    max_cell_count = min(_MAX_CELL_COUNT, max(MAX_DENSE_CELL_COUNT, dataset.n_rows // 2))
    dense_pairs = [pair for pair, shape in shapes.items() if shape[0] * shape[1] <= max_cell_count]
    width = transform.design_column_count + transform.n_targets
    groupings = [Grouping((j,), width) for j in range(column_count)]
    groupings += [Grouping(pair, 1) for pair in dense_pairs]
    results = accumulate_level_sums(
        dataset, transform, codes, groupings, precision, backend, threads
    )
    tables = {
        pair: CrossTabulation(shapes[pair], result.sums[:, 0])
        for pair, result in zip(dense_pairs, results[column_count:], strict=True)
    }
    for (i, j), shape in shapes.items():
        if (i, j) not in tables:
            pairs = backend.levels.encode_pairs(codes[i], codes[j])
            [(sums, counts)] = sum_level_weights(
                dataset, transform.weight_exponent, [pairs.codes], precision, backend, threads
            )
            used = slice(None) if counts.all() else np.flatnonzero(counts)
            cells = pairs.first[used].astype(np.int64) * shape[1] + pairs.second[used]
            tables[i, j] = CrossTabulation(shape, sums[used, 0], cells)
    by_column = results[:column_count]
    return LevelMoments(
        numeric, tuple(r.sums for r in by_column), tuple(r.row_counts for r in by_column), tables
    )


def compute_numeric_moments(
    dataset: Dataset,
    terms: PolynomialTerms,
    precision: Precision,
    backend: Backend,
    threads: int | None,
    earlier: MomentMatrix | None,
    *,
    keeps_witness: bool = True,
) -> MomentMatrix | None:
    """Return the moments of `dataset` alone, or None if no row is active.

    They have the transform of `earlier` if it suits them, so that the two add without a conversion.
    """
    start = earlier and replace(earlier, n_rows=0, witness=None)
    moments = accumulate_moments(
        dataset, terms, precision, backend, threads, start, keeps_witness=keeps_witness
    )
    return moments if moments and moments.n_rows else None


def accumulate_level_sums(
    dataset: Dataset,
    transform: ColumnTransform,
    codes: Sequence[LevelCodes],
    groupings: Sequence[Grouping],
    precision: Precision,
    backend: Backend,
    threads: int | None,
) -> list[LevelSums]:
    """Apply `LevelKernels.compute_level_sums` to the active rows of the valid `dataset`."""
    spans = [slice(0, dataset.n_rows)]
    if not dataset.in_place and dataset.n_rows:
        level_count = max((column.level_count for column in codes), default=0)
        table_values = level_count * (transform.terms.n_variables + transform.n_targets)
        block_values = min(
            _MIN_BLOCK_ROWS_PER_CELL * table_values, max(_MAX_BLOCK_VALUES, table_values)
        )
        spans = dataset.split_rows(max(BLOCK_VALUES, block_values))
    totals: list[LevelSums] = []
    for rows in spans:
        block_codes = [column.select_rows(rows) for column in codes]
        parts = backend.levels.compute_level_sums(
            dataset.read_block(rows), transform, block_codes, groupings, precision, threads
        )
        if totals:
            parts = [_add_level_sums(*pair) for pair in zip(totals, parts, strict=True)]
        totals = parts
    if precision is Precision.DOUBLE_DOUBLE or len(spans) == 1:
        return totals
    return [LevelSums(to_float64(sums), counts) for sums, counts in totals]


def _add_level_sums(total: LevelSums, part: LevelSums) -> LevelSums:
    """Add in double-double, with small temporaries. This overwrites the sums of `total`."""
    sums = to_double_double(total.sums)
    for cells in split_range(len(sums), 1 + _ADDITION_VALUES // sums.shape[1]):
        if to_float64(part.sums[cells]).any():
            sums[cells] = sums[cells] + part.sums[cells]
    return LevelSums(sums, total.row_counts + part.row_counts)


def sum_by_level(
    values: Float64Array, codes: LevelCodes, backend: Backend, threads: int | None
) -> Float64Array:
    """Return the sum of the rows of `values`, (rows, width), in each level: (levels, width)."""
    width = values.shape[1]
    transform = ColumnTransform.make_identity(get_polynomial_terms(0), width)
    results = backend.levels.compute_level_sums(
        RowBlock((), (values,)),
        transform,
        [codes],
        [Grouping((0,), 1 + width)],
        Precision.FLOAT64,
        threads,
    )
    return np.asarray(results[0].sums[:, 1:])


def sum_level_weights(
    dataset: Dataset,
    weight_exponent: int,
    codes: Sequence[LevelCodes],
    precision: Precision,
    backend: Backend,
    threads: int | None,
) -> list[LevelSums]:
    """Return Σ w / 2**weight_exponent by level for each of `codes`, without reading X or y."""
    constant = ColumnTransform(
        get_polynomial_terms(0), np.zeros(0), np.zeros(0, np.int64), weight_exponent
    )
    block = RowBlock((np.empty((dataset.n_rows, 0)),), (), dataset.read_weights(slice(None)))
    groupings = [Grouping((j,), 1) for j in range(len(codes))]
    return backend.levels.compute_level_sums(block, constant, codes, groupings, precision, threads)
