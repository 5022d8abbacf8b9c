"""Least squares with non-negative coefficients, from the moments.

SciPy's NNLS on the factor proposes which terms are free. Lawson and Hanson's exchange steps, in the
precision of the moments, then correct that choice, so the answer is as accurate as any other fit's.
"""

from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.optimize import nnls

from gramfit.core.double_double import match_precision, to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.penalty import Penalty
from gramfit.core.solution import FitMetrics, Solution
from gramfit.core.types import BoolArray, Float64Array, Precision, RealArray
from gramfit.kernels import Backend
from gramfit.kernels.protocol import Kernels
from gramfit.solvers import rank
from gramfit.solvers.normal_equation import (
    NormalEquationSolver,
    compute_finite_theta,
    solve_double_double,
)
from gramfit.solvers.precision import FLOAT64_MOMENT_ERROR
from gramfit.solvers.problem import Problem
from gramfit.solvers.quadratic import complete_coefficients, compute_quadratic_form

_NNLS_STEPS_PER_TERM = 30  # SciPy's default of 3 runs out on ill-conditioned terms


class NonnegativeSolver:
    """The Solver for positive=True."""

    def get_unsupported_reason(self, problem: Problem) -> str | None:
        return None if problem.options.positive else "This solver is for positive=True."

    def solve(self, problem: Problem) -> Solution:
        options, backend = problem.options, problem.backend
        solution = _apply_constraints(NormalEquationSolver().solve(problem), options, backend)
        if solution is None:
            unconstrained = solve_double_double(
                problem.get_moments(Precision.DOUBLE_DOUBLE), options, backend
            )
            solution = _apply_constraints(unconstrained, options, backend)
        assert solution is not None
        return solution


def _apply_constraints(
    unconstrained: Solution, options: FitOptions, backend: Backend
) -> Solution | None:
    moments, transform = unconstrained.moments, unconstrained.transform
    assert moments is not None
    if (unconstrained.theta[1:] >= 0).all():
        return unconstrained
    # A subset of the terms is no worse conditioned, but unshifted powers are.
    if transform.terms.degree > 1 and not moments.is_double_double:
        return None
    penalty = Penalty.from_options(options, transform.terms.count).compute_gram_diagonal(transform)
    with np.errstate(all="ignore"):
        system, cross = _make_system(moments, unconstrained, penalty, options, backend)
        slopes = match_precision(cross, np.zeros(cross.shape))
        for target in range(transform.n_targets if system.is_allowed.any() else 0):
            slopes[:, target : target + 1] = system.minimize(cross[:, target : target + 1])

        shifted, unshifted = complete_coefficients(moments, slopes, options.intercept)
        metrics = FitMetrics.from_sums(
            transform,
            moments.total_weight,
            to_float64(moments.compute_residual_products(shifted)[1]),
            moments.compute_total_squares(options.intercept),
            (penalty[:, None] * to_float64(slopes) * to_float64(slopes)).sum(axis=0),
        )
        theta = compute_finite_theta(unshifted, transform)
    return replace(
        unconstrained, theta=theta, transformed_coefficients=to_float64(shifted), metrics=metrics
    )


def _make_system(
    moments: MomentMatrix,
    unconstrained: Solution,
    penalty: Float64Array,
    options: FitOptions,
    backend: Backend,
) -> tuple[_NonnegativeSystem, RealArray]:
    """Return the normal equation in the reported terms, with the intercept eliminated."""
    transform = moments.transform
    gram, cross = compute_quadratic_form(moments, options.intercept)
    gram = gram + np.diag(penalty)

    diagonal = to_float64(gram).diagonal()
    is_allowed = diagonal > 0
    is_allowed[0] = False
    error = rank.DOUBLE_DOUBLE_PIVOT_TOLERANCE if moments.is_double_double else FLOAT64_MOMENT_ERROR
    pivot_tolerance = error * diagonal
    if unconstrained.redundant:
        pivot_tolerance = (
            pivot_tolerance
            + rank.compute_rounding_error_bound(
                moments.apply_transform(transform.unshifted)
            ).diagonal()
        )
        is_allowed[1 + np.array(unconstrained.redundant)] &= options.redundant != "drop"
    return _NonnegativeSystem(
        gram, pivot_tolerance, is_allowed, error, backend.kernels, options.threads
    ), cross


