"""`gramfit.fit`: validate the options, try a fast path, and otherwise run the pipeline.

Everything that the fast path for arrays does not need is imported lazily, to keep start-up short.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from gramfit.core.huber import Huber
from gramfit.core.options import CovarianceSettings, FitOptions, SolverSettings, get_options
from gramfit.inputs.schema import Schema
from gramfit.kernels import Backend, select_backend
from gramfit.results.fit import Fit
from gramfit.solvers.shapes import is_tall_or_narrow
lazy from gramfit.api.table_shortcut import fit_table
lazy from gramfit.core.hac import get_time_labels
lazy from gramfit.inputs.effects import make_effect_labels
lazy from gramfit.inputs.label_lists import split_labels
lazy from gramfit.inputs.roles import ColumnRoles
lazy from gramfit.pipeline import fit_source
lazy from gramfit.results.redundancy import report_redundancy
lazy from gramfit.sources.formula import resolve_formula
lazy from gramfit.sources.selection import select_source

_SEQUENCES = (list, tuple, range)
_make_cached_schema = lru_cache(maxsize=64)(Schema)


def fit(
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    absorb: Any = None,
    intercept: bool = True,
    ridge: Any = 0.0,
    lasso: Any = 0.0,
    standardize: bool = False,
    loss: str | Huber = "squared",
    degree: int = 1,
    interactions: bool = True,
    positive: bool = False,
    missing: str = "raise",
    redundant: str = "share",
    cov: str | CovarianceSettings = "classical",
    clusters: Any = None,
    solver: str | SolverSettings = "auto",
    backend: str = "auto",
    threads: int | None = None,
) -> Fit:
    """Fit y on the columns of X by least squares.

    Args:
        X: An array (1-D for one column), data frame, sparse matrix, lazy source or Dask collection.
        y: One target, a column for each of several, or their names in a data frame X. Or a formula,
            such as "log(wage) ~ educ + exper*female | firm", with the extra gramfit[formula].
        weights: One for each row, at least 0, or a column name. Rows of weight 0 are ignored.
        absorb: Fixed effects, which replace the intercept: a column name, an array of labels, a
            list of these, or {name: labels}. In a list, a tuple of names is one combined effect.
        intercept: Whether the model has a constant.
        ridge: Adds ridge·‖coef‖² to Σ w r², as the alpha of scikit-learn's Ridge does. Like
            `lasso`, it is a number, one per term, or {name: value} with 0 for the other terms.
        lasso: Adds lasso·‖coef‖₁ to the cost J, as the alpha of scikit-learn's Lasso does.
        standardize: Penalize coef·std(term) in place of coef. `coef` stays in the data's units.
        loss: "squared", or "huber" or a `Huber` to limit the influence of outliers in y.
        degree: Fit a polynomial of this degree.
        interactions: Whether a polynomial has products of different columns.
        positive: Keep the coefficients, intercept aside, at or above 0.
        missing: "raise", or "drop" to leave out rows with NaN, null or masked entries.
        redundant: "share" for the minimum-norm solution, "drop" to give later columns 0, "raise".
        cov: Standard errors: "classical", "HC0" to "HC3", a `NeweyWest` or a `DriscollKraay`.
        clusters: A label for each row, or a column name, for cluster-robust standard errors. A
            list of them clusters in several dimensions.
        solver: "auto", "normal", "gd", "cg" or a `GradientDescent`.
        backend: "auto", "cpp", "numba" or "numpy". "auto" follows GRAMFIT_BACKEND if it is set.
        threads: The maximum thread count, for BLAS too. The default follows CPU affinity, the
            container's CPU quota and OMP_NUM_THREADS.

    Returns:
        The `Fit`, with `coef`, `intercept`, `predict` and `summary`.

    Raises:
        ValueError, TypeError: For bad input or options. An error about one cell has the attributes
            `argument`, `row` and `column`.
        ImportError: If `backend`, or an extra that the call needs, is not installed.
        DivergenceError: If gradient descent diverges at the given learning rate.

    Warns:
        RankWarning: If a term is a linear combination of earlier ones.
        ConvergenceWarning: If solver="gd" or "cg" stops before it meets its tolerance.

    Example:
        >>> gramfit.fit([1, 2, 3], [3, 5, 7]).get_coefficients()
        {'intercept': 1.0, 'x0': 2.0}
    """
    options = get_options(
        intercept=intercept,
        ridge=ridge,
        lasso=lasso,
        standardize=standardize,
        loss=loss,
        degree=degree,
        interactions=interactions,
        positive=positive,
        missing=missing,
        redundant=redundant,
        cov=cov,
        solver=solver,
        threads=threads,
    )
    loaded_backend = select_backend(backend)

    if clusters is None and absorb is None and loaded_backend.solvers is not None:
        result = None
        if type(X) is np.ndarray or type(X) in _SEQUENCES:
            if options.allows_compiled_shortcut:
                result = _fit_arrays(X, y, weights, options, loaded_backend)
        elif options.allows_table_shortcut:
            result = fit_table(X, y, weights, options, loaded_backend)
        if result is not None:
            return result
    labels = split_labels("clusters", clusters, X) | get_time_labels(cov)
    labels |= {} if absorb is None else make_effect_labels(absorb)
    roles = ColumnRoles(y, weights, labels)
    roles, options = resolve_formula(
        X, roles, options, allows_effects=True, allows_instruments=True
    )
    source = select_source(X, roles, options, backend=loaded_backend)
    return fit_source(source, options, loaded_backend)


def _is_plain_sequence(values: Any) -> bool:
    """Return whether `np.array(values)` loses nothing, as it would the masks of masked rows."""
    return type(values) in _SEQUENCES and set(map(type, values)) <= {int, float, *_SEQUENCES}


def _fit_arrays(
    X: Any, y: Any, weights: Any, options: FitOptions, loaded_backend: Backend
) -> Fit | None:
    """Fit in one compiled call. Return None if the input needs the general route."""
    if type(X) is not np.ndarray or type(y) is not np.ndarray:
        try:
            X, y, weights = (np.array(v) if _is_plain_sequence(v) else v for v in (X, y, weights))
        except ValueError:
            return None
        if type(X) is not np.ndarray:
            return None
    if X.ndim == 2:
        n_rows, n_variables = X.shape
        term_count = n_variables if options.degree == 1 else options.get_terms(n_variables).count
        if not is_tall_or_narrow(n_rows, term_count):
            return None
    else:
        n_variables = 1
    assert loaded_backend.solvers is not None
    compiled = loaded_backend.solvers.fit_arrays(X, y, weights, options)
    if compiled is None:
        return None
    theta, has_redundant, unpack = compiled
    schema = _make_cached_schema(n_variables, theta.shape[1], y.ndim == 1)
    result = Fit(theta, unpack, options, schema, loaded_backend.name)
    if has_redundant:
        report_redundancy(result.solution, options, schema)
    return result
