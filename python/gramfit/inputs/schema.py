"""The columns and levels of the input, as a fit stores them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

from gramfit.core.polynomial_terms import PolynomialTerms
from gramfit.inputs.baselines import Baselines

if TYPE_CHECKING:  # `dataclass` would resolve a lazy import
    from gramfit.inputs.formula.terms import Formula

type Level = str | int | float | bool

_MAX_LISTED_COUNT = 12


def format_list(values: Sequence[Level]) -> str:
    """Return names or levels as text for a message."""
    more = (
        f" and {len(values) - _MAX_LISTED_COUNT:,} more" if len(values) > _MAX_LISTED_COUNT else ""
    )
    return ", ".join(map(repr, values[:_MAX_LISTED_COUNT])) + more


def check_distinct(names: Sequence[str]) -> None:
    """Raise a ValueError if a column name occurs twice."""
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"There are duplicate column names: {format_list(repeated)}. Rename them.")


class FrameColumn(NamedTuple):
    """A column of a data frame. One with levels becomes a dummy for each, its baseline aside."""

    name: str
    levels: tuple[Level, ...] | None = None
    baseline: bool = True  # the first level has no dummy
    # The order that a categorical type declares, unused levels included. It is empty if the type
    # declares none, and None for plain text: levels are then sorted.
    declared: tuple[Level, ...] | None = None

    @property
    def variables(self) -> tuple[str, ...]:
        if self.levels is None:
            return (self.name,)
        return tuple(f"{self.name}[{level}]" for level in self.levels[self.baseline :])


class ModelTerm(NamedTuple):
    """A term of a formula, or a column of X. It contains the terms with a subset of its factors."""

    name: str
    factors: frozenset[str]
    variables: range  # indices into `Schema.variables`


@dataclass(frozen=True)
class Schema:
    """The columns of X and y. FormulaSchema overrides the members that relate them to a frame."""

    n_variables: int  # numeric columns of X, after text has become dummies
    n_targets: int = 1
    single_target: bool = True  # y was 1-D, so results have no axis for the targets
    columns: tuple[FrameColumn, ...] | None = None  # None for arrays, which are matched by position
    targets: tuple[str, ...] | None = None
    weight_column: str | None = field(default=None, compare=False)  # if weights named a column
    formula: Formula | None = field(default=None, kw_only=True)
    # Columns without a term whose missing values drop a row: labels and instruments.
    auxiliary_columns: tuple[str, ...] = field(default=(), compare=False, kw_only=True)

    @cached_property
    def variables(self) -> tuple[str, ...]:
        if self.columns is None:
            return tuple(f"x{index}" for index in range(self.n_variables))
        return tuple(name for column in self.columns for name in column.variables)

    @property
    def target_names(self) -> tuple[str, ...]:
        """`targets`, or for arrays "y" or "y0", "y1", .."""
        numbered = tuple(f"y{index}" for index in range(self.n_targets))
        return self.targets or (("y",) if self.single_target else numbered)

    @property
    def baselines(self) -> dict[str, Level]:
        """The level without a dummy, for each categorical column that has one."""
        return {c.name: c.levels[0] for c in self.columns or () if c.levels and c.baseline}

    @property
    def factors(self) -> tuple[FrameColumn, ...]:
        """What has levels that merge across batches. Without a formula, it is each column."""
        return tuple(map(FrameColumn, self.variables)) if self.columns is None else self.columns

    @property
    def input_names(self) -> tuple[str, ...]:
        """The columns of a frame that a prediction reads."""
        return tuple(column.name for column in self.columns or ())

    @property
    def has_categorical_interactions(self) -> bool:
        """Whether there are `columns` without levels that depend on the levels of the rows."""
        return False

    @property
    def endogenous_count(self) -> int:
        """The number of endogenous variables. They follow the exogenous ones."""
        return 0

    @property
    def instrument_count(self) -> int:
        """The number of excluded instruments. They are the last variables."""
        return 0

    @cached_property
    def model_terms(self) -> tuple[ModelTerm, ...]:
        """The variables, grouped by the term that they come from."""
        terms, stop = [], 0
        for column in self.factors:
            start, stop = stop, stop + len(column.variables)
            terms.append(ModelTerm(column.name, frozenset([column.name]), range(start, stop)))
        return tuple(terms)

    def with_factors(self, factors: Iterable[FrameColumn]) -> Self:
        """Return the schema for other `factors`, such as the same with more levels."""
        columns = tuple(factors)
        count = sum(1 if c.levels is None else len(c.levels[c.baseline :]) for c in columns)
        return replace(self, n_variables=count, columns=columns)

    def with_baselines(self, baselines: Baselines) -> Self:
        """Return the schema of a model, from that of a batch with a dummy for every level."""
        columns = list(self.factors)
        categorical = [index for index, column in enumerate(columns) if column.levels is not None]
        for position, index in enumerate(categorical):
            columns[index] = columns[index]._replace(baseline=baselines.includes(position))
        return self.with_factors(columns)

    def select_terms(self, indices: Sequence[int]) -> Self:
        """Return the schema of the `model_terms` at `indices`."""
        return self.with_factors(map(self.factors.__getitem__, indices))

    def without_instruments(self) -> Self:
        """Return the schema of the variables that get a coefficient."""
        return self

    def find_repeated_terms(self, terms: PolynomialTerms) -> frozenset[int]:
        """Return the terms with two dummies of one column: each is zero or an earlier term."""
        if terms.degree == 1 or self.columns is None:
            return frozenset()
        owners = [column for column in self.columns for _ in column.variables]
        factors = (
            [owners[variable].name for variable in monomial if owners[variable].levels is not None]
            for monomial in terms.monomials[1:]
        )
        return frozenset(i for i, names in enumerate(factors) if len(set(names)) < len(names))
