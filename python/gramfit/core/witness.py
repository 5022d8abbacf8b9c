"""Witness rows: a small subset of the rows of X that refutes the same relations as all of them.

Moments average over rows, so they cannot tell rounding from a deviation in a few rows, in small
rows or in rows of low weight. They only propose a linear relation, and these rows verify it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gramfit.core.column_transform import ColumnTransform, compute_scale_exponent
from gramfit.core.panel import pack_panel
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.row_block import RowBlock
from gramfit.core.types import Float64Array

RESOLUTION = 2.0**-46  # the smallest part of a column's norm that double-double moments resolve
_FLOAT64_ALLOWANCE = 2.0**-50  # added to each nonzero epsilon: rows are evaluated in float64
_MIN_SAMPLE_ROWS = 256
_SEARCH_ROUNDS = 3
_REGULARIZATION = 1e-12  # times the diagonal: keeps a float64 Gram matrix definite
_CONCLUSIVE_RATIO = 10.0  # of the residual norm to the tolerance norm


class RowPanel:
    """The design columns of the rows `values` under `transform`, and their rounding errors."""

    def __init__(
        self, values: Float64Array, storage_epsilon: Float64Array, transform: ColumnTransform
    ) -> None:
        self.terms, count = transform.terms, values.shape[1]
        transform = ColumnTransform(self.terms, transform.shift[:count], transform.exponent[:count])
        self.columns: Float64Array = np.asarray(pack_panel(RowBlock((values,)), transform))
        magnitudes = np.abs(values.T)
        is_rounded = (storage_epsilon > 0) | (magnitudes.max(axis=1, initial=0.0) >= 2.0**53)
        epsilon = np.ldexp(storage_epsilon + _FLOAT64_ALLOWANCE * is_rounded, -transform.exponent)
        self._errors = np.multiply(magnitudes, epsilon[:, None], out=magnitudes)

    def compute_rounding_errors(self, relations: Float64Array) -> Float64Array:
        """Return Σⱼ εⱼ·|xⱼ·∂f/∂xⱼ| as (relations, rows), for each polynomial f in `relations`."""
        if self.terms.degree == 1:
            return np.abs(relations[1:]).T @ self._errors
        total = np.zeros((relations.shape[1], self.columns.shape[1]))
        for errors, (index, lower, power) in zip(self._errors, self.terms.derivatives, strict=True):
            total += errors * np.abs((relations[index].T * power) @ self.columns[lower])
        return total

    def compute_tolerances(self, relations: Float64Array) -> Float64Array:
        """Return the largest residual that each relation may have in each row."""
        magnitudes = np.abs(self.columns).max(axis=1) @ np.abs(relations)
        floor = np.maximum(RESOLUTION * magnitudes, 1e-150)
        return np.asarray(self.compute_rounding_errors(relations) + floor[:, None])


@dataclass(frozen=True, eq=False)
class WitnessRows:
    """A sample of the active rows, and the rows that violate its relations most."""

    terms: PolynomialTerms
    values: Float64Array  # (rows, variables), in the data's units
    storage_epsilon: Float64Array
    is_conclusive: bool = False  # no relation with a rounded column holds, whatever rows follow

    @classmethod
    def from_moments(
        cls,
        terms: PolynomialTerms,
        gram: Float64Array,
        relative_errors: Float64Array,
        storage_epsilon: Float64Array,
    ) -> WitnessRows | None:
        """Return a conclusive witness without rows if `gram` alone refutes every relation.

        `relative_errors` holds each variable's rounding error over its standard deviation.
        """
        margins = np.where(storage_epsilon > 0, (terms.degree * relative_errors) ** 2 + 1e-10, 0.0)
        margins = np.array([margins[list(monomial)].sum() for monomial in terms.monomials])
        diagonal = gram.diagonal()
        regularization = _REGULARIZATION * diagonal + (diagonal == 0)
        gram = gram + np.diag(np.where(margins == 0, regularization, -margins * diagonal))
        try:
            is_definite = np.isfinite(np.linalg.cholesky(gram)).all()
        except np.linalg.LinAlgError:
            return None
        no_rows = np.empty((0, terms.n_variables))
        return cls(terms, no_rows, storage_epsilon, True) if is_definite else None

    @property
    def sample_size(self) -> int:
        return max(_MIN_SAMPLE_ROWS, 2 * (1 + self.terms.count))

    @np.errstate(all="ignore")
    def add_rows(self, values: Float64Array) -> WitnessRows:
        """Return the witness rows of the union with `values`, of shape (rows, variables)."""
        if self.is_conclusive or not len(values):
            return self
        count = min(max(self.sample_size - len(self.values), 0), len(values))
        witness = self._append(values[np.arange(count) * len(values) // count]) if count else self
        for _ in range(_SEARCH_ROUNDS if count < len(values) else 0):
            transform, relations = witness._proposal
            if not relations.size:
                return replace(witness, is_conclusive=True)
            violations = witness._find_violations(values, transform, relations)
            if not len(violations):
                break
            witness = witness._append(violations)
        return witness

    def __add__(self, other: WitnessRows) -> WitnessRows:
        epsilon = np.maximum(self.storage_epsilon, other.storage_epsilon)
        for witness in (self, other):
            if witness.is_conclusive and np.array_equal(witness.storage_epsilon, epsilon):
                return witness
        if np.array_equal(self.storage_epsilon, epsilon):
            return self.add_rows(other.values)
        return WitnessRows(self.terms, self.values, epsilon).add_rows(other.values)

    def select_variables(self, terms: PolynomialTerms, variables: Sequence[int]) -> WitnessRows:
        """Return the rows for `terms`, whose variable i is variables[i] here."""
        index = list(variables)
        return WitnessRows(
            terms, self.values[:, index], self.storage_epsilon[index], self.is_conclusive
        )

    def expand_variables(self, terms: PolynomialTerms, variables: Sequence[int]) -> WitnessRows:
        """Return the rows for `terms`, with variable i at index variables[i] and 0 elsewhere."""
        values = np.zeros((len(self.values), terms.n_variables))
        epsilon = np.zeros(terms.n_variables)
        values[:, variables], epsilon[list(variables)] = self.values, self.storage_epsilon
        return WitnessRows(terms, values, epsilon, self.is_conclusive and terms.degree == 1)

    def _append(self, values: Float64Array) -> WitnessRows:
        return replace(self, values=np.vstack([self.values, values]))

    @cached_property
    def _proposal(self) -> tuple[ColumnTransform, Float64Array]:
        """The regressions of each design column on the earlier ones that leave only rounding."""
        shift = np.sort(self.values, axis=0)[len(self.values) // 2]
        half_range = np.abs(self.values / 2 - shift / 2).max(axis=0)
        magnitude = np.where(half_range > 0, half_range, np.abs(shift))
        exponent = compute_scale_exponent(magnitude, self.terms.degree)
        transform = ColumnTransform(self.terms, shift, exponent)
        panel = RowPanel(self.values, self.storage_epsilon, transform)
        gram = panel.columns @ panel.columns.T
        is_zero = gram.diagonal() == 0
        gram += np.diag(_REGULARIZATION * gram.diagonal() + is_zero)
        upper = np.linalg.cholesky(gram, upper=True)
        relations = np.linalg.inv(upper) * upper.diagonal()
        residual_norms = np.linalg.norm(relations.T @ panel.columns, axis=1)
        error_norms = np.linalg.norm(panel.compute_rounding_errors(relations), axis=1)
        is_proposed = residual_norms < _CONCLUSIVE_RATIO * error_norms
        is_proposed[1:] |= is_zero[1:] & (self.storage_epsilon[self.terms.recurrence[1]] > 0)
        return transform, relations[:, is_proposed]

    def _find_violations(
        self, values: Float64Array, transform: ColumnTransform, relations: Float64Array
    ) -> Float64Array:
        """Return the rows of `values` that violate a relation more than any witness row does."""
        count = len(self.values)
        candidates = np.empty((count + len(values), values.shape[1]), order="F")
        candidates[:count], candidates[count:] = self.values, values
        panel = RowPanel(candidates, self.storage_epsilon, transform)
        residuals, tolerances = relations.T @ panel.columns, panel.compute_tolerances(relations)
        residuals[np.abs(residuals) <= tolerances] = 0.0
        # The error of the relation itself dominates the plain ratio in rows near zero.
        damped = residuals / (tolerances + tolerances[:, :count].mean(axis=1, keepdims=True))
        ratios = np.abs(residuals) / tolerances
        rows = np.unique([score.argmax(axis=1) for score in (ratios, damped, -damped)])
        return np.asarray(candidates[rows[rows >= count]])
