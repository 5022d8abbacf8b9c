"""Iterative refinement with double-double gradients, where float64 cannot verify the result."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from gramfit.core.double_double import DoubleDouble, to_double_double
from gramfit.core.types import Float64Array
from gramfit.solvers.conjugate_gradient.deflation import DeflatedSystem
from gramfit.solvers.conjugate_gradient.null_space import find_last_entries
from gramfit.solvers.conjugate_gradient.probe import run_probe
from gramfit.solvers.conjugate_gradient.recurrence import (
    MIN_RESIDUAL_RATIO,
    compute_norms,
    dot_columns,
    iterate_steps,
)
from gramfit.solvers.conjugate_gradient.system import EPSILON
from gramfit.solvers.precision import (
    COEFFICIENT_TOLERANCE,
    RESIDUAL_ROUNDING_THRESHOLD,
    RESIDUAL_TOLERANCE,
)

_MAX_REFINEMENTS = 8
_MAX_WEAK_DIRECTIONS = 64  # each takes a double-double pass, and two vectors of memory
_MIN_EIGENVALUE = 8 * EPSILON  # below it, a float64 correction has no correct digit


class Estimate(NamedTuple):
    """Coefficients under the system's transform, with bounds on their accuracy."""

    coefficients: DoubleDouble
    squares: Float64Array  # Σ w r²
    penalty: Float64Array | float
    error: float  # relative, in the measure of the accuracy guarantee
    is_cost_accurate: bool
    step_count: int

    @property
    def meets_tolerance(self) -> bool:
        return self.error <= COEFFICIENT_TOLERANCE and self.is_cost_accurate


class _CorrectionSystem:
    """The system in a basis where each weak direction, at unit curvature, replaces its last term.

    Products with the weak directions come from double-double passes, so they do not cancel.
    """

    def __init__(self, deflated: DeflatedSystem) -> None:
        system, null_space = deflated.system, deflated.null_space
        weak = null_space.weak_vectors
        weak = null_space.vectors[:, :0] if weak is None else weak
        self.deflated, self.min_eigenvalue = deflated, null_space.min_eigenvalue
        self.terms = find_last_entries(weak)
        if len(self.terms) > _MAX_WEAK_DIRECTIONS or null_space.vectors[self.terms].nnz:
            self.min_eigenvalue = 0.0
            return
        self.vectors = self.products = weak.toarray()
        if len(self.terms):
            coefficients = to_double_double(system.to_coefficients(self.vectors, False))
            squares, products, _ = system.compute_residual_sums(coefficients, False)
            penalty, products = deflated.add_penalty(self.vectors, products)
            norms = np.sqrt(squares + penalty)
            self.vectors = self.vectors / norms
            self.products = self.transform_gradient(products / norms)
            self.products[self.terms] = (
                self.products[self.terms] + self.products[self.terms].T
            ) / 2
            probe = run_probe(system, self.multiply, deflated.projector, np.zeros(1))
            self.min_eigenvalue = probe.min_eigenvalue if probe.remainder is None else 0.0
        self.basis_norm = 1 + float(np.linalg.norm(self.vectors))

    def to_point(self, coordinates: Float64Array) -> Float64Array:
        point = coordinates.copy()
        point[self.terms] = 0.0
        return point + self.vectors @ coordinates[self.terms]

    def transform_gradient(self, gradient: Float64Array) -> Float64Array:
        """Apply the transpose of `to_point`, and remove the null space."""
        result = gradient.copy()
        result[self.terms] = self.vectors.T @ gradient
        return self.deflated.projector.remove_span(result)

    def multiply(self, direction: Float64Array) -> tuple[Float64Array, Float64Array]:
        if not len(self.terms):
            return self.deflated.multiply(direction)
        others = direction.copy()
        others[self.terms] = 0.0
        product = self.deflated.multiply(others)[1] + self.products @ direction[self.terms]
        product[self.terms] = self.products.T @ direction
        return dot_columns(direction, product), product


def refine_estimate(deflated: DeflatedSystem, estimate: Estimate) -> Estimate:
    """Return a refined estimate that meets the tolerance, or else the one with the least error."""
    system, correction_system = deflated.system, _CorrectionSystem(deflated)
    if not correction_system.min_eigenvalue >= _MIN_EIGENVALUE:
        return estimate
    best, step_limit = estimate, estimate.step_count + system.max_steps
    for _ in range(_MAX_REFINEMENTS):
        estimate = _apply_correction(correction_system, estimate, step_limit)
        if estimate.meets_tolerance:
            return estimate
        best = estimate if estimate.error < best.error else best
        if estimate.step_count >= step_limit:
            break
    return best


def _apply_correction(correction: _CorrectionSystem, estimate: Estimate, limit: int) -> Estimate:
    """Apply one correction, whose size bounds the error. Stop at `limit` steps in total."""
    deflated, eigenvalue = correction.deflated, correction.min_eigenvalue
    system, weight = deflated.system, deflated.system.statistics.total_weight
    squares, gradient, residual_sum = system.compute_residual_sums(estimate.coefficients, True)
    point = estimate.coefficients.hi[1:] * system.norms[:, None]
    penalty, gradient = deflated.add_penalty(point, gradient)
    cost, right_hand_side = squares + penalty, -correction.transform_gradient(gradient)
    unit = system.compute_error_unit(point) / correction.basis_norm
    tolerance = 0.1 * np.minimum(
        COEFFICIENT_TOLERANCE * eigenvalue * unit, np.sqrt(RESIDUAL_TOLERANCE * eigenvalue * cost)
    )
    tolerance = np.maximum(tolerance, MIN_RESIDUAL_RATIO * compute_norms(right_hand_side))
    change, residual, step_count = np.zeros_like(point), right_hand_side, estimate.step_count
    steps = iterate_steps(
        correction.multiply,
        deflated.precondition,
        change,
        residual,
        lambda _, residual: ~(compute_norms(residual) > tolerance),
    )
    for step in islice(steps, limit - step_count):
        change, residual, step_count = step.point, step.residual, step_count + 1

    mean_residual = residual_sum / weight * system.intercept
    update = system.to_coefficients(correction.to_point(change), False)
    update[0] -= mean_residual
    coefficients = estimate.coefficients + update
    solve_error = (compute_norms(residual) + EPSILON * compute_norms(change)) / eigenvalue
    error = system.compute_relative_error(coefficients, update) + solve_error / unit
    excess = dot_columns(change, right_hand_side) + weight * mean_residual**2
    is_accurate = excess + eigenvalue * solve_error**2 <= RESIDUAL_TOLERANCE * cost
    is_accurate |= cost <= RESIDUAL_ROUNDING_THRESHOLD * system.total_squares
    max_error = float(np.nan_to_num(error, nan=np.inf).max())
    return Estimate(coefficients, squares, penalty, max_error, bool(is_accurate.all()), step_count)
