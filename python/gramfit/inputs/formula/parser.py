"""From the text of a formula to its terms. The expansion is bounded, unlike formulaic's own."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache, reduce
from itertools import product

from gramfit.inputs.formula.compiler import compile_factor
from gramfit.inputs.formula.errors import Location, format_suggestion
from gramfit.inputs.formula.syntax import Node, parse_syntax
from gramfit.inputs.formula.terms import (
    MAX_FACTOR_COUNT,
    MAX_TERM_COUNT,
    Expression,
    Factor,
    Formula,
    Kind,
    Role,
    Term,
)
from gramfit.inputs.frames.protocol import GENERATED_NAME
from gramfit.inputs.schema import format_list

type _Product = tuple[str, ...]  # the texts of factors; empty for the intercept
type _Terms = dict[frozenset[str], _Product]  # an ordered set that ignores the order of factors

_MAX_EXPANSION_STEPS = 100 * MAX_TERM_COUNT  # terms visited, duplicates included
_parse_cached_syntax = lru_cache(maxsize=256)(parse_syntax)


@lru_cache(maxsize=256)
def parse_formula(text: str, column_names: tuple[str, ...], excluded: frozenset[str]) -> Formula:
    """Return the formula `text` for a frame with `column_names`. A `.` omits `excluded`.

    Raises:
        ValueError: For a syntax error, an unknown name, or a formula beyond the limits.
        ImportError: If formulaic is not installed.
    """
    return _Parser(text, column_names).parse_formula(excluded)


class _Parser:
    def __init__(self, text: str, column_names: tuple[str, ...]) -> None:
        self._text, self._column_names = text, dict.fromkeys(column_names)
        self._factors: dict[str, Factor] = {}
        self._dot_names: list[str] | None = None  # None while `.` is not allowed
        self._step_count = 0

    def parse_formula(self, excluded: frozenset[str]) -> Formula:
        root = _parse_cached_syntax(self._text)
        if root.symbol != "~" or len(root.operands) != 2:
            raise self._make_error(root, "It must have the form 'y ~ terms'.")
        targets = self._read_targets(root.operands[0])
        right, *parts = _split_parts(root.operands[1])
        if len(parts) > 1:
            message = "Only one `|` is allowed. Instruments are written as [endogenous ~ z1 + z2]."
            raise self._make_error(parts[1], message)
        effects = self._read_effects(parts[0]) if parts else ()
        stages = [node for node in _get_summands(right) if node.symbol == "[~]"]
        if len(stages) > 1:
            message = "Only one [ ~ ] is allowed. Join them, as in [a + b ~ z1 + z2]."
            raise self._make_error(stages[1], message)
        endogenous, instruments = self._read_stage(stages[0]) if stages else ({}, {})

        used = excluded.union(*(f.expression.column_names for f in self._factors.values()))
        self._dot_names = [
            name
            for name in self._column_names
            if name not in used and not GENERATED_NAME.fullmatch(name)
        ]
        summands = [node for node in _get_summands(right) if node.symbol != "[~]"]
        exogenous = self._expand_sum(summands, has_intercept=True)
        has_intercept = exogenous.pop(frozenset(), None) is not None or bool(effects)
        if not (exogenous or endogenous or has_intercept):
            raise self._make_error(right, "It has neither a term nor an intercept.")
        # Exogenous terms are their own instruments.
        instruments = {key: texts for key, texts in instruments.items() if key not in exogenous}
        if stages and not instruments:
            message = "The model is not identified: every instrument is also an exogenous term."
            raise self._make_error(stages[0].operands[1], message)
        groups = dict(zip(Role, (exogenous, endogenous, instruments), strict=True))
        for key, count in Counter(key for terms in groups.values() for key in terms).items():
            if count > 1:
                raise self._make_error(
                    stages[0],
                    f"{':'.join(sorted(key))} is endogenous, so it cannot also be exogenous or an "
                    "instrument.",
                )
        return Formula(self._text, targets, *self._build_terms(groups), has_intercept, effects)

    def _build_terms(
        self, groups: dict[Role, _Terms]
    ) -> tuple[tuple[Factor, ...], tuple[Term, ...]]:
        """Order the terms by role and then by their factor count, as R does."""
        index_by_text: dict[str, int] = {}
        terms = tuple(
            Term(tuple(index_by_text.setdefault(text, len(index_by_text)) for text in texts), role)
            for role, group in groups.items()
            for texts in sorted(group.values(), key=len)
        )
        factors = [self._factors[text] for text in index_by_text]
        counts = Counter(factor.name for factor in factors)
        # C(year) is named "year", unless the formula also has year itself.
        return tuple(f._replace(name=f.text) if counts[f.name] > 1 else f for f in factors), terms

    def _read_targets(self, node: Node) -> tuple[Expression, ...]:
        targets = []
        for summand in _get_summands(node):
            if summand.symbol not in ("name", "python"):
                message = "Targets are joined by `+`. Put arithmetic in I(), as in I(a - b) ~ x."
                raise self._make_error(summand, message)
            factor = self._read_factor(summand)
            if factor.is_declared_categorical or factor.expression.basis_size:
                raise self._make_error(summand, "A target must be one column of numbers.")
            targets.append(factor.expression)
        return tuple(dict.fromkeys(targets))

    def _read_effects(self, node: Node) -> tuple[tuple[str, ...], ...]:
        effects = []
        for texts in self._expand_sum(_get_summands(node), has_intercept=False).values():
            expressions = [self._factors[text].expression for text in texts]
            if any(expression.kind is not Kind.COLUMN for expression in expressions):
                message = "An absorbed effect is a column, or columns that are joined by `:`."
                raise self._make_error(node, message)
            effects.append(tuple(dict.fromkeys(expression.name for expression in expressions)))
        return tuple(dict.fromkeys(filter(None, effects)))

    def _read_stage(self, node: Node) -> tuple[_Terms, _Terms]:
        endogenous, instruments = map(self._expand_node, node.operands)
        for terms, side in zip((endogenous, instruments), node.operands, strict=True):
            terms.pop(frozenset(), None)
            if not terms:
                raise self._make_error(
                    side, "Each side of [endogenous ~ instruments] needs a term."
                )
        return endogenous, instruments

    def _expand_sum(self, summands: Iterable[Node], has_intercept: bool | None = None) -> _Terms:
        """Return the terms of a sum. `has_intercept` is None for a sum within another operator."""
        terms: _Terms = {frozenset(): ()} if has_intercept else {}
        for summand in summands:
            is_removed = summand.symbol == "-"
            node = summand.operands[0] if is_removed else summand
            if (node.symbol, node.text) == ("value", "0"):
                node, is_removed = node._replace(text="1"), not is_removed
            operand = self._expand_node(node)
            if is_removed and has_intercept is None and frozenset() in operand:
                message = "Remove the intercept outside all parentheses, as in y ~ 0 + (a + b)."
                raise self._make_error(node, message)
            for key, texts in operand.items():
                if is_removed:
                    terms.pop(key, None)
                else:
                    terms.setdefault(key, texts)
            self._check_size(node, len(terms), len(operand))
        return terms

    def _expand_node(self, node: Node) -> _Terms:
        match node.symbol:
            case "name" | "python":
                return _make_terms([(self._read_factor(node).text,)])
            case "value" if node.text == "1":
                return _make_terms([()])
            case "value":
                message = (
                    f"{node.text} is not a term. Put arithmetic in I(), as in I(2 * x), and put "
                    "backticks around a column name that is a number."
                )
            case "." if self._dot_names is not None:
                factors = [
                    Factor.from_expression(Expression.from_column(n)) for n in self._dot_names
                ]
                self._factors |= {factor.text: factor for factor in factors}
                self._check_size(node, len(factors), len(factors))
                return _make_terms((factor.text,) for factor in factors)
            case ".":
                message = "`.` is allowed only among the exogenous terms."
            case "+":
                return self._expand_sum(node.operands)
            case ":" | "*" | "/" | "in":
                return self._expand_product(node)
            case "**" | "^":
                return self._expand_power(node)
            case "[~]":
                message = "[endogenous ~ instruments] must be added to the other terms with `+`."
            case _:
                message = f"`{node.symbol}` is not allowed here."
        raise self._make_error(node, message)

    def _expand_product(self, node: Node) -> _Terms:
        left, right = map(self._expand_node, node.operands[:: -1 if node.symbol == "in" else 1])
        if node.symbol == ":":
            return self._multiply_terms(node, left, right)
        if node.symbol == "*":
            parts = [left, right, self._multiply_terms(node, left, right)]
        elif frozenset() in left or frozenset() in right:
            raise self._make_error(node, "`/` nests terms. For a quotient, write I(1 / x).")
        else:
            parent = tuple(dict.fromkeys(text for texts in left.values() for text in texts))
            parts = [left, self._multiply_terms(node, _make_terms([parent]), right)]
        terms = _make_terms(texts for part in parts for texts in part.values())
        self._check_size(node, len(terms), len(terms))
        return terms

    def _expand_power(self, node: Node) -> _Terms:
        base, exponent = self._expand_node(node.operands[0]), node.operands[1]
        if exponent.symbol != "value" or exponent.text not in map(
            str, range(1, MAX_FACTOR_COUNT + 1)
        ):
            raise self._make_error(
                exponent,
                f"The exponent must be an integer from 1 to {MAX_FACTOR_COUNT}. A combined effect "
                "is written as a:b, and a power of a column as I(x ** 0.5).",
            )
        if node.operands[0].symbol in ("name", "python"):
            raise self._make_error(
                node,
                f"`{node.symbol}` forms the interactions of a sum, so it would leave one term "
                f"unchanged. For a power, write I({node.operands[0].text} ** {exponent.text}).",
            )
        return reduce(lambda a, b: self._multiply_terms(node, a, b), [base] * int(exponent.text))

    def _multiply_terms(self, node: Node, left: _Terms, right: _Terms) -> _Terms:
        self._check_size(node, 0, len(left) * len(right))
        terms: _Terms = {}
        for a, b in product(left, right):
            if (key := a | b) not in terms:
                terms[key] = tuple(dict.fromkeys(left[a] + right[b]))
                self._check_size(node, len(terms), 0)
                if len(key) > MAX_FACTOR_COUNT:
                    message = (
                        f"A term has more than {MAX_FACTOR_COUNT} factors, which is the limit."
                    )
                    raise self._make_error(node, message)
        return terms

    def _read_factor(self, node: Node) -> Factor:
        if node.symbol == "name":
            factor = Factor.from_expression(Expression.from_column(node.text))
            positions = {node.text: node.index_in_text}
        else:
            factor, positions = compile_factor(node.text, Location(self._text, node.index_in_text))
        for name, index in positions.items():
            if name not in self._column_names:
                raise Location(self._text, index).make_error(
                    f"There is no column {name!r}.{format_suggestion(name, self._column_names)} "
                    f"The frame has {format_list(list(self._column_names)) or 'no columns'}."
                )
        return self._factors.setdefault(factor.text, factor)

    def _check_size(self, node: Node, term_count: int, step_count: int) -> None:
        self._step_count += step_count
        if term_count > MAX_TERM_COUNT + 1 or self._step_count > _MAX_EXPANSION_STEPS:
            raise self._make_error(
                node,
                f"It expands to too many terms. The limits are {MAX_TERM_COUNT:,} distinct terms, "
                f"and {_MAX_EXPANSION_STEPS:,} with the duplicates.",
            )

    def _make_error(self, node: Node, message: str) -> ValueError:
        return Location(self._text, node.index_in_text).make_error(message)


def _make_terms(products: Iterable[_Product]) -> _Terms:
    terms: _Terms = {}
    for texts in products:
        terms.setdefault(frozenset(texts), texts)
    return terms


def _get_summands(node: Node) -> tuple[Node, ...]:
    return node.operands if node.symbol == "+" else (node,)


def _split_parts(node: Node) -> list[Node]:
    if node.symbol != "|":
        return [node]
    return [part for operand in node.operands for part in _split_parts(operand)]
