"""Kernels that take each token on its own. All compute in float32, whatever they read and write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenuto.kernels.cuda.launch import address, follow, launch, padded, programs
from tenuto.kernels.cuda.plan import Plan

TILE = 2048
"""About how many numbers one program takes."""
RUN = tl.constexpr(8)
"""Gate and up are one matrix, in which runs of this many rows alternate."""


def embed(table: Tensor, scale: float, step: Plan) -> Tensor:
    """The residual's first value."""
    out = table.new_empty(step.sizes.tokens, table.shape[1], dtype=torch.float32)
    by_rows(_embed, out, table, step.tokens, step.samplers, step.embeddings, step.count, scale)
    return out


class Residual:
    """The sum of the branches so far. The next norm adds the latest one, as it reads the rest."""

    def __init__(self, first: Tensor, count: Tensor, eps: float, dtype: torch.dtype) -> None:
        self._total, self._count, self._eps, self._dtype = first, count, eps, dtype
        self._latest: tuple[Tensor | None, Tensor | None] = None, None
        self.scale: float | None = None
        """Multiplies the sum once the latest branch has joined it."""

    def add(self, branch: Tensor, gain: Tensor | None) -> None:
        """The branch is normalised first, if it has a gain. A `normed` must follow each."""
        self._latest = branch, gain

    def normed(self, gain: Tensor | None) -> Tensor:
        """In the activations' dtype. With no gain, it is the sum as it is."""
        out = torch.empty_like(self._total, dtype=self._dtype)
        by_rows(
            _add_and_norm, out, self._total, *self._latest, self.scale, gain, self._count, self._eps
        )
        self._latest, self.scale = (None, None), None
        return out


def gate(both: Tensor, out: Tensor, count: Tensor, activation: str) -> Tensor:
    """The activated gate times up, from the product of their interleaved matrix."""
    by_rows(_gate, out, both, count, ACTIVATION=activation, BOTH=both.shape[1])
    return out


def by_rows(kernel, out, *args, **constants):
    """Launch a kernel whose programs each take `own_rows` of `out`."""
    tokens, width = out.shape
    rows = max(1, TILE // padded(width))
    launch(
        kernel, (programs(tokens, rows),), out, *args,
        WIDTH=width, ROWS=rows, COLUMNS=padded(width), num_warps=8, **constants,
    )  # fmt: skip


@triton.jit
def own_rows(count, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, used = tl.arange(0, COLUMNS)[None, :], row < tl.load(count)
    return row, column, used, used & (column < WIDTH)


@triton.jit
def token_ids(tokens, samplers, row, used):
    sampler = tl.load(samplers.to(tl.pointer_type(tl.int64)) + row, used, 0)
    latest = tl.load(sampler.to(tl.pointer_type(tl.int32)), sampler != 0, 0)
    return tl.where(sampler != 0, latest, tl.load(tokens + row, used, 0)).to(tl.int64)


@triton.jit
def _embed(
    out, table, tokens, samplers, embeddings, count, scale,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    follow(OVERLAP)
    row, column, used, inside = own_rows(count, WIDTH, ROWS, COLUMNS)
    token = token_ids(tokens, samplers, row, used)
    x = tl.load(table + token * WIDTH + column, inside & (token >= 0), 0.0).to(tl.float32)
    given = address(embeddings, tl.float32) + (-1 - token) * WIDTH + column
    x = tl.where(token >= 0, x * scale, tl.load(given, inside & (token < 0), 0.0))
    tl.store(out + row * WIDTH + column, x, inside)


@triton.jit
def _add_and_norm(
    out, residual, branch, branch_gain, scale, gain, count, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, column, _, inside = own_rows(count, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    if gain is not None:
        gains = tl.load(gain + column, column < WIDTH, 0.0)
    follow(OVERLAP)
    x = tl.load(residual + at, inside, 0.0)
    if branch is not None:
        y = tl.load(branch + at, inside, 0.0).to(tl.float32)
        if branch_gain is not None:
            y *= inverse_rms(y * y, eps, WIDTH) * tl.load(branch_gain + column, column < WIDTH, 0.0)
        x += y
        if scale is not None:
            x *= scale
        tl.store(residual + at, x, inside)
    if gain is not None:
        x *= inverse_rms(x * x, eps, WIDTH) * gains
    tl.store(out + at, x.to(out.dtype.element_ty), inside)


@triton.jit
def _gate(
    out, both, count, ACTIVATION: tl.constexpr, BOTH: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    follow(OVERLAP)  # For experts, `count` is not the plan's: an earlier kernel writes it.
    row, column, _, inside = own_rows(count, WIDTH, ROWS, COLUMNS)
    source = both + row * BOTH + column // RUN * RUN + column
    y = activate(tl.load(source, inside, 0.0), tl.load(source + RUN, inside, 0.0), ACTIVATION)
    tl.store(out + row * WIDTH + column, y, inside)


@triton.jit
def activate(gate, up, ACTIVATION: tl.constexpr):
    x = gate.to(tl.float32)
    # GELU's (1 + tanh(u)) / 2 is sigmoid(2u).
    opening = 1.5957691216057308 * (x + 0.044715 * x * x * x) if ACTIVATION == "gelu_tanh" else x
    return (x / (1 + tl.exp(-opening)) * up.to(tl.float32)).to(up.dtype)


@triton.jit
def inverse_rms(squares, eps, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(squares, 1)[:, None] / WIDTH + eps)
