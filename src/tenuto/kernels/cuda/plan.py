"""A step as one array of integers, so that a single copy tells the GPU all about it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tenuto.errors import InvalidInput
from tenuto.kernels.batch import Segment
from tenuto.memory.slab import DeviceArena

POSITION, LOW, FIRST, FIRST_PAGES, LATEST_PAGES = range(SIGHT_FIELDS := 5)
"""A token's sight in one cache group: its position, its attention span, and two offsets into the
tables, at which page 0 is (or would be) for the first tokens and for the latest."""


class Sizes(NamedTuple):
    """All that the launches of a step depend on. The rest they read from the array."""

    tokens: int
    wanted: int
    blocks: int
    block_tokens: int


class Plan(NamedTuple):
    """The parts of the array, on the device."""

    sizes: Sizes
    tokens: Tensor
    wanted: Tensor
    """The rows whose logits are wanted."""
    blocks: Tensor
    """[blocks, 2]: the first row and the length of each run of one segment's queries."""
    sights: list[Tensor]
    """For each cache group, [tokens, SIGHT_FIELDS]."""
    tables: Tensor
    """Every block table in turn, as [page, layer] slots of the slab."""

    @classmethod
    def within(cls, array: Tensor, sizes: Sizes, groups: int) -> "Plan":
        lengths = [sizes.tokens, sizes.wanted, 2 * sizes.blocks]
        lengths += [sizes.tokens * SIGHT_FIELDS] * groups
        *starts, end = accumulate(map(_aligned, lengths), initial=0)
        tokens, wanted, blocks, *sights = (
            array[start : start + length] for start, length in zip(starts, lengths, strict=True)
        )
        sights = [sight.view(-1, SIGHT_FIELDS) for sight in sights]
        return cls(sizes, tokens, wanted, blocks, sights, array[end:])


def lay_out(
    arenas: Sequence[DeviceArena], segments: Sequence[Segment], block_tokens: int
) -> tuple[NDArray[np.int32], Sizes]:
    tokens: list[int] = []
    wanted: list[int] = []
    blocks: list[int] = []
    for segment in segments:
        start, stop = len(tokens), len(tokens) + len(segment.tokens)
        tokens += (max(token, 0) for token in segment.tokens)
        wanted += range(stop - segment.wanted, stop)
        for row in range(start, stop, block_tokens):
            blocks += row, min(block_tokens, stop - row)

    parts = [tokens, wanted, blocks]
    tables: list[NDArray[np.int32]] = []
    for number, arena in enumerate(arenas):
        sights, slots = _describe(arena, number, segments, sum(map(len, tables)))
        parts.append(sights)
        tables.append(slots)
    padded = [np.array(part + [0] * (_aligned(len(part)) - len(part)), np.int32) for part in parts]
    sizes = Sizes(len(tokens), len(wanted), len(blocks) // 2, block_tokens)
    return np.concatenate(padded + tables), sizes


def _describe(
    arena: DeviceArena, number: int, segments: Sequence[Segment], offset: int
) -> tuple[list[int], NDArray[np.int32]]:
    """One cache group's sights, and its tables, which will lie at `offset` among all tables."""
    sights: list[int] = []
    pages: list[int] = []
    for segment in segments:
        table = segment.tables[number]
        first_pages = offset + len(pages) * arena.group.layers
        latest_pages = first_pages - segment.absent(table) * arena.group.layers
        for position in range(segment.start, segment.end):
            first, low = segment.attention_span(arena.group, position)
            sights += position, low, first, first_pages, latest_pages
        pages += table
    ids = np.array(pages)
    if ids.min() < 0 or ids.max() >= len(arena.slots):
        raise InvalidInput(f"page ids must be from 0 to {len(arena.slots) - 1}")
    return sights, arena.slots[ids].ravel()


def _aligned(length: int) -> int:
    """To 16 bytes: Triton would compile a kernel again for a pointer that is not."""
    return -(-length // 4) * 4
