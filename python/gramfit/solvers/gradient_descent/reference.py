"""The distance from the exact solution, since a small gradient does not bound the error."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array
from gramfit.solvers.gradient_descent.coordinates import StandardizedCoordinates


class Distance(NamedTuple):
    """One entry for each point of a stack."""

    error: Float64Array  # the largest relative error of a coefficient or of the fitted values
    squared_norm: Float64Array  # in standardized coordinates
    excess_cost: Float64Array  # over the minimum, summed over the targets


class ReferenceSolution:
    """The `exact` solution as a point in `coordinates`."""

    def __init__(self, exact: Solution, coordinates: StandardizedCoordinates) -> None:
        self.exact, self.coordinates = exact, coordinates
        statistics, target_scale = coordinates.statistics, coordinates.target_scale
        self.coefficients = np.ldexp(exact.theta, -coordinates.transform.theta_exponent)
        self.point = coordinates.to_point(self.coefficients)
        if coordinates.center.any():
            self.point[0] = statistics.target_mean  # the same value, without cancellation

        squared_mean = 0.0 if coordinates.intercept else statistics.mean**2
        deviation = np.sqrt(statistics.variance + squared_mean + coordinates.penalty)
        deviation[0] = 1.0
        self.error_scale = np.maximum(np.abs(self.coefficients), target_scale / deviation[:, None])
        self.rounding_error = coordinates.compute_rounding_error(self.point) / target_scale
        self.redundant_columns = 1 + np.array(exact.redundant, np.int64)
        self.null_vectors = self._convert_null_vectors()

    def _convert_null_vectors(self) -> Float64Array | None:
        """Return them as points with 1 at their redundant column, or None if some are unknown."""
        vectors, coordinates = self.exact.null_vectors, self.coordinates
        columns, exponent = self.redundant_columns, coordinates.transform.design_exponent
        if vectors is None:
            vectors = np.zeros((len(exponent), 0))
        if self.exact.rank is None or vectors.shape[1] != len(columns):
            return None
        points = coordinates.to_point(np.ldexp(vectors, exponent[:, None] - exponent[columns]))
        if coordinates.center.any():
            points[0] = 0.0
        return points / coordinates.scale[columns]

    def compute_errors(self, points: Float64Array) -> Float64Array:
        """Return `points` minus the solution, without the component in the null space."""
        errors = points - self.point
        if self.null_vectors is not None and len(self.redundant_columns):
            errors -= self.null_vectors @ errors[..., self.redundant_columns, :]
            errors[..., self.redundant_columns, :] = 0.0
        return errors

    def compute_distance(self, points: Float64Array, gradients: Float64Array) -> Distance:
        errors, scale = self.compute_errors(points), self.coordinates.target_scale
        excess = np.maximum(np.einsum("kft,kft->kt", errors, gradients), 0.0) / scale**2
        error = (np.sqrt(excess) - self.rounding_error).max(axis=1)
        if self.null_vectors is not None:
            relative = np.abs(self.coordinates.to_coefficients(errors)) / self.error_scale
            error = np.maximum(error, relative.max(axis=(1, 2)))
        errors /= scale
        return Distance(error, np.einsum("kft,kft->k", errors, errors), excess.sum(axis=1))

    def make_solution(self, point: Float64Array, converged: bool) -> Solution:
        """If `point` has converged, take its null-space component from the exact solution."""
        exact, transform, coordinates = self.exact, self.exact.transform, self.coordinates
        if converged and self.null_vectors is None:
            return exact
        errors = self.compute_errors(point) if converged else point - self.point
        change = coordinates.to_theta(errors)
        coefficients = exact.transformed_coefficients + transform.unshifted.translate_coefficients(
            np.ldexp(change, -transform.theta_exponent), transform
        )
        theta = exact.theta + change if converged else coordinates.to_theta(point)
        return replace(exact, theta=theta, transformed_coefficients=coefficients)
