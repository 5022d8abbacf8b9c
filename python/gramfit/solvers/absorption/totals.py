"""What a pass over batches keeps: moments, sums by level, and the combinations of levels."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble, to_double_double
from gramfit.core.effects import EffectLevels
from gramfit.core.level_codes import LevelCodes
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Int32Array, Int64Array, Precision
from gramfit.design.labeled_moments import LabeledMoments
from gramfit.design.level_sums import accumulate_level_sums
from gramfit.inputs.dataset import Dataset
from gramfit.inputs.effects import encode_levels, list_effects, merge_levels, select_labels
from gramfit.inputs.label_lists import select_label_names
from gramfit.inputs.schema import Schema
from gramfit.inputs.schema_merging import get_column_indices
from gramfit.kernels import Backend
from gramfit.kernels.levels_protocol import Grouping
from gramfit.sources.errors import EmptySourceError
from gramfit.sources.protocol import DataSource


class LevelTotals(NamedTuple):
    """Sums over some active rows, in the data's units. Each level has at least one row."""

    schema: Schema
    levels: list[EffectLevels]  # of each effect, then of each column of clusters
    sums: list[DoubleDouble]  # Σ w [1 X y] by level, for each effect
    codes: list[Int32Array]  # for each of `levels`, the level of each cell
    cell_weights: DoubleDouble
    cell_row_counts: Int64Array

    @property
    def size(self) -> int:
        return len(self.cell_row_counts) * len(self.codes) + sum(t.hi.size for t in self.sums)

    def compute_row_counts(self) -> list[Int64Array]:
        """Return the number of rows in each level of each effect."""
        return [
            np.bincount(codes, self.cell_row_counts, len(table)).astype(np.int64)
            for codes, table in zip(self.codes, self.sums, strict=False)
        ]


@dataclass(frozen=True, eq=False)
class _BatchTotals:
    moments: LabeledMoments
    parts: tuple[LevelTotals, ...]
    backend: Backend

    def __add__(self, other: _BatchTotals) -> _BatchTotals:
        total = _BatchTotals(self.moments + other.moments, self.parts + other.parts, self.backend)
        # Merging only when the size has doubled keeps the time of a stream linear.
        if len(total.parts) > 1 and sum(p.size for p in total.parts) >= 2 * total.parts[0].size:
            return replace(total, parts=(total.merge_parts(),))
        return total

    def merge_parts(self) -> LevelTotals:
        parts, schema = self.parts, self.moments.schema
        assert schema is not None
        levels, sums, codes = [], [], []
        for position in range(len(parts[0].levels)):
            union, level_indices = merge_levels([part.levels[position] for part in parts])
            pairs = list(zip(level_indices, parts, strict=True))
            levels.append(union)
            codes.append(np.concatenate([new.take(part.codes[position]) for new, part in pairs]))
            if position < len(parts[0].sums):
                shape = len(union), 1 + schema.n_variables + schema.n_targets
                sums.append(table := to_double_double(np.zeros(shape)))
                for indices, part in pairs:
                    is_same = part.schema == schema
                    entries = indices if is_same else np.ix_(indices, _locate(part.schema, schema))
                    table[entries] = table[entries] + part.sums[position]
        cell_codes, codes = _encode_cells(codes, levels, self.backend)
        words = zip(*((part.cell_weights.hi, part.cell_weights.lo) for part in parts), strict=True)
        weights = DoubleDouble(*(np.concatenate(arrays)[:, None] for arrays in words))
        weights = sum_exactly(weights, None, cell_codes, self.backend, 1)[:, 0]
        row_counts = np.concatenate([part.cell_row_counts for part in parts])
        row_counts = np.bincount(cell_codes.codes, row_counts).astype(np.int64)
        return LevelTotals(schema, levels, sums, codes, weights, row_counts)


