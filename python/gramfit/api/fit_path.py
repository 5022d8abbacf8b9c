"""`gramfit.fit_path`."""

from typing import Any

import numpy as np

from gramfit.core.blas_threads import limit_blas_threads
from gramfit.core.options import FitOptions, validate_penalty
from gramfit.inputs.roles import ColumnRoles
from gramfit.kernels import select_backend
from gramfit.pipeline import make_problem, solve_problem
from gramfit.results.lasso_path import LassoPath
from gramfit.solvers.lasso.path import LassoGrid
from gramfit.solvers.lasso.solver import resolve_lassos, solve_lasso_grid
from gramfit.sources.formula import resolve_formula
from gramfit.sources.selection import select_source


def fit_path(
    X: Any,
    y: Any,
    *,
    lassos: Any = 100,
    factors: Any = 1.0,
    weights: Any = None,
    intercept: bool = True,
    ridge: Any = 0.0,
    standardize: bool = False,
    degree: int = 1,
    interactions: bool = True,
    positive: bool = False,
    missing: str = "raise",
    backend: str = "auto",
    threads: int | None = None,
) -> LassoPath:
    """Fit the lasso at each of several penalties, from one set of moments.

    Args:
        X, y: As in `gramfit.fit`.
        lassos: The penalties, or their count. A count spans a log scale, from the smallest lasso
            at which every penalized coefficient is 0 down to a thousandth of that.
        factors: The lasso of a term is its factor times each of `lassos`. Like `fit`'s lasso, it
            is a number, one per term, or {name: value}.
        weights, intercept, ridge, standardize, degree, interactions, positive, missing, backend,
            threads: As in `gramfit.fit`.

    Returns:
        The coefficients that `gramfit.fit` gives for each lasso, from the largest to the smallest.

    Raises:
        ValueError, TypeError: For bad input or options.
    """
    grid = LassoGrid.from_argument(lassos)
    options = FitOptions(
        intercept=intercept,
        ridge=ridge,
        lasso=validate_penalty("factors", factors),
        standardize=standardize,
        degree=degree,
        interactions=interactions,
        positive=positive,
        missing=missing,
        threads=threads,
    )
    if not options.lasso:
        raise ValueError("factors is 0 for every term. At least one term must have a penalty.")
    roles, options = resolve_formula(X, ColumnRoles(y, weights), options, allows_effects=True)
    problem = make_problem(select_source(X, roles, options), options, select_backend(backend))
    with limit_blas_threads(options.threads):
        grid = resolve_lassos([problem], grid)
        solutions = solve_lasso_grid(problem, grid, solve_problem)
    values, schema = np.asarray(grid.values), problem.schema
    shape = (len(values),) if schema.single_target else (len(values), schema.n_targets)
    theta = np.vstack([solution.theta.T for solution in solutions]).reshape(*shape, -1)
    cost = np.hstack([solution.metrics.cost for solution in solutions]).reshape(shape)
    names = problem.terms.get_names(schema.variables)
    return LassoPath(values, theta[..., 1:], theta[..., 0], cost, names)
