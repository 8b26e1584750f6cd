"""A vector of LANES float32 for kernels to compute with, and access to memory by address.

The width is the same on every CPU and nothing is left to the compiler's choice, so a sum taken
lane by lane has one order of additions.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from tenuto.kernels.cpu import emit
from tenuto.kernels.cpu.emit import F32, I32, I64, ROUNDER, Value, constant, pick, primitive

LANES = 16
_FLOATS = ir.VectorType(F32, LANES)
_INTEGERS = ir.VectorType(I32, LANES)


class _VectorType(types.Type):
    """Numba's type for a vector."""


vector = _VectorType("vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


@lower_cast(types.Number, _VectorType)  # type: ignore[untyped-decorator]
def _spread(context: Any, builder: ir.IRBuilder, kind: Any, _vector: Any, number: Value) -> Value:
    """A number stands for a vector with that number in every lane."""
    single = context.cast(builder, number, kind, types.float32)
    return pick(builder, [0] * LANES, builder.insert_element(_FLOATS(None), single, I32(0)))


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Value) -> Value:
        pairs = zip(values, signature.args, strict=True)
        return getattr(builder, instruction)(*(context.cast(builder, *p, vector) for p in pairs))

    type_callable(function)(
        lambda _: lambda left, right: vector if vector in (left, right) else None
    )
    for operands in ((vector, vector), (vector, types.Number), (types.Number, vector)):
        lower_builtin(function, *operands)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _element(context: Any, builder: ir.IRBuilder, signature: Any, values: Value) -> Value:
    """A pointer to `array[*indices]`, where the arguments start with (array, *indices)."""
    kind, *kinds = signature.args[0]
    array, *indices = cgutils.unpack_tuple(builder, values[0])
    indices = [context.cast(builder, indices[i], kinds[i], types.intp) for i in range(kind.ndim)]
    array = context.make_array(kind)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, kind, array, indices)


def _address(context: Any, builder: ir.IRBuilder, signature: Any, values: Value) -> Value:
    return builder.ptrtoint(_element(context, builder, signature, values), I64)


def _load(context: Any, builder: ir.IRBuilder, signature: Any, values: Value) -> Value:
    return emit.read(builder, _element(context, builder, signature, values), F32, LANES)


def _store(context: Any, builder: ir.IRBuilder, signature: Any, values: Value) -> Value:
    value = cgutils.unpack_tuple(builder, values[0])[-1]
    value = context.cast(builder, value, signature.args[0][-1], vector)
    emit.write(builder, _element(context, builder, signature, values), value)
    return context.get_dummy_value()


address = emit.variadic(types.int64, _address)
"""address(array, *indices): where an element lies."""
load = emit.variadic(vector, _load)
"""load(array, *indices): the vector that starts at an element."""
store = emit.variadic(types.void, _store)
"""store(array, *indices, vector): overwrite the vector that starts at an element."""


@primitive(types.float32(types.int64, types.int64))
def read_number(builder: ir.IRBuilder, address: Value, format: Value) -> Value:
    """The number at an address, in any format."""
    result = cgutils.alloca_once(builder, F32)
    for case in emit.cases(builder, format, emit.FORMATS):
        single = emit.read_floats(builder, address, case, 1)
        builder.store(builder.extract_element(single, I32(0)), result)
    return builder.load(result)


@primitive(types.void(types.int64, types.int64, types.float32))
def write_number(builder: ir.IRBuilder, address: Value, format: Value, number: Value) -> None:
    """Round a number to any format and put it at an address."""
    single = builder.insert_element(ir.VectorType(F32, 1)(None), number, I32(0))
    for case in emit.cases(builder, format, emit.FORMATS):
        emit.write_floats(builder, address, case, single)


@primitive(types.void(types.int64, types.int64, vector))
def write_vector(builder: ir.IRBuilder, address: Value, format: Value, lanes: Value) -> None:
    """The same for LANES numbers side by side."""
    for case in emit.cases(builder, format, emit.FORMATS):
        emit.write_floats(builder, address, case, lanes)


def _array_at(kind: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _signature: Any, values: Value) -> Value:
        start, count = cgutils.unpack_tuple(builder, values[0])
        array, size = context.make_array(kind[::1])(context, builder), I64(kind.bitwidth // 8)
        data = emit.pointer(builder, start, context.get_data_type(kind))
        context.populate_array(
            array, data=data, shape=[count], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return emit.variadic(kind[::1], generate)


floats_at, integers_at = _array_at(types.float32), _array_at(types.int64)
"""(address, count): an array over memory that Python keeps alive."""


def _larger(builder: ir.IRBuilder, left: Value, right: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _fold(builder: ir.IRBuilder, combine: Callable[[Value, Value], Value], lanes: Value) -> Value:
    while (half := lanes.type.count // 2) > 0:
        lanes = combine(
            pick(builder, range(half), lanes), pick(builder, range(half, 2 * half), lanes)
        )
    return builder.extract_element(lanes, I32(0))


maximum = primitive(vector(vector, vector))(_larger)
multiply_add = primitive(vector(vector, vector, vector))(emit.multiply_add)


@primitive(types.float32(vector))
def lane_sum(builder: ir.IRBuilder, lanes: Value) -> Value:
    return _fold(builder, builder.fadd, lanes)


@primitive(types.float32(vector))
def lane_max(builder: ir.IRBuilder, lanes: Value) -> Value:
    return _fold(builder, partial(_larger, builder), lanes)


@primitive(vector(vector))
def spread(_builder: ir.IRBuilder, number: Value) -> Value:
    return number


@primitive(vector(vector))
def magnitude(builder: ir.IRBuilder, lanes: Value) -> Value:
    return emit.call(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, lanes)


@primitive(vector(vector, vector, vector))
def keep_first(builder: ir.IRBuilder, count: Value, lanes: Value, filler: Value) -> Value:
    """The first `count` lanes, and `filler` in the others."""
    kept = builder.fcmp_ordered("<", _FLOATS([float(lane) for lane in range(LANES)]), count)
    return builder.select(kept, lanes, filler)


@primitive(vector(vector))
def exp(builder: ir.IRBuilder, x: Value) -> Value:
    """e**x as 2**n * e**r, with x held within [-60, 87] so that no product turns subnormal."""
    fused, number = partial(emit.multiply_add, builder), partial(constant, x)
    x = _larger(builder, number(-60.0), x)
    x = builder.select(builder.fcmp_ordered("<", number(87.0), x), number(87.0), x)
    rounded = fused(x, number(1 / math.log(2)), number(ROUNDER))
    n = builder.fsub(rounded, number(ROUNDER))
    # ln 2 in two parts, the first short enough for its product to be exact.
    r = fused(n, number(0.693359375 - math.log(2)), fused(n, number(-0.693359375), x))
    series = number(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = fused(series, r, number(1 / math.factorial(power)))
    exponent = builder.shl(builder.bitcast(rounded, _INTEGERS), _INTEGERS([23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(series, _INTEGERS), exponent), _FLOATS)
