"""Projecting the effects out of the columns, to the precision that the accuracy guarantee needs."""

from dataclasses import dataclass, replace

import numpy as np

from gramfit.core.double_double import to_double_double
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.types import Float64Array, Precision, RealArray
from gramfit.kernels import Backend
from gramfit.solvers.absorption.protocol import OVERFLOW_MESSAGE, EffectData
from gramfit.solvers.absorption.system import EffectFit, EffectSystem
from gramfit.solvers.rank import ROUNDING_ERROR_FACTOR, solve_cholesky

# The largest error of a within-transformed column, relative to the part of it that the other
# columns leave unexplained. Robust errors are first order in it. Coefficients are second order,
# except for the rounding of the subtraction, which _ROUNDING_ERROR overstates 100 times.
_MAX_RELATIVE_ERROR = 1e-9
_ROUNDING_ERROR = 1e-14
# Where moments are subtracted, that part must keep this share of a column's sum of squares, times
# the root of the column count. The residuals, which need only 8 digits, must keep the second share.
_MIN_COLUMN_SHARE = 5e-4
_MIN_RESIDUAL_SHARE = 1e-5
_REFINED_RELATIVE_ERROR = 1e-11
_STEP_ERROR = 1e-12  # overstated, so that a step that shrinks a column tenfold is not the last
_MIN_ERROR_IN_RESOLUTIONS = 1e-3
_MAX_REFINEMENT_STEPS = 6


@dataclass(frozen=True, eq=False)
class Projection:
    """The effects in each column of [X y], under the transform of the data, and what they leave.

    Norms are weighted, and exclude the singleton rows.
    """

    values: list[RealArray]  # double-double if and only if `moments` are
    moments: MomentMatrix  # of the within-transformed rows; singleton rows are 0, and are counted
    centered_norms: Float64Array  # of the original columns, about their means
    norms: Float64Array  # of the original columns, about 0

    @property
    def rounding_errors(self) -> Float64Array:
        """A bound on the norm of the storage rounding of each column of X."""
        epsilon = self.moments.storage_epsilon
        return ROUNDING_ERROR_FACTOR * epsilon * self.norms[: len(epsilon)]


def project_columns(
    data: EffectData, system: EffectSystem, backend: Backend, threads: int | None
) -> Projection:
    """Return the first of three projections whose error estimate meets the accuracy guarantee.

    The first subtracts the effects' share from the moments, the second reads the rows minus their
    effects, and the third refines the effects in double-double.

    Raises:
        ValueError: If the effects do not converge.
    """
    fit = system.solve(data.level_sums, data.norms)

    def make_projection(values: list[RealArray], moments: MomentMatrix) -> Projection:
        centered_norms = np.sqrt(fit.squares + abs(moments.diagonal[1:]))
        mean = fit.mean + np.ldexp(data.transform.shift, -data.transform.exponent)
        if not np.isfinite(centered_norms).all():
            raise ValueError(OVERFLOW_MESSAGE)
        norms = np.hypot(centered_norms, mean * np.sqrt(system.total_weight))
        return Projection(values, moments, centered_norms, norms)

    moments = data.compute_moments()
    projection = make_projection(fit.values, _subtract_products(moments, fit.products))
    squares = moments.diagonal[1:] + fit.value_norms**2
    if _is_float64_sufficient(projection, fit, squares, backend, threads):
        return projection
    moments = data.compute_within_moments(fit.values, Precision.FLOAT64)
    projection = make_projection(fit.values, moments)
    if _is_float64_sufficient(projection, fit, np.zeros(len(squares)), backend, threads):
        return projection
    norms = _compute_within_norms(projection)
    values = list(map(to_double_double, fit.values))
    for _ in range(_MAX_REFINEMENT_STEPS):
        correction = system.solve(data.compute_within_sums(values), norms)
        values = [old + new for old, new in zip(values, correction.values, strict=True)]
        mean, squares = system.measure_values(values)
        fit = fit._replace(mean=mean, squares=squares)
        projection = make_projection(
            values, data.compute_within_moments(values, Precision.DOUBLE_DOUBLE)
        )
        error = correction.error + _STEP_ERROR * norms
        norms = _compute_within_norms(projection)
        resolution = data.compute_resolution(projection.centered_norms, projection.norms)
        if (
            error <= _REFINED_RELATIVE_ERROR * norms + _MIN_ERROR_IN_RESOLUTIONS * resolution
        ).all():
            return projection
    raise ValueError(
        f"The absorbed effects did not converge in {system.schur.iteration_count:,} iterations: "
        "they are nearly collinear, or the weights differ too much. Absorb fewer effects, or "
        "reduce the largest weights."
    )


def _subtract_products(moments: MomentMatrix, products: Float64Array) -> MomentMatrix:
    count, within = len(moments.storage_epsilon), moments.products.copy()
    within[1:, 1:] -= products[:count]
    squares = moments.squares - products.diagonal()[count:]
    return replace(moments, transform=moments.transform.unshifted, products=within, squares=squares)


def _compute_within_norms(projection: Projection) -> Float64Array:
    return np.asarray(np.sqrt(abs(projection.moments.diagonal[1:])))


def _is_float64_sufficient(
    projection: Projection,
    fit: EffectFit,
    subtracted_squares: Float64Array,
    backend: Backend,
    threads: int | None,
) -> bool:
    """Whether every combination of the columns of X and one target far exceeds its error.

    `subtracted_squares` are the sums of squares that cancelled in the moments of `projection`.
    """
    moments, count = projection.moments, len(projection.moments.storage_epsilon)
    if moments.has_extreme_weights:
        return False
    errors = fit.error + _ROUNDING_ERROR * (projection.norms + fit.singleton_norms)
    margin = (errors / _MAX_RELATIVE_ERROR) ** 2
    margin[:count] += (2 * projection.rounding_errors) ** 2
    margin[:count] += _MIN_COLUMN_SHARE * np.sqrt(count) * subtracted_squares[:count]
    margin[count:] += _MIN_RESIDUAL_SHARE * subtracted_squares[count:]
    tolerance, kernels = np.append(np.inf, np.zeros(count)), backend.kernels
    gram = moments.gram - np.diag(np.append(0.0, margin[:count]))
    if not kernels.factorize_cholesky(gram, tolerance, threads).diagonal()[1:].all():
        return False
    # The residual's margin follows from the coefficients, whose own errors it need not bound.
    upper = kernels.factorize_cholesky(moments.gram, tolerance, threads)
    coefficients = solve_cholesky(upper, moments.cross, kernels)
    column_margin = (errors[:count] / _MAX_RELATIVE_ERROR) ** 2
    column_margin += _MIN_RESIDUAL_SHARE * subtracted_squares[:count]
    residuals = moments.squares - (coefficients * moments.cross).sum(axis=0)
    return bool((residuals > margin[count:] + column_margin @ coefficients[1:] ** 2).all())
