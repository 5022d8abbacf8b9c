"""A lasso path from the moments, in the cheapest precision that meets the accuracy guarantee."""

from collections import deque
from dataclasses import replace
from functools import cached_property

import numpy as np

from gramfit.core.blas_threads import limit_blas_threads
from gramfit.core.double_double import match_precision, to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.penalty import Penalty
from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.core.solution import FitMetrics, Solution
from gramfit.core.term_values import TermValues
from gramfit.core.types import Float64Array, Int64Array, Precision, RealArray
from gramfit.solvers import precision
from gramfit.solvers.lasso.accuracy import Float64Check
from gramfit.solvers.lasso.active_set import ActiveSet
from gramfit.solvers.lasso.factor import ActiveFactor, DoubleDoubleFactor, Float64Factor
from gramfit.solvers.lasso.path import PathSettings, PathSolution
from gramfit.solvers.normal_equation import NormalEquationSolver, compute_finite_theta
from gramfit.solvers.problem import Problem
from gramfit.solvers.quadratic import (
    complete_coefficients,
    compute_centered_norms,
    compute_quadratic_form,
    select_targets,
)
lazy from gramfit.solvers.lasso.ties import compute_sharing_step

_MAX_THRESHOLD = 2.0**900
_MAX_UNRESOLVED_VIOLATION = 1e-22  # relative to the magnitude, in double-double


class _InsufficientPrecisionError(Exception):
    """Rounding errors of the moments could break the accuracy guarantee."""


def solve_moment_path(
    problem: Problem, settings: PathSettings, start: Float64Array | None = None
) -> PathSolution:
    """Solve each step of `settings`. `start` is a theta near the solution of the first step.

    Raises:
        ValueError: If the terms are too nearly dependent for double-double.
    """
    if problem.terms.count > MAX_TERMS:
        raise ValueError(
            f"There are {problem.terms.count:,} terms, and a lasso from moments is limited to "
            f"{MAX_TERMS:,}. Pass the rows to gramfit.fit in memory, without absorbed effects."
        )
    unpenalized = _solve_unpenalized_terms(problem)
    if start is None:
        start = np.zeros((1 + problem.terms.count, problem.schema.n_targets))
    for level in (Precision.FLOAT64, Precision.DOUBLE_DOUBLE):
        moments = problem.get_moments(level).to_precision(level)
        # The products are too small for threads, and one thread gives reproducible bits.
        with np.errstate(all="ignore"), limit_blas_threads(1):
            solver = _MomentPathSolver(problem, moments, settings, start, unpenalized)
            try:
                return solver.solve()
            except _InsufficientPrecisionError:
                start = solver.first_theta
    raise ValueError(
        "The terms are too nearly dependent for the lasso to meet its optimality conditions. "
        "Subtract an origin from X, lower the degree, or add a ridge."
    )


def _solve_unpenalized_terms(problem: Problem) -> Solution | None:
    """Return a solution that names the redundant terms among those with no penalty, if any."""
    l2, l1 = problem.penalty
    is_penalized = (l1 > 0) | (l2 > 0)
    if is_penalized.all() or not l1.any():
        return None
    # A ridge of its own sum of squares takes a term out of every relation.
    moments = problem.get_moments(Precision.FLOAT64)
    with np.errstate(all="ignore"):
        norms = precision.compute_error_norms(moments, moments.transform.unshifted)
        exponent = 2 * moments.transform.design_exponent + moments.transform.weight_exponent
        ridge = np.clip(np.ldexp(norms**2, exponent)[1:], 1e-300, 1e300) * is_penalized
    options = replace(
        problem.options,
        ridge=TermValues.from_array(ridge),
        lasso=0.0,
        positive=False,
        redundant="drop",
    )
    solution = NormalEquationSolver().solve(problem.with_options(options))
    return solution if solution.redundant and not problem.options.positive else None


