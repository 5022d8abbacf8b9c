"""The kernels for absorbed effects. The conventions of `kernels.protocol` apply.

A cell is a row, or a set of rows with the same levels. With D the cells' indicator matrix of one
effect, F that of the others and W their weights, eliminating the first effect from the normal
equation leaves the Schur complement S = FᵀWF - FᵀWD (DᵀWD)⁻¹ DᵀWF.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Int32Array, Int64Array

MAX_EDGE_MULTIPLICITY = 8


@dataclass(frozen=True, eq=False)
class CellGroups:
    """Cells sorted by their level of the eliminated effect. Each of those levels is a group."""

    offsets: Int64Array  # group g has the cells offsets[g] : offsets[g + 1], which may be none
    levels: Int32Array  # (cells, other effects), contiguous: the columns of F that are 1
    weights: Float64Array | None  # positive; None if all are 1
    level_count: int  # the columns of F
    cache: dict[str, Any] = field(default_factory=dict, init=False)  # for a kernel's own use


class LaplacianFactor(NamedTuple):
    """L diag(pivots) Lᵀ, where I - L is strictly lower triangular and stored by columns."""

    offsets: Int64Array
    neighbors: Int32Array
    multipliers: Float64Array
    inverse_pivots: Float64Array  # 0 for the last level of each connected component


class EffectKernels(Protocol):
    def subtract_effects(
        self,
        block: RowBlock,
        codes: Sequence[Int32Array],
        values: Sequence[Float64Array],
        is_compensated: bool,
        threads: int | None,
    ) -> tuple[Float64Array, Float64Array]:
        """Return the columns of `block` minus Σ values[j][codes[j]], as high and low words.

        values[j] is (levels, columns). The result is unspecified in a row with a negative code.
        The arithmetic is double-double if `is_compensated`. Otherwise the low words have no rows.
        """

    def label_components(
        self, left: Int32Array, right: Int32Array, left_count: int, right_count: int
    ) -> Int32Array:
        """Return the smallest vertex in the connected component of each vertex.

        The graph has an edge from each left[i] to left_count + right[i].
        """

    def group_cells(
        self,
        group_codes: Int32Array,
        group_count: int,
        codes: Sequence[Int32Array],
        level_by_code: Sequence[Int32Array],
        weights: Float64Array | None,
    ) -> tuple[Int64Array, Int32Array, Float64Array | None]:
        """Return the offsets, levels and weights of CellGroups, by a stable sort of the cells.

        A cell's level of effect j is level_by_code[j][codes[j]].
        """

    def apply_schur(
        self,
        groups: CellGroups,
        values: Float64Array,
        group_sums: Float64Array | None,
        threads: int | None,
    ) -> tuple[Float64Array, Float64Array]:
        """Return FᵀW (F values + D a), and a = (DᵀWD)⁻¹ (group_sums - DᵀWF values).

        Without `group_sums`, the first result is S values, and the second has no rows.
        """

    def compute_schur_matrix(self, groups: CellGroups, threads: int | None) -> Float64Array:
        """Return S. Its diagonal is exactly 0 for a level that shares no group with another."""

    def factorize_laplacian(self, groups: CellGroups) -> LaplacianFactor:
        """Return an approximate Cholesky factor of S, a graph Laplacian if F has one effect.

        The groups are eliminated first, then the levels in ascending order. Each elimination
        replaces its clique by random edges with the same expectation (Gao, Kyng and Spielman): one
        for each edge that it removes, up to MAX_EDGE_MULTIPLICITY per neighbor. The edges that the
        groups leave are split into as many parallel ones as keeps their number below that of the
        cells, up to the same limit. The seed is fixed.
        """

    def solve_laplacian(
        self, factor: LaplacianFactor, right_hand_side: Float64Array
    ) -> Float64Array:
        """Return L⁻ᵀ diag(inverse_pivots) L⁻¹ right_hand_side, which is (levels, columns)."""
