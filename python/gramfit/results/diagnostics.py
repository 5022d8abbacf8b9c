"""The result of `Fit.compute_diagnostics`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from gramfit.core.solution import Solution
from gramfit.core.types import BoolArray, Float64Array
from gramfit.inference import diagnostics
from gramfit.inference.diagnostics import TrainingRows
from gramfit.inference.protocol import Inference, InferenceError
from gramfit.inference.whitening import compute_row_norms
from gramfit.results import report
from gramfit.results.report import Library, Report, Section, TargetValues

_PRINTED_ROW_COUNT = 5
_EXACT_FIT_TOLERANCE = 1e-14  # of the residual norm, relative to the norm of y
# The residual norms of the rows and of the fit may differ by these multiples of three norms.
_RESIDUAL_TOLERANCE, _CENTERED_TARGET_TOLERANCE, _TARGET_TOLERANCE = 1e-6, 1e-7, 1e-13


class ChiSquaredTest(NamedTuple):
    """A statistic with a χ² distribution. With a 2-D y there is one for each target."""

    statistic: TargetValues
    df: int
    p_value: TargetValues


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics(Report):
    """Statistics of the training rows of a fit. They assume errors with variance σ²/w.

    Arrays have one entry for each row of the data, which is NaN if the fit left that row out.
    With a 2-D y, all but `leverage` have a last axis for the targets, as predictions do. A number
    that does not apply is NaN, and `notes` says why.

    Attributes:
        residuals: y minus the fitted value, without weights.
        scaled_residuals: sqrt(w) r / `Fit.residual_sd`. They need no leverage.
        leverage: The diagonal h of the hat matrix.
        studentized_residuals: sqrt(w) r / (s sqrt(1 - h)), where s is the residual standard
            deviation of the fit without that row.
        cooks_distance: Cook's distance.
        breusch_pagan: Koenker's test, n R² of w r² on the terms: `.statistic`, `.df`, `.p_value`.
        durbin_watson: The Durbin-Watson statistic of sqrt(w) r, in the order of the rows.
        targets: The names of the targets.
        notes: Why a number is missing.
    """

    residuals: Float64Array
    scaled_residuals: Float64Array
    leverage: Float64Array
    studentized_residuals: Float64Array
    cooks_distance: Float64Array
    breusch_pagan: ChiSquaredTest
    durbin_watson: TargetValues
    targets: tuple[str, ...]
    notes: tuple[str, ...]

    def to_frame(self, library: Library = "pandas") -> Any:
        """Return a row for each target and row of the data. "row" is its position in the data.

        Args:
            library: "pandas", "polars" or "pyarrow": the kind of frame to return.

        Raises:
            ValueError: If `library` is none of these.
        """
        names = (
            "residuals",
            "scaled_residuals",
            "leverage",
            "studentized_residuals",
            "cooks_distance",
        )
        columns = {name: getattr(self, name).T for name in names}
        return self._make_frame(library, "row", range(len(self.leverage)), columns)

    def _format_section(self, target: int) -> Section:
        residuals, studentized, distances = (
            values.reshape(len(values), -1)[:, target]
            for values in (self.residuals, self.studentized_residuals, self.cooks_distance)
        )
        has_distances = not np.isnan(distances).all()
        key = distances if has_distances else np.abs(residuals)
        rows = np.argsort(-key, kind="stable")[: min(_PRINTED_ROW_COUNT, (~np.isnan(key)).sum())]
        columns = [
            ("residual", residuals[rows], ".6g"),
            ("leverage", self.leverage[rows], ".4g"),
            ("studentized", studentized[rows], ".4g"),
            ("Cook's distance", distances[rows], ".4g"),
        ]
        columns = [column for column in columns if not np.isnan(column[1]).all()]
        statistic, df, p_value = self.breusch_pagan
        lines = report.join_statistics(
            [
                report.format_statistic(f"Breusch-Pagan χ²({df:,})", statistic, target),
                report.format_statistic("p", p_value, target, "p"),
            ],
            [report.format_statistic("Durbin-Watson", self.durbin_watson, target, ".4g")],
        )
        order = "Cook's distance" if has_distances else "residual"
        return Section(
            f"Diagnostics of {self.targets[target]}: the rows with the largest {order}",
            report.format_columns([f"row {row}" for row in rows], columns, target),
            lines,
        )

    def _list_notes(self) -> list[str]:
        return list(self.notes)


def make_diagnostics(
    rows: TrainingRows,
    solution: Solution,
    make_inference: Callable[[], Inference],
    fitted: Float64Array,
) -> Diagnostics:
    """Diagnose `rows`. Their `fitted` values serve where there is no hat matrix."""
    schema, targets, notes = rows.dataset.schema, rows.read_targets(), []
    leverage = np.full(len(targets), np.nan)
    residuals, scaled, studentized, distances = np.full((4, *targets.shape), np.nan)
    statistic, durbin_watson = np.full((2, schema.n_targets), np.nan)
    influence, df = None, 0
    try:
        influence = make_inference().compute_influence(rows.dataset)
        residuals, leverage = influence.residuals, influence.leverage
    except InferenceError as error:
        notes.append(f"There are only residuals and the Durbin-Watson statistic. {error}")
        residuals[rows.active] = (targets - fitted)[rows.active]
    norms = solution.metrics.residual_norm
    is_exact = _verify_rows(rows, solution, targets, residuals)
    if is_exact.any():
        notes.append("The fit is exact up to rounding, so its residuals have no statistics.")
    if not is_exact.all():
        durbin_watson = diagnostics.compute_durbin_watson(rows, residuals)
        factors = np.sqrt(max(solution.residual_df, 1)) / np.where(is_exact, np.nan, norms)
        scaled[rows.active] = rows.apply_weights(residuals).T * factors
    if influence is not None and not is_exact.all():
        influence = influence._replace(residuals=np.where(is_exact, np.nan, residuals))
        studentized, distances = diagnostics.compute_deletion_statistics(
            rows, influence, solution.residual_df
        )
        statistic, df = diagnostics.compute_breusch_pagan(rows, residuals)
        if count := np.count_nonzero(influence.complements == 0):
            notes.append(
                f"Rows with a leverage of 1 have no studentized residual or distance: {count:,}."
            )
        if solution.residual_df == 1:
            notes.append("Studentized residuals need at least 2 residual degrees of freedom.")
    statistic[is_exact] = durbin_watson[is_exact] = np.nan

    statistic, p_value, durbin_watson = (
        report.select_targets(values, schema.single_target)
        for values in (statistic, special.chdtrc(df, statistic), durbin_watson)
    )
    target = 0 if schema.single_target else slice(None)
    return Diagnostics(
        residuals=residuals[:, target],
        scaled_residuals=scaled[:, target],
        leverage=leverage,
        studentized_residuals=studentized[:, target],
        cooks_distance=distances[:, target],
        breusch_pagan=ChiSquaredTest(statistic, df, p_value),
        durbin_watson=durbin_watson,
        targets=schema.target_names,
        notes=tuple(notes),
    )


def _verify_rows(
    rows: TrainingRows, solution: Solution, targets: Float64Array, residuals: Float64Array
) -> BoolArray:
    """Raise a ValueError unless these are the training rows. Return which targets fit exactly."""
    remedy = "Diagnostics need the rows, targets and weights of the fit. For new rows, use predict."
    if len(rows.active) != solution.n_rows:
        raise ValueError(
            f"The data has {len(rows.active):,} usable rows, but the fit had {solution.n_rows:,}. "
            f"{remedy} Leave out rows that it dropped for a label or an instrument that is not "
            "a column of the data."
        )
    norm, target_norm, centered_norm = (
        compute_row_norms(rows.apply_weights(values))
        for values in (residuals, targets, targets - np.median(targets[rows.active], axis=0))
    )
    expected = solution.metrics.residual_norm
    tolerance = _CENTERED_TARGET_TOLERANCE * centered_norm + _TARGET_TOLERANCE * target_norm
    if not (np.abs(norm - expected) <= _RESIDUAL_TOLERANCE * expected + tolerance).all():
        raise ValueError(f"The residuals of this data differ from those of the fit. {remedy}")
    return np.asarray(norm <= _EXACT_FIT_TOLERANCE * target_norm)