class _MomentPathSolver:
    """All vectors have an entry for each design column, in the units of the moments' transform."""

    def __init__(
        self,
        problem: Problem,
        moments: MomentMatrix,
        settings: PathSettings,
        start: Float64Array,
        unpenalized: Solution | None,
    ) -> None:
        self.problem, self.options, self.moments = problem, problem.options, moments
        self.settings, self.first_theta, self.unpenalized = settings, start.copy(), unpenalized
        self.transform = transform = moments.transform
        self.gram, self.cross = compute_quadratic_form(moments, self.options.intercept)
        size, weight = len(self.gram), moments.total_weight
        if self.options.intercept:
            self.norms = compute_centered_norms(moments)
            self.target_norms = np.sqrt(moments.diagonal[size:])
        else:
            self.norms = precision.compute_error_norms(moments, transform.unshifted)
            self.target_norms = np.sqrt(moments.compute_total_squares(False))
        self.is_allowed = to_float64(self.gram).diagonal() > 0
        self.is_allowed[0] = False
        if unpenalized:
            self.is_allowed[1 + np.array(unpenalized.redundant)] = False
        self.ridge = problem.penalty.compute_gram_diagonal(transform)
        self.thresholds = problem.penalty.compute_thresholds(transform, weight)
        self.check, self.has_relations = None, False
        if not moments.is_double_double:
            self.check = Float64Check(
                moments, self.norms, self.options.intercept, problem.get_moments
            )

    def solve(self) -> PathSolution:
        size, target_count = self.cross.shape
        step_count = len(self.settings.multipliers)
        slopes = match_precision(self.gram, np.zeros((size, step_count * target_count)))
        counts, entry_multiplier = np.zeros(slopes.shape[1], np.int64), 0.0
        # On tall data, one error estimate for all terms of the path usually serves every step.
        can_defer = bool(self.check) and step_count > 1 and self.moments.n_rows > size
        for target in range(target_count):
            columns = slice(target, None, target_count)
            arguments = target, slopes[:, columns], counts[columns]
            search = self._follow_path(*arguments, defers_check=True) if can_defer else None
            search = search or self._follow_path(*arguments, defers_check=False)
            assert search is not None
            error = precision.FLOAT64_MOMENT_ERROR * search.magnitude * self.norms
            bounds = search.gradient, error, self.thresholds[:, target]
            multiplier = compute_entry_multiplier(*bounds, self.options.positive)
            entry_multiplier = max(entry_multiplier, multiplier)
        return self._make_solution(slopes, counts, entry_multiplier)

    def _follow_path(
        self, target: int, slopes: RealArray, counts: Int64Array, *, defers_check: bool
    ) -> ActiveSet | None:
        """Fill `slopes` and `counts` by step. Return None if a deferred check does not suffice."""
        search, thresholds = self._make_search(target), self.thresholds[:, target].copy()
        exponent = self.transform.theta_exponent[:, target]
        point, slopes[:] = np.ldexp(self.first_theta[:, target], -exponent), 0.0
        multipliers, gradients = self.settings.multipliers, deque[Float64Array](maxlen=2)
        for step, multiplier in enumerate(multipliers):
            if step == 0 or self.settings.ridge_per_lasso:
                search.start(search.point if step else point, self._get_ridge(multiplier))
            step_thresholds = np.minimum(thresholds * multiplier, _MAX_THRESHOLD)
            if defers_check and step > 1:
                # While the signs stay the same, the gradient is linear in the multiplier.
                previous_change, change = np.diff(multipliers[step - 2 : step + 1])
                slope = (gradients[1] - gradients[0]) / previous_change
                search.append_predicted_terms(gradients[1] + slope * change, step_thresholds)
            search.minimize(step_thresholds)
            gradients.append(search.gradient)
            if step == 0:
                self.first_theta[:, target] = np.ldexp(search.point, exponent)
            slopes[search.factor.indices, step] = search.values
            counts[step] = len(search.factor.indices)
            if not search.is_resolved and (
                self.check or search.violations.max() > _MAX_UNRESOLVED_VIOLATION * search.magnitude
            ):
                raise _InsufficientPrecisionError
            # Without a lasso, an exact fit ties every term, and any one solution is returned.
            tied = search.get_tied_terms() if self.options.lasso else np.zeros(0, np.int64)
            if len(tied) or self.unpenalized or not defers_check:
                slopes[:, step] = self._finish_step(search, target, slopes[:, step], tied)
            if defers_check and self.has_relations:
                return None
        if defers_check and self.check:
            is_used = slopes.any(axis=1) & self.is_allowed
            earlier = np.setdiff1d(np.flatnonzero(is_used), search.factor.indices)
            if len(earlier) and not search.factor.append(earlier).all():
                return None
            return search if self.check.is_accurate(search, target, slopes) else None
        return search

    def _make_search(self, target: int) -> ActiveSet:
        kernels, options = self.problem.backend.kernels, self.options
        factor: ActiveFactor = (
            DoubleDoubleFactor(self.gram, self.norms, kernels, options.threads)
            if self.moments.is_double_double
            else Float64Factor(
                self.gram, self.norms, self.moments.n_rows - options.intercept, kernels
            )
        )
        cross, norm = self.cross[:, target].copy(), float(self.target_norms[target])
        return ActiveSet(factor, cross, self.norms, norm, self.is_allowed, options.positive)

    def _get_ridge(self, multiplier: float) -> Float64Array:
        if not self.settings.ridge_per_lasso:
            return self.ridge
        return self.ridge + self._unit_ridge * (self.settings.ridge_per_lasso * multiplier)

    @cached_property
    def _unit_ridge(self) -> Float64Array:
        """The Gram diagonal of a ridge of Σ w."""
        ones = np.ones(self.transform.terms.count)
        unweighted = replace(self.transform, weight_exponent=0)
        return Penalty(ones, ones).compute_gram_diagonal(unweighted) * self.moments.total_weight

    def _finish_step(
        self, search: ActiveSet, target: int, slopes: RealArray, tied: Int64Array
    ) -> RealArray:
        """Check the accuracy of `slopes`, the minimum of `search`, and share them among `tied`."""
        factor, count = search.factor, len(search.factor.indices)
        dependent = tied[~factor.append(tied)] if len(tied) else tied
        if self.check and not self.check.is_accurate(search, target, slopes[:, None]):
            raise _InsufficientPrecisionError
        if len(dependent) or self.unpenalized:
            self.has_relations |= len(dependent) > 0
            null = self._compute_null_vectors(factor, dependent)
            if self.check and not self.check.are_relations_exact(null):
                raise _InsufficientPrecisionError
            if self.options.redundant != "drop":
                slopes = self._share_coefficients(search, slopes, null)
        if len(factor.indices) > count:
            factor.remove(np.arange(len(factor.indices)) >= count)
        return slopes

    def _compute_null_vectors(self, factor: ActiveFactor, dependent: Int64Array) -> RealArray:
        """Return each of the `dependent` terms minus its combination of the terms of `factor`."""
        null = match_precision(self.gram, np.zeros((len(self.gram), len(dependent))))
        relations = -factor.solve(factor.get_columns(dependent))
        sizes = np.abs(to_float64(relations)) * self.norms[factor.indices, None]
        relations[sizes <= factor.relation_error * self.norms[dependent]] = 0.0
        null[factor.indices] = relations
        null[dependent, np.arange(len(dependent))] = 1.0
        return null

    def _share_coefficients(
        self, search: ActiveSet, slopes: RealArray, null: RealArray
    ) -> RealArray:
        exponent, count = self.transform.design_exponent, null.shape[1]
        vectors = to_float64(null)
        if self.unpenalized and self.unpenalized.null_vectors is not None:
            own_exponent = exponent[1 + np.array(self.unpenalized.redundant)]
            extra = np.ldexp(self.unpenalized.null_vectors, exponent[:, None] - own_exponent)
            extra[0] = extra[search.is_signed] = 0.0
            vectors = np.hstack([vectors, extra])
        signs = np.where(search.point != 0, search.signs, np.sign(search.gradient))
        signs = np.ones(len(signs)) if self.options.positive else signs * search.is_signed
        units = np.ldexp(1.0, np.clip(-exponent, -500, 500))
        step, shared = compute_sharing_step(to_float64(slopes), vectors, signs, units, self.norms)
        if not self.moments.is_double_double:
            return shared
        # The intercept of terms far from the origin needs the digits beyond float64.
        slopes = slopes + (null @ step[:count, None])[:, 0]
        extra_step = vectors[:, count:] @ step[count:]
        return (slopes + extra_step) * (shared != 0).astype(np.float64)

    def _make_solution(
        self, slopes: RealArray, counts: Int64Array, entry_multiplier: float
    ) -> PathSolution:
        multipliers, intercept = self.settings.multipliers, self.options.intercept
        target_count = self.transform.n_targets
        moments = select_targets(self.moments, np.tile(np.arange(target_count), len(multipliers)))
        shifted, unshifted = complete_coefficients(moments, slopes, intercept)
        residual = to_float64(moments.compute_residual_products(shifted)[1])
        if not moments.is_double_double:
            squares, size = moments.diagonal, len(shifted)
            error = precision.FLOAT64_MOMENT_ERROR * (squares[:size] @ shifted**2 + squares[size:])
            if not (error <= precision.RESIDUAL_TOLERANCE * residual).all():
                raise _InsufficientPrecisionError
        ridges = np.repeat([self._get_ridge(m) for m in multipliers], target_count, axis=0).T
        metrics = FitMetrics.from_sums(
            moments.transform,
            moments.total_weight,
            residual,
            moments.compute_total_squares(intercept),
            (ridges * to_float64(slopes) * to_float64(slopes)).sum(axis=0),
        )
        solution = PathSolution(
            self.transform,
            compute_finite_theta(unshifted, moments.transform),
            to_float64(shifted),
            metrics,
            counts,
            moments.n_rows,
            entry_multiplier,
        )
        if not self.unpenalized:
            return solution
        return solution._replace(
            redundant=self.unpenalized.redundant, null_vectors=self.unpenalized.null_vectors
        )


def compute_entry_multiplier(
    gradient: Float64Array, error: Float64Array, thresholds: Float64Array, positive: bool
) -> float:
    """Return a multiplier of `thresholds` just above `gradient` and its rounding `error`."""
    magnitudes = gradient if positive else np.abs(gradient)
    is_candidate = (thresholds > 0) & (magnitudes > error)
    return float(((magnitudes + 2 * error)[is_candidate] / thresholds[is_candidate]).max(initial=0))
