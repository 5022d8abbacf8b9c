"""Penalties on the coefficients."""

from typing import NamedTuple

import numpy as np

from gramfit.core.column_transform import ColumnTransform
from gramfit.core.options import FitOptions
from gramfit.core.term_values import PenaltyOption
from gramfit.core.types import Float64Array

_MAX_SCALED_PENALTY = 2.0**900  # double-double products overflow not far above


class Penalty(NamedTuple):
    """One value per term, in the data's units. The intercept is never penalized.

    The objective is (Σ w r² + Σ l2·θ²) / (2 Σ w) + Σ l1·|θ|.
    """

    l2: Float64Array
    l1: Float64Array

    @classmethod
    def from_options(cls, options: FitOptions, term_count: int) -> Penalty:
        """Return the penalty of `options`, to which `resolve_penalties` has been applied."""
        assert not (options.standardize and options.is_penalized)
        return cls(_broadcast(options.ridge, term_count), _broadcast(options.lasso, term_count))

    def compute_gram_diagonal(self, transform: ColumnTransform) -> Float64Array:
        """Return what `l2` adds to the Gram diagonal of the unshifted columns of `transform`."""
        exponent = -2 * transform.design_exponent - transform.weight_exponent
        with np.errstate(over="ignore"):
            return np.minimum(np.ldexp(np.append(0.0, self.l2), exponent), _MAX_SCALED_PENALTY)

    def compute_thresholds(self, transform: ColumnTransform, total_weight: float) -> Float64Array:
        """Return the bound that `l1` sets on |Σ w f r|, as (design columns, targets)."""
        exponent = -transform.design_exponent[:, None] - transform.target_exponent
        with np.errstate(over="ignore"):
            scaled = np.ldexp(np.append(0.0, self.l1)[:, None], exponent)
            # A path multiplies these by its lassos, so only the product may be limited further.
            return np.minimum(scaled * total_weight, np.finfo(np.float64).max)


def _broadcast(penalty: PenaltyOption, term_count: int) -> Float64Array:
    if isinstance(penalty, float):
        return np.full(term_count, penalty)
    assert penalty.names is None
    assert len(penalty.values) == term_count
    return penalty.array
