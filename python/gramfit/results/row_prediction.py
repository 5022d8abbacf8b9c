"""Predictions for a few rows, in plain Python and with no conversion to arrays.

Anything but finite numbers and exact, known levels gives None. The general reader then applies
its rules for missing values, white space and unseen levels, or reports the error.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from operator import getitem, itemgetter, sub
from typing import Any, NamedTuple

import numpy as np

from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array
from gramfit.inputs.encoder import Encoder
from gramfit.inputs.rows import read_rows
from gramfit.inputs.schema import Schema
from gramfit.kernels import Backend

type Row = dict[Any, Any]
type Getter = Callable[[Row], tuple[Any, ...]]

_MAX_EXPONENT = 300  # within this, scaling the coefficients by powers of two is exact
_MAX_EXACT_INTEGER = 2**53
_FLOAT_TYPES = frozenset([float, bool, np.float64, np.float32, np.bool_])
_NUMBER_TYPES = _FLOAT_TYPES | {int, np.int64, np.int32}


class _TargetModel(NamedTuple):
    """y = Σ constants + slopes·(numbers - shifts) + Σ level_values[j][index of level j]."""

    constants: tuple[float, float]
    slopes: list[float]
    level_values: list[Float64Array]


class RowPredictor:
    """The fast path of `Fit.predict` for a dict of single values, or a short list or frame."""

    def __init__(self, solution: Solution, schema: Schema, backend: Backend) -> None:
        self._solution, self._schema, self._encoder = solution, schema, Encoder.create(backend)
        effects = solution.effects.levels if solution.effects else ()
        names = [*schema.input_names, *(levels.name for levels in effects)]
        # Without names in the schema, a frame is matched by position.
        self._frame_names = tuple(dict.fromkeys(names)) if schema.columns else ()
        self._is_supported = (
            schema.n_variables + len(effects) > 0
            and solution.transform.terms.degree == 1
            and {column.name for column in schema.columns or ()} == set(schema.input_names)
            and np.abs(solution.transform.exponent).max() <= _MAX_EXPONENT
            and all(len(e.columns) == 1 and e.keys[0].dtype.kind not in "mM" for e in effects)
        )

    def predict(self, X: Any) -> Float64Array | None:
        """Return `Fit.predict(X)`, or None if that needs the general reader."""
        rows = read_rows(X, self._frame_names, self._encoder) if self._is_supported else None
        if rows is None:
            return None
        try:
            predictions = [value for row in rows for value in self._model.predict_row(row)]
        except LookupError, TypeError, ValueError, OverflowError:
            return None
        if not all(map(math.isfinite, predictions)):
            return None
        values = np.array(predictions)
        return values if self._schema.single_target else values.reshape(len(rows), -1)

    @cached_property
    def _model(self) -> _LookupModel:
        return _LookupModel(self._solution, self._schema)


class _LookupModel:
    """A linear model as slopes and lookup tables, by column name."""

    @np.errstate(all="ignore")  # a prediction that is not finite is left to the general route
    def __init__(self, solution: Solution, schema: Schema) -> None:
        transform, count = solution.transform, schema.n_variables
        scaled = np.ldexp(solution.transformed_coefficients, transform.theta_exponent)
        slopes, shifts = scaled[1:], transform.shift[:count]
        numeric_names, is_numeric, start = [], np.zeros(count, bool), 0
        label_names: list[str] = []
        level_values: list[Float64Array] = []
        self._level_indices: list[dict[Any, int]] = []
        for column in schema.columns or (() if schema.formula else schema.factors):
            if column.levels is None:
                numeric_names.append(column.name)
                is_numeric[start], start = True, start + 1
                continue
            stop = start + len(column.levels) - column.baseline
            label_names.append(column.name)
            self._level_indices.append({level: i for i, level in enumerate(column.levels)})
            level_values.append(np.pad(slopes[start:stop], ((int(column.baseline), 0), (0, 0))))
            start = stop
        self._components = []
        if (effects := solution.effects) is not None:
            first = len(label_names)
            label_names += [levels.name for levels in effects.levels]
            self._level_indices += [levels.index_by_key[0] for levels in effects.levels]
            level_values += effects.values
            self._components = [(first + i, first + j, *c) for (i, j), c in effects.components]
        self._get_numbers, self._get_labels = map(_make_getter, (numeric_names, label_names))
        self._shifts = shifts[is_numeric].tolist()
        dummy_offsets = -shifts[~is_numeric, None] * slopes[~is_numeric]
        self._models = [
            _TargetModel(
                (float(shift), math.fsum([scaled[0, target], *dummy_offsets[:, target].tolist()])),
                slopes[is_numeric, target].tolist(),
                [values[:, target] for values in level_values],
            )
            for target, shift in enumerate(transform.shift[count:])
        ]

    def predict_row(self, row: Row) -> list[float]:
        """Return one value for each target, or raise an error for a row that is not plain."""
        if type(row) is not dict:  # a subclass may invent values for the keys that it lacks
            raise TypeError(f"row is a {type(row).__name__}; expected a dict.")
        numbers = self._get_numbers(row)
        if not (types := set(map(type, numbers))) <= _NUMBER_TYPES:
            raise TypeError(f"row has values of types {types}; expected numbers.")
        floats = list(map(float, numbers))
        if not types <= _FLOAT_TYPES and max(map(abs, floats)) >= _MAX_EXACT_INTEGER:
            raise OverflowError("row may have an integer that float64 would round.")
        indices = list(map(getitem, self._level_indices, self._get_labels(row), strict=True))
        for first, second, first_components, second_components in self._components:
            if first_components[indices[first]] != second_components[indices[second]]:
                raise LookupError("row has levels that no training rows connect.")
        deviations = list(map(sub, floats, self._shifts, strict=True))
        predictions = []
        for constants, slopes, tables in self._models:
            level_values = map(np.ndarray.item, tables, indices, strict=True)
            predictions.append(
                math.fsum([*constants, math.sumprod(deviations, slopes), *level_values])
            )
        return predictions


def _make_getter(keys: Sequence[Hashable]) -> Getter:
    """Return `itemgetter(*keys)`, but with a tuple as its result for any number of keys."""
    return itemgetter(*keys) if len(keys) > 1 else lambda row: tuple([row[key] for key in keys])
