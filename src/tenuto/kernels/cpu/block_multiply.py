"""The multiply for quantised weights. It is compiled for a layout when that is first used.

A group of weights is unpacked once, into registers, and all the rows of inputs then pass by. Each
output adds its groups in order, so a token's bits do not depend on its batch.
"""

from functools import cache, reduce
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tenuto.kernels.cpu import emit, int8
from tenuto.kernels.cpu.blocks import Layout
from tenuto.kernels.cpu.compiler import HAS_AVX512, IS_ARM, REGISTER, compile_module
from tenuto.kernels.cpu.emit import F32, FLOAT16, I8, I32, I64, Value, constant, repeat, retype
from tenuto.kernels.cpu.int8 import GROUP, INPUT_GROUP_BYTES, QUAD
from tenuto.kernels.cpu.tiles import CACHE_LINE, LEAD_BYTES, WIDTH, Operand

_PARTS = 2 if HAS_AVX512 or IS_ARM else 1
"""How many registers of columns have room for a group's codes."""
_ROWS = 3
"""How many go together, so that one's sum need not wait for its last term."""


class _Group(NamedTuple):
    """Reads one group of a block, for the register of columns that starts at `column`."""

    builder: ir.IRBuilder
    layout: Layout
    block: Value
    place: Value
    column: Value

    def codes(self, quad: int) -> Value:
        builder, layout = self.builder, self.layout
        words = self._columns(layout.header_bytes, layout.group_bytes, QUAD)
        fields, lower_bits = [], 0
        for bits in layout.planes:
            word, start = divmod(quad * bits, 8)
            at = builder.gep(words, [I64((lower_bits + word) * QUAD * WIDTH)])
            plane = emit.read(builder, at, I32, REGISTER)
            fields.append(int8.field(builder, plane, start, bits, lower_bits))
            lower_bits += bits
        code = reduce(builder.or_, fields)
        return int8.look_up(builder, layout.levels, code) if layout.levels else code

    def scale(self, span: int) -> Value:
        return self._times_factor(0, span)

    def minimum(self) -> Value:
        return self._times_factor(1, self.layout.factors)

    def _times_factor(self, number: int, factor: int) -> Value:
        """Exact, since 11 bits and 8 fit a float32."""
        builder, layout = self.builder, self.layout
        at = self._columns(2 * number * WIDTH, 0, 2)
        value = emit.read_floats(builder, at, FLOAT16, REGISTER)
        if not layout.factors:
            return value
        start = (2 * (1 + layout.has_minimum) + factor) * WIDTH
        at = self._columns(start, GROUP // layout.span * WIDTH, 1)
        return builder.fmul(value, builder.sitofp(emit.read(builder, at, I8, REGISTER), value.type))

    def _columns(self, start: int, group_bytes: int, column_bytes: int) -> Value:
        builder = self.builder
        groups = Operand(builder.gep(self.block, [I64(start)]), I64(group_bytes))
        return groups.at(builder, self.place, builder.mul(self.column, I64(column_bytes)))


def _group_at(
    builder: ir.IRBuilder, layout: Layout, panel: Value, number: Value, column: Value
) -> _Group:
    block, place = (divide(number, I64(layout.groups)) for divide in (builder.udiv, builder.urem))
    blocks = Operand(emit.pointer(builder, panel, I8), I64(layout.block_bytes))
    return _Group(builder, layout, blocks.at(builder, block), place, column)


def _spans(layout: Layout) -> list[range]:
    """The quads of a group that share each scale."""
    quads = layout.span // QUAD
    return [range(first, first + quads) for first in range(0, GROUP // QUAD, quads)]


class _Unpacked:
    """A group's weights in registers, for some registers of columns."""

    def __init__(self, parts: list[_Group]) -> None:
        self._parts, (builder, layout, *_) = parts, parts[0]
        self._builder, self._layout, spans = builder, layout, _spans(layout)
        codes = [[[part.codes(quad) for quad in span] for part in parts] for span in spans]
        self._digits = [int8.digits(builder, each, layout.bits) for each in codes]
        self._scales = [[part.scale(span) for part in parts] for span in range(len(spans))]
        self._minimums = [part.minimum() for part in parts if layout.has_minimum]

    def add_products(self, inputs: list[Value], outputs: list[Value]) -> None:
        """Each is where a row starts."""
        builder, layout, spans = self._builder, self._layout, _spans(self._layout)
        dots = []
        for span, digits in zip(spans, self._digits, strict=True):
            starts = [self._start(row, span) for row in inputs]
            quads = [[builder.gep(row, [I64(quad * QUAD)]) for quad in span] for row in inputs]
            dots.append(int8.dots(builder, starts, digits, quads))
        for row, (given, out) in enumerate(zip(inputs, outputs, strict=True)):
            row_scale = self._read(given, int8.SCALE_AT, F32)
            row_sum = self._read(given, int8.SCALED_SUM_AT, F32)
            for i, part in enumerate(self._parts):
                place = builder.gep(out, [builder.mul(part.column, I64(4))])
                total = emit.read(builder, place, F32, REGISTER)
                for of_span, scales in zip(dots, self._scales, strict=True):
                    dot = builder.sitofp(of_span[row][i], total.type)
                    scale = builder.fmul(scales[i], row_scale)
                    total = emit.multiply_add(builder, dot, scale, total)
                if layout.has_minimum:
                    total = emit.multiply_add(builder, self._minimums[i], row_sum, total)
                emit.write(builder, place, total)

    def _start(self, row: Value, span: range) -> Value:
        """What takes the codes' zero off their products with these inputs."""
        builder, layout = self._builder, self._layout
        negated = self._read(row, int8.SUM_AT if span.stop * QUAD == GROUP else int8.HALF_SUM_AT)
        if span.start:
            negated = builder.sub(negated, self._read(row, int8.HALF_SUM_AT))
        return builder.mul(negated, constant(negated, layout.zero - int8.surplus(layout.bits)))

    def _read(self, row: Value, offset: int, element: ir.Type = I32) -> Value:
        return repeat(self._builder, self._builder.gep(row, [I64(offset)]), element)


def _emit_multiply(builder: ir.IRBuilder, layout: Layout, *values: Value) -> None:
    out_start, out_stride, inputs_start, inputs_stride, panel, blocks, rows, add, ahead = values
    out = Operand(emit.pointer(builder, out_start, I8), out_stride)
    inputs = Operand(emit.pointer(builder, inputs_start, I8), inputs_stride)
    overwrites = builder.icmp_signed("==", add, I64(0))
    with builder.if_then(overwrites), cgutils.for_range(builder, rows) as row:
        emit.write(builder, out.at(builder, row.index), ir.VectorType(F32, WIDTH)(None))

    size, share = builder.mul(blocks, I64(layout.block_bytes)), layout.block_bytes // layout.groups
    together = builder.sub(rows, builder.urem(rows, I64(_ROWS)))
    with cgutils.for_range(builder, builder.mul(blocks, I64(layout.groups))) as group:
        _prefetch(builder, panel, size, ahead, builder.mul(group.index, I64(share)), share)
        own = Operand(inputs.at(builder, group.index), I64(INPUT_GROUP_BYTES))
        for first in range(0, WIDTH, _PARTS * REGISTER):
            columns = [I64(first + part * REGISTER) for part in range(_PARTS)]
            weights = _Unpacked(
                [_group_at(builder, layout, panel, group.index, c) for c in columns]
            )
            for start, stop, count in (I64(0), together, _ROWS), (together, rows, 1):
                with cgutils.for_range_slice(builder, start, stop, I64(count)) as (row, _):
                    taken = [builder.add(row, I64(i)) for i in range(count)]
                    sources, targets = ([each.at(builder, i) for i in taken] for each in (own, out))
                    weights.add_products(sources, targets)


def _prefetch(
    builder: ir.IRBuilder, panel: Value, size: Value, ahead: Value, done: Value, count: int
) -> None:
    """Further on in the panel or, near its end, in the one that is read next."""
    lead = builder.select(builder.icmp_signed("<", size, I64(LEAD_BYTES)), size, I64(LEAD_BYTES))
    offset = builder.add(done, lead)
    start = builder.select(builder.icmp_signed("<", offset, size), panel, builder.sub(ahead, size))
    for line in range(0, count, CACHE_LINE):
        emit.prefetch(builder, builder.add(builder.add(start, offset), I64(line)))


def _emit_unpack(builder: ir.IRBuilder, layout: Layout, *values: Value) -> None:
    out, panel, column, blocks = values
    targets = Operand(emit.pointer(builder, out, F32), I64(GROUP))
    first, lane = builder.and_(column, I64(-REGISTER)), builder.and_(column, I64(REGISTER - 1))

    def own(register: Value) -> Value:
        chosen = builder.extract_element(register, lane)
        return emit.pick(builder, [0] * QUAD, builder.insert_element(register, chosen, I32(0)))

    with cgutils.for_range(builder, builder.mul(blocks, I64(layout.groups))) as loop:
        group = _group_at(builder, layout, panel, loop.index, first)
        for span, quads in enumerate(_spans(layout)):
            scale = own(group.scale(span))
            for quad in quads:
                word = builder.extract_element(group.codes(quad), lane)
                codes = builder.uitofp(builder.bitcast(word, retype(scale, I8)), scale.type)
                weights = builder.fmul(builder.fsub(codes, constant(codes, layout.zero)), scale)
                if layout.has_minimum:
                    weights = builder.fadd(weights, own(group.minimum()))
                emit.write(builder, targets.at(builder, loop.index, quad * QUAD), weights)


def _signature(arguments: int) -> ir.FunctionType:
    return ir.FunctionType(ir.VoidType(), [I64] * arguments)


def emit_module(layout: Layout) -> ir.Module:
    module = ir.Module()
    for body, arguments in (_emit_multiply, 9), (_emit_unpack, 4):
        function = ir.Function(module, _signature(arguments), body.__name__)
        builder = ir.IRBuilder(function.append_basic_block())
        body(builder, layout, *function.args)
        builder.ret_void()
    return module


@cache
def compile_layout(layout: Layout) -> tuple[int, ...]:
    """The addresses that `multiply_blocks` and `unpack_blocks` take first."""
    return compile_module(emit_module(layout))


def _call(builder: ir.IRBuilder, function: Value, *arguments: Value) -> None:
    builder.call(emit.pointer(builder, function, _signature(len(arguments))), arguments)


multiply_blocks = emit.primitive(types.void(*[types.int64] * 10))(_call)
"""(function, *out, *inputs, panel, blocks, rows, add, ahead), as `multiply` does for floats.

The inputs are [group, row], and their stride is from one group to the next.
"""
unpack_blocks = emit.primitive(types.void(*[types.int64] * 5))(_call)
"""(function, out, panel, column, blocks): one column's weights as float32."""
