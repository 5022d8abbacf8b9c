"""The warnings and errors that are particular to gramfit."""

import importlib
import os
import warnings
from dataclasses import dataclass, fields, replace
from types import ModuleType
from typing import Any, Self

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class RankWarning(UserWarning):
    """Some terms are linear combinations of earlier ones, so the coefficients are not unique."""


class ConvergenceWarning(UserWarning):
    """An iterative solver stopped before it met its tolerance."""


class DivergenceError(ArithmeticError):
    """Gradient descent diverged, because the learning rate is too large."""


@dataclass(eq=False)
class CellError(Exception):
    """An error about one cell of the input: "<problem> in row <row>, column <column>. <remedy>".

    Attributes:
        problem: What is wrong, such as "X has infinity".
        remedy: The rest of the message, in whole sentences.
        argument: The name of the argument that holds the cell, such as "X" or "weights".
        row: The index of the row, from 0.
        column: The name or index of the column, or None if the argument has only one.
    """

    problem: str
    remedy: str
    argument: str
    row: int
    column: str | int | None = None

    def add_row_offset(self, offset: int) -> Self:
        """Return the same error for a batch that starts at row `offset` of its source."""
        return replace(self, row=self.row + offset)

    def __str__(self) -> str:
        column = "" if self.column is None else f", column {self.column!r}"
        return f"{self.problem} in row {self.row}{column}. {self.remedy}".rstrip()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self)), vars(self)


class InvalidValueError(CellError, ValueError):
    """A cell holds a value that cannot be used. It has `argument`, `row` and `column`."""


class InvalidTypeError(CellError, TypeError):
    """A cell holds a value of the wrong type. It has `argument`, `row` and `column`."""


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that points at the first caller outside the package."""
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`, or raise an ImportError that names `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which could not be imported ({error}). "
            f"Install the extra gramfit[{extra}]: in a checkout, pip install '.[{extra}]'."
        ) from error
