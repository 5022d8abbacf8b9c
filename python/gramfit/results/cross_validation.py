"""The result of `gramfit.cross_validate`."""

from dataclasses import dataclass
from typing import cast

from gramfit.core.types import Float64Array
from gramfit.results.fit import Fit
from gramfit.results.formatting import format_table

_MAX_PRINTED_ROWS = 40


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """Held-out errors for each candidate, and the refit of the best one.

    Attributes:
        scores: The mean over folds of the mean squared error. Its shape is (degrees, ridges), or
            (degrees, ridges, lassos) if `lassos` was given.
        fold_scores: The shape of `scores`, with a last axis for the folds.
        degrees, ridges, lassos: The candidates, in the order given. `lassos` may be None.
        best: The model with the lowest score, fitted to all the rows.
    """

    scores: Float64Array
    fold_scores: Float64Array
    degrees: tuple[int, ...]
    ridges: tuple[float, ...]
    lassos: tuple[float, ...] | None
    best: Fit

    @property
    def best_degree(self) -> int:
        """The degree of `best`."""
        return self.best.options.degree

    @property
    def best_ridge(self) -> float:
        """The ridge of `best`."""
        return cast("float", self.best.options.ridge)

    @property
    def best_lasso(self) -> float:
        """The lasso of `best`."""
        return cast("float", self.best.options.lasso)

    def __repr__(self) -> str:
        name, values, scores = "ridge", self.ridges, self.scores
        title = f"Mean squared error over {self.fold_scores.shape[-1]:,} folds"
        best = f"best: degree={self.best_degree}, ridge={self.best_ridge:.6g}"
        if self.lassos is not None:
            name, values, scores = (
                "lasso",
                self.lassos,
                scores[:, self.ridges.index(self.best_ridge)],
            )
            title += f", at ridge={self.best_ridge:.6g}" * (len(self.ridges) > 1)
            best += f", lasso={self.best_lasso:.6g}"
        table = [[name, *(f"degree {degree}" for degree in self.degrees)]]
        for value, row in zip(values[:_MAX_PRINTED_ROWS], scores.T, strict=False):
            table.append([f"{number:.6g}" for number in (value, *row)])
        lines = [title, *format_table(table)]
        if len(values) > _MAX_PRINTED_ROWS:
            lines.append(f"… and {len(values) - _MAX_PRINTED_ROWS:,} more {name}s")
        return "\n".join([*lines, best])
