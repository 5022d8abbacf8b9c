"""Tables as plain text and as HTML. Every cell is escaped, so user text stays text."""

import html
import unicodedata
from collections.abc import Container, Sequence

type Table = Sequence[Sequence[str]]


def format_table(
    rows: Table, *, left_columns: Container[int] = (0,), indent: str = ""
) -> list[str]:
    """Return one line per row, with the cells escaped and padded to the width of their column.

    Columns whose index is in `left_columns` are left-aligned, and the others right-aligned.
    """
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        cells = list(map(escape_text, column))
        widths = list(map(_get_display_width, cells))
        column_width = max(widths)
        pad = str.ljust if index in left_columns else str.rjust
        pairs = zip(cells, widths, strict=True)
        columns.append([pad(cell, len(cell) + column_width - width) for cell, width in pairs])
    return [(indent + "  ".join(cells)).rstrip() for cells in zip(*columns, strict=True)]


def format_html_table(caption: str, rows: Table) -> str:
    """Return a <table> whose first row and first column are headers."""

    def format_row(cells: Sequence[str], tag: str) -> str:
        name, *values = map(html.escape, cells)
        value_cells = "".join(f"<{tag}>{value}</{tag}>" for value in values)
        return f'<tr><th style="text-align: left">{name}</th>{value_cells}</tr>'

    body = "".join(format_row(cells, "td") for cells in rows[1:])
    return (
        f"<table><caption>{html.escape(caption)}</caption>"
        f"<thead>{format_row(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
    )


def format_html_paragraph(lines: Sequence[str]) -> str:
    """Return a <p> with a line break between `lines`, or "" if there are none."""
    return f"<p>{'<br>'.join(map(html.escape, lines))}</p>" if lines else ""


def escape_text(text: str) -> str:
    """Replace control and other non-printable characters with their escape sequences."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in spacing)


def format_row_count(row_count: int, dropped_row_count: int) -> str:
    dropped = f", {dropped_row_count:,} dropped for missing values" if dropped_row_count else ""
    return f"{row_count:,} rows{dropped}"


def format_r2_label(is_centered: bool) -> str:
    return "R²" if is_centered else "uncentered R²"
