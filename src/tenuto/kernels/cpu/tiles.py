"""The one multiply under every linear layer and both halves of attention, as LLVM vector code.

Each output adds its terms in ascending order, however many rows share its tile. That is why a
token's bits do not depend on its batch.
"""

from collections.abc import Callable, Sequence
from functools import partial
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

# The most rows whose sums stay in registers.
FLOAT_ROWS = 12 if HAS_AVX512 else 6
INT8_ROWS = 6 if HAS_AVX512 else 4

BLOCK_TILE = ir.FunctionType(ir.VoidType(), [I64] * 10 + [ir.IntType(1)])
"""A quantised layout's tile takes what `emit_tiles` does, less the format."""

_CACHE_LINE = 64
_LEAD_BYTES = 8192
"""Far enough ahead to hide the memory's latency, and near enough to stay in the first cache."""
_FLOATS = ir.VectorType(F32, REGISTER)
# From two registers of columns to their even and their odd ones, and back.
_SPLIT = [*range(0, 2 * REGISTER, 2), *range(1, 2 * REGISTER, 2)]
_MERGE = [_SPLIT.index(lane) for lane in range(2 * REGISTER)]

Sums = list[list[Value]]


class Operand(NamedTuple):
    start: Value
    stride: Value

    def at(self, builder: ir.IRBuilder, row: Value | int, offset: Value | int = 0) -> Value:
        row, offset = (I64(n) if isinstance(n, int) else n for n in (row, offset))
        return builder.gep(builder.gep(self.start, [builder.mul(row, self.stride)]), [offset])


def operands(
    builder: ir.IRBuilder, values: Sequence[Value]
) -> tuple[Operand, Operand, Operand, Operand]:
    out, left, right, ahead = (
        Operand(emit.pointer(builder, start, I8), stride)
        for start, stride in zip(values[0::2], values[1::2], strict=True)
    )
    return out, left, right, ahead


