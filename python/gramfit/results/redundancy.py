"""Reporting redundant terms."""

from collections.abc import Sequence

import numpy as np

from gramfit.core.errors import RankWarning, warn
from gramfit.core.options import FitOptions
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.solution import MAX_REPORTED_RELATIONS, Solution
from gramfit.core.types import Float64Array
from gramfit.inputs.schema import Schema
from gramfit.solvers.precision import compute_error_norms

_MAX_SUMMANDS = 8


def report_redundancy(solution: Solution, options: FitOptions, schema: Schema) -> None:
    """Issue one RankWarning for all redundant terms, or raise ValueError for redundant="raise"."""
    if not solution.redundant:
        return
    expected = schema.find_repeated_terms(solution.transform.terms)
    if options.is_penalized:
        expected |= _find_last_level_terms(solution.transform.terms, schema)
    unexpected = [
        (position, term) for position, term in enumerate(solution.redundant) if term not in expected
    ]
    if not unexpected:
        return
    names = solution.transform.terms.get_names(schema.variables)
    sentences = []
    for position, term in unexpected[:MAX_REPORTED_RELATIONS]:
        sentence = f"{names[term]!r} is redundant"
        if solution.null_vectors is not None and position < solution.null_vectors.shape[1]:
            right_hand_side = _format_relation(
                solution, solution.null_vectors[:, position], term, names
            )
            if solution.effects is None:
                sentence += f": {names[term]} = {right_hand_side}"
            elif right_hand_side == "0":
                sentence += ": the effects absorb it"
            else:
                sentence += f": {names[term]} = {right_hand_side} + absorbed effects"
        sentences.append(sentence + ".")
    if len(unexpected) > MAX_REPORTED_RELATIONS:
        remaining_count = len(unexpected) - MAX_REPORTED_RELATIONS
        sentences.append(f"So are {remaining_count:,} more: see fit.redundant.")
    if solution.n_rows < len(names) + options.intercept:
        sentences.append(f"There are only {solution.n_rows:,} rows for {len(names):,} terms.")
    message = " ".join(sentences)
    if options.redundant == "raise":
        raise ValueError(f'{message} Remove such columns, or pass redundant="share" or "drop".')
    if options.redundant == "drop" or options.positive or not solution.converged:
        warn(f"{message} The data do not determine these coefficients.", RankWarning)
    else:
        warn(f"{message} The coefficients are the minimum-norm solution.", RankWarning)


def _find_last_level_terms(terms: PolynomialTerms, schema: Schema) -> set[int]:
    """Return the terms that have the last dummy of a column without a baseline as a factor."""
    last_dummies, count = set(), 0
    for column in schema.columns or ():
        count += len(column.variables)
        if column.levels and not column.baseline:
            last_dummies.add(count - 1)
    monomials = terms.monomials[1:] if last_dummies else []
    return {index for index, factors in enumerate(monomials) if last_dummies.intersection(factors)}


def _format_relation(
    solution: Solution, relation: Float64Array, term: int, names: Sequence[str]
) -> str:
    """Return the right-hand side of a relation, such as `0.0929·sqft + 3`."""
    coefficients = -relation
    coefficients[1 + term] = 0.0
    is_shown = np.abs(coefficients) > _compute_negligible_coefficients(solution, relation)
    summands = []
    for index in [
        *(1 + np.flatnonzero(is_shown[1:])[: _MAX_SUMMANDS + 1]),
        *([0] if is_shown[0] else []),
    ]:
        size = f"{abs(coefficients[index]):.6g}"
        if index:
            size = names[index - 1] if size == "1" else f"{size}·{names[index - 1]}"
        summands.append(("- " if coefficients[index] < 0 else "+ ") + size)
    if len(summands) > _MAX_SUMMANDS:
        summands[_MAX_SUMMANDS:] = ["+ …"]
    text = " ".join(summands) or "0"
    return "-" + text[2:] if text.startswith("- ") else text.removeprefix("+ ")


def _compute_negligible_coefficients(
    solution: Solution, relation: Float64Array
) -> Float64Array | float:
    """Return the magnitudes below which a coefficient is within the rounding of the other ones."""
    coded = solution.elimination and solution.elimination.coded
    moments = coded.levels.numeric if coded else solution.moments
    if moments is None:
        return 0.0
    transform = moments.transform
    with np.errstate(all="ignore"):
        norms = np.ldexp(
            compute_error_norms(moments, transform.unshifted), transform.design_exponent
        )
        if coded:
            numeric_norms, norms = norms, np.sqrt(np.append(0.0, coded.get_dummy_weights()))
            norms[np.append(0, 1 + coded.layout.numeric_indices)] = numeric_norms
        tolerance = (
            4
            * max(float(moments.storage_epsilon.max(initial=0.0)), 1e-15)
            * (np.abs(relation) * norms).max()
        )
        return np.asarray(tolerance / norms)
