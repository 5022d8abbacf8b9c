"""Held-out errors of ridge fits on wide data, from one Gram matrix of the rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gramfit.core.options import FitOptions
from gramfit.core.types import Float64Array, Int64Array
from gramfit.design.splits import Splits, read_targets
from gramfit.solvers.expanded_terms import ExpandedTerms
from gramfit.solvers.problem import MemoryProblem

MAX_ROW_GRAM_CONDITION = 1e6  # a float64 solve then keeps 10 digits


class RowSystem(NamedTuple):
    """The eigenvectors of √w·K·√w for the rows' Gram matrix K, apart from the intercept's."""

    eigenvalues: Float64Array
    vectors: Float64Array  # (rows, eigenvalues), each row multiplied by its √w
    norm: float  # to which the errors of the eigenvalues are relative

    @classmethod
    def from_gram(cls, gram: Float64Array, weights: Float64Array, intercept: bool) -> RowSystem:
        roots = np.sqrt(weights)
        weighted = gram * np.outer(roots, roots)
        basis = np.linalg.qr(roots[:, None], "complete")[0][:, 1:] if intercept else None
        eigenvalues, vectors = np.linalg.eigh(
            weighted if basis is None else basis.T @ weighted @ basis
        )
        vectors = vectors if basis is None else basis @ vectors
        norm = max(eigenvalues.max(initial=0), weighted.diagonal().max())
        return cls(eigenvalues, vectors * roots[:, None], norm)

    def compute_inverses(self, ridges: Float64Array) -> Float64Array | None:
        """Return 1 / (eigenvalue + ridge) as (ridges, eigenvalues), or None if it is inaccurate."""
        shifted = self.eigenvalues + ridges[:, None]
        return 1 / shifted if (shifted * MAX_ROW_GRAM_CONDITION > self.norm).all() else None


def compute_held_out_errors(
    problem: MemoryProblem, candidates: Sequence[FitOptions], splits: Splits, exponent: int
) -> Float64Array | None:
    """Return mean squared errors over 4**exponent, as (candidates, splits).

    Returns None if this method does not apply, or would lose digits.
    """
    if (inputs := _read_inputs(problem, candidates)) is None:
        return None
    gram, targets, weights, ridges = inputs
    dataset, intercept = problem.dataset, problem.options.intercept
    active = slice(None) if dataset.active_mask is None else dataset.active_mask
    targets, scores = np.ldexp(targets, -exponent), []
    for counts in splits.iterate_counts(dataset.n_rows):
        train_weights, test_weights = (weights * each[active] for each in counts)
        train, test = np.flatnonzero(train_weights), np.flatnonzero(test_weights)
        train_weights = train_weights[train]
        system = RowSystem.from_gram(gram[np.ix_(train, train)], train_weights, intercept)
        if (inverses := system.compute_inverses(ridges)) is None:
            return None
        shares = train_weights / train_weights.sum() * intercept
        y = targets - shares @ targets[train]
        products = _center_rows(gram[:, train], train, test, shares) @ system.vectors
        predictions = (products * inverses[:, None]) @ (system.vectors.T @ y[train])
        errors = ((predictions - y[test]) ** 2).mean(axis=2)
        scores.append(np.average(errors, axis=1, weights=test_weights[test]))
    return np.column_stack(scores)


def compute_wide_leave_one_out(
    problem: MemoryProblem, candidates: Sequence[FitOptions]
) -> Float64Array | None:
    """Return the residuals, as (candidates, active rows, targets), or None as above."""
    if (inputs := _read_inputs(problem, candidates)) is None:
        return None
    gram, targets, weights, ridges = inputs
    system = RowSystem.from_gram(gram, weights, problem.options.intercept)
    if (inverses := system.compute_inverses(ridges)) is None:
        return None
    y = targets - np.average(targets, axis=0, weights=weights) * problem.options.intercept
    duals = system.vectors @ (inverses[:, :, None] * (system.vectors.T @ y))
    return np.asarray(duals / (inverses @ system.vectors.T**2)[:, :, None])


def _center_rows(
    columns: Float64Array, train: Int64Array, test: Int64Array, shares: Float64Array
) -> Float64Array:
    return np.asarray(columns[test] - shares @ columns[train])


def _read_inputs(
    problem: MemoryProblem, candidates: Sequence[FitOptions]
) -> tuple[Float64Array, Float64Array, Float64Array, Float64Array] | None:
    """Return the rows' Gram matrix, the targets, the weights and the ridges."""
    dataset = problem.dataset
    if dataset.active_row_count > problem.terms.count or not all(
        each.has_uniform_ridge and not each.positive and (each.ridge or each.redundant == "share")
        for each in candidates
    ):
        return None
    if dataset.schema.find_repeated_terms(problem.terms) and not all(
        each.ridge for each in candidates
    ):
        return None
    if (expanded := ExpandedTerms.from_problem(problem)) is None:
        return None
    gram = expanded.compute_row_gram()
    ridges = np.array([each.ridge for each in candidates])
    return (gram, *read_targets(dataset), ridges) if np.isfinite(gram).all() else None
