"""The adapter for formulaic's parser. Only its tokenizer and its syntax tree are used."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

lazy from formulaic.errors import FormulaicError
lazy from formulaic.parser import DefaultFormulaParser
lazy from formulaic.parser.algos import tokenize
lazy from formulaic.parser.types import ASTNode, Token

from gramfit.core.errors import import_extra
from gramfit.inputs.formula.errors import Location
from gramfit.inputs.formula.terms import MAX_DEPTH, MAX_LENGTH

_HIGHLIGHT = "⧛"  # formulaic's messages end with the formula, and this before the invalid token
_QUOTED = re.compile(r"""`[^`]*+`|("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')""", re.S)
_DEPTH_MESSAGE = f"It is nested too deeply. The limit is {MAX_DEPTH} levels."


class Node(NamedTuple):
    """A node of the syntax tree.

    Attributes:
        symbol: An operator; "[~]" for a `~` in brackets; or "name", "python" or "value" for a leaf.
        index_in_text: Where its first leaf starts.
        operands: A sum is flat, with the symbol "+". Its subtracted operands have the symbol "-".
        text: The text of a leaf, without backticks or braces.
    """

    symbol: str
    index_in_text: int
    operands: tuple[Node, ...] = ()
    text: str = ""


def parse_syntax(text: str) -> Node:
    """Return the syntax tree of a formula, or raise a ValueError with the position of an error."""
    if len(text) > MAX_LENGTH:
        raise ValueError(
            f"The formula has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. "
            "A `.` stands for all the other columns."
        )
    parser = _make_parser()
    try:
        tokens = list(tokenize(_QUOTED.sub(_mask_string, text)))
        _check_brackets(tokens, text)
        for token in tokens:
            if token.token == "." and token.kind is Token.Kind.VALUE:
                token.kind = Token.Kind.OPERATOR
        dots = (token.source_start for token in tokens if token.token == ".")
        root = parser.get_ast_from_tokens(tokens, context={})
    except FormulaicError as error:
        message, _, context = str(error).partition("\n\n")
        index = len(re.sub(r"\x1b\[\d+m", "", context.partition(_HIGHLIGHT)[0]))
        message = message.replace("insuffient", "too few")
        if text[index : index + 1] == "~" and "~" in text[:index]:
            message += " Instruments are written as y ~ x + [endogenous ~ z1 + z2] | effects."
        raise Location(text, index).make_error(message) from None
    except IndexError, AttributeError, TypeError:  # formulaic fails to describe some errors
        raise Location(text).make_error("An operator or an operand is missing.") from None
    if root is None:
        raise Location(text).make_error("It has no terms.")
    return _convert_node(root, Location(text, next(dots, 0)), 0)


def _mask_string(match: re.Match[str]) -> str:
    """formulaic counts the brackets in a string, so it could not read a level such as "(0, 5]"."""
    return match[0] if match[1] is None else f"'{'_' * (len(match[0]) - 2)}'"


@cache
def _make_parser() -> Any:
    import_extra("formulaic", "formula")
    flags = DefaultFormulaParser.FeatureFlags.ALL
    return DefaultFormulaParser(include_intercept=False, feature_flags=flags)


def _check_brackets(tokens: Iterable[Any], text: str) -> None:
    openers: list[Any] = []
    for token in tokens:
        if token.kind is not Token.Kind.CONTEXT:
            continue
        location = Location(text, token.source_start)
        if token.token in "([":
            openers.append(token)
        elif not openers or openers.pop().token + token.token not in ("()", "[]"):
            raise location.make_error(f"This {token.token!r} closes nothing.")
        if len(openers) > MAX_DEPTH:
            raise location.make_error(_DEPTH_MESSAGE)
    for token in openers:
        raise Location(text, token.source_start).make_error(f"This {token.token!r} is not closed.")


def _convert_node(node: Any, first_dot: Location, depth: int) -> Node:
    """Return `node` as a Node. formulaic keeps no position for `.`, so each gets `first_dot`."""
    text = first_dot.text
    if not isinstance(node, ASTNode):
        start, source = node.source_start, text[node.source_start : node.source_end + 1]
        if node.kind is Token.Kind.PYTHON and source[0] == "{":
            return Node("python", start - 1, text=f"I({source[1:]})")  # one character longer
        return Node(node.kind.value, start, text=node.token if source[0] == "`" else source)
    if depth > MAX_DEPTH:
        raise Location(text).make_error(_DEPTH_MESSAGE)
    if not _is_sum(node):
        operands = tuple(_convert_node(each, first_dot, depth + 1) for each in node.args)
        symbol = node.operator.symbol
        if symbol == "~" and not node.operator.accepts_context([]):
            symbol = "[~]"
        return Node(symbol, (operands[0] if operands else first_dot).index_in_text, operands)
    summands = []
    while node is not None:  # a long sum is a deep tree, so this does not recurse
        summand = _convert_node(node.args[-1] if _is_sum(node) else node, first_dot, depth + 1)
        is_subtracted = _is_sum(node) and node.operator.symbol == "-"
        summands.append(Node("-", summand.index_in_text, (summand,)) if is_subtracted else summand)
        node = node.args[0] if _is_sum(node) and len(node.args) == 2 else None
    return Node("+", summands[-1].index_in_text, tuple(reversed(summands)))


def _is_sum(node: Any) -> bool:
    return isinstance(node, ASTNode) and node.operator.symbol in ("+", "-")
