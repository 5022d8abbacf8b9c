"""The section for the statistics of two-stage least squares."""

from dataclasses import replace

from gramfit.core.instruments import InstrumentStatistics
from gramfit.results.serialization.fields import Fields, Json, encode_array
from gramfit.results.serialization.section import FitParts, Section


def _extract(parts: FitParts) -> tuple[Json, FitParts] | None:
    if (statistics := parts.solution.instrument_statistics) is None:
        return None
    content = {
        name: encode_array(value) if name.endswith("_ratios") else value
        for name, value in statistics._asdict().items()
    }
    return content, parts._replace(solution=replace(parts.solution, instrument_statistics=None))


def _restore(fields: Fields, parts: FitParts) -> FitParts:
    size, target_count = parts.solution.theta.shape
    ratios = fields.get_array("first_stage_ratios", (None,), finite=False)
    if not 0 < len(ratios) < size:
        raise fields.make_error("first_stage_ratios", f"has {len(ratios)} entries")
    rank = fields.get_integer("endogenous_rank", 0, len(ratios))
    statistics = InstrumentStatistics(
        ratios,
        fields.get_array("sargan_ratios", (target_count,), finite=False),
        fields.get_array("wu_hausman_ratios", (target_count,), finite=False),
        fields.get_integer("instrument_rank", rank, parts.solution.n_rows),
        rank,
        fields.get_integer("first_stage_residual_rank", 0, len(ratios)),
        fields.get_list("redundant_instruments", str),
    )
    return parts._replace(solution=replace(parts.solution, instrument_statistics=statistics))


SECTION = Section("instruments", _extract, _restore)
