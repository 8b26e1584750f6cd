"""The phases of a step that treat each token alone: embedding, norms, linear layers and logits.

Activations are float32 rows, padded with zeros to a multiple of WIDTH.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenuto.kernels.cpu.block_multiply import multiply_blocks
from tenuto.kernels.cpu.compiler import inlined, kernel
from tenuto.kernels.cpu.int8 import INPUT_GROUP_BYTES, quantise
from tenuto.kernels.cpu.packing import Matrix, panel_at, unpack_row
from tenuto.kernels.cpu.team import Member, deal, share_of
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

SET, ADD, SWIGLU, GEGLU = np.arange(4)
"""What becomes of a result. The last two take panels in pairs: a gate, and what it gates."""

WEIGHT, BIAS = A, B = range(2)
"""The two matrices of a linear layer, and those of a LoRA. One that is absent has no panels."""

BLOCK_ROWS = 96
"""How many rows of inputs stay in the cache while the weights stream past."""

_ONE = np.ones(1, np.float32)


class Active(NamedTuple):
    """The rows that a linear layer works on, and its scratch space for them."""

    total: int
    adapted: Integers
    """Adapter i has the rows from `adapted[i]` to `adapted[i + 1]`."""
    quantised: Floats
    reduced: Floats
    """Each row times its adapter's A."""


@kernel
def embed(
    team: Member, table: Matrix, scale: float, tokens: Integers, given: Floats, out: Floats
) -> None:
    for row in deal(team, len(tokens)):
        token, x, hidden = tokens[row], out[row], given.shape[1]
        if token >= 0:
            unpack_row(table, token, x)
        for i in range(hidden):
            x[i] = x[i] * np.float32(scale) if token >= 0 else given[~token, i]
        for i in range(hidden, len(x)):
            x[i] = 0


@inlined
def inverse_rms(x: Floats, row: int, start: int, width: int, eps: float) -> float:
    squares = spread(0)
    for i in range(0, width, LANES):
        values = keep_first(width - i, load(x, row, start + i), 0)
        squares = squares + values * values
    return 1 / math.sqrt(lane_sum(squares) / width + eps)


