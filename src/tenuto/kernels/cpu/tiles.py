"""The one multiply under every linear layer and both halves of attention, as LLVM vector code.

Each output adds its terms in ascending order, however many rows share its tile. That is why a
token's bits do not depend on its batch.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tenuto.kernels.cpu import emit
from tenuto.kernels.cpu.compiler import FEATURES, HAS_AVX512, IS_ARM, kernel
from tenuto.kernels.cpu.emit import BFLOAT16, F32, FLOAT32, I8, I16, I32, I64, INT8, Value, pick
from tenuto.memory.layout import PAGE_TOKENS

WIDTH = PAGE_TOKENS
"""The columns of a tile, and so of a panel of weights and of a page of keys."""

GROUP = 32
"""How many int8 numbers, along the depth, share a scale."""
QUAD = 4
"""How many int8 products the CPU adds into one lane at a time."""
WEIGHT_GROUP_BYTES = (GROUP + 2) * WIDTH
"""int8 [GROUP / QUAD, WIDTH, QUAD], then a bfloat16 scale for each column."""
INPUT_GROUP_BYTES = GROUP + 8
"""int8 [GROUP], a float32 scale, then -128 times their sum as an int32."""

# The most rows whose sums stay in registers.
FLOAT_ROWS = 12 if HAS_AVX512 else 6
INT8_ROWS = 6 if HAS_AVX512 else 4

_CACHE_LINE = 64
_HAS_VNNI = ("avx512vnni" if HAS_AVX512 else "avxvnni") in FEATURES
_REGISTER_LANES = 16 if HAS_AVX512 else 4 if IS_ARM else 8


class _Operand(NamedTuple):
    start: Value
    stride: Value

    def at(self, builder: ir.IRBuilder, row: Value | int, offset: Value | int = 0) -> Value:
        row, offset = (I64(n) if isinstance(n, int) else n for n in (row, offset))
        return builder.gep(builder.gep(self.start, [builder.mul(row, self.stride)]), [offset])


class _Tile(NamedTuple):
    """Emits the loop for one format and number of rows, over `width` of the columns."""

    builder: ir.IRBuilder
    out: _Operand
    left: _Operand
    right: _Operand
    ahead: _Operand
    format: int
    rows: int
    width: int

    def emit(self, column: Value, steps: Value, add: Value) -> None:
        builder, floats = self.builder, ir.VectorType(F32, self.width)
        offset = builder.mul(column, I64(4))
        targets = [self.out.at(builder, row, offset) for row in range(self.rows)]
        sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in targets]
        # Where the even columns come first, as they do out of pairs of bfloat16.
        order = list(range(self.width))
        if self.format == BFLOAT16:
            order = order[0::2] + order[1::2]
        with builder.if_then(add):
            for target, total in zip(targets, sums, strict=True):
                earlier = emit.read(builder, target, F32, self.width)
                builder.store(pick(builder, order, earlier), total)
        with cgutils.for_range(builder, steps) as loop:
            (self._add_group if self.format == INT8 else self._add_term)(sums, loop.index, column)
        restored = [order.index(lane) for lane in range(self.width)]
        for target, total in zip(targets, sums, strict=True):
            emit.write(builder, target, pick(builder, restored, builder.load(total)))

    def _add_term(self, sums: list[Value], step: Value, column: Value) -> None:
        builder, size = self.builder, 4 if self.format == FLOAT32 else 2
        self._prefetch(step, size * WIDTH)
        source = self.right.at(builder, step, builder.mul(column, I64(size)))
        if self.format == BFLOAT16:
            # Half the instructions of widening them in order.
            pairs = emit.read(builder, source, I32, self.width // 2)
            even = builder.shl(pairs, emit.constant(pairs, 16))
            odd = builder.and_(pairs, emit.constant(pairs, -1 << 16))
            both = pick(builder, range(self.width), even, odd)
            right = builder.bitcast(both, emit.retype(both, F32))
        else:
            right = emit.read_floats(builder, source, self.format, self.width)
        for row, total in enumerate(sums):
            left = self._repeat(self.left.at(builder, row, builder.mul(step, I64(4))), F32)
            builder.store(emit.multiply_add(builder, left, right, builder.load(total)), total)

    def _add_group(self, sums: list[Value], step: Value, column: Value) -> None:
        builder = self.builder
        self._prefetch(step, WEIGHT_GROUP_BYTES)
        offset = builder.mul(step, I64(INPUT_GROUP_BYTES))
        inputs = [
            _Operand(self.left.at(builder, row, offset), I64(QUAD)) for row in range(self.rows)
        ]
        weights = _Operand(self.right.at(builder, step), I64(QUAD * WIDTH))
        quads, starts = GROUP // QUAD, range(0, self.width, _REGISTER_LANES)
        dots = [[_first_dot(builder, row.at(builder, quads + 1)) for _ in starts] for row in inputs]
        for quad in range(quads):
            source = weights.at(builder, quad, builder.mul(column, I64(QUAD)))
            right = [
                emit.read(builder, builder.gep(source, [I64(QUAD * start)]), I32, _REGISTER_LANES)
                for start in starts
            ]
            for row, parts in zip(inputs, dots, strict=True):
                left = self._repeat(row.at(builder, quad), I32, _REGISTER_LANES)
                parts[:] = [
                    _dot(builder, dot, left, w) for dot, w in zip(parts, right, strict=True)
                ]
        source = weights.at(builder, quads, builder.mul(column, I64(2)))
        scales = emit.read_floats(builder, source, BFLOAT16, self.width)
        for row, parts, total in zip(inputs, dots, sums, strict=True):
            while len(parts) > 1:
                pairs = zip(parts[0::2], parts[1::2], strict=True)
                parts = [pick(builder, range(2 * a.type.count), a, b) for a, b in pairs]
            scale = builder.fmul(scales, self._repeat(row.at(builder, quads), F32))
            dot = builder.sitofp(parts[0], scales.type)
            builder.store(emit.multiply_add(builder, dot, scale, builder.load(total)), total)

    def _repeat(self, source: Value, element: ir.Type, count: int = 0) -> Value:
        single = emit.read(self.builder, source, element, 1)
        return pick(self.builder, [0] * (count or self.width), single)

    def _prefetch(self, step: Value, step_bytes: int) -> None:
        lines = step_bytes // _CACHE_LINE
        first = self.builder.mul(step, I64(lines))
        for line in range(lines):
            emit.prefetch(
                self.builder, self.ahead.at(self.builder, self.builder.add(first, I64(line)))
            )


def _first_dot(builder: ir.IRBuilder, correction: Value) -> Value:
    """VNNI wants one side unsigned, so `_dot` adds 128 to each weight; this takes that back."""
    if _HAS_VNNI:
        return pick(builder, [0] * _REGISTER_LANES, emit.read(builder, correction, I32, 1))
    return ir.VectorType(I32, _REGISTER_LANES)(None)


def _dot(builder: ir.IRBuilder, total: Value, inputs: Value, weights: Value) -> Value:
    """Add to each int32 lane the products of the four int8 in that lane of both operands."""
    lanes, bits = total.type.count, 32 * total.type.count
    inputs, weights = (
        builder.bitcast(v, ir.VectorType(I8, QUAD * lanes)) for v in (inputs, weights)
    )
    if _HAS_VNNI:
        unsigned = builder.xor(weights, emit.constant(weights, -128))
        name = f"llvm.x86.avx512.vpdpbusd.{bits}"
        return emit.call(builder, name, total.type, total, unsigned, inputs)
    if "dotprod" in FEATURES:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return emit.call(builder, name, total.type, total, weights, inputs)
    if "avx2" in FEATURES:
        # Moving the weights' signs to the inputs keeps a pair of products within int16.
        negative = builder.icmp_signed("<", weights, weights.type(None))
        sizes = builder.select(negative, builder.neg(weights), weights)
        if HAS_AVX512:
            signed = builder.select(negative, builder.neg(inputs), inputs)
            pairing, widening = "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"
        else:
            signed = emit.call(builder, "llvm.x86.avx2.psign.b", inputs.type, inputs, weights)
            pairing, widening = "avx2.pmadd.ub.sw", "avx2.pmadd.wd"
        shorts = ir.VectorType(I16, 2 * lanes)
        pairs = emit.call(builder, f"llvm.x86.{pairing}", shorts, sizes, signed)
        quads = emit.call(
            builder, f"llvm.x86.{widening}", total.type, pairs, emit.constant(pairs, 1)
        )
        return builder.add(total, quads)
    inputs, weights = (builder.bitcast(v, total.type) for v in (inputs, weights))
    for byte in range(QUAD):
        up, down = emit.constant(total, 24 - 8 * byte), emit.constant(total, 24)
        left, right = (builder.ashr(builder.shl(v, up), down) for v in (inputs, weights))
        total = builder.add(total, builder.mul(left, right))
    return total


@emit.primitive(types.void(*[types.int64] * 11, types.boolean))
def _tile(builder: ir.IRBuilder, *values: Value) -> None:
    *operands, format, rows, steps, add = values
    out, left, right, ahead = (
        _Operand(emit.pointer(builder, start, I8), stride)
        for start, stride in zip(operands[0::2], operands[1::2], strict=True)
    )
    for case in emit.cases(builder, format, (*emit.FLOAT_FORMATS, INT8)):
        most = INT8_ROWS if case == INT8 else FLOAT_ROWS
        for count in emit.cases(builder, rows, range(1, most + 1)):
            width = WIDTH if HAS_AVX512 or count <= most // 3 else WIDTH // 2
            tile = _Tile(builder, out, left, right, ahead, case, count, width)
            with cgutils.for_range_slice(builder, I64(0), I64(WIDTH), I64(width)) as (column, _):
                tile.emit(column, steps, add)


Rows = tuple[int, int]
"""Rows in memory: the address of the first, and the bytes from each to the next."""


@kernel
def multiply(
    out: Rows, left: Rows, right: Rows, format: int, rows: int, steps: int, add: bool, ahead: int
) -> None:
    """out[:rows, :WIDTH] (+)= left[:rows, :steps] @ right[:steps, :WIDTH].

    `right` has the given format. `left` is float32, but with INT8 a step of either is a group.
    Meanwhile as many bytes as were read of `right` are fetched from `ahead`, at an even pace.
    """
    most = INT8_ROWS if format == INT8 else FLOAT_ROWS
    tiles = 1 if rows <= most else (rows + most - 1) // most
    pace = (_CACHE_LINE + tiles - 1) // tiles
    step_bytes = WEIGHT_GROUP_BYTES if format == INT8 else (4 if format == FLOAT32 else 2) * WIDTH
    row = 0
    for remaining in range(tiles, 0, -1):
        height = (rows - row) // remaining
        _tile(
            out[0] + row * out[1], out[1], left[0] + row * left[1], left[1], right[0], right[1],
            ahead, pace, format, height, steps, add,
        )  # fmt: skip
        row += height
        ahead += steps * step_bytes // _CACHE_LINE * pace
