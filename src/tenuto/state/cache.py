"""Results that no session holds, kept for as long as the budget has room to spare."""

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Self

from cachetools import LRUCache

from tenuto.errors import OverBudget
from tenuto.memory.budget import Budget
from tenuto.memory.pool import PagePool
from tenuto.state.blob import Blob

# Cached pages give way before these do, so these must leave them some of the budget.
LARGEST_SHARE = 0.5


class ResultCache:
    """Holds its own copies. The least recently used goes first."""

    def __init__(self, budget: Budget) -> None:
        self.nbytes = 0
        self._budget = budget
        self._entries: LRUCache[Hashable, Blob] = LRUCache(math.inf)  # The budget bounds it.

    @classmethod
    def of(cls, pool: PagePool) -> Self:
        return pool.other_cache(cls)

    def get(self, key: Hashable) -> Any:
        """The value, or None."""
        with self._budget.lock:
            blob = self._entries.get(key)
        return None if blob is None else blob.view()

    def put(self, key: Hashable, value: Any) -> None:
        """Only other cached things make way for it; without room, it is not kept."""
        if key in self._entries:
            return
        budget, blob = self._budget, Blob.of(value, None)
        nbytes = blob.nbytes
        if nbytes > min(budget.available, budget.limit * LARGEST_SHARE):
            return
        while self.nbytes + nbytes > budget.limit * LARGEST_SHARE:
            self.evict()
        with suppress(OverBudget):
            budget.charge(nbytes)  # To make the room. From then on the bytes are droppable.
            with budget.lock:
                budget.release(nbytes)
                if self._entries.setdefault(key, blob) is blob:
                    self._count(nbytes)

    def evict(self) -> bool:
        with self._budget.lock:
            if not self._entries:
                return False
            _, blob = self._entries.popitem()
            self._count(-blob.nbytes)
            return True

    def discard(self, among: Callable[[bytes], bool]) -> None:
        """Each key is a tuple that begins with a namespace, or with a key under one."""
        with self._budget.lock:
            for key in list(self._entries):
                if not isinstance(key, tuple) or among(key[0]):
                    self._count(-self._entries.pop(key).nbytes)

    def _count(self, nbytes: int) -> None:
        self.nbytes += nbytes
        self._budget.droppable += nbytes
