"""Weights rounded to 8 or 4 bits, in the GGUF formats that give each 32 of them one scale."""

import math

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from tenuto.kernels.cpu import emit
from tenuto.kernels.cpu.blocks import LAYOUTS
from tenuto.kernels.cpu.compiler import kernel
from tenuto.kernels.cpu.emit import FLOAT16, FLOAT32, I8, I32, ROUNDER, Value, retype
from tenuto.kernels.cpu.int8 import GROUP
from tenuto.kernels.cpu.packing import FORMATS, Part
from tenuto.kernels.cpu.team import Member, TeamFunction, deal
from tenuto.kernels.cpu.vectors import (
    LANES,
    address,
    lane_max,
    lane_sum,
    load,
    maximum,
    read_number,
    spread,
    vector,
    write_number,
)
from tenuto.kernels.quantised import Quantised

_WEIGHTS_AT_ONCE = 1 << 22
_SMALLEST_SCALE = 2.0**-24
_LARGEST = 7 * 65504.0
"""A larger weight would need a scale beyond float16."""
_EXTREME_CODES = np.linspace(-7.125, -9, LANES, dtype=np.float32)
"""Each lane tries one."""


def at_most(type: Type | None, matrix: Part) -> Part:
    """Rounded to Q8_0 or Q4_0 if it has more bits. A format that has no layout becomes Q8_0.

    Raises OverflowError for weights that are not finite, or too large for these formats.
    """
    if isinstance(matrix, Quantised):
        if matrix.type not in LAYOUTS:
            return _rounded(matrix, type or Type.Q8_0)
        if type and sum(LAYOUTS[matrix.type].planes) <= sum(LAYOUTS[type].planes):
            return matrix
    return _rounded(matrix, type) if type else matrix


def _rounded(matrix: Part, type: Type) -> Quantised:
    """Its rows are filled up to whole groups."""
    *experts, outputs, inputs = matrix.shape
    groups, each = -(-inputs // GROUP), max(1, _WEIGHTS_AT_ONCE // inputs)
    out = np.empty((*experts, outputs, groups, GGML_QUANT_SIZES[type][1]), np.uint8)
    scratch = np.zeros((torch.get_num_threads(), groups * GROUP), np.float32)
    overflows = np.zeros(1, np.bool_)
    for expert in np.ndindex(*experts):
        for first in range(0, outputs, each):
            rows = *expert, slice(first, first + each)
            if isinstance(matrix, Quantised):
                given = Quantised(matrix.data[rows], matrix.type).dequantised()
            else:
                given = matrix[rows].contiguous()
            source = given.data_ptr(), FORMATS[given.dtype], inputs
            _rounding.run(len(scratch), source, scratch, type == Type.Q4_0, out[rows], overflows)
    if overflows[0]:
        raise OverflowError
    return Quantised(torch.from_numpy(out).flatten(-2), type)


@emit.primitive(types.void(types.int64, vector))
def _write_bytes(builder: ir.IRBuilder, at: Value, whole: Value) -> None:
    emit.write(
        builder, at, builder.trunc(builder.fptosi(whole, retype(whole, I32)), retype(whole, I8))
    )


@kernel
def _nearest(x: Value, inverse: Value, least: float, most: float) -> Value:
    return 0 - maximum(0 - maximum(x * inverse + ROUNDER - ROUNDER, least), -most)


@emit.primitive(types.float32(vector, vector, vector))
def _first_where_equal(builder: ir.IRBuilder, left: Value, right: Value, values: Value) -> Value:
    chosen = builder.extract_element(values, I32(LANES - 1))
    for lane in reversed(range(LANES - 1)):
        a, b, value = (builder.extract_element(v, I32(lane)) for v in (left, right, values))
        chosen = builder.select(builder.fcmp_ordered("==", a, b), value, chosen)
    return chosen


@kernel
def _four_bit_scale(weights: NDArray[np.float32], extreme: float) -> float:
    """Of those that make the extreme weight about -8, the scale with the least squared error.

    Each error counts by its weight's size, which keeps a model nearer to its own predictions.
    """
    inverses, products, squares = load(_EXTREME_CODES, 0) / extreme, spread(0), spread(0)
    for weight in weights:
        codes = _nearest(spread(weight), inverses, -8, 7)
        products = products + codes * (abs(weight) * weight)
        squares = squares + codes * codes * abs(weight)
    scales = products / squares
    explained = products * scales
    return _first_where_equal(explained, lane_max(explained), scales)  # type: ignore[no-any-return]


@TeamFunction
def _rounding(
    team: Member,
    source: tuple[int, int, int],
    scratch: NDArray[np.float32],
    is_four: bool,
    out: NDArray[np.uint8],
    overflows: NDArray[np.bool_],
) -> None:
    (start, format, inputs), x = source, scratch[team.number]
    size = 4 if format == FLOAT32 else 2
    for row in deal(team, len(out)):
        for i in range(inputs):
            x[i] = read_number(start + (row * inputs + i) * size, format)
        for group in range(out.shape[1]):
            low, high = load(x, group * GROUP), load(x, group * GROUP + LANES)
            top, bottom = lane_max(maximum(low, high)), lane_max(maximum(0 - low, 0 - high))
            if max(top, bottom) > _LARGEST or math.isnan(lane_sum(low + high)):
                overflows[0] = True
            block, scale = address(out, row, group, 0), max(top, bottom) / np.float32(127)
            if is_four and scale > 0:
                scale = _four_bit_scale(
                    x[group * GROUP :][:GROUP], top if top > bottom else -bottom
                )
            write_number(block, FLOAT16, scale if abs(scale) > _SMALLEST_SCALE else _SMALLEST_SCALE)
            inverse = np.float32(1) / read_number(block, FLOAT16)
            if is_four:
                first, second = _nearest(low, inverse, -8, 7), _nearest(high, inverse, -8, 7)
                _write_bytes(block + 2, first + 8 + (second + 8) * 16)
            else:
                _write_bytes(block + 2, _nearest(low, inverse, -127, 127))
                _write_bytes(block + 2 + LANES, _nearest(high, inverse, -127, 127))
