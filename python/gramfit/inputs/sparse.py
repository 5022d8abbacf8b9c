"""SciPy's sparse matrices and arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy import sparse

from gramfit.core.types import BoolArray, Int64Array
from gramfit.inputs.arrays import ArrayColumns, read_array
from gramfit.inputs.column_block import ColumnBlock


class SparseColumns(ColumnBlock):
    """A sparse matrix as CSR. It may share the user's arrays, and never writes to them."""

    in_place = False

    def __init__(self, X: Any) -> None:
        self.storage_epsilon = read_array(np.empty(0, X.dtype), "X")[0].storage_epsilon
        if X.ndim > 2:
            raise ValueError(f"X must have 1 or 2 dimensions, but it is shape {X.shape}.")
        matrix = sparse.csr_array(X.reshape(X.shape[0], 1) if X.ndim == 1 else X)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        self.matrix = matrix
        self.shape: tuple[int, ...] = matrix.shape

    def read(self, rows: slice) -> tuple[NDArray[Any], BoolArray | None]:
        return ArrayColumns(self.matrix[rows].toarray()).read(slice(None))

    def compute_missing_mask(self) -> BoolArray:
        missing_mask = np.zeros(self.shape[0], bool)
        missing_mask[self.find_rows(np.flatnonzero(np.isnan(self.matrix.data)))] = True
        return missing_mask

    def find_rows(self, entries: Int64Array) -> Int64Array:
        """Return the row of each index into `matrix.data`."""
        return np.searchsorted(self.matrix.indptr, entries, "right") - 1


def view_rows(matrix: sparse.csr_array, rows: slice) -> sparse.csr_array:
    """Return the consecutive `rows` of `matrix`, which share its entries."""
    pointers = matrix.indptr[rows.start : rows.stop + 1]
    entries = slice(pointers[0], pointers[-1])
    view = sparse.csr_array((rows.stop - rows.start, matrix.shape[1]), dtype=matrix.dtype)
    # SciPy's constructor would copy the arrays.
    view.data, view.indices = matrix.data[entries], matrix.indices[entries]
    view.indptr = pointers - pointers[0]
    return view
