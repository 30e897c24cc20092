"""This module teaches Numba the pointers, vectors and primitives of `language`, in generic LLVM IR."""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from kimi_launch.kernels.common.jit import language
from kimi_launch.kernels.common.jit.language import WIDE
from kimi_launch.kernels.common.jit.target import HAS_AVX512, LANES

I1, I8, I16, I32, I64, F32 = *(ir.IntType(bits) for bits in (1, 8, 16, 32, 64)), ir.FloatType()
ADDRESS = I8.as_pointer()
POINTER = ir.LiteralStructType([ADDRESS, I64])  # with its stride, in elements
ELEMENTS = {"float32": F32, "bfloat16": I16, "int32": I32, "int64": I64, "uint8": I8}
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "int32": 4, "int64": 8, "uint8": 1}

_FUSED = ("contract",)  # a product and a sum may become one FMA; NaN and infinity keep their meaning
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first is exact when multiplied by an exponent


class PointerType(types.Type):  # type: ignore[misc]
    """This is Numba's type for a `language.Pointer`."""

    def __init__(self, dtype: str) -> None:
        self.element = dtype
        super().__init__(f"pointer_to_{dtype}")


class VectorType(types.Type):  # type: ignore[misc]
    """This is Numba's type for a `language.Vector`."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"vector_of_{lanes}")


register_model(PointerType)(lambda manager, kind: models.PrimitiveModel(manager, kind, POINTER))
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, ir.VectorType(F32, kind.lanes)))


class Place(NamedTuple):
    """A place is a pointer while code is being generated."""

    builder: ir.IRBuilder
    dtype: str
    address: ir.Value
    stride: ir.Value

    def plus(self, elements: ir.Value | int) -> "Place":
        offset = self.builder.mul(I64(elements) if isinstance(elements, int) else elements, I64(ITEM_BYTES[self.dtype]))
        return self._replace(address=self.builder.gep(self.address, [offset], source_etype=I8))

    def row(self, index: ir.Value) -> "Place":
        return self.plus(self.builder.mul(index, self.stride))

    def to(self, kind: ir.Type) -> ir.Value:
        return self.builder.bitcast(self.address, kind.as_pointer())

    def read(self, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.to(kind), align=1, typ=kind)

    def write(self, value: ir.Value) -> None:
        self.builder.store(value, self.to(value.type), align=1)


def primitive(function: Any, result: Any, *first_kinds: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers the decorated function as the code generator of a primitive, or of an operator on `first_kinds`.

    It gets the builder and the arguments: a `Place` for a pointer, and a number as int64 or FP32. `result` is Numba's
    type of what it returns, or a function of the arguments' types.
    """

    def typer(*kinds: types.Type) -> types.Type | None:
        if not all(map(isinstance, kinds, first_kinds)):
            return None
        return result if isinstance(result, types.Type) else result(*kinds)

    typer.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]

    def register(generate: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
            arguments = (_argument(context, builder, *each) for each in zip(signature.args, values, strict=True))
            made = generate(builder, *arguments)
            if isinstance(made, Place):
                return builder.insert_value(builder.insert_value(POINTER(None), made.address, 0), made.stride, 1)
            return context.get_dummy_value() if signature.return_type == types.none else made

        type_callable(function)(lambda _: typer)
        lower_builtin(function, *first_kinds, types.VarArg(types.Any))(lower)
        return generate

    return register


def _argument(context: Any, builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> Place | ir.Value:
    if isinstance(kind, PointerType):
        return Place(builder, kind.element, builder.extract_value(value, 0), builder.extract_value(value, 1))
    if isinstance(kind, types.Integer | types.Float):
        return context.cast(builder, value, kind, types.int64 if isinstance(kind, types.Integer) else types.float32)
    return value


def like_first(kind: types.Type, *_: types.Type) -> types.Type:
    return kind


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value, **options: Any) -> ir.Value:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **options)


