"""Coordinates in which the design is orthonormal: z = U⁻ᵀ f, for the factor U and a design row f.

Only the map to these coordinates is ill-conditioned. It runs in the precision of the factor, and
everything after it is accurate in float64.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.double_double import match_precision, to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.solution import CholeskyFactor
from gramfit.core.types import BoolArray, Float64Array, Int64Array, RealArray
from gramfit.kernels.protocol import Kernels
from gramfit.solvers import rank
from gramfit.solvers.precision import FLOAT64_MOMENT_ERROR

NULL_MARGIN = 4.0  # a row violates a relation beyond this multiple of the rank tolerance


@dataclass(frozen=True, eq=False)
class Whitening:
    """The Cholesky `factor` of `moments`. Both have the same transform."""

    moments: MomentMatrix
    factor: CholeskyFactor
    kernels: Kernels

    @classmethod
    def from_factor(
        cls, moments: MomentMatrix, factor: CholeskyFactor, kernels: Kernels
    ) -> Whitening:
        if not np.array_equal(moments.transform.shift, factor.transform.shift):
            moments = moments.apply_transform(factor.transform)
        return cls(moments, factor, kernels)

    @classmethod
    def from_moments(
        cls, moments: MomentMatrix, kernels: Kernels, threads: int | None
    ) -> Whitening:
        """Factorize [1, terms] without a penalty, whichever model was fitted."""
        # A float32 or float16 column that varies only in its last bits is still not constant.
        variance, squared_mean = moments.compute_variance_and_squared_mean()
        epsilon = moments.storage_epsilon
        is_near_constant = variance <= (NULL_MARGIN * epsilon) ** 2 * squared_mean
        epsilon = np.where(is_near_constant, np.minimum(epsilon, np.finfo(float).eps), epsilon)
        moments = replace(moments, storage_epsilon=epsilon)
        tolerance = _get_moment_error(moments) * to_float64(moments.gram).diagonal()
        margin = rank.compute_rounding_error_bound(moments) + np.diag(tolerance)
        matrix = rank.factorize_rank_revealing(moments.gram, margin, 0.0, kernels, threads)
        return cls(moments, CholeskyFactor(moments.transform, matrix), kernels)

    @property
    def transform(self) -> ColumnTransform:
        return self.factor.transform

    @property
    def moment_error(self) -> float:
        return _get_moment_error(self.moments)

    @cached_property
    def independent(self) -> Int64Array:
        """The indices of the design columns that have a coordinate."""
        return np.flatnonzero(to_float64(self.factor.matrix).diagonal())

    @cached_property
    def dependent(self) -> Int64Array:
        """The design column indices of the redundant terms."""
        return 1 + np.flatnonzero(to_float64(self.factor.matrix).diagonal()[1:] == 0)

    @cached_property
    def inverse(self) -> RealArray:
        """U⁻¹, as (design columns, coordinates)."""
        identity = np.eye(self.transform.design_column_count)
        return self.solve(identity[:, self.independent], transposed=False)

    @cached_property
    def whitened_coefficients(self) -> RealArray:
        """U⁻ᵀ XᵀWy, with zero rows for the design columns that have no coordinate."""
        return self.solve(self.moments.cross, transposed=True)

    @cached_property
    def coefficients(self) -> RealArray:
        """The least-squares coefficients under `transform`, in the precision of the factor."""
        return self.solve(self.whitened_coefficients, transposed=False)

    @cached_property
    def amplification(self) -> float:
        """The factor by which a relative error in the design columns grows in a coordinate."""
        return float(self.compute_magnitudes(self.inverse).max(initial=1.0))

    @cached_property
    def null_vectors(self) -> RealArray:
        """(design columns, dependent): the combinations that are zero on the training rows."""
        error_bound = rank.compute_rounding_error_bound(self.moments)
        diagonal = to_float64(self.moments.gram).diagonal()
        return rank.compute_null_vectors(
            self.factor, self.dependent, diagonal, error_bound, self.kernels
        )

    @cached_property
    def theta_coordinates(self) -> Float64Array:
        """(design columns, coordinates): each reported coefficient as a linear combination."""
        transform, inverse = self.transform, self.inverse
        if len(self.dependent) and transform.terms.degree > 1:
            inverse = rank.zero_dropped_coefficients(
                inverse, self.null_vectors, self.dependent, transform
            )
        return self._remove_shift(inverse)

    @cached_property
    def null_support(self) -> BoolArray:
        """(design columns, dependent): the reported coefficients in each null vector."""
        if not len(self.dependent):
            return np.zeros((self.transform.design_column_count, 0), bool)
        support = find_violations(
            self.theta_coordinates,
            self._remove_shift(self.null_vectors),
            self.compute_null_tolerances(self.moments.storage_epsilon),
        )
        support[self.dependent] = np.eye(len(self.dependent), dtype=bool)
        return support

    def solve(self, right_hand_side: RealArray, *, transposed: bool) -> RealArray:
        matrix = self.factor.matrix
        right_hand_side = match_precision(matrix, right_hand_side)
        return self.kernels.solve_triangular(matrix, right_hand_side, transposed)

    def compute_magnitudes(self, combinations: RealArray) -> Float64Array:
        """Return the norm of each column of `combinations` on the data, without cancellation."""
        column_norms = np.sqrt(self.moments.diagonal[: len(combinations)])
        return compute_row_norms(to_float64(combinations).T * column_norms)

    def compute_null_tolerances(self, storage_epsilon: Float64Array) -> Float64Array:
        """Bound the rounding error of each null vector, on rows with this `storage_epsilon`."""
        vectors = to_float64(self.null_vectors)
        epsilon = np.maximum(self.moments.storage_epsilon, storage_epsilon)
        bound = rank.compute_rounding_error_bound(replace(self.moments, storage_epsilon=epsilon))
        variance = np.abs((vectors * (bound @ vectors)).sum(axis=0))
        error = self.moment_error
        if not self.moments.is_double_double:
            # The worst case would hide real terms. Treat the unresolved residual as independent
            # across rows, and add the first-order error of the solve.
            error = error / self.moments.n_rows + (error * self.amplification) ** 2
        variance += error * self.compute_magnitudes(vectors) ** 2
        return np.asarray(NULL_MARGIN * np.sqrt(variance))

    def _remove_shift(self, combinations: RealArray) -> Float64Array:
        unshifted = self.transform.translate_coefficients(combinations, self.transform.unshifted)
        return np.asarray(to_float64(unshifted))


def find_violations(
    coordinates: Float64Array, null_values: Float64Array, tolerances: Float64Array
) -> BoolArray:
    """Return (rows, null vectors): where `null_values` is nonzero beyond rounding error.

    The error of a null vector affects a row in proportion to the norm of its `coordinates`.
    """
    return np.asarray(np.abs(null_values) > np.outer(compute_row_norms(coordinates), tolerances))


def compute_row_norms(rows: Float64Array) -> Float64Array:
    """Return the Euclidean norm of each row, even if its square overflows or underflows."""
    with np.errstate(all="ignore"):
        norms: Float64Array = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        is_extreme = ~((norms > 1e-140) & (norms < 1e140))
        if is_extreme.any():
            norms[is_extreme] = np.hypot.reduce(rows[is_extreme], axis=1, initial=0.0)
    return norms


def _get_moment_error(moments: MomentMatrix) -> float:
    """Return the error bound of a moment, relative to the norms of its two columns."""
    return rank.DOUBLE_DOUBLE_PIVOT_TOLERANCE if moments.is_double_double else FLOAT64_MOMENT_ERROR
