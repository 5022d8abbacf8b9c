"""Centered moments, as arrays whose last axes index the fits."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gramfit.core.double_double import DoubleDouble
from gramfit.core.types import BoolArray, Float64Array, Int64Array, RealArray
from gramfit.kernels.batched_protocol import BatchedOptions


@cache
def get_triangle_indices(size: int) -> tuple[Int64Array, Int64Array]:
    """The row and the column of each entry of an upper triangle."""
    rows, columns = np.triu_indices(size)
    return rows, columns


def scale_number(a: RealArray, power_of_two: Any) -> RealArray:
    if isinstance(a, DoubleDouble):
        return DoubleDouble(a.hi * power_of_two, a.lo * power_of_two)
    return a * power_of_two


def select_number(condition: BoolArray, a: RealArray, b: RealArray) -> RealArray:
    if isinstance(a, DoubleDouble):
        return DoubleDouble(np.where(condition, a.hi, b.hi), np.where(condition, a.lo, b.lo))
    return np.where(condition, a, b)


class CenteredMoments(NamedTuple):
    count: Float64Array  # type: ignore[assignment]  # hides tuple.count
    max_weight: Float64Array
    shift: Float64Array  # for each column; the mean is shift + offset
    scale: Float64Array  # the divisor of each column, then of the weights; empty in float64
    weight: RealArray
    offset: RealArray
    products: RealArray  # the upper triangle, row by row

    @classmethod
    def unpack(cls, moments: Float64Array, options: BatchedOptions) -> CenteredMoments:
        fields, width = np.moveaxis(moments, -1, 0), len(options.squared_storage_error) + 1
        scales_end = 2 + width + (width + 1) * options.is_double_double
        sums: RealArray = fields[scales_end:]
        if options.is_double_double:
            sums = DoubleDouble(*np.split(sums, 2))
        shift, scale = fields[2 : 2 + width], fields[2 + width : scales_end]
        return cls(
            fields[0], fields[1], shift, scale, sums[0], sums[1 : 1 + width], sums[1 + width :]
        )

    def pack(self) -> Float64Array:
        sums = [self.weight[None], self.offset, self.products]
        if isinstance(self.weight, DoubleDouble):
            sums = [part.hi for part in sums] + [part.lo for part in sums]
        fields = [self.count[None], self.max_weight[None], self.shift, self.scale, *sums]
        return np.moveaxis(np.concatenate(fields), 0, -1)

    def apply_decay(self, factor: Float64Array) -> CenteredMoments:
        """Multiply the weight of every row by `factor`."""
        return self._replace(
            max_weight=self.max_weight * factor,
            weight=self.weight * factor,
            products=self.products * factor,
        )

    def exclude_columns(self, is_excluded: BoolArray) -> CenteredMoments:
        """Replace columns by unit vectors orthogonal to all others, each in a row of its own."""
        i, j = get_triangle_indices(len(is_excluded))
        products = self.products.copy()
        products[is_excluded[i] | is_excluded[j]] = 0.0
        products[is_excluded[i] & (i == j)[:, None]] = 1.0
        return self._replace(
            count=self.count + is_excluded.sum(axis=0),
            shift=np.where(is_excluded, 0.0, self.shift),
            offset=scale_number(self.offset, ~is_excluded),
            products=products,
        )

    def rescale(self, scale: Float64Array) -> CenteredMoments:
        ratio, weight_ratio = self.scale[:-1] / scale[:-1], self.scale[-1] / scale[-1]
        i, j = get_triangle_indices(len(ratio))
        return CenteredMoments(
            self.count,
            self.max_weight * weight_ratio,
            self.shift * ratio,
            scale,
            scale_number(self.weight, weight_ratio),
            scale_number(self.offset, ratio),
            scale_number(self.products, (ratio * weight_ratio)[i] * ratio[j]),
        )
