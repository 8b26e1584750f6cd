"""Attention over pages, in which a token's bits depend on its position and on nothing else.

Keys are cut into chunks at fixed positions, after one chunk for a window's first tokens. Each has
a softmax of its own, and they are folded together in order: by one program as it goes, or by
`_merge` when a token's chunks were split among programs. A chunk that a token does not see changes
nothing. A program takes one key head and a block of tokens, with all their query heads.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenuto.kernels.architecture import Architecture, LayerGroup
from tenuto.kernels.cuda import plan
from tenuto.kernels.cuda.jobs import CHUNK, Blocks
from tenuto.kernels.cuda.launch import follow, gpu, is_hopper, launch, padded, programs
from tenuto.kernels.cuda.plan import Group
from tenuto.memory.layout import PAGE_TOKENS

TALL_STEP = 512
"""The least capacity, in tokens, at which a step launches tall jobs too."""

_PAGE_TOKENS, _CHUNK = tl.constexpr(PAGE_TOKENS), tl.constexpr(CHUNK)
_SPAN_FIELDS, _JOB_FIELDS = tl.constexpr(plan.SPAN_FIELDS), tl.constexpr(plan.JOB_FIELDS)
_POSITION, _LOW, _FIRST = map(tl.constexpr, (plan.POSITION, plan.LOW, plan.FIRST))
_ROW, _LENGTH, _PART, _PARTS = map(tl.constexpr, (plan.ROW, plan.LENGTH, plan.PART, plan.PARTS))
_FIRST_STOP, _START, _STOP = map(tl.constexpr, (plan.FIRST_STOP, plan.START, plan.STOP))
_FIRST_PAGES = tl.constexpr(plan.FIRST_PAGES)
_NO_SCORE = tl.constexpr(-1e30)
"""It is finite, so that a row which sees nothing adds 0 and not NaN."""


class Pages(NamedTuple):
    """Where one layer's keys and values are, and which of them each token sees."""

    slab: Tensor
    slots: Tensor
    """The slab's slot for each of the group's `pages`."""
    group: Group


def locate(group: Group, slots: Tensor) -> Tensor:
    """[layer, page]: the slots of a step's tables, from the arena's [page id, layer] `slots`."""
    layers, capacity = slots.shape[1], len(group.pages)
    out = slots.new_empty(layers, capacity)
    launch(
        _locate, (gpu().multi_processor_count,), out, slots, group.pages, group.page_count,
        capacity, LAYERS=layers, COLUMNS=padded(layers), BLOCK=64,
    )  # fmt: skip
    return out


