"""Inputs rounded to int8, and their dot products with codes: exact, so alike on any CPU."""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from tenuto.kernels.cpu import emit
from tenuto.kernels.cpu.compiler import FEATURES, HAS_AVX512, REGISTER, kernel
from tenuto.kernels.cpu.emit import I8, I16, I32, I64, ROUNDER, Value, constant, pick, retype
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
"""How many successive inputs share a scale."""
QUAD = 4
"""How many bytes lie in one 32-bit lane, whose products are added together."""
EVERY_BYTE = 0x01010101

# A group of inputs: its numbers, their float32 scale, their sum times that scale, and as int32
# the negated sums of all of them and of the first half. The sums account for zeros and minimums.
SCALE_AT, SCALED_SUM_AT, SUM_AT, HALF_SUM_AT, INPUT_GROUP_BYTES = range(GROUP, GROUP + 20, 4)

_HAS_VNNI = ("avx512vnni" if HAS_AVX512 else "avxvnni") in FEATURES
_ADDS_IN_INT16 = "avx2" in FEATURES and not _HAS_VNNI
"""Such a CPU adds pairs of products in int16, which must be widened before they can overflow."""
_MULTIPLY_PAIRS, _WIDEN = (
    ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512")
    if HAS_AVX512
    else ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")
)
_BYTES, _SHORTS = ir.VectorType(I8, QUAD * REGISTER), ir.VectorType(I16, 2 * REGISTER)

Grid = list[list[Value]]


class Digit(NamedTuple):
    """Some bits of the codes, as [part of the columns, quad], and what their lowest counts."""

    codes: Grid
    bits: int
    factor: int = 1


def digits(builder: ir.IRBuilder, codes: Grid, bits: int) -> list[Digit]:
    """Unsigned codes in the form that this CPU multiplies."""
    if bits == 8 and _ADDS_IN_INT16:  # Two products of whole bytes could overflow.
        halves = (
            [[field(builder, q, start, 4) for q in part] for part in codes] for start in (0, 4)
        )
        return [Digit(half, 4, factor) for half, factor in zip(halves, (1, 16), strict=True)]
    if flip := surplus(bits) * EVERY_BYTE:
        codes = [[builder.xor(quad, constant(quad, flip)) for quad in part] for part in codes]
    return [Digit(codes, bits)]


def surplus(bits: int) -> int:
    """What `digits` takes off each code: Arm multiplies signed bytes only."""
    return 128 if "dotprod" in FEATURES and bits == 8 else 0


def dots(builder: ir.IRBuilder, starts: list[Value], weights: list[Digit], inputs: Grid) -> Grid:
    """[row, part]: a row's start plus its products. `inputs` are addresses: [row, quad]."""
    totals = [[start] * len(weights[0].codes) for start in starts]
    for codes, bits, factor in weights:
        quads = range(len(codes[0]))
        if not _ADDS_IN_INT16:
            _add_quads(builder, totals, codes, inputs, quads)
            continue
        most = 2**15 // (2 * 127 * (2**bits - 1))
        for first in quads[::most]:
            sums = [[_SHORTS(None) for _ in row] for row in totals]
            _add_quads(builder, sums, codes, inputs, quads[first : first + most])
            for row, shorts in zip(totals, sums, strict=True):
                for i, short in enumerate(shorts):
                    wide = emit.call(builder, _WIDEN, row[i].type, short, constant(short, factor))
                    row[i] = builder.add(row[i], wide)
    return totals


def _add_quads(builder: ir.IRBuilder, sums: Grid, codes: Grid, inputs: Grid, quads: range) -> None:
    for quad in quads:
        for row, own in zip(sums, inputs, strict=True):
            given = builder.bitcast(emit.repeat(builder, own[quad], I32), _BYTES)
            for i, part in enumerate(codes):
                total = _add_quad(builder, row[i], builder.bitcast(part[quad], _BYTES), given)
                row[i] = emit.pin(builder, total)


