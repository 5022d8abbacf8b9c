"""A fast reader for the most common frame: numbers, text and categories, with no nulls.

It returns None for anything else. `read_dataset` then reads the frame, and reports its errors.
"""

from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.level_codes import LevelCodes
from gramfit.core.options import FitOptions
from gramfit.inputs.arrays import ArrayColumns
from gramfit.inputs.baselines import Baselines
from gramfit.inputs.categorical import infer_levels, match_levels
from gramfit.inputs.coded_columns import CodedColumns
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.dataset import BLOCK_VALUES, Dataset, Labels
from gramfit.inputs.encoder import Encoder
from gramfit.inputs.frames import wrap_library_frame, wrap_series
from gramfit.inputs.frames.pandas import check_indexes
from gramfit.inputs.frames.protocol import GENERATED_NAME, ColumnKind, Frame
from gramfit.inputs.labels import is_normalized
from gramfit.inputs.levels import check_distinct_variables
from gramfit.inputs.numeric import read_numeric_columns
from gramfit.inputs.schema import FrameColumn, Schema
from gramfit.kernels.compiled_protocol import DummyColumns, EncodedText

# With missing="drop", a missing value is likely. Up to here, little work is lost if there is one.
_MAX_SCANNED_VALUE_COUNT = 1 << 16


class PlainTable(NamedTuple):
    """One entry of `x` for each of `schema.columns`. Numbers are 1-D, and may be NaN."""

    x: list[NDArray[Any] | DummyColumns]
    y: NDArray[Any]
    weights: NDArray[Any] | None  # all positive
    schema: Schema
    categorical_count: int

    def to_dataset(self) -> Dataset:
        """Return a table with a categorical column, and so with no empty row, as a Dataset."""
        blocks: list[ColumnBlock] = []
        items = zip(self.schema.columns or (), self.x, strict=True)
        for is_numeric, group in groupby(items, lambda item: item[0].levels is None):
            run: list[tuple[FrameColumn, Any]] = list(group)
            if is_numeric:
                blocks += read_numeric_columns([(c.name, values) for c, values in run], "X")
            else:
                blocks += [
                    CodedColumns(LevelCodes(dummies.codes, dummies.level_count), column.baseline)
                    for column, dummies in run
                ]
        x = tuple(block for block in blocks if block.shape[1])
        weights = None if self.weights is None else ArrayColumns(self.weights[:, None])
        return Dataset(x, (ArrayColumns(self.y[:, None]),), weights, self.schema)


def read_plain_table(
    X: Any, y: Any, weights: Any, options: FitOptions, encoder: Encoder
) -> PlainTable | None:
    """Read all the columns in one compiled call. `y` and `weights` are names, series or arrays."""
    frame = wrap_library_frame(X)
    if frame is None or encoder.compiled is None or not frame.n_rows:
        return None
    value_count, drops = frame.n_rows * len(frame.names), options.missing == "drop"
    if drops and value_count > _MAX_SCANNED_VALUE_COUNT:
        return None
    series = None if type(y) is str else wrap_series(y)
    header = _read_header(
        tuple(frame.names),
        y if type(y) is str else None,
        weights if type(weights) is str else None,
        None if series is None else series.name,
    )
    if header is None:
        return None
    storages = frame.get_storages()
    roles = [
        storages[frame.position[value]] if type(value) is str else _get_storage(value)
        for value in ((y,) if weights is None else (y, weights))
    ]
    if roles[0] is None or roles[-1] is None:
        return None
    storages = [storages[index] for index in header.indices] + roles
    # Beyond this size, fixed costs do not matter, and columns are converted a block at a time.
    is_small = value_count <= BLOCK_VALUES
    x: list[Any] = encoder.compiled.read_columns(storages, is_small, is_small, encoder.threads)
    if drops and any(type(item) is np.ndarray and np.isnan(item).any() for item in x):
        return None
    x, vectors = x[: -len(roles)], x[-len(roles) :]
    for vector in vectors:
        if type(vector) is not np.ndarray or len(vector) != frame.n_rows:
            return None
    if weights is not None and not vectors[1].min() > 0:
        return None
    if type(y) is not str or weights is not None:
        check_indexes({"X": X, "y": y, "weights": weights})
    table = PlainTable(x, vectors[0], None if weights is None else vectors[1], header.schema, 0)
    indices = [index for index, item in enumerate(x) if type(item) is not np.ndarray]
    if not indices:
        return table
    baselines = Baselines.from_options(options)
    return _read_levels(table, indices, frame, baselines) if is_small else None


class _Header(NamedTuple):
    schema: Schema  # as if every column held numbers
    indices: tuple[int, ...]  # of the regressors in the frame


@lru_cache(maxsize=64)
def _read_header(
    names: tuple[str, ...], target: str | None, weight_column: str | None, series_name: str | None
) -> _Header | None:
    """Return None if `target` or `weight_column` is absent, or a name needs a check or a rule."""
    roles = {target, weight_column} - {None}
    indices = tuple(index for index, name in enumerate(names) if name not in roles)
    are_plain = len(set(names)) == len(names) and not any(map(GENERATED_NAME.fullmatch, names))
    if not indices or not are_plain or not roles <= set(names):
        return None
    columns = tuple(FrameColumn(names[index]) for index in indices)
    target = series_name if target is None else target
    targets = None if target is None else (target,)
    return _Header(Schema(len(columns), 1, True, columns, targets, weight_column), indices)


def _get_storage(values: Any) -> Any:
    if type(values) is np.ndarray:
        return values if values.ndim == 1 else None
    series = wrap_series(values)
    return None if series is None else series.get_storage()


def _read_levels(
    table: PlainTable, indices: list[int], frame: Frame, baselines: Baselines
) -> PlainTable | None:
    """Convert the entries of `table.x` at `indices`, EncodedText or None, to DummyColumns."""
    x: list[Any] = table.x
    schema = table.schema
    columns, variable_count = list(schema.columns or ()), len(x) - len(indices)
    for position, index in enumerate(indices):
        name = columns[index].name
        categorical = _read_text(x[index], name) if x[index] else _read_categories(frame, name)
        if categorical is None:
            return None
        column, codes = categorical
        has_baseline, level_count = baselines.includes(position), len(column.levels or ())
        columns[index] = column if has_baseline else column._replace(baseline=False)
        x[index] = DummyColumns(codes, has_baseline, level_count)
        variable_count += level_count - has_baseline
    schema = Schema(variable_count, 1, True, tuple(columns), schema.targets, schema.weight_column)
    check_distinct_variables(schema)
    return PlainTable(x, table.y, table.weights, schema, len(indices)) if variable_count else None


def _read_text(encoded: EncodedText, name: str) -> tuple[FrameColumn, NDArray[np.int32]] | None:
    keys, codes, null_count = encoded
    if null_count or not is_normalized(keys.tolist()):
        return None
    return infer_levels(name, Labels(keys, codes), True, None, False), codes


def _read_categories(frame: Frame, name: str) -> tuple[FrameColumn, NDArray[np.int32]] | None:
    series = frame.get_series(name)
    labels = series.factorize() if series.kind is ColumnKind.CATEGORY else None
    if labels is None or labels.codes.min() < 0:
        return None
    column = infer_levels(name, labels, False, None, False)
    return column, match_levels(labels, column).decode().astype(np.int32)
