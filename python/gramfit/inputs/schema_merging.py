"""Merging the schemas of batches that were read separately.

Each batch has a dummy for every level, because the baseline depends on all the batches.
"""

import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gramfit.inputs.baselines import Baselines
from gramfit.inputs.categorical import search_levels
from gramfit.inputs.labels import sort_keys
from gramfit.inputs.levels import check_levels, check_text_levels
from gramfit.inputs.schema import FrameColumn, Level, Schema, check_distinct, format_list

# The first rows of a valid category may all differ, so the test for identifiers waits for the last
# batch. Above this many levels the moments would take gigabytes, so it uses the rows read so far.
_MAX_UNCHECKED_LEVELS = 2_000_000
_MAX_UNCHECKED_DENSE_LEVELS = 1500  # for moments whose size is the square of the levels


def check_same_columns(first: Schema, second: Schema) -> None:
    """Raise ValueError unless both have the same columns and targets, in any order."""
    if first.formula is not None or second.formula is not None:
        return _check_same_formula(first, second)
    if (first.columns is None) != (second.columns is None):
        raise ValueError(
            "Some rows have named columns and others come as an array, so the columns cannot be "
            "matched. Pass only data frames, or only arrays."
        )
    if first.columns is not None and second.columns is not None:
        _check_names("X", [c.name for c in first.columns], [c.name for c in second.columns])
    elif first.n_variables != second.n_variables:
        raise _make_mismatch_error(
            f"X has {second.n_variables} columns, but it had {first.n_variables}"
        )
    if first.targets is not None and second.targets is not None:
        _check_names("y", first.targets, second.targets)
    elif first.n_targets != second.n_targets:
        raise _make_mismatch_error(
            f"y has {second.n_targets} columns, but it had {first.n_targets}"
        )


def _check_same_formula(first: Schema, second: Schema) -> None:
    a, b = first.formula, second.formula
    if a is None or b is None or replace(a, states=()) != replace(b, states=()):
        texts = (repr(formula.text) if formula else "no formula" for formula in (a, b))
        raise _make_mismatch_error(f"the rows were read with {' and with '.join(texts)}")
    if differing := set(a.states) - set(b.states):
        raise ValueError(
            f"The two sets of rows gave {min(differing)[0]} different states, so their columns "
            "differ. State the constants, as in I(x - 10), or pass all the rows as one source."
        )


def _check_names(argument_name: str, first: Sequence[str], second: Sequence[str]) -> None:
    lost, gained = sorted(set(first) - set(second)), sorted(set(second) - set(first))
    changes = [f"{verb} {format_list(n)}" for verb, n in (("lacks", lost), ("gains", gained)) if n]
    if changes:
        raise _make_mismatch_error(f"{argument_name} {' and '.join(changes)}")


def _make_mismatch_error(change: str) -> ValueError:
    return ValueError(
        f"The columns differ: {change}. Only rows with the same columns can be added."
    )


def reorder_columns(schema: Schema, reference: Schema) -> Schema:
    """Return `schema` with its columns and targets in the order of `reference`."""
    check_same_columns(reference, schema)
    if schema.formula is not None:  # it determines the order
        return replace(schema, weight_column=reference.weight_column or schema.weight_column)
    named = {column.name: column for column in schema.columns or ()}
    columns = reference.columns and tuple(named[column.name] for column in reference.columns)
    targets = reference.targets or schema.targets
    return replace(
        schema,
        single_target=reference.single_target,
        columns=columns,
        targets=targets,
        weight_column=reference.weight_column or schema.weight_column,
    )


def merge_schemas(first: Schema, second: Schema) -> Schema:
    """Return the columns of `first`, with the levels of both."""
    if first == second:
        return first
    second = reorder_columns(second, first)
    if first.columns is None or second.columns is None:
        return second
    return second.with_factors(map(_merge_columns, first.factors, second.factors, strict=True))


