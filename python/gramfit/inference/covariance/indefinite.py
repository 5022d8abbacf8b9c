"""The nearest positive semidefinite matrix to a multiway covariance, which is a difference."""

import numpy as np
lazy from scipy import linalg

from gramfit.core.double_double import DoubleDouble
from gramfit.core.types import Float64Array, Int64Array
from gramfit.inference.scores import ScoreContext, check_finite_sums

_EIGENVALUE_TOLERANCE = 1e-13  # relative to the diagonal before the subtraction
_MIN_EXPONENT = -400  # of the scale of a coefficient, so that its square does not underflow


def factorize_indefinite(
    added: DoubleDouble, subtracted: DoubleDouble, context: ScoreContext
) -> tuple[Float64Array, bool]:
    """Return R with RᵀR = `added` - `subtracted`, and whether negative eigenvalues were set to 0.

    Both matrices are positive semidefinite, in whitened coordinates. The eigenvalues that are
    replaced are those of the covariance of the reported coefficients, as in fixest.
    """
    check_finite_sums(added)
    matrix, magnitudes = (added - subtracted).hi, (added + subtracted).hi.diagonal()
    # The signs of the eigenvalues are the same in all coordinates. The floor keeps a coordinate
    # whose scores are all rounding error from deciding them.
    scale = np.sqrt(np.maximum(magnitudes, _EIGENVALUE_TOLERANCE * magnitudes.max()))
    scale[scale == 0] = 1.0
    values, vectors = np.linalg.eigh(matrix / scale / scale[:, None])
    if values[0] < -_EIGENVALUE_TOLERANCE * len(values):
        return _clip_eigenvalues(matrix, *context.get_coefficient_map()), True
    return np.sqrt(values * (values > _EIGENVALUE_TOLERANCE))[:, None] * vectors.T * scale, False


def _clip_eigenvalues(
    matrix: Float64Array, rows: Float64Array, exponents: Int64Array
) -> Float64Array:
    """Return R with A RᵀR Aᵀ = (A `matrix` Aᵀ)₊, for A = diag(2**`exponents`) `rows`.

    The product itself would lose all digits of the coefficients with small units. The Jacobi SVD
    A = P S Qᵀ keeps them, P commutes with the clipping, and the QR algorithm resolves the small
    eigenvalues of S (Qᵀ matrix Q) S because S is in descending order.
    """
    exponents = np.maximum(exponents - exponents.max(), _MIN_EXPONENT)
    scale, basis, *_ = linalg.lapack.dgejsv(np.ldexp(rows.T, exponents), joba=0, jobv=3)
    scale = np.maximum(scale / scale[0], 2.0**_MIN_EXPONENT)
    norm = np.abs(matrix).max()
    graded = scale[:, None] * (basis.T @ (matrix / norm) @ basis) * scale
    values, vectors = linalg.eigh(graded, lower=True, driver="ev")
    root = np.sqrt(np.maximum(values, 0.0))[:, None] * vectors.T / scale
    root[(root**2).sum(axis=1) <= _EIGENVALUE_TOLERANCE] = 0.0
    return np.asarray(root @ basis.T * np.sqrt(norm))
