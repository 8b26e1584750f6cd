"""Segments laid out as the arrays of one step. The kernels check no bounds, so this does."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture, DeltaNet
from tenuto.kernels.batch import Adapter, Segment, slot_addresses
from tenuto.kernels.cpu.attention import LAST, VIEW_COLUMNS, Cache, Queries
from tenuto.kernels.cpu.delta import Carries
from tenuto.kernels.cpu.forward import Batch
from tenuto.kernels.cpu.layers import Floats, Integers
from tenuto.kernels.cpu.model import JOINED
from tenuto.kernels.cpu.packing import FORMATS, MATRIX, reserve
from tenuto.kernels.cpu.weights import PackedLora
from tenuto.memory.devices import CPU
from tenuto.memory.layout import PAGE_TOKENS, Arena

_NO_CARRIES = Carries(np.zeros((0, 4), np.int64), np.zeros(0, np.int64))


def neighbourhood(segment: Segment) -> tuple[int, list[int]]:
    """Sorting by this puts one adapter's sequences together, after those that have none, and
    sequences that share a prefix side by side."""
    return 0 if segment.adapter is None else id(segment.adapter), list(segment.tables[0])


class Layout:
    """`segments` are sorted by neighbourhood, and at most `block` tokens attend together."""

    def __init__(
        self, shape: Architecture, arenas: Sequence[Arena], segments: Sequence[Segment], block: int
    ) -> None:
        self.span = 1
        """The most rows in any token's view."""
        self.rank = 1
        """The highest of any adapter."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        given: list[Floats] = []
        adapters: list[Adapter] = []
        # The token that begins each adapter's segments, and each run that shares most pages.
        adapted: list[int] = []
        runs: list[int] = []
        previous: Sequence[int] = ()
        for ids, start, (table, *_), scored, embeddings, _, adapter, *_ in segments:
            middle = min(start // PAGE_TOKENS, len(table)) // 2
            if middle >= len(previous) or previous[middle] != table[middle]:
                runs.append(len(tokens))
            if adapter is not None and not (adapters and adapter is adapters[-1]):
                adapters.append(adapter)
                adapted.append(len(tokens))
            tokens += ids
            positions += range(start, start + len(ids))
            wanted += range(len(tokens) - scored, len(tokens))
            if embeddings is not None:
                given.append(embeddings)
            previous = table

        caches = [self._cache(arena, number, segments) for number, arena in enumerate(arenas)]
        self.batch = Batch(
            *_embedded(_array(tokens), given, shape.hidden),
            _array(positions),
            (caches[0], caches[-1]),
            self._loras(shape, adapters),
            _queries(range(len(tokens)), runs, adapted, block),
            _queries(wanted, runs, adapted, block),
            self._carries(shape.delta_net, segments) if shape.delta_net else _NO_CARRIES,
            np.zeros(shape.layers, np.int64),
        )

    def _cache(self, arena: Arena, number: int, segments: Sequence[Segment]) -> Cache:
        group, capacity = arena.group, len(arena.key_bits)
        tables: list[int] = []
        views: list[int] = []
        for segment in segments:
            table, start = segment.tables[number], len(tables)
            positions = range(segment.start, segment.end)
            if group.window or segment.window:
                absent = segment.absent(table)
                for position in positions:
                    first, low = segment.attention_span(group, position)
                    gap, blind = divmod(low - first, PAGE_TOKENS)
                    last, firsts = position - gap * PAGE_TOKENS, first // PAGE_TOKENS if gap else 0
                    views += last, blind, firsts, start, start + gap - absent
            else:
                for position in positions:
                    views += position, 0, 0, start, start
            tables += table
        if min(tables) < 0 or max(tables) >= capacity:
            raise InvalidInput(f"page ids must be from 0 to {capacity - 1}")
        self.span = max(self.span, max(views[LAST::VIEW_COLUMNS]) + 1)
        sizes = group.page_bytes, group.layers, group.heads, group.head_dim
        arrays = _array(tables), _array(views).reshape(-1, VIEW_COLUMNS)
        return Cache(arena.flat.data_ptr(), FORMATS[group.dtype], *sizes, *arrays)

    def _carries(self, net: DeltaNet, segments: Sequence[Segment]) -> Carries:
        slots = slot_addresses([segment.carry for segment in segments], net, CPU)
        slots[slots == 0] = _empty_slot(net).ctypes.data
        lengths = _array([len(segment.tokens) for segment in segments])
        ends, owners = np.cumsum(lengths), np.repeat(np.arange(len(lengths)), lengths)
        return Carries(np.column_stack([ends - lengths, ends, slots]), owners)

    def _loras(self, shape: Architecture, adapters: list[Adapter]) -> NDArray[Any]:
        loras = np.empty((shape.layers, len(JOINED), len(adapters), 2), MATRIX)
        for i, adapter in enumerate(adapters):
            if not isinstance(adapter, PackedLora) or adapter.shape != shape:
                raise InvalidInput("a segment's adapter must come from its decoder's `adapter`")
            loras[:, :, i], self.rank = adapter.matrices, max(self.rank, adapter.rank)
        return loras


@cache
def _empty_slot(net: DeltaNet) -> NDArray[np.uint8]:
    """The state before a first token. It is never written, so it takes no memory."""
    return reserve(4 * math.prod(net.slot_shape))


def _array(numbers: Sequence[int]) -> Integers:
    return np.array(numbers, np.int64)


def _embedded(tokens: Integers, given: list[Floats], hidden: int) -> tuple[Integers, Floats]:
    if not given:
        return tokens, np.empty((0, hidden), np.float32)
    embeddings = np.ascontiguousarray(np.concatenate(given), np.float32)
    tokens[tokens < 0] = ~np.arange(len(embeddings))
    return tokens, embeddings


def _queries(rows: Sequence[int], runs: list[int], adapted: list[int], block: int) -> Queries:
    spans = pairwise([bisect_left(rows, token) for token in runs] + [len(rows)])
    cuts = [cut for first, end in spans for cut in range(first, end, block)]
    starts = [bisect_left(rows, token) for token in adapted]
    return Queries(_array(rows), _array([*cuts, len(rows)]), _array([*starts, len(rows)]))
