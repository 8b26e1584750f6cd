"""Ragged attention that reads keys and values where they lie in their pages.

A program takes one key head and a block of one segment's tokens, with all the query heads that
share that key head, through a running softmax one page at a time. A step with too few blocks to
fill the GPU splits each block's pages among programs, and merges their results.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenuto.kernels.architecture import Architecture
from tenuto.kernels.cuda import plan
from tenuto.kernels.cuda.plan import Plan
from tenuto.kernels.cuda.rows import OPTIONS, TILE, padded, programs
from tenuto.memory.layout import PAGE_TOKENS

MAX_SPLITS = 16
_SMALLEST_SIDE = 16
"""Of a tile that the tensor cores multiply."""

_PAGE, _FIELDS = tl.constexpr(PAGE_TOKENS), tl.constexpr(plan.SIGHT_FIELDS)
_POSITION, _LOW, _FIRST = map(tl.constexpr, (plan.POSITION, plan.LOW, plan.FIRST))
_FIRST_PAGES, _LATEST_PAGES = map(tl.constexpr, (plan.FIRST_PAGES, plan.LATEST_PAGES))


class Pages(NamedTuple):
    """Where one layer's keys and values are, and which of them each token sees."""

    slab: Tensor
    tables: Tensor
    sights: Tensor
    plane: int
    """The layer's number among the `planes` layers of its cache group."""
    planes: int


