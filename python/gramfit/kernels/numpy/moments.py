"""The moments, from BLAS products of packed panels."""

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import to_double_double
from gramfit.core.panel import pack_panel
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array, Precision, RealArray
from gramfit.kernels.numpy.blocks import get_block_rows, sum_blocks
from gramfit.kernels.numpy.inner_products import compute_inner_products, split_slices
from gramfit.kernels.protocol import MomentSums

_CHAIN_ROWS = 256  # per BLAS product; over more rows, rounding errors of equal rows accumulate
_CHAINS_PER_BLOCK = 64  # summed in float64
_MAX_UNTHREADED_WORK = 400_000  # rows * columns²; OpenBLAS starts its own threads at 440,000
_MAX_SLICED_ROWS = 4096  # each slice holds fewer bits as the row count grows
_BLAS_BLOCK_ROWS = 1024  # BLAS needs this many rows to be efficient on a wide block
_MIN_BLAS_THREADED_COLUMNS = 96  # from here on, BLAS's threads replace the thread pool


def compute_moments(
    block: RowBlock, transform: ColumnTransform, precision: Precision, threads: int | None
) -> MomentSums:
    is_double_double = precision is Precision.DOUBLE_DOUBLE
    size, targets = transform.design_column_count, transform.n_targets
    width = size + targets
    chain = min(_CHAIN_ROWS, max(16, _MAX_UNTHREADED_WORK // width**2 // 16 * 16))

    def multiply(a: Float64Array, b: Float64Array) -> Float64Array:
        # a @ a.T costs half of a general product, which outweighs the unused rows.
        products = (a @ b.T)[:size] if targets <= size else a[:size] @ b.T
        return np.concatenate([products.ravel(), np.einsum("ij,ij->i", a[size:], b[size:])])

    def compute_block_moments(part: RowBlock) -> RealArray:
        panel = pack_panel(part, transform, precision)
        if is_double_double:
            slices = split_slices(panel)
            return compute_inner_products(slices, slices, multiply)
        chained_rows = panel.shape[1] // chain * chain
        if size >= _MIN_BLAS_THREADED_COLUMNS or targets > size or not chained_rows:
            return multiply(panel, panel)
        chains = panel[:, :chained_rows].reshape(width, -1, chain).transpose(1, 0, 2)
        sums = (chains @ chains.transpose(0, 2, 1)).sum(axis=0)
        remainder = multiply(panel[:, chained_rows:], panel[:, chained_rows:])
        return remainder + np.concatenate([sums[:size].ravel(), sums.diagonal()[size:]])

    if size >= _MIN_BLAS_THREADED_COLUMNS:
        rows, threads = _BLAS_BLOCK_ROWS, 1
    elif is_double_double:
        rows = min(get_block_rows(transform), _MAX_SLICED_ROWS)
    else:
        rows = min(2 * get_block_rows(transform), _CHAINS_PER_BLOCK * chain)
    total = sum_blocks(block, rows, threads, size * width + targets, compute_block_moments)
    products = to_double_double(total.hi[: size * width].reshape(size, width))
    products.lo = total.lo[: size * width].reshape(size, width)
    squares = total[size * width :]
    n_rows, max_weight = block.n_rows, 1.0
    if block.weights is not None:
        n_rows = int(np.count_nonzero(block.weights))
        max_weight = float(block.weights.max(initial=0))
    with np.errstate(all="ignore"):
        max_weight = float(np.ldexp(max_weight, -transform.weight_exponent))
    if is_double_double:
        return MomentSums(products, squares, n_rows, max_weight)
    return MomentSums(products.hi, squares.hi, n_rows, max_weight)
