"""F tests of linear hypotheses and of whole terms."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gramfit.core.double_double import to_double_double
from gramfit.core.polynomial_terms import PolynomialTerms, format_monomial
from gramfit.core.types import Float64Array, Int64Array
from gramfit.inference import wald
from gramfit.inference.constraints import Constraints
from gramfit.inference.protocol import Inference, InferenceError, RobustCovariance, WaldTest
from gramfit.inference.whitening import compute_row_norms
from gramfit.inputs.schema import Schema, format_list
from gramfit.kernels.protocol import Kernels

_CONSTRAINT_TOLERANCE = 1e-13  # constraints that agree to this relative error are the same
_NULL_VECTOR_TOLERANCE = 1e-6  # above the error of a relation between float32 columns


class TermColumns(NamedTuple):
    """A row of the analysis of variance."""

    name: str
    columns: Int64Array  # rows of theta
    higher_order_columns: Int64Array  # of the terms that contain this one


class Tester(NamedTuple):
    """Runs the tests of one fit."""

    inference: Inference
    covariance: RobustCovariance | None
    kernels: Kernels

    def test_constraints(
        self, constraints: Constraints
    ) -> tuple[WaldTest, Float64Array, Float64Array]:
        """Return the joint test, and R·θ and its standard errors as (targets, constraints).

        `constraints.indices` are rows of theta.

        Raises:
            ValueError: If the constraints contradict each other, or cannot be tested.
        """
        columns, weights, values, labels = constraints
        is_independent, combinations = wald.eliminate_rows(weights, _CONSTRAINT_TOLERANCE)
        tolerances = _CONSTRAINT_TOLERANCE * np.abs(combinations) @ np.abs(values)
        for row in np.flatnonzero(~is_independent & (np.abs(combinations @ values) > tolerances)):
            raise ValueError(f"The constraint {labels[row]!r} contradicts the earlier ones.")
        result = self.inference.compute_combinations(columns, to_double_double(weights))
        if len(unidentified := np.flatnonzero(result.null_values.any(axis=1))):
            raise InferenceError(
                f"The data do not identify {format_list([labels[i] for i in unidentified])}, which "
                "depends on a redundant term: see fit.redundant. Remove that term, or test a "
                "combination that is the same for all solutions."
            )
        independent = result._replace(
            estimates=result.estimates[:, is_independent], roots=result.roots[:, is_independent]
        )
        rows = np.column_stack([weights, values])[is_independent]
        self._check_rank(len(rows))
        effects = wald.compute_whitened_effects(
            self.inference, self.kernels, columns, rows, independent
        )
        errors = np.array([compute_row_norms(root) for root in result.roots])
        return self._make_test(effects), result.estimates.hi, errors

    def test_term(self, term: TermColumns) -> WaldTest:
        """Test `term` after all the terms that do not contain it, or raise InferenceError."""
        columns = np.concatenate([term.higher_order_columns, term.columns])
        if len(columns) == len(term.columns) and (test := self.inference.test_directly(columns)):
            return test
        result, weights = wald.select_coefficients(self.inference, columns), np.eye(len(columns))
        is_identified = np.ones(len(columns), bool)
        if result.null_values.any():
            # Test what the data identify. Triangular weights keep the higher-order terms first.
            is_pivot, weights = wald.eliminate_rows(result.null_values, _NULL_VECTOR_TOLERANCE)
            is_identified, weights = ~is_pivot, weights[~is_pivot]
        df = int(is_identified[-len(term.columns) :].sum())
        if not df:
            return WaldTest(np.full(len(result.roots), np.nan), 0)
        if not is_identified.all():
            result = self.inference.compute_combinations(columns, to_double_double(weights))
        if result.null_values.any():
            raise InferenceError("Rounding errors hide which of its coefficients are identified.")
        self._check_rank(len(weights))
        rows = np.column_stack([weights, np.zeros(len(weights))])
        effects = wald.compute_whitened_effects(self.inference, self.kernels, columns, rows, result)
        return self._make_test(effects[:, -df:])

    def _check_rank(self, constraint_count: int) -> None:
        """The scores of G clusters sum to zero, so their covariance has a rank below G."""
        if self.covariance and 0 < self.covariance.cluster_count <= constraint_count:
            raise InferenceError(
                f"A joint test of {constraint_count:,} constraints needs more than "
                f"{self.covariance.cluster_count:,} clusters."
            )

    def _make_test(self, effects: Float64Array) -> WaldTest:
        if np.isnan(effects).all():
            raise InferenceError(
                "The covariance of the tested coefficients is singular or undefined: the model "
                "fits all rows exactly, or those on which it depends, or there are too few "
                "clusters or times."
            )
        with np.errstate(over="ignore"):
            return WaldTest(compute_row_norms(effects) ** 2 / effects.shape[1], effects.shape[1])


def list_term_columns(schema: Schema, terms: PolynomialTerms) -> Iterator[TermColumns]:
    """Yield each term of the model. With degree > 1, each product of terms is a term."""
    model_terms = schema.model_terms
    groups: dict[tuple[int, ...], Int64Array] = {}
    if terms.degree == 1:
        groups = {(i,): 1 + np.array(term.variables) for i, term in enumerate(model_terms)}
    else:
        owners = [index for index, term in enumerate(model_terms) for _ in term.variables]
        repeated = schema.find_repeated_terms(terms)
        for index, monomial in enumerate(terms.monomials[1:]):
            if index not in repeated:
                key = tuple(owners[variable] for variable in monomial)
                groups[key] = np.append(groups.get(key, np.zeros(0, np.int64)), 1 + index)
    groups = {key: columns for key, columns in groups.items() if len(columns)}
    factors = {key: Counter(f for i in key for f in model_terms[i].factors) for key in groups}
    keys_by_factor: dict[str, list[tuple[int, ...]]] = {}
    for key, counts in factors.items():
        for factor in counts:
            keys_by_factor.setdefault(factor, []).append(key)
    names = [term.name for term in model_terms]
    for key, columns in groups.items():
        candidates = keys_by_factor[min(factors[key])]
        higher = [groups[other] for other in candidates if factors[other] > factors[key]]
        name = format_monomial(key, names)
        yield TermColumns(name, columns, np.concatenate([columns[:0], *higher]))
