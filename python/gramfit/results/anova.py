"""The result of `Fit.compute_anova`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from gramfit.core.solution import Solution
from gramfit.core.types import Float64Array, Int64Array
from gramfit.inference.hypotheses import Tester, list_term_columns
from gramfit.inference.protocol import InferenceError
from gramfit.inputs.schema import Schema, format_list
from gramfit.results import report
from gramfit.results.report import Library, Report, Section, TargetValues


@dataclass(frozen=True, eq=False, repr=False)
class Anova(Report):
    """A type II analysis of variance: each term is tested after all that do not contain it.

    A number that does not apply is NaN, and `notes` says why. With a 2-D y, every attribute from
    `sum_of_squares` to `residual_sum_of_squares` has a first axis for the targets.

    Attributes:
        terms, targets: Their names. The arrays follow this order.
        df: The number of coefficients of each term that the data identify.
        sum_of_squares: The decrease in Σ w r² due to each term. NaN with a robust covariance
            or instruments.
        statistic, p_value: The Wald F of each term, and the probability of a larger one.
        residual_sum_of_squares: Σ w r².
        df_denominator: That of F: the degrees of freedom of the fit's t tests.
        cov: The kind of covariance, as in `Summary`.
        notes: Why a number is missing.
    """

    terms: tuple[str, ...]
    targets: tuple[str, ...]
    df: Int64Array
    sum_of_squares: Float64Array
    statistic: Float64Array
    p_value: Float64Array
    residual_sum_of_squares: TargetValues
    df_denominator: int
    cov: str
    notes: tuple[str, ...]

    def to_frame(self, library: Library = "pandas") -> Any:
        """Return the table, with a row for each target and term.

        Args:
            library: "pandas", "polars" or "pyarrow": the kind of frame to return.

        Raises:
            ValueError: If `library` is none of these.
        """
        names = ("df", "sum_of_squares", "statistic", "p_value")
        return self._make_frame(library, "term", self.terms, {n: getattr(self, n) for n in names})

    def _format_section(self, target: int) -> Section:
        columns: list[report.Column] = [("df", self.df, ",")]
        if not np.isnan(self.sum_of_squares).all():
            columns.append(("sum of squares", self.sum_of_squares, ".6g"))
        columns += [("F", self.statistic, ".6g"), ("p", self.p_value, "p")]
        statistics = [
            report.format_statistic(
                "residual sum of squares", self.residual_sum_of_squares, target
            ),
            f"denominator df {self.df_denominator:,}",
        ]
        return Section(
            f"Type II ANOVA of {self.targets[target]}, with the {self.cov} covariance",
            report.format_columns(self.terms, columns, target),
            report.join_statistics(statistics),
        )

    def _list_notes(self) -> list[str]:
        return list(self.notes)


def make_anova(tester: Tester, solution: Solution, schema: Schema) -> Anova:
    terms = list(list_term_columns(schema, solution.transform.terms))
    statistic = np.full((schema.n_targets, len(terms)), np.nan)
    df, names_by_reason = np.zeros(len(terms), np.int64), dict[str, list[str]]()
    is_unidentified = tester.inference.find_unidentified()
    for index, term in enumerate(terms):
        try:
            statistic[:, index], df[index] = tester.test_term(term)
            reason = None if df[index] else "The other terms determine its columns."
        except InferenceError as error:
            df[index], reason = np.count_nonzero(~is_unidentified[term.columns]), str(error)
        if np.isnan(statistic[:, index]).any():
            reason = reason or "Its covariance is singular or undefined for some targets."
            names_by_reason.setdefault(reason, []).append(term.name)

    with np.errstate(over="ignore"):
        residual = solution.metrics.residual_norm**2
        sums = statistic * df * residual[:, None] / solution.residual_df
    if tester.covariance is not None or solution.instrument_statistics is not None:
        sums[:] = np.nan
    test_df, is_single = tester.inference.test_df, schema.single_target
    return Anova(
        terms=tuple(term.name for term in terms),
        targets=schema.target_names,
        df=df,
        sum_of_squares=report.select_targets(sums, is_single),
        statistic=report.select_targets(statistic, is_single),
        p_value=report.select_targets(special.fdtrc(df, test_df, statistic), is_single),
        residual_sum_of_squares=report.select_targets(residual, is_single),
        df_denominator=test_df,
        cov="classical" if tester.covariance is None else tester.covariance.kind,
        notes=tuple(f"No test of {format_list(n)}. {why}" for why, n in names_by_reason.items()),
    )
