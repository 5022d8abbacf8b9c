"""The forms of `cross_validate`'s keyword `folds`."""

import numbers
from collections.abc import Iterable, Iterator, Sized
from enum import Enum, auto
from typing import Any, Protocol, runtime_checkable

import numpy as np

from gramfit.inputs.libraries import is_instance

LEAVE_ONE_OUT = "leave_one_out"
_GROUP_SPLITTERS = (
    "GroupKFold",
    "GroupShuffleSplit",
    "LeaveOneGroupOut",
    "LeavePGroupsOut",
    "StratifiedGroupKFold",
)


@runtime_checkable
class _Splitter(Protocol):
    """The interface of scikit-learn's splitters."""

    def split(self, X: Any, y: Any) -> Iterable[Any]: ...

    def get_n_splits(self) -> int: ...


class FoldKind(Enum):
    COUNT = auto()
    LABELS = auto()  # a label for each row, or a column name
    LEAVE_ONE_OUT = auto()
    SPLITTER = auto()
    PAIRS = auto()  # of training indices and test indices


def classify_folds(folds: Any) -> FoldKind:
    """Return the form of `folds`, or raise TypeError."""
    if isinstance(folds, str):
        return FoldKind.LEAVE_ONE_OUT if folds == LEAVE_ONE_OUT else FoldKind.LABELS
    if is_instance(folds, "sklearn.model_selection", "LeaveOneOut"):
        return FoldKind.LEAVE_ONE_OUT
    if isinstance(folds, _Splitter):
        if any(is_instance(folds, "sklearn.model_selection", name) for name in _GROUP_SPLITTERS):
            raise TypeError(
                f"{type(folds).__name__} needs groups. Pass its split(X, y, groups) instead."
            )
        return FoldKind.SPLITTER
    if isinstance(folds, Iterator) or (isinstance(folds, list | tuple) and _has_pairs(folds)):
        return FoldKind.PAIRS
    if isinstance(folds, Sized):
        return FoldKind.LABELS
    if isinstance(folds, numbers.Real):
        return FoldKind.COUNT
    raise TypeError(
        f"folds must be a number, a label for each row, {LEAVE_ONE_OUT!r}, a splitter or pairs of "
        f"training and test indices, not {folds!r}."
    )


def _has_pairs(values: list[Any] | tuple[Any, ...]) -> bool:
    first = values[0] if values else None
    return isinstance(first, list | tuple) and len(first) == 2 and np.ndim(first[0]) == 1
