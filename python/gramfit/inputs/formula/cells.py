"""The combinations of levels that the rows of several categorical factors have."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.types import BoolArray, Int64Array
from gramfit.inputs.dataset import Labels

_MIN_TABLE_SIZE = 1 << 12  # a table of all combinations may have this size, or one entry per row


class CellCodes(NamedTuple):
    """One code for each combination of keys.

    Attributes:
        codes: For each row, its code in range(code_count), or -1 if a factor is missing.
        used_codes: The codes of the active rows.
        first_rows: For each of `used_codes`, its first active row.
    """

    codes: NDArray[np.signedinteger]
    code_count: int
    used_codes: Int64Array
    first_rows: Int64Array


def encode_cells(factors: Sequence[Labels], active_mask: BoolArray | None) -> CellCodes:
    """Return the codes of the combinations of `factors`, in memory proportional to the rows."""
    codes, count = factors[0].codes.astype(np.intp), len(factors[0].keys)
    for labels in factors[1:]:
        codes *= len(labels.keys)
        codes += labels.codes
        count *= len(labels.keys)
        if count > max(_MIN_TABLE_SIZE, len(codes)):
            distinct, codes = np.unique(codes, return_inverse=True)
            count = len(distinct)
    for labels in factors:
        if labels.codes.min(initial=0) < 0:
            codes[labels.codes < 0] = -1
    rows = np.arange(len(codes)) if active_mask is None else np.flatnonzero(active_mask)
    first_rows = np.full(count + 1, len(codes))
    np.minimum.at(first_rows, codes if active_mask is None else codes[rows], rows)
    used_codes = np.flatnonzero(first_rows[:-1] < len(codes))
    return CellCodes(codes, count, used_codes, first_rows[used_codes])
