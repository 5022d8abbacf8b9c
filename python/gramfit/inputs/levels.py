"""Checks that a text column is meant as categories."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np

from gramfit.core.errors import CellError, InvalidTypeError, InvalidValueError
from gramfit.inputs.dataset import Labels
from gramfit.inputs.schema import FrameColumn, Schema, check_distinct

MAX_LEVELS = 10_000_000
_MAX_SMALL_LEVEL_COUNT = 20  # more levels than this must average at least two rows
_IDENTIFIER_FRACTION = 0.9  # of the rows, for fewer levels
_DATE_FRACTION = 0.9  # of the levels
_NUMBER_ROW_FRACTION = 0.8
_MIN_BATCH_NUMBER_COUNT = 5  # a batch with fewer numbers is judged with the others
_MIN_UNIT_LEVEL_COUNT = 3  # the dummy of two values is the same model as their numbers
_MAX_SAMPLED_LEVEL_COUNT = 1000
# Every number and date below starts with a digit, after at most 5 signs and spaces.
_LEADING_DIGIT = re.compile(r"\n\W{0,5}\d")
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.I | re.A)
_FORMATTED_NUMBER = re.compile(
    r"[-+−(]?[$€£¥]?\s?[-+]?[.,]?\d[\d.,'’\s]*(e[-+]?\d+)?\s?[%$€£)]?", re.I
)
_NUMBER_WITH_UNIT = re.compile(r"[-+−]?\d[\d.,]*\s?(?!(?:st|nd|rd|th)\b)((?:°|[^\W\d])[\w/]{0,7})")
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?)([ T]\d.*)?")
_PLACEHOLDER = re.compile(r"[-–—.?]*|#[\w/]+[!?]|#?n/a|na|nan|null|none|missing|-?inf", re.I)
_DECLARE = 'make it categorical: astype("category") in pandas, cast(pl.Categorical) in polars'


def check_levels(column: FrameColumn, n_rows: int) -> None:
    """Raise a ValueError for text that is not categorical, or for too many levels."""
    count = len(column.levels or ())
    if column.declared is None:
        check_text_levels(column)
        is_small = count <= _MAX_SMALL_LEVEL_COUNT
        if count > 2 and count >= (_IDENTIFIER_FRACTION * n_rows if is_small else n_rows // 2 + 1):
            raise ValueError(
                f"Column {column.name!r} has {count:,} levels in {n_rows:,} rows, so it looks like "
                "an identifier or free text. Leave it out, or merge rare levels. To get a dummy "
                f"for each level anyway, {_DECLARE}."
            )
        _check_spellings(column)
    check_level_count(column.name, count)


def check_level_count(name: str, count: int) -> None:
    """Raise a ValueError if the column `name` has more than MAX_LEVELS levels."""
    if count > MAX_LEVELS:
        raise ValueError(
            f"Column {name!r} has {count:,} levels, and the limit is {MAX_LEVELS:,}. Leave it out, "
            "merge rare levels, or pass it as absorb=."
        )


def check_distinct_variables(schema: Schema) -> None:
    """Raise a ValueError if two variables have one name. Most schemas need no names built."""
    columns = schema.columns or ()
    names = [column.name for column in columns]
    if "[" in "".join(names) or (schema.formula and len(set(names)) < len(names)):
        check_distinct(schema.variables)
    for column in columns:
        if column.declared is not None and (levels := column.levels):
            is_one_type = len(set(map(type, levels))) == 1
            if not is_one_type or len(set(levels)) < len(levels):
                check_distinct(column.variables)


def check_text_levels(column: FrameColumn) -> None:
    """Raise a ValueError if the levels of a text column are dates or mostly numbers."""
    if column.declared is not None or not _may_hold_numbers(levels := _get_texts(column)):
        return
    texts, subject = _sample_texts(levels), f"Column {column.name!r}"
    dates = list(filter(_DATE.fullmatch, texts))
    if dates and len(dates) >= _DATE_FRACTION * len(texts):
        raise ValueError(
            f"{subject} holds dates stored as text, such as {dates[0]!r}. Convert it to a number, "
            f"such as the days since a start. If they are labels, {_DECLARE}."
        )
    if 2 * len(_find_numbers(texts)) > len(texts):
        cell = next((text for text in levels if not _PLAIN_NUMBER.fullmatch(text)), levels[0])
        raise ValueError(
            f"{subject} holds numbers stored as text, such as {cell!r}. {_describe_cause(cell)} "
            f"If they are labels, {_DECLARE}."
        )


def check_text_cells(labels: Labels, name: str, is_batch: bool) -> None:
    """Raise an error for the first cell that is not a plain number, in text that is mostly numbers.

    A batch is refused only on the evidence of its rows, since its levels may be unrepresentative.
    """
    keys = labels.keys.tolist()
    if not _may_hold_numbers(keys):
        return
    texts = _sample_texts(keys)
    if not (numbers := _find_numbers(texts)):
        return
    counts = np.bincount(labels.codes + 1, minlength=len(keys) + 1)[1:].tolist()
    row_counts = dict(zip(keys, counts, strict=True))
    number_count, row_count = (sum(map(row_counts.__getitem__, t)) for t in (numbers, texts))
    is_numeric = number_count >= max(_NUMBER_ROW_FRACTION * row_count, _MIN_BATCH_NUMBER_COUNT)
    if is_batch:
        is_numeric = is_numeric and not all(map(_PLAIN_NUMBER.fullmatch, keys))
    if is_numeric or (not is_batch and 2 * len(numbers) > len(texts)):
        row, cell = _find_invalid_cell(labels)
        problem = f"X holds numbers stored as text, such as {cell!r}"
        remedy = f"{_describe_cause(cell)} If they are labels, {_DECLARE}."
        raise InvalidValueError(problem, remedy, "X", row, name)


def make_text_error(labels: Labels, argument: str, name: str | None) -> CellError:
    """Return the error for a text column that must hold numbers."""
    row, cell = _find_invalid_cell(labels)
    remedy = f"It must hold numbers. {_describe_cause(cell)}"
    return InvalidTypeError(f"{argument} holds text, such as {cell!r}", remedy, argument, row, name)


def _fold_spelling(text: str) -> str:
    """Return `text` without the differences that a reader would not see or would not mean."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return folded if folded.isprintable() else "".join(filter(str.isprintable, folded))


