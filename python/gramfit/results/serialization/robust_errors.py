"""The section for multiway clusters and for errors that are correlated over time."""

from dataclasses import replace

from gramfit.core.options import HAC_COVARIANCES, MAX_LAGS, check_choice
from gramfit.inference.protocol import RobustCovariance
from gramfit.results.serialization.fields import Fields, Json
from gramfit.results.serialization.section import FitParts, Section


def _extract(parts: FitParts) -> tuple[Json, FitParts] | None:
    options, robust = parts.options, parts.robust_covariance
    if options.cov in HAC_COVARIANCES:
        content: Json = {"cov": options.cov, "requested_lags": options.lags}
        parts = parts._replace(options=replace(options, cov="classical", lags=None))
        if robust is not None:
            content |= {"lags": robust.lags, "step": robust.time_step, "df": robust.test_df}
            content["gap_count"] = robust.gap_count
            common = RobustCovariance("HC0", robust.root, robust.unit_leverage_rows, robust.test_df)
            parts = parts._replace(robust_covariance=common)
        return content, parts
    if robust is None or not robust.cluster_counts:
        return None
    return {"cluster_counts": robust.cluster_counts, "repaired": robust.is_repaired}, parts


def _restore(fields: Fields, parts: FitParts) -> FitParts:
    robust = parts.robust_covariance
    if "cov" in fields.content:
        check_choice(f"{fields.path}cov", kind := fields.get("cov", str), HAC_COVARIANCES)
        options = replace(parts.options, cov=kind, lags=fields.get("requested_lags", int, None))
        robust = robust and robust._replace(
            kind=kind,
            test_df=fields.get_integer("df", 1, parts.solution.n_rows),
            lags=fields.get_integer("lags", 0, MAX_LAGS),
            time_step=fields.get("step", str),
            gap_count=fields.get_integer("gap_count"),
        )
        return parts._replace(options=options, robust_covariance=robust)
    counts = fields.get_integers("cluster_counts", None, 2, parts.solution.n_rows).tolist()
    if robust is None or min(counts, default=None) != robust.cluster_count:
        raise fields.make_error("cluster_counts", "does not match robust.n_clusters")
    robust = robust._replace(cluster_counts=tuple(counts), is_repaired=fields.get("repaired", bool))
    return parts._replace(robust_covariance=robust)


SECTION = Section("robust_errors", _extract, _restore)
