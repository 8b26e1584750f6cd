"""From a layer's projections to queries, and to keys and values in their pages."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenuto.kernels.architecture import Architecture, LayerGroup
from tenuto.kernels.cuda import plan
from tenuto.kernels.cuda.attention import Pages
from tenuto.kernels.cuda.launch import follow, launch, padded, programs
from tenuto.kernels.cuda.rows import TILE, inverse_rms
from tenuto.memory.layout import PAGE_TOKENS

_PAGE_TOKENS, _FIELDS = tl.constexpr(PAGE_TOKENS), tl.constexpr(plan.SPAN_FIELDS)
_POSITION, _FIRST, _PAGE = map(tl.constexpr, (plan.POSITION, plan.FIRST, plan.PAGE))


class Rotary:
    """`Architecture.angles` with its frequencies kept on the device, so that it copies nothing."""

    def __init__(self, shape: Architecture, group: LayerGroup, device: torch.device) -> None:
        self._frequencies = group.rope.frequencies(group.head_dim).double().to(device)
        self._context, self._amplitude = shape.max_context, group.rope.amplitude

    def cos_sin(self, spans: Tensor) -> Tensor:
        """[token, 2, cosines then sines]: at its position, then as the first tokens see it."""
        own = spans[:, plan.POSITION]
        closed = own - spans[:, plan.LOW] + spans[:, plan.FIRST]
        positions = torch.stack([own, closed], 1)[..., None]
        exact = positions * self._frequencies
        angles = torch.where(positions < self._context, exact, exact % math.tau).float()
        return torch.cat([angles.cos(), angles.sin()], 2) * self._amplitude


def rotate_and_store(
    qkv: Tensor,
    gains: Tensor | None,
    cos_sin: Tensor,
    pages: Pages,
    count: Tensor,
    shape: Architecture,
) -> Tensor:
    """Write keys and values. Return queries, [token, 2, head, head_dim], turned as `cos_sin` is.

    `gains` are those of the query's norm and of the key's, if heads are normalised. `qkv`
    lacks values where they are the keys, and keys too in a layer that reads another's.
    """
    (tokens, width), (_, _, kv_heads, _, dim) = qkv.shape, pages.slab.shape
    query_stride = 2 * dim if shape.attention_gate else dim
    rest = width - shape.heads * query_stride
    kv_heads, pairs = kv_heads if rest else 0, padded(dim // 2)
    queries = pages.slab.new_empty(tokens, 2, shape.heads, dim)
    units = max(1, TILE // 2 // pairs)
    launch(
        _rotate_and_store, (programs(tokens * (shape.heads + kv_heads), units),),
        qkv, gains, cos_sin, pages.group.spans, pages.slots, pages.slab, queries,
        count, float(shape.norm_eps),
        HEADS=shape.heads, KV_HEADS=kv_heads, DIM=dim, TURNED=cos_sin.shape[2], WIDTH=width,
        QUERY_STRIDE=query_stride, TO_VALUE=rest - kv_heads * dim, VALUE_NORM=shape.value_norm,
        UNITS=units, PAIRS=pairs,
    )  # fmt: skip
    return queries


@triton.jit
def _rotate_and_store(
    qkv, gains, cos_sin, spans, slots, slab, queries, count, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr,
    WIDTH: tl.constexpr, QUERY_STRIDE: tl.constexpr, TO_VALUE: tl.constexpr,
    VALUE_NORM: tl.constexpr, UNITS: tl.constexpr, PAIRS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # A unit is one token's query head, or its key head together with that head's value.
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[:, None]
    row, head = (unit // (HEADS + KV_HEADS)).to(tl.int64), unit % (HEADS + KV_HEADS)
    pair, span, used = tl.arange(0, PAIRS)[None, :], spans + row * _FIELDS, row < tl.load(count)
    inside = used & (pair < DIM // 2)
    is_query, is_key = inside & (head < HEADS), inside & (head >= HEADS)
    position, page = tl.load(span + _POSITION, used, 0), tl.load(span + _PAGE, used, 0)
    has_gap = is_query & (tl.load(span + _FIRST, used, 0) > 0)
    # Numbers past the first `TURNED` are paired too, with an angle of 0.
    columns = (pair, pair + DIM // 2)
    if TURNED < DIM:
        is_past = (pair >= TURNED // 2).to(tl.int32)
        columns = (
            pair + is_past * (TURNED // 2),
            pair + TURNED // 2 + is_past * (DIM - TURNED) // 2,
        )
    follow(OVERLAP)

    source = qkv + row * WIDTH + head * DIM + tl.minimum(head, HEADS) * (QUERY_STRIDE - DIM)
    x, y = _halves(source, columns, inside)
    value_x, value_y = _halves(source + TO_VALUE, columns, is_key)
    cos, sin = _angle(cos_sin + row * 2 * TURNED, pair, inside, TURNED)
    slot = tl.load(slots + page, used, 0).to(tl.int64)
    if gains is not None:
        gain_x, gain_y = _halves(gains + tl.where(head < HEADS, 0, DIM), columns, inside)
        scale = inverse_rms(x * x + y * y, eps, DIM)
        x, y = x * scale * gain_x, y * scale * gain_y
    if VALUE_NORM:
        scale = inverse_rms(value_x * value_x + value_y * value_y, eps, DIM)
        value_x, value_y = value_x * scale, value_y * scale

    plane = (slot * 2 * KV_HEADS + head - HEADS) * _PAGE_TOKENS
    key = slab + (plane + position % _PAGE_TOKENS) * DIM
    query = queries + (row * 2 * HEADS + head) * DIM
    _store_halves(key, columns, x * cos - y * sin, y * cos + x * sin, is_key)
    _store_halves(key + KV_HEADS * _PAGE_TOKENS * DIM, columns, value_x, value_y, is_key)
    _store_halves(query, columns, x * cos - y * sin, y * cos + x * sin, is_query)
    cos, sin = _angle(cos_sin + (row * 2 + 1) * TURNED, pair, has_gap, TURNED)
    _store_halves(query + HEADS * DIM, columns, x * cos - y * sin, y * cos + x * sin, has_gap)


@triton.jit
def _angle(at, pair, mask, TURNED: tl.constexpr):
    mask &= pair < TURNED // 2
    return tl.load(at + pair, mask, 1.0), tl.load(at + TURNED // 2 + pair, mask, 0.0)


@triton.jit
def _halves(at, columns, mask):
    x, y = tl.load(at + columns[0], mask, 0.0), tl.load(at + columns[1], mask, 0.0)
    return x.to(tl.float32), y.to(tl.float32)


@triton.jit
def _store_halves(at, columns, x, y, mask):
    tl.store(at + columns[0], _narrow(x, at.dtype.element_ty), mask)
    tl.store(at + columns[1], _narrow(y, at.dtype.element_ty), mask)


@triton.jit
def _narrow(x, dtype: tl.constexpr):
    """float16 saturates, as it does on the CPU."""
    if dtype == tl.float16:
        x = tl.clamp(x, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    return x.to(dtype)
