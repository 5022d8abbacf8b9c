"""The numba kernels. See kernels.protocol."""

import numba

from gramfit.kernels.numba.cholesky import factorize_cholesky as factorize_cholesky
from gramfit.kernels.numba.cholesky import solve_triangular as solve_triangular
from gramfit.kernels.numba.column_range import compute_column_range as compute_column_range
from gramfit.kernels.numba.moments import compute_moments as compute_moments
from gramfit.kernels.numba.residuals import compute_cost as compute_cost
from gramfit.kernels.numba.residuals import compute_cost_and_gradient as compute_cost_and_gradient
from gramfit.kernels.numba.residuals import compute_predictions as compute_predictions
from gramfit.kernels.numba.simd import LANES


def describe() -> str:
    return f"numba {numba.__version__}, vectors of {LANES} values"
