"""The multiply under every float matrix and both halves of attention, as LLVM vector code.

Each output adds its terms in ascending order, however many rows share its tile. That is why a
token's bits do not depend on its batch.
"""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tenuto.kernels.cpu import emit
from tenuto.kernels.cpu.compiler import HAS_AVX512, REGISTER, kernel
from tenuto.kernels.cpu.emit import BFLOAT16, F32, FLOAT32, I8, I32, I64, Value, pick
from tenuto.memory.layout import PAGE_TOKENS

WIDTH = PAGE_TOKENS
"""The columns of a tile, and so of a panel of weights and of a page of keys."""

_MOST_ROWS = 12 if HAS_AVX512 else 6
"""Whose sums stay in registers."""
CACHE_LINE = 64
LEAD_BYTES = 8192
"""A fetch this far ahead hides the memory's latency, and is still in the first cache when read."""

_FLOATS = ir.VectorType(F32, REGISTER)
# From two registers of columns to their even and their odd ones, and back.
_SPLIT = [*range(0, 2 * REGISTER, 2), *range(1, 2 * REGISTER, 2)]
_MERGE = [_SPLIT.index(lane) for lane in range(2 * REGISTER)]


class Operand(NamedTuple):
    start: Value
    stride: Value

    def at(self, builder: ir.IRBuilder, row: Value | int, offset: Value | int = 0) -> Value:
        row, offset = (I64(n) if isinstance(n, int) else n for n in (row, offset))
        return builder.gep(builder.gep(self.start, [builder.mul(row, self.stride)]), [offset])


class _Tile(NamedTuple):
    """Emits the loop for one format, over `rows` rows and `parts` registers of columns."""

    builder: ir.IRBuilder
    out: Operand
    left: Operand
    right: Operand
    ahead: Operand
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
            self._add_term(sums, loop.index, column)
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
            left = emit.repeat(builder, self.left.at(builder, row, builder.mul(step, I64(4))), F32)
            for part, total in zip(right, totals, strict=True):
                term = emit.multiply_add(builder, left, part, builder.load(total))
                builder.store(emit.pin(builder, term), total)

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

    def _prefetch(self, step: Value, step_bytes: int) -> None:
        builder, lines = self.builder, step_bytes // CACHE_LINE
        first = Operand(self.ahead.at(builder, builder.mul(step, I64(lines))), self.ahead.stride)
        for line in range(lines):
            emit.prefetch(builder, first.at(builder, line))


def emit_tiles(builder: ir.IRBuilder, *values: Value) -> None:
    """A loop for each format and number of rows, and the switch that picks one."""
    *operands, format, rows, steps, add = values
    out, left, right, ahead = (
        Operand(emit.pointer(builder, start, I8), stride)
        for start, stride in zip(operands[0::2], operands[1::2], strict=True)
    )
    for case in emit.cases(builder, format, emit.FORMATS):
        for count in emit.cases(builder, rows, range(1, _MOST_ROWS + 1)):
            width = WIDTH if HAS_AVX512 or count <= _MOST_ROWS // 3 else WIDTH // 2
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

    `right` has the given format, and `left` is float32. Meanwhile as many bytes as were read of
    `right` are fetched at an even pace: from `ahead`, but first from further on in a long `right`
    that is read only once.
    """
    (c, c_stride), (a, a_stride), (b, b_stride) = out, left, right
    tiles = 1 if rows <= _MOST_ROWS else (rows + _MOST_ROWS - 1) // _MOST_ROWS
    pace, step_bytes = (CACHE_LINE + tiles - 1) // tiles, (4 if format == FLOAT32 else 2) * WIDTH
    is_long = tiles == 1 and steps * step_bytes > 2 * LEAD_BYTES
    lead = LEAD_BYTES // step_bytes if is_long else steps
    while rows:
        height = rows // tiles
        count, fetched = (steps - lead, b + LEAD_BYTES) if steps > lead else (steps, ahead)
        _tile(c, c_stride, a, a_stride, b, b_stride, fetched, pace, format, height, count, add)
        if count < steps:
            a, b, steps, add = a + 4 * count, b + count * b_stride, lead, True
        else:
            c, a = c + height * c_stride, a + height * a_stride
            rows, tiles = rows - height, tiles - 1
            ahead += steps * step_bytes // CACHE_LINE * pace
