"""The one multiply under every linear layer and both halves of attention, as LLVM vector code.

Each output adds its terms in ascending order, however many rows share its tile. That is why a
token's bits do not depend on its batch.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tenuto.kernels.cpu import emit, int8
from tenuto.kernels.cpu.compiler import FEATURES, HAS_AVX512, REGISTER, kernel
from tenuto.kernels.cpu.emit import BFLOAT16, F32, FLOAT32, I8, I32, I64, INT8, Value, pick
from tenuto.kernels.cpu.int8 import GROUP, INPUT_GROUP_BYTES, QUAD
from tenuto.memory.layout import PAGE_TOKENS

WIDTH = PAGE_TOKENS
"""The columns of a tile, and so of a panel of weights and of a page of keys."""

WEIGHT_GROUP_BYTES = (GROUP + 2) * WIDTH
"""int8 [GROUP / QUAD, WIDTH, QUAD], then a bfloat16 scale for each column."""

# The most rows whose sums stay in registers.
FLOAT_ROWS = 12 if HAS_AVX512 else 6
INT8_ROWS = 6 if HAS_AVX512 else 4

_CACHE_LINE = 64
_FLOATS = ir.VectorType(F32, REGISTER)
# From two registers of columns to their even and their odd ones, and back.
_SPLIT = [*range(0, 2 * REGISTER, 2), *range(1, 2 * REGISTER, 2)]
_MERGE = [_SPLIT.index(lane) for lane in range(2 * REGISTER)]


class _Operand(NamedTuple):
    start: Value
    stride: Value

    def at(self, builder: ir.IRBuilder, row: Value | int, offset: Value | int = 0) -> Value:
        row, offset = (I64(n) if isinstance(n, int) else n for n in (row, offset))
        return builder.gep(builder.gep(self.start, [builder.mul(row, self.stride)]), [offset])


class _Tile(NamedTuple):
    """Emits the loop for one format, over `rows` rows and `parts` registers of columns."""

    builder: ir.IRBuilder
    out: _Operand
    left: _Operand
    right: _Operand
    ahead: _Operand
    format: int
    rows: int
    parts: int

    def emit(self, column: Value, steps: Value, add: Value) -> None:
        builder = self.builder
        targets = [self._parts(self.out.at(builder, row), column, 4) for row in range(self.rows)]
        sums = [[cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in row] for row in targets]
        with builder.if_then(add):
            for places, totals in zip(targets, sums, strict=True):
                earlier = [emit.read(builder, place, F32, REGISTER) for place in places]
                for value, total in zip(self._reorder(earlier, _SPLIT), totals, strict=True):
                    builder.store(value, total)
        with cgutils.for_range(builder, steps) as loop:
            (self._add_group if self.format == INT8 else self._add_term)(sums, loop.index, column)
        for places, totals in zip(targets, sums, strict=True):
            values = self._reorder([builder.load(total) for total in totals], _MERGE)
            for place, value in zip(places, values, strict=True):
                emit.write(builder, place, value)

    def _add_term(self, sums: list[list[Value]], step: Value, column: Value) -> None:
        builder, size = self.builder, 4 if self.format == FLOAT32 else 2
        self._prefetch(step, size * WIDTH)
        sources = self._parts(self.right.at(builder, step), column, size)
        if self.format == BFLOAT16:
            # A pair's halves widen in one instruction each, as an even and an odd column.
            right: list[Value] = []
            for source in sources[::2]:
                pairs = emit.read(builder, source, I32, REGISTER)
                even = builder.shl(pairs, emit.constant(pairs, 16))
                odd = builder.and_(pairs, emit.constant(pairs, -1 << 16))
                right += builder.bitcast(even, _FLOATS), builder.bitcast(odd, _FLOATS)
        else:
            right = [emit.read_floats(builder, source, self.format, REGISTER) for source in sources]
        for row, totals in enumerate(sums):
            left = self._repeat(self.left.at(builder, row, builder.mul(step, I64(4))), F32)
            for part, total in zip(right, totals, strict=True):
                term = emit.multiply_add(builder, left, part, builder.load(total))
                builder.store(self._pin(term), total)

    def _add_group(self, sums: list[list[Value]], step: Value, column: Value) -> None:
        builder = self.builder
        self._prefetch(step, WEIGHT_GROUP_BYTES)
        offset = builder.mul(step, I64(INPUT_GROUP_BYTES))
        stride = I64(QUAD * int8.INPUT_SIZE)
        inputs = [_Operand(self.left.at(builder, row, offset), stride) for row in range(self.rows)]
        weights = _Operand(self.right.at(builder, step), I64(QUAD * WIDTH))
        starts = [self._repeat(row.at(builder, 0, int8.START_AT), I32) for row in inputs]
        dots = [[start] * self.parts for start in starts]
        for quad in range(GROUP // QUAD):
            sources = self._parts(weights.at(builder, quad), column, QUAD)
            right = [int8.prepare(builder, emit.read(builder, at, I32, REGISTER)) for at in sources]
            for form, forms in enumerate(zip(*right, strict=True)):
                for row, row_dots in zip(inputs, dots, strict=True):
                    left = self._repeat(row.at(builder, quad, 4 * form), I32)
                    for i, part in enumerate(forms):
                        row_dots[i] = self._pin(int8.dot(builder, row_dots[i], left, part))
        sources = self._parts(weights.at(builder, GROUP // QUAD), column, 2)
        scales = [emit.read_floats(builder, source, BFLOAT16, REGISTER) for source in sources]
        for row, row_dots, totals in zip(inputs, dots, sums, strict=True):
            row_scale = self._repeat(row.at(builder, 0, int8.SCALE_AT), F32)
            for scale, dot, total in zip(scales, row_dots, totals, strict=True):
                terms = builder.sitofp(dot, _FLOATS), builder.fmul(scale, row_scale)
                builder.store(emit.multiply_add(builder, *terms, builder.load(total)), total)

    def _parts(self, row: Value, column: Value, size: int) -> list[Value]:
        """Where each register's columns lie in a row that has `size` bytes to a column."""
        first = self.builder.gep(row, [self.builder.mul(column, I64(size))])
        return [self.builder.gep(first, [I64(i * REGISTER * size)]) for i in range(self.parts)]

    def _reorder(self, parts: list[Value], order: list[int]) -> list[Value]:
        """With bfloat16, the sums are kept as even and odd columns."""
        if self.format != BFLOAT16:
            return parts
        pairs = zip(parts[::2], parts[1::2], strict=True)
        halves = order[:REGISTER], order[REGISTER:]
        return [pick(self.builder, half, *pair) for pair in pairs for half in halves]

    def _pin(self, value: Value) -> Value:
        """Have a value computed here. Left free, LLVM starts every load first and spills."""
        if "avx2" not in FEATURES:
            return value
        signature = ir.FunctionType(value.type, [value.type])
        return self.builder.asm(signature, "", "=v,0,~{memory}", [value], side_effect=True)

    def _repeat(self, source: Value, element: ir.Type) -> Value:
        return pick(self.builder, [0] * REGISTER, emit.read(self.builder, source, element, 1))

    def _prefetch(self, step: Value, step_bytes: int) -> None:
        builder, lines = self.builder, step_bytes // _CACHE_LINE
        first = _Operand(self.ahead.at(builder, builder.mul(step, I64(lines))), self.ahead.stride)
        for line in range(lines):
            emit.prefetch(builder, first.at(builder, line))


