"""A float32 Gram matrix as the preconditioner.

It takes half the time of a float64 one, and each step gains about five digits. The steps use the
float64 gradient, so its rounding does not affect the result.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, lapack

from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.core.types import Float64Array
from gramfit.design.shifts import subtract_shift
from gramfit.solvers.conjugate_gradient.recurrence import compute_norms
from gramfit.solvers.conjugate_gradient.system import PROBE_SEED, NormalSystem

_MIN_TERMS = 32  # fewer need few steps anyway
_BLOCK_ROWS = 2048
_MAX_FLOAT32_ROWS = 1 << 15  # per float32 sum, which bounds its rounding error
# Rounding to float32 raises an eigenvalue of 0 to about 1e-5 at most. From here the rank is full.
_MIN_EIGENVALUE = 5e-4
_INVERSE_ITERATIONS = 3
_PROBE_COUNT = 2


class Float32Preconditioner(NamedTuple):
    cholesky_factor: NDArray[np.float32]
    min_eigenvalue: float

    def solve(self, right_hand_side: Float64Array) -> Float64Array:
        magnitude = np.maximum(np.abs(right_hand_side).max(axis=0), np.finfo(np.float64).tiny)
        columns, factor = (right_hand_side / magnitude).T.astype(np.float32), self.cholesky_factor
        # For a few columns, strsm would spend longer packing the factor.
        solved = [blas.strsv(factor, blas.strsv(factor, column, trans=1)) for column in columns]
        return np.asarray(np.transpose(solved) * magnitude)


def make_float32_preconditioner(system: NormalSystem) -> Float32Preconditioner | None:
    """Return None where it does not apply, or where float32 cannot show that the rank is full."""
    transform, count = system.transform, len(system.scale)
    if not (
        transform.terms.degree == 1
        and not system.design.is_sparse
        and _MIN_TERMS <= count <= min(MAX_TERMS, system.statistics.row_count - 1)
        and not transform.design_exponent.any()  # other magnitudes exceed float32's range
        and system.is_active.all()
        and system.storage_error.max() < _MIN_EIGENVALUE / 100
    ):
        return None
    gram = _compute_gram_matrix(system)
    gram *= system.scale
    gram *= system.scale[:, None]
    gram[np.diag_indices(count)] += system.penalty
    factor, info = lapack.spotrf(gram.astype(np.float32, copy=False), overwrite_a=True, clean=False)
    if info:
        return None
    probes = np.random.default_rng(PROBE_SEED).standard_normal((count, _PROBE_COUNT))
    for _ in range(_INVERSE_ITERATIONS):
        probes = Float32Preconditioner(factor, 0.0).solve(probes / compute_norms(probes))
    eigenvalue = 0.5 / float(compute_norms(probes).max())  # so few iterations may overestimate 2x
    return Float32Preconditioner(factor, eigenvalue) if eigenvalue >= _MIN_EIGENVALUE else None


def _compute_gram_matrix(system: NormalSystem) -> NDArray[np.floating]:
    """Return the upper triangle of the Gram matrix of the centered terms."""
    dataset, count, transform = system.design.dataset, len(system.scale), system.transform
    shift, center = transform.shift[:count], system.center
    buffer = np.empty((_BLOCK_ROWS, count), np.float32)
    total: Float64Array | float = 0.0
    sums, row_count = np.zeros((count, count), np.float32, order="F"), 0
    for rows in dataset.split_rows(_BLOCK_ROWS * count):
        block = dataset.read_block(rows)
        if block.weights is not None and not block.weights.all():
            block = block.select_rows(block.weights > 0)
        panel, start = buffer[: block.n_rows], 0
        for part in block.x:
            span = slice(start, start + part.shape[1])
            if part.dtype.kind in "iu":
                panel[:, span] = subtract_shift(part, shift[span]) - center[span]
            else:
                np.subtract(part, shift[span] + center[span], panel[:, span], casting="same_kind")
            start = span.stop
        if block.weights is not None:
            weights = np.ldexp(block.weights.astype(np.float64), -transform.weight_exponent)
            panel *= np.sqrt(weights).astype(np.float32)[:, None]
        if row_count >= _MAX_FLOAT32_ROWS:
            total, sums, row_count = total + sums.astype(np.float64), np.zeros_like(sums), 0
        if len(panel):
            sums = blas.ssyrk(1.0, panel.T, 1.0, sums, overwrite_c=True)
            row_count += len(panel)
    return total + sums
