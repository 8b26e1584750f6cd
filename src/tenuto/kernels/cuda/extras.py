"""The small kernels that only some families have: gates, a cap and per-layer inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenuto.kernels.architecture import Architecture
from tenuto.kernels.cuda.launch import follow, launch, programs
from tenuto.kernels.cuda.plan import Plan
from tenuto.kernels.cuda.rows import TILE, activate, by_rows, inverse_rms, own_rows, token_ids


def gate_heads(mixed: Tensor, qkv: Tensor, count: Tensor, heads: int) -> None:
    """Multiply each head's result by the sigmoid of what follows its query."""
    by_rows(_gate_heads, mixed, qkv, count, STRIDE=qkv.shape[1], DIM=mixed.shape[1] // heads)


def cap(logits: Tensor, count: Tensor, limit: float) -> None:
    vocab, columns = logits.shape[1], TILE // 2
    launch(_cap, (programs(vocab, columns),), logits, count, limit, VOCAB=vocab, COLUMNS=columns)


def layer_inputs(
    projected: Tensor, table: Tensor, gain: Tensor, step: Plan, shape: Architecture
) -> Tensor:
    """[token, layer * width]. A token that brings its own embedding looks up row 0."""
    out = torch.empty_like(projected)
    by_rows(
        _layer_inputs, out.view(-1, shape.layer_inputs), projected, table, gain,
        step.tokens, step.samplers, step.count, shape.hidden**-0.5, float(shape.norm_eps),
        LAYERS=shape.layers,
    )  # fmt: skip
    return out


def gate_input(gates: Tensor, inputs: Tensor, layer: int, count: Tensor, activation: str) -> Tensor:
    out = torch.empty_like(gates)
    by_rows(
        _gate_input, out, gates, inputs, layer, count, STRIDE=inputs.shape[1], ACTIVATION=activation
    )
    return out


@triton.jit
def _gate_heads(
    mixed, qkv, count, STRIDE: tl.constexpr, DIM: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, column, _, inside = own_rows(count, WIDTH, ROWS, COLUMNS)
    follow(OVERLAP)
    gate = tl.load(qkv + row * STRIDE + (column // DIM + 1) * DIM + column, inside, 0.0)
    at = mixed + row * WIDTH + column
    tl.store(at, tl.load(at, inside, 0.0).to(tl.float32) * tl.sigmoid(gate.to(tl.float32)), inside)


@triton.jit
def _cap(logits, count, limit, VOCAB: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr):
    column, rows = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.load(count)
    follow(OVERLAP)
    for first in range(0, rows, 4):
        row = first + tl.arange(0, 4)[:, None]
        at, inside = logits + row * VOCAB + column, (row < rows) & (column < VOCAB)
        tanh = 2 * tl.sigmoid(tl.load(at, inside, 0.0) * (2 / limit)) - 1
        tl.store(at, limit * tanh, inside)


@triton.jit
def _layer_inputs(
    out, projected, table, gain, tokens, samplers, count, scale, eps, LAYERS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # A row is one token's input to one layer.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, used = tl.arange(0, COLUMNS)[None, :], row < tl.load(count) * LAYERS
    inside = used & (column < WIDTH)
    follow(OVERLAP)
    token = tl.maximum(token_ids(tokens, samplers, row // LAYERS, used), 0)
    own = tl.load(table + (token * LAYERS + row % LAYERS) * WIDTH + column, inside, 0.0)
    x = tl.load(projected + row * WIDTH + column, inside, 0.0).to(tl.float32) * scale
    x *= inverse_rms(x * x, eps, WIDTH) * tl.load(gain + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, (x + own.to(tl.float32) * WIDTH**0.5) * 0.5**0.5, inside)


@triton.jit(do_not_specialize=["layer"])
def _gate_input(
    out, gates, inputs, layer, count, STRIDE: tl.constexpr, ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, column, _, inside = own_rows(count, WIDTH, ROWS, COLUMNS)
    follow(OVERLAP)
    gate = tl.load(gates + row * WIDTH + column, inside, 0.0)
    own = tl.load(inputs + row * STRIDE + layer * WIDTH + column, inside, 0.0)
    tl.store(out + row * WIDTH + column, activate(gate, own, ACTIVATION), inside)
