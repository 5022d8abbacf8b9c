"""From in-memory input of any kind to a Dataset."""

import numbers
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.options import FitOptions, check_choice
from gramfit.core.threads import split_range
from gramfit.core.types import BoolArray
from gramfit.inputs.arrays import read_array
from gramfit.inputs.baselines import Baselines
from gramfit.inputs.categorical import UNSEEN_CHOICES, replace_unseen_labels
from gramfit.inputs.column_block import ColumnBlock
from gramfit.inputs.dataset import (
    BLOCK_VALUES,
    Dataset,
    Labels,
    compute_active_mask,
    make_nonfinite_error,
)
from gramfit.inputs.encoder import Encoder
from gramfit.inputs.frames import wrap_frame, wrap_series
from gramfit.inputs.frames.mapping import is_records
from gramfit.inputs.frames.pandas import check_indexes, convert_row_to_frame
from gramfit.inputs.frames.protocol import Frame
from gramfit.inputs.labels import read_labels
from gramfit.inputs.levels import check_distinct_variables
from gramfit.inputs.libraries import is_instance
from gramfit.inputs.numeric import read_numeric_columns
from gramfit.inputs.regressors import Regressors, read_regressors
from gramfit.inputs.roles import ColumnRoles, is_formula_text
from gramfit.inputs.schema import Schema, check_distinct, format_list
from gramfit.kernels import Backend
lazy from gramfit.inputs.effects import list_effects
lazy from gramfit.inputs.formula.regressors import FormulaRegressors, wrap_formula_input


class _NumericInput(NamedTuple):
    """y or the weights."""

    blocks: tuple[ColumnBlock, ...] = ()
    names: tuple[str, ...] | None = None
    is_vector: bool = True

    @property
    def column_count(self) -> int:
        return sum(block.shape[1] for block in self.blocks)


class _RoleColumns(NamedTuple):
    """The columns of a `ColumnRoles`, once they are read."""

    target: _NumericInput = _NumericInput()
    weights: _NumericInput = _NumericInput()  # it has a name only if it is a column of X
    labels: Mapping[str, Labels] = {}
    extra: Mapping[str, Any] = {}
    find_empty_rows: Callable[[], BoolArray | None] = lambda: None
    unseen_mask: BoolArray | None = None  # rows that a prediction drops
    label_columns: tuple[str, ...] = ()  # the columns of X among `labels`


def read_model_dataset(
    X: Any,
    roles: ColumnRoles,
    options: FitOptions,
    *,
    all_levels: bool = False,
    backend: Backend | None = None,
) -> Dataset:
    """Call `read_dataset` with the missing values and the baseline levels that `options` imply."""
    return read_dataset(
        X,
        roles,
        missing=options.missing,
        baselines=Baselines.from_options(options),
        all_levels=all_levels,
        encoder=Encoder.create(backend, options.threads),
    )


def read_dataset(
    X: Any,
    roles: ColumnRoles,
    *,
    missing: str = "raise",
    baselines: Baselines = Baselines.ALL,
    all_levels: bool = False,
    schema: Schema | None = None,
    encoder: Encoder | None = None,
) -> Dataset:
    """Check the shapes and types of the input. Numbers are checked by the pass that reads them.

    Args:
        X: An array, a sparse matrix, a series or a data frame.
        roles: The other inputs, each as column names of X or as values.
        missing: "raise" or "drop".
        baselines: Which categorical columns have no dummy for their first level.
        all_levels: For one batch of many: no baselines, and `check_levels` is left to the caller.
        schema: Read the columns and levels of this earlier schema, and no others.
        encoder: The default is that of the default backend, on one thread.
    """
    encoder = encoder or Encoder.create()
    frame, arguments = wrap_frame(X), roles.arguments
    check_indexes({"X": X, **arguments})
    formula = roles.formula if schema is None else schema.formula
    if has_targets := formula is not None and formula.is_named_by(roles.target):
        del arguments["y"]
    names = {key: _resolve_names(value, key, frame) for key, value in arguments.items()}
    if formula is None:
        regressors = read_regressors(X, frame, schema, encoder, set().union(*names.values()))
    else:
        frame = wrap_formula_input(X, frame, formula)
        regressors = FormulaRegressors(frame, formula, schema, has_targets, encoder)
    columns = _read_role_columns(roles, frame, names, regressors, schema, encoder)
    dataset = _build_dataset(regressors, columns, missing, schema, baselines, all_levels)
    allows_no_columns = (all_levels and regressors.labels) or (formula and not formula.terms)
    is_empty = not dataset.schema.n_variables and dataset.n_rows
    if is_empty and not allows_no_columns and not list_effects(roles.label_names):
        raise ValueError(_describe_no_columns(dataset))
    return dataset


