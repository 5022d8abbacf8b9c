"""The columns of X, before it is known which rows are active and so which levels get dummies."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from gramfit.core.types import BoolArray
from gramfit.inputs.arrays import ArrayColumns, read_array
from gramfit.inputs.baselines import Baselines
from gramfit.inputs.categorical import (
    CategoricalColumn,
    find_unseen_rows,
    infer_levels,
    mask_blank_labels,
    match_levels,
)
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.dataset import BLOCK_VALUES, Labels
from gramfit.inputs.encoder import Encoder
from gramfit.inputs.frames import wrap_series
from gramfit.inputs.frames.protocol import GENERATED_NAME, ColumnKind, Frame, Series
from gramfit.inputs.labels import encode_series
from gramfit.inputs.libraries import is_sparse
from gramfit.inputs.numeric import read_numeric_columns
from gramfit.inputs.schema import FrameColumn, Schema, check_distinct, format_list
lazy from gramfit.inputs.sparse import SparseColumns

CATEGORICAL_KINDS = (ColumnKind.TEXT, ColumnKind.CATEGORY)
_MIN_READ_FRACTION = 0.25


class Regressors(Protocol):
    """A source of X's columns: an array, the columns of a frame, or the terms of a formula."""

    n_rows: int
    is_table: bool  # whether a row with no cell filled in is an empty line and not an observation
    numeric_blocks: Sequence[ColumnBlock]
    labels: dict[str, Labels]  # of the categorical columns, by name
    targets: Mapping[str, ColumnBlock] = {}  # by name, if this source also determines y
    checks_active_rows: bool = False  # whether it needs the active rows even without labels

    def infer_schema(
        self, base: Schema, active_mask: BoolArray | None, baselines: Baselines, all_levels: bool
    ) -> Schema:
        """Return `base`, which describes y and the weights, with the columns of the active rows."""

    def make_blocks(self, schema: Schema, active_mask: BoolArray | None) -> tuple[ColumnBlock, ...]:
        """Return `Dataset.x` for the columns and levels of `schema`."""

    def find_unseen_rows(self, schema: Schema) -> BoolArray:
        """Return the rows with a label that `schema` has no coefficient for."""
        unseen_mask = np.zeros(self.n_rows, bool)
        for column in schema.factors if self.labels else ():
            if column.name in self.labels:
                mask = find_unseen_rows(match_levels(self.labels[column.name], column), None)
                unseen_mask |= False if mask is None else mask
        return unseen_mask


class ArrayRegressors(Regressors):
    """Numbers that are matched by position."""

    is_table = False

    def __init__(self, block: ColumnBlock) -> None:
        self.n_rows, self.numeric_blocks, self.labels = block.shape[0], (block,), {}

    def infer_schema(
        self, base: Schema, active_mask: BoolArray | None, baselines: Baselines, all_levels: bool
    ) -> Schema:
        return replace(base, n_variables=self.numeric_blocks[0].shape[1])

    def make_blocks(self, schema: Schema, active_mask: BoolArray | None) -> tuple[ColumnBlock, ...]:
        return tuple(self.numeric_blocks)


class FrameRegressors(Regressors):
    """Columns of a frame. `columns` say which are categorical if `is_typed`; else dtypes do."""

    is_table = True

    def __init__(
        self, frame: Frame, columns: Sequence[FrameColumn], is_typed: bool, encoder: Encoder
    ) -> None:
        self.n_rows, self.labels, self._columns = frame.n_rows, {}, columns
        self._text_names: set[str] = set()
        self._parts: list[ColumnBlock | str] = []  # a name stands for a categorical column

        def is_categorical(item: tuple[FrameColumn, Any]) -> bool:
            column, values = item
            if is_typed or type(values) is np.ndarray:
                return column.levels is not None
            return values.kind in CATEGORICAL_KINDS

        # Exporting every column pays only if most of them are read.
        is_exported = _MIN_READ_FRACTION * len(frame.names) <= len(columns)
        vectors = frame.read_vectors(encoder) if is_exported else [None] * len(frame.names)
        items: list[tuple[FrameColumn, Any]] = []
        for column in columns:
            index = frame.position[column.name]
            vector = vectors[index] if column.levels is None else None
            items.append((column, frame.wrap_column(index) if vector is None else vector))
        for has_levels, run in groupby(items, is_categorical):
            if not has_levels:
                self._parts += read_numeric_columns(((c.name, values) for c, values in run), "X")
                continue
            for column, series in run:
                subject = f"Column {column.name!r}"
                labels = encode_series(series, subject, normalizes=not is_typed, encoder=encoder)
                self.labels[column.name] = mask_blank_labels(labels, column) if is_typed else labels
                self._parts.append(column.name)
                if series.kind is ColumnKind.TEXT:
                    self._text_names.add(column.name)
        self.numeric_blocks = [part for part in self._parts if not isinstance(part, str)]

    def infer_schema(
        self, base: Schema, active_mask: BoolArray | None, baselines: Baselines, all_levels: bool
    ) -> Schema:
        if not self.labels:
            return base.with_factors(self._columns)
        columns = {column.name: column for column in self._columns}
        for index, (name, labels) in enumerate(self.labels.items()):
            column = infer_levels(name, labels, name in self._text_names, active_mask, all_levels)
            columns[name] = column._replace(baseline=baselines.includes(index) and not all_levels)
        return base.with_factors(columns.values())

    def make_blocks(self, schema: Schema, active_mask: BoolArray | None) -> tuple[ColumnBlock, ...]:
        categorical = {
            column.name: CategoricalColumn(self.labels[column.name], column, active_mask)
            for column in schema.columns or ()
            if column.levels is not None
        }
        blocks = [categorical[part] if isinstance(part, str) else part for part in self._parts]
        return finalize_blocks(blocks, self.n_rows)


