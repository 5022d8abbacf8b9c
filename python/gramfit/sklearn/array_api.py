"""Arrays of other namespaces than NumPy's, under scikit-learn's `array_api_dispatch`."""

from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.utils._array_api import (
    _is_numpy_namespace,
    check_same_namespace,
    get_namespace_and_device,
    move_to,
)

__all__ = ["check_same_namespace", "is_foreign_array", "move_to_namespace", "move_to_numpy"]


def is_foreign_array(values: Any) -> bool:
    """Return whether dispatch is on, and `values` is an array of another namespace."""
    if type(values) is np.ndarray or not get_config()["array_api_dispatch"]:
        return False
    return hasattr(values, "__dlpack__") and not _is_numpy_namespace(
        get_namespace_and_device(values)[0]
    )


def move_to_numpy(values: Any) -> Any:
    """Return a foreign array as a NumPy array, without a copy on the CPU. Others are unchanged."""
    return move_to(values, xp=np, device="cpu") if is_foreign_array(values) else values


def move_to_namespace(values: Any, reference: Any) -> Any:
    """Return the NumPy array `values` in the namespace and on the device of `reference`."""
    namespace, _, device = get_namespace_and_device(reference)
    return move_to(values, xp=namespace, device=device)
