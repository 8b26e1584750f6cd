"""`norms` in Triton: each reads and writes its rows once, and computes in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 8192
"""About how many numbers one program takes."""


def add_and_norm(
    residual: Tensor, update: Tensor, gate: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    out, count = torch.empty_like(residual), residual.shape[:-1].numel()
    tile = _tile(len(weight))
    with torch.cuda.device(out.device):
        _add_and_norm[(triton.cdiv(count, tile["ROWS"]),)](
            residual, update, gate, weight, bias, out, count, eps, **tile
        )
    return out


def norm_and_rotate(qkv: Tensor, weights: Tensor, cos_sin: Tensor, eps: float) -> None:
    branches, tokens, _, width = qkv.shape
    count, tile = branches * tokens, _tile(width)
    with torch.cuda.device(qkv.device):
        _norm_and_rotate[(triton.cdiv(count, tile["ROWS"]), 2)](
            qkv, weights, cos_sin, count, tokens, eps, HEAD_DIM=2 * cos_sin.shape[1], **tile
        )


def build(device: torch.device, dtype: torch.dtype, width: int, head_dim: int) -> None:
    """Compile and load both kernels, by running them on one token."""
    qkv = torch.zeros(1, 1, 3, width, dtype=dtype, device=device)
    residual, update, vector = (qkv.new_zeros(size) for size in ((1, width), (1, width), width))
    add_and_norm(residual, update, vector, vector, vector, 1.0)
    cos_sin = qkv.new_zeros(1, head_dim // 2, 2, dtype=torch.float32)
    norm_and_rotate(qkv, qkv.new_zeros(2, width), cos_sin, 1.0)


def _tile(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    shape = {"WIDTH": width, "COLUMNS": columns, "ROWS": max(1, TILE // columns)}
    return shape | {"num_warps": 8, "enable_fp_fusion": True}


@triton.jit(do_not_specialize=["count"])
def _add_and_norm(
    residual, update, gate, weight, bias, out, count, eps,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    in_row = columns < WIDTH
    places, inside = rows * WIDTH + columns, (rows < count) & in_row

    x = _load(residual + places, inside)
    x += _load(gate + columns, in_row) * _load(update + places, inside)
    tl.store(residual + places, x, inside)

    x = tl.where(in_row, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    x = x * _load(weight + columns, in_row) + _load(bias + columns, in_row)
    tl.store(out + places, x, inside)


@triton.jit(do_not_specialize=["count", "tokens"])
def _norm_and_rotate(
    qkv, weights, cos_sin, count, tokens, eps,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    part = tl.program_id(1)  # Queries or keys.
    columns = tl.arange(0, COLUMNS)[None, :]
    in_row = columns < WIDTH
    places, inside = (rows * 3 + part) * WIDTH + columns, (rows < count) & in_row

    x = _load(qkv + places, inside)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    x *= _load(weights + part * WIDTH + columns, in_row)

    turns = _load(cos_sin + rows % tokens * HEAD_DIM + columns % HEAD_DIM, inside)
    cos, sin = tl.split(tl.reshape(turns, (ROWS, COLUMNS // 2, 2)))
    real, imaginary = tl.split(tl.reshape(x, (ROWS, COLUMNS // 2, 2)))
    turned = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    tl.store(qkv + places, tl.reshape(turned, (ROWS, COLUMNS)), inside)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)
