"""What the solvers of a lasso path take and return."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.options import validate_integer, validate_number
from gramfit.core.solution import FitMetrics
from gramfit.core.term_values import list_values
from gramfit.core.types import Float64Array, Int64Array

MAX_MULTIPLIER = float(np.finfo(np.float64).max)  # every penalized coefficient is then 0
_MAX_LASSO_COUNT = 100_000


class LassoGrid(NamedTuple):
    """The multipliers that a caller asks for: a count, or values of at least 0."""

    values: Float64Array | int
    min_ratio: float = 1e-3  # for a count: of the smallest value to the largest
    ridge_per_lasso: float = 0.0  # as in PathSettings

    @classmethod
    def from_argument(cls, lassos: Any) -> LassoGrid:
        """Validate the keyword `lassos`."""
        if isinstance(lassos, numbers.Integral):
            return cls(validate_integer("lassos, as a count,", lassos, 1, _MAX_LASSO_COUNT))
        values = [
            validate_number("lassos", value, allow_zero=True)
            for value in list_values("lassos", lassos)
        ]
        return cls(np.array(values))

    def compute_order(self, descending: Float64Array) -> Int64Array:
        """Return the index in `descending`, from `resolve_lassos`, of each of `values`."""
        if isinstance(self.values, int):
            return np.arange(self.values)
        return np.searchsorted(-descending, -self.values)


class PathSettings(NamedTuple):
    """Step k has the lasso multipliers[k]·l1, where l1 and l2 are the problem's penalty.

    Its ridge is l2 + `ridge_per_lasso`·multipliers[k]·Σ w, which gives scikit-learn's l1_ratio for
    `ridge_per_lasso` = (1 - l1_ratio) / l1_ratio.
    """

    multipliers: Float64Array  # above 0, and fastest in descending order
    ridge_per_lasso: float = 0.0


class PathSolution(NamedTuple):
    """The fields of Solution. Column k·targets + t of each array is for step k and target t."""

    transform: ColumnTransform  # has each target once
    theta: Float64Array
    transformed_coefficients: Float64Array
    metrics: FitMetrics
    active_counts: Int64Array  # the independent terms among those with a coefficient
    n_rows: int
    entry_multiplier: float  # below this, another term's gradient at the last step is a violation
    redundant: tuple[int, ...] = ()  # among the terms without a penalty
    null_vectors: Float64Array | None = None