def read_prediction_dataset(
    X: Any,
    schema: Schema | None,
    missing: str = "raise",
    unseen: str = "raise",
    encoder: Encoder | None = None,
) -> Dataset:
    """Return X alone: with the columns and levels of `schema`, or with its own if that is None.

    With unseen="nan", the rows with an unseen level are dropped.
    """
    check_choice("unseen", unseen, UNSEEN_CHOICES)
    encoder = encoder or Encoder.create()
    if schema is None:
        regressors = read_regressors(X, wrap_frame(X), None, encoder)
        return _build_dataset(regressors, _RoleColumns(), missing, None, Baselines.ALL, False)
    X = convert_single_row(X, schema)
    frame = wrap_frame(X)
    if isinstance(X, dict):
        check_indexes({"X": X})
    if schema.formula is not None:
        frame = wrap_formula_input(X, frame, schema.formula)
        regressors = FormulaRegressors(frame, schema.formula, schema, False, encoder)
    elif isinstance(X, dict) or is_records(X):  # the order of keys means nothing
        regressors = read_regressors(X, frame, replace(schema, columns=schema.factors), encoder)
    else:
        regressors = read_regressors(X, frame, schema, encoder)
    for column in schema.factors if unseen == "baseline" and regressors.labels else ():
        if (labels := regressors.labels.get(column.name)) is not None:
            regressors.labels[column.name] = replace_unseen_labels(labels, column)
    unseen_mask = regressors.find_unseen_rows(schema) if unseen == "nan" else None
    columns = _RoleColumns(unseen_mask=unseen_mask)
    return _build_dataset(regressors, columns, missing, schema, Baselines.ALL, False)


def convert_single_row(X: Any, schema: Schema) -> Any:
    """Return a scalar, or a pandas Series indexed by column names, as one row; or else X."""
    is_scalar = isinstance(X, numbers.Number | str | np.generic)
    if not is_scalar and not (type(X) is np.ndarray and X.ndim == 0):
        return convert_row_to_frame(X, schema.input_names) if schema.columns else X
    names = schema.variables if schema.columns is None else schema.input_names
    if len(names) > 1:
        raise ValueError(
            f"X is the single value {X!r}, but the fit has the columns {format_list(names)}. For "
            "one row, pass a dict with a value for each."
        )
    return {(*names, "x")[0]: X}


def _read_role_columns(
    roles: ColumnRoles,
    frame: Frame | None,
    names: Mapping[str, list[str]],
    regressors: Regressors,
    schema: Schema | None,
    encoder: Encoder,
) -> _RoleColumns:
    """Read the inputs other than X. `names` has the columns of `frame` that each one names."""
    if targets := regressors.targets:
        target = _NumericInput(tuple(targets.values()), tuple(targets), len(targets) == 1)
    else:
        target = _read_numeric_input(roles.target, "y", frame, names["y"], schema)
    if not (count := target.column_count):
        raise ValueError("y has no columns.")
    if schema is not None and count != schema.n_targets:
        raise ValueError(f"y has {count} columns, but it had {schema.n_targets} before.")
    lengths, weights = {"y": target.blocks[0].shape[0]}, _NumericInput()
    if roles.weights is not None:
        weights = _read_numeric_input(roles.weights, "weights", frame, names["weights"], None)
        if (count := weights.column_count) != 1:
            raise ValueError(f"weights must have one value per row, not {count} columns.")
        weights = weights._replace(names=tuple(names["weights"]))
        lengths["weights"] = weights.blocks[0].shape[0]
    extra = {
        key: value for key, value in (*roles.labels.items(), *roles.extra.items()) if key in names
    }
    named = {key: frame.get_native(names[key][0]) for key in extra if frame and names[key]}
    extra |= named
    lengths |= {key: len(value) for key, value in extra.items() if isinstance(value, Sized)}
    labels, labels_by_source = {}, dict[str | int, Labels]()
    for key in roles.label_names:  # a column with several roles is encoded once
        values = extra.pop(key)
        source = names[key][0] if key in named else id(roles.labels[key])
        if source not in labels_by_source:
            labels_by_source[source] = read_labels(values, key, encoder)
        labels[key] = labels_by_source[source]
    for key, length in lengths.items():
        if length != regressors.n_rows:
            raise ValueError(f"X has {regressors.n_rows} rows, but {key} has {length}.")
    blocks = [*target.blocks, *(weights.blocks if weights.names else ())]
    codes = [labels[key].codes for key in named if key in labels]
    other_columns = {key: values for key, values in named.items() if key not in labels}
    find_empty_rows = partial(_find_empty_rows, regressors, blocks, codes, other_columns)
    label_columns = tuple(source for source in labels_by_source if isinstance(source, str))
    return _RoleColumns(target, weights, labels, extra, find_empty_rows, None, label_columns)


