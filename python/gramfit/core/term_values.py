"""A penalty that differs by term, as `ridge=` and `lasso=` accept it."""

import math
import numbers
from collections import Counter
from collections.abc import ItemsView, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from gramfit.core.types import Float64Array


@runtime_checkable
class _Labeled(Protocol):
    """A mapping, or a pandas Series."""

    def items(self) -> ItemsView[Any, Any]: ...


@dataclass(frozen=True, repr=False)
class TermValues:
    """One value for each term, or for each of `names`. It is true if any value is above 0."""

    values: tuple[float, ...]
    names: tuple[str, ...] | None = None

    @classmethod
    def from_array(cls, values: Float64Array) -> TermValues:
        return cls(tuple(values.tolist()))

    @classmethod
    def from_argument(cls, field: str, argument: Any) -> TermValues:
        """Validate the keyword `field`, whose `argument` is a sequence or a mapping by name."""
        if isinstance(argument, cls):
            return argument
        names, values = None, argument
        if isinstance(argument, _Labeled):
            pairs = list(argument.items())
            keys = [key for key, _ in pairs]
            # Only a Series with the default index is matched by position.
            if isinstance(argument, Mapping) or keys != list(range(len(keys))):
                names, values = tuple(map(str, keys)), [value for _, value in pairs]
                if len(set(names)) < len(names):
                    name = Counter(names).most_common(1)[0][0]
                    raise ValueError(f"{field} has several values for {name!r}. Give only one.")
        is_sequence = isinstance(values, Iterable) and not isinstance(values, str | bytes | set)
        array = np.array(None)
        if is_sequence:
            with suppress(ValueError):  # a ragged sequence
                array = values if type(values) is np.ndarray else np.array(list(values))
        if array.ndim != 1 or array.dtype.kind not in "iuf":
            raise TypeError(
                f"{field} must be a number, one number per term or a dict by name, "
                f"not {argument!r}."
            )
        for index in np.flatnonzero(~((array >= 0) & (array < math.inf)))[:1].tolist():
            key = index if names is None else names[index]
            raise ValueError(f"{field}[{key!r}] must be finite and at least 0, not {array[index]}.")
        return cls(tuple(array.astype(np.float64).tolist()), names)

    @cached_property
    def array(self) -> Float64Array:
        return np.array(self.values, np.float64)

    def __bool__(self) -> bool:
        return any(self.values)

    def __repr__(self) -> str:
        if self.names is None:
            return repr(list(self.values))
        return repr(dict(zip(self.names, self.values, strict=True)))


type PenaltyOption = float | TermValues


def list_values(argument_name: str, values: Any) -> list[Any]:
    """Return the candidates of a keyword that takes one number or several."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if isinstance(values, numbers.Real):
        return [values]
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{argument_name} must be a number or a sequence of them, not {values!r}.")
    if not (candidates := list(values)):
        raise ValueError(f"{argument_name} is empty. Give at least one value.")
    return candidates
