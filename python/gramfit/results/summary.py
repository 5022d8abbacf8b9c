"""The coefficient table and the statistics of a fit, and their text and HTML forms."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gramfit.core.types import Float64Array
from gramfit.inference.instrument_tests import SpecificationTest
from gramfit.results import report
from gramfit.results.formatting import format_r2_label, format_row_count
from gramfit.results.report import MAX_PRINTED_ROWS, Library, Report, Section

TERM_FIELDS = ("estimate", "std_error", "t", "p_value", "lower", "upper")
TARGET_FIELDS = (
    "r2", "adjusted_r2", "within_r2", "residual_sd", "f_statistic", "f_p_value", "log_likelihood",
    "aic", "bic",
)  # fmt: skip
_MAX_UNABRIDGED_ROWS = 50
_MAX_UNABRIDGED_LEVELS = 12
_ABRIDGED_LEVELS = 3  # printed for a column with more levels, in a table with more rows


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Report):
    """The result of `Fit.summary`. A number that does not apply is NaN, and `notes` says why.

    With a 2-D y, every attribute from `estimate` to `bic` has a first axis for the targets.

    Attributes:
        names: "intercept", if there is one, and then `Fit.names`. The arrays follow this order.
        targets: The names of the targets.
        estimate, std_error, t, p_value: The coefficients, their standard errors, the ratio of
            the two, and its two-sided p-value from Student's t.
        lower, upper: The confidence limits at `level`.
        r2, adjusted_r2, residual_sd: `Fit.r2`, its adjustment for degrees of freedom, and
            `Fit.residual_sd`.
        f_statistic, f_p_value: The Wald test against a constant, or against zero if
            `is_r2_centered` is False.
        log_likelihood, aic, bic: For normal errors with variance σ²/w.
        vif: The variance inflation factor of each term.
        n_rows, n_dropped, condition, is_r2_centered: As in `Fit`.
        baselines: The level without a dummy, by categorical column.
        effects, n_singletons, within_r2: The level count of each absorbed effect, the singleton
            rows that were left out, and `Fit.within_r2`. F and `df_model` exclude the effects.
        cov: "classical", "HC0" to "HC3", "cluster", "Newey-West" or "Driscoll-Kraay", and "H1" for
            the Huber loss. None without standard errors.
        df_model, df_residual, n_clusters, lags: None where they do not apply.
        cluster_counts: The clusters in each dimension. `n_clusters` is the smallest count.
        first_stage_f: With instruments: their partial F for each endogenous term, by name.
        sargan, wu_hausman: With instruments: the tests that they are valid, and that they are not
            needed. Each has `statistic`, `df` and `p_value`, or is None if it does not exist.
        level_rows: The positions in `names` of each term that has several coefficients.
        notes: Why a number is missing, and other cautions.
    """

    names: tuple[str, ...]
    targets: tuple[str, ...]
    estimate: Float64Array
    std_error: Float64Array
    t: Float64Array
    p_value: Float64Array
    lower: Float64Array
    upper: Float64Array
    r2: float | Float64Array
    adjusted_r2: float | Float64Array
    within_r2: float | Float64Array
    residual_sd: float | Float64Array
    f_statistic: float | Float64Array
    f_p_value: float | Float64Array
    log_likelihood: float | Float64Array
    aic: float | Float64Array
    bic: float | Float64Array
    vif: Float64Array
    level: float
    n_rows: int
    n_dropped: int
    condition: float
    is_r2_centered: bool
    baselines: dict[str, str | float]
    effects: dict[str, int] = field(default_factory=dict)
    n_singletons: int = 0
    cov: str | None = None
    df_model: int | None = None
    df_residual: int | None = None
    n_clusters: int | None = None
    cluster_counts: tuple[int, ...] = ()
    lags: int | None = None
    first_stage_f: dict[str, float] | None = None
    sargan: SpecificationTest | None = None
    wu_hausman: SpecificationTest | None = None
    level_rows: tuple[range, ...] = ()
    notes: tuple[str, ...] = ()

    def to_frame(self, library: Library = "pandas") -> Any:
        """Return the coefficient table, with a row for each target and term.

        Args:
            library: "pandas", "polars" or "pyarrow": the kind of frame to return.

        Raises:
            ValueError: If `library` is none of these.
        """
        columns = {name: getattr(self, name) for name in (*TERM_FIELDS, "vif")}
        return self._make_frame(library, "term", self.names, columns)

    def _format_section(self, target: int) -> Section:
        method = "Regression" if self.first_stage_f is None else "Two-stage least squares"
        rows = format_row_count(self.n_rows, self.n_dropped)
        title = f"{method} of {self.targets[target]} on {rows}"
        if self.n_clusters:
            counts = " and ".join(f"{count:,}" for count in self.cluster_counts)
            title += f", with standard errors robust to {counts} clusters"
        elif self.cov is not None:
            title += f", with {self.cov} standard errors"
        return Section(title, self._format_coefficients(target), self._format_statistics(target))

    def _format_coefficients(self, target: int) -> list[list[str]]:
        columns = [("estimate", self.estimate, ".6g")]
        if self.cov is not None:
            percent = f"{100 * self.level:.10g}%"
            columns += [
                ("std error", self.std_error, ".6g"),
                ("t", self.t, ".4g"),
                ("p", self.p_value, "p"),
                (f"lower {percent}", self.lower, ".6g"),
                (f"upper {percent}", self.upper, ".6g"),
                ("VIF", self.vif, ".3g"),
            ]
        return report.format_columns(self.names, columns, target, self._select_printed_rows())

    def _select_printed_rows(self) -> list[int]:
        """In a long table, leave out most levels, so that the other terms stay in view."""
        is_printed = np.ones(len(self.names), bool)
        for rows in self.level_rows if len(self.names) > _MAX_UNABRIDGED_ROWS else ():
            if len(rows) > _MAX_UNABRIDGED_LEVELS:
                is_printed[rows.start + _ABRIDGED_LEVELS : rows.stop] = False
        return list(np.flatnonzero(is_printed)[:MAX_PRINTED_ROWS])

    def _format_statistics(self, target: int) -> list[str]:
        def format_value(label: str, values: float | Float64Array, style: str = ".6g") -> str:
            return report.format_statistic(label, values, target, style)

        lines = [
            [
                format_value(format_r2_label(self.is_r2_centered), self.r2),
                format_value("adjusted R²", self.adjusted_r2),
                format_value("within R²", self.within_r2),
                format_value("residual sd", self.residual_sd),
            ],
            [
                format_value("F", self.f_statistic),
                format_value("p", self.f_p_value, "p"),
                f"model df {self.df_model:,}   residual df {self.df_residual:,}"
                if self.cov
                else "",
            ],
            [
                format_value("log-likelihood", self.log_likelihood, ".8g"),
                format_value("AIC", self.aic, ".8g"),
                format_value("BIC", self.bic, ".8g"),
            ],
            [format_value("condition number", self.condition, ".3g")],
        ]
        for name, value in list((self.first_stage_f or {}).items())[:MAX_PRINTED_ROWS]:
            lines.append([format_value(f"first-stage F of {name}:", value)])
        for label, test in ("Sargan χ²", self.sargan), ("Wu-Hausman F", self.wu_hausman):
            if test is not None:
                df = ", ".join(map(str, np.atleast_1d(test.df)))
                statistic = format_value(f"{label}({df})", test.statistic)
                lines.append([statistic, format_value("p", test.p_value, "p")])
        return report.join_statistics(*lines)

    def _list_notes(self) -> list[str]:
        notes = list(self.notes)
        if self.baselines:
            pairs = (f"{name} = {level!r}" for name, level in self.baselines.items())
            notes.insert(0, f"Baseline levels: {', '.join(pairs)}.")
        if self.effects:
            counts = (f"{name} ({count:,} levels)" for name, count in self.effects.items())
            singletons = f" Singleton rows left out: {self.n_singletons:,}." * bool(
                self.n_singletons
            )
            notes.insert(0, f"Absorbed effects: {', '.join(counts)}.{singletons}")
        if len(self._select_printed_rows()) < len(self.names):
            notes.append(f"Not all of the {len(self.names):,} terms are shown: see to_frame().")
        return notes
