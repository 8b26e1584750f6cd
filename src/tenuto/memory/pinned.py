"""Pinned host memory: where pages that leave the GPU wait, so that they come back without I/O."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tenuto.memory.pool import PagePool, Span
from tenuto.memory.slab import DeviceArena

LARGEST_BLOCK = 64 * 2**20


class _Copy(NamedTuple):
    group: int
    start: int
    stop: int
    memory: Tensor
    block: "_Block"


@dataclass(eq=False)
class _Block:
    memory: Tensor
    used: int = 0
    keys: list[bytes] = field(default_factory=list)


class PinnedPages:
    """A cache of at most `limit` bytes: a ring of blocks, in which the oldest is overwritten.

    Copies both ways are queued in order on the pool's stream for copies. The host waits for none.
    """

    def __init__(self, pool: PagePool, limit: int) -> None:
        self._pool = pool
        self._arenas = [arena for arena in pool.arenas if isinstance(arena, DeviceArena)]
        least = max(min(limit // 8, LARGEST_BLOCK), *(group.page_bytes for group in pool.groups))
        # PyTorch would round any other size up, and so pass the limit.
        self._block_bytes = 1 << (least - 1).bit_length()
        self._most_blocks = limit // self._block_bytes
        self._blocks: deque[_Block] = deque()
        self._copies: dict[bytes, _Copy] = {}
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return len(self._blocks) * self._block_bytes

    def __contains__(self, key: bytes) -> bool:
        return key in self._copies

    def keep(self, key: bytes, span: Span) -> None:
        """`key` is the span's digest, or else something that says as much about its rows."""
        with self._lock:
            if key in self._copies:
                return
            # A spilled session's page comes again, as a prefix, when the GPU evicts it.
            known = self._copies.get(span.ref.digest) if span.ref else None
            if copy := known or self._download(span):
                self._copies[key] = copy
                copy.block.keys.append(key)

    def recall(self, key: bytes) -> Span | None:
        """The rows in a new page on the GPU, if they are here."""
        if (copy := self._copies.get(key)) is None:
            return None
        span = self._pool.allocate(copy.group, copy.start, copy.stop)
        with self._lock:
            if self._copies.get(key) is not copy:
                return None  # Making room spilled other pages over it.
            self._arenas[copy.group].copy_in(span.page.id, copy.memory)
        return span

    def discard(self, among: Callable[[bytes], bool]) -> None:
        with self._lock:
            self._copies = {key: copy for key, copy in self._copies.items() if not among(key)}
            for block in self._blocks:
                block.keys = [key for key in block.keys if key in self._copies]

    def close(self) -> None:
        with self._lock:
            self._most_blocks = 0
            self._blocks.clear()
            self._copies.clear()

    def _download(self, span: Span) -> _Copy | None:
        page = span.page
        if (block := self._block_with_room(page.nbytes)) is None:
            return None
        arena = self._arenas[page.group]
        target = block.memory[block.used :][: arena.group.layers * arena.slab.slot_bytes]
        arena.copy_out(page.id, target)
        block.used += page.nbytes
        return _Copy(page.group, span.start, span.stop, target, block)

    def _block_with_room(self, nbytes: int) -> _Block | None:
        blocks = self._blocks
        if blocks and blocks[-1].used + nbytes <= self._block_bytes:
            return blocks[-1]
        if len(blocks) < self._most_blocks:
            try:
                with torch.inference_mode(False):
                    memory = torch.empty(self._block_bytes, dtype=torch.uint8, pin_memory=True)
                blocks.append(_Block(memory))
                return blocks[-1]
            except RuntimeError:  # The system will pin no more.
                self._most_blocks = len(blocks)
        if not blocks:
            return None
        oldest = blocks.popleft()
        for key in oldest.keys:
            del self._copies[key]
        blocks.append(_Block(oldest.memory))
        return blocks[-1]
