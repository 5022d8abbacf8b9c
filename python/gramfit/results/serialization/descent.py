"""The learning rate of gradient descent, and the column ranges by which it scaled."""

from dataclasses import replace

from gramfit.core.options import validate_number
from gramfit.results.serialization.fields import Fields, Json, encode_array
from gramfit.results.serialization.section import FitParts, Section


def _extract(parts: FitParts) -> tuple[Json, FitParts] | None:
    rate, column_range = parts.solution.learning_rate, parts.solution.column_range
    if rate is None:
        return None
    encoded_range = None if column_range is None else encode_array(column_range)
    return {"learning_rate": rate, "column_range": encoded_range}, parts


def _restore(fields: Fields, parts: FitParts) -> FitParts:
    rate = validate_number("learning_rate", fields.get("learning_rate", float), allow_zero=False)
    column_range = None
    if not fields.is_null("column_range"):
        column_range = fields.get_array(
            "column_range", (2, len(parts.solution.theta)), finite=False
        )
    solution = replace(parts.solution, learning_rate=rate, column_range=column_range)
    return parts._replace(solution=solution)


SECTION = Section("descent", _extract, _restore)
