"""x @ weight.T, in which a row's bits do not depend on the other rows or on how many there are.

The tensor cores add 16 products at a time to a float32 total, in the order of the inputs. A tile's
shape changes only who computes an output. So the tile may follow the batch, as long as no two
programs share one output's sum, which is how cuBLAS speeds up small batches.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.tools.tensor_descriptor import TensorDescriptor

from tenuto.kernels.cuda.launch import follow, gpu, is_hopper, launch, programs
from tenuto.kernels.cuda.rows import RUN, activate
from tenuto.kernels.cuda.tiles import SCALED_INPUTS, Tile, tile_for
from tenuto.kernels.roles import Scaled


class Matrix(NamedTuple):
    weight: Tensor
    """[..., outputs, inputs], in the activations' dtype, or else the bytes of FP8 (E4M3)."""
    scales: Tensor | None = None
    """For FP8, float32 [..., inputs / SCALED_INPUTS, outputs]."""
    bias: Tensor | None = None


def matmul(
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    count: Tensor,
    activation: str | None = None,
    tile: Tile | None = None,
) -> Tensor:
    """Fill the first `count` rows of `out`; later ones may get garbage.

    With an `activation`, the matrix is gate and up, `interleaved`, and the result is `gate`'s.
    """
    (rows, inputs), outputs = x.shape, len(matrix.weight)
    tile = tile or tile_for(rows, outputs, x.dtype, matrix.scales is not None)
    operands: list[Any] = [x, matrix.weight, out]
    tma = tile.tma and all(each.stride(0) * each.itemsize % 16 == 0 for each in operands)
    if tma:
        width = tile.outputs // 2 if activation else tile.outputs
        blocks = [tile.rows, tile.depth], [tile.outputs, tile.depth], [tile.rows, width]
        operands = list(map(TensorDescriptor.from_tensor, operands, blocks))
    tiles, processors = (
        programs(rows, tile.rows) * programs(outputs, tile.outputs),
        gpu().multi_processor_count,
    )
    launch(
        _matmul, (min(tiles, processors) if tile.persistent else tiles,),
        *operands, matrix.scales, matrix.bias, count, outputs, inputs, out.shape[1],
        ROWS=tile.rows, OUTPUTS=tile.outputs, DEPTH=tile.depth, EVEN=inputs % tile.depth == 0,
        SWAPPED=tile.swapped, TMA=tma, PERSISTENT=tile.persistent, ACTIVATION=activation,
        NATIVE_FP8=is_hopper(), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def row_scales(matrix: Scaled) -> Tensor | None:
    """[..., outputs, inputs / SCALED_INPUTS], or None if its blocks end inside such runs."""
    (outputs, inputs), (rows, columns) = matrix.values.shape[-2:], matrix.block
    if columns < inputs and columns % SCALED_INPUTS:
        return None
    runs = torch.arange(0, inputs, SCALED_INPUTS) // columns
    return matrix.scales[..., runs].repeat_interleave(rows, -2)[..., :outputs, :]


def interleaved(gate: Tensor, up: Tensor) -> Tensor:
    """Their rows in alternating runs, so that one thread comes to hold both halves of a unit."""
    spare = (0, 0, 0, -gate.shape[-2] % RUN.value)
    runs = [pad(each, spare).unflatten(-2, (-1, RUN.value)) for each in (gate, up)]
    return torch.stack(runs, -3).flatten(-4, -2)


@triton.jit
def _matmul(
    x, weight, out, scales, bias, count, outputs, inputs, width,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr,
    SWAPPED: tl.constexpr, TMA: tl.constexpr, PERSISTENT: tl.constexpr, ACTIVATION: tl.constexpr,
    NATIVE_FP8: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    rows = tl.load(count)
    follow(OVERLAP)
    row_tiles = tl.cdiv(rows, ROWS)
    tiles = row_tiles * tl.cdiv(outputs, OUTPUTS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        # Neighbouring programs take the same weights, so that only one reads them from memory.
        first_row, first_output = tile % row_tiles * ROWS, tile // row_tiles * OUTPUTS
        output = first_output + tl.arange(0, OUTPUTS)
        total = tl.zeros([OUTPUTS, ROWS] if SWAPPED else [ROWS, OUTPUTS], tl.float32)
        for step in range(tl.cdiv(inputs, DEPTH)):
            if TMA:
                a, b = x.load([first_row, step * DEPTH]), weight.load([first_output, step * DEPTH])
            else:
                a = load_rows(x, first_row + tl.arange(0, ROWS), rows, step, inputs, DEPTH, EVEN)
                b = load_rows(weight, output, outputs, step, inputs, DEPTH, EVEN)
            total = accumulate(a, b, total, scales, step, output, outputs, SWAPPED, NATIVE_FP8)
        y = total.T if SWAPPED else total
        if bias is not None:
            y += tl.load(bias + output, output < outputs, 0.0).to(tl.float32)[None, :]
        y = y.to(out.dtype if TMA else out.dtype.element_ty)
        if ACTIVATION is not None:
            y, first_output = activate_runs(y, ACTIVATION), first_output // 2
        if TMA:
            out.store([first_row, first_output], y)
        else:
            row = first_row + tl.arange(0, ROWS)[:, None]
            column = first_output + tl.arange(0, y.shape[1])[None, :]
            tl.store(out + row.to(tl.int64) * width + column, y, (row < rows) & (column < width))


@triton.jit
def load_rows(matrix, row, rows, step, inputs, DEPTH: tl.constexpr, EVEN: tl.constexpr):
    column = step * DEPTH + tl.arange(0, DEPTH)[None, :]
    inside = row[:, None] < rows if EVEN else (row[:, None] < rows) & (column < inputs)
    return tl.load(matrix + row[:, None].to(tl.int64) * inputs + column, inside, 0)


@triton.jit
def accumulate(
    a, b, total, scales, step, output, outputs, SWAPPED: tl.constexpr, NATIVE_FP8: tl.constexpr
):
    if scales is None:
        total = _dot(a, b, total, SWAPPED)
    else:
        part = _dot(a, _widen(b, NATIVE_FP8).to(a.dtype), tl.zeros_like(total), SWAPPED)
        scale = tl.load(scales + step * outputs + output, output < outputs, 0.0)
        total = tl.fma(part, scale[:, None] if SWAPPED else scale[None, :], total)
    return total


@triton.jit
def activate_runs(y, ACTIVATION: tl.constexpr):
    """Half as many columns, from a tile of an `interleaved` matrix's product."""
    runs = y.reshape(y.shape[0], y.shape[1] // 2 // RUN, 2, RUN).permute(0, 1, 3, 2)
    gate, up = tl.split(runs.reshape(y.shape[0], y.shape[1] // 2, 2))
    return activate(gate, up, ACTIVATION)


@triton.jit
def _dot(a, b, total, SWAPPED: tl.constexpr):
    left, right = (b, a) if SWAPPED else (a, b)
    return tl.dot(left, right.T, total, input_precision="ieee")


@triton.jit
def _widen(fp8, NATIVE: tl.constexpr):
    """E4M3's bytes as float16, exactly."""
    if NATIVE:
        wide = fp8.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # The same fields in float16's places give the value over 256, subnormals included.
        bits = fp8.to(tl.uint16)
        wide = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
    return wide
