"""Concatenation of small batches, which amortizes the fixed cost of processing one."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.level_codes import LevelCodes
from gramfit.core.options import FitOptions
from gramfit.core.types import BoolArray
from gramfit.inputs import schema_merging
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.categorical_split import remove_categorical_columns, split_categorical_columns
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.dataset import Dataset, Labels
from gramfit.inputs.key_alignment import Keys, align_keys, check_label_kinds
from gramfit.inputs.roles import ColumnRoles
from gramfit.inputs.schema import FrameColumn, Schema

# The fixed cost of a batch equals that of this many values or, for wide data, rows.
_MIN_BATCH_VALUES = 1 << 16
_MIN_BATCH_ROWS = 256
_MAX_BUFFERED_BATCHES = 2048  # bounds the memory overhead of tiny batches


class _Layout(NamedTuple):
    schema: Schema
    blocks: tuple[tuple[int, np.dtype[Any], float], ...]  # width, dtype, epsilon; X, then y
    has_weights: bool


class _BatchCopy(NamedTuple):
    arrays: list[NDArray[Any]]  # the blocks of its layout, then the weights
    missing_mask: BoolArray | None
    labels: Mapping[str, Labels]
    levels: Mapping[str, NDArray[np.intp]]  # the level of each row, by categorical column


class BatchBuffer:
    """Passes batches to `consume`, the small ones concatenated in no particular row order.

    The order is kept in the pass for Newey-West errors, where it may stand for time.

    Each batch is validated when it is added, so an error always refers to that batch.
    """

    def __init__(
        self,
        consume: Callable[[Dataset], None],
        roles: ColumnRoles,
        options: FitOptions,
        schema: Schema | None,
    ) -> None:
        self._consume, self._roles, self._options = consume, roles, options
        self._schema = schema  # merged over the active rows of all batches so far
        self._first_schema = schema
        self._keeps_order = schema is not None and options.cov == "Newey-West"
        self._last_keys: dict[str, Keys] = {}
        self._copies: dict[_Layout, list[_BatchCopy]] = {}
        self._batch_count = self._row_count = self._total_active_rows = 0

    def add_batch(self, dataset: Dataset) -> None:
        self._first_schema = self._first_schema or dataset.schema
        if dataset.schema != self._schema:
            schema_merging.check_same_columns(self._first_schema, dataset.schema)
        if not (active_rows := dataset.active_row_count):
            if self._keeps_order:
                self.flush()
            self._consume(dataset)
            return
        for name, labels in dataset.labels.items():
            keys = [self._last_keys.setdefault(name, labels.keys[-1:]), labels.keys]
            check_label_kinds(keys, f"Column {self._roles.labels[name]!r}")
        self._total_active_rows += active_rows
        schema = self._merge_schema(dataset)
        if _is_small(dataset.n_rows, dataset.schema):
            self._copy_batch(dataset)
        else:
            self.flush()
            self._consume(dataset)
        self._schema = schema
        is_full = not _is_small(self._row_count // 2, schema)
        if is_full or self._batch_count == _MAX_BUFFERED_BATCHES:
            self.flush()

    def flush(self) -> None:
        if self._copies and self._schema is not None:
            dataset = _concatenate_batches(self._copies, self._row_count, self._schema)
            self._copies, self._batch_count, self._row_count = {}, 0, 0
            self._consume(dataset)

    def _merge_schema(self, dataset: Dataset) -> Schema:
        if dataset.schema == self._schema:
            return dataset.schema
        try:
            schema = schema_merging.merge_schemas(self._schema or dataset.schema, dataset.schema)
        except ValueError:
            dataset.validate()  # an all-null column has no dtype: report the nulls instead
            raise
        schema_merging.check_level_growth(schema, self._total_active_rows)
        self._options.get_terms(_count_stored_columns(schema)).check_size()
        self._options.get_terms(schema.n_variables)  # refuses a polynomial with too many terms
        return schema

    def _copy_batch(self, dataset: Dataset) -> None:
        """Store a copy, because the producer may overwrite its arrays with the next batch."""
        numeric, levels = split_categorical_columns(dataset)
        block = numeric.read_block(slice(None))
        parts, weights = block.parts, block.weights
        arrays = [array.copy() for array in (*parts, weights) if array is not None]
        is_finite = np.isfinite(np.concatenate(arrays, axis=None)).all()
        if not is_finite or (weights is not None and weights.min() < 0):
            numeric.validate()
        blocks = tuple(
            (part.shape[1], part.dtype, columns.storage_epsilon)
            for part, columns in zip(parts, numeric.column_blocks, strict=False)
        )
        layout = _Layout(dataset.schema, blocks, weights is not None)
        if self._keeps_order and layout not in self._copies:
            self.flush()
        copies = self._copies.setdefault(layout, [])
        copies.append(_BatchCopy(arrays, dataset.missing_mask, dataset.labels, levels))
        self._batch_count += 1
        self._row_count += dataset.n_rows


def _count_stored_columns(schema: Schema) -> int:
    return schema.n_variables if schema.columns is None else len(schema.columns)


def _is_small(row_count: int, schema: Schema) -> bool:
    width = _count_stored_columns(schema) + schema.n_targets
    return row_count < _MIN_BATCH_ROWS or row_count * width < _MIN_BATCH_VALUES


def _concatenate_batches(
    copies: dict[_Layout, list[_BatchCopy]], row_count: int, schema: Schema
) -> Dataset:
    """Return the rows of `copies`, with the columns and levels of `schema`."""
    numeric = remove_categorical_columns(schema)
    width, start = numeric.n_variables + numeric.n_targets, 0
    floats = np.zeros((row_count, width), order="F")
    integers = np.zeros((row_count, width), np.int64, order="F")  # float64 would round them
    is_integer, is_unsigned, epsilons = np.ones(width, bool), np.zeros(width, bool), np.zeros(width)
    weights = np.ones((row_count, 1)) if any(layout.has_weights for layout in copies) else None
    for layout, group in copies.items():
        arrays = [np.concatenate(parts) for parts in zip(*(c.arrays for c in group), strict=True)]
        rows = slice(start, start + len(arrays[0]))
        indices = schema_merging.get_column_indices(
            remove_categorical_columns(layout.schema), numeric
        )
        for values, (count, dtype, epsilon) in zip(arrays, layout.blocks, strict=False):
            columns, indices = indices[:count], indices[count:]
            floats[rows, columns], epsilons[columns] = values, epsilons[columns].clip(epsilon)
            if dtype.kind in "iu":
                integers[rows, columns] = values.view(np.int64)
                is_unsigned[columns] |= dtype.kind == "u"
            else:
                is_integer[columns] = False
        if layout.has_weights and weights is not None:
            weights[rows, 0] = arrays[-1]
        start = rows.stop
    is_integer[is_unsigned] &= (floats[:, is_unsigned] >= 0).all(axis=0)
    storage, storage_index = (
        (floats, integers, integers.view(np.uint64)),
        is_integer * (1 + is_unsigned),
    )

    def split_columns(first: int, last: int) -> tuple[ArrayColumns, ...]:
        """Return one block for each run of columns with the same dtype and epsilon."""
        changes = (np.diff(storage_index[first:last]) != 0) | (np.diff(epsilons[first:last]) != 0)
        return tuple(
            ArrayColumns(storage[storage_index[a]][:, a:b], None, epsilons[a])
            for a, b in pairwise([first, *(first + 1 + np.flatnonzero(changes)), last])
            if a < b
        )

    batches, missing_mask = [copy for group in copies.values() for copy in group], None
    if any(batch.missing_mask is not None for batch in batches):
        masks = [np.zeros(len(a[0]), bool) if mask is None else mask for a, mask, *_ in batches]
        missing_mask = np.concatenate(masks)
    x: list[ColumnBlock] = []
    first = last = 0
    for column in schema.columns or ():
        if column.levels is None:
            last += 1
        elif len(column.levels) > column.baseline:
            codes = _concatenate_levels(copies, column)
            x += [*split_columns(first, last), CodedColumns(codes, column.baseline)]
            first = last
    x += split_columns(first, numeric.n_variables)
    return Dataset(
        tuple(x) or (ArrayColumns(floats[:, :0]),),  # a block holds the row count
        split_columns(numeric.n_variables, width),
        None if weights is None else ArrayColumns(weights),
        schema,
        labels={
            name: _concatenate_labels([batch.labels[name] for batch in batches], name)
            for name in batches[0].labels
        },
        missing_mask=missing_mask,
    )


def _concatenate_levels(copies: dict[_Layout, list[_BatchCopy]], column: FrameColumn) -> LevelCodes:
    """Return the rows of `copies` as indices into the levels of `column`."""
    levels = column.levels or ()
    index_by_level, parts = {level: index for index, level in enumerate(levels)}, []
    for layout, group in copies.items():
        [local] = (c.levels or () for c in layout.schema.columns or () if c.name == column.name)
        indices = np.array([*map(index_by_level.__getitem__, local), -1], np.int32)
        parts += [indices[copy.levels[column.name]] for copy in group]
    return LevelCodes(np.concatenate(parts), len(levels))


def _concatenate_labels(parts: Sequence[Labels], argument_name: str) -> Labels:
    keys, indices = align_keys([part.keys for part in parts], argument_name)
    codes = [np.append(index, -1)[part.codes] for index, part in zip(indices, parts, strict=True)]
    return Labels(keys, np.concatenate(codes))
