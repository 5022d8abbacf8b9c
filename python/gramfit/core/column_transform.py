"""The shift and scale that kernels apply to columns, and conversions to the data's units."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gramfit.core.double_double import DoubleDouble, add_exactly, ldexp, match_precision
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.types import Float64Array, Int64Array, RealArray


@dataclass(frozen=True, eq=False)
class ColumnTransform:
    """Column j of [X y] is read as u = (x - shift[j]) / 2**exponent[j].

    The design columns are 1 and the `terms` in u. Weights are read as w / 2**weight_exponent, with
    an even exponent. Scaling by powers of two is exact, and keeps squares within float64's range.
    """

    terms: PolynomialTerms
    shift: Float64Array
    exponent: Int64Array
    weight_exponent: int = 0

    @classmethod
    def make_identity(cls, terms: PolynomialTerms, n_targets: int) -> ColumnTransform:
        columns = terms.n_variables + n_targets
        return cls(terms, np.zeros(columns), np.zeros(columns, np.int64))

    @property
    def design_column_count(self) -> int:
        return 1 + self.terms.count

    @property
    def n_targets(self) -> int:
        return len(self.shift) - self.terms.n_variables

    @property
    def target_exponent(self) -> Int64Array:
        return self.exponent[self.terms.n_variables :]

    @cached_property
    def design_exponent(self) -> Int64Array:
        """The power of two by which each design column is divided."""
        parent, factor = self.terms.recurrence
        total = np.zeros(self.design_column_count, np.int64)
        for _ in range(self.terms.degree):
            total[1:] = total[parent] + self.exponent[factor]
        return total

    @cached_property
    def unshifted(self) -> ColumnTransform:
        return replace(self, shift=np.zeros_like(self.shift))

    def compute_offset(self, other: ColumnTransform) -> DoubleDouble:
        """Return u_other - u for each column. `other` must have the same exponents."""
        return add_exactly(
            np.ldexp(self.shift, -self.exponent), -np.ldexp(other.shift, -self.exponent)
        )

    def translate_monomials(self, rows: RealArray, offset: RealArray) -> RealArray:
        """Map `rows`, one per monomial of u, to the rows for the monomials of u + `offset`."""
        rows, offset = rows.copy(), match_precision(rows, offset)
        if self.terms.degree == 1:
            rows[1:] = rows[1:] + offset[: self.terms.n_variables, None] * rows[:1]
            return rows
        for variable, index, lower in self._list_binomial_steps():
            rows[index] = rows[index] + rows[lower] * offset[variable]
        return rows

    def translate_coefficients(self, coefficients: RealArray, other: ColumnTransform) -> RealArray:
        """Re-express each column of `coefficients`, a polynomial in u, in the u of `other`."""
        translated, offset = (
            coefficients.copy(),
            match_precision(coefficients, other.compute_offset(self)),
        )
        if self.terms.degree == 1:
            if self.terms.n_variables:
                translated[0] = translated[0] + (
                    translated[1:] * offset[: self.terms.n_variables, None]
                ).sum(0)
            return translated
        for variable, index, lower in reversed(self._list_binomial_steps()):
            translated[lower] = translated[lower] + translated[index] * offset[variable]
        return translated

    def transform_solution(self, coefficients: RealArray, other: ColumnTransform) -> RealArray:
        """Apply `translate_coefficients` to one column per target, and the targets' shifts."""
        translated = self.translate_coefficients(coefficients, other)
        translated[0] = translated[0] + match_precision(
            translated, self.compute_offset(other)[self.terms.n_variables :]
        )
        return translated

    def to_theta(self, coefficients: RealArray) -> RealArray:
        """Convert `coefficients`, of shape (design columns, targets), to the data's units."""
        return ldexp(self.transform_solution(coefficients, self.unshifted), self.theta_exponent)

    def from_theta(self, theta: RealArray) -> RealArray:
        return self.unshifted.transform_solution(ldexp(theta, -self.theta_exponent), self)

    @property
    def theta_exponent(self) -> Int64Array:
        return self.target_exponent - self.design_exponent[:, None]

    def _list_binomial_steps(self) -> list[tuple[int, Int64Array, Int64Array]]:
        """List the binomial expansion as updates f[index] += offset[variable] * f[lower]."""
        return [
            (variable, index[power >= min_power], lower[power >= min_power])
            for variable, (index, lower, power) in enumerate(self.terms.derivatives)
            for min_power in range(1, self.terms.degree + 1)
        ]


def compute_scale_exponent(magnitude: Float64Array, degree: int) -> Int64Array:
    """Return the power of two of each `magnitude`, or 0 if powers up to `degree` are in range."""
    exponent = np.frexp(magnitude)[1].astype(np.int64)
    return np.where(np.abs(exponent) * degree <= 40, 0, np.clip(exponent, -1000, 1000))
