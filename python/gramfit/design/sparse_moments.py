"""The moments of sparse rows, from SciPy's sparse products."""

import numpy as np
from scipy import sparse

from gramfit.core.double_double import DoubleDouble, sqrt, to_double_double, to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import Float64Array, Precision, RealArray
from gramfit.design.sparse_rows import SparseRows, replace_values

_PRODUCT_COST = 400  # of a product in a sparse Gram matrix, relative to a dense one
_MAX_WEIGHT_RATIO = 1e8  # to the median; above it, columns need shifts, which fill in the zeros
_MAX_SEQUENTIAL_TERMS = 256  # a float64 sum of these is within FLOAT64_MOMENT_ERROR
_SLICE_BITS = 26  # two slices multiply and sum within float64's 53 bits
# After this many slices, the remainder is so small that its products may round.
_EXACT_SLICE_COUNTS = {Precision.FLOAT64: 1, Precision.DOUBLE_DOUBLE: 4}


def is_sparse_product_faster(matrix: sparse.csr_array) -> bool:
    """Return whether the Gram matrix of `matrix` takes longer from dense blocks."""
    row_lengths = np.diff(matrix.indptr).astype(np.float64)
    return bool(_PRODUCT_COST * (row_lengths**2).sum() < matrix.shape[0] * matrix.shape[1] ** 2)


def compute_sparse_moments(
    rows: SparseRows, storage_epsilon: Float64Array, precision: Precision
) -> MomentMatrix | None:
    """Return the moments in at least `precision`, or None if the weights are too uneven."""
    transform, weights = rows.transform, rows.targets.weights
    max_weight = float(weights.max())
    if max_weight > _MAX_WEIGHT_RATIO * np.median(weights):
        return None
    sums = _compute_float64_sums(rows) if precision is Precision.FLOAT64 else None
    products, squares = sums or _compute_double_double_sums(rows)
    log_weights = float(np.log(np.ldexp(weights, transform.weight_exponent)).sum())
    return MomentMatrix(
        transform, products, squares, len(weights), max_weight, storage_epsilon, log_weights
    )


def _compute_float64_sums(rows: SparseRows) -> tuple[RealArray, RealArray] | None:
    """Return None if some column is so long that SciPy's sequential sums could lose digits."""
    x, (targets, weights), size = rows.x, rows.targets, rows.transform.design_column_count
    transposed = x.T.tocsr()
    if np.diff(transposed.indptr).max(initial=0) > _MAX_SEQUENTIAL_TERMS:
        return None
    if rows.has_weights:
        transposed.data *= weights[transposed.indices]
    weighted = np.ascontiguousarray(targets.T) * weights  # NumPy sums the last axis pairwise
    products = np.empty((size, size + targets.shape[1]))
    gram = (transposed @ x).toarray()
    products[1:, 1:size] = (gram + gram.T) / 2 if rows.has_weights else gram
    products[1:, 0] = products[0, 1:size] = transposed @ np.ones(len(weights))
    products[1:, size:] = transposed @ targets
    products[0, 0], products[0, size:] = weights.sum(), weighted.sum(axis=1)
    return products, np.multiply(weighted, targets.T, order="C").sum(axis=1)


def _compute_double_double_sums(rows: SparseRows) -> tuple[RealArray, RealArray]:
    weights = rows.targets.weights
    blocks = [sparse.csr_array(np.ones((len(weights), 1))), rows.x]
    panel = sparse.hstack([*blocks, sparse.csr_array(rows.targets.values)], format="csr")
    values: RealArray = panel.data
    if rows.has_weights:
        entry_rows = np.repeat(np.arange(len(weights)), np.diff(panel.indptr))
        values = sqrt(to_double_double(weights))[entry_rows] * values
    return compute_sparse_products(panel, values, rows.transform.design_column_count)


def compute_sparse_products(
    panel: sparse.csr_array,
    values: RealArray,
    size: int,
    precision: Precision = Precision.DOUBLE_DOUBLE,
) -> tuple[DoubleDouble, DoubleDouble]:
    """Return the first `size` rows of AᵀA and the rest of its diagonal, accurate to `precision`.

    A has the sparsity pattern of `panel`, and the entries `values`.
    """
    exact_count = _EXACT_SLICE_COUNTS[precision]
    slices = _split_values(panel, values, exact_count)
    products = to_double_double(np.zeros((size, panel.shape[1])))
    squares = to_double_double(np.zeros(panel.shape[1] - size))
    for first, left in enumerate(slices):
        transposed = left.T.tocsr()
        for second in range(first, min(len(slices), exact_count + 2 - first)):
            part = (transposed @ slices[second]).tocoo()
            for row, column in [part.coords, part.coords[::-1]][: 1 + (second > first)]:
                is_product, is_square = row < size, (row >= size) & (row == column)
                products[row[is_product], column[is_product]] += part.data[is_product]
                squares[row[is_square] - size] += part.data[is_square]
    return products, squares


def _split_values(
    panel: sparse.csr_array, values: RealArray, exact_count: int
) -> list[sparse.csr_array]:
    """Return matrices that sum to `values`, each on a grid for which its products are exact.

    Indicators and counts fit the first slice, so the later ones hold only real-valued columns.
    """
    slices: list[sparse.csr_array] = []
    while (leading := to_float64(values)).any():
        if len(slices) < exact_count:
            norms = np.sqrt(np.bincount(panel.indices, leading * leading, panel.shape[1]))
            anchor = np.ldexp(1.5, np.frexp(norms)[1] + 52 - _SLICE_BITS).take(panel.indices)
            leading = (leading + anchor) - anchor
        elif isinstance(values, DoubleDouble):
            values = values.hi
        slices.append(replace_values(panel, leading).copy())
        slices[-1].eliminate_zeros()
        values = values - leading
    return slices
