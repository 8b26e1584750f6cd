"""Kernels that take each token on its own. All compute in float32, whatever they read and write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048
"""About how many numbers one program takes."""
OPTIONS = {"enable_fp_fusion": True}
"""For every launch, since the default differs between Triton's versions."""


def padded(size: int) -> int:
    """Triton's tiles have powers of two for sides."""
    return 1 << (size - 1).bit_length()


def programs(items: int, each: int) -> int:
    return -(-items // each)


def add_and_norm(
    x: Tensor,
    branch: Tensor | None,
    branch_gain: Tensor | None,
    gain: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    """Add a branch, normalised if it has a gain, to the residual `x`; return `x` normalised."""
    count, width = x.shape
    out, rows = torch.empty_like(x, dtype=dtype), max(1, TILE // padded(width))
    _add_and_norm[(programs(count, rows),)](
        x, branch, branch_gain, gain, out, count, eps,
        WIDTH=width, ROWS=rows, COLUMNS=padded(width), num_warps=8, **OPTIONS,
    )  # fmt: skip
    return out


def gate(both: Tensor, activation: str) -> Tensor:
    """[tokens, gate then up] to the activated gate times up."""
    out = both.new_empty(len(both), both.shape[1] // 2)
    _gate[(programs(out.numel(), TILE),)](
        both, out, len(out),
        WIDTH=out.shape[1], GELU=activation == "gelu_tanh", BLOCK=TILE, **OPTIONS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _add_and_norm(
    residual, branch, branch_gain, gain, out, count, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
    x = tl.load(residual + at, inside, 0.0)
    if branch is not None:
        y = tl.load(branch + at, inside, 0.0).to(tl.float32)
        if branch_gain is not None:
            y *= inverse_rms(y * y, eps, WIDTH) * tl.load(branch_gain + column, column < WIDTH, 0.0)
        x += y
        tl.store(residual + at, x, inside)
    x *= inverse_rms(x * x, eps, WIDTH) * tl.load(gain + column, column < WIDTH, 0.0)
    tl.store(out + at, x.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def _gate(both, out, count, WIDTH: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count.to(tl.int64) * WIDTH
    source = both + at // WIDTH * WIDTH + at
    x = tl.load(source, inside, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    # GELU's (1 + tanh(u)) / 2 is sigmoid(2u).
    opening = 1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x
    tl.store(out + at, (x * tl.sigmoid(opening) * up).to(out.dtype.element_ty), inside)


@triton.jit
def inverse_rms(squares, eps, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(squares, 1)[:, None] / WIDTH + eps)
