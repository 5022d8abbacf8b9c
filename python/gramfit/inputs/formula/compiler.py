"""From the text of a factor to an Expression, through Python's `ast` and an allow-list."""

import ast
import re
import sys
from dataclasses import fields, replace
from functools import reduce
from inspect import signature
from itertools import pairwise

from gramfit.inputs.formula.errors import Location, format_suggestion
from gramfit.inputs.formula.operations import COMPARISONS, CONSTANTS, OPERATIONS, OPERATORS
from gramfit.inputs.formula.terms import MAX_DEPTH, MAX_LENGTH, Constant, Expression, Factor, Kind
from gramfit.inputs.formula.transforms import TRANSFORMS

_QUOTED = re.compile(rb"""("(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')|`[^`]*+`|[\r\n\f#]""", re.S)
_DOTTED_NAME = re.compile(r"[A-Za-z]\w*(\.[A-Za-z]\w*)+", re.A)  # as in data sets from R
_MAX_FLOAT = sys.float_info.max
# Functions of R and fixest whose nearest allowed name means something else.
_REMEDY_BY_FUNCTION = {
    **dict.fromkeys(("factor", "i"), " For dummies, write C(x)."),
    **dict.fromkeys(("lag", "lead", "diff"), " A factor reads only its own row."),
}
_NUMPY_NAMES = ("np", "numpy")
_TREATMENT_NAMES = ("Treatment", "contr.treatment")
_MIRRORED_COMPARISONS = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}
_DEPTH_MESSAGE = f"The expression is nested too deeply. The limit is {MAX_DEPTH} levels."


def compile_factor(text: str, location: Location | None = None) -> tuple[Factor, dict[str, int]]:
    """Return the factor that `text` states, and the index of each column name in the formula.

    Args:
        text: An expression in Python's syntax, in which backticks quote column names.
        location: Where `text` starts in its formula.

    Raises:
        ValueError: For a syntax error, or for anything that is not on the allow-list.
    """
    location = (location or Location(text)).advance(len(text) - len(text.lstrip()))
    compiler = _Compiler(text.strip(), location)
    return compiler.compile_factor(), compiler.column_positions


def _mask_quoted_text(match: re.Match[bytes]) -> bytes:
    """Replace a name in backticks by an identifier of the same length, and keep the offsets."""
    if match[0] == b"#":
        return b"?"  # a syntax error, whereas a comment would discard the rest
    return match[1] or (b"_" * len(match[0]) if len(match[0]) > 1 else b" ")


