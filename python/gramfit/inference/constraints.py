"""Reading linear hypotheses R·θ = q, from text or from arrays. No text is run as code."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from gramfit.core.errors import import_extra
from gramfit.core.types import Float64Array, Int64Array
from gramfit.inference.wald import MAX_COMBINATION_COUNT, check_combination_count
from gramfit.inputs.arrays import read_array
from gramfit.inputs.schema import format_list

_MAX_TEXT_LENGTH = 100_000
_MAX_SUGGESTION_CANDIDATES = 10_000
_NAME_END = re.compile(r"(?=[\s+\-*/=,)]|\Z)")
_NUMBER = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?" + _NAME_END.pattern)
_OPERATOR = re.compile(r"==|[+\-*/=,()]")
_EXAMPLE = 'such as "a = b, 2*c = 1"'


class Constraints(NamedTuple):
    """weights @ theta[indices] = values, with one row for each of `labels`."""

    indices: Int64Array
    weights: Float64Array
    values: Float64Array
    labels: tuple[str, ...]


class _Token(NamedTuple):
    value: int | float | str  # the index of a coefficient, a number or an operator
    start: int
    stop: int


def read_constraints(hypothesis: Any, names: Sequence[str]) -> Constraints:
    """Read text, a list of texts, a matrix R or a pair (R, q), for the coefficients `names`."""
    if isinstance(hypothesis, list | tuple) and all(isinstance(h, str) for h in hypothesis):
        hypothesis = ", ".join(hypothesis)
    if isinstance(hypothesis, str):
        constraints = _parse_text(hypothesis, names)
    else:
        is_pair = isinstance(hypothesis, tuple) and len(hypothesis) == 2
        matrix, values = hypothesis if is_pair else (hypothesis, 0.0)
        constraints = _read_arrays(matrix, values, names)
    for label, weights, value in zip(constraints.labels, *constraints[1:3], strict=True):
        if not np.isfinite([*weights, value]).all():
            raise ValueError(f"The constraint {label!r} has a value that is NaN or infinite.")
        if not weights.any():
            raise ValueError(f"The constraint {label!r} involves no coefficient.")
    return constraints


def _read_arrays(matrix: Any, values: Any, names: Sequence[str]) -> Constraints:
    matrix = _read_floats(matrix, "R of the hypothesis (R, q)")
    matrix = matrix[None] if matrix.ndim == 1 else matrix
    if matrix.shape[1] != len(names) or not len(matrix):
        raise ValueError(
            f"R has shape {matrix.shape}, but it needs a row for each constraint, and a column for "
            f"each of the {len(names):,} entries of fit.theta: {format_list(names)}."
        )
    check_combination_count(len(matrix))
    values = _read_floats([values] * len(matrix) if np.ndim(values) == 0 else values, "q")
    if values.shape not in (matrix.shape[:1], (len(matrix), 1)):
        raise ValueError(
            f"q must be one number, or one for each of the {len(matrix)} rows of R, not shape "
            f"{values.shape}."
        )
    indices, labels = np.flatnonzero(matrix.any(axis=0)), (f"R[{i}]" for i in range(len(matrix)))
    return Constraints(indices, matrix[:, indices], values.ravel(), tuple(labels))


def _read_floats(value: Any, argument: str) -> Float64Array:
    columns, is_vector = read_array(value, argument)
    values = columns.values.astype(np.float64)
    if columns.mask is not None:
        values[columns.mask] = np.nan
    return values[:, 0] if is_vector else values


def _parse_text(text: str, names: Sequence[str]) -> Constraints:
    """formulaic does the algebra. It sees only operators, numbers and placeholders for names."""
    if len(text) > _MAX_TEXT_LENGTH:
        raise ValueError(
            f"The hypothesis has {len(text):,} characters, and the limit is {_MAX_TEXT_LENGTH:,}. "
            "Pass it as (R, q)."
        )
    equations = list(_split_equations(list(_tokenize(text, names)), text))
    check_combination_count(len(equations))
    tokens = (token for sides in equations for side in sides for token in side)
    indices = sorted({token.value for token in tokens if isinstance(token.value, int)})
    if len(indices) > MAX_COMBINATION_COUNT:
        raise ValueError(f"The text names over {MAX_COMBINATION_COUNT:,} terms. Pass (R, q).")
    parse = import_extra("formulaic.utils.constraints", "formula").LinearConstraints.from_spec
    syntax_error = import_extra("formulaic.errors", "formula").FormulaSyntaxError
    weights, values, labels = np.zeros((len(equations), len(indices))), [], []
    for row, sides in zip(weights, equations, strict=True):
        labels.append(label := text[sides[0][0].start : sides[-1][-1].stop])
        used = sorted({t.value for side in sides for t in side if isinstance(t.value, int)})
        try:
            with np.errstate(all="ignore"):
                parsed = parse(" = ".join(map(_format_side, sides)), [f"c{i}" for i in used] or "c")
        except syntax_error, KeyError, ValueError:
            raise ValueError(f"{label!r} lacks an operator or an operand.") from None
        except RuntimeError:
            raise ValueError(f"{label!r} is not linear in the coefficients.") from None
        except ZeroDivisionError:
            raise ValueError(f"{label!r} divides by zero.") from None
        row[np.searchsorted(indices, used)] = parsed.constraint_matrix[0, : len(used)]
        values.append(parsed.constraint_values[0] + 0.0)
    return Constraints(np.array(indices, np.int64), weights, np.array(values), tuple(labels))


def _tokenize(text: str, names: Sequence[str]) -> Iterator[_Token]:
    """At each position, prefer a number, then the longest name, and then an operator."""
    index_by_name = {name: index for index, name in enumerate(names)}
    max_length, start = max(map(len, names)), 0
    while (start := len(text) - len(text[start:].lstrip())) < len(text):
        ends = _NAME_END.finditer(text, start + 1, start + max_length + 1)
        matches = [end.end() for end in ends if text[start : end.end()] in index_by_name]
        number, operator = _NUMBER.match(text, start), _OPERATOR.match(text, start)
        if number and number.end() >= max(matches, default=0):
            token = _Token(float(number[0]), start, number.end())
            if math.isinf(float(number[0])):
                raise ValueError(f"The number {number[0]} is too large for float64.")
        elif matches:
            token = _Token(index_by_name[text[start : matches[-1]]], start, matches[-1])
        elif operator:
            token = _Token(operator[0][0], start, operator.end())
        else:
            name, stop = _scan_name(text, start)
            index = index_by_name[name] if name in index_by_name else _find_name(name, names)
            token = _Token(index, start, stop)
        if isinstance(token.value, int) and len(index_by_name) < len(names):
            check_distinct_names([name for name in names if name == names[token.value]])
        yield token
        start = token.stop


def check_distinct_names(names: Sequence[str]) -> None:
    """Raise a ValueError if two coefficients have the same name."""
    if len(set(names)) < len(names):
        [(name, _)] = Counter(names).most_common(1)
        raise ValueError(f"Several coefficients are named {name!r}. Rename the column.")


def _scan_name(text: str, start: int) -> tuple[str, int]:
    """Return the name at `start`, in backticks or with balanced brackets, and its end."""
    if text[start] == "`":
        if (stop := text.find("`", start + 1)) < 0:
            raise ValueError(f"The backtick at position {start} of the hypothesis is not closed.")
        return text[start + 1 : stop], stop + 1
    depth, stop = 0, start
    while stop < len(text) and (depth > 0 or stop == start or not _NAME_END.match(text, stop)):
        depth += (text[stop] in "([") - (text[stop] in ")]")
        stop += 1
    return text[start:stop], stop


def _find_name(name: str, names: Sequence[str]) -> int:
    """Return the index of the only name that differs from `name` in whitespace alone."""
    key = "".join(name.split())
    indices = [index for index, other in enumerate(names) if "".join(other.split()) == key]
    if len(indices) == 1:
        return indices[0]
    levels = [other for other in names if other.startswith(name.partition("[")[0] + "[")]
    candidates = list(islice(names, _MAX_SUGGESTION_CANDIDATES))
    nearest = levels or get_close_matches(name[:100], candidates)
    raise ValueError(
        f"The fit has no coefficient {name!r}. The {'nearest ' * bool(nearest)}names are "
        f"{format_list(nearest or names)}."
        + " A baseline level has no coefficient: write 0 for it."
        * bool(levels)
    )


def _split_equations(tokens: list[_Token], text: str) -> Iterator[Sequence[list[_Token]]]:
    """Yield the one or two sides of each equation. `a = b = c` is `a = b, b = c`."""
    sides: list[list[_Token]] = [[]]
    depth = 0
    for token in [*tokens, _Token(",", len(text), len(text))]:
        depth += (token.value == "(") - (token.value == ")")
        if depth < 0 or (depth and token.value in ("=", ",")):
            raise ValueError(
                f"The hypothesis has unbalanced parentheses at position {token.start}."
            )
        if token.value in ("=", ",", ")") and (not sides[-1] or sides[-1][-1].value == "("):
            raise ValueError(
                f"The hypothesis lacks an expression at position {token.start}. It must be "
                f"equations, {_EXAMPLE}."
            )
        if token.value == "=":
            sides.append([])
        elif token.value == ",":
            yield from [sides] if len(sides) == 1 else pairwise(sides)
            sides = [[]]
        else:
            sides[-1].append(token)


def _format_side(tokens: list[_Token]) -> str:
    """formulaic reads no exponent, and no sign after an operator: a sign becomes a factor."""
    parts = ["("]
    for value, _, _ in tokens:
        if isinstance(value, int):
            parts.append(f"c{value}")
        elif isinstance(value, float):
            parts.append(np.format_float_positional(value, trim="0"))
        elif value in "+-" and parts[-1] in ("(", "+", "-", "*", "/"):
            parts += [f"( 0 {value} 1 )", "/" if parts[-1] == "/" else "*"]
        else:
            parts.append(value)
    return " ".join([*parts, ")"])
