"""The levels and estimated values of absorbed effects."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.types import BoolArray, Float64Array, Int32Array, Int64Array


@dataclass(frozen=True, eq=False)
class EffectLevels:
    """The sorted levels of an effect: the labels of one column, or combinations from several."""

    columns: tuple[str, ...]
    keys: tuple[NDArray[Any], ...]  # the distinct labels of each column, sorted
    combinations: Int64Array | None = None  # of several columns: flat indices into `shape`, sorted

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.keys))

    def __len__(self) -> int:
        return len(self.keys[0] if self.combinations is None else self.combinations)

    @cached_property
    def index_by_key(self) -> tuple[dict[object, int], ...]:
        """For each column, the index of each of its `keys`."""
        return tuple({key: i for i, key in enumerate(keys.tolist())} for keys in self.keys)

    def compute_key_indices(self) -> tuple[NDArray[np.intp], ...]:
        """Return, for each column, the index into its `keys` of each level."""
        if self.combinations is None:
            return (np.arange(len(self)),)
        return np.unravel_index(self.combinations, self.shape)

    def list_labels(self) -> list[Any]:
        """Return each level as a label, or as a tuple of labels if there are several columns."""
        columns = [
            list(keys[indices]) if keys.dtype.kind in "mM" else keys[indices].tolist()
            for keys, indices in zip(self.keys, self.compute_key_indices(), strict=True)
        ]
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    def select_levels(self, mask: BoolArray) -> EffectLevels:
        if self.combinations is None:
            return replace(self, keys=(self.keys[0][mask],))
        return replace(self, combinations=self.combinations[mask])


class EffectComponents(NamedTuple):
    """The connected components of the graph in which each row joins its levels of two effects."""

    effects: tuple[int, int]
    labels: tuple[Int32Array, Int32Array]  # the component of each level of either effect


@dataclass(frozen=True, eq=False)
class AbsorbedEffects:
    """What a fit keeps of its absorbed effects. The levels include those of singleton rows."""

    levels: tuple[EffectLevels, ...]
    values: tuple[Float64Array, ...]  # (levels, targets) for each effect
    components: tuple[EffectComponents, ...]  # of the pairs that have more than one
    level_counts: tuple[int, ...]  # without the singleton rows
    singleton_count: int
    r2: Float64Array  # of the terms and the effects together, for each target