def _build_dataset(
    regressors: Regressors,
    role_columns: _RoleColumns,
    missing: str,
    schema: Schema | None,
    baselines: Baselines,
    all_levels: bool,
) -> Dataset:
    """Find the active rows, then the levels that they have."""
    target, weights, labels, extra, find_empty_rows, unseen_mask, label_columns = role_columns
    y, target_names, is_vector = target
    weight_block, drops = next(iter(weights.blocks), None), missing == "drop"
    missing_mask, active_mask = unseen_mask, None
    if drops:
        missing_mask = np.zeros(regressors.n_rows, bool) if unseen_mask is None else unseen_mask
        for block in (*regressors.numeric_blocks, *y, *weights.blocks):
            missing_mask |= block.compute_missing_mask()
        for _, codes, _ in (*regressors.labels.values(), *labels.values()):
            missing_mask |= codes < 0
        empty_mask = find_empty_rows() if missing_mask.any() else None
    elif (empty_mask := find_empty_rows()) is not None:
        missing_mask = empty_mask
    if regressors.labels or labels or regressors.checks_active_rows:
        active_mask = compute_active_mask(missing_mask, weight_block)
    if schema is None:
        n_targets = target.column_count or 1
        parts = n_targets, is_vector, None, target_names, next(iter(weights.names or ()), None)
        base = Schema(0, *parts, auxiliary_columns=label_columns)
        schema = regressors.infer_schema(base, active_mask, baselines, all_levels)
        if regressors.labels or schema.formula:
            check_distinct_variables(schema)
    x = regressors.make_blocks(schema, active_mask)
    dataset = Dataset(x, y, weight_block, schema, drops, labels, missing_mask, empty_mask, extra)
    if not drops:
        _check_missing_labels(dataset, regressors.labels, active_mask)
    return dataset


def _check_missing_labels(
    dataset: Dataset, categorical: Mapping[str, Labels], active_mask: BoolArray | None
) -> None:
    """Raise an InvalidValueError if an active row lacks a level or a label."""
    columns: list[tuple[str, str | None, Labels]] = [("X", *item) for item in categorical.items()]
    columns += [(argument, None, labels) for argument, labels in dataset.labels.items()]
    counts, first_cell = {}, None
    for argument, name, (_, codes, _) in columns:
        if codes.min(initial=0) < 0:
            rows = np.flatnonzero(codes < 0 if active_mask is None else (codes < 0) & active_mask)
            if len(rows):
                counts[argument if name is None else repr(name)] = len(rows)
                first_cell = first_cell or (argument, np.nan, rows[0], name)
    if first_cell:
        raise make_nonfinite_error(*first_cell, dataset.describe_missing_counts(counts))


