"""SIMD vectors for kernels: explicit vectorization that keeps the order of every rounding.

A vector is a few registers of LANES float64 values. The operators and element-wise functions
broadcast a float to all lanes, and one register to all registers. `a < b` is 1 where it holds and 0
elsewhere. Counts must be compile-time constants.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from gramfit.core.types import Float64Array
from gramfit.kernels.numba.jit import inline_function

_FEATURES = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
LANES = 8 if "+avx512f" in _FEATURES else 4
UNROLL = 4  # columns that kernels process at once, and registers in a strip
STRIP = UNROLL * LANES

_DOUBLE, _INT32, _INT64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)
_CACHE_LINE = 64
simd_intrinsic: Any = intrinsic(prefer_literal=True)


class Vector(types.Type):
    def __init__(self, count: int, lanes: int = LANES) -> None:
        self.count, self.lanes = count, lanes
        super().__init__(f"Vector({count}, {lanes})")


class Pointer(types.CPointer):
    """A pointer to float64 values that supports indexing and `pointer + n`."""


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Vector) -> None:
        registers = ir.ArrayType(ir.VectorType(_DOUBLE, value_type.lanes), value_type.count)
        super().__init__(manager, value_type, registers)


register_model(Pointer)(models.PointerModel)
POINTER = Pointer(types.float64)


def allocate_aligned(*shape: int) -> Float64Array:
    """Return zeros aligned to a cache line, where vectors load at twice the speed."""
    size = int(np.multiply.reduce(shape))
    values = np.zeros(size + _CACHE_LINE // 8)
    skip = -values.ctypes.data % _CACHE_LINE // 8
    return values[skip : skip + size].reshape(shape)


def _call_intrinsic(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_INT32, len(lanes))(list(lanes)))


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _INT32(0))
    return _shuffle(builder, first, first, [0] * lanes)


def _unpack_registers(builder: Any, vector: Any) -> list[Any]:
    return list(cgutils.unpack_tuple(builder, vector, vector.type.count))


def make_elementwise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function from argument types to the signature and code of `emit(builder, ...)`."""

    def resolve_types(*value_types: Any) -> Any:
        vectors = [value_type for value_type in value_types if isinstance(value_type, Vector)]
        result = max(vectors, key=lambda value_type: value_type.count) if vectors else types.float64

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            if not isinstance(result, Vector):
                return emit(builder, *values)
            operands = [
                _unpack_registers(builder, value) * (result.count // value_type.count)
                if isinstance(value_type, Vector)
                else [_splat(builder, value, result.lanes)] * result.count
                for value_type, value in zip(signature.args, values, strict=True)
            ]
            operand_tuples = zip(*operands, strict=True)
            return cgutils.pack_array(
                builder, [emit(builder, *registers) for registers in operand_tuples]
            )

        return result(
            *(value_type if value_type in vectors else types.float64 for value_type in value_types)
        ), generate

    return resolve_types


def _make_llvm_intrinsic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *values: Any) -> Any:
        value_type = values[0].type
        suffix = f"v{value_type.count}f64" if isinstance(value_type, ir.VectorType) else "f64"
        return _call_intrinsic(builder, f"llvm.{name}.{suffix}", value_type, *values)

    return make_elementwise(emit)


def _define_operator(function: Any, emit: Callable[..., Any]) -> None:
    resolve_types = make_elementwise(emit)

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, value_types: Any, _: Any) -> Any:
            if function is operator.add and isinstance(value_types[0], Pointer):
                return POINTER(POINTER, types.intp)
            return (
                resolve_types(*value_types)[0]
                if any(isinstance(value_type, Vector) for value_type in value_types)
                else None
            )

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return resolve_types(*signature.args)[1](context, builder, signature, values)

    for value_types in ((Vector, Vector), (Vector, types.Float), (types.Float, Vector)):
        lower_builtin(function, *value_types)(generate)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
_define_operator(operator.lt, lambda b, x, y: b.uitofp(b.fcmp_ordered("<", x, y), x.type))


