"""The section of a fit whose largest categorical column was eliminated."""

from dataclasses import replace

import numpy as np

from gramfit.core.double_double import DoubleDouble, to_float64
from gramfit.core.options import COVARIANCES, check_choice
from gramfit.core.solution import Elimination
from gramfit.inference.protocol import LevelCovariance, RobustCovariance
from gramfit.results.serialization.common_fields import encode_optional
from gramfit.results.serialization.fields import Fields, Json, encode_array
from gramfit.results.serialization.level_moments import decode_coded_moments, encode_coded_moments
from gramfit.results.serialization.section import FitParts, Section


def _extract_elimination(parts: FitParts) -> tuple[Json, FitParts] | None:
    if (elimination := parts.solution.elimination) is None:
        return None
    section = {
        "moments": encode_coded_moments(elimination.coded),
        "penalty": encode_array(elimination.penalty) if elimination.penalty.any() else None,
        "upper": encode_array(elimination.upper),
        "robust": encode_optional(_encode_robust, parts.robust_covariance),
    }
    solution = replace(parts.solution, elimination=None)
    return section, parts._replace(solution=solution, robust_covariance=None)


def _restore_elimination(section: Fields, parts: FitParts) -> FitParts:
    solution, term_count = parts.solution, parts.schema.n_variables
    coded = decode_coded_moments(section.get_object("moments"), term_count, parts.schema.n_targets)
    dummies, penalty = coded.layout.ranges[coded.layout.largest_column], np.zeros(1 + term_count)
    if not section.is_null("penalty"):
        penalty = section.get_array("penalty", penalty.shape, finite=False)
    if not (penalty >= 0).all():
        raise section.make_error("penalty", "has a value that is negative or NaN")
    size = 1 + term_count - dummies.dummy_count
    upper = section.get_real_array("upper", (size, size))
    if isinstance(upper, DoubleDouble) != coded.levels.numeric.is_double_double:
        raise section.make_error("upper", "differs in precision from the moments")
    solution, robust = replace(solution, elimination=Elimination(coded, penalty, upper)), None
    if not section.is_null("robust"):
        coordinate_count = int(np.count_nonzero(to_float64(upper).diagonal()))
        shape = parts.schema.n_targets, dummies.dummy_count + dummies.has_baseline, coordinate_count
        robust = _decode_robust(section.get_object("robust"), shape)
    return parts._replace(solution=solution, robust_covariance=robust)


def _encode_robust(robust: RobustCovariance) -> Json:
    assert robust.levels is not None
    return {
        "kind": robust.kind,
        "n_clusters": int(robust.cluster_count),
        "df": int(robust.test_df),
        "root": encode_array(robust.root),
        "cross": encode_array(robust.levels.cross),
        "variances": encode_array(robust.levels.variances),
        "diagonal": bool(robust.levels.is_diagonal),
        "unit_leverage_rows": encode_array(robust.unit_leverage_rows),
        "unit_leverage_levels": robust.levels.unit_leverage_levels.tolist(),
        "unit_leverage_entries": encode_array(robust.levels.unit_leverage_entries),
    }


def _decode_robust(robust: Fields, shape: tuple[int, int, int]) -> RobustCovariance:
    target_count, level_count, size = shape
    check_choice("robust.kind", kind := robust.get("kind", str), (*COVARIANCES[1:], "cluster"))
    rows = robust.get_array("unit_leverage_rows", (None, size))
    levels = LevelCovariance(
        robust.get_array("cross", shape, finite=False),
        robust.get_array("variances", (target_count, level_count), finite=False),
        robust.get("diagonal", bool),
        robust.get_integers("unit_leverage_levels", len(rows), 0, level_count - 1),
        robust.get_array("unit_leverage_entries", (len(rows),)),
    )
    root = robust.get_array("root", (target_count, size, size), finite=False)
    counts = robust.get_integer("df", minimum=1), robust.get_integer("n_clusters")
    return RobustCovariance(kind, root, rows, *counts, levels=levels)


SECTION = Section("elimination", _extract_elimination, _restore_elimination)
