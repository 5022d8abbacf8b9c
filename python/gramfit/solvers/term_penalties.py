"""From the penalty keywords to one value per term, in the data's units."""

from dataclasses import replace

import numpy as np

from gramfit.core.coded_layout import CodedMoments
from gramfit.core.double_double import to_float64
from gramfit.core.moment_matrix import MomentMatrix
from gramfit.core.options import FitOptions
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.term_values import PenaltyOption, TermValues
from gramfit.core.types import Float64Array, Precision
from gramfit.inputs.schema import Schema, format_list
from gramfit.solvers.elimination import MIN_DUMMY_COUNT
from gramfit.solvers.problem import MemoryProblem, Problem
from gramfit.solvers.protocol import is_moment_matrix_large
from gramfit.solvers.quadratic import compute_centered_norms, compute_centered_products
from gramfit.solvers.rank import DOUBLE_DOUBLE_PIVOT_TOLERANCE

_MIN_NORMAL = float(np.finfo(np.float64).smallest_normal)
_MAX_FLOAT64_CANCELLATION = 1e3  # in squares; a variance then keeps 11 digits


def resolve_penalties[P: Problem](problem: P) -> P:
    """Return `problem` with penalties that `Problem.penalty` can read: unnamed and unstandardized.

    Raises:
        ValueError: If a penalty does not match the terms, or is out of range once standardized.
    """
    options = resolve_names(problem.options, problem.schema, problem.terms)
    if options.standardize:
        ridge, lasso = options.ridge, options.lasso
        if options.is_penalized:
            deviations = compute_deviations(problem)
            # Beside an intercept, any positive penalty gives a constant term the coefficient 0.
            deviations[deviations == 0] = float(options.intercept)
            ridge = _scale_penalty("ridge", ridge, deviations, 2)
            lasso = _scale_penalty("lasso", lasso, deviations, 1)
        options = replace(options, ridge=ridge, lasso=lasso, standardize=False)
    return problem if options is problem.options else problem.with_options(options)


def resolve_names(options: FitOptions, schema: Schema, terms: PolynomialTerms) -> FitOptions:
    """Return `options` with each penalty as a number, or as a value for each of `terms`."""
    if isinstance(options.ridge, float) and isinstance(options.lasso, float):
        return options
    ridge = _resolve_values("ridge", options.ridge, schema, terms)
    return replace(
        options, ridge=ridge, lasso=_resolve_values("lasso", options.lasso, schema, terms)
    )


def compute_deviations(problem: Problem) -> Float64Array:
    """Return the weighted standard deviation of each term, in the data's units."""
    terms = problem.terms
    if terms.degree == 1 and terms.count >= MIN_DUMMY_COUNT and problem.coded_layout:
        return _compute_coded_deviations(problem.get_coded_moments(Precision.DOUBLE_DOUBLE))
    if isinstance(problem, MemoryProblem) and is_moment_matrix_large(problem):
        statistics = problem.design.compute_column_statistics(problem.terms.degree == 1)
        transform, variance = statistics.transform, statistics.variance
    else:
        moments = problem.get_moments(Precision.FLOAT64)
        variance, bound = _compute_variances(moments)
        if not moments.is_double_double and (bound > _MAX_FLOAT64_CANCELLATION * variance).any():
            moments = problem.get_moments(Precision.DOUBLE_DOUBLE)
            variance, bound = _compute_variances(moments)
        transform = moments.transform
        variance = np.where(variance > DOUBLE_DOUBLE_PIVOT_TOLERANCE * bound, variance, 0.0)
    with np.errstate(over="ignore"):
        return np.ldexp(np.sqrt(variance), transform.design_exponent)[1:]


def _compute_coded_deviations(coded: CodedMoments) -> Float64Array:
    (levels, layout), numeric = coded, coded.levels.numeric
    variance, bound = _compute_variances(numeric)
    variance = np.where(variance > DOUBLE_DOUBLE_PIVOT_TOLERANCE * bound, variance, 0.0)
    deviations = np.empty(layout.variable_count)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(np.sqrt(variance), numeric.transform.design_exponent)
    deviations[layout.numeric_indices] = scaled[1:]
    for (start, stop, has_baseline), sums in zip(layout.ranges, levels.sums, strict=True):
        shares = (sums[:, 0] / sums[:, 0].sum(0))[int(has_baseline) :]
        deviations[start:stop] = np.sqrt(np.maximum(to_float64(shares * (1.0 - shares)), 0.0))
    return deviations


def _compute_variances(moments: MomentMatrix) -> tuple[Float64Array, Float64Array]:
    """Return the variance of each design column, and the value to which its error is relative."""
    weight = moments.total_weight
    if moments.transform.terms.degree == 1:
        diagonal = np.arange(len(moments.products))
        sums = moments.gram[0]
        squares = to_float64(moments.gram[diagonal, diagonal] - sums * (sums / sums[0]))
    else:
        squares = to_float64(compute_centered_products(moments)[0]).diagonal()
    return squares / weight, compute_centered_norms(moments) ** 2 / weight


def _scale_penalty(
    field: str, penalty: PenaltyOption, deviations: Float64Array, power: int
) -> PenaltyOption:
    if not penalty:
        return 0.0
    values = penalty.array if isinstance(penalty, TermValues) else penalty
    with np.errstate(all="ignore"):
        scaled = values * deviations * deviations ** (power - 1)
    is_zero = (values == 0) | (deviations == 0)
    if not (is_zero | (scaled >= _MIN_NORMAL) & np.isfinite(scaled)).all():
        raise ValueError(
            f"With standardize=True, the {field} of a term is outside the range of float64. "
            "Rescale X."
        )
    return TermValues.from_array(np.where(is_zero, 0.0, scaled))


def _resolve_values(
    field: str, penalty: PenaltyOption, schema: Schema, terms: PolynomialTerms
) -> PenaltyOption:
    if not isinstance(penalty, TermValues):
        return penalty
    values = penalty.array
    if penalty.names is not None:
        values = _arrange_values(
            field, dict(zip(penalty.names, values, strict=True)), schema, terms
        )
    elif len(values) != terms.count:
        raise ValueError(
            f"{field} has {len(values):,} values, but there are {terms.count:,} terms: "
            f"{format_list(terms.get_names(schema.variables))}. Give one value per term, without "
            "the intercept, or a dict by name."
        )
    return float(values[0]) if (values == values[0]).all() else TermValues.from_array(values)


def _arrange_values(
    field: str, values: dict[str, float], schema: Schema, terms: PolynomialTerms
) -> Float64Array:
    """The name of a column or formula term stands for its variables. Unnamed terms get 0."""
    names = terms.get_names(schema.variables)
    by_term: dict[str, float] = {}
    known = set(names)
    for term in schema.model_terms:
        known.add(term.name)
        if term.name in values:
            by_term |= {schema.variables[index]: values[term.name] for index in term.variables}
    if unknown := [name for name in values if name not in known]:
        raise ValueError(
            f"{field} names {format_list(unknown)}, but the terms are {format_list(names)}. "
            "The intercept is never penalized."
        )
    by_term |= values
    return np.array([by_term.get(name, 0.0) for name in names], np.float64)
