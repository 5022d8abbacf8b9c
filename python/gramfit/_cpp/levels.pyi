import numpy as np
from numpy.typing import NDArray

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.level_codes import LevelCodes
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Int64Array
from gramfit.kernels.levels_protocol import Grouping

def compute_level_sums(
    block: RowBlock,
    transform: ColumnTransform,
    codes: list[LevelCodes],
    groupings: list[Grouping],
    is_double_double: bool,
    threads: int | None,
    /,
) -> list[tuple[Float64Array, Float64Array | None, Int64Array]]: ...
def encode_pairs(
    first: LevelCodes, second: LevelCodes, row_count: int, /
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]: ...
def add_level_values(
    out: Float64Array, codes: list[LevelCodes], values: list[Float64Array], threads: int | None, /
) -> None: ...
