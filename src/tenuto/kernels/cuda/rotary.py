"""From a layer's projections to queries, and to keys and values in their pages."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenuto.kernels.architecture import Architecture, Rope
from tenuto.kernels.cuda import plan
from tenuto.kernels.cuda.attention import Pages
from tenuto.kernels.cuda.rows import OPTIONS, TILE, inverse_rms, padded, programs
from tenuto.memory.layout import PAGE_TOKENS

_PAGE, _FIELDS = tl.constexpr(PAGE_TOKENS), tl.constexpr(plan.SIGHT_FIELDS)
_POSITION, _LATEST_PAGES = tl.constexpr(plan.POSITION), tl.constexpr(plan.LATEST_PAGES)


class Rotary:
    """`Architecture.angles` with its frequencies kept on the device, so that it copies nothing."""

    def __init__(self, shape: Architecture, rope: Rope, device: torch.device) -> None:
        self._frequencies = rope.frequencies(shape.head_dim).double().to(device)
        self._context, self._amplitude = shape.max_context, rope.amplitude

    def cos_sin(self, sights: Tensor) -> Tensor:
        """[token, 2, cosines then sines]: at its position, then as the first tokens see it."""
        own = sights[:, plan.POSITION]
        closed = own - sights[:, plan.LOW] + sights[:, plan.FIRST]
        positions = torch.stack([own, closed], 1)[..., None]
        exact = positions * self._frequencies
        angles = torch.where(positions < self._context, exact, exact % math.tau).float()
        return torch.cat([angles.cos(), angles.sin()], 2) * self._amplitude


def rotate_and_store(
    qkv: Tensor, gains: Tensor | None, cos_sin: Tensor, pages: Pages, shape: Architecture
) -> Tensor:
    """Write keys and values. Return queries, [token, 2, head, head_dim], turned both ways.

    `gains` are those of the query's norm and of the key's, if heads are normalised.
    """
    count, pairs = len(qkv), padded(shape.head_dim // 2)
    queries = pages.slab.new_empty(count, 2, shape.heads, shape.head_dim)
    units = max(1, TILE // 2 // pairs)
    _rotate_and_store[(programs(count * (shape.heads + shape.kv_heads), units),)](
        qkv, gains, cos_sin, pages.sights, pages.tables, pages.slab, queries,
        count, pages.plane, pages.planes, float(shape.norm_eps),
        HEADS=shape.heads, KV_HEADS=shape.kv_heads, DIM=shape.head_dim, UNITS=units, PAIRS=pairs,
        **OPTIONS,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["count", "plane", "planes"])
def _rotate_and_store(
    qkv, gains, cos_sin, sights, tables, slab, queries, count, plane, planes, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    UNITS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    # A unit is one token's query head, or its key head together with that head's value.
    unit = tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS)[:, None]
    row, head = unit // (HEADS + KV_HEADS), unit % (HEADS + KV_HEADS)
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (row < count) & (pair < DIM // 2)
    is_query, is_key = inside & (head < HEADS), inside & (head >= HEADS)

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + pair
    x, y = _halves(source, inside, DIM)
    if gains is not None:
        gain_x, gain_y = _halves(gains + tl.where(head < HEADS, 0, DIM) + pair, inside, DIM)
        scale = inverse_rms(x * x + y * y, eps, DIM)
        x, y = x * scale * gain_x, y * scale * gain_y

    position = tl.load(sights + row * _FIELDS + _POSITION, row < count, 0)
    table = tables + tl.load(sights + row * _FIELDS + _LATEST_PAGES, row < count, 0)
    slot = tl.load(table + position // _PAGE * planes + plane, row < count, 0).to(tl.int64)
    key = slab + ((slot * 2 * KV_HEADS + head - HEADS) * _PAGE + position % _PAGE) * DIM + pair
    query = queries + (row * 2 * HEADS + head) * DIM + pair

    cos, sin = _halves(cos_sin + row * 2 * DIM + pair, inside, DIM)
    _store_halves(key, x * cos - y * sin, y * cos + x * sin, is_key, DIM)
    _store_halves(query, x * cos - y * sin, y * cos + x * sin, is_query, DIM)
    cos, sin = _halves(cos_sin + (row * 2 + 1) * DIM + pair, is_query, DIM)
    _store_halves(query + HEADS * DIM, x * cos - y * sin, y * cos + x * sin, is_query, DIM)
    x, y = _halves(source + KV_HEADS * DIM, is_key, DIM)
    _store_halves(key + KV_HEADS * _PAGE * DIM, x, y, is_key, DIM)


@triton.jit
def _halves(at, mask, DIM: tl.constexpr):
    return tl.load(at, mask, 0.0).to(tl.float32), tl.load(at + DIM // 2, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(at, x, y, mask, DIM: tl.constexpr):
    tl.store(at, x.to(at.dtype.element_ty), mask)
    tl.store(at + DIM // 2, y.to(at.dtype.element_ty), mask)
