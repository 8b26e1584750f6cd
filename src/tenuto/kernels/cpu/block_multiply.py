"""The multiply for quantised weights. It is compiled for a layout when that is first used.

A group of weights is unpacked once, into registers, and every row of inputs then passes through
the same code. Each output adds its groups in order, so a token's bits do not depend on its batch.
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


def _spans(layout: Layout) -> list[slice]:
    """The quads of a group that share each scale."""
    quads = layout.span // QUAD
    return [slice(first, first + quads) for first in range(0, GROUP // QUAD, quads)]


def _group_at(
    builder: ir.IRBuilder, layout: Layout, panel: Value, number: Value, column: Value
) -> _Group:
    block, index = (divide(number, I64(layout.groups)) for divide in (builder.udiv, builder.urem))
    blocks = Operand(emit.pointer(builder, panel, I8), I64(layout.block_bytes))
    return _Group(builder, layout, blocks.at(builder, block), index, column)


def _emit_multiply(builder: ir.IRBuilder, layout: Layout, *values: Value) -> None:
    out_start, out_stride, inputs_start, inputs_stride, panel, blocks, rows, add, ahead = values
    out = Operand(emit.pointer(builder, out_start, I8), out_stride)
    inputs = Operand(emit.pointer(builder, inputs_start, I8), inputs_stride)
    with cgutils.for_range(
        builder, builder.select(builder.trunc(add, ir.IntType(1)), I64(0), rows)
    ) as row:
        emit.write(builder, out.at(builder, row.index), ir.VectorType(F32, WIDTH)(None))
    size, share = builder.mul(blocks, I64(layout.block_bytes)), layout.block_bytes // layout.groups
    with cgutils.for_range(builder, builder.mul(blocks, I64(layout.groups))) as group:
        _prefetch(builder, panel, size, ahead, builder.mul(group.index, I64(share)), share)
        own_inputs = Operand(inputs.at(builder, group.index), I64(INPUT_GROUP_BYTES))
        width = I64(_PARTS * REGISTER)
        with cgutils.for_range_slice(builder, I64(0), I64(WIDTH), width) as (first, _):
            columns = [builder.add(first, I64(part * REGISTER)) for part in range(_PARTS)]
            parts = [_group_at(builder, layout, panel, group.index, each) for each in columns]
            _add_group(builder, layout, parts, own_inputs, out, rows)


def _prefetch(
    builder: ir.IRBuilder, panel: Value, size: Value, ahead: Value, done: Value, count: int
) -> None:
    """Further on in the panel, or near its end, in the one that is read next."""
    lead = builder.select(builder.icmp_signed("<", size, I64(LEAD_BYTES)), size, I64(LEAD_BYTES))
    offset = builder.add(done, lead)
    start = builder.select(builder.icmp_signed("<", offset, size), panel, builder.sub(ahead, size))
    for line in range(0, count, CACHE_LINE):
        emit.prefetch(builder, builder.add(builder.add(start, offset), I64(line)))


def _add_group(
    builder: ir.IRBuilder,
    layout: Layout,
    parts: list[_Group],
    inputs: Operand,
    out: Operand,
    rows: Value,
) -> None:
    spans, zero = _spans(layout), layout.zero - int8.surplus(layout.bits)
    codes = [[part.codes(quad) for quad in range(GROUP // QUAD)] for part in parts]
    scales = [[part.scale(span) for span in range(len(spans))] for part in parts]
    minimums = [part.minimum() for part in parts if layout.has_minimum]
    with cgutils.for_range(builder, rows) as row:

        def given(offset: int, element: ir.Type = I32) -> Value:
            return repeat(builder, inputs.at(builder, row.index, offset), element)

        quads, sums = [given(at) for at in range(0, GROUP, QUAD)], [given(int8.SUM_AT)]
        if len(spans) == 2:
            half = given(int8.HALF_SUM_AT)
            sums = [half, builder.sub(sums[0], half)]
        starts = [builder.mul(each, constant(each, zero)) for each in sums]
        row_scale, row_sum = given(int8.SCALE_AT, F32), given(int8.SCALED_SUM_AT, F32)
        for i, part in enumerate(parts):
            place = out.at(builder, row.index, builder.mul(part.column, I64(4)))
            total = emit.read(builder, place, F32, REGISTER)
            for span, start, scale in zip(spans, starts, scales[i], strict=True):
                dot = int8.dot(builder, start, codes[i][span], quads[span], layout.bits)
                terms = builder.sitofp(dot, total.type), builder.fmul(scale, row_scale)
                total = emit.multiply_add(builder, *terms, total)
            if minimums:
                total = emit.multiply_add(builder, minimums[i], row_sum, total)
            emit.write(builder, place, total)


def _emit_unpack(builder: ir.IRBuilder, layout: Layout, *values: Value) -> None:
    out, panel, column, blocks = values
    floats = emit.pointer(builder, out, F32)
    first, lane = builder.and_(column, I64(-REGISTER)), builder.and_(column, I64(REGISTER - 1))

    def own(register: Value) -> Value:
        single = retype(register, register.type.element)(None)
        chosen = builder.extract_element(register, lane)
        return emit.pick(builder, [0] * QUAD, builder.insert_element(single, chosen, I32(0)))

    with cgutils.for_range(builder, builder.mul(blocks, I64(layout.groups))) as loop:
        group = _group_at(builder, layout, panel, loop.index, first)
        target = builder.gep(floats, [builder.mul(loop.index, I64(GROUP))])
        for span, quads in enumerate(_spans(layout)):
            scale = own(group.scale(span))
            for quad in range(quads.start, quads.stop):
                word = builder.extract_element(group.codes(quad), lane)
                codes = builder.uitofp(builder.bitcast(word, retype(scale, I8)), scale.type)
                weights = builder.fmul(builder.fsub(codes, constant(codes, layout.zero)), scale)
                if layout.has_minimum:
                    weights = builder.fadd(weights, own(group.minimum()))
                emit.write(builder, builder.gep(target, [I64(quad * QUAD)]), weights)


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
