"""Rotary attention over pages, read and written in place."""

from typing import NamedTuple

import numpy as np

from tenuto.kernels.cpu.compiler import kernel
from tenuto.kernels.cpu.emit import FLOAT32
from tenuto.kernels.cpu.layers import Floats, Integers, row_max
from tenuto.kernels.cpu.team import Member, deal
from tenuto.kernels.cpu.tiles import WIDTH, multiply
from tenuto.kernels.cpu.vectors import (
    LANES,
    address,
    exp,
    keep_first,
    lane_sum,
    load,
    spread,
    store,
    write_number,
)

BLOCK_ROWS = 24
"""How many query heads go over the pages together, if that is a whole number of tokens."""

TOKEN, POSITION, TABLE = range(3)
"""The columns that describe a token: its id, its position, and where its page table starts."""


class Cache(NamedTuple):
    """An arena, and the batch's page tables end to end."""

    address: int
    format: int
    page_bytes: int
    layers: int
    heads: int
    head_dim: int
    tables: Integers


class Queries(NamedTuple):
    """The tokens that attend, cut into blocks of neighbours that read mostly the same pages."""

    rows: Integers
    cuts: Integers


@kernel
def _rotate(
    qkv: Floats, row: int, head: int, dim: int, turns: Floats, scale: float, out: Floats, to: int
) -> None:
    """`turns` holds cosines, then sines. Up to a vector past the head's end is overwritten."""
    half, start = dim // 2, head * dim
    for i in range(0, half, LANES):
        first, second = load(qkv, row, start + i), load(qkv, row, start + half + i)
        store(
            out, to, i, (first * load(turns, row, i) - second * load(turns, row, half + i)) * scale
        )
    for i in range(0, half, LANES):
        first, second = load(qkv, row, start + i), load(qkv, row, start + half + i)
        turned = second * load(turns, row, i) + first * load(turns, row, half + i)
        store(out, to, half + i, turned * scale)


@kernel
def remember(
    team: Member,
    cache: Cache,
    layer: int,
    tokens: Integers,
    qkv: Floats,
    heads: int,
    turns: Floats,
    scratch: Floats,
) -> None:
    """Write each token's rotated keys and its values into its page."""
    dim, size = cache.head_dim, 4 if cache.format == FLOAT32 else 2
    head_bytes = dim * WIDTH * size
    for task in deal(team, cache.heads * len(tokens)):
        head, row = task // len(tokens), task % len(tokens)
        index, slot = tokens[row, POSITION] // WIDTH, tokens[row, POSITION] % WIDTH
        page = cache.address + cache.tables[tokens[row, TABLE] + index] * cache.page_bytes
        keys = page + (layer * cache.heads + head) * head_bytes
        values = keys + cache.layers * cache.heads * head_bytes
        _rotate(qkv, row, heads + head, dim, turns, 1.0, scratch, np.int64(0))
        for i in range(dim):
            write_number(keys + (i * WIDTH + slot) * size, cache.format, scratch[0, i])
            value = qkv[row, (heads + cache.heads + head) * dim + i]
            write_number(values + (slot * dim + i) * size, cache.format, value)


@kernel
def _soften(scores: Floats, row: int, seen: int, span: int) -> float:
    """Turn scores[row, :seen] into weights and zero the rest of the span; return their sum."""
    top, total = row_max(scores, row, seen), spread(0)
    for i in range(0, span, LANES):
        weights = keep_first(seen - i, exp(load(scores, row, i) - top), 0)
        store(scores, row, i, weights)
        total = total + weights
    return lane_sum(total)  # type: ignore[no-any-return]


@kernel
def _sweep(
    cache: Cache, plane: int, tokens: Integers, block: Integers, group: int, mixing: bool,
    vectors: Floats, scores: Floats,
) -> None:  # fmt: skip
    """Go over a block's pages: scores = vectors @ keys, or when mixing, vectors = scores @ values.

    Neighbours that hold the same page go through it together, whether they are one prompt's
    tokens or different chats' with one prefix.
    """
    dim, size = cache.head_dim, 4 if cache.format == FLOAT32 else 2
    head_bytes = dim * WIDTH * size
    keys = cache.address + plane * head_bytes
    values = keys + cache.layers * cache.heads * head_bytes
    start, index, more = values if mixing else keys, 0, True
    while more:
        first, more = 0, False
        while first < len(block):
            table, left = (
                tokens[block[first], TABLE],
                tokens[block[first], POSITION] + 1 - index * WIDTH,
            )
            end = first + 1
            if left > 0:
                page, more = cache.tables[table + index], True
                while end < len(block):
                    other = tokens[block[end], POSITION] + 1 - index * WIDTH
                    if other <= 0 or cache.tables[tokens[block[end], TABLE] + index] != page:
                        break
                    if other > left:
                        table, left = tokens[block[end], TABLE], other
                    end += 1
                source = start + page * cache.page_bytes
                if left > WIDTH:
                    ahead = start + cache.tables[table + index + 1] * cache.page_bytes
                else:
                    ahead = values + cache.tables[table] * cache.page_bytes
                row, rows = first * group, (end - first) * group
                weights = (address(scores, row, index * WIDTH), scores.strides[0])
                if mixing:
                    for i in range(0, dim, WIDTH):
                        mixed = (address(vectors, row, i), vectors.strides[0])
                        multiply(
                            mixed, weights, (source + i * size, dim * size), cache.format,
                            rows, min(left, WIDTH), index > 0, ahead + i * WIDTH * size,
                        )  # fmt: skip
                else:
                    queries = (address(vectors, row, 0), vectors.strides[0])
                    right = (source, WIDTH * size)
                    multiply(weights, queries, right, cache.format, rows, dim, mixing, ahead)
            first = end
        index += 1


@kernel
def attend(
    team: Member,
    cache: Cache,
    layer: int,
    tokens: Integers,
    queries: Queries,
    qkv: Floats,
    heads: int,
    turns: Floats,
    vectors: Floats,
    scores: Floats,
    out: Floats,
) -> None:
    """Row i of `out` gets the attention of token `queries.rows[i]`."""
    dim, group, blocks = cache.head_dim, heads // cache.heads, len(queries.cuts) - 1
    total_column = vectors.shape[1] - 1
    for task in deal(team, cache.heads * blocks):
        head, first = task // blocks, queries.cuts[task % blocks]
        block = queries.rows[first : queries.cuts[task % blocks + 1]]
        plane, rows = layer * cache.heads + head, len(block) * group
        for row in range(rows):
            query = head * group + row % group
            _rotate(qkv, block[row // group], query, dim, turns, 1 / np.sqrt(dim), vectors, row)
        _sweep(cache, plane, tokens, block, group, np.bool_(False), vectors, scores)
        for row in range(rows):
            seen = tokens[block[row // group], POSITION] + 1
            vectors[row, total_column] = _soften(
                scores, row, seen, (seen + WIDTH - 1) // WIDTH * WIDTH
            )
        _sweep(cache, plane, tokens, block, group, np.bool_(True), vectors, scores)
        for row in range(rows):
            start, scale = (
                (head * group + row % group) * dim,
                np.float32(1) / vectors[row, total_column],
            )
            for i in range(dim):
                out[np.uint64(first + row // group), np.uint64(start + i)] = vectors[row, i] * scale