class Attention:
    def __init__(self, shape: Architecture, layers: LayerGroup, kv_dtype: torch.dtype) -> None:
        self._shape, self._layers, self._group = shape, layers, shape.heads // layers.kv_heads
        self._columns = max(16, padded(layers.head_dim))
        # These keep a program within the 99 KiB of shared memory that every GPU since sm_80 has.
        row_bytes = self._columns * kv_dtype.itemsize
        self._keys = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
        self._stages = self._tall_stages = 3 if row_bytes < 1024 else 2 if row_bytes == 1024 else 1
        self._rows = max(self._keys, padded(self._group))
        # Both heights give each warp 16 whole rows, so a row's sums take the same order.
        self._has_tall = self._rows == 64 and kv_dtype.itemsize == 2 and is_hopper()

    def blocks(self, tokens: int) -> Blocks:
        is_tall = self._has_tall and tokens >= TALL_STEP
        return Blocks(self._rows // self._group, 2 * self._rows // self._group * is_tall)

    def __call__(self, queries: Tensor, pages: Pages, dtype: torch.dtype) -> Tensor:
        """[tokens, heads * head_dim] from what `rotate_and_store` gave."""
        shape, group, tokens = self._shape, pages.group, len(queries)
        kv_heads, head_dim = self._layers.kv_heads, self._layers.head_dim
        out = queries.new_empty(tokens, shape.heads * head_dim, dtype=dtype)
        # After a part's values come its best score and its total.
        parts = out.new_empty(plan.MOST_PARTS, shape.heads, self._columns + 4, dtype=torch.float32)
        fixed = {"KV_HEADS": kv_heads, "GROUP": self._group, "DIM": head_dim}
        fixed["COLUMNS"] = self._columns

        def attend(jobs: Tensor, count: Tensor, rows: int, stages: int, grid: int) -> None:
            launch(
                _attend, (grid,), out, parts, queries, pages.slab, pages.slots, group.spans,
                jobs, count, shape.query_scale * math.log2(math.e), ROWS=rows, KEYS=self._keys,
                num_warps=max(4, rows // 16), num_stages=stages, **fixed,
            )  # fmt: skip

        if tall := self.blocks(tokens).tall:
            grid = programs(tokens, tall) * kv_heads
            attend(group.tall, group.tall_count, 2 * self._rows, self._tall_stages, grid)
        processors = gpu().multi_processor_count
        grid = min(max(tokens * kv_heads, 2 * processors), 8 * processors)
        attend(group.short, group.short_count, self._rows, self._stages, grid)
        launch(
            _merge, (min(tokens * kv_heads, 8 * processors),),
            out, parts, group.merges, group.merge_count, ROWS=padded(self._group), **fixed,
        )  # fmt: skip
        return out


@triton.jit
def _locate(
    out, slots, pages, count, capacity,
    LAYERS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    follow(OVERLAP)
    layer, stop = tl.arange(0, COLUMNS)[None, :], tl.load(count)
    for start in range(tl.program_id(0) * BLOCK, stop, tl.num_programs(0) * BLOCK):
        entry = start + tl.arange(0, BLOCK)[:, None]
        inside, page = (entry < stop) & (layer < LAYERS), tl.load(pages + entry, entry < stop, 0)
        slot = tl.load(slots + page * LAYERS + layer, inside)
        tl.store(out + layer * capacity + entry, slot, inside)


@triton.jit
def _attend(
    out, parts, queries, slab, slots, spans, jobs, count, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    units = tl.load(count) * KV_HEADS
    follow(OVERLAP)
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        job, kv_head = jobs + unit // KV_HEADS * _JOB_FIELDS, unit % KV_HEADS
        length, first_stop = tl.load(job + _LENGTH), tl.load(job + _FIRST_STOP)
        # Rows past the block's end repeat its last token, and are not stored.
        within, head = tl.minimum(row // GROUP, length - 1), kv_head * GROUP + row % GROUP
        token, stored = (tl.load(job + _ROW) + within).to(tl.int64), row < length * GROUP
        span = spans + token * _SPAN_FIELDS
        best, total, mixed = _nothing(ROWS, COLUMNS)
        # First a window's first tokens, which take the query's other rotation, then the latest.
        for latest in range((first_stop == 0).to(tl.int32), 2):
            query = queries + ((token * 2 + 1 - latest) * HEADS + head)[:, None] * DIM + column
            best, total, mixed = _sweep(
                best, total, mixed, tl.load(query, stored[:, None] & (column < DIM), 0.0),
                slab + kv_head * _PAGE_TOKENS * DIM, slots + tl.load(job + _FIRST_PAGES + latest),
                tl.load(job + _START) * latest,
                tl.where(latest == 1, tl.load(job + _STOP), first_stop),
                tl.load(span + _LOW) * latest,
                tl.where(latest == 1, tl.load(span + _POSITION) + 1, tl.load(span + _FIRST)),
                latest == 1, scale, KV_HEADS, DIM, KEYS,
            )  # fmt: skip
        part = tl.load(job + _PART)
        if part < 0:
            at = out + (token * HEADS + head)[:, None] * DIM + column
            tl.store(at, _finish(total, mixed, out), stored[:, None] & (column < DIM))
        else:
            its = parts + ((part + within * tl.load(job + _PARTS)) * HEADS + head) * (COLUMNS + 4)
            tl.store(its[:, None] + column, mixed, stored[:, None])
            tl.store(its + COLUMNS, best, stored)
            tl.store(its + COLUMNS + 1, total, stored)


@triton.jit
def _sweep(
    best, total, mixed, q, keys, table, start, stop, starts, stops, is_chunked, scale,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Fold in the keys from `start` to `stop`, of which each row sees its own range. Base 2."""
    ROWS: tl.constexpr = q.shape[0]
    COLUMNS: tl.constexpr = q.shape[1]
    VALUES: tl.constexpr = KV_HEADS * _PAGE_TOKENS * DIM
    column, end = tl.arange(0, COLUMNS)[None, :], tl.cdiv(stop, KEYS)
    all_see_from, all_see_to = tl.max(starts), tl.min(stops)
    its_best, its_total, its_mixed = _nothing(ROWS, COLUMNS)
    for tile in range(start // KEYS, end):
        position = tile * KEYS + tl.arange(0, KEYS)
        # Other rows may hold NaN, which a weight of 0 would not hide.
        held = (position >= start) & (position < stop)
        slot = tl.load(table + position // _PAGE_TOKENS, held, 0).to(tl.int64)
        at = keys + (slot * (2 * VALUES) + position % _PAGE_TOKENS * DIM)[:, None] + column
        mask = held[:, None] if DIM == COLUMNS else held[:, None] & (column < DIM)
        k, v = tl.load(at, mask, 0.0), tl.load(at + VALUES, mask, 0.0)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if (tile * KEYS < all_see_from) | (tile * KEYS + KEYS > all_see_to):
            key = tile * KEYS + tl.arange(0, KEYS)[None, :]
            seen = (key >= starts[:, None]) & (key < stops[:, None])
            scores = tl.where(seen, scores, float("-inf"))
        new_best = tl.maximum(its_best, tl.max(scores, 1) * scale)
        shares = tl.exp2(tl.fma(scores, scale, -new_best[:, None]))
        fade, its_best = tl.where(its_total > 0, tl.exp2(its_best - new_best), 0.0), new_best
        its_total = tl.fma(its_total, fade, tl.sum(shares, 1))
        its_mixed = tl.dot(shares.to(v.dtype), v, its_mixed * fade[:, None], input_precision="ieee")
        # This compiles to nothing, but makes Triton wait for the product here. Otherwise the fold
        # reads it in flight, and the assembler then runs all of Hopper's products one at a time.
        its_mixed = tl.fma(its_mixed, 1.0, -0.0)
        if (tile + 1 == end) | (is_chunked & ((tile + 1) * KEYS % _CHUNK.value == 0)):
            best, total, mixed = _fold(best, total, mixed, its_best, its_total, its_mixed)
            its_best, its_total, _ = _nothing(ROWS, COLUMNS)  # The next `fade` clears the rest.
    return best, total, mixed


@triton.jit
def _merge(
    out, parts, merges, count,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    units = tl.load(count) * KV_HEADS
    follow(OVERLAP)
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        merge, head = merges + unit // KV_HEADS * 3, unit % KV_HEADS * GROUP + row
        token, first, length = tl.load(merge).to(tl.int64), tl.load(merge + 1), tl.load(merge + 2)
        best, total, mixed = _nothing(ROWS, COLUMNS)
        for start in range(0, length, 8):
            for offset in tl.static_range(8):  # So that eight loads are in flight.
                at = parts + ((first + start + offset) * HEADS + head) * (COLUMNS + 4)
                there = (start + offset < length) & (row < GROUP)
                best, total, mixed = _fold(
                    best, total, mixed, tl.load(at + COLUMNS, there, _NO_SCORE),
                    tl.load(at + COLUMNS + 1, there, 0.0),
                    tl.load(at[:, None] + column, there[:, None], 0.0),
                )  # fmt: skip
        place = out + (token * HEADS + head)[:, None] * DIM + column
        tl.store(place, _finish(total, mixed, out), (row < GROUP)[:, None] & (column < DIM))


@triton.jit
def _nothing(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    best = tl.full([ROWS], _NO_SCORE, tl.float32)
    return best, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)


@triton.jit
def _fold(best, total, mixed, its_best, its_total, its_mixed):
    new_best = tl.maximum(best, its_best)
    mine, its = tl.exp2(best - new_best), tl.exp2(its_best - new_best)
    mixed = tl.fma(mixed, mine[:, None], its_mixed * its[:, None])
    return new_best, tl.fma(total, mine, its_total * its), mixed


@triton.jit
def _finish(total, mixed, out):
    return (mixed * (1 / tl.maximum(total, 1e-30))[:, None]).to(out.dtype.element_ty)
