"""Orthogonal projection onto a few sparse vectors."""

import numpy as np
from scipy import linalg, sparse

from gramfit.core.types import Float64Array

_MIN_EIGENVALUE_RATIO = 1e-5  # of the vectors' Gram matrix; below it, QR is used
_PROJECTION_COUNT = 3  # the later ones correct rounding errors


def scale_rows(columns: sparse.csc_array, factors: Float64Array) -> sparse.csc_array:
    scaled = columns.copy()
    scaled.data *= factors[scaled.indices]
    return scaled


class Projector:
    """Projects onto the span of linearly independent `columns`."""

    def __init__(self, columns: sparse.csc_array) -> None:
        self.magnitudes = np.maximum.reduceat(np.abs(columns.data), columns.indptr[:-1])
        self.columns = columns.copy()
        self.columns.data /= np.repeat(self.magnitudes, np.diff(columns.indptr))
        # The projection is basis @ inverse @ basisᵀ, or columns @ solver @ basisᵀ.
        self.basis = self.columns
        values, vectors = np.linalg.eigh((self.basis.T @ self.basis).toarray())
        if values.min(initial=np.inf) >= _MIN_EIGENVALUE_RATIO * values.max(initial=0.0):
            self.inverse = self.solver = vectors / values @ vectors.T
        else:
            self._orthogonalize()
        self.transposed = self.basis.T

    def _orthogonalize(self) -> None:
        """With the largest rows first, pivoted QR is accurate for any row scaling."""
        rows = np.unique(self.columns.indices)
        block = self.columns[rows].toarray()
        order = np.argsort(-np.abs(block).max(axis=1))
        q, r, pivots = linalg.qr(block[order], mode="economic", pivoting=True)
        entries = sparse.coo_array(q)
        indices = rows[order][entries.row], entries.col
        self.basis = sparse.csc_array((entries.data, indices), self.columns.shape)
        self.inverse = np.eye(len(r))
        self.solver = linalg.solve_triangular(r, self.inverse)[np.argsort(pivots)]

    def remove_span(self, points: Float64Array) -> Float64Array:
        if not len(self.inverse):
            return points
        return np.asarray(points - self.basis @ (self.inverse @ (self.transposed @ points)))

    def compute_coefficients(self, points: Float64Array) -> Float64Array:
        """Return the least-squares coefficients of `points` on the columns."""
        result = np.zeros((len(self.inverse), points.shape[1]))
        for _ in range(_PROJECTION_COUNT):
            result += self.solver @ (self.transposed @ (points - self.columns @ result))
        return result / self.magnitudes[:, None]
