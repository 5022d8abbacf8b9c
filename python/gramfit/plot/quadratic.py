"""The cost as a function of two parameters, in the data's units or those of a descent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gramfit.core.double_double import to_double_double, to_float64
from gramfit.core.options import check_choice
from gramfit.core.penalty import Penalty
from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array, RealArray
from gramfit.design.protocol import DesignMatrix
from gramfit.plot import common
from gramfit.results.fit import Fit
from gramfit.solvers.gradient_descent.coordinates import StandardizedCoordinates
from gramfit.solvers.gradient_descent.objective import compute_covariance
from gramfit.solvers.gradient_descent.settings import GradientDescent

_MARGIN_FACTOR = 1.15
_MAX_ISOMETRIC_RATIO = 10.0  # of the two ranges; beyond it, one scale would hide the level curves

type Parameters = Sequence[int | str] | None
type Limits = Sequence[Sequence[float]] | None


class Quadratic(NamedTuple):
    """J as a function of two parameters, with the others at their fitted values."""

    names: list[str]
    minimizer: Float64Array
    minimum: float
    hessian: Float64Array
    path: Float64Array  # (steps, 2); the fitted values alone if the fit has no history
    limits: Float64Array  # (2, 2)
    is_isometric: bool = False  # whether both axes should have the same scale

    def compute_excess(self, first: Float64Array, second: Float64Array) -> Float64Array:
        a, b, h = first - self.minimizer[0], second - self.minimizer[1], self.hessian
        return np.maximum(h[0, 0] * a * a + 2 * h[0, 1] * a * b + h[1, 1] * b * b, 0.0) / 2

    def make_grid(self, size: int) -> Sequence[Float64Array]:
        return np.meshgrid(*(np.linspace(low, high, size) for low, high in self.limits))


def build_quadratic(
    fit: Fit,
    rows: tuple[Any, Any, Any],
    parameters: Parameters,
    limits: Limits,
    target: Any,
    coordinates: str,
) -> Quadratic:
    """See `contour` for the arguments. `rows` are its X, y and `weights`."""
    check_choice("coordinates", coordinates, ("descent", "data"))
    target = common.resolve_index("target", target, common.get_target_names(fit))
    intercept, solution = fit.options.intercept, fit.solution
    names = ["intercept"] * intercept + list(fit.names)
    if len(names) < 2:
        raise ValueError("This plot needs two parameters, but the fit has only one.")
    if parameters is None:
        parameters = (1, 2) if intercept and len(names) > 2 else (0, 1)
    if isinstance(parameters, str) or np.shape(parameters) != (2,):
        raise ValueError(f"parameters must be two names or indices, not {parameters!r}.")
    indices = np.array([common.resolve_index("each of parameters", p, names) for p in parameters])
    if indices[0] == indices[1]:
        raise ValueError(f"parameters must be two different ones, not {parameters!r}.")

    fit.options.check_squared_loss("a plot of the quadratic cost")
    ridge = fit.options.get_uniform_ridge("A plot of the cost")
    if fit.options.lasso or solution.instrument_statistics is not None:
        raise ValueError("This plot needs a least-squares cost, with no lasso and no instruments.")
    if rows[0] is not None and solution.effects is not None:
        raise ValueError("The cost with absorbed effects comes from the fit. Leave out X and y.")
    if rows[0] is None and solution.moments is None:
        raise ValueError("This fit holds no moments, so the plot needs X and y.")
    design = None if rows[0] is None else common.read_design(fit, *rows, solution.transform.terms)
    columns, theta = indices + (not intercept), solution.theta[:, target]
    with np.errstate(all="ignore"):
        scaling = _compute_scaling(fit, design) if coordinates == "descent" else None
        center, units = scaling or (np.zeros(len(theta)), np.ones(len(theta)))
        # A parameter is to_parameters @ theta, and moves theta along a column of `directions`.
        selection = 1.0 * (np.arange(len(theta))[:, None] == columns)
        to_parameters = (selection * units[:, None] + np.outer(center, columns == 0)).T
        directions = selection / units[columns]
        directions[0] -= center @ directions
        squares, gradient, hessian, weight = _reduce(solution, design, directions, target)
        ridge, point = ridge / weight, to_parameters @ theta
        value = (squares + (ridge * theta[1:]) @ theta[1:]) / 2
        gradient = gradient + (ridge * theta[1:]) @ directions[1:]
        hessian = hessian + (ridge * directions[1:].T) @ directions[1:]
    if not np.isfinite([value, *gradient, *hessian.flat]).all():
        raise ValueError("The cost is too large to draw in float64. Rescale X or y.")

    scale = np.sqrt(np.where(hessian.diagonal() > 0, hessian.diagonal(), 1.0))
    step = -np.linalg.pinv(hessian / np.outer(scale, scale), 1e-13) @ (gradient / scale) / scale
    path = point[None]
    if fit.history is not None:
        path = fit.history.theta.reshape(len(fit.history.steps), -1, len(names))[:, target]
        path = path @ to_parameters[:, not intercept :].T
    minimum, labels = max(value + gradient @ step / 2, 0.0), [names[index] for index in indices]
    if scaling:
        suffixes = (", scaled" if column else ", at the means" for column in columns)
        labels = [label + suffix for label, suffix in zip(labels, suffixes, strict=True)]
    cost = Quadratic(labels, point + step, minimum, hessian, path, np.empty((2, 2)))
    bounds = _choose_limits(cost, scale) if limits is None else _validate_limits(limits)
    # A step is orthogonal to its level curve only where both axes have the same scale.
    widths = np.ptp(bounds, axis=1)
    is_isometric = fit.solver == "gd" and coordinates == "descent"
    if limits is not None or not scaling:
        is_isometric &= bool(widths.max() <= _MAX_ISOMETRIC_RATIO * widths.min())
    if is_isometric and limits is None:
        radius = float(np.hypot(*(path - cost.minimizer).T).max())
        radius = _MARGIN_FACTOR * radius if radius > widths.min() / 100 else widths.max() / 2
        bounds = cost.minimizer[:, None] + radius * np.array([-1.0, 1.0])
    return cost._replace(limits=bounds, is_isometric=is_isometric)


def _compute_scaling(
    fit: Fit, design: DesignMatrix | None
) -> tuple[Float64Array, Float64Array] | None:
    """Return the center and scale of each design column in a scaled descent, or else None."""
    solution, solver = fit.solution, fit.options.solver
    settings = solver if isinstance(solver, GradientDescent) else GradientDescent()
    if fit.solver != "gd" or settings.scaling is None:
        return None
    if solution.moments is None:
        assert design is not None
        statistics = design.compute_column_statistics(centered=False)
    else:
        statistics, _ = compute_covariance(solution, fit.options.intercept)
    exponent, column_range = statistics.transform.design_exponent, None
    if solution.column_range is not None:
        minimum, maximum = np.ldexp(solution.column_range, -exponent)
        column_range = minimum, maximum
    elif settings.scaling == "range":
        raise ValueError('The file of this fit lacks its column ranges. Pass coordinates="data".')
    penalty = Penalty.from_options(fit.options, solution.transform.terms.count)
    coordinates = StandardizedCoordinates(
        fit.options.intercept, penalty, settings, statistics, column_range
    )
    return np.ldexp(coordinates.center, exponent), np.ldexp(coordinates.scale, exponent)


def _choose_limits(cost: Quadratic, scale: Float64Array) -> Float64Array:
    """Return limits about the minimizer that contain the path and the level curve at its start."""
    excess = float(cost.compute_excess(*cost.path[0]))
    if not excess > cost.minimum:
        excess = max(cost.minimum, float(cost.compute_excess(*np.zeros(2)))) or 1.0
    radius = np.maximum(np.abs(cost.path - cost.minimizer).max(axis=0), np.sqrt(2 * excess) / scale)
    return cost.minimizer[:, None] + _MARGIN_FACTOR * np.outer(radius, [-1.0, 1.0])


def _validate_limits(limits: Any) -> Float64Array:
    values = np.asarray(limits, np.float64)
    if values.shape != (2, 2) or not np.isfinite(values).all() or (np.diff(values) <= 0).any():
        raise ValueError(f"limits must be ((low, high), (low, high)), not {limits!r}.")
    return values


def _reduce(
    solution: Solution, design: DesignMatrix | None, directions: Float64Array, target: int
) -> tuple[float, Float64Array, Float64Array, float]:
    """Return the weighted means of r², f·r and f·fᵀ, and Σ w, for f = design row @ `directions`."""
    transform = solution.transform
    scaled = np.ldexp(directions, transform.design_exponent[:, None])
    weights: RealArray = to_double_double(scaled)
    if design is None:
        assert solution.moments is not None
        moments = solution.moments.apply_transform(transform)
        weights = transform.unshifted.translate_coefficients(weights, transform)
        gradient = -moments.compute_residual_products(solution.transformed_coefficients)[0]
        products: RealArray = to_double_double(moments.gram) @ weights
        squares, weight = solution.metrics.scale_residual_norm(transform) ** 2, moments.total_weight
    else:
        transform, theta = transform.unshifted, np.ldexp(solution.theta, -transform.theta_exponent)
        squares, gradient, weight = design.compute_cost_and_gradient(theta, transform)
        sums = design.compute_cost_and_gradient(scaled, transform, with_targets=False)
        products = sums.gradient
    transposed = to_double_double(weights).T
    exponent = transform.target_exponent[target]
    return (
        np.ldexp(to_float64(squares)[target] / weight, 2 * exponent),
        np.ldexp((transposed @ gradient).hi[:, target] / weight, exponent),
        (transposed @ products).hi / weight,
        float(np.ldexp(weight, transform.weight_exponent)),
    )