def _merge_columns(first: FrameColumn, second: FrameColumn) -> FrameColumn:
    if first == second:
        return first
    if first.levels is None or second.levels is None:
        text = second if first.levels is None else first
        check_text_levels(text)
        raise ValueError(
            f"Column {first.name!r} holds numbers in some rows, and text or categories in others, "
            f"such as {format_list(text.levels or ())}. Give it the same type everywhere, for "
            "example where the data are read."
        )
    declared = _merge_level_orders(first.declared, second.declared)
    is_subset = search_levels(first.levels, second.levels) is not None
    added = set() if is_subset else set(second.levels).difference(first.levels)
    if not added and declared == first.declared:
        return first
    if declared:
        levels = tuple(filter(added.union(first.levels).__contains__, declared))
    else:
        # The earlier levels stay one sorted run, which the sort merges in linear time.
        levels = tuple(sort_keys((*first.levels, *added), f"Column {first.name!r}"))
    return first._replace(levels=levels, declared=declared)


def _merge_level_orders(
    first: tuple[Level, ...] | None, second: tuple[Level, ...] | None
) -> tuple[Level, ...] | None:
    """Return the declared order that contains the other, or () for sorted levels."""
    if first is None or second is None:
        return None
    if first == second:
        return first
    longer, shorter = (first, second) if len(first) >= len(second) else (second, first)
    return longer if shorter and set(shorter) <= set(longer) else ()


def check_level_growth(schema: Schema, n_rows: int, *, is_dense: bool = False) -> None:
    """Refuse an identifier before the moments of its dummies fill the memory."""
    max_count = _MAX_UNCHECKED_DENSE_LEVELS if is_dense else _MAX_UNCHECKED_LEVELS
    for column in schema.factors if schema.columns else ():
        if len(column.levels or ()) > max_count:
            check_levels(column, n_rows)


def get_column_indices(subset: Schema, schema: Schema) -> list[int]:
    """Return the index in [X y] of `schema` for each variable and then each target of `subset`."""
    variables, targets = list(range(subset.n_variables)), list(range(subset.n_targets))
    if subset.columns != schema.columns:
        index_of = {key: index for index, key in enumerate(_get_variable_keys(schema))}
        variables = [index_of[key] for key in _get_variable_keys(subset)]
    if subset.targets is not None and schema.targets is not None:
        targets = [schema.targets.index(name) for name in subset.targets]
    return [*variables, *(schema.n_variables + target for target in targets)]


def _get_variable_keys(schema: Schema) -> list[tuple[str, Level | None]]:
    return [
        (column.name, level)
        for column in (schema.factors if schema.columns is None else schema.columns)
        for level in ((None,) if column.levels is None else column.levels[column.baseline :])
    ]


def make_model_schema(
    schema: Schema, n_rows: int, baselines: Baselines, selection: Any = None
) -> Schema:
    """Return the schema that an in-memory fit would have, for the `selection` or all columns."""
    if selection is None and schema.columns is None:
        return schema
    if selection is not None:
        names = [term.name for term in schema.model_terms]
        schema = schema.select_terms(_resolve_selection(selection, names))
    for column in schema.factors:
        if column.levels is not None:
            check_levels(column, n_rows)
    schema = schema.with_baselines(baselines)
    if schema.factors and not schema.n_variables:
        listed = format_list([column.name for column in schema.factors])
        raise ValueError(f"X has no columns that vary: there is only one level in {listed}.")
    check_distinct(schema.variables)
    return schema


def _resolve_selection(selection: Any, names: list[str]) -> list[int]:
    index_of = {name: index for index, name in enumerate(names)}
    indices = []
    for entry in [selection] if np.isscalar(selection) else selection:
        if isinstance(entry, bool) or not isinstance(entry, str | numbers.Integral):
            raise TypeError(f"columns must hold names or positions, not {entry!r}.")
        if str(entry) in index_of:
            indices.append(index_of[str(entry)])
        elif not isinstance(entry, str) and -len(names) <= int(entry) < len(names):
            indices.append(int(entry) % len(names))
        else:
            raise ValueError(f"columns has {entry!r}, but the moments have {format_list(names)}.")
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(
            f"columns must list at least one column, and none twice, not {selection!r}."
        )
    return indices