def emit_tiles(builder: ir.IRBuilder, *values: Value) -> None:
    """A loop for each format and number of rows, and the switch that picks one."""
    *operands, format, rows, steps, add = values
    out, left, right, ahead = (
        _Operand(emit.pointer(builder, start, I8), stride)
        for start, stride in zip(operands[0::2], operands[1::2], strict=True)
    )
    for case in emit.cases(builder, format, emit.FORMATS):
        most = INT8_ROWS if case == INT8 else FLOAT_ROWS
        for count in emit.cases(builder, rows, range(1, most + 1)):
            width = WIDTH if HAS_AVX512 or count <= most // 3 else WIDTH // 2
            tile = _Tile(builder, out, left, right, ahead, case, count, width // REGISTER)
            with cgutils.for_range_slice(builder, I64(0), I64(WIDTH), I64(width)) as (column, _):
                tile.emit(column, steps, add)


_tile = emit.primitive(types.void(*[types.int64] * 11, types.boolean))(emit_tiles)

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
    (c, c_stride), (a, a_stride), (b, b_stride) = out, left, right
    for remaining in range(tiles, 0, -1):
        height = rows // remaining
        _tile(c, c_stride, a, a_stride, b, b_stride, ahead, pace, format, height, steps, add)
        c, a, rows = c + height * c_stride, a + height * a_stride, rows - height
        ahead += steps * step_bytes // _CACHE_LINE * pace
