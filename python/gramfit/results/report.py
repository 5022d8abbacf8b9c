"""The base of results that are tables with notes: their text, HTML and data frame forms."""

import math
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import narwhals

from gramfit.core.options import check_choice
from gramfit.core.types import Float64Array
from gramfit.results.formatting import (
    escape_text,
    format_html_paragraph,
    format_html_table,
    format_table,
)

type Library = Literal["pandas", "polars", "pyarrow"]
type TargetValues = float | Float64Array  # a float after a 1-D y, or else one for each target
type Column = tuple[str, NDArray[Any], str]  # the header, the values and their style

MAX_PRINTED_TARGETS = 10
MAX_PRINTED_ROWS = 200
_NOTE_WIDTH = 88
_MIN_P_VALUE = 1e-300  # smaller p-values lose digits, and then underflow to 0


class Section(NamedTuple):
    """What is printed for one target."""

    title: str
    table: list[list[str]]  # with a row of headers
    lines: list[str]


class Report(ABC):
    """A result that prints one section for each of `targets`, and then its notes."""

    targets: tuple[str, ...]

    @abstractmethod
    def _format_section(self, target: int) -> Section: ...

    @abstractmethod
    def _list_notes(self) -> list[str]: ...

    def __repr__(self) -> str:
        sections, notes = self._format_parts()
        blocks = [
            "\n".join(block)
            for title, table, lines in sections
            for block in ([escape_text(title)], format_table(table), map(escape_text, lines))
        ]
        blocks.append("\n".join(textwrap.fill(escape_text(note), _NOTE_WIDTH) for note in notes))
        return "\n\n".join(filter(None, blocks))

    def _repr_html_(self) -> str:
        sections, notes = self._format_parts()
        content = "".join(
            format_html_table(title, table) + format_html_paragraph(lines)
            for title, table, lines in sections
        )
        content += format_html_paragraph(notes)
        # The classes keep MathJax from reading dollar signs in column names as formulas.
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'

    def _format_parts(self) -> tuple[list[Section], list[str]]:
        count, notes = min(len(self.targets), MAX_PRINTED_TARGETS), self._list_notes()
        if count < len(self.targets):
            notes.append(
                f"Only {count} of {len(self.targets):,} targets are shown: see to_frame()."
            )
        return [self._format_section(target) for target in range(count)], notes

    def _make_frame(
        self, library: Library, key: str, labels: Sequence[Any], columns: Mapping[str, NDArray[Any]]
    ) -> Any:
        """Return a row for each target and label. 2-D `columns` have a first axis for targets."""
        check_choice("library", library, ("pandas", "polars", "pyarrow"))
        shape, content = (len(self.targets), len(labels)), dict[str, Any]()
        if any(values.ndim == 2 for values in columns.values()):
            content["target"] = [target for target in self.targets for _ in labels]
        is_range = isinstance(labels, range)
        content[key] = np.tile(np.arange(shape[1]), shape[0]) if is_range else [*labels] * shape[0]
        content |= {name: np.broadcast_to(v, shape).flatten() for name, v in columns.items()}
        return narwhals.from_dict(content, backend=library).to_native()


def format_columns(
    labels: Sequence[str], columns: Sequence[Column], target: int, rows: Sequence[int] | None = None
) -> list[list[str]]:
    """Return a table of the given `rows`, or of the first ones. Each gap becomes one line."""
    rows = range(min(len(labels), MAX_PRINTED_ROWS)) if rows is None else rows
    table, previous = [["", *(header for header, _, _ in columns)]], -1
    selected = [(v if v.ndim == 1 else v[target], style) for _, v, style in columns]
    for row in [*rows, len(labels)]:
        if row > previous + 1:
            table.append([f"… {row - previous - 1:,} more", *[""] * len(columns)])
        if (previous := row) < len(labels):
            table.append([labels[row], *(format_number(v[row], style) for v, style in selected)])
    return table


def format_statistic(label: str, values: TargetValues, target: int, style: str = ".6g") -> str:
    """Return `label` and the value for `target`, or "" if that is NaN."""
    text = format_number(values[target] if isinstance(values, np.ndarray) else values, style)
    return text and f"{label} {text}"


def join_statistics(*lines: Sequence[str]) -> list[str]:
    return ["   ".join(filter(None, line)) for line in lines if any(line)]


def format_number(value: float, style: str) -> str:
    """Apply the format specification `style`, or "p" for a p-value. NaN is blank."""
    if math.isnan(value):
        return ""
    if style == "p":
        return f"<{_MIN_P_VALUE:g}" if value < _MIN_P_VALUE else f"{value:.3g}"
    return format(value, style)


def select_targets(values: Float64Array, is_single_target: bool) -> Any:
    """Remove the first axis of `values` if y was 1-D. A scalar becomes a float."""
    if not is_single_target:
        return values
    return values[0] if values.ndim > 1 else float(values[0])