@dataclass(frozen=True, eq=False)
class _NonnegativeSystem:
    gram: RealArray
    pivot_tolerance: Float64Array  # the rounding error bound of each diagonal entry
    is_allowed: BoolArray  # the terms that may be above zero
    error: float  # of an entry, relative to the norms of its two columns
    kernels: Kernels
    threads: int | None

    def minimize(self, right_hand_side: RealArray) -> RealArray:
        """Return the x ≥ 0 that minimizes xᵀ gram x - 2 right_hand_sideᵀx."""
        x = self._solve_free_terms(self._propose_free_terms(right_hand_side), right_hand_side)
        while (to_float64(x) < 0).any():
            x = self._solve_free_terms(to_float64(x)[:, 0] > 0, right_hand_side)
        norms = np.sqrt(np.abs(to_float64(self.gram).diagonal()))
        is_rejected, visited = ~self.is_allowed, set()
        while True:
            free = to_float64(x)[:, 0] > 0
            descent = np.where(
                free | is_rejected, 0.0, to_float64(right_hand_side - self.gram @ x)[:, 0] / norms
            )
            entering = int(descent.argmax())
            if descent[entering] <= self.error * (norms @ to_float64(x))[0]:
                return x
            visited.add(free.tobytes())
            candidate = self._exchange_term(x, entering, right_hand_side)
            # Exact arithmetic never returns to a set of terms, so this gradient is rounding error.
            if (to_float64(candidate)[:, 0] > 0).tobytes() in visited:
                is_rejected[entering] = True
            else:
                x, is_rejected = candidate, ~self.is_allowed

    def _propose_free_terms(self, right_hand_side: RealArray) -> BoolArray:
        upper = self._factorize(self.is_allowed)
        matrix = to_float64(upper)
        norms = np.linalg.norm(matrix, axis=0)
        target = to_float64(
            self.kernels.solve_triangular(upper, right_hand_side[self.is_allowed], True)
        )[:, 0]
        free = np.zeros_like(self.is_allowed)
        if target.any():
            matrix, target = matrix / np.where(norms > 0, norms, 1.0), target / np.abs(target).max()
            coefficients, _ = nnls(matrix, target, maxiter=_NNLS_STEPS_PER_TERM * len(target))
            free[self.is_allowed] = coefficients > 0
        return free

    def _exchange_term(self, x: RealArray, entering: int, right_hand_side: RealArray) -> RealArray:
        """Free the term `entering`, and step to the new minimum, fixing each blocking term at 0."""
        point = to_float64(x)[:, 0]
        free = point > 0
        free[entering] = True
        minimizer = self._solve_free_terms(free, right_hand_side)
        if not to_float64(minimizer)[free].all():
            return x  # the term is a combination of the free ones
        while (is_negative := to_float64(minimizer)[:, 0] < 0).any():
            direction = to_float64(minimizer)[:, 0] - point
            step_lengths = np.where(is_negative, point / -direction, np.inf)
            point = np.maximum(point + step_lengths.min() * direction, 0.0)
            free[step_lengths.argmin()] = False
            minimizer = self._solve_free_terms(free, right_hand_side)
        return minimizer

    def _solve_free_terms(self, free: BoolArray, right_hand_side: RealArray) -> RealArray:
        """Return the minimizer over the free terms, with 0 for the redundant ones."""
        x = match_precision(self.gram, np.zeros(right_hand_side.shape))
        if free.any():
            x[free] = rank.solve_cholesky(
                self._factorize(free), right_hand_side[free], self.kernels
            )
        return x

    def _factorize(self, free: BoolArray) -> RealArray:
        gram, pivot_tolerance = self.gram[np.ix_(free, free)], np.zeros(np.count_nonzero(free))
        return rank.factorize_rank_revealing(
            gram, np.diag(self.pivot_tolerance[free]), pivot_tolerance, self.kernels, self.threads
        )