class _Compiler:
    def __init__(self, text: str, location: Location) -> None:
        self._source, self._location = text.encode(errors="surrogatepass"), location
        self.column_positions: dict[str, int] = {}
        if len(text) > MAX_LENGTH:
            raise location.make_error(f"The limit on its length is {MAX_LENGTH:,} characters.")
        masked = _QUOTED.sub(_mask_quoted_text, self._source)
        try:
            self._root = ast.parse(masked.decode(), mode="eval").body
        except SyntaxError as error:
            hint = " Put backticks around a column name that is not a Python identifier."
            location = location.advance(max(0, (error.offset or 1) - 1))
            raise location.make_error(f"Syntax error: {error.msg}.{hint}") from None
        except ValueError as error:
            raise location.make_error(f"Syntax error: {error}.") from None
        except RecursionError, MemoryError:
            raise location.make_error(_DEPTH_MESSAGE) from None
        level: list[ast.AST] = [self._root]
        for _ in range(MAX_DEPTH):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        if level:
            raise location.make_error(_DEPTH_MESSAGE)

    def compile_factor(self) -> Factor:
        root = self._root
        if not (isinstance(root, ast.Call) and _get_dotted_name(root.func) == "C"):
            return Factor.from_expression(self._compile_node(root, allows_basis=True))
        if not root.args:
            raise self._make_error(root, 'C needs a column, as in C(city, baseline="Paris").')
        expression, baseline = self._compile_node(root.args[0]), self._read_baseline(root)
        return Factor(expression.label, ast.unparse(root), expression, True, baseline)

    def _compile_node(self, node: ast.expr, allows_basis: bool = False) -> Expression:
        match node:
            case ast.Name():
                name = self._get_source(node)
                is_quoted = name[0] == name[-1] == "`"
                column = self._make_column(name[1:-1] if is_quoted else name, node)
                node.id = column.text  # for `ast.unparse`. `ast.parse` normalizes identifiers.
                return column
            case ast.Constant(str()):
                message = "Text can only be compared with a column, as in I(city == 'Paris')."
            case ast.Constant():
                constants = (self._read_constant(node),)
                return Expression(ast.unparse(node), Kind.NUMBER, constants=constants)
            case ast.Attribute(ast.Name(module), name) if (
                module in _NUMPY_NAMES and name in CONSTANTS
            ):
                return Expression(ast.unparse(node), Kind.NUMBER, constants=(CONSTANTS[name],))
            case ast.Attribute() if _DOTTED_NAME.fullmatch(name := self._get_source(node)):
                return self._make_column(name, node)
            case ast.BinOp(op=ast.BitXor()):
                message = "Write a power as x ** 2, not x ^ 2."
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                return self._compile_operation(node, OPERATORS[type(operator)], [left, right])
            case ast.UnaryOp(operator, operand):
                return self._compile_operation(node, OPERATORS[type(operator)], [operand])
            case ast.BoolOp(operator, values):
                operands = [self._compile_node(value) for value in values]
                return self._join_conditions(node, OPERATORS[type(operator)], operands)
            case ast.Compare():
                return self._compile_comparison(node)
            case ast.Call():
                expression = self._compile_call(node)
                if allows_basis or expression.basis_size is None:
                    return expression
                message = f"{expression.text} has several columns, so it cannot be an argument."
            case _:
                message = (
                    f"{type(node).__name__} expressions are not allowed. A formula is not Python "
                    "code: it has columns, numbers, arithmetic, comparisons and fixed functions."
                )
        raise self._make_error(node, message)

    def _compile_operation(self, node: ast.expr, name: str, nodes: list[ast.expr]) -> Expression:
        operands = tuple(self._compile_node(operand) for operand in nodes)
        return Expression(ast.unparse(node), Kind.OPERATION, name, operands)

    def _compile_call(self, node: ast.Call) -> Expression:
        name = _get_dotted_name(node.func)
        module, _, function = name.rpartition(".")
        if name in TRANSFORMS:
            return self._compile_transform(node, name)
        if name == "C":
            raise self._make_error(node, "C() cannot be part of an expression.")
        if name not in ("I", "Q") and (
            function not in OPERATIONS or module not in ("", *_NUMPY_NAMES)
        ):
            suggestion = _REMEDY_BY_FUNCTION.get(function) or format_suggestion(
                function, [*OPERATIONS, *TRANSFORMS, "C", "I"]
            )
            subject = repr(name) if name else "This"
            raise self._make_error(
                node,
                f"{subject} is not an allowed function.{suggestion} A formula is not run as Python "
                "code. Compute other functions beforehand, as columns.",
            )
        arity = 1 if name in ("I", "Q") else OPERATIONS[function].arity
        if node.keywords or len(node.args) != arity:
            message = f"{name} takes {arity} argument{'s' * (arity > 1)}, and no keywords."
            raise self._make_error(node, message)
        if name == "Q":
            return self._make_column(str(self._read_constant(node.args[0])), node)
        if name != "I":
            return self._compile_operation(node, function, node.args)
        operand = self._compile_node(node.args[0])
        if operand.kind in (Kind.COLUMN, Kind.TRANSFORM):  # these are identified by their text
            return Expression(ast.unparse(node), Kind.OPERATION, "positive", (operand,))
        return replace(operand, text=ast.unparse(node))

    def _compile_transform(self, node: ast.Call, name: str) -> Expression:
        if not node.args:
            raise self._make_error(node, f"{name} needs a column as its first argument.")
        operand, transform_type = self._compile_node(node.args[0]), TRANSFORMS[name]
        positional = [self._read_parameter(value) for value in node.args[1:]]
        keywords = {str(item.arg): self._read_parameter(item.value) for item in node.keywords}
        try:
            arguments = signature(transform_type).bind(*positional, **keywords).arguments
        except TypeError as error:
            names = ", ".join(["x", *(field.name for field in fields(transform_type))])
            raise self._make_error(node, f"{name}({names}): {error}.") from None
        try:
            transform = transform_type(**arguments)
        except (TypeError, ValueError) as error:
            raise self._make_error(node, f"In {name}(): {error}") from None
        return Expression(ast.unparse(node), Kind.TRANSFORM, name, (operand,), transform=transform)

    def _compile_comparison(self, node: ast.Compare) -> Expression:
        nodes = [node.left, *node.comparators]
        for operand in nodes:
            if isinstance(operand, ast.BinOp) and isinstance(operand.op, ast.BitAnd | ast.BitOr):
                message = "& and | bind before comparisons. Write (a > 0) & (b > 0)."
                raise self._make_error(operand, message)
        if len(nodes) > 3:
            raise self._make_error(node, "A chain has at most two comparisons, as in 0 < x < 1.")
        if len(nodes) == 3 and any(isinstance(n, ast.Compare) for n in ast.walk(nodes[1])):
            raise self._make_error(nodes[1], "The middle of a chain cannot have a comparison.")
        pairs = zip(node.ops, pairwise(nodes), strict=True)
        operands = [self._compile_pair(operator, *pair) for operator, pair in pairs]
        return self._join_conditions(node, "logical_and", operands)

    def _compile_pair(self, operator: ast.cmpop, left: ast.expr, right: ast.expr) -> Expression:
        node = ast.copy_location(ast.Compare(left, [operator], [right]), left)
        if isinstance(operator, ast.In | ast.NotIn):
            if not isinstance(right, ast.List | ast.Tuple | ast.Set):
                raise self._make_error(right, "`in` needs a list of constants, such as [1, 2].")
            operands, constants = (self._compile_node(left),), map(self._read_constant, right.elts)
            name = "equal" if isinstance(operator, ast.In) else "not_equal"
            values = tuple(constants)
            return Expression(ast.unparse(node), Kind.MATCH, name, operands, values)
        if type(operator) not in COMPARISONS:
            raise self._make_error(node, "Compare with == or !=, not with `is`.")
        name = COMPARISONS[type(operator)]
        if _is_constant(left):
            left, right, name = right, left, _MIRRORED_COMPARISONS.get(name, name)
        if not _is_constant(right):
            return self._compile_operation(node, name, [left, right])
        operands, values = (self._compile_node(left),), (self._read_constant(right),)
        return Expression(ast.unparse(node), Kind.MATCH, name, operands, values)

    def _join_conditions(self, node: ast.expr, name: str, operands: list[Expression]) -> Expression:
        def join(left: Expression, right: Expression) -> Expression:
            text = f"{name}({left.text}, {right.text})"
            return Expression(text, Kind.OPERATION, name, (left, right))

        if len(operands) > MAX_DEPTH:
            raise self._make_error(node, _DEPTH_MESSAGE)
        while len(operands) > 2:  # a balanced tree adds few levels
            operands = [reduce(join, operands[i : i + 2]) for i in range(0, len(operands), 2)]
        return replace(reduce(join, operands), text=ast.unparse(node))

    def _read_baseline(self, node: ast.Call) -> Constant | None:
        match node.args[1:], node.keywords:
            case [], []:
                return None
            case [], [ast.keyword("baseline", value)]:
                return self._read_constant(value)
            case ([ast.Call(function, arguments, keywords)], []) | (
                [],
                [ast.keyword("contrasts", ast.Call(function, arguments, keywords))],
            ) if _get_dotted_name(function) in _TREATMENT_NAMES:
                match arguments, keywords:
                    case [], []:
                        return None
                    case ([value], []) | ([], [ast.keyword("reference" | "base", value)]):
                        return self._read_constant(value)
        raise self._make_error(
            node,
            'C takes a column and an optional baseline, as in C(city, baseline="Paris"). There '
            "are no contrasts other than treatment contrasts.",
        )

    def _read_parameter(self, node: ast.expr) -> Constant | tuple[Constant, ...]:
        if isinstance(node, ast.List | ast.Tuple):
            return tuple(map(self._read_constant, node.elts))
        return self._read_constant(node)

    def _read_constant(self, node: ast.expr) -> Constant:
        match node:
            case ast.Constant(str() as text):
                return text
            case ast.Constant(int() | float() as value) if value <= _MAX_FLOAT:
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)) if (
                value <= _MAX_FLOAT
            ):
                return -value
        raise self._make_error(node, "Expected a finite real number, or text in quotes.")

    def _make_column(self, name: str, node: ast.expr) -> Expression:
        self.column_positions.setdefault(name, self._get_location(node).index_in_text)
        return Expression.from_column(name)

    def _get_source(self, node: ast.expr) -> str:
        return self._source[node.col_offset : node.end_col_offset].decode(errors="replace")

    def _get_location(self, node: ast.expr) -> Location:
        return self._location.advance(len(self._source[: node.col_offset].decode(errors="replace")))

    def _make_error(self, node: ast.expr, message: str) -> ValueError:
        return self._get_location(node).make_error(message)


def _get_dotted_name(node: ast.expr) -> str:
    """Return `name` or `module.name`, or "" for any other node."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name(module), name):
            return f"{module}.{name}"
    return ""


def _is_constant(node: ast.expr) -> bool:
    match node:
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return True
    return False