class Attention:
    def __init__(self, shape: Architecture, kv_dtype: torch.dtype, processors: int) -> None:
        self._shape, self._group = shape, shape.heads // shape.kv_heads
        self._columns = max(_SMALLEST_SIDE, padded(shape.head_dim))
        # These keep a program within the 99 KiB of shared memory that every GPU since sm_80 has.
        row_bytes = self._columns * kv_dtype.itemsize
        self._stages = 3 if row_bytes <= 256 else 2 if row_bytes <= 512 else 1
        tallest = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
        self.block_tokens = max(1, tallest // self._group)
        """The most tokens in a block."""
        self.filling_blocks = programs(4 * processors, shape.kv_heads)
        """How many blocks keep the GPU busy without being split."""

    def __call__(self, queries: Tensor, pages: Pages, step: Plan, dtype: torch.dtype) -> Tensor:
        """[tokens, heads * head_dim] from what `rotate_and_store` gave."""
        shape, sizes = self._shape, step.sizes
        units, splits = sizes.tokens * shape.heads, self.filling_blocks // sizes.blocks
        splits = min(max(splits, 1), MAX_SPLITS)
        out = queries.new_empty(sizes.tokens, shape.heads * shape.head_dim, dtype=dtype)
        parts, weights = out, None
        if splits > 1:
            parts = out.new_empty(units, splits, shape.head_dim, dtype=torch.float32)
            weights = parts.new_empty(units, splits)
        _attend[sizes.blocks, shape.kv_heads, splits](
            queries, pages.slab, pages.tables, pages.sights, step.blocks, parts, weights,
            pages.plane, pages.planes, shape.query_scale * math.log2(math.e),
            KV_HEADS=shape.kv_heads, GROUP=self._group, DIM=shape.head_dim,
            ROWS=max(_SMALLEST_SIDE, padded(sizes.block_tokens * self._group)),
            COLUMNS=self._columns, num_stages=self._stages, **OPTIONS,
        )  # fmt: skip
        if splits > 1:
            each = max(1, 2 * TILE // (MAX_SPLITS * self._columns))
            _merge[(programs(units, each),)](
                parts, weights, out, units, splits,
                DIM=shape.head_dim, UNITS=each, SPLITS=MAX_SPLITS, COLUMNS=self._columns, **OPTIONS,
            )  # fmt: skip
        return out


@triton.jit(do_not_specialize=["plane", "planes"])
def _attend(
    queries, slab, tables, sights, blocks, parts, weights, plane, planes, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    block = blocks + 2 * tl.program_id(0)
    first_token, length = tl.load(block).to(tl.int64), tl.load(block + 1)
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    # Rows past the block's end repeat its last token, and are not stored.
    token = first_token + tl.minimum(row // GROUP, length - 1)
    head = kv_head * GROUP + row % GROUP
    query = queries + (token * 2 * KV_HEADS * GROUP + head)[:, None] * DIM + column
    positions = tl.load(sights + token * _FIELDS + _POSITION)
    lows = tl.load(sights + token * _FIELDS + _LOW)
    sight = sights + first_token * _FIELDS
    lowest, highest = tl.load(sight + _LOW), tl.load(sight + _POSITION) + length - 1
    keys = slab + kv_head * _PAGE * DIM

    # The best score starts finite, so that a row which sees nothing in a page adds 0 and not NaN.
    best, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)

    end = highest // _PAGE + 1
    first_end = tl.where(split == 0, tl.minimum(tl.load(sight + _FIRST) // _PAGE, end), 0)
    if first_end > 0:
        best, total, mixed = _sweep(
            best, total, mixed, query + KV_HEADS * GROUP * DIM, keys,
            tables + tl.load(sight + _FIRST_PAGES) + plane, planes, 0, first_end,
            0, highest, tl.zeros_like(lows), positions, scale, KV_HEADS, DIM, COLUMNS,
        )  # fmt: skip
    share = tl.cdiv(tl.maximum(end - lowest // _PAGE, 0), splits)
    begin = lowest // _PAGE + split * share
    end = tl.minimum(begin + share, end)
    best, total, mixed = _sweep(
        best, total, mixed, query, keys,
        tables + tl.load(sight + _LATEST_PAGES) + plane, planes, begin, end,
        lowest, highest, lows, positions, scale, KV_HEADS, DIM, COLUMNS,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    part, stored = (token * KV_HEADS * GROUP + head) * splits + split, row < length * GROUP
    mixed = (mixed / total[:, None]).to(parts.dtype.element_ty)
    tl.store(parts + part[:, None] * DIM + column, mixed, stored[:, None] & (column < DIM))
    if weights is not None:
        tl.store(weights + part, best + tl.log2(total), stored)


@triton.jit
def _sweep(
    best, total, mixed, query, keys, table, planes, begin, end,
    lowest, highest, lows, positions, scale,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Take pages `begin` to `end` into the softmax, which is in base 2."""
    row, column = tl.arange(0, _PAGE), tl.arange(0, COLUMNS)[None, :]
    q = tl.load(query, column < DIM, 0.0)
    for page in range(begin, end):
        slot = tl.load(table + page * planes).to(tl.int64)
        at = keys + slot * (2 * KV_HEADS * _PAGE * DIM) + row[:, None] * DIM + column
        position = page * _PAGE + row
        # Rows that no token here sees may hold NaN, which a weight of 0 would not hide.
        held = ((position >= lowest) & (position <= highest))[:, None] & (column < DIM)
        k, v = tl.load(at, held, 0.0), tl.load(at + KV_HEADS * _PAGE * DIM, held, 0.0)
        seen = (position[None, :] >= lows[:, None]) & (position[None, :] <= positions[:, None])
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(seen, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total = total * fade + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        best = new_best
    return best, total, mixed


@triton.jit(do_not_specialize=["count", "splits"])
def _merge(
    parts, weights, out, count, splits,
    DIM: tl.constexpr, UNITS: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Average each head's parts by their weights, which are logarithms."""
    unit = tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS)[:, None]
    split, column = tl.arange(0, SPLITS)[None, :], tl.arange(0, COLUMNS)[None, :]
    part, there = unit * splits + split, (unit < count) & (split < splits)
    weight = tl.load(weights + part, there, -1e30)
    weight = tl.exp2(weight - tl.max(weight, 1)[:, None])
    at = parts + part[:, :, None] * DIM + column[:, None, :]
    values = tl.load(at, there[:, :, None] & (column < DIM)[:, None, :], 0.0)
    merged = tl.sum(values * weight[:, :, None], 1) / tl.sum(weight, 1)[:, None]
    inside = (unit < count) & (column < DIM)
    tl.store(out + unit * DIM + column, merged.to(out.dtype.element_ty), inside)
