"""The result of `Fit.test_hypothesis`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from gramfit.core.types import Float64Array
from gramfit.inference.constraints import read_constraints
from gramfit.inference.hypotheses import Tester
from gramfit.inputs.schema import Schema
from gramfit.results import report
from gramfit.results.report import Library, Report, Section, TargetValues


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisTest(Report):
    """The Wald test of R·θ = q, with the covariance of the fit.

    With a 2-D y each target is tested alone, and every attribute from `statistic` to `std_error`
    has a first axis for the targets.

    Attributes:
        statistic, p_value: F, and the probability of a larger one.
        estimate, std_error: R·θ and its standard error: one for each constraint, without that
            axis if there is only one. Text is read with its coefficients moved to the left.
        df: The degrees of freedom of F: the number of independent constraints, and those of the
            fit's t tests.
        constraints, values: The text of each constraint, and q.
        targets: The names of the targets.
    """

    statistic: TargetValues
    p_value: TargetValues
    estimate: float | Float64Array
    std_error: float | Float64Array
    df: tuple[int, int]
    constraints: tuple[str, ...]
    values: Float64Array
    targets: tuple[str, ...]

    def to_frame(self, library: Library = "pandas") -> Any:
        """Return the t test of each constraint alone, for each target.

        Args:
            library: "pandas", "polars" or "pyarrow": the kind of frame to return.

        Raises:
            ValueError: If `library` is none of these.
        """
        return self._make_frame(library, "constraint", self.constraints, self._compute_columns())

    def _compute_columns(self) -> dict[str, Float64Array]:
        shape = (*np.shape(self.statistic), len(self.constraints))
        estimate, error = np.reshape(self.estimate, shape), np.reshape(self.std_error, shape)
        with np.errstate(all="ignore"):
            t = (estimate - self.values) / error
        p = 2 * special.stdtr(self.df[1], -np.abs(t))
        return {
            "estimate": estimate,
            "value": self.values,
            "std_error": error,
            "t": t,
            "p_value": p,
        }

    def _format_section(self, target: int) -> Section:
        headers = ("estimate", "tested value", "std error", "t", "p")
        styles = (".6g", ".6g", ".6g", ".4g", "p")
        columns = list(zip(headers, self._compute_columns().values(), styles, strict=True))
        statistics = [
            report.format_statistic("F({:,}, {:,})".format(*self.df), self.statistic, target),
            report.format_statistic("p", self.p_value, target, "p"),
        ]
        table = report.format_columns(self.constraints, columns, target)
        title = f"Wald test in the regression of {self.targets[target]}"
        return Section(title, table, report.join_statistics(statistics))

    def _list_notes(self) -> list[str]:
        notes = []
        if count := len(self.constraints) - self.df[0]:
            notes.append(f"Constraints that follow from the others are not counted: {count:,}.")
        if np.isnan(self.statistic).any():
            notes.append("A target whose covariance is singular or undefined has no F test.")
        return notes


def make_hypothesis_test(
    tester: Tester, hypothesis: Any, names: Sequence[str], intercept: bool, schema: Schema
) -> HypothesisTest:
    """Test `hypothesis` about the coefficients `names`, which are those of `Fit.theta`."""
    constraints = read_constraints(hypothesis, names)
    constraints = constraints._replace(indices=constraints.indices + (not intercept))
    (statistic, df), estimates, errors = tester.test_constraints(constraints)
    if len(constraints.labels) == 1:
        estimates, errors = estimates[:, 0], errors[:, 0]
    p_value = special.fdtrc(df, tester.inference.test_df, statistic)
    statistic, p_value, estimates, errors = (
        report.select_targets(values, schema.single_target)
        for values in (statistic, p_value, estimates, errors)
    )
    return HypothesisTest(
        statistic,
        p_value,
        estimates,
        errors,
        (df, tester.inference.test_df),
        constraints.labels,
        constraints.values,
        schema.target_names,
    )
