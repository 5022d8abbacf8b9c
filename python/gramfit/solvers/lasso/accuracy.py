"""Whether a lasso solution from float64 moments meets the accuracy guarantee."""

from collections.abc import Callable

import numpy as np

from gramfit.core.double_double import to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.threads import split_range
from gramfit.core.types import Float64Array, Int64Array, Precision
from gramfit.solvers.lasso.active_set import ActiveSet
from gramfit.solvers.precision import COEFFICIENT_TOLERANCE, FLOAT64_MOMENT_ERROR, make_probes
from gramfit.solvers.quadratic import compute_centered_norms

_PROBE_COUNT = 4
_BLOCK_VALUES = 1 << 16
_RELATION_TOLERANCE = 1e-24  # of Σ w (f·v)², relative to the squares of the terms that cancel


class Float64Check:
    """Checks for float64 `moments`. `get_moments` gives the same rows in another precision."""

    def __init__(
        self,
        moments: MomentMatrix,
        norms: Float64Array,
        intercept: bool,
        get_moments: Callable[[Precision], MomentMatrix],
    ) -> None:
        self._moments, self._norms = moments, norms
        self._intercept, self._get_moments = intercept, get_moments
        transform, weight = moments.transform, moments.total_weight
        self._probes = (
            make_probes(len(norms))[:, :_PROBE_COUNT] * norms[:, None] / _PROBE_COUNT**0.5
        )
        offset = transform.compute_offset(transform.unshifted)
        self._means = transform.translate_monomials(moments.gram[:, :1], offset)[:, 0] / weight
        self._deviations = compute_centered_norms(moments) / weight**0.5  # upper bounds
        means = moments.compute_means()[transform.terms.n_variables :]
        self._target_means = np.ldexp(means, -transform.target_exponent)
        self._target_deviations = np.sqrt(moments.compute_total_squares(True) / weight)
        self._estimated_terms: Int64Array | None = None
        self._verified_terms: set[bytes] = set()

    def is_accurate(self, search: ActiveSet, target: int, slopes: Float64Array) -> bool:
        """Estimate the error of each column of `slopes` from perturbations of the moments.

        The factor of `search` must hold their terms. Further terms only raise the estimate.
        """
        indices = search.factor.indices
        if indices is not self._estimated_terms:
            response = search.factor.solve(self._probes[indices])
            self._estimated_terms = indices
            self._sensitivity = np.sqrt(np.einsum("ij,ij->i", response, response))[:, None]
            self._intercept_sensitivity = np.linalg.norm(self._means[indices] @ response)
        values, unit = slopes[indices], self._target_deviations[target]
        magnitudes = np.sqrt(search.target_norm**2 + self._norms[indices] ** 2 @ values**2)
        errors = FLOAT64_MOMENT_ERROR / COEFFICIENT_TOLERANCE * magnitudes
        scale = np.maximum(np.abs(values), unit / self._deviations[indices, None])
        if (self._sensitivity * errors > scale).any():
            return False
        intercepts = np.abs(self._target_means[target] - self._means[indices] @ values)
        is_inaccurate = self._intercept_sensitivity * errors > np.maximum(intercepts, unit)
        return not (self._intercept and is_inaccurate.any())

    def are_relations_exact(self, null_vectors: Float64Array) -> bool:
        """Return whether double-double moments confirm the relations that float64 ones propose."""
        keys = [bits.tobytes() for bits in np.packbits(null_vectors.T != 0, axis=1)]
        vectors = null_vectors[:, [key not in self._verified_terms for key in keys]]
        if not vectors.size:
            return True
        exact = self._get_moments(Precision.DOUBLE_DOUBLE)
        if not np.array_equal(exact.transform.exponent, self._moments.transform.exponent):
            exact = exact.apply_transform(self._moments.transform)
        bounds = _RELATION_TOLERANCE * self._norms**2 @ vectors**2
        weight_change = self._moments.transform.weight_exponent - exact.transform.weight_exponent
        shifted = exact.transform.unshifted.translate_coefficients(vectors, exact.transform)
        shifted[0] *= not self._intercept
        squares = _sum_squares(exact, shifted.T, self._intercept)
        if is_exact := bool((squares <= np.ldexp(bounds, weight_change)).all()):
            self._verified_terms.update(keys)
        return is_exact


def _sum_squares(moments: MomentMatrix, vectors: Float64Array, centered: bool) -> Float64Array:
    """Return Σ w (f·v)² for each row v of `vectors`, reading only the moments of its terms."""
    is_used = vectors != 0
    is_used[:, 0] = True
    sizes, result = is_used.sum(axis=1), np.empty(len(vectors))
    for size in np.unique(sizes).tolist():
        group = np.flatnonzero(sizes == size)
        for span in split_range(len(group), max(1, _BLOCK_VALUES // size**2)):
            rows = group[span]
            terms = is_used[rows].nonzero()[1].reshape(-1, size)
            values = vectors[rows[:, None], terms]
            gram = moments.products[terms[:, :, None], terms[:, None, :]]
            products = (gram * values[:, None, :]).sum(2)
            squares = (products * values).sum(1)
            if centered:
                squares = squares - products[:, 0] * products[:, 0] / moments.products[0, 0]
            result[rows] = to_float64(squares)
    return result
