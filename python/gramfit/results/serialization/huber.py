"""The section for the Huber loss."""

from dataclasses import replace

from gramfit.core.huber import Huber, HuberScale
from gramfit.results.serialization.fields import Fields, Json, encode_array
from gramfit.results.serialization.section import FitParts, Section


def _extract(parts: FitParts) -> tuple[Json, FitParts] | None:
    loss, scale = parts.options.loss, parts.solution.huber_scale
    if not isinstance(loss, Huber) or scale is None:
        return None
    content = {
        "threshold": loss.threshold,
        "scale": encode_array(scale.scale),
        "resolution": encode_array(scale.resolution),
    }
    return content, parts._replace(options=replace(parts.options, loss="squared"))


def _restore(fields: Fields, parts: FitParts) -> FitParts:
    arrays = {key: fields.get_array(key, (parts.schema.n_targets,)) for key in HuberScale._fields}
    for key, values in arrays.items():
        if (values < 0).any():
            raise fields.make_error(key, "is negative")
    return parts._replace(
        options=replace(parts.options, loss=Huber(fields.get("threshold", float, int))),
        solution=replace(parts.solution, huber_scale=HuberScale(**arrays)),
    )


SECTION = Section("huber", _extract, _restore)
