"""Type tests for libraries that need not be imported or installed."""

import sys
from functools import cache
from types import ModuleType


def is_instance(value: object, module_name: str, *class_names: str) -> bool:
    """Return whether `value` has one of the classes, without importing their module."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, _get_classes(module, class_names))


@cache
def _get_classes(module: ModuleType, names: tuple[str, ...]) -> tuple[type, ...]:
    return tuple(getattr(module, name) for name in names)


def is_sparse(value: object) -> bool:
    """Return whether `value` is a SciPy sparse matrix or array."""
    return type(value).__module__.startswith("scipy.sparse")
