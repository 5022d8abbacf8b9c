from collections.abc import Sequence

from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Int32Array, Int64Array
from gramfit.kernels.effects_protocol import CellGroups, LaplacianFactor

def subtract_effects(
    block: RowBlock,
    codes: Sequence[Int32Array],
    values: Sequence[Float64Array],
    is_compensated: bool,
    threads: int | None,
    /,
) -> tuple[Float64Array, Float64Array]: ...
def label_components(
    left: Int32Array, right: Int32Array, left_count: int, right_count: int, /
) -> Int32Array: ...
def group_cells(
    group_codes: Int32Array,
    group_count: int,
    codes: Sequence[Int32Array],
    level_by_code: Sequence[Int32Array],
    weights: Float64Array | None,
    /,
) -> tuple[Int64Array, Int32Array, Float64Array | None]: ...
def apply_schur(
    groups: CellGroups,
    values: Float64Array,
    group_sums: Float64Array | None,
    threads: int | None,
    /,
) -> tuple[Float64Array, Float64Array]: ...
def compute_schur_matrix(groups: CellGroups, threads: int | None, /) -> Float64Array: ...
def factorize_laplacian(
    groups: CellGroups, /
) -> tuple[Int64Array, Int32Array, Float64Array, Float64Array]: ...
def solve_laplacian(factor: LaplacianFactor, right_hand_side: Float64Array, /) -> Float64Array: ...
