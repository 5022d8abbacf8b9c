"""The result of `gramfit.try_learning_rates`."""

from dataclasses import dataclass
from typing import NamedTuple

from gramfit.core.types import Float64Array, Int64Array
from gramfit.results.formatting import format_table
from gramfit.solvers.gradient_descent.solver import format_rate_limit


class Trial(NamedTuple):
    """One run of gradient descent at a fixed learning rate."""

    rate: float
    status: str  # "converged", "too slow" or "diverged"
    iterations: int
    cost: Float64Array  # J after each of `steps`, summed over the targets
    steps: Int64Array


@dataclass(frozen=True, eq=False, repr=False)
class LearningRateSweep:
    """One Trial per learning rate. Print it for a table, or pass it to `gramfit.plot.cost`.

    Attributes:
        trials: In the order of the rates.
        max_stable_rate: The rate above which descent diverges. None if every run met its stopping
            criterion, so that the limit was not computed.
    """

    trials: tuple[Trial, ...]
    max_stable_rate: float | None = None

    @property
    def best(self) -> float | None:
        """The rate that converged first, or else reached the lowest cost. None if all diverged."""
        converged = [trial for trial in self.trials if trial.status == "converged"]
        if converged:
            return min(converged, key=lambda trial: trial.iterations).rate
        slow = [trial for trial in self.trials if trial.status == "too slow"]
        # Among costs that are equal in float64, the larger rate is closer to the minimum.
        return min(slow, key=lambda trial: (trial.cost[-1], -trial.rate)).rate if slow else None

    def __repr__(self) -> str:
        best = self.best
        rows = [
            [f"{rate:g}", status, f"{iterations:,}", f"{cost[-1]:.7g}", "best" * (rate == best)]
            for rate, status, iterations, cost, _ in self.trials
        ]
        lines = format_table(
            [["rate", "status", "steps", "last cost", ""], *rows], left_columns=(1,)
        )
        if self.max_stable_rate is not None:
            lines.append(f"Rates below {format_rate_limit(self.max_stable_rate)} are stable.")
        if best is None:
            lines.append('Every rate diverged. Try smaller rates, or scaling="std".')
        return "\n".join(lines)
