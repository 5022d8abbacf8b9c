"""The iteration for one target: estimate the scale, take a step, and repeat.

A reweighted step fits the residuals with Huber's weights, and always makes progress. On tall data
a Newton step is tried first. It takes the Hessian for m·XᵀWX, where m is the share of rows within
the cutoff, so it needs only a gradient and the factor of the least-squares fit.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import norm

from gramfit.core.double_double import DoubleDouble, match_precision, to_double_double, to_float64
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array
from gramfit.solvers.huber.acceleration import AndersonAccelerator
from gramfit.solvers.huber.rows import (
    ClippedSums,
    TargetModel,
    evaluate_model,
    make_target_transform,
)
from gramfit.solvers.problem import MemoryProblem, SourceProblem
from gramfit.solvers.protocol import SolveFunction
from gramfit.solvers.quadratic import select_transform_targets
from gramfit.solvers.rank import solve_cholesky
from gramfit.solvers.term_penalties import compute_deviations

MAX_ITERATIONS = 1000
_NORMAL_MEDIAN_MAGNITUDE = 0.6744897501960817
# Tolerances are of the root mean square change in the fitted values, over the scale.
_STEP_TOLERANCE = 1e-11
_SAMPLE_TOLERANCE = 1e-2
_PLAIN_TOLERANCE = 1e-3
_MAX_PLAIN_STEPS = 40
_SAMPLE_STRIDE = 31
_MIN_NEWTON_ROWS_PER_COLUMN = 200
_MAX_NEWTON_CONTRACTION = 0.25  # over two steps
_MIN_CONTRACTION = 0.02  # also bounds the error of the scale, which precedes the last step
_EPSILON = float(np.finfo(np.float64).eps)
_ZERO_SCALE_FACTOR = 64  # a scale within this multiple of its rounding error is 0
_RESOLUTION_FACTOR = 8
_MIN_TARGET_RATIO = 2.0**-40  # bounds the rounding error from below where all slopes tend to 0


class TargetFit(NamedTuple):
    model: TargetModel
    coefficients: DoubleDouble  # under the transform of `model.remainder`
    unit: float  # the scale, or its rounding error if that is larger
    cutoff: float  # the threshold times `unit`
    scale: float
    resolution: float
    iterations: int
    converged: bool


@dataclass
class _State:
    coefficients: DoubleDouble
    median: float | None = None
    scale: float = 0.0
    rounding_error: float = 0.0  # of sqrt(w) r
    iterations: int = 0


class HuberIteration:
    """Fits `target`, from `start`, the least-squares solution of `problem`.

    `root_weight` is a typical sqrt(w), which converts the units of y to those of the scale, and
    `min_magnitude` is the smallest |y| that is not 0.
    """

    def __init__(
        self,
        problem: SourceProblem,
        start: Solution,
        target: int,
        threshold: float,
        root_weight: float,
        min_magnitude: float,
        solve: SolveFunction,
    ) -> None:
        self._problem, self._start, self._solve = problem, start, solve
        self._target, self._threshold = target, threshold
        self._transform = transform = make_target_transform(start.transform, target)
        theta = start.theta[:, :1]
        self._template = Solution(theta, transform, theta, start.metrics, start.n_rows)
        self._target_unit = float(np.ldexp(root_weight, transform.target_exponent[0]))
        self._min_error = _EPSILON * _MIN_TARGET_RATIO * min_magnitude * root_weight
        if start.moments is None:
            deviations = np.append(1.0, compute_deviations(problem))
            self._column_norms = np.ldexp(deviations, -transform.design_exponent)
        else:
            squares = start.moments.diagonal[: transform.design_column_count]
            self._column_norms = np.sqrt(squares / start.moments.total_weight)

    def run(self) -> TargetFit:
        start, problem, target = self._start, self._problem, self._target
        theta = select_transform_targets(start.transform, np.array([target])).to_theta(
            to_double_double(start.transformed_coefficients[:, [target]])
        )
        state, converged = _State(to_double_double(self._transform.from_theta(theta))), False
        min_row_count = _MIN_NEWTON_ROWS_PER_COLUMN * self._transform.design_column_count
        if start.factor and not start.redundant and start.n_rows >= min_row_count:
            if sample := _make_sample_problem(problem, min_row_count):
                pilot = _State(state.coefficients)
                if self._iterate(sample, pilot, _SAMPLE_TOLERANCE, is_newton=True):
                    state.coefficients = pilot.coefficients
            converged = self._iterate(problem, state, _STEP_TOLERANCE, is_newton=True)
        converged = converged or self._iterate(problem, state, _STEP_TOLERANCE, is_newton=False)
        unit = max(state.scale, state.rounding_error)
        zero_limit = _ZERO_SCALE_FACTOR * state.rounding_error
        center_error = _EPSILON * self._target_unit * abs(float(state.coefficients.hi[0, 0]))
        return TargetFit(
            self._make_model(state.coefficients),
            state.coefficients,
            unit,
            self._threshold * unit,
            state.scale if state.scale > zero_limit else 0.0,
            _RESOLUTION_FACTOR * (zero_limit + center_error),
            state.iterations,
            converged,
        )

    def _iterate(
        self, problem: SourceProblem, state: _State, tolerance: float, *, is_newton: bool
    ) -> bool:
        """Update `state`, and return whether it converged. Newton steps stop once they are slow."""
        accelerator, sizes, is_plain = AndersonAccelerator(), [math.inf, math.inf], not is_newton
        while state.iterations < MAX_ITERATIONS:
            state.iterations += 1
            residuals = evaluate_model(problem, self._make_model(state.coefficients))
            state.median = residuals.compute_median(state.median)
            state.scale = state.median / _NORMAL_MEDIAN_MAGNITUDE
            magnitude = float(np.abs(state.coefficients.hi[1:, 0]) @ self._column_norms[1:])
            state.rounding_error = _EPSILON * self._target_unit * magnitude + self._min_error
            cutoff = self._threshold * max(state.scale, state.rounding_error)
            if is_newton:
                step = self._compute_newton_step(residuals.sum_clipped(cutoff))
            else:
                solution = self._solve(residuals.make_step_problem(cutoff))
                coefficients = to_double_double(solution.transformed_coefficients)
                theta = solution.transform.to_theta(coefficients)
                step = to_double_double(self._transform.from_theta(theta))
            whitened = self._whiten(step)
            size = self._target_unit * norm(whitened, check_finite=False)
            # Newton steps contract fast, so what matters is the error that this one leaves.
            contraction = size / sizes[-1] if is_newton and len(sizes) > 3 else 1.0
            error = size * np.clip(contraction, _MIN_CONTRACTION, 1.0)
            # A Newton step is at most about the cutoff, so it proves nothing at a scale near 0.
            if error <= max(tolerance * state.scale, 0.0 if is_newton else state.rounding_error):
                state.coefficients = to_double_double(state.coefficients + step)
                return not is_newton or state.scale > _ZERO_SCALE_FACTOR * state.rounding_error
            if is_newton and not size < _MAX_NEWTON_CONTRACTION * sizes[-2]:
                return False
            sizes.append(size)
            # Small samples can have several fixed points. Plain steps choose the one that RLM does.
            is_plain = is_plain and size > _PLAIN_TOLERANCE * state.scale
            if is_plain and len(sizes) < _MAX_PLAIN_STEPS:
                state.coefficients = to_double_double(state.coefficients + step)
            else:
                state.coefficients = accelerator.compute_next(state.coefficients, step, whitened)
        return False

    def _make_model(self, coefficients: DoubleDouble) -> TargetModel:
        arguments = self._problem, self._template, self._target
        return TargetModel.from_coefficients(*arguments, coefficients)

    def _compute_newton_step(self, sums: ClippedSums) -> DoubleDouble:
        start = self._start
        assert start.factor is not None
        transform, upper = start.factor
        offset = start.transform.compute_offset(transform)
        gradient = start.transform.translate_monomials(to_double_double(sums.gradient), offset)
        step = solve_cholesky(
            upper, match_precision(upper, gradient), self._problem.backend.kernels
        )
        step = transform.translate_coefficients(to_double_double(step), start.transform)
        return to_double_double(step * (start.n_rows / max(sums.inlier_count, 1)))

    def _whiten(self, step: DoubleDouble) -> Float64Array:
        """Return coordinates whose norm is about the root mean square of the fitted values."""
        start = self._start
        if start.factor is None or start.moments is None:
            return np.asarray(step.hi[:, 0] * self._column_norms)
        translated = start.transform.translate_coefficients(step, start.factor.transform)
        coordinates = to_float64(to_double_double(start.factor.matrix) @ translated)[:, 0]
        return np.asarray(coordinates / np.sqrt(start.moments.total_weight))


def _make_sample_problem(problem: SourceProblem, min_row_count: int) -> MemoryProblem | None:
    """Return a sample of dense rows in memory, whose fit saves the first passes over all rows."""
    if not isinstance(problem, MemoryProblem) or problem.design.is_sparse:
        return None
    sample = problem.dataset.sample_rows(_SAMPLE_STRIDE)
    if sample.active_row_count < min_row_count:
        return None
    return MemoryProblem(sample, problem.options, problem.backend)
