"""The section for the lasso, for penalties by term, and for standardize=True."""

from dataclasses import replace

from gramfit.core.term_values import PenaltyOption, TermValues
from gramfit.results.serialization.fields import Fields, Json
from gramfit.results.serialization.section import FitParts, Section
lazy from gramfit.solvers.term_penalties import resolve_names


def _extract(parts: FitParts) -> tuple[Json, FitParts] | None:
    options = parts.options
    if options.has_uniform_ridge and options.lasso == 0 and not options.standardize:
        return None
    content = {
        "ridge": _encode_penalty(options.ridge),
        "lasso": _encode_penalty(options.lasso),
        "standardize": options.standardize,
    }
    options = replace(options, ridge=0.0, lasso=0.0, standardize=False)
    return content, parts._replace(options=options)


def _restore(fields: Fields, parts: FitParts) -> FitParts:
    options = replace(
        parts.options,
        ridge=_decode_penalty(fields, "ridge"),
        lasso=_decode_penalty(fields, "lasso"),
        standardize=fields.get("standardize", bool),
    )
    resolve_names(options, parts.schema, parts.solution.transform.terms)
    return parts._replace(options=options)


def _encode_penalty(penalty: PenaltyOption) -> float | Json:
    if not isinstance(penalty, TermValues):
        return penalty
    return {"values": penalty.values, "names": penalty.names}


def _decode_penalty(fields: Fields, key: str) -> PenaltyOption:
    if not isinstance(value := fields.get(key, float, int, dict), dict):
        return float(value)
    penalty = fields.get_object(key)
    values = penalty.get_list("values", float, int)
    if penalty.is_null("names"):
        return TermValues.from_argument(key, values)
    return TermValues.from_argument(
        key, dict(zip(penalty.get_list("names", str), values, strict=True))
    )


SECTION = Section("penalties", _extract, _restore)
