"""Connected components of pairs of effects, and the rank and nesting that follow from them."""

from collections.abc import Sequence

import numpy as np

from gramfit.core.effects import EffectComponents
from gramfit.core.types import BoolArray, Int32Array, Int64Array
from gramfit.kernels import Backend
from gramfit.solvers.absorption.cells import Cells

_NESTING_SAMPLE_SIZE = 1 << 12


class EffectGraph:
    """The levels in `used_masks` are the vertices, and each cell joins its levels."""

    def __init__(self, cells: Cells, used_masks: Sequence[BoolArray], backend: Backend) -> None:
        self.cells, self.used_masks, self._backend = cells, used_masks, backend
        self.level_counts = [int(np.count_nonzero(mask)) for mask in used_masks]
        # The effects by descending level count.
        self.order = sorted(range(len(used_masks)), key=lambda effect: -self.level_counts[effect])
        self._labels: dict[tuple[int, int], tuple[Int32Array, Int32Array]] = {}

    def select_cells(self, cells: Cells, used_masks: Sequence[BoolArray]) -> EffectGraph:
        """Return the graph of the `cells` that are not singletons."""
        graph = EffectGraph(cells, used_masks, self._backend)
        if len(used_masks) == 2:  # singletons are then leaves, whose removal splits no component
            graph._labels[0, 1] = self.get_components(0, 1).labels
        return graph

    def get_components(self, first: int, second: int) -> EffectComponents:
        if first > second:
            labels = self.get_components(second, first).labels
            return EffectComponents((first, second), (labels[1], labels[0]))
        if (first, second) not in self._labels:
            codes, counts = self.cells.codes, [len(self.used_masks[e]) for e in (first, second)]
            joint = self._backend.effects.label_components(codes[first], codes[second], *counts)
            self._labels[first, second] = joint[: counts[0]], joint[counts[0] :]
        return EffectComponents((first, second), self._labels[first, second])

    def find_reference_levels(self, other: int, effect: int) -> Int64Array:
        """Return the first level of `effect` in each component that it forms with `other`."""
        levels = np.flatnonzero(self.used_masks[effect])
        labels = self.get_components(other, effect).labels[1][levels]
        if (labels == labels[0]).all():
            return levels[:1]
        return levels[np.unique(labels, return_index=True)[1]]

    def find_dependent_levels(self, effects: Sequence[int]) -> dict[int, Int64Array]:
        """Return levels of each of `effects` whose indicators the other levels span.

        With two effects, the remaining levels are independent. With more, they may not be.
        """
        order = [effect for effect in self.order if effect in effects]
        return {
            effect: max(
                (self.find_reference_levels(other, effect) for other in order[:position]),
                key=len,
                default=np.zeros(0, np.int64),
            )
            for position, effect in enumerate(order)
        }

    def compute_rank_bound(self, effects: Sequence[int]) -> int:
        """Return an upper bound on the rank of `effects`, which is exact for one or two."""
        dependent = self.find_dependent_levels(effects)
        return sum(self.level_counts[effect] - len(dependent[effect]) for effect in effects)

    def find_nested_effects(self) -> list[int]:
        """Return the effects whose levels each lie within one cluster, of any one column."""
        return [
            effect
            for effect, codes in enumerate(self.cells.codes)
            if any(
                _is_nested(codes, len(self.used_masks[effect]), clusters)
                for clusters in self.cells.clusters
            )
        ]


def _is_nested(codes: Int32Array, level_count: int, clusters: Int32Array) -> bool:
    if np.array_equal(codes, clusters):
        return True
    cluster_by_level = np.empty(level_count, clusters.dtype)
    for cells in (slice(_NESTING_SAMPLE_SIZE), slice(None)):
        cluster_by_level[codes[cells]] = clusters[cells]
        if not np.array_equal(cluster_by_level.take(codes[cells]), clusters[cells]):
            return False
    return True
