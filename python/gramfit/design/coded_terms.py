"""The design columns of a model with categorical columns, grouped by the sums that they need."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from gramfit.core.coded_layout import CodedLayout
from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.core.types import Int64Array


class TermGroup(NamedTuple):
    """Design columns that equal base column `factor` in one cell of `columns`, and 0 elsewhere."""

    columns: tuple[int, ...]  # ascending indices of categorical columns
    factor: int  # 0 is the constant
    levels: tuple[Int64Array, ...]  # for each of `columns`, the level of each design column
    indices: Int64Array  # among the design columns


class CodedTerms:
    """`terms` as `groups`, and as the design columns of the base variables.

    The base variables are the multipliers of categorical columns and then the numeric variables.
    Multipliers occur only at degree 1. A product of two dummies of one column is zero, and belongs
    to no group.

    Attributes:
        multiplier_indices: For each categorical column, the base variable that multiplies its
            dummies, or -1.
        numeric_indices: The index of each numeric variable among all variables.
        numeric_columns: The design columns without a dummy, the constant included.
        base_columns: The index of each of those among the base design columns.
    """

    def __init__(
        self, terms: PolynomialTerms, layout: CodedLayout, multiplier_indices: tuple[int, ...]
    ) -> None:
        self.terms, self.layout, self.multiplier_indices = terms, layout, multiplier_indices
        self.multiplier_count = max(multiplier_indices, default=-1) + 1
        self.numeric_indices = layout.numeric_indices
        self.level_counts = tuple(r.dummy_count + r.has_baseline for r in layout.ranges)
        count, degree = len(self.numeric_indices), terms.degree
        self.numeric_terms = PolynomialTerms(count, degree, terms.interactions)
        self.base_terms = PolynomialTerms(self.multiplier_count + count, degree, terms.interactions)
        if degree == 1:
            self.numeric_columns = np.append(0, 1 + self.numeric_indices)
        else:
            variables = self.numeric_indices.tolist()
            self.numeric_columns = terms.get_indices(self.numeric_terms, variables)
        self.base_columns = np.arange(len(self.numeric_columns))
        self.base_columns[1:] += self.multiplier_count

    @cached_property
    def groups(self) -> list[TermGroup]:
        """In ascending order of `factor`."""
        if self.terms.degree > 1:
            groups = self._group_monomials()
        else:
            groups = [
                TermGroup(
                    (column,),
                    1 + self.multiplier_indices[column],
                    (np.arange(int(dummies.has_baseline), self.level_counts[column]),),
                    np.arange(1 + dummies.start, 1 + dummies.stop),
                )
                for column, dummies in enumerate(self.layout.ranges)
            ]
        return sorted(groups, key=lambda group: group.factor)

    def _group_monomials(self) -> list[TermGroup]:
        level_by_dummy = {
            variable: (column, variable - dummies.start + dummies.has_baseline)
            for column, dummies in enumerate(self.layout.ranges)
            for variable in range(dummies.start, dummies.stop)
        }
        base_by_variable = {v: index for index, v in enumerate(self.numeric_indices.tolist())}
        factor_by_monomial = {m: index for index, m in enumerate(self.base_terms.monomials)}
        members: dict[tuple[tuple[int, ...], int], list[tuple[int, ...]]] = {}
        for index, monomial in enumerate(self.terms.monomials):
            dummies = sorted({level_by_dummy[v] for v in monomial if v in level_by_dummy})
            level_by_column = dict(dummies)
            if dummies and len(level_by_column) == len(dummies):
                rest = tuple(base_by_variable[v] for v in monomial if v in base_by_variable)
                key = tuple(level_by_column), factor_by_monomial[rest]
                members.setdefault(key, []).append((index, *level_by_column.values()))
        arrays = {key: np.array(rows, np.int64).T for key, rows in members.items()}
        return [TermGroup(*key, tuple(rows[1:]), rows[0]) for key, rows in arrays.items()]


@lru_cache(maxsize=8)
def get_coded_terms(
    terms: PolynomialTerms, layout: CodedLayout, multiplier_indices: tuple[int, ...] | None = None
) -> CodedTerms:
    """Return cached CodedTerms. `multiplier_indices=None` stands for no multipliers."""
    return CodedTerms(terms, layout, multiplier_indices or (-1,) * len(layout.ranges))
