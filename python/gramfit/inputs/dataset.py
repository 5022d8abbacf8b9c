"""Validated rows that can be read many times, in place or a block at a time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.errors import InvalidValueError
from gramfit.core.row_block import RowBlock
from gramfit.core.types import BoolArray, Float64Array
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.schema import FrameColumn, Schema
from gramfit.inputs.sparse import SparseColumns

BLOCK_VALUES = 1 << 21  # 16 MB of converted values at a time
_MAX_LISTED_COLUMN_COUNT = 12


class Labels(NamedTuple):
    """Row i has the label keys[codes[i]], or none where its code is -1. Keys may be unused."""

    keys: NDArray[Any]
    codes: NDArray[np.signedinteger]
    declared: bool = False  # the order of the keys is that of a categorical type


@dataclass(frozen=True, eq=False)
class Dataset:
    """The columns of one table or batch, by role. Dropped rows stay, and are read with weight 0."""

    x: tuple[ColumnBlock, ...]
    y: tuple[ColumnBlock, ...]  # empty for prediction
    weights: ColumnBlock | None
    schema: Schema
    drop_missing: bool = False
    labels: Mapping[str, Labels] = field(default_factory=dict)  # by argument, such as "clusters"
    missing_mask: BoolArray | None = None  # the dropped rows
    empty_mask: BoolArray | None = None  # the rows with no cell filled in; always dropped
    extra: Mapping[str, Any] = field(default_factory=dict)  # see `ColumnRoles.extra`

    @property
    def column_blocks(self) -> tuple[ColumnBlock, ...]:
        return self.x + self.y + (() if self.weights is None else (self.weights,))

    @property
    def n_rows(self) -> int:
        return self.column_blocks[0].shape[0]

    @property
    def in_place(self) -> bool:
        """Whether all the rows make one RowBlock without a copy of X."""
        return all(block.in_place for block in self.column_blocks)

    @cached_property
    def storage_epsilon(self) -> Float64Array:
        """The machine epsilon of each column of X; 0 for an exact type."""
        return np.repeat([b.storage_epsilon for b in self.x], [b.shape[1] for b in self.x])

    @cached_property
    def active_mask(self) -> BoolArray | None:
        """The rows that are neither dropped nor of weight 0. None stands for all."""
        return compute_active_mask(self.missing_mask, self.weights)

    @property
    def active_row_count(self) -> int:
        """The number of rows that are neither dropped nor of weight 0."""
        return self.n_rows if self.active_mask is None else int(np.count_nonzero(self.active_mask))

    @property
    def dropped_row_count(self) -> int:
        """The number of rows that are left out for missing values."""
        return 0 if self.missing_mask is None else int(np.count_nonzero(self.missing_mask))

    def split_rows(self, values: int = BLOCK_VALUES) -> list[slice]:
        """Return slices of the rows with about this many `values`, each within one chunk."""
        blocks = self.column_blocks
        step = max(1, values // max(1, sum(block.shape[1] for block in blocks)))
        offsets = next((block.chunk_offsets for block in blocks if block.chunk_offsets), (0,))
        return [
            slice(start, min(start + step, stop))
            for first, stop in pairwise((*offsets, self.n_rows))
            for start in range(first, stop, step)
        ]

    def remove_coded_columns(self) -> Dataset:
        """Return the dataset with only the blocks of X that are not CodedColumns."""
        return replace(self, x=tuple(b for b in self.x if not isinstance(b, CodedColumns)))

    def iterate_blocks(self) -> Iterator[tuple[slice, RowBlock]]:
        """Yield all the rows, in as few blocks as bounded memory allows."""
        for rows in [slice(0, self.n_rows)] if self.in_place else self.split_rows():
            yield rows, self.read_block(rows)

    def read_block(self, rows: slice) -> RowBlock:
        """Return `rows`. A missing value is NaN, unless its row is dropped."""
        dropped = None if self.missing_mask is None else self.missing_mask[rows]
        parts = []
        for block in self.column_blocks:
            values, mask = block.read(rows)
            if mask is not None and not self.drop_missing:
                mask = mask if dropped is None else mask & ~dropped[:, None]
                values = np.where(mask, np.nan, values) if mask.any() else values
            parts.append(values)
        weights = None if self.weights is None else parts.pop()[:, 0]
        if dropped is not None and dropped.any():
            weights = np.where(dropped, 0.0, 1.0 if weights is None else weights)
        return RowBlock(tuple(parts[: len(self.x)]), tuple(parts[len(self.x) :]), weights)

    def read_weights(self, rows: slice) -> NDArray[Any] | None:
        """Return the weights of `read_block(rows)`, without reading X or y."""
        if self.weights is not None:
            return replace(self, x=(), y=()).read_block(rows).weights
        return None if self.missing_mask is None else 1.0 - self.missing_mask[rows]

    def sample_rows(self, stride: int) -> Dataset:
        """Return every `stride`-th row, without labels."""
        return self.select_rows(slice(None, None, stride))

    def select_rows(self, rows: Any) -> Dataset:
        """Return `rows` as arrays and codes, without labels.

        `rows` is a slice. On a result of this method it may also be an index array.
        """
        selected: dict[int, ArrayColumns] = {}  # by id: several blocks may share a multiplier

        def select_array(block: ColumnBlock) -> ArrayColumns:
            if id(block) not in selected:
                selected[id(block)] = ArrayColumns(*block.read(rows), block.storage_epsilon)
            return selected[id(block)]

        def select_block(block: ColumnBlock) -> ColumnBlock:
            if not isinstance(block, CodedColumns):
                return select_array(block)
            multiplier = None if block.multiplier is None else select_array(block.multiplier)
            return CodedColumns(block.level_codes.select_rows(rows), block.has_baseline, multiplier)

        weights = None if self.weights is None else select_block(self.weights)
        missing_mask = None if self.missing_mask is None else self.missing_mask[rows]
        x, y = tuple(map(select_block, self.x)), tuple(map(select_block, self.y))
        return Dataset(x, y, weights, self.schema, self.drop_missing, missing_mask=missing_mask)

    def validate(self) -> None:
        """Raise an InvalidValueError for the first value that cannot be used, if there is one."""
        if any(isinstance(block, CodedColumns) for block in self.x):
            return self._remove_dummies().validate()
        if self.x and all(
            isinstance(b, SparseColumns) and np.isfinite(b.matrix.data).all() for b in self.x
        ):
            return replace(self, x=()).validate() if self.y else None
        for rows in self.split_rows():
            block = self.read_block(rows)
            if block.weights is not None:
                for row in np.flatnonzero(~np.isfinite(block.weights) | (block.weights < 0))[:1]:
                    raise self._make_error("weights", block.weights[row], rows.start + row, 0)
            for argument, parts in (("X", block.x), ("y", block.y)):
                if not parts:
                    continue
                is_invalid = np.hstack([~np.isfinite(part) for part in parts])
                is_invalid &= True if block.weights is None else block.weights[:, None] > 0
                if is_invalid.any():
                    row, column = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
                    value = np.hstack([part[row] for part in parts])[column]
                    raise self._make_error(argument, value, rows.start + row, int(column))
        return None

    def describe_empty(self) -> str:
        """Return the message for a dataset with no active row."""
        if not self.n_rows:
            return "X has no rows."
        if self.missing_mask is not None:
            return "No rows are left: each one has a missing value or a weight of zero."
        return "All weights are zero. At least one must be positive."

    def describe_missing_counts(self, label_counts: Mapping[str, int]) -> str:
        """Return a sentence with the missing values of each numeric column, and `label_counts`."""
        counts: Counter[str] = Counter()
        for rows in self.split_rows():
            block = self.read_block(rows)
            active = slice(None) if self.active_mask is None else self.active_mask[rows]
            weights = () if block.weights is None else (block.weights[:, None],)
            for argument, parts in (("X", block.x), ("y", block.y), ("weights", weights)):
                totals = [total for part in parts for total in np.isnan(part[active]).sum(axis=0)]
                for index in np.flatnonzero(totals).tolist():
                    name = self._get_column_name(argument, index)
                    key = f"{argument}[:, {name}]" if isinstance(name, int) else repr(name)
                    counts[argument if name is None else key] += int(totals[index])
        counts += Counter(label_counts)
        items = [f"{count:,} in {key}" for key, count in counts.most_common()]
        if len(items) > _MAX_LISTED_COLUMN_COUNT:
            items[_MAX_LISTED_COLUMN_COUNT:] = [f"and more in {len(items):,} columns in all"]
        return f"Missing values in these {self.n_rows:,} rows: {', '.join(items)}."

    def _remove_dummies(self) -> Dataset:
        """Return the numeric columns and multipliers, with their names. A dummy is valid."""
        blocks, indices, start = [], list[int](), 0
        for block in self.x:
            numeric = block.multiplier if isinstance(block, CodedColumns) else block
            if numeric is not None:
                blocks.append(numeric)
                indices += range(start, start + numeric.shape[1])
            start += block.shape[1]
        columns = tuple(FrameColumn(self.schema.variables[index]) for index in indices)
        x = tuple(blocks) or (ArrayColumns(np.empty((self.n_rows, 0))),)
        return replace(self, x=x, schema=replace(self.schema, columns=columns))

    def _make_error(self, argument: str, value: float, row: Any, column: int) -> InvalidValueError:
        if np.isfinite(value):
            problem = f"{argument} has a negative value"
            return InvalidValueError(problem, f"It is {value}.", argument, int(row))
        details = self.describe_missing_counts({}) if np.isnan(value) else ""
        name = self._get_column_name(argument, column)
        return make_nonfinite_error(argument, value, row, name, details)

    def _get_column_name(self, argument: str, index: int) -> str | int | None:
        schema = self.schema
        if argument == "X" and schema.columns is not None:
            return [column.name for column in schema.columns for _ in column.variables][index]
        if argument == "y" and schema.targets is not None:
            return schema.targets[index]
        return index if argument == "X" or (argument == "y" and not schema.single_target) else None


def compute_active_mask(
    missing_mask: BoolArray | None, weights: ColumnBlock | None
) -> BoolArray | None:
    """Return the rows that are neither dropped nor of weight 0. None stands for all."""
    active_mask = None if missing_mask is None else ~missing_mask
    if weights is not None:
        values, mask = weights.read(slice(None))
        # A row with an invalid weight is active, so that validation reports it.
        is_nonzero = (values != 0 if mask is None else (values != 0) | mask)[:, 0]
        active_mask = is_nonzero if active_mask is None else active_mask & is_nonzero
    return None if active_mask is None or active_mask.all() else active_mask


def make_nonfinite_error(
    argument: str, value: float, row: int, column: str | int | None = None, details: str = ""
) -> InvalidValueError:
    """Return the error for a cell of `argument` whose `value` is NaN or infinite."""
    if np.isnan(value):
        problem, remedy = "NaN or a missing value", 'Pass missing="drop" to leave such rows out.'
    else:
        problem, remedy = "infinity", "Only finite values can be used."
    remedy = f"{remedy} {details}".rstrip()
    return InvalidValueError(f"{argument} has {problem}", remedy, argument, int(row), column)
