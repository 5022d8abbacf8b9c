"""The values of absorbed effects, and their contribution to predictions."""

from typing import Any

import numpy as np

from gramfit.core.effects import AbsorbedEffects
from gramfit.core.errors import InvalidValueError
from gramfit.core.types import BoolArray, Float64Array
from gramfit.inputs.dataset import Labels, make_nonfinite_error
from gramfit.inputs.effects import find_levels, list_effects, make_effect_labels
from gramfit.inputs.frames import wrap_frame
from gramfit.inputs.frames.pandas import convert_row_to_frame
from gramfit.inputs.labels import read_labels
from gramfit.inputs.schema import format_list

_UNSEEN_REMEDY = 'Pass unseen="nan" to predict NaN for such rows.'


def tabulate_effects(effects: AbsorbedEffects, single_target: bool) -> dict[str, dict[Any, Any]]:
    """Return {effect: {level: value}}. With several targets, each value is an array."""
    tables = (
        values[:, 0].tolist() if single_target else values.copy() for values in effects.values
    )
    return {
        levels.name: dict(zip(levels.list_labels(), table, strict=True))
        for levels, table in zip(effects.levels, tables, strict=True)
    }


def predict_effects(
    effects: AbsorbedEffects, X: Any, absorb: Any, row_count: int, missing: str, unseen: str
) -> Float64Array:
    """Return the sum of the effects for each row: (rows, targets).

    The labels come from `absorb`, or else from the columns of the data frame X.
    """
    labels, codes = read_effect_labels(effects, X, absorb, row_count), []
    is_unknown, total = np.zeros(row_count, bool), np.zeros((row_count, len(effects.r2)))
    for levels, values in zip(effects.levels, effects.values, strict=True):
        columns = [labels[name] for name in levels.columns]
        is_missing = np.logical_or.reduce([column.codes < 0 for column in columns])
        if missing == "raise" and is_missing.any():
            raise make_nonfinite_error("absorb", np.nan, int(is_missing.argmax()), levels.name)
        codes.append(find_levels(levels, columns))
        if unseen != "nan" and (is_unseen := (codes[-1] < 0) & ~is_missing).any():
            row = int(is_unseen.argmax())
            label = ", ".join(format_list(c.keys[c.codes[[row]]].tolist()) for c in columns)
            remedy = f"An absorbed effect has no value for a new level. {_UNSEEN_REMEDY}"
            problem = f"absorb has the unseen level {label}"
            raise InvalidValueError(problem, remedy, "absorb", row, levels.name)
        is_unknown |= codes[-1] < 0
        total += values.take(codes[-1], axis=0)
    for pair, components in effects.components:
        first, second = (c.take(codes[effect]) for effect, c in zip(pair, components, strict=True))
        is_disconnected: BoolArray = (first != second) & ~is_unknown
        if unseen != "nan" and is_disconnected.any():
            names = " and ".join(repr(effects.levels[effect].name) for effect in pair)
            problem = f"absorb has levels of {names} that no training rows connect"
            remedy = f"The data do not determine the sum of their effects. {_UNSEEN_REMEDY}"
            raise InvalidValueError(problem, remedy, "absorb", int(is_disconnected.argmax()))
        is_unknown |= is_disconnected
    total[is_unknown] = np.nan
    return total


def read_effect_labels(
    effects: AbsorbedEffects, X: Any, absorb: Any, row_count: int
) -> dict[str, Labels]:
    names = list(dict.fromkeys(name for levels in effects.levels for name in levels.columns))
    arguments = make_effect_labels(absorb, names)
    passed = {c: v for (c,), v in zip(list_effects(arguments), arguments.values(), strict=True)}
    if extra_names := [name for name in passed if name not in names]:
        raise ValueError(
            f"absorb has {format_list(extra_names)}, but the fit absorbed {format_list(names)}. "
            "Pass one array of labels for each, in that order or in a dict."
        )
    frame, labels = wrap_frame(convert_row_to_frame(X, names)), {}
    for name in names:
        if isinstance(values := passed.get(name, name), str):
            if frame is None:
                raise ValueError(
                    f"The fit absorbed {format_list(names)}, so predict needs their labels. Pass "
                    "absorb= with one array for each, or a data frame with those columns."
                )
            frame.require([values], "for the absorbed effects")
            values = frame.get_native(values)
        labels[name] = read_labels(values, f"absorb={name!r}")
        if (length := len(labels[name].codes)) != row_count:
            raise ValueError(f"X has {row_count} rows, but absorb={name!r} has {length}.")
    return labels
