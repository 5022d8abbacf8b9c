"""The allow-list of elementwise operations. A missing value is NaN, and a condition is 0 or 1."""

import ast
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Values = NDArray[np.floating[Any]]


class Operation(NamedTuple):
    """A function of `arity` arrays."""

    function: Callable[..., Values]
    arity: int
    is_condition: bool = False


def _propagate_missing(function: Callable[..., Any], *operands: Values) -> Values:
    """Apply a `function` that can return a number for a NaN operand, and keep the NaN."""
    result = np.asarray(function(*operands), np.result_type(*operands))
    for operand in operands:
        if (missing_mask := np.isnan(operand)).any():
            result = np.where(missing_mask, np.nan, result)
    return result


def _select_values(condition: Values, if_true: Values, if_false: Values) -> Values:
    return np.where(np.isnan(condition), np.nan, np.where(condition, if_true, if_false))


_UNARY_NAMES = """
    log log2 log10 log1p exp exp2 expm1 sqrt cbrt square reciprocal abs absolute fabs sign
    floor ceil trunc rint round sin cos tan sinh cosh tanh deg2rad rad2deg
    arcsin arccos arctan arcsinh arccosh arctanh asin acos atan asinh acosh atanh negative positive
"""
_BINARY_NAMES = "add subtract multiply divide floor_divide mod minimum maximum arctan2 atan2"
COMPARISONS: dict[type[ast.AST], str] = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "mod",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.UAdd: "positive",
    **dict.fromkeys((ast.BitAnd, ast.And), "logical_and"),
    **dict.fromkeys((ast.BitOr, ast.Or), "logical_or"),
    **dict.fromkeys((ast.Invert, ast.Not), "logical_not"),
}
OPERATIONS: dict[str, Operation] = {
    **{name: Operation(getattr(np, name), 1) for name in _UNARY_NAMES.split()},
    **{name: Operation(getattr(np, name), 2) for name in _BINARY_NAMES.split()},
    **{
        name: Operation(partial(_propagate_missing, getattr(np, name)), 2)
        for name in ("power", "pow", "hypot")
    },
    **{
        name: Operation(partial(_propagate_missing, getattr(np, name)), getattr(np, name).nin, True)
        for name in (*COMPARISONS.values(), "logical_and", "logical_or", "logical_not")
    },
    "clip": Operation(np.clip, 3),
    "where": Operation(_select_values, 3),
}
CONSTANTS = {"pi": np.pi, "e": np.e}
