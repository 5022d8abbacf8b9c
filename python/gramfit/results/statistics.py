"""Computing a Summary."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from gramfit.core.options import FitOptions
from gramfit.core.solution import Solution
from gramfit.core.types import BoolArray, Float64Array
from gramfit.inference.instrument_tests import summarize_instruments
from gramfit.inference.intervals import compute_critical_value, validate_level
from gramfit.inference.protocol import Inference, InferenceError, RobustCovariance
from gramfit.inputs.schema import Schema
from gramfit.results.formatting import escape_text
from gramfit.results.summary import TARGET_FIELDS, TERM_FIELDS, Summary

_FEW_CLUSTERS = 30  # below this, the cluster estimator is often biased toward zero
_EXACT_FIT_TOLERANCE = 1e-14  # of the residual norm, relative to the norm of y
_MAX_LISTED_TERMS = 5
_HUBER_NOTE = "The loss is Huber's. R² and the residual sd are those of the clipped residuals."


def make_summary(
    solution: Solution,
    options: FitOptions,
    schema: Schema,
    covariance: RobustCovariance | None,
    make_inference: Callable[[], Inference],
    condition: float,
    level: float,
) -> Summary:
    level, theta = validate_level(level), solution.theta.T
    names = solution.transform.terms.get_names(schema.variables)
    fields: dict[str, Any] = dict.fromkeys(TERM_FIELDS, np.full(theta.shape, np.nan))
    fields |= dict.fromkeys(TARGET_FIELDS, np.full(len(theta), np.nan))
    fields |= {"estimate": theta, "r2": solution.r2, "vif": np.full(1 + len(names), np.nan)}
    if (effects := solution.effects) is not None:
        counts = zip(effects.levels, effects.level_counts, strict=True)
        fields["effects"] = {levels.name: count for levels, count in counts}
        fields |= {"n_singletons": effects.singleton_count, "within_r2": solution.metrics.r2}
    try:
        fields |= _compute_statistics(solution, make_inference(), covariance, names, level)
    except InferenceError as error:
        fields["notes"] = (f"There are no standard errors, tests or limits. {error}",)
    if solution.instrument_statistics is not None:
        tests, notes = summarize_instruments(solution, names, schema.single_target)
        fields |= tests | {"notes": fields["notes"] + notes}
    if solution.huber_scale is not None:
        fields["cov"] = fields.get("cov") and "H1"
        fields["notes"] += (_HUBER_NOTE,)
    if solution.instrument_statistics or solution.huber_scale:  # neither maximizes a likelihood
        fields |= dict.fromkeys(("log_likelihood", "aic", "bic"), np.full(len(theta), np.nan))

    first, target = int(not options.intercept), 0 if schema.single_target else slice(None)
    fields |= {name: fields[name][target, first:].copy() for name in TERM_FIELDS}
    for name in TARGET_FIELDS:
        fields[name] = float(fields[name][0]) if schema.single_target else fields[name].copy()
    fields["vif"] = fields["vif"][first:]
    default_targets = ("y",) if schema.single_target else tuple(f"y{i}" for i in range(len(theta)))
    return Summary(
        names=("intercept", *names)[first:],
        targets=schema.targets or default_targets,
        level=level,
        n_rows=solution.n_rows,
        n_dropped=solution.dropped_row_count,
        condition=condition,
        is_r2_centered=solution.has_constant,
        baselines=schema.baselines,
        level_rows=tuple(
            range(variables.start + options.intercept, variables.stop + options.intercept)
            for _, _, variables in (schema.model_terms if schema.columns else ())
            if len(variables) > 1
        ),
        **fields,
    )


@np.errstate(all="ignore")
def _compute_statistics(
    solution: Solution,
    inference: Inference,
    covariance: RobustCovariance | None,
    names: Sequence[str],
    level: float,
) -> dict[str, Any]:
    """Return fields of Summary, with axes for the targets and for all design columns."""
    theta, errors = solution.theta.T, inference.compute_standard_errors()
    t, half_width = theta / errors, compute_critical_value(inference, level) * errors
    row_count, residual_df, moments = solution.n_rows, solution.residual_df, inference.moments
    parameter_count = row_count - residual_df
    model_df = parameter_count - solution.is_r2_centered - solution.absorbed_rank
    f_statistic, residual_norm = inference.compute_model_f(), solution.metrics.residual_norm
    # For normal errors whose variances are inverse to the weights.
    deviance = 2 * np.log(residual_norm) + math.log(2 * math.pi / row_count) + 1
    deviance = row_count * deviance - moments.log_weights
    cluster_count = 0 if covariance is None else covariance.cluster_count

    notes = []
    is_unidentified = inference.find_unidentified()
    if is_unidentified.any():
        terms = _format_terms(names, is_unidentified)
        notes.append(f"The data do not identify {terms}: no standard error.")
    if (is_undefined := np.isnan(errors).any(axis=0) & ~is_unidentified).any():
        notes.append(
            f"No robust standard error for {_format_terms(names, is_undefined)}: it would depend "
            "on a row or a cluster that the model fits exactly, so its variance is unknown."
        )
    if not solution.has_constant:
        notes.append("The columns span no constant, so R² and F compare with y = 0.")
    target_norm = np.sqrt(moments.compute_total_squares(centered=False))
    scaled_norm: Float64Array = solution.metrics.scale_residual_norm(moments.transform)
    if (scaled_norm <= _EXACT_FIT_TOLERANCE * target_norm).any():
        notes.append("The fit is exact up to rounding, so the tests reflect only that rounding.")
    if covariance is not None and model_df and np.isnan(f_statistic).any():
        notes.append("There is no F test: the robust covariance is singular or incomplete.")
    notes += _list_covariance_notes(covariance) if covariance else ()
    return {
        "std_error": errors,
        "t": t,
        "p_value": 2 * special.stdtr(inference.test_df, -np.abs(t)),
        "lower": theta - half_width,
        "upper": theta + half_width,
        "vif": inference.compute_variance_inflation(),
        "adjusted_r2": 1 - (1 - solution.r2) * (row_count - solution.has_constant) / residual_df,
        "residual_sd": residual_norm / math.sqrt(residual_df),
        "f_statistic": f_statistic,
        "f_p_value": special.fdtrc(model_df, inference.test_df, f_statistic),
        "log_likelihood": -deviance / 2,
        "aic": deviance + 2 * parameter_count,
        "bic": deviance + math.log(row_count) * parameter_count,
        "cov": "classical" if covariance is None else covariance.kind,
        "df_model": model_df,
        "df_residual": residual_df,
        "n_clusters": cluster_count or None,
        "cluster_counts": (covariance.cluster_counts or (cluster_count,))
        if covariance and cluster_count
        else (),
        "lags": covariance and covariance.lags,
        "notes": tuple(notes),
    }


def _list_covariance_notes(covariance: RobustCovariance) -> list[str]:
    notes, count, lags = [], covariance.test_df + 1, covariance.lags
    if covariance.is_repaired:
        notes.append("The multiway covariance had negative eigenvalues, which were set to 0.")
    if lags is not None:
        step = escape_text(covariance.time_step)
        notes.append(f"The errors allow for {lags:,} lag{'s' * (lags != 1)}, in steps of {step}.")
        if gaps := covariance.gap_count:
            notes[-1] += f" The times have {gaps:,} gap{'s' * (gaps != 1)} of more than one step."
    if count < _FEW_CLUSTERS and (covariance.cluster_count or covariance.kind == "Driscoll-Kraay"):
        noun = "clusters" if covariance.cluster_count else "times"
        notes.append(f"With only {count} {noun}, the standard errors are imprecise.")
    return notes


def _format_terms(names: Sequence[str], mask: BoolArray) -> str:
    """List the design columns in `mask`, where `names` are those of the terms."""
    indices = np.flatnonzero(mask)
    listed = [repr(names[i - 1]) if i else "the intercept" for i in indices[:_MAX_LISTED_TERMS]]
    remainder = len(indices) - len(listed)
    return ", ".join(listed) + (f" and {remainder:,} more" if remainder else "")