def constant(element: ir.Type, values: Sequence[float]) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, len(values)), list(values))


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, constant(I32, lanes))


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    if isinstance(value.type, ir.VectorType):
        return value
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def least(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", first, second), first, second)


def _mask(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    count = builder.trunc(least(builder, count, I64(lanes)), I32)
    return builder.icmp_signed("<", constant(I32, range(lanes)), splat(builder, count, lanes))


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def read_some(place: Place, lanes: int, count: ir.Value | None) -> ir.Value:
    """Reads `count` elements as they are, or else all. Only AVX-512 masks its lanes at no cost."""
    builder, kind = place.builder, ir.VectorType(ELEMENTS[place.dtype], lanes)
    if count is None:
        return place.read(kind)

    def masked() -> ir.Value:
        mask = _mask(builder, count, lanes)
        return call(builder, f"llvm.masked.load.{_suffix(kind)}.p0", kind, place.address, I32(1), mask, kind(None))

    if HAS_AVX512:
        return masked()
    result = cgutils.alloca_once(builder, kind)
    with builder.if_else(builder.icmp_signed(">=", count, I64(lanes)), likely=True) as (whole, part):
        with whole:
            builder.store(place.read(kind), result)
        with part:
            builder.store(masked(), result)
    return builder.load(result)


def _write_some(place: Place, values: ir.Value, count: ir.Value) -> None:
    builder, lanes = place.builder, values.type.count
    with builder.if_else(builder.icmp_signed(">=", count, I64(lanes)), likely=True) as (whole, part):
        with whole:
            place.write(values)
        with part:
            name, mask = f"llvm.masked.store.{_suffix(values.type)}.p0", _mask(builder, count, lanes)
            call(builder, name, ir.VoidType(), values, place.address, I32(1), mask)


def widened(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    lanes = values.type.count
    if values.type.element == F32:
        return values
    bits = builder.shl(builder.zext(values, ir.VectorType(I32, lanes)), constant(I32, [16] * lanes))
    return builder.bitcast(bits, ir.VectorType(F32, lanes))


def _rounded(builder: ir.IRBuilder, values: ir.Value, dtype: str) -> ir.Value:
    """Rounds to the nearest BF16, and a tie to the even one, as torch does."""
    lanes = values.type.count
    if dtype == "float32":
        return values
    sixteen, one, half, nan = (constant(I32, [each] * lanes) for each in (16, 1, 0x7FFF, 0x7FC0))
    bits = builder.bitcast(values, sixteen.type)
    nearest = builder.lshr(
        builder.add(builder.add(bits, half), builder.and_(builder.lshr(bits, sixteen), one)), sixteen
    )
    is_nan = builder.fcmp_unordered("uno", values, values)
    return builder.trunc(builder.select(is_nan, nan, nearest), ir.VectorType(I16, lanes))


primitive(operator.add, like_first, PointerType)(lambda _, place, elements: place.plus(elements))
primitive(language.row, like_first)(lambda _, place, index: place.row(index))
primitive(language.with_stride, like_first)(lambda _, place, stride: place._replace(stride=stride))
primitive(language.given, types.boolean)(lambda builder, place: cgutils.is_not_null(builder, place.address))


@primitive(operator.getitem, lambda kind, _: types.float32 if "float" in kind.element else types.int64, PointerType)
def _get(builder: ir.IRBuilder, place: Place, index: ir.Value) -> ir.Value:
    if "float" in place.dtype:
        return builder.extract_element(widened(builder, read_some(place.plus(index), 1, None)), I32(0))
    return builder.sext(place.plus(index).read(ELEMENTS[place.dtype]), I64)


@primitive(operator.setitem, types.none, PointerType)
def _set(builder: ir.IRBuilder, place: Place, index: ir.Value, value: ir.Value) -> None:
    if "float" in place.dtype:
        place.plus(index).write(_rounded(builder, splat(builder, value, 1), place.dtype))
    else:
        place.plus(index).write(builder.trunc(value, ELEMENTS[place.dtype]))


def allocate(builder: ir.IRBuilder, dtype: str, rows: ir.Value, width: ir.Value) -> Place:
    stride = builder.and_(builder.add(width, I64(WIDE - 1)), I64(-WIDE))
    address = builder.alloca(I8, builder.mul(builder.mul(rows, stride), I64(ITEM_BYTES[dtype])))
    address.align = 64
    return Place(builder, dtype, address, stride)


primitive(language.scratch_like, like_first)(lambda builder, like, *shape: allocate(builder, like.dtype, *shape))
primitive(language.scratch, PointerType("float32"))(lambda builder, *shape: allocate(builder, "float32", *shape))

for _load, _full, _lanes in ((language.load, language.full, LANES), (language.load_wide, language.full_wide, WIDE)):
    primitive(_full, VectorType(_lanes))(lambda builder, value, lanes=_lanes: splat(builder, value, lanes))
    primitive(_load, VectorType(_lanes))(
        lambda builder, place, count, lanes=_lanes: widened(builder, read_some(place, lanes, count))
    )


@primitive(language.store, types.none)
def _store(builder: ir.IRBuilder, place: Place, values: ir.Value, count: ir.Value) -> None:
    _write_some(place, _rounded(builder, values, place.dtype), count)


def prefetch(builder: ir.IRBuilder, place: Place, level: int = 1) -> None:
    """Asks for a line in that level of cache. The address need not be valid."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), place.address, I32(0), I32(4 - level), I32(1))


@primitive(language.move, types.boolean)
def _move(builder: ir.IRBuilder, source: Place, target: Place, count: ir.Value) -> ir.Value:
    if source.dtype == target.dtype:
        size = builder.mul(count, I64(ITEM_BYTES[source.dtype]))
        call(builder, "llvm.memmove.p0.p0.i64", ir.VoidType(), target.address, source.address, size, I1(0))
    return I1(source.dtype == target.dtype)


for _operator, _name in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    primitive(getattr(operator, _operator), like_first, VectorType)(
        lambda builder, x, y, name=_name: getattr(builder, name)(x, splat(builder, y, x.type.count), flags=_FUSED)
    )


@primitive(language.first_lanes, like_first)
def _first_lanes(builder: ir.IRBuilder, values: ir.Value, count: ir.Value, fill: ir.Value) -> ir.Value:
    return builder.select(_mask(builder, count, values.type.count), values, splat(builder, fill, values.type.count))


@primitive(language.maximum, like_first)
def _maximum(builder: ir.IRBuilder, values: ir.Value, others: ir.Value) -> ir.Value:
    others = splat(builder, others, values.type.count)
    return builder.select(builder.fcmp_ordered(">", others, values), others, values)


@primitive(language.minimum, like_first)
def _minimum(builder: ir.IRBuilder, values: ir.Value, others: ir.Value) -> ir.Value:
    others = splat(builder, others, values.type.count)
    return builder.select(builder.fcmp_ordered("<", others, values), others, values)


def _reduce(builder: ir.IRBuilder, values: ir.Value, join: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
    while half := values.type.count // 2:
        values = join(*(shuffle(builder, values, values, range(first, first + half)) for first in (0, half)))
    return builder.extract_element(values, I32(0))


primitive(language.total, types.float32)(lambda builder, values: _reduce(builder, values, builder.fadd))
primitive(language.peak, types.float32)(
    lambda builder, values: _reduce(builder, values, lambda x, y: _maximum(builder, x, y))
)


def multiply_add(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, addend: ir.Value) -> ir.Value:
    return builder.fadd(builder.fmul(x, y, flags=_FUSED), addend, flags=_FUSED)


def _exp_parts(builder: ir.IRBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns 2^n and e^r - 1, where x = n ln 2 + r. The first is 0 where n is -127, and infinite at 128."""
    lanes = x.type.count

    def number(value: float, kind: ir.Type = F32) -> ir.Value:
        return constant(kind, [value] * lanes)

    x = _minimum(builder, _maximum(builder, x, number(-88.0)), number(89.0))
    # Beside 1.5 * 2^23 a sum is rounded to an integer, which its lowest bits then hold.
    shifted = multiply_add(builder, x, number(1 / math.log(2)), number(1.5 * 2**23 + 127))
    whole = builder.fsub(shifted, number(1.5 * 2**23 + 127))
    rest = multiply_add(builder, whole, number(-_LN2_LOW), multiply_add(builder, whole, number(-_LN2_HIGH), x))
    series = number(1 / math.factorial(7))
    for power in range(6, 0, -1):
        series = multiply_add(builder, series, rest, number(1 / math.factorial(power)))
    power_of_two = builder.shl(builder.bitcast(shifted, ir.VectorType(I32, lanes)), number(23, I32))
    return builder.bitcast(power_of_two, x.type), builder.fmul(series, rest)


@primitive(language.exp, like_first)
def _exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    scale, growth = _exp_parts(builder, x)
    return builder.fmul(scale, builder.fadd(growth, constant(F32, [1.0] * x.type.count)))


@primitive(language.expm1, like_first)
def _expm1(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    scale, growth = _exp_parts(builder, x)
    return multiply_add(builder, scale, growth, builder.fsub(scale, constant(F32, [1.0] * x.type.count)))


primitive(language.reciprocal, like_first)(lambda builder, x: builder.fdiv(constant(F32, [1.0] * x.type.count), x))
primitive(language.float_bits, types.int64)(lambda builder, value: builder.sext(builder.bitcast(value, I32), I64))
primitive(language.leading_zeros, types.int64)(lambda builder, value: builder.ctlz(value, I1(0)))
