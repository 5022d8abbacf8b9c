"""Shifts that remove large offsets from columns without a rounding error."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gramfit.core.column_transform import ColumnTransform, compute_scale_exponent
from gramfit.core.polynomial_terms import get_polynomial_terms
from gramfit.core.row_block import LOW_BITS, RowBlock
from gramfit.core.types import Float64Array, Int64Array


class ExactShift(NamedTuple):
    """For each column: a shift that is subtracted exactly, and the sizes after and before it."""

    shift: Float64Array
    half_range: Float64Array  # the magnitude, where columns are not centered
    magnitude: Float64Array

    @classmethod
    def from_range(cls, minimum: NDArray[Any], maximum: NDArray[Any], centered: bool) -> ExactShift:
        """Shift only values within a factor of 2 of each other: exact by Sterbenz's lemma."""
        low, high = minimum.astype(np.float64), maximum.astype(np.float64)
        magnitude = np.maximum(np.abs(low), np.abs(high))
        if not centered:
            return cls(np.zeros(len(low)), magnitude, magnitude)
        shift = np.where(low >= magnitude / 2, low, np.where(high <= -magnitude / 2, high, 0.0))
        half_range = subtract_shift(maximum, shift) / 2 - subtract_shift(minimum, shift) / 2
        return cls(shift, half_range, magnitude)

    @property
    def exponent(self) -> Int64Array:
        size = np.where(self.half_range > 0, self.half_range, self.magnitude)
        return compute_scale_exponent(size, 1)


def subtract_shift(values: NDArray[Any], shift: Float64Array) -> Float64Array:
    """Return `values - shift` in float64. The result may be `values` itself."""
    if not shift.any():
        return values.astype(np.float64, copy=False)
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        low = values & LOW_BITS
        return np.asarray(((values - low) - shift) + low)
    return np.subtract(values, shift, dtype=np.float64)


def compute_weight_exponent(max_weight: float) -> int:
    """Return the even power of two by which weights up to `max_weight` are divided."""
    return int(compute_scale_exponent(np.asarray(max_weight, np.float64), 1)) // 2 * 2


def make_linear_transform(
    shift: Float64Array, exponent: Int64Array, block: RowBlock, centered: bool
) -> ColumnTransform:
    """Extend the `shift` and `exponent` of the variables to the targets and weights of `block`."""
    targets = [ExactShift.from_range(y.min(axis=0), y.max(axis=0), centered) for y in block.y]
    return ColumnTransform(
        get_polynomial_terms(len(shift)),
        np.concatenate([shift, *(target.shift for target in targets)]),
        np.concatenate([exponent, *(target.exponent for target in targets)]),
        0 if block.weights is None else compute_weight_exponent(block.weights.max()),
    )


class Targets(NamedTuple):
    """The targets and weights of the active rows, under a ColumnTransform."""

    values: Float64Array
    weights: Float64Array

    @classmethod
    def from_block(cls, block: RowBlock, transform: ColumnTransform) -> Targets:
        ends = np.cumsum([y.shape[1] for y in block.y])
        shifts = np.split(transform.shift[transform.terms.n_variables :], ends[:-1])
        values = np.hstack(list(map(subtract_shift, block.y, shifts, strict=True)))
        weights = np.ones(len(values)) if block.weights is None else block.weights.astype(float)
        exponent, weight_exponent = transform.target_exponent, transform.weight_exponent
        return cls(
            np.ldexp(values, -exponent) if exponent.any() else values,
            np.ldexp(weights, -weight_exponent) if weight_exponent else weights,
        )

    def compute_mean(self) -> Float64Array:
        origin = self.values[self.weights.argmax()]  # so that a constant keeps its exact value
        return np.asarray(origin + self._sum_rows(self.values - origin) / self.weights.sum())

    def compute_total_squares(self, centered: bool) -> Float64Array:
        """Return Σ w y² about the mean if `centered`, or else about zero."""
        return self._sum_rows((self.values - self.compute_mean() * centered) ** 2)

    def _sum_rows(self, rows: Float64Array) -> Float64Array:
        return np.asarray(np.einsum("i,ij->j", self.weights, rows))