@lower_builtin(operator.add, Pointer, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@simd_intrinsic
def negate(_: Any, a: Any) -> Any:
    return make_elementwise(ir.IRBuilder.fneg)(a)


@simd_intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c with one rounding."""
    return _make_llvm_intrinsic("fma")(a, b, c)


@simd_intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused only where the processor can: an emulated fma is very slow."""
    return _make_llvm_intrinsic("fmuladd")(a, b, c)


@simd_intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _make_llvm_intrinsic("sqrt")(a)


@simd_intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    return _make_llvm_intrinsic("minnum")(a, b)


@simd_intrinsic
def select_if_zero(_: Any, test: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, test: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", test, test.type(None)), then, otherwise)

    return make_elementwise(emit)(test, then, otherwise)


@simd_intrinsic
def select_if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`otherwise` also where a or b is NaN."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return make_elementwise(emit)(a, b, then, otherwise)


@simd_intrinsic
def convert_masked_bits(_: Any, bits: Any, mask: Any) -> Any:
    """For lanes that hold the bits of an int64: `lane & mask` as a float."""

    def emit(builder: Any, register: Any) -> Any:
        integers = ir.VectorType(_INT64, register.type.count)
        masked = builder.and_(builder.bitcast(register, integers), integers(mask.literal_value))
        return builder.sitofp(masked, register.type)

    return _make_permutation(bits, bits, lambda b, registers: [emit(b, r) for r in registers], mask)


@simd_intrinsic
def get_pointer(_: Any, array: Any) -> Any:
    """Return the data pointer of `array`, which must be a kernel argument, or numba may free it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return POINTER(array), generate


@simd_intrinsic
def zeros(_: Any, count: Any) -> Any:
    result = Vector(count.literal_value)
    return result(count), lambda context, *_: context.get_constant_null(result)


def _get_addresses(builder: Any, start: Any, stride: Any, value_type: Vector) -> list[Any]:
    register = ir.VectorType(_DOUBLE, value_type.lanes).as_pointer()
    offsets = (builder.mul(stride, stride.type(position)) for position in range(value_type.count))
    return [builder.bitcast(builder.gep(start, [offset]), register) for offset in offsets]


@simd_intrinsic
def load(_: Any, start: Any, stride: Any, count: Any, lanes: Any) -> Any:
    """`count` registers of `lanes` values, from `stride` values apart."""
    result = Vector(count.literal_value, lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addresses = _get_addresses(builder, values[0], values[1], result)
        return cgutils.pack_array(
            builder, [builder.load(item_address, align=8) for item_address in addresses]
        )

    return result(POINTER, types.intp, count, lanes), generate


@inline_function
def load_register(start: Any) -> Any:
    return load(start, 0, 1, LANES)


@inline_function
def load_strip(start: Any) -> Any:
    return load(start, LANES, UNROLL, LANES)


@simd_intrinsic
def store(_: Any, start: Any, stride: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        addresses = _get_addresses(builder, values[0], values[1], vector)
        for item_address, register in zip(
            addresses, _unpack_registers(builder, values[2]), strict=True
        ):
            builder.store(register, item_address, align=8)

    return types.void(POINTER, types.intp, vector), generate


@simd_intrinsic
def read_masked(_: Any, address: Any, step: Any, count: Any, lane_count: Any, size: Any) -> Any:
    """Load `lane_count` lanes of `count` registers that are `step` bytes apart.

    A `size` of 4 converts from float32, and 8 copies the bits.
    """
    result = Vector(count.literal_value)
    stored = ir.VectorType(_DOUBLE if size.literal_value == 8 else ir.FloatType(), LANES)
    name = f"llvm.masked.load.v{LANES}f{8 * size.literal_value}.p0"

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = ir.VectorType(_INT64, LANES)(list(range(LANES)))
        mask = builder.icmp_signed("<", lanes, _splat(builder, values[3], LANES))
        registers = []
        for position in range(result.count):
            item_address = builder.add(values[0], builder.mul(values[1], _INT64(position)))
            item_address = builder.inttoptr(item_address, stored.as_pointer())
            register = _call_intrinsic(
                builder, name, stored, item_address, _INT32(4), mask, stored(None)
            )
            registers.append(builder.fpext(register, ir.VectorType(_DOUBLE, LANES)))
        return cgutils.pack_array(builder, registers)

    return result(types.int64, types.int64, count, types.int64, size), generate


@simd_intrinsic
def _read_scalar(_: Any, address: Any, size: Any) -> Any:
    stored = _DOUBLE if size.literal_value == 8 else ir.FloatType()

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = builder.load(builder.inttoptr(values[0], stored.as_pointer()))
        return builder.fpext(value, _DOUBLE)

    return types.float64(types.int64, size), generate


@inline_function
def read_scalar(address: int, size: int) -> float:
    """Load a float32 if `size` is 4, and the bits of a float64 if it is 8."""
    return _read_scalar(address, 8) if size == 8 else _read_scalar(address, 4)


@simd_intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Prefetch `address`, which need not be valid."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        item_address = builder.inttoptr(values[0], cgutils.voidptr_t)
        _call_intrinsic(
            builder, "llvm.prefetch.p0", ir.VoidType(), item_address, *map(_INT32, (0, 3, 1))
        )

    return types.void(types.int64), generate


def _make_permutation(
    result: Vector, vector: Vector, emit: Callable[..., Any], *constants: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.pack_array(builder, emit(builder, _unpack_registers(builder, values[0])))

    return result(vector, *constants), generate


@simd_intrinsic
def repeat(_: Any, vector: Any, times: Any) -> Any:
    """Each register `times` times in a row: `a * repeat(b, len(a))` is an outer product."""
    count = times.literal_value
    result = Vector(vector.count * count, vector.lanes)
    return _make_permutation(
        result, vector, lambda _, rs: [r for r in rs for _ in range(count)], times
    )


@simd_intrinsic
def sum_registers(_: Any, vector: Any) -> Any:
    """The registers added lane by lane."""
    return _make_permutation(Vector(1), vector, lambda builder, rs: [reduce(builder.fadd, rs)])


def _interleave(builder: Any, a: Any, b: Any, span: int) -> tuple[Any, Any]:
    """Interleave spans of `span` lanes of a and b. Return the even spans and the odd spans."""
    even = [lane + (LANES - span if lane & span else 0) for lane in range(LANES)]
    return _shuffle(builder, a, b, even), _shuffle(builder, a, b, [lane + span for lane in even])


_INTERLEAVE_WIDTHS = [1 << level for level in range(LANES.bit_length() - 1)]


@simd_intrinsic
def transpose(_: Any, square: Any) -> Any:
    def emit(builder: Any, rows: list[Any]) -> list[Any]:
        for span in _INTERLEAVE_WIDTHS:
            for i in (i for i in range(LANES) if not i & span):
                rows[i], rows[i + span] = _interleave(builder, rows[i], rows[i + span], span)
        return rows

    return _make_permutation(square, square, emit)


@simd_intrinsic
def sum_lanes(_: Any, vector: Any, lanes: Any) -> Any:
    """The sum of each register, in order, as a vector with `lanes` of them to a register."""
    width = lanes.literal_value

    def emit(builder: Any, sums: list[Any]) -> list[Any]:
        for span in _INTERLEAVE_WIDTHS:
            pairs = zip(sums[::2], sums[1::2] or sums, strict=True)
            sums = [builder.fadd(*_interleave(builder, a, b, span)) for a, b in pairs]
        starts = (divmod(first, LANES) for first in range(0, vector.count, width))
        return [
            _shuffle(builder, sums[i], sums[i], range(position, position + width))
            for i, position in starts
        ]

    return _make_permutation(Vector(vector.count // width, width), vector, emit, lanes)


@simd_intrinsic
def broadcast(_: Any, start: Any, stride: Any, count: Any) -> Any:
    """Load `count` values that are `stride` apart, each into all lanes of one register."""
    result = Vector(count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        addresses = (
            builder.gep(values[0], [builder.mul(values[1], _INT64(i))]) for i in range(result.count)
        )
        return cgutils.pack_array(
            builder, [_splat(builder, builder.load(p), LANES) for p in addresses]
        )

    return result(POINTER, types.intp, count), generate
