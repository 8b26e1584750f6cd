"""Segments laid out as the arrays of one step. The kernels check no bounds, so this does."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture
from tenuto.kernels.batch import Segment
from tenuto.kernels.cpu.attention import Cache, Queries
from tenuto.kernels.cpu.forward import Batch
from tenuto.kernels.cpu.packing import FORMATS, MATRIX
from tenuto.kernels.cpu.weights import JOINED, PackedLora
from tenuto.memory.layout import PAGE_TOKENS, Arena


def neighbourhood(segment: Segment) -> tuple[int, list[int]]:
    """Sorting by this puts one adapter's sequences together, after those that have none, and
    sequences that share a prefix side by side."""
    return 0 if segment.adapter is None else id(segment.adapter), list(segment.tables[0])


def lay_out(
    shape: Architecture, arenas: Sequence[Arena], segments: Sequence[Segment], block: int
) -> tuple[Batch, list[PackedLora]]:
    """`segments` are sorted by neighbourhood, and at most `block` tokens attend together."""
    tokens: list[int] = []
    positions: list[int] = []
    given = [np.empty((0, shape.hidden), np.float32)]
    adapters: list[PackedLora] = []
    everyone, wanted = _QueryList(), _QueryList()
    previous: Sequence[int] = ()
    for segment in segments:
        table, adapter = segment.tables[0], segment.adapter
        middle = max(0, segment.start // PAGE_TOKENS - segment.absent(table)) // 2
        if middle >= len(previous) or previous[middle] != table[middle]:
            everyone.runs.append(len(everyone.rows))
            wanted.runs.append(len(wanted.rows))
        if adapter is not None and not (adapters and adapter is adapters[-1]):
            if not isinstance(adapter, PackedLora) or adapter.shape != shape:
                raise InvalidInput("a segment's adapter must come from its decoder's `adapter`")
            adapters.append(adapter)
            everyone.adapted.append(len(everyone.rows))
            wanted.adapted.append(len(wanted.rows))
        everyone.rows += range(len(tokens), len(tokens) + len(segment.tokens))
        tokens += segment.tokens
        positions += range(segment.start, segment.end)
        if segment.wants_logits:
            wanted.rows.append(len(tokens) - 1)
        if segment.embeddings is not None:
            given.append(np.ascontiguousarray(segment.embeddings, np.float32))
        previous = table

    ids, embeddings = np.array(tokens, np.int64), np.concatenate(given)
    if len(embeddings):
        ids[ids < 0] = ~np.arange(len(embeddings))
    loras = np.empty((shape.layers, len(JOINED), len(adapters), 2), MATRIX)
    for i, adapter in enumerate(adapters):
        loras[:, :, i] = adapter.matrices
    caches = [_cache(arena, number, segments) for number, arena in enumerate(arenas)]
    queries = everyone.cut(block), wanted.cut(block)
    pair = caches[0], caches[-1]
    return Batch(ids, np.array(positions, np.int64), embeddings, pair, loras, *queries), adapters


class _QueryList:
    def __init__(self) -> None:
        self.rows: list[int] = []
        self.runs: list[int] = []
        """Where each run of segments that share most of their pages begins."""
        self.adapted: list[int] = []

    def cut(self, block: int) -> Queries:
        total = len(self.rows)
        spans = pairwise([*self.runs, total])
        cuts = [cut for first, end in spans for cut in range(first, end, block)]
        columns = self.rows, [*cuts, total], [*self.adapted, total]
        return Queries(*(np.array(column, np.int64) for column in columns))


def _cache(arena: Arena, number: int, segments: Sequence[Segment]) -> Cache:
    group, capacity = arena.group, arena.keys.shape[0]
    tables: list[int] = []
    views: list[int] = []
    for segment in segments:
        table, start = segment.tables[number], len(tables)
        absent = segment.absent(table)
        for position in range(segment.start, segment.end):
            first, low = segment.sight(group, position)
            gap, blind = divmod(low - first, PAGE_TOKENS)
            firsts = first // PAGE_TOKENS if gap else 0
            views += position - gap * PAGE_TOKENS, blind, firsts, start, start + gap - absent
        tables += table
    if min(tables) < 0 or max(tables) >= capacity:
        raise InvalidInput(f"page ids must be from 0 to {capacity - 1}")
    sizes = group.page_bytes, group.layers, group.heads, group.head_dim
    arrays = np.array(tables, np.int64), np.array(views, np.int64).reshape(-1, 5)
    return Cache(arena.flat.data_ptr(), FORMATS[group.dtype], *sizes, *arrays)
