"""The condition number of a solved system."""

from collections.abc import Callable

import numpy as np
lazy from scipy.linalg.blas import dtrmv, dtrsv
lazy from scipy.sparse.linalg import LinearOperator, eigsh

from gramfit.core.double_double import to_float64
from gramfit.core.solution import CholeskyFactor
from gramfit.core.types import Float64Array

_MAX_SVD_TERMS = 400  # beyond this, the SVD takes far longer than the fit

type LinearMap = Callable[[Float64Array], Float64Array]


def compute_condition_number(factor: CholeskyFactor) -> float:
    """Return the condition number of the retained terms, after centering and scaling."""
    upper = to_float64(factor.matrix)[1:, 1:]
    is_kept = upper.diagonal() != 0
    if not is_kept.any():
        return 1.0
    upper = upper[np.ix_(is_kept, is_kept)]
    upper = upper / np.abs(upper).max(axis=0)
    upper /= np.linalg.norm(upper, axis=0)
    if len(upper) <= _MAX_SVD_TERMS:
        return float(np.linalg.cond(upper))
    upper = np.asfortranarray(upper)
    return estimate_condition_number(
        lambda vector: dtrmv(upper, dtrmv(upper, vector), trans=1),
        lambda vector: dtrsv(upper, dtrsv(upper, vector, trans=1)),
        len(upper),
    )


def estimate_condition_number(multiply: LinearMap, solve: LinearMap, size: int) -> float:
    """Return the root of the condition number of a Gram matrix, from its product and solve.

    Beyond _MAX_SVD_TERMS, it is an estimate by the Lanczos method, good to about three digits.
    """
    start = np.random.default_rng(0).standard_normal(size)

    def compute_max_eigenvalue(apply: LinearMap) -> float:
        if size <= _MAX_SVD_TERMS:
            return float(np.linalg.eigvalsh(list(map(apply, np.eye(size))))[-1]) if size else 1.0
        operator = LinearOperator((size, size), apply, dtype=np.float64)
        return float(eigsh(operator, 1, v0=start, tol=1e-3, return_eigenvectors=False)[0])

    return float(np.sqrt(compute_max_eigenvalue(multiply) * compute_max_eigenvalue(solve)))
