"""Format 2: the fields that it shares with format 1, and an optional section for each feature."""

from dataclasses import fields

from gramfit.core.options import FitOptions
from gramfit.results.serialization import (
    descent,
    effects,
    elimination,
    formula,
    huber,
    instruments,
    penalties,
    robust_errors,
)
from gramfit.results.serialization.common_fields import (
    COMMON_OPTIONS,
    decode_common_fields,
    encode_common_fields,
)
from gramfit.results.serialization.fields import Fields, Json, UnknownFieldError
from gramfit.results.serialization.section import FitParts, Section

# Sections are restored in this order and extracted in the reverse order.
SECTIONS: tuple[Section, ...] = (
    elimination.SECTION,
    descent.SECTION,
    formula.SECTION,
    penalties.SECTION,
    robust_errors.SECTION,
    instruments.SECTION,
    huber.SECTION,
    effects.SECTION,
)


def encode_fit(parts: FitParts) -> Json:
    sections = {}
    for section in reversed(SECTIONS):
        if (extracted := section.extract(parts)) is not None:
            sections[section.name], parts = extracted
    _check_options_extracted(parts.options)
    return {**encode_common_fields(parts), "sections": sections}


def decode_fit(file: Fields) -> FitParts:
    sections = file.get_object("sections")
    if unknown := sections.content.keys() - {section.name for section in SECTIONS}:
        raise UnknownFieldError(f"sections.{min(unknown)}")
    parts = decode_common_fields(file)
    for section in SECTIONS:
        if section.name in sections.content:
            parts = section.restore(sections.get_object(section.name), parts)
    file.check_all_read()
    return parts


def _check_options_extracted(options: FitOptions) -> None:
    """Raise a ValueError for an option that the file would lose."""
    defaults = FitOptions()
    for name in (field.name for field in fields(options) if field.name not in COMMON_OPTIONS):
        if (value := getattr(options, name)) != getattr(defaults, name):
            raise ValueError(f"A fit with {name}={value!r} cannot be saved. Pickle it instead.")
