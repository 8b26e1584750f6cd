"""Rotary attention over pages, read and written in place."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tenuto.kernels.cpu.compiler import kernel
from tenuto.kernels.cpu.emit import FLOAT32
from tenuto.kernels.cpu.layers import Floats, Integers, inverse_rms, row_max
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
    write_vector,
)

BLOCK_ROWS = 24
"""How many query heads go over the pages together, if that is a whole number of tokens."""

_PAGES_AHEAD = 2

VIEW_COLUMNS = 5
LAST, BLIND, FIRSTS, FIRST_TABLE, TABLE = range(VIEW_COLUMNS)
"""A token's view: the pages that it sees, side by side, as if none had been left out between.

It sits at row LAST of these, and does not see the first BLIND rows. If a window has left a gap,
FIRSTS pages come before it. Those are listed from FIRST_TABLE, and the others as if from TABLE.
"""

OWN, GAPLESS = range(2)
"""A token's two rotations: at its position, and at LAST, for the pages before a gap."""

_FIRST_KEYS, _KEYS, _VALUES = np.arange(3)


class Cache(NamedTuple):
    """An arena, the batch's page tables end to end, and each token's view of them."""

    address: int
    format: int
    page_bytes: int
    layers: int
    heads: int
    head_dim: int
    tables: Integers
    views: Integers


class Heads(NamedTuple):
    """Each token's heads of queries, of keys and of values, before they are rotated."""

    qkv: Floats
    queries: int
    stride: int
    """From one query to the next, which is two heads if each has a gate."""
    is_compact: bool
    """Whether `qkv` has rows only for the tokens that attend."""
    cos_sin: Floats
    """[OWN or GAPLESS, token]: cosines, then sines."""
    pairs: int
    query_scale: float


class Queries(NamedTuple):
    """The tokens that attend, cut into blocks of neighbours that read mostly the same pages."""

    rows: Integers
    cuts: Integers
    adapted: Integers
    """Where each adapter's tokens begin, and where the last one's end."""


@kernel
def find_cos_sin(
    team: Member, cache: Cache, positions: Integers, rope: tuple[Floats, float, int], out: Floats
) -> None:
    frequencies, amplitude, context = rope
    for row in deal(team, len(positions)):
        for kind in range(2 if cache.views[row, FIRSTS] else 1):
            position = positions[row] if kind == OWN else cache.views[row, LAST]
            for i in range(len(frequencies)):
                exact = position * np.float64(frequencies[i])
                angle = np.float32(exact if position < context else exact % math.tau)
                out[kind, row, i] = math.cos(angle) * amplitude
                out[kind, row, len(frequencies) + i] = math.sin(angle) * amplitude


@kernel
def _page(cache: Cache, token: int, index: int) -> int:
    """Where a page of a token's view lies in the arena."""
    table = FIRST_TABLE if index < cache.views[token, FIRSTS] else TABLE
    page: int = cache.tables[cache.views[token, table] + index]
    return page * cache.page_bytes


@kernel
def _locate(cache: Cache, plane: int) -> tuple[int, int, int]:
    """Where page 0 has the keys and the values of one layer's head, and the bytes of a number."""
    size = 4 if cache.format == FLOAT32 else 2
    plane_bytes = cache.head_dim * WIDTH * size
    keys = cache.address + plane * plane_bytes
    return keys, keys + cache.layers * cache.heads * plane_bytes, size


@kernel
def head_norms(
    team: Member, heads: Heads, rows: int, keys: int, dim: int, gains: Floats, eps: float
) -> None:
    """Normalise in place the heads of queries, and those of keys that follow, each by its gain."""
    x, queries = heads.qkv, heads.queries
    for row in deal(team, rows):
        for head in range(queries + keys):
            start = min(head, queries) * heads.stride + max(head - queries, 0) * dim
            scale = inverse_rms(x, row, start, dim, eps)
            for i in range(0, dim, LANES):
                values = load(x, row, start + i)
                normed = values * scale * load(gains, int(head >= queries), i)
                store(x, row, start + i, keep_first(dim - i, normed, values))


@kernel
def _rotate(head: Floats, dim: int, cos_sin: Floats, half: int, scale: float, out: Floats) -> None:
    """Up to a vector past the head's end is overwritten."""
    for i in range(0, half, LANES):
        turned = load(head, i) * load(cos_sin, i) - load(head, half + i) * load(cos_sin, half + i)
        store(out, i, turned * scale)
    for i in range(0, half, LANES):
        turned = load(head, half + i) * load(cos_sin, i) + load(head, i) * load(cos_sin, half + i)
        store(out, half + i, turned * scale)
    for i in range(2 * half, dim, LANES):
        store(out, i, load(head, i) * scale)


