"""The cost J and its gradient, at any theta."""

from dataclasses import replace
from typing import Any

import numpy as np

from gramfit.core.blas_threads import limit_blas_threads
from gramfit.core.column_transform import ColumnTransform
from gramfit.core.options import get_options
from gramfit.core.penalty import Penalty
from gramfit.core.types import Float64Array
from gramfit.design.selection import make_design
from gramfit.design.shifts import compute_weight_exponent
from gramfit.inputs.read import read_model_dataset
from gramfit.inputs.roles import ColumnRoles
from gramfit.inputs.theta import read_theta
from gramfit.kernels import select_backend
from gramfit.sources.formula import resolve_formula
lazy from gramfit.solvers.term_penalties import resolve_names

# Outside this range of Σ w, weights are rescaled so that Σ w r² neither overflows nor underflows.
_MIN_TOTAL_WEIGHT, _MAX_TOTAL_WEIGHT = 1e-9, 1e18


def cost(X: Any, y: Any, theta: Any, **keywords: Any) -> Any:
    """Return J = (Σ w (h(x) - y)² + ridge·‖coef‖²) / (2 Σ w): a float, or one value per target.

    The arguments and errors are those of `cost_and_gradient`.
    """
    return _evaluate_cost(X, y, theta, False, **keywords)[0]


def gradient(X: Any, y: Any, theta: Any, **keywords: Any) -> Float64Array:
    """Return ∇J in the shape of `theta`. Arguments and errors are those of `cost_and_gradient`."""
    return _evaluate_cost(X, y, theta, True, **keywords)[1]


def cost_and_gradient(X: Any, y: Any, theta: Any, **keywords: Any) -> tuple[Any, Float64Array]:
    """Compute the cost J and its gradient ∇J in one pass over X.

    Args:
        X, y: The data, as in `fit`.
        theta: The parameters, in the form of `fit.theta`: the intercept first, unless
            intercept=False, and one row per target if there are several.
        **keywords: weights, intercept, ridge, degree, interactions, missing, backend and threads,
            as in `fit`.

    Returns:
        J, as a float or one value per target, and ∇J in the shape of `theta`.

    Raises:
        TypeError: For any other keyword.
        ValueError: If `theta` has the wrong shape, a value is not finite, or the result overflows.
    """
    return _evaluate_cost(X, y, theta, True, **keywords)


def _evaluate_cost(
    X: Any,
    y: Any,
    theta: Any,
    with_gradient: bool,
    /,
    *,
    weights: Any = None,
    intercept: bool = True,
    ridge: Any = 0.0,
    degree: int = 1,
    interactions: bool = True,
    missing: str = "raise",
    backend: str = "auto",
    threads: int | None = None,
    **unknown: Any,
) -> tuple[Any, Float64Array]:
    if unknown:
        raise TypeError(
            f"The cost and its gradient have no option {next(iter(unknown))!r}. They take weights, "
            "intercept, ridge, degree, interactions, missing, backend and threads."
        )
    options = get_options(
        intercept=intercept,
        ridge=ridge,
        degree=degree,
        interactions=interactions,
        missing=missing,
        threads=threads,
    )
    loaded_backend = select_backend(backend)
    if (
        loaded_backend.solvers is not None
        and options.allows_compiled_shortcut
        and _is_vector(y)
        and _is_vector(theta)
    ):
        # One compiled call, so that a step of the user's own descent takes microseconds.
        compiled: tuple[Any, Float64Array] | None = loaded_backend.solvers.compute_array_objective(
            X, y, weights, theta, with_gradient, options
        )
        if compiled is not None:
            return compiled
    roles, options = resolve_formula(X, ColumnRoles(y, weights), options)
    dataset = read_model_dataset(X, roles, options)
    terms = options.get_terms(dataset.schema.n_variables)
    options = resolve_names(options, dataset.schema, terms)
    transform = ColumnTransform.make_identity(terms, dataset.schema.n_targets)
    coefficients = read_theta(theta, "theta", terms, dataset.schema, options.intercept)
    design = make_design(dataset, terms, loaded_backend, options.threads)

    def compute_sums(transform: ColumnTransform) -> tuple[Float64Array, Float64Array, float]:
        if with_gradient:
            return design.compute_cost_and_gradient(coefficients, transform)
        squares, weight = design.compute_cost(coefficients, transform)
        return squares, np.zeros_like(coefficients), weight

    with np.errstate(all="ignore"), limit_blas_threads(options.threads):
        squares, products, weight = compute_sums(transform)
        is_finite = np.isfinite(squares).all() and np.isfinite(products).all()
        if not (is_finite and _MIN_TOTAL_WEIGHT < weight < _MAX_TOTAL_WEIGHT):
            dataset.validate()
            blocks = (block.weights for _, block in dataset.iterate_blocks())
            max_weight = max((w.max(initial=0) for w in blocks if w is not None), default=1.0)
            transform = replace(transform, weight_exponent=compute_weight_exponent(max_weight))
            squares, products, weight = compute_sums(transform)
        if weight == 0:
            raise ValueError(dataset.describe_empty())
        if options.ridge:
            l2 = Penalty.from_options(options, terms.count).l2[:, None]
            penalty_gradient = np.ldexp(l2, -transform.weight_exponent) * coefficients[1:]
            squares += (penalty_gradient * coefficients[1:]).sum(axis=0)
            products[1:] += penalty_gradient
        costs, gradients = squares / (2 * weight), products[not options.intercept :].T / weight
    if not (np.isfinite(costs).all() and np.isfinite(gradients).all()):
        raise ValueError("The cost or its gradient is too large for float64 at this theta.")
    return (float(costs[0]), gradients[0]) if dataset.schema.single_target else (costs, gradients)


def _is_vector(values: Any) -> bool:
    return type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "fi"
