"""Double-double arithmetic on floats or vectors. A number is a pair (hi, lo)."""

from typing import Any

from gramfit.core.row_block import HIGH_BITS, LOW_BITS
from gramfit.kernels.numba.jit import inline_function
from gramfit.kernels.numba.simd import (
    convert_masked_bits,
    fma,
    negate,
    select_if_less,
    select_if_zero,
)

INTEGER_TYPES = {"f": 0, "i": 1, "u": 2}  # by dtype.kind


@inline_function
def add_exactly(a: Any, b: Any) -> Any:
    """Return a + b and its rounding error (Knuth's TwoSum)."""
    total = a + b
    b_rounded = total - a
    return total, (a - (total - b_rounded)) + (b - b_rounded)


@inline_function
def multiply_pairs(a: Any, a_lo: Any, b: Any, b_lo: Any) -> Any:
    """Return an unnormalized product: lo may reach a few ulps of hi."""
    hi = a * b
    return hi, fma(a_lo, b, fma(a, b_lo, fma(a, b, negate(hi))))


@inline_function
def divide_pairs(a: Any, a_lo: Any, b: Any, b_lo: Any) -> Any:
    first = a / b
    return add_exactly(first, (fma(negate(first), b, a) + a_lo - first * b_lo) / b)


@inline_function
def compute_sqrt_error(root: Any, a: Any, a_lo: Any) -> Any:
    """Return sqrt(a + a_lo) - root, where root is the float64 square root of a."""
    return select_if_zero(root, 0.0, (fma(negate(root), root, a) + a_lo) / (root + root))


@inline_function
def split_integer(bits: Any, integer_type: int) -> Any:
    """Convert lanes that hold the `bits` of an int64 or a uint64, without rounding."""
    hi = convert_masked_bits(bits, HIGH_BITS)
    hi = hi + select_if_less(hi, 0.0, 2.0**64 if integer_type == 2 else 0.0, 0.0)
    return add_exactly(hi, convert_masked_bits(bits, LOW_BITS))