def _get_texts(column: FrameColumn) -> Sequence[str]:
    """Return the levels of a column of plain text."""
    return cast("Sequence[str]", column.levels or ())


def _check_spellings(column: FrameColumn) -> None:
    """Raise a ValueError if two levels are equal after `_fold_spelling`."""
    levels = _get_texts(column)
    joined = "".join(levels)
    if joined.isascii() and joined.isprintable():
        has_one_case = joined == joined.lower() or joined == joined.upper()
        if has_one_case or len(set(map(str.lower, levels))) == len(levels):
            return
    level_by_key: dict[str, str] = {}
    for level in levels:
        if (other := level_by_key.setdefault(_fold_spelling(level), level)) != level:
            raise ValueError(
                f"Column {column.name!r} has the levels {other!r} and {level!r}, which differ only "
                "in case, character width or invisible characters. Use one spelling. If they are "
                f"different levels, {_DECLARE}."
            )


def _may_hold_numbers(texts: Sequence[str]) -> bool:
    """Return False if `_sample_texts(texts)` can hold no number and no date."""
    return _LEADING_DIGIT.search("\n" + "\n".join(_select_evenly(texts))) is not None


def _select_evenly(texts: Sequence[str]) -> Sequence[str]:
    return texts[:: 1 + len(texts) // _MAX_SAMPLED_LEVEL_COUNT]


def _sample_texts(texts: Sequence[str]) -> list[str]:
    """Return evenly spaced `texts`, without the placeholders for missing values."""
    return [text for text in _select_evenly(texts) if not _PLACEHOLDER.fullmatch(text)]


def _find_numbers(texts: Sequence[str]) -> list[str]:
    """Return the `texts` that are numbers, in any format or with a shared unit."""
    units = {text: match[1] for text in texts if (match := _NUMBER_WITH_UNIT.fullmatch(text))}
    unit_counts = Counter(units.values()) if units else {}
    return [
        text
        for text in texts
        if (_FORMATTED_NUMBER.fullmatch(text) and not _DATE.fullmatch(text))
        or (text in units and unit_counts[units[text]] >= _MIN_UNIT_LEVEL_COUNT)
    ]


def _find_invalid_cell(labels: Labels) -> tuple[int, str]:
    """Return the first row and text that is not a plain number, or else the first of any kind."""
    is_invalid = np.array([*(not _PLAIN_NUMBER.fullmatch(key) for key in labels.keys), False])
    row = int((is_invalid.take(labels.codes) if is_invalid.any() else labels.codes >= 0).argmax())
    return row, labels.keys[labels.codes[row]]


def _describe_cause(cell: str) -> str:
    """Return why a reader took `cell` for text, and the remedy."""
    if _PLAIN_NUMBER.fullmatch(cell):
        return (
            "Quotes or white space in the file can cause that. Convert the column, for example "
            "with pandas.to_numeric or a cast to Float64."
        )
    is_number = _FORMATTED_NUMBER.fullmatch(cell)
    if _NUMBER_WITH_UNIT.fullmatch(cell) or (is_number and re.search(r"[%$€£¥]", cell)):
        return "It has a unit, a currency sign or other text. Remove that, and convert the column."
    if is_number and "," in cell:
        return (
            "It has a decimal comma or a thousands separator. Tell the reader: decimal=',' or "
            "thousands=',' in pandas, decimal_comma=True in polars, decimal_point=',' in pyarrow."
        )
    if is_number:
        return "Remove its thousands separators, and write a negative sign as '-'."
    return (
        "Correct that cell, or read it as a missing value: na_values in pandas, null_values in "
        "polars and pyarrow."
    )
