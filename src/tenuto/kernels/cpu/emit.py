"""Helpers for writing LLVM IR, and the number formats that it reads and writes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tenuto.kernels.cpu.compiler import FEATURES, HAS_FLOAT16, HAS_FMA, REGISTER

FORMATS = FLOAT32, FLOAT16, BFLOAT16 = range(3)

ROUNDER = 1.5 * 2**23
"""Adding this leaves a float32 no bits for a fraction, and its whole part in the lowest bits."""

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
Value = Any


def primitive(signature: Any) -> Callable[[Callable[..., Value]], Any]:
    """Turn `emit(builder, *values)` into a function of that signature for kernels to call."""

    def define(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, given: Any, values: Value) -> Value:
            pairs = zip(cgutils.unpack_tuple(builder, values[0]), given.args[0], strict=True)
            arguments = [
                context.cast(builder, value, actual, wanted)
                for (value, actual), wanted in zip(pairs, signature.args, strict=True)
            ]
            result = emit(builder, *arguments)
            return context.get_dummy_value() if result is None else result

        return variadic(signature.return_type, generate)

    return define


def variadic(result: Any, generate: Callable[..., Value]) -> Any:
    """An intrinsic whose code generator gets all the arguments as one tuple."""
    return intrinsic(lambda _, *given: (result(types.StarArgTuple.from_types(given)), generate))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def cases(builder: ir.IRBuilder, value: Value, options: Iterable[int]) -> Iterator[int]:
    """A switch: what the caller emits for an option runs when `value` equals that option."""
    end = builder.append_basic_block()
    switch = builder.switch(value, end)
    for option in options:
        block = builder.append_basic_block()
        switch.add_case(value.type(option), block)
        builder.position_at_end(block)
        yield option
        builder.branch(end)
    builder.position_at_end(end)


def pointer(builder: ir.IRBuilder, address: Value, kind: ir.Type) -> Value:
    convert = builder.inttoptr if address.type == I64 else builder.bitcast
    return convert(address, kind.as_pointer())


def read(builder: ir.IRBuilder, address: Value, element: ir.Type, count: int) -> Value:
    return builder.load(pointer(builder, address, ir.VectorType(element, count)), align=1)


def write(builder: ir.IRBuilder, address: Value, value: Value) -> None:
    builder.store(value, pointer(builder, address, value.type), align=1)


def prefetch(builder: ir.IRBuilder, address: Value) -> None:
    read_access, every_level, data = I32(0), I32(3), I32(1)
    line = pointer(builder, address, I8)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, read_access, every_level, data)


def constant(like: Value, number: float) -> Value:
    return like.type([number] * like.type.count)


def retype(like: Value, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, like.type.count)


def pick(builder: ir.IRBuilder, lanes: Iterable[int], first: Value, second: Value = None) -> Value:
    """The given lanes of one vector, or of two laid end to end."""
    order = list(lanes)
    mask = ir.VectorType(I32, len(order))(order)
    return builder.shuffle_vector(first, first if second is None else second, mask)


def repeat(builder: ir.IRBuilder, source: Value, element: ir.Type) -> Value:
    """A register with the number at `source` in every lane."""
    return pick(builder, [0] * REGISTER, read(builder, source, element, 1))


def pin(builder: ir.IRBuilder, value: Value) -> Value:
    """Have a value computed here. Left free, LLVM starts every load first and spills."""
    if "avx2" not in FEATURES:
        return value
    signature = ir.FunctionType(value.type, [value.type])
    return builder.asm(signature, "", "=v,0,~{memory}", [value], side_effect=True)


def multiply_add(builder: ir.IRBuilder, left: Value, right: Value, addend: Value) -> Value:
    if HAS_FMA:
        return call(builder, f"llvm.fma.v{left.type.count}f32", left.type, left, right, addend)
    return builder.fadd(builder.fmul(left, right), addend)


def read_floats(builder: ir.IRBuilder, address: Value, format: int, count: int) -> Value:
    """Read `count` numbers of a format as float32, exactly."""
    floats = ir.VectorType(F32, count)
    if format == FLOAT32:
        return read(builder, address, F32, count)
    if format == FLOAT16 and HAS_FLOAT16:
        return builder.fpext(read(builder, address, F16, count), floats)
    bits = builder.sext(read(builder, address, I16, count), ir.VectorType(I32, count))
    if format == BFLOAT16:
        return builder.bitcast(builder.shl(bits, constant(bits, 16)), floats)
    # Move sign, exponent and mantissa to float32's places, then correct the exponent's bias.
    moved = builder.and_(builder.shl(bits, constant(bits, 13)), constant(bits, ~0x70000000))
    unbiased = builder.bitcast(moved, floats)
    return builder.fmul(unbiased, constant(unbiased, 2.0**112))


def write_floats(builder: ir.IRBuilder, address: Value, format: int, floats: Value) -> None:
    """Round to the nearest number of a format, ties to even, and write that."""
    if format == FLOAT16:
        # An infinite value would turn the zero weight that earlier tokens give it into NaN.
        for comparison, limit in ((">", 65504.0), ("<", -65504.0)):
            beyond = builder.fcmp_ordered(comparison, floats, constant(floats, limit))
            floats = builder.select(beyond, constant(floats, limit), floats)
    if format == FLOAT32:
        write(builder, address, floats)
    elif format == BFLOAT16:
        write(
            builder, address, _round_off(builder, builder.bitcast(floats, retype(floats, I32)), 16)
        )
    elif HAS_FLOAT16:
        write(builder, address, builder.fptrunc(floats, retype(floats, F16)))
    else:
        write(builder, address, _float16_bits(builder, floats))


def _round_off(builder: ir.IRBuilder, bits: Value, dropped: int) -> Value:
    odd = builder.and_(builder.lshr(bits, constant(bits, dropped)), constant(bits, 1))
    nudged = builder.add(builder.add(bits, odd), constant(bits, (1 << dropped - 1) - 1))
    return builder.trunc(builder.lshr(nudged, constant(bits, dropped)), retype(bits, I16))


def _float16_bits(builder: ir.IRBuilder, floats: Value) -> Value:
    bits = builder.bitcast(floats, retype(floats, I32))
    size = builder.and_(bits, constant(bits, 0x7FFFFFFF))
    normal = _round_off(builder, builder.sub(size, constant(bits, 112 << 23)), 13)
    # The last place of 0.5 is the smallest float16, so adding it rounds a subnormal.
    shifted = builder.fadd(builder.bitcast(size, floats.type), constant(floats, 0.5))
    subnormal = builder.trunc(builder.bitcast(shifted, bits.type), normal.type)
    is_normal = builder.icmp_signed(">=", size, constant(bits, 113 << 23))
    sign = builder.trunc(builder.lshr(builder.xor(bits, size), constant(bits, 16)), normal.type)
    return builder.or_(sign, builder.select(is_normal, normal, subnormal))