@kernel
def rms_norm(
    team: Member, x: Floats, rows: int, gain: Floats, width: int, eps: float, mode: Any, out: Floats
) -> None:
    for row in deal(team, rows):
        scale = inverse_rms(x, row, 0, width, eps)
        for i in range(0, (width + WIDTH - 1) // WIDTH * WIDTH, LANES):
            normed = load(x, row, i) * scale * load(gain, i)
            store(out, row, i, load(out, row, i) + normed if mode == ADD else normed)


@inlined
def zero_padding(x: Floats, row: int, width: int) -> None:
    for i in range(width, (width + WIDTH - 1) // WIDTH * WIDTH):
        x[row, i] = 0


@inlined
def product(
    out: Any, inputs: Any, matrix: Matrix, index: int, rows: int, add: Any, ahead: int = 0
) -> None:
    """Multiply by one panel, and meanwhile fetch from `ahead`, or else the next panel."""
    panel, ahead = panel_at(matrix, index), ahead or panel_at(matrix, index + 1).address
    start, steps = panel.address, panel.steps
    if panel.multiply:
        multiply_blocks(
            panel.multiply, out[0], out[1], inputs[0], inputs[1], start, steps, rows, add, ahead
        )
    else:
        multiply(out, inputs, (start, panel.step_bytes), panel.format, rows, steps, add, ahead)


@inlined
def rows_at(x: Floats, row: int, panel: int) -> tuple[int, int]:
    return address(x, row, panel * WIDTH), x.strides[0]


@inlined
def add_lora(
    lora: Any, panel: int, reduced: Floats, low: int, high: int, out: Floats, place: int
) -> None:
    """For the rows from `low` to `high`, add their product with a panel of B at `place`."""
    if low < high and lora[B].panels:
        source, target = rows_at(reduced, low, 0), rows_at(out, low, place)
        product(target, source, lora[B], panel, high - low, np.bool_(True))


@inlined
def activate(gate: Any, mode: Any) -> Any:
    """Both activations are the gate times a sigmoid."""
    steep = gate
    if mode == GEGLU:
        # Any lower, and the result would be subnormal and slow.
        steep = maximum(gate * (1 + gate * gate * 0.044715) * math.sqrt(8 / math.pi), -60)
    return gate / (1 + exp(0 - steep))


@inlined
def gate_panel(x: Floats, first: int, end: int, panel: int, panels: int, mode: Any) -> None:
    """What a panel of gates gates lies `panels` further on."""
    for row in range(first, end):
        for i in range(panel * WIDTH, (panel + 1) * WIDTH, LANES):
            store(x, row, i, activate(load(x, row, i), mode) * load(x, row, panels * WIDTH + i))


@inlined
def quantise_rows(team: Member, x: Floats, rows: int, weight: Matrix, out: Floats) -> None:
    if weight.groups:
        for row in deal(team, rows):
            target, stride = _quantised_at(out, row, rows)
            quantise(x, row, weight.groups, target, stride)


@inlined
def _quantised_at(quantised: Floats, row: int, rows: int) -> tuple[int, int]:
    """They are [group, row]. An odd stride keeps a row's groups out of one set of the cache."""
    return address(quantised, 0, 0) + row * INPUT_GROUP_BYTES, (rows | 1) * INPUT_GROUP_BYTES


@inlined
def inputs_for(
    weight: Matrix, panel: int, x: Floats, quantised: Floats, row: int, rows: int
) -> Any:
    """From this one of the `rows` on, in the form that a panel multiplies."""
    if panel_at(weight, panel).multiply:
        return _quantised_at(quantised, row, rows)
    return rows_at(x, row, 0)


@kernel
def linear(
    team: Member, x: Floats, rows: Active, layer: Any, loras: Any, mode: Any, out: Floats, then: Any
) -> None:
    """Multiply rows of x by a weight, then add its bias and each row's own LoRA.

    A thread ends its share by fetching the start of its share of `then`, the next linear layer.
    """
    weight, bias, (total, adapted, quantised, reduced) = layer[WEIGHT], layer[BIAS], rows
    blocks = (total + BLOCK_ROWS - 1) // BLOCK_ROWS
    # For a plain False and True, Numba would compile more copies of the multiply.
    overwrite, add = np.bool_(False), np.bool_(True)

    quantise_rows(team, x, total, weight, quantised)
    if len(loras):
        for task in deal(team, blocks * len(loras)):
            block, i = task // len(loras), task % len(loras)
            low = max(block * total // blocks, adapted[i])
            high = min((block + 1) * total // blocks, adapted[i + 1])
            for panel in range(loras[i, A].panels if low < high else 0):
                source, target = rows_at(x, low, 0), rows_at(reduced, low, panel)
                product(target, source, loras[i, A], panel, high - low, overwrite)

    parts = 2 if mode >= SWIGLU else 1
    columns, ones = weight.panels // parts, (address(_ONE, 0), np.int64(0))
    last_task = min((team.number + 1) * share_of(team, blocks * columns), blocks * columns) - 1
    next_panel = team.number * share_of(team, then[WEIGHT].panels)
    for task in deal(team, blocks * columns):
        block, column = task // columns, task % columns
        first, end = block * total // blocks, (block + 1) * total // blocks
        for part in range(parts):
            panel, place = column * parts + part, part * columns + column
            source, target = (
                inputs_for(weight, panel, x, quantised, first, total),
                rows_at(out, first, place),
            )
            is_last = task == last_task and part == parts - 1
            ahead = panel_at(then[WEIGHT], next_panel).address if is_last else 0
            product(target, source, weight, panel, end - first, mode == ADD, ahead)
            if bias.panels:
                product(target, ones, bias, panel, end - first, add)
            for i in range(len(loras)):
                low, high = max(first, adapted[i]), min(end, adapted[i + 1])
                add_lora(loras[i], panel, reduced, low, high, out, place)
        if parts == 2:
            gate_panel(out, first, end, column, columns, mode)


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
