"""The phases of a step that treat each token alone: norms, linear layers and logits.

Activations are float32 rows, padded with zeros to a multiple of WIDTH.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenuto.kernels.cpu.compiler import kernel
from tenuto.kernels.cpu.emit import INT8
from tenuto.kernels.cpu.int8 import INPUT_GROUP_BYTES, quantise
from tenuto.kernels.cpu.packing import Matrix
from tenuto.kernels.cpu.team import Member, deal
from tenuto.kernels.cpu.tiles import WIDTH, multiply
from tenuto.kernels.cpu.vectors import (
    LANES,
    address,
    exp,
    keep_first,
    lane_max,
    lane_sum,
    load,
    maximum,
    spread,
    store,
)

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

SET, ADD, SWIGLU = np.arange(3)
"""What `linear` does with its product. SWIGLU takes panels in pairs: a gate, and what it gates."""

BLOCK_ROWS = 96
"""How many rows of inputs stay in the cache while the weights stream past."""


@kernel
def rms_norm(
    team: Member, x: Floats, rows: int, gain: Floats, width: int, eps: float, out: Floats
) -> None:
    for row in deal(team, rows):
        squares = spread(0)
        for i in range(0, width, LANES):
            squares = squares + load(x, row, i) * load(x, row, i)
        scale = 1 / math.sqrt(lane_sum(squares) / width + eps)
        for i in range(0, len(gain), LANES):
            store(out, row, i, load(x, row, i) * scale * load(gain, i))


@kernel
def linear(
    team: Member, x: Floats, rows: int, weight: Matrix, mode: Any, out: Floats, spare: Floats
) -> None:
    """Multiply the first rows of x by a matrix. `spare` has room for those rows as int8."""
    inputs, stride = address(x, 0, 0), x.strides[0]
    if weight.format == INT8:
        inputs, stride = address(spare, 0, 0), weight.steps * INPUT_GROUP_BYTES
        for row in deal(team, rows):
            quantise(x, row, weight.steps, inputs + row * stride)
    parts = 2 if mode == SWIGLU else 1
    columns, panel_bytes = weight.panels // parts, weight.steps * weight.step_bytes
    blocks = (rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    for task in deal(team, blocks * columns):
        block, column = task // columns, task % columns
        first, end = block * rows // blocks, (block + 1) * rows // blocks
        for part in range(parts):
            panel = weight.address + (column * parts + part) * panel_bytes
            multiply(
                (address(out, first, (part * columns + column) * WIDTH), out.strides[0]),
                (inputs + first * stride, stride),
                (panel, weight.step_bytes),
                weight.format,
                end - first,
                weight.steps,
                mode == ADD,
                panel + panel_bytes,
            )
        if mode == SWIGLU:
            for row in range(first, end):
                for i in range(column * WIDTH, (column + 1) * WIDTH, LANES):
                    gate, up = load(out, row, i), load(out, row, columns * WIDTH + i)
                    store(out, row, i, gate / (1 + exp(0 - gate)) * up)


@kernel
def row_max(x: Floats, row: int, count: int) -> Any:
    whole = count - count % LANES
    top = keep_first(count - whole, load(x, row, whole), -math.inf)
    for i in range(0, whole, LANES):
        top = maximum(load(x, row, i), top)
    return lane_max(top)


@kernel
def summarise(team: Member, logits: Floats, count: int, best: Integers, log_totals: Floats) -> None:
    """Find each row's first highest score, and its logsumexp."""
    for row in deal(team, len(logits)):
        top, total = row_max(logits, row, count), spread(0)
        for i in range(0, count, LANES):
            total = total + keep_first(count - i, exp(load(logits, row, i) - top), 0)
        log_totals[row] = top + math.log(lane_sum(total))
        token = 0
        while token + LANES < count and lane_max(load(logits, row, token)) < top:
            token += LANES
        while token + 1 < count and logits[row, token] < top:
            token += 1
        best[row] = token