def sum_batches(
    source: DataSource, options: FitOptions, backend: Backend
) -> tuple[Schema, MomentMatrix, LevelTotals, int]:
    """Read `source` once. Return the model's schema, moments and totals, and the dropped rows."""
    map_batch = partial(_sum_batch, replace(options, threads=source.threads), backend)
    try:
        total = source.reduce_batches(map_batch, operator.add)
    except EmptySourceError:
        total = _BatchTotals(LabeledMoments(), (), backend)
    schema, moments = total.moments.select_model(options)
    totals = total.merge_parts()
    sums = [table[:, _locate(schema, totals.schema)] for table in totals.sums]
    return (
        schema,
        moments,
        totals._replace(schema=schema, sums=sums),
        total.moments.dropped_row_count,
    )


def sum_exactly(
    values: DoubleDouble,
    weights: Float64Array | None,
    codes: LevelCodes,
    backend: Backend,
    threads: int | None,
) -> DoubleDouble:
    """Return the weighted sum of the rows of `values` in each level: (levels, columns)."""
    width = values.shape[1]
    transform = ColumnTransform.make_identity(get_polynomial_terms(0), 2 * width)
    block, groupings = (
        RowBlock((), (values.hi, values.lo), weights),
        [Grouping((0,), 1 + 2 * width)],
    )
    ((sums, _),) = backend.levels.compute_level_sums(
        block, transform, [codes], groupings, Precision.DOUBLE_DOUBLE, threads
    )
    total: DoubleDouble = sums[:, 1 : 1 + width] + sums[:, 1 + width :]
    return total


def _sum_batch(options: FitOptions, backend: Backend, batch: Dataset) -> _BatchTotals:
    moments = LabeledMoments().add_batch(batch, options, backend)
    if not batch.active_row_count:
        return _BatchTotals(moments, (), backend)
    effects, schema = list_effects(batch.labels), batch.schema
    encoded = [encode_levels(e, select_labels(batch.labels, e)) for e in effects]
    encoded += [
        encode_levels((n,), [batch.labels[n]]) for n in select_label_names(batch.labels, "clusters")
    ]
    levels = [effect_levels for effect_levels, _ in encoded]
    cell_codes, codes = _encode_cells([row_codes for _, row_codes in encoded], levels, backend)
    columns = [LevelCodes(row_codes, len(effect)) for effect, row_codes in encoded[: len(effects)]]
    terms = get_polynomial_terms(schema.n_variables)
    groupings = [Grouping((j,), 1 + terms.count + schema.n_targets) for j in range(len(columns))]
    *by_effect, by_cell = accumulate_level_sums(
        batch,
        ColumnTransform.make_identity(terms, schema.n_targets),
        [*columns, cell_codes],
        [*groupings, Grouping((len(columns),), 1)],
        Precision.DOUBLE_DOUBLE,
        backend,
        options.threads,
    )
    # Inactive rows leave empty cells and levels.
    is_active = by_cell.row_counts > 0
    for position, effect in enumerate(levels):
        is_used = np.bincount(codes[position][is_active], minlength=len(effect)) > 0
        levels[position] = effect.select_levels(is_used)
        codes[position] = (np.cumsum(is_used, dtype=np.int32) - 1).take(codes[position][is_active])
    sums = [table[counts > 0] for table, counts in by_effect]
    cells = by_cell.sums[is_active, 0], by_cell.row_counts[is_active]
    return _BatchTotals(moments, (LevelTotals(schema, levels, sums, codes, *cells),), backend)


def _encode_cells(
    codes: Sequence[Int32Array], levels: Sequence[EffectLevels], backend: Backend
) -> tuple[LevelCodes, list[Int32Array]]:
    """Return each row's combination of `codes`, and each combination's level in every column."""
    cells, cell_levels = (
        LevelCodes(codes[0], len(levels[0])),
        [np.arange(len(levels[0]), dtype=np.int32)],
    )
    for column, effect in zip(codes[1:], levels[1:], strict=True):
        first, second, cells = backend.levels.encode_pairs(cells, LevelCodes(column, len(effect)))
        cell_levels = [*(earlier.take(first) for earlier in cell_levels), second]
    return cells, cell_levels


def _locate(subset: Schema, schema: Schema) -> Int64Array:
    """Return the index of each column of [1 X y] of `subset` among those of `schema`."""
    return np.append(0, np.add(get_column_indices(subset, schema), 1))
