"""The terms of a linear or polynomial model."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gramfit.core.types import Int64Array

MAX_TERMS = 10_000  # one copy of the moments then takes 0.8 GB
MAX_DEGREE = 30  # higher powers of one variable are linearly dependent in double-double


class Derivative(NamedTuple):
    """For one variable u: d(column[upper]) / du = power * column[lower], over design columns."""

    upper: Int64Array
    lower: Int64Array
    power: Int64Array


@dataclass(frozen=True)
class PolynomialTerms:
    """Monomials in the order of scikit-learn's PolynomialFeatures.

    The design columns are the constant, at index 0, and then the terms.
    """

    n_variables: int
    degree: int = 1
    interactions: bool = True

    @cached_property
    def count(self) -> int:
        if self.interactions:
            return math.comb(self.n_variables + self.degree, self.degree) - 1
        return self.n_variables * self.degree

    def check_size(self, remedy: str = 'Use solver="cg"') -> None:
        """Raise ValueError if there are more than MAX_TERMS terms. `remedy` is for degree 1."""
        if self.count > MAX_TERMS:
            if self.degree > 1:
                remedy = "Lower the degree, use fewer columns or pass interactions=False"
            raise ValueError(
                f"degree={self.degree} on {self.n_variables:,} columns gives {self.count:,} terms, "
                f"and the limit is {MAX_TERMS:,}. {remedy}."
            )

    @cached_property
    def monomials(self) -> list[tuple[int, ...]]:
        """The factors of each design column, the constant included: x0^2*x1 is (0, 0, 1)."""
        variables = range(self.n_variables)
        monomials: list[tuple[int, ...]] = [()]
        for degree in range(1, self.degree + 1):
            if self.interactions:
                monomials += itertools.combinations_with_replacement(variables, degree)
            else:
                monomials += [(variable,) * degree for variable in variables]
        return monomials

    @cached_property
    def recurrence(self) -> tuple[Int64Array, Int64Array]:
        """(parent, factor): term i is design column parent[i] times variable factor[i]."""
        if self.degree == 1:
            return np.zeros(self.count, np.int64), np.arange(self.count, dtype=np.int64)
        pairs = [(self._index_by_monomial[term[:-1]], term[-1]) for term in self.monomials[1:]]
        parent, factor = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
        return parent, factor

    @cached_property
    def derivatives(self) -> list[Derivative]:
        entries: list[list[tuple[int, int, int]]] = [[] for _ in range(self.n_variables)]
        for index, monomial in enumerate(self.monomials):
            for variable, power in Counter(monomial).items():
                start = monomial.index(variable)
                lower = self._index_by_monomial[monomial[:start] + monomial[start + 1 :]]
                entries[variable].append((index, lower, power))
        return [Derivative(*np.array(rows, np.int64).T) for rows in entries]

    @cached_property
    def _index_by_monomial(self) -> dict[tuple[int, ...], int]:
        return {monomial: index for index, monomial in enumerate(self.monomials)}

    def get_indices(self, subset: PolynomialTerms, variables: Sequence[int]) -> Int64Array:
        """Return the index of each design column of `subset`, whose variable i is variables[i]."""
        renamed = (tuple(sorted(variables[v] for v in monomial)) for monomial in subset.monomials)
        return np.array([self._index_by_monomial[monomial] for monomial in renamed], np.int64)

    def get_names(self, variables: Sequence[str]) -> tuple[str, ...]:
        if self.degree == 1:
            return tuple(variables)
        return tuple(format_monomial(monomial, variables) for monomial in self.monomials[1:])


def format_monomial(monomial: Sequence[int], variables: Sequence[str]) -> str:
    """Return a name such as `a^2*b` for the product of the `variables` at these indices."""
    return "*".join(
        variables[variable] + (f"^{power}" if power > 1 else "")
        for variable, power in Counter(monomial).items()
    )


@lru_cache(maxsize=32)
def get_polynomial_terms(
    n_variables: int, degree: int = 1, interactions: bool = True
) -> PolynomialTerms:
    """Return cached terms. Raise ValueError for a polynomial with more than MAX_TERMS."""
    terms = PolynomialTerms(n_variables, degree, interactions or degree == 1)
    if degree > 1:
        terms.check_size()
    return terms
