"""Double-double arrays: about 32 significant digits from pairs of float64 values."""

from typing import Any

import numpy as np

from gramfit.core.types import Float64Array, RealArray

_SPLITTER = 2.0**27 + 1
_PRODUCTS_PER_STEP = 1 << 14  # keeps the temporaries of `@` in cache


def add_exactly(a: Any, b: Any) -> DoubleDouble:
    """Return a + b with no rounding error (Knuth's TwoSum)."""
    total = a + b
    b_virtual = total - a
    return DoubleDouble(total, (a - (total - b_virtual)) + (b - b_virtual))


def multiply_exactly(a: Any, b: Any) -> DoubleDouble:
    """Return a * b with no rounding error (Dekker's product), for magnitudes below 1e300."""
    product = a * b
    a_high, b_high = _split_high(a), _split_high(b)
    a_low, b_low = a - a_high, b - b_high
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    return DoubleDouble(product, error)


def _split_high(a: Any) -> Any:
    scaled = a * _SPLITTER
    return scaled - (scaled - a)


def _normalize(hi: Any, lo: Any) -> DoubleDouble:
    total = hi + lo
    return DoubleDouble(total, lo - (total - hi))


class DoubleDouble:
    """The unevaluated sum hi + lo, where hi is the sum rounded to float64."""

    __slots__ = ("hi", "lo")
    __array_ufunc__ = None  # makes `array + DoubleDouble` call __radd__

    def __init__(self, hi: Any, lo: Any) -> None:
        self.hi = hi
        self.lo = lo

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.hi)

    @property
    def T(self) -> DoubleDouble:
        return DoubleDouble(self.hi.T, self.lo.T)

    def copy(self) -> DoubleDouble:
        return DoubleDouble(self.hi.copy(), self.lo.copy())

    def reshape(self, shape: tuple[int, ...]) -> DoubleDouble:
        return DoubleDouble(self.hi.reshape(shape), self.lo.reshape(shape))

    def __len__(self) -> int:
        return len(self.hi)

    def __getitem__(self, index: Any) -> DoubleDouble:
        return DoubleDouble(self.hi[index], self.lo[index])

    def __setitem__(self, index: Any, value: RealArray) -> None:
        value = to_double_double(value)
        self.hi[index], self.lo[index] = value.hi, value.lo

    def __neg__(self) -> DoubleDouble:
        return DoubleDouble(-self.hi, -self.lo)

    def __add__(self, other: RealArray) -> DoubleDouble:
        if isinstance(other, DoubleDouble):
            total = add_exactly(self.hi, other.hi)
            return _normalize(total.hi, total.lo + (self.lo + other.lo))
        total = add_exactly(self.hi, other)
        return _normalize(total.hi, total.lo + self.lo)

    __radd__ = __add__

    def __sub__(self, other: RealArray) -> DoubleDouble:
        return self + -other

    def __rsub__(self, other: RealArray) -> DoubleDouble:
        return -self + other

    def __mul__(self, other: RealArray) -> DoubleDouble:
        product = multiply_exactly(self.hi, to_float64(other))
        low = self.lo * to_float64(other)
        if isinstance(other, DoubleDouble):
            low = low + self.hi * other.lo
        return _normalize(product.hi, product.lo + low)

    __rmul__ = __mul__

    def __truediv__(self, other: RealArray) -> DoubleDouble:
        first = self.hi / to_float64(other)
        return _normalize(first, (self - to_double_double(other) * first).hi / to_float64(other))

    def __matmul__(self, other: RealArray) -> DoubleDouble:
        """Return the product of two matrices, accurate entry by entry."""
        total = to_double_double(np.zeros((len(self), other.shape[1])))
        step = max(1, _PRODUCTS_PER_STEP // max(1, total.hi.size))
        for start in range(0, len(other), step):
            inner = slice(start, start + step)
            total = total + (self.T[inner, :, None] * other[inner, None, :]).sum(0)
        return total

    def sum(self, axis: int) -> DoubleDouble:
        """Sum pairwise along an axis that is not empty."""
        terms = DoubleDouble(np.moveaxis(self.hi, axis, 0), np.moveaxis(self.lo, axis, 0))
        while len(terms) > 1:
            half = len(terms) // 2
            folded = terms[:half] + terms[half : 2 * half]
            if len(terms) % 2:
                folded[0] = folded[0] + terms[-1]
            terms = folded
        return terms[0]


def to_float64(a: RealArray) -> Any:
    """Round `a` to the nearest float64 values."""
    return a.hi if isinstance(a, DoubleDouble) else a


def to_double_double(a: RealArray) -> DoubleDouble:
    """Return `a` as a DoubleDouble, which may share its memory."""
    return a if isinstance(a, DoubleDouble) else DoubleDouble(a, np.zeros(np.shape(a)))


def match_precision(reference: RealArray, a: RealArray) -> RealArray:
    """Return `a` in the precision of `reference`."""
    return to_double_double(a) if isinstance(reference, DoubleDouble) else to_float64(a)


def ldexp(a: RealArray, exponent: Any) -> RealArray:
    """Return a * 2**exponent, as `np.ldexp` does."""
    if isinstance(a, DoubleDouble):
        return DoubleDouble(np.ldexp(a.hi, exponent), np.ldexp(a.lo, exponent))
    return np.ldexp(a, exponent)


def sqrt(a: RealArray) -> RealArray:
    root = np.sqrt(to_float64(a))
    if not isinstance(a, DoubleDouble):
        return root
    return _normalize(root, (a - multiply_exactly(root, root)).hi / (2 * root + (root == 0)))


def multiply_split(left: DoubleDouble, right: DoubleDouble) -> DoubleDouble:
    """Return left @ right by Ozaki's splitting: the leading bits multiply without rounding."""
    exponent = np.frexp(np.abs(left.hi).max(axis=0, initial=0.0))[1]
    left, right = ldexp(left, -exponent), ldexp(right, exponent[:, None])
    bits = (52 - len(right).bit_length()) // 2
    left_high, right_high = round_to_bits(left.hi, bits, 1), round_to_bits(right.hi, bits, 0)
    remainder = ((left.hi - left_high) + left.lo) @ right.hi
    return add_exactly(
        left_high @ right_high, remainder + left_high @ to_float64(right - right_high)
    )


def round_to_bits(values: Float64Array, bits: int, axis: int | None) -> Float64Array:
    """Round `values` to a grid that is `bits` below their largest magnitude along `axis`."""
    maximum = np.abs(values).max(axis=axis, keepdims=True, initial=0.0)
    offset = np.ldexp(1.5, np.frexp(maximum)[1] + 52 - bits)
    return np.asarray((values + offset) - offset)
