"""Precision-generic numbers, for code that is written once and compiled for both precisions.

A number is a vector with one fit per lane, or a DoubleDouble of two vectors. The type of a
`prototype` value selects which.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import types
from numba.extending import models, overload, register_model

from gramfit.kernels.numba.double_double import add_exactly, divide_pairs, multiply_pairs
from gramfit.kernels.numba.jit import inline_function
from gramfit.kernels.numba.simd import (
    LANES,
    POINTER,
    load_register,
    make_elementwise,
    minimum,
    multiply_add,
    negate,
    select_if_less,
    simd_intrinsic,
    store,
    zeros,
)

_EVEN_EXPONENT, _ODD_EXPONENT = 0x7FE << 52, 1 << 52
_INLINED: Any = {"forceinline": True, "error_model": "numpy"}


class DoubleDouble(NamedTuple):
    hi: Any
    lo: Any


class NumberArray(types.Type):
    """A pointer to numbers of one precision, which supports indexing."""

    dtype = types.float64

    def __init__(self, is_double_double: bool) -> None:
        self.is_double_double = is_double_double
        super().__init__(f"NumberArray({is_double_double})")


register_model(NumberArray)(models.PointerModel)


def _is_double_double_type(prototype: Any) -> bool:
    return getattr(prototype, "instance_class", None) is DoubleDouble


def _overload_by_precision(float64: Callable[..., Any], double_double: Callable[..., Any]) -> Any:
    """Return a function that dispatches on whether its first argument is a DoubleDouble."""

    def function(*_: Any) -> None:
        raise TypeError("only kernels can call this")

    @overload(function, jit_options=_INLINED, strict=False)
    def select_implementation(*argument_types: Any) -> Any:
        return double_double if _is_double_double_type(argument_types[0]) else float64

    return function


def _overload_operator(function: Any, double_double: Callable[..., Any]) -> None:
    overload(function, jit_options=_INLINED)(
        lambda a, b: (
            double_double if _is_double_double_type(a) and _is_double_double_type(b) else None
        )
    )


@simd_intrinsic
def _round_to_power_of_four(_: Any, a: Any) -> Any:
    def emit(builder: Any, register: Any) -> Any:
        integers = ir.VectorType(ir.IntType(64), register.type.count)
        bits = builder.and_(builder.bitcast(register, integers), integers(_EVEN_EXPONENT))
        return builder.bitcast(builder.or_(bits, integers(_ODD_EXPONENT)), register.type)

    return make_elementwise(emit)(a)


@inline_function
def compute_scale(a: Any) -> Any:
    """A power of four within a factor of four of the magnitude, from 2**-1022 to 2**1022."""
    return minimum(_round_to_power_of_four(a), 2.0**1022)


@inline_function
def maximum(a: Any, b: Any) -> Any:
    return select_if_less(b, a, a, b)


@inline_function
def _normalize(hi: Any, lo: Any) -> DoubleDouble:
    total = hi + lo
    return DoubleDouble(total, lo - (total - hi))


@inline_function
def _add(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    hi, lo = add_exactly(a.hi, b.hi)
    return _normalize(hi, lo + (a.lo + b.lo))


_overload_operator(operator.add, lambda a, b: _add(a, b))
_overload_operator(operator.sub, lambda a, b: _add(a, negate_number(b)))
_overload_operator(operator.mul, lambda a, b: _normalize(*multiply_pairs(a.hi, a.lo, b.hi, b.lo)))
_overload_operator(
    operator.truediv, lambda a, b: DoubleDouble(*divide_pairs(a.hi, a.lo, b.hi, b.lo))
)

is_double_double = _overload_by_precision(lambda prototype: False, lambda prototype: True)
to_float64 = _overload_by_precision(lambda a: a, lambda a: a.hi)
negate_number: Any = _overload_by_precision(
    lambda a: negate(a), lambda a: DoubleDouble(negate(a.hi), negate(a.lo))
)
# Float64 moments are not scaled, so their factors are all 1.
scale_number = _overload_by_precision(
    lambda a, power: a, lambda a, power: DoubleDouble(a.hi * power, a.lo * power)
)
make_number = _overload_by_precision(
    lambda prototype, a: zeros(1) + a, lambda prototype, a: DoubleDouble(zeros(1) + a, zeros(1))
)
subtract = _overload_by_precision(
    lambda prototype, a, b: a - b, lambda prototype, a, b: DoubleDouble(*add_exactly(a, negate(b)))
)
add_product = _overload_by_precision(
    lambda c, a, b: multiply_add(a, b, c), lambda c, a, b: c + a * b
)
# `then` where a < b, and `otherwise` elsewhere.
select_number = _overload_by_precision(
    lambda then, otherwise, a, b: select_if_less(a, b, then, otherwise),
    lambda then, otherwise, a, b: DoubleDouble(
        select_if_less(a, b, then.hi, otherwise.hi), select_if_less(a, b, then.lo, otherwise.lo)
    ),
)


@simd_intrinsic
def view_array(_: Any, pointer: Any, prototype: Any) -> Any:
    """Return `pointer` as an array of numbers of the precision of `prototype`."""
    return NumberArray(_is_double_double_type(prototype))(pointer, prototype), _emit_cast


@simd_intrinsic
def get_data(_: Any, array: Any) -> Any:
    """Return the float64 pointer of a NumberArray."""
    return POINTER(array), _emit_cast


def _emit_cast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return values[0]


@overload(operator.getitem, jit_options=_INLINED, strict=False)
def _overload_getitem(array: Any, index: Any) -> Any:
    def load_pair(array: Any, index: int) -> Any:
        pair = _view_pair(array, index)
        return DoubleDouble(pair[0], pair[1])

    if not isinstance(array, NumberArray):
        return None
    if not array.is_double_double:
        return lambda array, index: load_register(get_data(array) + index * LANES)
    return load_pair


@overload(operator.setitem, jit_options=_INLINED, strict=False)
def _overload_setitem(array: Any, index: Any, value: Any) -> Any:
    def store_pair(array: Any, index: int, value: Any) -> None:
        pair = _view_pair(array, index)
        pair[0], pair[1] = value

    if not isinstance(array, NumberArray):
        return None
    if not array.is_double_double:
        return lambda array, index, value: store(get_data(array) + index * LANES, 0, value)
    return store_pair


@inline_function
def _view_pair(array: Any, index: int) -> Any:
    return view_array(get_data(array) + 2 * index * LANES, 0.0)


@inline_function
def advance(array: Any, count: int, prototype: Any) -> Any:
    """Return the array of `prototype` that starts `count` numbers into `array`."""
    stride = 2 * LANES if is_double_double(array[0]) else LANES
    return view_array(get_data(array) + count * stride, prototype)


@inline_function
def replace_zero(a: Any) -> Any:
    """Replace values that are not positive by 1, for a divisor whose dividend is then 0."""
    return select_number(a, make_number(a, 1.0), 0.0, to_float64(a))
