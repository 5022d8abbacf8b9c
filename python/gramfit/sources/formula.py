"""Resolving a formula against the columns of a source, before any entry point reads its rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import length_hint
from typing import Any

from gramfit.core.options import FitOptions
from gramfit.inputs.frames import wrap_frame
from gramfit.inputs.lazy import is_arrow_source, is_lazy_frame, is_lazy_source
from gramfit.inputs.libraries import is_instance
from gramfit.inputs.roles import ColumnRoles, is_formula_text
from gramfit.sources.errors import ReplayError
from gramfit.sources.protocol import DataSource
from gramfit.sources.selection import is_replayable, read_batches, select_source
lazy from gramfit.inputs.effects import list_effects, make_effect_labels
lazy from gramfit.inputs.formula.parser import parse_formula
lazy from gramfit.inputs.formula.terms import Formula
lazy from gramfit.inputs.formula.training import ReduceBatches, train_transforms
lazy from gramfit.sources.arrow import get_arrow_schema
lazy from gramfit.sources.stream import StreamSource


def resolve_formula(
    X: Any,
    roles: ColumnRoles,
    options: FitOptions,
    *,
    allows_effects: bool = False,
    allows_instruments: bool = False,
) -> tuple[ColumnRoles, FitOptions]:
    """Return the roles and options that `roles.target` states if it is a formula, or the same.

    Stateful transforms are trained here, by passes over X.

    Raises:
        ValueError: If the formula is invalid, or has a part that the caller does not allow.
        TypeError: If X has no column names.
    """
    if not is_formula_text(roles.target):
        return roles, options
    if (names := _get_column_names(X)) is None:
        raise TypeError(
            f"y={roles.target!r} is a formula, so X must be a data frame or a dict of arrays, but "
            f"it is a {type(X).__name__}."
        )
    make_source = partial(select_source, X)
    return _bind_formula(names, make_source, roles, options, allows_effects, allows_instruments)


def resolve_batch_formula(
    batches: Iterable[Any], roles: ColumnRoles, options: FitOptions
) -> tuple[Iterable[Any], ColumnRoles, FitOptions]:
    """Do `resolve_formula` for an iterable, which is returned with its first batch restored."""
    if not is_formula_text(roles.target):
        return batches, roles, options
    names = _get_column_names(batches) if is_lazy_source(batches) else None
    if names is None:
        iterator, first_batches = iter(batches), []
        for batch in iterator:
            first_batches.append(batch)
            if (names := _get_column_names(batch)) != ():  # an empty frame may lack the columns
                break
        resumed = chain(iter(first_batches), iterator)
        batches = resumed if isinstance(batches, Iterator) else _ResumedIterable(batches, resumed)
    if not names:  # the source reports what is wrong with its batches
        return batches, roles, options

    def make_source(roles: ColumnRoles, options: FitOptions) -> DataSource:
        read = partial(read_batches, batches, roles.required_columns)
        return StreamSource(read, is_replayable(batches), roles, options)

    return batches, *_bind_formula(names, make_source, roles, options, True, True)


class _ResumedIterable:
    """Its first iteration is `resumed`, since `batches` may wrap a stream that cannot restart."""

    def __init__(self, batches: Iterable[Any], resumed: Iterator[Any]) -> None:
        self._batches, self._unused = batches, [resumed]

    def __length_hint__(self) -> int:
        return length_hint(self._batches)

    def __iter__(self) -> Iterator[Any]:
        is_replay, is_empty = not self._unused, True
        for batch in self._batches if is_replay else self._unused.pop():
            is_empty = False
            yield batch
        if is_replay and is_empty:
            raise ReplayError(
                "The batches can be read only once, but robust errors and the stateful transforms "
                "of a formula need another pass. Pass a list or another iterable that restarts."
            )


def _get_column_names(X: Any) -> tuple[str, ...] | None:
    if is_arrow_source(X):
        return tuple(get_arrow_schema(X).names)
    if is_lazy_frame(X):
        return tuple(X.collect_schema().names())
    if is_instance(X, "dask.dataframe", "DataFrame"):
        return tuple(map(str, X.columns))
    frame = None if is_instance(X, "dask.array", "Array") else wrap_frame(X)
    return None if frame is None else tuple(frame.names)


def _bind_formula(
    names: tuple[str, ...],
    make_source: Callable[[ColumnRoles, FitOptions], DataSource],
    roles: ColumnRoles,
    options: FitOptions,
    allows_effects: bool,
    allows_instruments: bool,
) -> tuple[ColumnRoles, FitOptions]:
    if roles.target in names:
        return roles, options
    # An absorbed column or a key of the groups would be a redundant term.
    keys = (value for value in roles.extra.values() if isinstance(value, str))
    effects = list_effects(roles.label_names)
    formula = parse_formula(roles.target, names, frozenset(chain(keys, *effects)))
    if formula.effects and not allows_effects:
        raise ValueError(
            "This function cannot absorb the effects after `|`. Write them as terms, such as "
            "C(firm), or use gramfit.fit."
        )
    if formula.has_instruments and not allows_instruments:
        raise ValueError("This function does not take [endogenous ~ instruments]. Use gramfit.fit.")
    if not (formula.terms or options.intercept or formula.effects or effects):
        raise ValueError(f"With intercept=False, the formula {formula.text!r} has no terms.")
    if formula.effects:
        if effects:
            raise ValueError("Pass the effects after `|` in the formula or as absorb=, not both.")
        roles = replace(roles, labels={**roles.labels, **make_effect_labels(list(formula.effects))})
    if options.intercept and not formula.has_intercept:
        options = replace(options, intercept=False)

    def read_complete_rows(arguments: Formula) -> ReduceBatches:
        complete_rows = FitOptions(missing="drop", threads=options.threads)
        source = make_source(replace(roles, formula=arguments), complete_rows)
        if not source.is_replayable:
            raise ValueError(
                f"{formula.untrained_transforms[0].text} needs a pass over the rows before the "
                "fit, but this source can be read only once. Pass a list or another iterable "
                "that can be read again, or state the constants, as in I(x - 10), "
                "poly(x, 2, raw=True) or bs(x, knots=[5], lower_bound=0, upper_bound=10)."
            )
        return source.reduce_batches

    if formula.untrained_transforms:
        formula = train_transforms(formula, read_complete_rows)
    return replace(roles, formula=formula), options
