"""Exact and nearly exact relations among the terms, found without the full Gram matrix.

The nonzero entries of a probe's remainder are the terms involved. Their Gram matrix proposes
relations, and the residuals of each tell an exact one from a weak direction.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.core.threads import split_range
from gramfit.core.types import BoolArray, Float64Array, Int64Array
from gramfit.solvers.conjugate_gradient.probe import ZERO_NORM, run_probe
from gramfit.solvers.conjugate_gradient.projector import Projector
from gramfit.solvers.conjugate_gradient.recurrence import compute_norms, dot_columns, iterate_steps
from gramfit.solvers.conjugate_gradient.system import EPSILON, PROBE_SEED, NormalSystem
from gramfit.solvers.rank import factorize_rank_revealing
from gramfit.solvers.row_checks import find_independent_columns

_NEGLIGIBLE_ENTRY = 1e-8  # of a probe, whose entries start near 1
_PIVOT_TOLERANCES = (1e-12, 1e-7)  # for a Gram matrix with a unit diagonal, tried in this order
_PROBE_RESOLUTION = 1e-11  # the relative residual norm that a probe can leave in a null vector
_MAX_INVOLVED_TERMS = 2000  # for which a Gram matrix is built
_VECTORS_PER_PASS = 16


class NullSpace(NamedTuple):
    """Vectors are points, and the last nonzero entry of each is at the term that it replaces."""

    vectors: sparse.csc_array
    projector: Projector
    min_eigenvalue: float  # outside the null space and the weak directions
    involved: BoolArray | None = None  # if `vectors` is incomplete: every term in the null space
    weak_vectors: sparse.csc_array | None = None  # nearly null, but not null

    @classmethod
    def make_empty(cls, term_count: int, min_eigenvalue: float) -> NullSpace:
        vectors = sparse.csc_array((term_count, 0))
        return cls(vectors, Projector(vectors), min_eigenvalue)


def find_last_entries(vectors: sparse.csc_array) -> Int64Array:
    return np.maximum.reduceat(vectors.indices, vectors.indptr[:-1]).astype(np.int64)


def find_null_space(system: NormalSystem) -> NullSpace:
    """If the probe's remainder stays unexplained, `min_eigenvalue` is at most EPSILON."""
    groups, one_hot = _find_one_hot_null_vectors(system)
    known = Projector(one_hot)
    remainder, eigenvalue = run_probe(system, system.multiply_gram, known, system.storage_error)
    if remainder is None:
        return NullSpace(one_hot, known, eigenvalue)

    squares = system.multiply_gram(remainder)[0][0]
    uncertainty = np.sqrt(squares / eigenvalue)
    entries = remainder[:, 0].copy()
    for index, group in enumerate(groups):
        vector = one_hot[:, [index]].toarray()[:, 0]
        levels = group.start + np.flatnonzero(vector[group])
        entries -= vector * np.median(entries[levels] / vector[levels])
    terms = np.flatnonzero(np.abs(entries) > _NEGLIGIBLE_ENTRY + min(uncertainty, 1e-4))
    storage_error = system.storage_error @ remainder[:, 0] ** 2
    may_be_null = squares <= _PROBE_RESOLUTION**2 * len(remainder) + storage_error
    max_terms = _MAX_INVOLVED_TERMS if system.transform.terms.degree == 1 else MAX_TERMS
    for pivot_tolerance in _PIVOT_TOLERANCES if 0 < len(terms) <= max_terms else ():
        exact, weak = _find_relations(system, terms, pivot_tolerance)
        vectors = _merge_echelon_vectors(exact, one_hot)
        projector = Projector(vectors)
        if weak.shape[1]:
            return NullSpace(vectors, projector, eigenvalue, weak_vectors=weak)
        unexplained = compute_norms(projector.remove_span(remainder))[0]
        if may_be_null and unexplained <= ZERO_NORM + 4 * uncertainty:
            return NullSpace(vectors, projector, eigenvalue)
    if not (may_be_null and _is_null_vector(system, remainder, known)):
        return NullSpace(one_hot, known, min(eigenvalue, EPSILON))
    involved = (np.abs(remainder[:, 0]) > _NEGLIGIBLE_ENTRY) | (abs(one_hot).sum(axis=1) > 0)
    return NullSpace(one_hot, known, eigenvalue, involved)


def _find_one_hot_null_vectors(system: NormalSystem) -> tuple[list[slice], sparse.csc_array]:
    """Each group of one-hot columns sums to the constant, and so to every other group."""
    groups = system.design.find_one_hot_groups(system.transform)
    groups = [group for group in groups if system.is_active[group].any()]
    group_index = np.full(len(system.scale), -1)
    for index, group in enumerate(groups):
        group_index[group] = index
    terms = np.flatnonzero((group_index >= 0) & system.is_active)
    shape = len(system.scale), len(groups)
    sums = sparse.csc_array((system.norms[terms], (terms, group_index[terms])), shape)
    if system.intercept or not groups:
        return groups, sums
    return groups[1:], sums[:, 1:] - sums[:, [0] * (len(groups) - 1)]


