"""The small phases that only some families have: gates, caps, scales and per-layer inputs."""

import math
from typing import Any

from tenuto.kernels.cpu import model as at
from tenuto.kernels.cpu.attention import Cache, Heads
from tenuto.kernels.cpu.compiler import inlined, kernel
from tenuto.kernels.cpu.layers import (
    ADD,
    SET,
    WEIGHT,
    Active,
    Floats,
    Integers,
    activate,
    inverse_rms,
    linear,
    rms_norm,
    zero_padding,
)
from tenuto.kernels.cpu.model import Model
from tenuto.kernels.cpu.packing import unpack_row
from tenuto.kernels.cpu.team import Member, deal
from tenuto.kernels.cpu.vectors import LANES, exp, keep_first, load, store


@kernel
def norm_values(team: Member, cache: Cache, heads: Heads, from_keys: bool, eps: float) -> None:
    x, dim, width = heads.qkv, cache.head_dim, cache.heads * cache.head_dim
    values = heads.queries * heads.stride + width
    for row in deal(team, len(cache.views)):
        for target in range(values, values + width, dim):
            source = target - width if from_keys else target
            scale = inverse_rms(x, row, source, dim, eps)
            for i in range(0, dim, LANES):
                normed = load(x, row, source + i) * scale
                store(x, row, target + i, keep_first(dim - i, normed, load(x, row, target + i)))


@kernel
def gate_heads(team: Member, heads: Heads, dim: int, tokens: Integers, mixed: Floats) -> None:
    """Apply each head's gate if it has one, and clear what a wider layer left in the row."""
    for row in deal(team, len(tokens)):
        own = row if heads.is_compact else tokens[row]
        for head in range(heads.queries if heads.stride > dim else 0):
            for i in range(0, dim, LANES):
                gate = load(heads.qkv, own, head * heads.stride + dim + i)
                values = load(mixed, row, head * dim + i)
                gated = keep_first(dim - i, values / (1 + exp(0 - gate)), values)
                store(mixed, row, head * dim + i, gated)
        zero_padding(mixed, row, heads.queries * dim)


@kernel
def make_layer_inputs(
    team: Member, model: Model, tokens: Integers, projected: Floats, out: Floats
) -> None:
    width = model.layer_inputs
    # The projection is meant to be divided by sqrt(hidden), which changes its norm only by this.
    eps = model.norm_eps * model.hidden
    for row in deal(team, len(tokens)):
        unpack_row(model.ends[at.INPUT_EMBEDDING, WEIGHT], max(tokens[row], 0), out[row])
        for start in range(0, len(model.matrices) * width, width):
            scale = inverse_rms(projected, row, start, width, eps)
            for i in range(0, width, LANES):
                own, gain = load(out, row, start + i), load(model.gains, 0, at.INPUT_NORM, i)
                total = load(projected, row, start + i) * scale * gain + own * math.sqrt(width)
                store(out, row, start + i, keep_first(width - i, total * math.sqrt(0.5), own))


@inlined
def add_layer_input(
    team: Member,
    model: Model,
    layer: int,
    tokens: Integers,
    rows: Active,
    loras: Any,
    inputs: Floats,
    scratch: tuple[Floats, Floats],
    x: Floats,
) -> None:
    (gated, branch), width = scratch, model.layer_inputs
    gate, output = model.matrices[layer, at.INPUT_GATE], model.matrices[layer, at.INPUT_OUTPUT]
    linear(team, x, rows, gate, loras[at.INPUT_GATE], SET, gated, output)
    for row in deal(team, rows.total):
        for i in range(0, width, LANES):
            own = load(inputs, tokens[row], layer * width + i)
            store(gated, row, i, activate(load(gated, row, i), model.gating) * own)
        zero_padding(gated, row, width)
    linear(team, gated, rows, output, loras[at.INPUT_OUTPUT], SET, branch, output)
    gain = model.gains[layer, at.INPUT_OUTPUT_NORM]
    rms_norm(team, branch, rows.total, gain, model.hidden, model.norm_eps, ADD, x)


@kernel
def scale_rows(team: Member, x: Floats, rows: int, scale: float) -> None:
    for row in deal(team, rows):
        for i in range(0, x.shape[1], LANES):
            store(x, row, i, load(x, row, i) * scale)


@kernel
def cap_logits(team: Member, logits: Floats, count: int, cap: float) -> None:
    for row in deal(team, len(logits)):
        for i in range(0, count, LANES):
            store(logits, row, i, cap - 2 * cap / (1 + exp(load(logits, row, i) * (2 / cap))))
