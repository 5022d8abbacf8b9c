"""The NumPy kernels: the reference implementation. See kernels.protocol."""

import numpy as np

from gramfit.kernels.numpy.cholesky import factorize_cholesky as factorize_cholesky
from gramfit.kernels.numpy.cholesky import solve_triangular as solve_triangular
from gramfit.kernels.numpy.column_range import compute_column_range as compute_column_range
from gramfit.kernels.numpy.moments import compute_moments as compute_moments
from gramfit.kernels.numpy.residuals import compute_cost as compute_cost
from gramfit.kernels.numpy.residuals import compute_cost_and_gradient as compute_cost_and_gradient
from gramfit.kernels.numpy.residuals import compute_predictions as compute_predictions


def describe() -> str:
    return f"NumPy {np.__version__}"