def _add_quad(builder: ir.IRBuilder, total: Value, codes: Value, inputs: Value) -> Value:
    if _HAS_VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * REGISTER}"
        operands = (builder.bitcast(each, total.type) for each in (codes, inputs))
        return emit.call(builder, name, total.type, total, *operands)
    if _ADDS_IN_INT16:
        return builder.add(total, emit.call(builder, _MULTIPLY_PAIRS, _SHORTS, codes, inputs))
    if "dotprod" in FEATURES:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return emit.call(builder, name, total.type, total, codes, inputs)
    wide = retype(codes, I16)
    products = builder.mul(builder.sext(inputs, wide), builder.zext(codes, wide))
    # Each int32 holds two products, and two of those belong to a lane.
    pairs = builder.bitcast(products, ir.VectorType(I32, 2 * REGISTER))
    by_16 = constant(pairs, 16)
    pairs = builder.add(builder.ashr(pairs, by_16), builder.ashr(builder.shl(pairs, by_16), by_16))
    even, odd = (pick(builder, range(first, 2 * REGISTER, 2), pairs) for first in (0, 1))
    return builder.add(total, builder.add(even, odd))


def field(builder: ir.IRBuilder, words: Value, start: int, bits: int, place: int = 0) -> Value:
    """Some bits of every byte, moved to `place` in it."""
    shift = builder.lshr if start > place else builder.shl
    moved = shift(words, constant(words, abs(start - place)))
    return builder.and_(moved, constant(words, (2**bits - 1 << place) * EVERY_BYTE))


def look_up(builder: ir.IRBuilder, levels: tuple[int, ...], indices: Value) -> Value:
    """Replace each byte by one of 16."""
    table, chosen = _BYTES(levels * (_BYTES.count // 16)), builder.bitcast(indices, _BYTES)
    if "avx2" in FEATURES:
        name = "llvm.x86.avx512.pshuf.b.512" if HAS_AVX512 else "llvm.x86.avx2.pshuf.b"
        found = emit.call(builder, name, _BYTES, table, chosen)
    elif "dotprod" in FEATURES:
        found = emit.call(builder, "llvm.aarch64.neon.tbl1.v16i8", _BYTES, table, chosen)
    else:
        found = _BYTES(None)
        for index, level in enumerate(levels):
            is_it = builder.icmp_unsigned("==", chosen, constant(chosen, index))
            found = builder.select(is_it, constant(chosen, level), found)
    return builder.bitcast(found, indices.type)


@emit.primitive(types.void(types.int64, vector, vector, *[types.float32] * 3))
def _write_group(
    builder: ir.IRBuilder,
    at: Value,
    low: Value,
    high: Value,
    scale: Value,
    half: Value,
    total: Value,
) -> None:
    numbers = pick(builder, range(GROUP), low, high)
    integers = builder.fptosi(numbers, retype(numbers, I32))
    fields = {
        0: builder.trunc(integers, retype(numbers, I8)),
        SCALE_AT: scale,
        SCALED_SUM_AT: builder.fmul(scale, total),
        SUM_AT: builder.neg(builder.fptosi(total, I32)),
        HALF_SUM_AT: builder.neg(builder.fptosi(half, I32)),
    }
    for offset, value in fields.items():
        emit.write(builder, builder.add(at, I64(offset)), value)


@kernel
def quantise(x: NDArray[np.float32], row: int, groups: int, target: int, stride: int) -> None:
    """`stride` is the bytes from one of a row's groups to the next."""
    for i in range(0, groups * GROUP, GROUP):
        low, high = load(x, row, i), load(x, row, i + LANES)
        largest = lane_max(maximum(maximum(magnitude(low), magnitude(high)), 1e-30))
        inverse = np.float32(127) / largest
        low, high = low * inverse + ROUNDER - ROUNDER, high * inverse + ROUNDER - ROUNDER
        total = lane_sum(low + high)
        # An integer cannot be NaN, so the scale carries that on to the scores.
        scale = total if math.isnan(total) else largest * np.float32(1 / 127)
        _write_group(target, low, high, scale, lane_sum(low), total)
        target += stride
