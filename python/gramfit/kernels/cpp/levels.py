"""Sums by level in C++. See LevelKernels."""

from collections.abc import Sequence

from gramfit._cpp import levels as compiled
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import DoubleDouble
from gramfit.core.level_codes import LevelCodes
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Precision
from gramfit.kernels.levels_protocol import EncodedPairs, Grouping, LevelSums


def compute_level_sums(
    block: RowBlock,
    transform: ColumnTransform,
    codes: Sequence[LevelCodes],
    groupings: Sequence[Grouping],
    precision: Precision,
    threads: int | None,
) -> list[LevelSums]:
    is_double_double = precision is Precision.DOUBLE_DOUBLE
    results = compiled.compute_level_sums(
        block, transform, list(codes), list(groupings), is_double_double, threads
    )
    return [LevelSums(hi if lo is None else DoubleDouble(hi, lo), n) for hi, lo, n in results]


def encode_pairs(first: LevelCodes, second: LevelCodes) -> EncodedPairs:
    first_levels, second_levels, codes = compiled.encode_pairs(first, second, len(first.codes))
    return EncodedPairs(first_levels, second_levels, LevelCodes(codes, len(first_levels)))


def add_level_values(
    out: Float64Array,
    codes: Sequence[LevelCodes],
    values: Sequence[Float64Array],
    threads: int | None,
) -> None:
    compiled.add_level_values(out, list(codes), list(values), threads)
