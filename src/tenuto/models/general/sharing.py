"""Lets one session start from the checkpoint of another that had the same tokens."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.pool import PagePool, Span
from tenuto.memory.prefix import Lineage, PrefixIndex
from tenuto.memory.sequence import SequenceDescriptor, pages_for
from tenuto.state.cache import ResultCache


class Found(NamedTuple):
    position: int
    carry: Any
    pages: list[list[Span]]
    """What a sequence must adopt to reach that position."""


class SharedCheckpoints:
    """Recurrent state goes in the pool's result cache, and attention rows in its prefix index."""

    def __init__(self, pool: PagePool, prefixes: PrefixIndex, lineage: Lineage) -> None:
        self._cache = ResultCache.of(pool)
        self._prefixes = prefixes if pool.groups else None
        self._lineage = lineage

    def find(self, seen: int, limit: int) -> Found | None:
        """The latest checkpoint after `seen` tokens and up to `limit` that has all its rows."""
        first = seen // PAGE_TOKENS
        if self._prefixes:
            pages = self._prefixes.match(self._lineage, first, limit)  # Now they cannot be evicted.
            limit = (first + len(pages) - 1) * PAGE_TOKENS + pages[-1][0].stop if pages else 0
        for position in range(limit, seen, -1):
            if (carry := self._cache.get(self._key(position))) is not None:
                rows = self._prefixes and self._prefixes.match(self._lineage, first, position)
                return Found(position, carry, rows or [])
        return None

    def offer(self, sequence: SequenceDescriptor, carries: dict[int, Any]) -> None:
        for position, carry in carries.items():
            self._cache.put(self._key(position), carry)
        if self._prefixes:
            for page in range(pages_for(sequence.seen)):
                self._prefixes.publish(
                    self._lineage.key_before(page),
                    self._lineage.page_tokens(page, sequence.seen),
                    [table[page] for table in sequence.tables],
                )

    def _key(self, position: int) -> Hashable:
        page = position // PAGE_TOKENS
        return self._lineage.key_before(page), self._lineage.page_tokens(page, position)