class Tile(NamedTuple):
    """Emits the loops over `rows` rows, which take `parts` registers of columns at a time."""

    builder: ir.IRBuilder
    out: Operand
    left: Operand
    right: Operand
    ahead: Operand
    rows: int
    parts: int
    is_split: bool = False
    """Whether the sums are kept as even and odd columns."""

    def emit(
        self, add_step: Callable[[Sums, Value, Value], None], steps: Value, add: Value
    ) -> None:
        builder, width = self.builder, I64(self.parts * REGISTER)
        with cgutils.for_range_slice(builder, I64(0), I64(WIDTH), width) as (column, _):
            targets = [
                self.columns(self.out.at(builder, row), column, 4) for row in range(self.rows)
            ]
            sums = [
                [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in row] for row in targets
            ]
            with builder.if_then(add):
                for places, totals in zip(targets, sums, strict=True):
                    earlier = [emit.read(builder, place, F32, REGISTER) for place in places]
                    for value, total in zip(self._reorder(earlier, _SPLIT), totals, strict=True):
                        builder.store(value, total)
            with cgutils.for_range(builder, steps) as loop:
                add_step(sums, loop.index, column)
            for places, totals in zip(targets, sums, strict=True):
                values = self._reorder([builder.load(total) for total in totals], _MERGE)
                for place, value in zip(places, values, strict=True):
                    emit.write(builder, place, value)

    def columns(self, row: Value, column: Value, size: int) -> list[Value]:
        """Where each register's columns lie in a row that has `size` bytes to a column."""
        first = self.builder.gep(row, [self.builder.mul(column, I64(size))])
        return [self.builder.gep(first, [I64(i * REGISTER * size)]) for i in range(self.parts)]

    def prefetch(self, step: Value, step_bytes: int) -> None:
        builder, stride = self.builder, self.ahead.stride
        # Knowing that this cannot overflow, LLVM cancels the division where it can.
        done = builder.mul(builder.mul(step, stride), I64(step_bytes), flags=["nuw"])
        done = builder.udiv(done, I64(_CACHE_LINE))
        first = Operand(builder.gep(self.ahead.start, [done]), stride)
        for line in range(-(-step_bytes // _CACHE_LINE)):
            emit.prefetch(builder, first.at(builder, line))

    def _reorder(self, parts: list[Value], order: list[int]) -> list[Value]:
        if not self.is_split:
            return parts
        pairs = zip(parts[::2], parts[1::2], strict=True)
        halves = order[:REGISTER], order[REGISTER:]
        return [pick(self.builder, half, *pair) for pair in pairs for half in halves]


def _add_term(tile: Tile, format: int, sums: Sums, step: Value, column: Value) -> None:
    builder, size = tile.builder, 4 if format == FLOAT32 else 2
    tile.prefetch(step, size * WIDTH)
    sources = tile.columns(tile.right.at(builder, step), column, size)
    if format == BFLOAT16:
        # A pair's halves widen in one instruction each, as an even and an odd column.
        right: list[Value] = []
        for source in sources[::2]:
            pairs = emit.read(builder, source, I32, REGISTER)
            even = builder.shl(pairs, emit.constant(pairs, 16))
            odd = builder.and_(pairs, emit.constant(pairs, -1 << 16))
            right += builder.bitcast(even, _FLOATS), builder.bitcast(odd, _FLOATS)
    else:
        right = [emit.read_floats(builder, source, format, REGISTER) for source in sources]
    for row, totals in enumerate(sums):
        left = emit.repeat(builder, tile.left.at(builder, row, builder.mul(step, I64(4))), F32)
        for part, total in zip(right, totals, strict=True):
            term = emit.multiply_add(builder, left, part, builder.load(total))
            builder.store(emit.pin(builder, term), total)


def emit_tiles(builder: ir.IRBuilder, *values: Value) -> None:
    """A loop for each format and number of rows, and the switch that picks one."""
    *addresses, format, rows, steps, add = values
    with builder.if_then(builder.icmp_unsigned(">", format, I64(BFLOAT16))):
        builder.call(emit.pointer(builder, format, BLOCK_TILE), [*addresses, rows, steps, add])
    places = operands(builder, addresses)
    for case in emit.cases(builder, format, emit.FORMATS):
        for count in emit.cases(builder, rows, range(1, FLOAT_ROWS + 1)):
            width = WIDTH if HAS_AVX512 or count <= FLOAT_ROWS // 3 else WIDTH // 2
            tile = Tile(builder, *places, count, width // REGISTER, case == BFLOAT16)
            tile.emit(partial(_add_term, tile, case), steps, add)


_tile = emit.primitive(types.void(*[types.int64] * 11, types.boolean))(emit_tiles)

Rows = tuple[int, int]
"""Rows in memory: the address of the first, and the bytes from each to the next."""


@kernel
def multiply(
    out: Rows, left: Rows, right: Rows, format: int, rows: int, steps: int, add: bool, ahead: int
) -> None:
    """out[:rows, :WIDTH] (+)= left[:rows, :steps] @ right[:steps, :WIDTH].

    `right` has the given format, and `left` is float32. The format may also be the address of a
    quantised layout's tile. Then a step is one of its blocks, and `left` is int8.
    Meanwhile as many bytes as were read of `right` are fetched, at an even pace: from `ahead`, or
    first from further on in `right` if it is long and is read only once.
    """
    (c, c_stride), (a, a_stride), (b, b_stride) = out, left, right
    most, a_step, b_step = FLOAT_ROWS, 4, (4 if format == FLOAT32 else 2) * WIDTH
    if format > BFLOAT16:
        most, a_step, b_step = INT8_ROWS, a_stride // steps, b_stride
    tiles = 1 if rows <= most else (rows + most - 1) // most
    pace = (_CACHE_LINE + tiles - 1) // tiles
    lead = steps
    if tiles == 1 and steps * b_step > 2 * _LEAD_BYTES:
        lead = (_LEAD_BYTES + b_step - 1) // b_step
    while rows:
        height = rows // tiles
        count, fetched = (steps - lead, b + lead * b_step) if steps > lead else (steps, ahead)
        _tile(c, c_stride, a, a_stride, b, b_stride, fetched, pace, format, height, count, add)
        if count < steps:
            a, b, steps, add = a + count * a_step, b + count * b_step, lead, True
        else:
            c, a = c + height * c_stride, a + height * a_stride
            rows, tiles = rows - height, tiles - 1
            ahead += steps * b_step // _CACHE_LINE * pace