def _find_empty_rows(
    regressors: Regressors,
    other_blocks: Sequence[ColumnBlock],
    other_codes: Sequence[NDArray[np.signedinteger]],
    other_columns: Mapping[str, Any],
) -> BoolArray | None:
    """Return the rows in which every cell is missing, or None if there is no such row."""
    blocks = [*other_blocks, *regressors.numeric_blocks]
    all_codes = [*(labels.codes for labels in regressors.labels.values()), *other_codes]
    if (
        not regressors.is_table
        or any(block.in_place and not block.storage_epsilon for block in blocks)  # integers
        or any(codes.min(initial=0) >= 0 for codes in all_codes[:1])
    ):
        return None
    empty_mask = blocks[0].compute_missing_mask()
    if not empty_mask.any():
        return None
    empty_mask = empty_mask.copy()  # it may be the library's own mask
    for codes in all_codes:
        empty_mask &= codes < 0
    for block in blocks:
        for rows in split_range(regressors.n_rows, max(1, BLOCK_VALUES // max(1, block.shape[1]))):
            if len(indices := np.flatnonzero(empty_mask[rows])):
                values, mask = block.read(rows)
                is_missing = np.isnan(values[indices]) | (mask is not None and mask[indices])
                empty_mask[rows][indices] = is_missing.all(axis=1)
    for argument, values in other_columns.items() if empty_mask.any() else ():
        empty_mask &= read_labels(values, argument).codes < 0
    return empty_mask if empty_mask.any() else None


def _resolve_names(value: Any, argument: str, frame: Frame | None) -> list[str]:
    """Return the columns of `frame` that `value` names: none if it holds values itself."""
    if frame is None:
        if isinstance(value, str):
            keyword = argument.partition("=")[0]  # the key of an effect includes its name
            raise TypeError(f"{keyword}={value!r} names a column, but X is not a data frame.")
        return []
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OU":
        return []
    names = []
    if isinstance(value, str | int | np.integer) or (type(value) is tuple and value in frame.keys):
        names = [str(value)]
    elif argument != "y" and _is_name_list(value, frame):
        raise ValueError(
            f"{argument} takes one column name, or a value for each row, but {format_list(value)} "
            f"{'are several columns' if len(value) > 1 else 'is in a list'}. "
            + ("Combine them into one column." if len(value) > 1 else "Pass the name alone.")
        )
    elif argument == "y" and (
        isinstance(value, list | tuple | np.ndarray) or is_instance(value, "pandas", "Index")
    ):
        names = _resolve_target_names(value, frame)
        check_distinct(names)
    if argument == "y" and is_formula_text(value) and value not in frame.position:
        raise ValueError(
            f"y={value!r} is not a column, and here a formula can only be that of the fit. "
            "Pass the text of that one, or the name of a target."
        )
    frame.require(names, f"for {argument}")
    return names


def _is_name_list(value: Any, frame: Frame) -> bool:
    if not isinstance(value, list | tuple) or len(value) in (0, frame.n_rows):
        return False
    return all(isinstance(name, str) and name in frame.position for name in value)


def _resolve_target_names(values: Any, frame: Frame) -> list[str]:
    if np.ndim(values[:1]) != 1 or len(values) > len(frame.names):
        return []
    names = [str(value) for value in values]
    are_known = len(values) != frame.n_rows and all(name in frame.position for name in names)
    return names if are_known or all(isinstance(value, str) for value in values) else []


def _read_numeric_input(
    value: Any, argument: str, frame: Frame | None, names: list[str], schema: Schema | None
) -> _NumericInput:
    """Read y or the weights: the columns `names` of `frame`, or else `value` itself."""
    is_vector = names == [str(value)] if names else False
    if not names:
        if (series := wrap_series(value)) is not None:
            blocks = read_numeric_columns([(series.name, series)], argument)
            return _NumericInput(tuple(blocks), (series.name,) if series.name else None)
        frame = wrap_frame(value)
    if frame is None:
        block, is_vector = read_array(value, argument)
        return _NumericInput((block,), None, is_vector)
    names = names or frame.names
    if len(names) > 1:
        check_distinct(names)
        if schema is not None and schema.targets is not None:
            frame.require(schema.targets, "for y")
            names = list(schema.targets) if len(names) == schema.n_targets else names
    blocks = read_numeric_columns(((name, frame.get_series(name)) for name in names), argument)
    return _NumericInput(tuple(blocks), tuple(names), is_vector)


def _describe_no_columns(dataset: Dataset) -> str:
    if not dataset.active_row_count:
        return dataset.describe_empty()
    if dataset.schema.columns:
        names = format_list([column.name for column in dataset.schema.columns])
        return f"X has no columns that vary: there is only one level in {names}."
    return "X has no columns."