@kernel
def write_kv(team: Member, cache: Cache, layer: int, heads: Heads, scratch: Floats) -> None:
    """Write each token's rotated keys and its values into its page."""
    dim, tokens, qkv = cache.head_dim, len(cache.views), heads.qkv
    whole = dim - dim % LANES
    for task in deal(team, cache.heads * tokens):
        head, row = task // tokens, task % tokens
        last = cache.views[row, LAST]
        page, slot = _page(cache, row, last // WIDTH), last % WIDTH
        keys, values, size = _locate(cache, layer * cache.heads + head)
        key = heads.queries * heads.stride + head * dim
        _rotate(qkv[row, key:], dim, heads.cos_sin[OWN, row], heads.pairs, 1.0, scratch[0])
        for i in range(dim):
            write_number(keys + page + (i * WIDTH + slot) * size, cache.format, scratch[0, i])
        source = key + cache.heads * dim
        target = values + page + slot * dim * size
        for i in range(0, whole, LANES):
            write_vector(target + i * size, cache.format, load(qkv, row, source + i))
        for i in range(whole, dim):
            write_number(target + i * size, cache.format, qkv[row, source + i])


@kernel
def _soften(scores: Floats, row: int, blind: int, end: int) -> float:
    """Turn scores[row, blind:end] into weights, zero the rest of their pages; return the sum."""
    for i in range(blind):
        scores[row, i] = -math.inf
    top, total = row_max(scores, row, end), spread(0)
    for i in range(0, (end + WIDTH - 1) // WIDTH * WIDTH, LANES):
        weights = keep_first(end - i, exp(load(scores, row, i) - top), 0)
        if i < blind:
            weights = keep_first(blind - i, 0, weights)
        store(scores, row, i, weights)
        total = total + weights
    return lane_sum(total)  # type: ignore[no-any-return]


@kernel
def _visits(cache: Cache, block: Integers, part: Any) -> Iterator[tuple[int, ...]]:
    """Each page that a block reads, in order, with the neighbours that read it together.

    They may be one prompt's tokens or several chats' with one prefix. Yields the page's index in
    their views, their range in the block, and the one among them that sees furthest.
    """
    views, pages = cache.views, 0
    for token in block:
        count = views[token, FIRSTS] if part == _FIRST_KEYS else views[token, LAST] // WIDTH + 1
        pages = max(pages, count)
    for index in range(pages):
        first, page, furthest = 0, -1, 0
        for i in range(len(block) + 1):
            own, token = -1, block[min(i, len(block) - 1)]
            keys = _FIRST_KEYS if index < views[token, FIRSTS] else _KEYS
            if i < len(block) and views[token, LAST] >= index * WIDTH and part in (keys, _VALUES):
                own = _page(cache, token, index)
            if own != page:
                if page >= 0:
                    yield index, first, i, furthest
                first, page = i, own
            if own >= 0 and (i == first or views[token, LAST] > views[furthest, LAST]):
                furthest = token


@kernel
def _sweep(
    cache: Cache,
    plane: int,
    block: Integers,
    group: int,
    part: Any,
    vectors: Floats,
    scores: Floats,
) -> None:
    """scores = vectors @ keys, or else vectors = scores @ values."""
    dim, format, mixing = cache.head_dim, cache.format, part == _VALUES
    keys, values, size = _locate(cache, plane)
    for index, first, end, furthest in _visits(cache, block, part):
        seen, start = cache.views[furthest, LAST] + 1, values if mixing else keys
        source, last = start + _page(cache, furthest, index), (seen - 1) // WIDTH
        # The CPU cannot guess the next page. After the last keys come the first values.
        later = index + _PAGES_AHEAD
        if later > last and not mixing:
            start, later = values, later - last - 1
        ahead = start + _page(cache, furthest, min(later, last))
        row, rows = first * group, (end - first) * group
        if mixing:
            # Rows that none of them sees may hold NaN, which even a weight of zero would spread.
            blind = cache.views[furthest, BLIND] if index == 0 else 0
            for i in range(first, end if blind else first):
                blind = min(blind, cache.views[block[i], BLIND])
            filled = min(seen - index * WIDTH, WIDTH) - blind
            weights = (address(scores, row, index * WIDTH + blind), scores.strides[0])
            for i in range(0, dim, WIDTH):
                mixed = (address(vectors, row, i), vectors.strides[0])
                right = (source + (blind * dim + i) * size, dim * size)
                fetched = ahead + i * WIDTH * size
                multiply(mixed, weights, right, format, rows, filled, index > 0, fetched)
        else:
            weights = (address(scores, row, index * WIDTH), scores.strides[0])
            queries = (address(vectors, row, 0), vectors.strides[0])
            multiply(weights, queries, (source, WIDTH * size), format, rows, dim, mixing, ahead)


@kernel
def attend(
    team: Member,
    cache: Cache,
    layer: int,
    heads: Heads,
    queries: Queries,
    vectors: Floats,
    scores: Floats,
    out: Floats,
) -> None:
    """Row i of `out` gets the attention of token `queries.rows[i]`."""
    dim, group, blocks = cache.head_dim, heads.queries // cache.heads, len(queries.cuts) - 1
    views, total_column = cache.views, vectors.shape[1] - 1
    for task in deal(team, cache.heads * blocks):
        head, first = task // blocks, queries.cuts[task % blocks]
        block = queries.rows[first : queries.cuts[task % blocks + 1]]
        plane, rows = layer * cache.heads + head, len(block) * group
        for part, cos_sin in ((_FIRST_KEYS, heads.cos_sin[GAPLESS]), (_KEYS, heads.cos_sin[OWN])):
            for i, token in enumerate(block):
                own = heads.qkv[first + i if heads.is_compact else token]
                for j in range(group if part == _KEYS or views[token, FIRSTS] else 0):
                    query, target = own[(head * group + j) * heads.stride :], vectors[i * group + j]
                    _rotate(query, dim, cos_sin[token], heads.pairs, heads.query_scale, target)
            _sweep(cache, plane, block, group, part, vectors, scores)
        for i, token in enumerate(block):
            blind, end = views[token, BLIND], views[token, LAST] + 1
            for row in range(i * group, (i + 1) * group):
                vectors[row, total_column] = _soften(scores, row, blind, end)
        _sweep(cache, plane, block, group, _VALUES, vectors, scores)
        for row in range(rows):
            start, scale = (head * group + row % group) * dim, 1 / vectors[row, total_column]
            mixed = out[first + row // group, start:]
            for i in range(dim):
                mixed[i] = vectors[row, i] * np.float32(scale)
