"""The exact least-squares solution and its factor, on which dense inference is based."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gramfit.core.double_double import to_double_double, to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.solution import USE_NORMAL_SOLVER, Solution
from gramfit.core.types import Float64Array
from gramfit.inference.protocol import InferenceError
from gramfit.inference.whitening import Whitening, compute_row_norms
from gramfit.kernels import Backend
from gramfit.solvers.normal_equation import solve_moments

_MAX_DISTANCE = 0.1  # in standard errors, from an iterative solution to the minimum


@dataclass(frozen=True, eq=False)
class InferenceContext:
    """Norms are in the units of `whitening.transform`, with one entry for each target."""

    whitening: Whitening
    moments: MomentMatrix  # shifted, even without an intercept
    residual_df: int
    residual_norm: Float64Array  # sqrt(Σ w r²)

    @cached_property
    def residual_sd(self) -> Float64Array:
        return self.residual_norm / math.sqrt(self.residual_df)


def make_context(solution: Solution, options: FitOptions, backend: Backend) -> InferenceContext:
    """Return the context of a finalized `solution`, or raise InferenceError."""
    exact: Solution | None = solution
    if solution.solver != "normal" and solution.moments and not solution.inference_error:
        exact = solve_moments(solution.moments, replace(options, solver="normal"), backend)
        exact = exact and exact.finalize(options)
    if exact and exact.inference_error:
        raise InferenceError(exact.inference_error)
    if exact is None or exact.moments is None or exact.factor is None:
        raise InferenceError(f"The moments of this solve hold too few digits. {USE_NORMAL_SOLVER}")
    whitening = Whitening.from_factor(exact.moments, exact.factor, backend.kernels)
    residual_norm = exact.metrics.scale_residual_norm(whitening.transform)
    context = InferenceContext(whitening, exact.moments, exact.residual_df, residual_norm)
    if exact is not solution and not _is_at_minimum(solution.theta, context):
        raise InferenceError(
            f"The solver stopped short of the least-squares solution. {USE_NORMAL_SOLVER}"
        )
    return context


def _is_at_minimum(theta: Float64Array, context: InferenceContext) -> bool:
    whitening = context.whitening
    error = whitening.transform.from_theta(to_double_double(theta)) - whitening.coefficients
    distance = compute_row_norms((to_float64(whitening.factor.matrix) @ to_float64(error)).T)
    return bool(np.all(distance <= _MAX_DISTANCE * context.residual_sd))
