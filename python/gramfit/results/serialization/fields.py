"""Arrays as JSON, and JSON objects whose fields are checked as they are read."""

import base64
import math
from typing import Any

import numpy as np

from gramfit.core.double_double import DoubleDouble
from gramfit.core.types import Float64Array, Int64Array, RealArray

_MAX_LIST_LENGTH = 1024  # longer arrays use base64, at half the size and many times the speed

type Json = dict[str, Any]
type Shape = tuple[int | None, ...]  # None stands for any length


def encode_array(array: RealArray) -> dict[str, Any]:
    if isinstance(array, DoubleDouble):
        return {**encode_array(array.hi), "low": encode_array(array.lo)}
    # The layout is kept because BLAS rounds differently for each.
    order: Any = "F" if array.flags.fnc else "C"
    values = np.asarray(array, "<f8").ravel(order)
    header = {"shape": list(array.shape), "order": order}
    if len(values) <= _MAX_LIST_LENGTH and np.isfinite(values).all():
        return {**header, "values": values.tolist()}
    return {**header, "base64": base64.b64encode(values.tobytes()).decode()}


class UnknownFieldError(Exception):
    """A file has a field that this version does not read. The argument is its path."""


class Fields:
    """A JSON object. A missing field, or a wrong type or shape, raises ValueError."""

    def __init__(self, content: Any, path: str = "") -> None:
        if not isinstance(content, dict):
            raise ValueError(f"{path.rstrip('.')} is not an object")
        self.content, self.path = content, path
        self._read_keys: set[str] = set()
        self._children: dict[str, list[Fields]] = {}

    def mark_read(self, *keys: str) -> None:
        self._read_keys.update(keys)

    def check_all_read(self) -> None:
        """Raise UnknownFieldError if this object, or one read from it, has an unread field."""
        if unread := self.content.keys() - self._read_keys:
            raise UnknownFieldError(f"{self.path}{min(unread)}")
        for children in self._children.values():
            for child in children:
                child.check_all_read()

    def make_error(self, key: str, problem: str) -> ValueError:
        return ValueError(f"{self.path}{key} {problem}")

    def get(self, key: str, *types: type | None) -> Any:
        if key not in self.content:
            raise self.make_error(key, "is absent")
        self.mark_read(key)
        value = self.content[key]
        if (None if value is None else type(value)) not in types:
            raise self.make_error(key, f"has the wrong type, {type(value).__name__}")
        return value

    def is_null(self, key: str) -> bool:
        self.mark_read(key)
        return self.content.get(key, ...) is None

    def get_object(self, key: str) -> Fields:
        return self._get_children(key, [self.get(key, dict)])[0]

    def get_objects(self, key: str) -> list[Fields]:
        return self._get_children(key, self.get(key, list))

    def _get_children(self, key: str, items: list[Any]) -> list[Fields]:
        if key not in self._children:
            self._children[key] = [Fields(item, f"{self.path}{key}.") for item in items]
        return self._children[key]

    def get_integer(self, key: str, minimum: int = 0, maximum: float = math.inf) -> int:
        value: int = self.get(key, int)
        if not minimum <= value <= maximum:
            raise self.make_error(key, f"is out of range: {value}")
        return value

    def get_list(self, key: str, *types: type) -> tuple[Any, ...]:
        values = self.get(key, list)
        if not set(map(type, values)) <= set(types):
            raise self.make_error(key, "has an entry of the wrong type")
        return tuple(values)

    def get_integers(self, key: str, length: int | None, minimum: int, maximum: int) -> Int64Array:
        values = self.get_list(key, int)
        if length not in (None, len(values)):
            raise self.make_error(key, f"has {len(values)} entries, not {length}")
        if values and not minimum <= min(values) <= max(values) <= maximum:
            raise self.make_error(key, "has an entry that is out of range")
        return np.array(values, np.int64)

    def get_array(self, key: str, shape: Shape, finite: bool = True) -> Float64Array:
        array = self.get_object(key)
        actual = array.get_list("shape", int)
        if len(actual) != len(shape) or any(
            length < 0 or expected not in (None, length)
            for length, expected in zip(actual, shape, strict=True)
        ):
            raise self.make_error(key, f"has shape {actual}, not {shape}")
        if "base64" in array.content:
            stored = base64.b64decode(array.get("base64", str), validate=True)
            values = np.frombuffer(stored, "<f8").astype(np.float64)
        else:
            values = np.array(array.get_list("values", float, int), np.float64)
        if len(values) != math.prod(actual):
            raise self.make_error(key, f"has {len(values)} values for shape {actual}")
        if finite and not np.isfinite(values).all():
            raise self.make_error(key, "has a value that is not finite")
        return values.reshape(actual, order=array.get("order", str))

    def get_real_array(self, key: str, shape: Shape) -> RealArray:
        """Return a float64 array, or a DoubleDouble if the field has a low part."""
        high, array = self.get_array(key, shape), self.get_object(key)
        return (
            DoubleDouble(high, array.get_array("low", high.shape))
            if "low" in array.content
            else high
        )
