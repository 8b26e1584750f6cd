"""Inputs rounded to int8, and their dot products with int8 weights: exact, so alike on any CPU."""

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from tenuto.kernels.cpu import emit
from tenuto.kernels.cpu.compiler import FEATURES, HAS_AVX512, REGISTER, kernel
from tenuto.kernels.cpu.emit import F32, I8, I16, I32, I64, ROUNDER, Value, constant, pick, retype
from tenuto.kernels.cpu.vectors import (
    LANES,
    lane_max,
    lane_sum,
    load,
    magnitude,
    maximum,
    vector,
)

GROUP = 2 * LANES
"""How many successive inputs, or weights of one output, share a scale."""
QUAD = 4
"""How many int8 lie in one 32-bit lane, whose products are added together."""

_HAS_VNNI = ("avx512vnni" if HAS_AVX512 else "avxvnni") in FEATURES
_HAS_BYTE_DOT = _HAS_VNNI or "dotprod" in FEATURES

# A group of inputs: its numbers (as int16 if the CPU has no dot product of bytes), a float32
# scale, and the int32 that its dot products start from.
INPUT_SIZE = 1 if _HAS_BYTE_DOT else 2
SCALE_AT = GROUP * INPUT_SIZE
START_AT = SCALE_AT + 4
INPUT_GROUP_BYTES = START_AT + 4


def prepare(builder: ir.IRBuilder, weights: Value) -> list[Value]:
    """A register of weights, in the form that `dot` takes for each 32 bits of a quad of inputs."""
    if _HAS_VNNI:
        # One side must be unsigned, so add 128. The group's start takes that back.
        return [builder.xor(weights, constant(weights, 0x80808080))]
    if _HAS_BYTE_DOT:
        return [weights]
    # The even and the odd bytes as int16, left 256 times too large. The scale takes that back.
    shorts = builder.bitcast(weights, ir.VectorType(I16, 2 * REGISTER))
    return [builder.shl(shorts, constant(shorts, 8)), builder.and_(shorts, constant(shorts, -256))]


def dot(builder: ir.IRBuilder, total: Value, inputs: Value, weights: Value) -> Value:
    """Add to each int32 lane the products of the small integers in that lane of both operands."""
    if _HAS_VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER}"
        return emit.call(builder, name, total.type, total, weights, inputs)
    if _HAS_BYTE_DOT:
        pair = (builder.bitcast(v, ir.VectorType(I8, QUAD * REGISTER)) for v in (weights, inputs))
        return emit.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *pair)
    inputs = builder.bitcast(inputs, weights.type)
    if "avx2" in FEATURES:
        name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(total, emit.call(builder, name, total.type, inputs, weights))
    products = builder.mul(*(builder.sext(v, retype(v, I32)) for v in (inputs, weights)))
    even, odd = (pick(builder, range(first, 2 * REGISTER, 2), products) for first in (0, 1))
    return builder.add(total, builder.add(even, odd))


@emit.primitive(types.void(types.int64, vector, vector, types.float32, types.int32))
def _write_group(
    builder: ir.IRBuilder, address: Value, low: Value, high: Value, scale: Value, total: Value
) -> None:
    quad = (0, 1, 2, 3) if _HAS_BYTE_DOT else (0, 2, 1, 3)
    numbers = pick(builder, [i + j for i in range(0, GROUP, QUAD) for j in quad], low, high)
    integers = builder.fptosi(numbers, retype(numbers, I32))
    narrow = retype(numbers, I8 if _HAS_BYTE_DOT else I16)
    emit.write(builder, address, builder.trunc(integers, narrow))
    scale = builder.fmul(scale, F32(1 if _HAS_BYTE_DOT else 1 / 256))
    emit.write(builder, builder.add(address, I64(SCALE_AT)), scale)
    start = builder.mul(total, I32(-128 if _HAS_VNNI else 0))
    emit.write(builder, builder.add(address, I64(START_AT)), start)


@kernel
def quantise(x: NDArray[np.float32], row: int, groups: int, target: int) -> None:
    for i in range(0, groups * GROUP, GROUP):
        low, high = load(x, row, i), load(x, row, i + LANES)
        largest = lane_max(maximum(maximum(magnitude(low), magnitude(high)), 1e-30))
        inverse = np.float32(127) / largest
        low, high = low * inverse + ROUNDER - ROUNDER, high * inverse + ROUNDER - ROUNDER
        _write_group(target, low, high, largest * np.float32(1 / 127), lane_sum(low + high))
        target += INPUT_GROUP_BYTES