def finalize_blocks(blocks: Sequence[ColumnBlock], n_rows: int) -> tuple[ColumnBlock, ...]:
    """Return `Dataset.x`. Codes stay; small numeric blocks are converted once for all passes."""
    if n_rows * sum(b.shape[1] for b in blocks if not isinstance(b, CodedColumns)) <= BLOCK_VALUES:
        blocks = [
            b
            if b.in_place or isinstance(b, CodedColumns)
            else ArrayColumns(*b.read(slice(None)), b.storage_epsilon)
            for b in blocks
        ]
    return tuple(b for b in blocks if b.shape[1]) or (ArrayColumns(np.empty((n_rows, 0))),)


def read_regressors(
    X: Any,
    frame: Frame | None,
    schema: Schema | None,
    encoder: Encoder,
    excluded: Collection[str] = (),
) -> Regressors:
    """Return the columns of `schema` from X, or without one all that are not `excluded`."""
    columns = None if schema is None else schema.columns
    series, is_vector = wrap_series(X) if frame is None else None, False
    if series is not None and (series.name or columns or series.kind in CATEGORICAL_KINDS):
        frame = Frame(
            [series.name or (columns[0].name if columns else "x0")], len(series), lambda _: series
        )
    regressors: Regressors
    if frame is not None and columns is not None:
        frame.require([column.name for column in columns], "by the fit")
        return FrameRegressors(frame, columns, True, encoder)
    if frame is not None:
        names = _select_names(frame, excluded)
        regressors = FrameRegressors(
            frame, list(map(FrameColumn, names)), schema is not None, encoder
        )
    elif series is not None:
        regressors, is_vector = ArrayRegressors(*read_numeric_columns([(None, series)], "X")), True
    elif is_sparse(X):
        regressors = ArrayRegressors(SparseColumns(X))
    else:
        block, is_vector = read_array(X, "X")
        regressors = ArrayRegressors(block)
    if schema is not None:
        _check_column_count(regressors, is_vector, schema)
    return regressors


def _select_names(frame: Frame, excluded: Collection[str]) -> list[str]:
    """Return the names of the regressors: no saved index, and no empty column without a header."""
    names = []
    for index, name in enumerate(frame.names):
        if name in excluded:
            continue
        match = GENERATED_NAME.fullmatch(name)
        if match is None:
            names.append(name)
        elif not match["index"]:
            _check_unnamed_column(frame.wrap_column(index), index, name)
    check_distinct(names)
    return names


def _check_unnamed_column(series: Series, index: int, name: str) -> None:
    """Raise a ValueError unless the column is empty, or is the first and has distinct integers."""
    keys, codes, _ = encode_series(series, f"Column {name!r}")
    cell_count = np.count_nonzero(codes >= 0)
    if keys.dtype.kind in "iuf":
        has_integers = (keys == np.rint(keys)).all()
    else:
        has_integers = all(str(key).isdecimal() for key in keys)
    if cell_count and not (index == 0 and has_integers and len(keys) == cell_count):
        raise ValueError(
            f"Column {index} of the frame, {name!r}, has no header. It is not empty, nor a saved "
            "index, which is a first column of distinct integers. Give it a name, or leave it "
            "out. If a title precedes the header in the file, skip those lines when reading it."
        )


def _check_column_count(regressors: Regressors, is_vector: bool, schema: Schema) -> None:
    count = sum(block.shape[1] for block in regressors.numeric_blocks)
    if count == schema.n_variables:
        return
    actual = f"X is 1-D with {regressors.n_rows} values" if is_vector else f"X has {count} columns"
    hint = " For one row, pass [row]." if is_vector else ""
    if schema.columns is not None:
        names = format_list([column.name for column in schema.columns])
        hint += f" A data frame with the columns {names} is matched by name."
    raise ValueError(f"{actual}, but the fit has {schema.n_variables} columns.{hint}")
