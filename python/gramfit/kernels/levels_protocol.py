"""The kernels for categorical columns. The conventions of `kernels.protocol` apply.

A sum over a level is accurate relative to the sum of its own terms' magnitudes: to about 8e-15, or
1e-29 in double-double, for any number of rows. The bits do not depend on the thread count.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.level_codes import LevelCodes
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray


class Grouping(NamedTuple):
    """A partition of the rows by the levels of one or more columns.

    Its cells are all the combinations of levels, in row-major order, and number less than 2**31.
    """

    columns: tuple[int, ...]  # indices into the kernel's `codes`
    width: int  # how many of the design columns and targets to sum; 1 gives Σ w alone


class LevelSums(NamedTuple):
    sums: RealArray  # Σ w f: (cells, width), with any row stride
    row_counts: Int64Array  # rows of positive weight: (cells,)


class EncodedPairs(NamedTuple):
    """The distinct combinations of two columns' levels, sorted by `first` and then by `second`."""

    first: NDArray[np.int32]  # (combinations,)
    second: NDArray[np.int32]
    codes: LevelCodes  # the combination of each row; -1 where either column has no level


class LevelKernels(Protocol):
    def compute_level_sums(
        self,
        block: RowBlock,
        transform: ColumnTransform,
        codes: Sequence[LevelCodes],
        groupings: Sequence[Grouping],
        precision: Precision,
        threads: int | None,
    ) -> list[LevelSums]:
        """Return the sums of [1, terms, targets] in each cell of each grouping, from one pass.

        `block` needs at least one part, which may have no columns. Values are not validated.
        """

    def encode_pairs(self, first: LevelCodes, second: LevelCodes) -> EncodedPairs:
        """Return the combinations that occur, in memory proportional to rows plus levels."""

    def add_level_values(
        self,
        out: Float64Array,
        codes: Sequence[LevelCodes],
        values: Sequence[Float64Array],
        threads: int | None,
    ) -> None:
        """Add values[j][level of the row in codes[j]] to each row of `out`, in the order of j.

        `out` is float64, (rows, width), with any strides. values[j] is (levels, width).
        """
