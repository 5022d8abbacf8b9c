"""Σ w r² as a quadratic form in the reported coefficients, with the intercept eliminated.

Penalties and constraints act on these coefficients. All values are in the units of the moments'
transform, and index 0, the constant, is kept but unused.
"""

from dataclasses import replace

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import match_precision
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import Float64Array, Int64Array, RealArray


def compute_quadratic_form(moments: MomentMatrix, intercept: bool) -> tuple[RealArray, RealArray]:
    """Return G and c such that Σ w r² = xᵀGx - 2 cᵀx + constant, for the slopes x."""
    if intercept:
        return compute_centered_products(moments)
    unshifted = moments.apply_transform(moments.transform.unshifted)
    return unshifted.gram, unshifted.cross


def compute_centered_products(moments: MomentMatrix) -> tuple[RealArray, RealArray]:
    """Return the products of the centered, unshifted terms with each other and with the targets."""
    transform, products, size = moments.transform, moments.products, len(moments.products)
    centered = products - products[:, :1] * (products[:1] / products[0, 0])
    centered[0] = centered[:, 0] = 0.0
    if transform.terms.degree == 1:
        return centered[:, :size], centered[:, size:]
    offset = transform.compute_offset(transform.unshifted)
    centered = transform.translate_monomials(centered, offset)
    return transform.translate_monomials(centered[:, :size].T, offset), centered[:, size:]


def compute_centered_norms(moments: MomentMatrix) -> Float64Array:
    """Return the norms to which the errors of `compute_centered_products` are relative."""
    transform = moments.transform
    norms = np.sqrt(moments.diagonal[: transform.design_column_count, None])
    norms[0] = 0.0
    offset = np.abs(transform.compute_offset(transform.unshifted).hi)
    return np.asarray(transform.translate_monomials(norms, offset)[:, 0])


def complete_coefficients(
    moments: MomentMatrix, slopes: RealArray, intercept: bool
) -> tuple[RealArray, RealArray]:
    """Add the best intercept to `slopes`. Return the shifted and the unshifted coefficients."""
    transform = moments.transform
    shifted, unshifted = transform.unshifted.transform_solution(slopes, transform), slopes.copy()
    if intercept:
        shifted[0] = 0.0
        shifted[0] = (moments.cross[:1] - moments.gram[:1] @ shifted)[0] / moments.products[0, 0]
        unshifted[0] = transform.transform_solution(shifted, transform.unshifted)[0]
    return shifted, unshifted


def select_targets(moments: MomentMatrix, targets: Int64Array) -> MomentMatrix:
    """Return `moments` with the `targets`, which may repeat, so that models share a product."""
    size = len(moments.products)
    products = match_precision(moments.products, np.empty((size, size + len(targets))))
    products[:, :size], products[:, size:] = moments.gram, moments.cross[:, targets]
    return replace(
        moments,
        transform=select_transform_targets(moments.transform, targets),
        products=products,
        squares=moments.squares[targets],
    )


def select_transform_targets(transform: ColumnTransform, targets: Int64Array) -> ColumnTransform:
    count = transform.terms.n_variables
    columns = np.concatenate([np.arange(count), count + targets])
    return replace(transform, shift=transform.shift[columns], exponent=transform.exponent[columns])
