"""A formula as plain data: expressions, factors and terms."""

import keyword
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from gramfit.inputs.formula.transforms import State, Transform

type Constant = str | int | float | bool

MAX_LENGTH = 50_000  # characters in a formula
MAX_DEPTH = 64  # nested parentheses, operators and calls
MAX_TERM_COUNT = 10_000
MAX_FACTOR_COUNT = 8  # in one term, whose coding visits each subset of its categorical factors


class Kind(StrEnum):
    """The kinds of Expression, each with the fields that it uses."""

    COLUMN = auto()  # name
    NUMBER = auto()  # constants
    OPERATION = auto()  # name, a key of OPERATIONS; operands
    MATCH = auto()  # operands[0] is compared by the operation `name` with any of the constants
    TRANSFORM = auto()  # transform, operands
    PRESENCE = auto()  # 0, or NaN where one of the operands is missing


@dataclass(frozen=True)
class Expression:
    """A node of a validated expression. `text` identifies it, and compiles to it again."""

    text: str
    kind: Kind = field(compare=False)
    name: str = field(default="", compare=False)
    operands: tuple[Expression, ...] = field(default=(), compare=False)
    constants: tuple[Constant, ...] = field(default=(), compare=False)
    transform: Transform | None = field(default=None, compare=False)

    @classmethod
    def from_column(cls, name: str) -> Expression:
        """Return the expression that reads the column `name`."""
        if name.isidentifier() and not keyword.iskeyword(name):
            return cls(name, Kind.COLUMN, name)
        return cls(f"Q({name!r})" if "`" in name else f"`{name}`", Kind.COLUMN, name)

    @property
    def label(self) -> str:
        """The text for names of coefficients and for messages."""
        return self.name if self.kind is Kind.COLUMN else self.text

    @property
    def basis_size(self) -> int | None:
        """The number of columns of a basis, or None for a vector."""
        return None if self.transform is None else self.transform.basis_size

    @cached_property
    def nodes(self) -> tuple[Expression, ...]:
        """The distinct subexpressions, each after its operands, and then this one."""
        return (*dict.fromkeys(node for operand in self.operands for node in operand.nodes), self)

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        """The columns that it reads."""
        return tuple(node.name for node in self.nodes if node.kind is Kind.COLUMN)


class Factor(NamedTuple):
    """An operand of the formula's operators. A column of text is categorical without `C()`."""

    name: str
    text: str  # compiles to this factor again
    expression: Expression
    is_declared_categorical: bool = False
    baseline: Constant | None = None

    @classmethod
    def from_expression(cls, expression: Expression) -> Factor:
        """Return the factor that is `expression` itself."""
        return cls(expression.label, expression.text, expression)


class Role(StrEnum):
    """The part of the formula that a term comes from. X has its columns in this order."""

    EXOGENOUS = auto()
    ENDOGENOUS = auto()
    INSTRUMENT = auto()


class Term(NamedTuple):
    """A product of factors, by their indices in `Formula.factors`."""

    factors: tuple[int, ...]
    role: Role = Role.EXOGENOUS


@dataclass(frozen=True)
class Formula:
    """A parsed formula, with `.` expanded.

    Attributes:
        effects: The column names of each absorbed effect.
        states: The state of each trained transform, by the text of its expression.
    """

    text: str = field(compare=False)
    targets: tuple[Expression, ...]
    factors: tuple[Factor, ...]
    terms: tuple[Term, ...]
    has_intercept: bool = True
    effects: tuple[tuple[str, ...], ...] = ()
    states: tuple[tuple[str, State], ...] = ()

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        """The columns that the factors read."""
        return tuple(dict.fromkeys(n for f in self.factors for n in f.expression.column_names))

    @cached_property
    def target_input_names(self) -> tuple[str, ...]:
        """The columns that the targets read."""
        return tuple(dict.fromkeys(name for each in self.targets for name in each.column_names))

    @cached_property
    def interactions(self) -> dict[str, Term]:
        """The terms with several factors, by name."""
        return {self.get_term_name(term): term for term in self.terms if len(term.factors) > 1}

    @property
    def has_instruments(self) -> bool:
        """Whether the formula has [endogenous ~ instruments]."""
        return any(term.role is Role.INSTRUMENT for term in self.terms)

    @cached_property
    def untrained_transforms(self) -> tuple[Expression, ...]:
        """The transforms that lack their state, each after those in its argument."""
        nodes = dict.fromkeys(node for each in self.iterate_expressions() for node in each.nodes)
        return tuple(node for node in nodes if node.transform and self.get_state(node) is None)

    def iterate_expressions(self) -> Iterator[Expression]:
        """Yield the targets, and the expression of each factor."""
        yield from self.targets
        yield from (factor.expression for factor in self.factors)

    def get_state(self, expression: Expression) -> State | None:
        """Return the state of a transform, or None if it is not trained yet."""
        assert expression.transform is not None
        state = dict(self.states).get(expression.text)
        return expression.transform.get_fixed_state() if state is None else state

    def is_named_by(self, y: object) -> bool:
        """Return whether the argument `y` stands for the targets: by their names, or by `text`."""
        labels = [target.label for target in self.targets]
        if isinstance(y, list | tuple):
            return all(isinstance(name, str) for name in y) and list(y) == labels
        return y is None or (isinstance(y, str) and (y == self.text or [y] == labels))

    def get_term_name(self, term: Term) -> str:
        """Return a name such as "x:city"."""
        return ":".join(self.factors[index].name for index in term.factors)

    def select_terms(self, indices: Collection[int]) -> Formula:
        """Return the formula with only the terms at `indices`, and only the factors of those."""
        new_indices: dict[int, int] = {}
        terms = tuple(
            Term(tuple(new_indices.setdefault(i, len(new_indices)) for i in factors), role)
            for factors, role in map(self.terms.__getitem__, sorted(indices))
        )
        formula = replace(self, factors=tuple(self.factors[i] for i in new_indices), terms=terms)
        texts = {node.text for each in formula.iterate_expressions() for node in each.nodes}
        return replace(formula, states=tuple(item for item in self.states if item[0] in texts))