def _is_null_vector(system: NormalSystem, remainder: Float64Array, known: Projector) -> bool:
    """Restart the probe from `remainder`, and return whether Σ w r² falls to rounding error."""
    squares, gradient = system.multiply_gram(remainder)
    tolerance = (system.storage_error + system.arithmetic_error) @ remainder[:, 0] ** 2
    min_residual = 1e-5 * compute_norms(gradient)

    def is_done(_: Float64Array, residual: Float64Array) -> BoolArray:
        return (squares <= tolerance) | (compute_norms(residual) <= min_residual)

    steps = iterate_steps(system.multiply_gram, known.remove_span, remainder, -gradient, is_done)
    for step in islice(steps, system.max_steps):
        squares -= step.step_size * step.energy
    return bool(squares[0] <= tolerance)


def _find_relations(
    system: NormalSystem, terms: Int64Array, pivot_tolerance: float
) -> tuple[sparse.csc_array, sparse.csc_array]:
    """Return the exact relations among `terms` by the rank rule, and the weak directions."""
    problem, scale, storage_error = system.problem, system.scale[terms], system.storage_error[terms]
    kernels, threads = problem.backend.kernels, problem.options.threads
    gram = system.design.compute_gram_matrix(terms, system.transform, system.center[terms])
    gram = gram * scale * scale[:, None]
    margin = np.diag(storage_error + pivot_tolerance * gram.diagonal())
    factor = factorize_rank_revealing(gram, margin, 0.0, kernels, threads)
    dependent = np.flatnonzero(factor.diagonal() == 0)
    pivots = dependent, np.arange(len(dependent))
    vectors = -kernels.solve_triangular(factor, factor[:, dependent], False)
    vectors[pivots] = 1.0

    def compute_min_squares(columns: Float64Array) -> Float64Array:
        """Return Σ w r² from the rows, minimized over the entries at independent terms."""
        points = np.zeros((len(system.scale), columns.shape[1]))
        points[terms] = columns
        squares, gradient = system.multiply_gram(points)
        reduction = kernels.solve_triangular(factor, gradient[terms], True)
        return squares - dot_columns(reduction, reduction)

    # One random combination shows whether all are exact, which saves a pass for each.
    arithmetic_error, squares = system.arithmetic_error[terms], np.zeros(len(dependent))
    combination = vectors @ np.random.default_rng(PROBE_SEED).uniform(1, 2, (len(dependent), 1))
    if compute_min_squares(combination)[0] > (arithmetic_error @ vectors**2).sum():
        for span in split_range(len(dependent), _VECTORS_PER_PASS):
            squares[span] = compute_min_squares(vectors[:, span])
    is_exact = squares <= arithmetic_error @ vectors**2
    # A ridge above the storage rounding determines the coefficients, so nothing is redundant.
    is_rounding = np.maximum(squares, system.penalty[terms] @ vectors**2) <= (
        (storage_error + arithmetic_error) @ vectors**2
    )
    # Rounding gives unrelated terms tiny entries, which their units could amplify in the norm.
    is_negligible = vectors**2 <= (storage_error + _NEGLIGIBLE_ENTRY**2 / 100) @ vectors**2
    is_negligible[pivots] = False
    to_check = np.flatnonzero(is_rounding & ~is_exact)
    if len(to_check) and problem.terms.degree == 1:
        reader = system.design.make_column_reader(system.intercept)[0]
        for index in to_check:
            support = terms[~is_negligible[:, index]]
            is_rounding[index] = support[-1] not in find_independent_columns(
                problem, reader, support
            )
    is_null = is_exact | is_rounding
    vectors[is_negligible & is_null] = 0.0
    rows, columns = np.nonzero(vectors)
    shape = len(system.scale), len(dependent)
    relations = sparse.csc_array((vectors[rows, columns], (terms[rows], columns)), shape)
    return relations[:, is_null], relations[:, ~is_null]


def _merge_echelon_vectors(echelon: sparse.csc_array, other: sparse.csc_array) -> sparse.csc_array:
    """Add `other` vectors to `echelon`, so that the last entries of all stay at distinct terms."""
    by_term = {term: echelon[:, [k]] for k, term in enumerate(find_last_entries(echelon).tolist())}
    for index in range(other.shape[1]):
        vector = other[:, [index]].toarray()
        tolerance = _NEGLIGIBLE_ENTRY * np.abs(vector)
        while vector.any():
            last = int(np.flatnonzero(vector)[-1])
            if last not in by_term:
                by_term[last] = sparse.csc_array(vector)
                break
            multiple = by_term[last].toarray()
            multiple *= vector[last] / multiple[last]
            vector = vector - multiple
            tolerance = np.maximum(tolerance, _NEGLIGIBLE_ENTRY * np.abs(multiple))
            vector[np.abs(vector) <= tolerance] = 0.0
    return sparse.hstack([by_term[term] for term in sorted(by_term)] or [echelon], format="csc")
