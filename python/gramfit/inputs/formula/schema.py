"""The columns of X that a formula and the levels of its factors determine."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple, Self

from gramfit.core.polynomial_terms import MAX_TERMS
from gramfit.inputs.baselines import Baselines
from gramfit.inputs.formula.coding import compute_subterms
from gramfit.inputs.formula.errors import format_suggestion
from gramfit.inputs.formula.terms import Factor, Formula, Role
from gramfit.inputs.schema import FrameColumn, Level, ModelTerm, Schema, format_list

type Cell = tuple[int, ...]  # the index of a level for each of several categorical factors


class ColumnGroup(NamedTuple):
    """The columns of a subterm: for each product of its numeric factors, one for each cell."""

    term_index: int
    numeric: tuple[int, ...]  # indices of factors
    categorical: tuple[int, ...]
    cells: Sequence[Cell] = ((),)  # those that have a dummy
    baseline_cells: Sequence[Cell] = ()  # the other cells that occur in the training rows
    column_count: int = 1


@dataclass(frozen=True, kw_only=True)
class FormulaSchema(Schema):
    """A Schema whose `columns` are derived. `with_factors` derives them.

    A categorical main effect is a FrameColumn with levels. Every other variable is one without.

    Attributes:
        factor_columns: One for each factor of the formula, with its levels if it is categorical.
            Then one for each interaction, whose levels are the cells that occur, as JSON arrays.
            Levels and cells therefore merge across batches as those of any column do.
        baseline_rule: As for `compute_subterms`.
    """

    formula: Formula
    factor_columns: tuple[FrameColumn, ...] = ()
    baseline_rule: Baselines | None = None
    groups: tuple[ColumnGroup, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def from_schema(
        cls,
        schema: Schema,
        formula: Formula,
        factors: Iterable[FrameColumn],
        baseline_rule: Baselines | None,
    ) -> Self:
        """Return the schema of `formula`, with the other inputs of `schema`."""
        parts = schema.n_targets, schema.single_target, None, schema.targets, schema.weight_column
        return cls(
            0,
            *parts,
            formula=formula,
            auxiliary_columns=schema.auxiliary_columns,
            baseline_rule=baseline_rule,
        ).with_factors(factors)

    @property
    def factors(self) -> tuple[FrameColumn, ...]:
        return self.factor_columns

    @property
    def input_names(self) -> tuple[str, ...]:
        return self.formula.input_names

    @property
    def has_categorical_interactions(self) -> bool:
        return any(g.categorical and len(g.categorical + g.numeric) > 1 for g in self.groups)

    @property
    def endogenous_count(self) -> int:
        return self._count_variables(Role.ENDOGENOUS)

    @property
    def instrument_count(self) -> int:
        return self._count_variables(Role.INSTRUMENT)

    @cached_property
    def model_terms(self) -> tuple[ModelTerm, ...]:
        formula, counts = self.formula, [0] * len(self.formula.terms)
        for group in self.groups:
            counts[group.term_index] += group.column_count
        terms, stop = [], 0
        for term, count in zip(formula.terms, counts, strict=True):
            names, stop = frozenset(formula.factors[i].name for i in term.factors), stop + count
            terms.append(ModelTerm(formula.get_term_name(term), names, range(stop - count, stop)))
        return tuple(terms)

    def with_factors(self, factors: Iterable[FrameColumn]) -> Self:
        formula, factors = self.formula, tuple(factors)
        if self.baseline_rule is not None:
            moved = tuple(map(_reorder_levels, formula.factors, factors, strict=False))
            factors = moved + factors[len(moved) :]
        groups, columns = _make_columns(formula, factors, self.baseline_rule)
        count = sum(group.column_count for group in groups)
        return replace(
            self, n_variables=count, columns=columns, factor_columns=factors, groups=groups
        )

    def with_baselines(self, baselines: Baselines) -> Self:
        return replace(self, baseline_rule=baselines).with_factors(self.factors)

    def select_terms(self, indices: Sequence[int]) -> Self:
        """Return the schema of some terms, in the order of the formula and coded anew."""
        formula, column_by_name = (
            self.formula.select_terms(indices),
            {c.name: c for c in self.factors},
        )
        names = [*(factor.name for factor in formula.factors), *formula.interactions]
        schema = replace(self, formula=formula).with_factors(column_by_name[n] for n in names)
        if self.baseline_rule is None and not set(schema.variables) <= set(self.variables):
            raise ValueError(
                "Without the other terms, an interaction needs columns that these moments lack. "
                "Compute the moments of the smaller formula."
            )
        return schema

    def without_instruments(self) -> Self:
        if not self.formula.has_instruments:
            return self
        terms = enumerate(self.formula.terms)
        schema = self.select_terms([i for i, term in terms if term.role is not Role.INSTRUMENT])
        removed = sorted(set(self.input_names) - set(schema.input_names))
        return replace(schema, auxiliary_columns=(*self.auxiliary_columns, *removed))

    def _count_variables(self, role: Role) -> int:
        terms = self.formula.terms
        return sum(g.column_count for g in self.groups if terms[g.term_index].role is role)


def make_cell_column(name: str, cells: Iterable[Sequence[Level]] | None) -> FrameColumn:
    """Return the entry of `factor_columns` for an interaction. None stands for no cells to keep."""
    if cells is None:
        return FrameColumn(name)
    return FrameColumn(name, tuple(sorted(map(json.dumps, cells))), declared=())


def _reorder_levels(factor: Factor, column: FrameColumn) -> FrameColumn:
    """Return `column` with the baseline that `factor` chooses as its first level."""
    if factor.baseline is None or not column.levels:
        return column
    levels = list(column.levels)
    if factor.baseline not in levels:
        suggestion = format_suggestion(
            str(factor.baseline), (v for v in levels if isinstance(v, str))
        )
        raise ValueError(
            f"The baseline {factor.baseline!r} of {factor.name!r} is not a level of the rows in "
            f"use.{suggestion} The levels are {format_list(levels)}."
        )
    baseline = levels.pop(levels.index(factor.baseline))
    return column._replace(levels=(baseline, *levels))


def _make_columns(
    formula: Formula, factors: Sequence[FrameColumn], baseline_rule: Baselines | None
) -> tuple[tuple[ColumnGroup, ...], tuple[FrameColumn, ...]]:
    factor_count = len(formula.factors)
    is_categorical = frozenset(i for i in range(factor_count) if factors[i].levels is not None)
    cell_columns = dict(zip(formula.interactions.values(), factors[factor_count:], strict=True))
    groups, columns = [], list[FrameColumn]()
    for term_index, indices, reduced in compute_subterms(
        formula.terms, is_categorical, baseline_rule
    ):
        numeric = tuple(index for index in indices if index not in is_categorical)
        categorical = tuple(index for index in indices if index in is_categorical)
        if len(indices) == 1 and categorical:
            column = factors[indices[0]]._replace(baseline=bool(reduced))
            count = len((column.levels or ())[column.baseline :])
            groups.append(ColumnGroup(term_index, (), categorical, (), (), count))
            columns.append(column)
            continue
        cells: list[Cell] = [()]
        if len(categorical) == 1:
            cells = [(index,) for index in range(len(factors[categorical[0]].levels or ()))]
        elif categorical:
            term = formula.terms[term_index]
            members = [index for index in term.factors if index in is_categorical]
            cells = _read_cells(cell_columns[term], factors, members, categorical)
        positions = [position for position, index in enumerate(categorical) if index in reduced]
        kept = [cell for cell in cells if all(cell[position] for position in positions)]
        omitted = [cell for cell in cells if not all(cell[position] for position in positions)]
        sizes = (formula.factors[index].expression.basis_size or 1 for index in numeric)
        group = ColumnGroup(
            term_index, numeric, categorical, kept, omitted, len(kept) * math.prod(sizes)
        )
        if len(columns) + group.column_count > MAX_TERMS:
            raise ValueError(
                f"With the {group.column_count:,} columns of "
                f"{formula.get_term_name(formula.terms[term_index])}, the formula has more than "
                f"{MAX_TERMS:,}, which is the limit. Use fewer levels or interactions, or absorb "
                "a categorical term, as in 'y ~ x | a:b'."
            )
        groups.append(group)
        if kept:
            columns += map(FrameColumn, _make_names(formula, factors, indices, group))
    return tuple(groups), tuple(columns)


def _read_cells(
    column: FrameColumn, factors: Sequence[FrameColumn], members: list[int], subset: Sequence[int]
) -> list[Cell]:
    """Project the cells of the factors `members` on `subset`. The first factor varies fastest."""
    lookups = [
        (members.index(index), {level: i for i, level in enumerate(factors[index].levels or ())})
        for index in subset
    ]
    stored = json.loads(f"[{','.join(map(str, column.levels or ()))}]")
    cells = {tuple(lookup[levels[position]] for position, lookup in lookups) for levels in stored}
    return sorted(cells, key=lambda cell: cell[::-1])


def _make_names(
    formula: Formula, factors: Sequence[FrameColumn], indices: Sequence[int], group: ColumnGroup
) -> list[str]:
    """Return names such as "x:city[Paris]", in the order of the columns of `group`."""
    choices = []
    for index in reversed(group.numeric):
        name, size = factors[index].name, formula.factors[index].expression.basis_size
        choices.append([name] if size is None else [f"{name}[{k + 1}]" for k in range(size)])
    names = []
    for choice in product(*choices):
        parts = dict(zip(reversed(group.numeric), choice, strict=True))
        for cell in group.cells:
            for index, level in zip(group.categorical, cell, strict=True):
                parts[index] = f"{factors[index].name}[{(factors[index].levels or ())[level]}]"
            names.append(":".join(parts[index] for index in indices))
    return names
