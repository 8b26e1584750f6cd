"""The multiply's tile for quantised weights. It is compiled for a layout when one is first used."""

from collections.abc import Iterator
from functools import cache, partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from tenuto.kernels.cpu import emit, int8
from tenuto.kernels.cpu.blocks import Layout
from tenuto.kernels.cpu.compiler import HAS_AVX512, REGISTER, compile_module
from tenuto.kernels.cpu.emit import F32, FLOAT16, I8, I32, I64, Value, constant, repeat, retype
from tenuto.kernels.cpu.int8 import GROUP, INPUT_GROUP_BYTES, QUAD, Grid
from tenuto.kernels.cpu.tiles import BLOCK_TILE, INT8_ROWS, WIDTH, Operand, Tile, operands

UNPACK = ir.FunctionType(ir.VoidType(), [I64] * 4)
"""(out, panel, column, blocks): one column's weights as float32."""


class _Group(NamedTuple):
    """Reads one group of a block, for the register of columns that starts at `column`."""

    builder: ir.IRBuilder
    layout: Layout
    block: Value
    index: Value
    column: Value

    def codes(self, quad: int) -> Value:
        builder, layout = self.builder, self.layout
        words = self._columns(layout.header_bytes, layout.group_bytes, QUAD)
        fields, place = [], 0
        for bits in layout.planes:
            word, start = divmod(quad * bits, 8)
            at = builder.gep(words, [I64((place + word) * QUAD * WIDTH)])
            plane = emit.read(builder, at, I32, REGISTER)
            fields.append(int8.field(builder, plane, start, bits, place))
            place += bits
        code = reduce(builder.or_, fields)
        return int8.look_up(builder, layout.levels, code) if layout.levels else code

    def scale(self, span: int) -> Value:
        return self._times_factor(0, span)

    def minimum(self) -> Value:
        return self._times_factor(1, self.layout.factors)

    def _times_factor(self, number: int, factor: int) -> Value:
        """Exact, since 11 bits and 8 fit a float32."""
        builder, layout = self.builder, self.layout
        value = emit.read_floats(
            builder, self._columns(2 * number * WIDTH, 0, 2), FLOAT16, REGISTER
        )
        if not layout.factors:
            return value
        start = (2 * (1 + layout.has_minimum) + factor) * WIDTH
        at = self._columns(start, GROUP // layout.span * WIDTH, 1)
        return builder.fmul(value, builder.sitofp(emit.read(builder, at, I8, REGISTER), value.type))

    def _columns(self, start: int, group_bytes: int, column_bytes: int) -> Value:
        builder = self.builder
        group = Operand(builder.gep(self.block, [I64(start)]), I64(group_bytes))
        return group.at(builder, self.index, builder.mul(self.column, I64(column_bytes)))


def _spans(layout: Layout) -> list[range]:
    """The quads of a group that share each scale."""
    quads = layout.span // QUAD
    return [range(first, first + quads) for first in range(0, GROUP // QUAD, quads)]


def _add_block(tile: Tile, layout: Layout, sums: Grid, step: Value, column: Value) -> None:
    builder, block = tile.builder, tile.right.at(tile.builder, step)
    columns = [builder.add(column, I64(part * REGISTER)) for part in range(tile.parts)]
    with cgutils.for_range(builder, I64(layout.groups)) as loop:
        number = builder.add(builder.mul(step, I64(layout.groups)), loop.index)
        tile.prefetch(number, layout.block_bytes // layout.groups)
        offset = builder.mul(number, I64(INPUT_GROUP_BYTES))
        rows = [tile.left.at(builder, row, offset) for row in range(tile.rows)]
        parts = [_Group(builder, layout, block, loop.index, each) for each in columns]
        _add_group(builder, layout, sums, rows, parts)


def _add_group(
    builder: ir.IRBuilder, layout: Layout, sums: Grid, rows: list[Value], parts: list[_Group]
) -> None:
    def of_each_row(offset: int, element: ir.Type = I32) -> Iterator[Value]:
        return (repeat(builder, builder.gep(row, [I64(offset)]), element) for row in rows)

    def add(total: Value, left: Value, right: Value) -> None:
        builder.store(emit.multiply_add(builder, left, right, builder.load(total)), total)

    for span, quads in enumerate(_spans(layout)):
        negated: Any = of_each_row(int8.SUM_AT if layout.span == GROUP else int8.HALF_SUM_AT)
        if span:
            negated = map(builder.sub, of_each_row(int8.SUM_AT), negated)
        zero = layout.zero - int8.surplus(layout.bits)
        starts = [[builder.mul(each, constant(each, zero))] * len(parts) for each in negated]
        dots = int8.dots(
            builder,
            starts,
            quads,
            lambda quad: [part.codes(quad) for part in parts],
            lambda quad: of_each_row(quad * QUAD),
            layout.bits,
        )
        scales = [part.scale(span) for part in parts]
        for row_scale, row_dots, totals in zip(
            of_each_row(int8.SCALE_AT, F32), dots, sums, strict=True
        ):
            for scale, dot, total in zip(scales, row_dots, totals, strict=True):
                add(total, builder.sitofp(dot, scale.type), builder.fmul(scale, row_scale))
    if layout.has_minimum:
        minimums = [part.minimum() for part in parts]
        for row_sum, totals in zip(of_each_row(int8.SCALED_SUM_AT, F32), sums, strict=True):
            for minimum, total in zip(minimums, totals, strict=True):
                add(total, minimum, row_sum)


def _emit_tiles(builder: ir.IRBuilder, layout: Layout, *values: Value) -> None:
    *addresses, rows, steps, add = values
    places = operands(builder, addresses)
    for count in emit.cases(builder, rows, range(1, INT8_ROWS + 1)):
        parts = WIDTH // REGISTER if HAS_AVX512 or count == 1 else WIDTH // REGISTER // 2
        tile = Tile(builder, *places, count, parts)
        tile.emit(partial(_add_block, tile, layout), steps, add)


def _emit_unpack(builder: ir.IRBuilder, layout: Layout, *values: Value) -> None:
    out, panel, column, blocks = values
    floats = emit.pointer(builder, out, F32)
    source = Operand(emit.pointer(builder, panel, I8), I64(layout.block_bytes))
    first, lane = builder.and_(column, I64(-REGISTER)), builder.and_(column, I64(REGISTER - 1))

    def own(register: Value) -> Value:
        single = retype(register, register.type.element)(None)
        chosen = builder.extract_element(register, lane)
        return emit.pick(builder, [0] * QUAD, builder.insert_element(single, chosen, I32(0)))

    with cgutils.for_range(builder, builder.mul(blocks, I64(layout.groups))) as loop:
        block, index = (op(loop.index, I64(layout.groups)) for op in (builder.udiv, builder.urem))
        group = _Group(builder, layout, source.at(builder, block), index, first)
        target = builder.gep(floats, [builder.mul(loop.index, I64(GROUP))])
        for span, quads in enumerate(_spans(layout)):
            scale = own(group.scale(span))
            for quad in quads:
                word = builder.extract_element(group.codes(quad), lane)
                codes = builder.uitofp(builder.bitcast(word, retype(scale, I8)), scale.type)
                weights = builder.fmul(builder.fsub(codes, constant(codes, layout.zero)), scale)
                if layout.has_minimum:
                    weights = builder.fadd(weights, own(group.minimum()))
                emit.write(builder, builder.gep(target, [I64(quad * QUAD)]), weights)


def emit_module(layout: Layout) -> ir.Module:
    module = ir.Module()
    for name, signature, body in (
        ("tile", BLOCK_TILE, _emit_tiles),
        ("unpack", UNPACK, _emit_unpack),
    ):
        function = ir.Function(module, signature, name)
        builder = ir.IRBuilder(function.append_basic_block())
        body(builder, layout, *function.args)
        builder.ret_void()
    return module


@cache
def compile_layout(layout: Layout) -> tuple[int, ...]:
    """The addresses of its tile, and of its `UNPACK`."""
    return compile_module(emit_module(layout))
