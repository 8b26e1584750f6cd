"""The pool of recurrent states. As with pages, each is held, cached or spare.

A state can be a hundred megabytes and every token makes a new one, so none is ever copied: a step
fills a spare one, and sessions that reach the same tokens hold the same memory.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from tenuto.memory.budget import Budget
from tenuto.memory.pool import PagePool
from tenuto.state.blob import Blob

Key = tuple[bytes, tuple[int, ...]]
"""The key of the whole pages that a state has seen, and its tokens after those."""

IDLE_SHARE = 0.5
"""Of what sessions leave of the budget. A cached state is no use without its cached pages."""


@dataclass(eq=False, slots=True)
class _Memory:
    contents: Blob
    is_reusable: bool
    holders: int = 0
    key: Key | None = None
    """Set while others may find it."""
    is_kept: bool = False
    """Whether they still may once no one holds it."""


class Slot(Blob):
    """One holder's claim on a state. Python's own reference counts free it."""

    def __init__(self, pool: SlotPool, memory: _Memory) -> None:
        vars(self).update(vars(memory.contents))
        self.pool, self.memory = pool, memory
        memory.holders += 1

    def __del__(self) -> None:
        self.pool.release(self.memory)


class SlotPool:
    def __init__(self, budget: Budget) -> None:
        self.nbytes = 0
        """Of those that no one holds."""
        self._budget = budget
        self._idle: OrderedDict[_Memory, None] = OrderedDict()
        """The spare ones, and then the cached ones from the least recently used."""
        self._shared: dict[Key | None, _Memory] = {}

    @classmethod
    def of(cls, pool: PagePool) -> Self:
        return pool.other_cache(cls)

    def take(self, nbytes: int, allocate: Callable[[], Tensor]) -> Slot:
        """A slot whose one tensor holds garbage until a step fills it."""
        with self._budget.lock:
            oldest = next(iter(self._idle), None)
            if oldest and oldest.is_reusable and (oldest.key is None or self._is_full()):
                self._forget(oldest)
                return self._hold(oldest)
        self._budget.charge(nbytes)
        try:
            return Slot(self, _Memory(Blob.around(allocate()), is_reusable=True))
        except BaseException:
            self._budget.release(nbytes)
            raise

    def copy_in(self, value: Any) -> Slot:
        """For a model that makes its own state."""
        contents = Blob.of(value, None)
        self._budget.charge(contents.nbytes)
        return Slot(self, _Memory(contents, is_reusable=False))

    def share(self, slot: Slot, key: Key, *, keep: bool) -> None:
        with self._budget.lock:
            if key not in self._shared and slot.memory.key is None:
                self._shared[key], slot.memory.key = slot.memory, key
            if memory := self._shared.get(key):
                memory.is_kept |= keep

    def find(self, key: Key) -> Slot | None:
        with self._budget.lock:
            memory = self._shared.get(key)
            return self._hold(memory) if memory else None

    def release(self, memory: _Memory) -> None:
        with self._budget.lock:
            memory.holders -= 1
            if memory.holders:
                return
            self._budget.release(memory.contents.nbytes)
            if not memory.is_kept:
                self._forget(memory)
            if memory.is_kept or memory.is_reusable:
                self._idle[memory] = None
                self._idle.move_to_end(memory, last=memory.is_kept)
                self._count(memory.contents.nbytes)
            while self._is_full() and len(self._idle) > 1:
                self.evict()

    def evict(self) -> bool:
        with self._budget.lock:
            if not self._idle:
                return False
            memory, _ = self._idle.popitem(last=False)
            self._forget(memory)
            self._count(-memory.contents.nbytes)
            return True

    def discard(self, among: Callable[[bytes], bool]) -> None:
        """Drop the cached states under such keys, and the spare ones, which may be anyone's."""
        with self._budget.lock:
            for memory in list(self._idle):
                if memory in self._idle and (memory.key is None or among(memory.key[0])):
                    self._idle.move_to_end(memory, last=False)
                    self.evict()

    def _is_full(self) -> bool:
        return self.nbytes > self._budget.available * IDLE_SHARE

    def _hold(self, memory: _Memory) -> Slot:
        slot = Slot(self, memory)
        if memory in self._idle:
            del self._idle[memory]
            self._count(-memory.contents.nbytes)
            self._budget.resident += memory.contents.nbytes
        return slot

    def _forget(self, memory: _Memory) -> None:
        self._shared.pop(memory.key, None)
        memory.key, memory.is_kept = None, False

    def _count(self, nbytes: int) -> None:
        self.nbytes += nbytes
        self._budget.droppable += nbytes
