"""The section for absorbed effects. Its size is proportional to the number of levels."""

import base64
import datetime
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gramfit.core.effects import AbsorbedEffects, EffectComponents, EffectLevels
from gramfit.results.serialization.common_fields import LEVEL_TYPES
from gramfit.results.serialization.fields import Fields, Json, encode_array
from gramfit.results.serialization.section import FitParts, Section

_BINARY_KINDS = "biufmMS"
_MAX_COMPONENT = 2**31 - 1


def _extract_effects(parts: FitParts) -> tuple[Json, FitParts] | None:
    solution = parts.solution
    if (effects := solution.effects) is None:
        return None
    items = zip(effects.levels, effects.values, effects.level_counts, strict=True)
    section = {
        "effects": [
            {**_encode_levels(levels), "values": encode_array(values), "n_levels": count}
            for levels, values, count in items
        ],
        "components": [
            {"effects": list(pair), "first": first.tolist(), "second": second.tolist()}
            for pair, (first, second) in effects.components
        ],
        "n_singletons": effects.singleton_count,
        "r2": encode_array(effects.r2),
        "rank": solution.absorbed_rank,
        "nested_rank": solution.nested_rank,
    }
    solution = replace(solution, effects=None, absorbed_rank=0, nested_rank=0)
    return section, parts._replace(solution=solution)


def _restore_effects(section: Fields, parts: FitParts) -> FitParts:
    items, target_count = section.get_objects("effects"), parts.schema.n_targets
    if not items:
        raise section.make_error("effects", "is empty")
    levels = tuple(map(_decode_levels, items))
    effects = AbsorbedEffects(
        levels,
        tuple(
            item.get_array("values", (len(effect), target_count))
            for item, effect in zip(items, levels, strict=True)
        ),
        tuple(_decode_components(item, levels) for item in section.get_objects("components")),
        tuple(item.get_integer("n_levels", 1) for item in items),
        section.get_integer("n_singletons"),
        section.get_array("r2", (target_count,), finite=False),
    )
    rank = section.get_integer("rank", 1)
    nested_rank, robust = section.get_integer("nested_rank", 0, rank), parts.robust_covariance
    solution = replace(parts.solution, effects=effects, absorbed_rank=rank, nested_rank=nested_rank)
    if robust is not None and robust.kind in ("HC0", "HC1"):
        robust = robust._replace(test_df=solution.n_rows - robust.root.shape[2] - rank)
    return parts._replace(solution=solution, robust_covariance=robust)


def _encode_levels(levels: EffectLevels) -> Json:
    columns = zip(levels.columns, levels.keys, strict=True)
    return {
        "columns": [{"name": name, **_encode_keys(name, keys)} for name, keys in columns],
        "combinations": None if levels.combinations is None else levels.combinations.tolist(),
    }


def _decode_levels(item: Fields) -> EffectLevels:
    columns, combinations = item.get_objects("columns"), None
    keys = tuple(map(_decode_keys, columns))
    if not keys or item.is_null("combinations") != (len(keys) == 1):
        raise item.make_error("columns", "does not agree with combinations")
    if len(keys) > 1:
        maximum = min(math.prod(map(len, keys)), 2**63) - 1
        combinations = item.get_integers("combinations", None, 0, maximum)
        if not len(combinations) or (np.diff(combinations) <= 0).any():
            raise item.make_error("combinations", "is empty or does not ascend")
    return EffectLevels(tuple(column.get("name", str) for column in columns), keys, combinations)


def _encode_keys(name: str, keys: NDArray[Any]) -> Json:
    if keys.dtype == object and set(map(type, keys)) == {datetime.date}:
        keys = keys.astype("datetime64[D]")
    if keys.dtype.kind in _BINARY_KINDS:
        return {"dtype": keys.dtype.str, "base64": base64.b64encode(keys.tobytes()).decode()}
    labels = [key.item() if isinstance(key, np.generic) else key for key in keys.tolist()]
    if invalid_types := set(map(type, labels)) - set(LEVEL_TYPES):
        raise ValueError(
            f"The labels of the effect {name!r} have the type {invalid_types.pop().__name__}, "
            "which cannot be saved. Convert them to text, numbers or datetime64, or pickle the fit."
        )
    return {"labels": labels}


def _decode_keys(column: Fields) -> NDArray[Any]:
    if "labels" in column.content:
        keys = np.fromiter(column.get_list("labels", *LEVEL_TYPES), object)
    else:
        try:
            dtype = np.dtype(column.get("dtype", str))
        except TypeError, SyntaxError:
            dtype = np.dtype(object)
        if dtype.kind not in _BINARY_KINDS:
            raise column.make_error("dtype", "is not a type of labels")
        keys = np.frombuffer(base64.b64decode(column.get("base64", str), validate=True), dtype)
    if not len(keys) or (keys.dtype != object and not (keys[1:] > keys[:-1]).all()):
        raise column.make_error("labels", "are absent or do not ascend")
    return keys


def _decode_components(item: Fields, levels: tuple[EffectLevels, ...]) -> EffectComponents:
    first, second = item.get_integers("effects", 2, 0, len(levels) - 1).tolist()
    first_labels, second_labels = (
        item.get_integers(key, len(levels[effect]), 0, _MAX_COMPONENT).astype(np.int32)
        for key, effect in (("first", first), ("second", second))
    )
    return EffectComponents((first, second), (first_labels, second_labels))


SECTION = Section("effects", _extract_effects, _restore_effects)
