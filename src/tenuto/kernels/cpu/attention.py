"""Rotary attention over pages, read and written in place."""

from collections.abc import Iterator
from typing import Any, NamedTuple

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

_PAGES_AHEAD = 2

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
def _locate(cache: Cache, plane: int) -> tuple[int, int, int]:
    """Where page 0 has the keys and the values of one layer's head, and the bytes of a number."""
    size = 4 if cache.format == FLOAT32 else 2
    plane_bytes = cache.head_dim * WIDTH * size
    keys = cache.address + plane * plane_bytes
    return keys, keys + cache.layers * cache.heads * plane_bytes, size


@kernel
def _rotate(
    qkv: Floats, row: int, head: int, dim: int, turns: Floats, scale: float, out: Floats
) -> None:
    """`turns` holds cosines, then sines. Up to a vector past the head's end is overwritten."""
    half, start = dim // 2, head * dim
    for i in range(0, half, LANES):
        first, second = load(qkv, row, start + i), load(qkv, row, start + half + i)
        turned = first * load(turns, row, i) - second * load(turns, row, half + i)
        store(out, i, turned * scale)
    for i in range(0, half, LANES):
        first, second = load(qkv, row, start + i), load(qkv, row, start + half + i)
        turned = second * load(turns, row, i) + first * load(turns, row, half + i)
        store(out, half + i, turned * scale)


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
    dim = cache.head_dim
    for task in deal(team, cache.heads * len(tokens)):
        head, row = task // len(tokens), task % len(tokens)
        index, slot = tokens[row, POSITION] // WIDTH, tokens[row, POSITION] % WIDTH
        page = cache.tables[tokens[row, TABLE] + index] * cache.page_bytes
        keys, values, size = _locate(cache, layer * cache.heads + head)
        _rotate(qkv, row, heads + head, dim, turns, 1.0, scratch[0])
        for i in range(dim):
            write_number(keys + page + (i * WIDTH + slot) * size, cache.format, scratch[0, i])
            value = qkv[row, (heads + cache.heads + head) * dim + i]
            write_number(values + page + (slot * dim + i) * size, cache.format, value)


@kernel
def _soften(scores: Floats, row: int, seen: int) -> float:
    """Turn scores[row, :seen] into weights and zero the rest of their page; return their sum."""
    top, total = row_max(scores, row, seen), spread(0)
    for i in range(0, (seen + WIDTH - 1) // WIDTH * WIDTH, LANES):
        weights = keep_first(seen - i, exp(load(scores, row, i) - top), 0)
        store(scores, row, i, weights)
        total = total + weights
    return lane_sum(total)  # type: ignore[no-any-return]


@kernel
def _visits(cache: Cache, tokens: Integers, block: Integers) -> Iterator[tuple[int, ...]]:
    """Each page that a block reads, in order, with the neighbours that read it together.

    They may be one prompt's tokens or several chats' with one prefix. Yields the page's index,
    the neighbours' range in the block, and the one among them that sees furthest.
    """
    pages = 0
    for token in block:
        pages = max(pages, tokens[token, POSITION] // WIDTH + 1)
    for index in range(pages):
        first, page, furthest = 0, -1, 0
        for i in range(len(block) + 1):
            own = -1
            if i < len(block) and tokens[block[i], POSITION] >= index * WIDTH:
                own = cache.tables[tokens[block[i], TABLE] + index]
            if own != page:
                if page >= 0:
                    yield index, first, i, furthest
                first, page = i, own
            if own >= 0 and (i == first or tokens[block[i], POSITION] > tokens[furthest, POSITION]):
                furthest = block[i]


@kernel
def _sweep(
    cache: Cache,
    plane: int,
    tokens: Integers,
    block: Integers,
    group: int,
    mixing: Any,
    vectors: Floats,
    scores: Floats,
) -> None:
    """scores = vectors @ keys, or when mixing, vectors = scores @ values."""
    dim, format = cache.head_dim, cache.format
    keys, values, size = _locate(cache, plane)
    for index, first, end, furthest in _visits(cache, tokens, block):
        table, seen = cache.tables[tokens[furthest, TABLE] :], tokens[furthest, POSITION] + 1
        start, last = values if mixing else keys, (seen - 1) // WIDTH
        source = start + table[index] * cache.page_bytes
        # The CPU cannot guess the next page. After the last keys come the first values.
        later = index + _PAGES_AHEAD
        if later > last and not mixing:
            start, later = values, later - last - 1
        ahead = start + table[min(later, last)] * cache.page_bytes
        row, rows = first * group, (end - first) * group
        weights = (address(scores, row, index * WIDTH), scores.strides[0])
        if mixing:
            filled = min(seen - index * WIDTH, WIDTH)
            for i in range(0, dim, WIDTH):
                mixed = (address(vectors, row, i), vectors.strides[0])
                right, fetched = (source + i * size, dim * size), ahead + i * WIDTH * size
                multiply(mixed, weights, right, format, rows, filled, index > 0, fetched)
        else:
            queries = (address(vectors, row, 0), vectors.strides[0])
            multiply(weights, queries, (source, WIDTH * size), format, rows, dim, mixing, ahead)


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
            _rotate(qkv, block[row // group], query, dim, turns, 1 / np.sqrt(dim), vectors[row])
        # For a plain False and True, Numba would compile two copies.
        _sweep(cache, plane, tokens, block, group, np.bool_(False), vectors, scores)
        for row in range(rows):
            seen = tokens[block[row // group], POSITION] + 1
            vectors[row, total_column] = _soften(scores, row, seen)
        _sweep(cache, plane, tokens, block, group, np.bool_(True), vectors, scores)
        for row in range(rows):
            start, scale = (head * group + row % group) * dim, 1 / vectors[row, total_column]
            mixed = out[first + row // group, start:]
            for i in range(dim):
                mixed[i] = vectors[row, i] * np.float32(scale)
