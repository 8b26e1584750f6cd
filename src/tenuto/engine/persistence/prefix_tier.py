"""Prefixes that leave memory move to the store, and come back when a prompt wants them.

From a GPU they also go to pinned host memory, which is asked first.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice, takewhile
from operator import methodcaller

from tenuto.errors import CorruptSnapshot, OverBudget, StoreError
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.pinned import PinnedPages
from tenuto.memory.pool import Span
from tenuto.memory.prefix import Lineage, PrefixIndex
from tenuto.ops.work import BackgroundJob
from tenuto.state.pages import decode_span, encode_span
from tenuto.store.keys import key_under
from tenuto.store.prefixes import PrefixTier


class StoredPrefixes:
    """A cache: when the store fails, the pages are only computed again."""

    def __init__(
        self, index: PrefixIndex, tier: PrefixTier | None, pinned: PinnedPages | None
    ) -> None:
        self._index = index
        self._pool = index.pool
        self._tier, self._pinned = tier, pinned
        self._page_bytes = sum(group.page_bytes for group in self._pool.groups)
        self._loading = threading.Lock()
        self._writing = threading.RLock()
        self.may_write: Callable[[], bool] = lambda: True
        """False inside a step, which drops a page sooner than wait for the store."""
        index.on_evict = lambda key, spans: self._save({key: spans})
        if tier is not None:
            with suppress(StoreError):
                tier.newly_erased()  # Those from before this engine do not concern it.

    @property
    def stored_bytes(self) -> int:
        return 0 if self._tier is None else self._tier.nbytes

    def recall(self, lineage: Lineage, first: int) -> BackgroundJob | None:
        pages = range(first, (len(lineage.tokens) - 1) // PAGE_TOKENS)
        if pages and self._is_stored(lineage, first):
            return BackgroundJob(partial(self._load, lineage, pages))
        return None

    def evict_ahead(self, nbytes: int) -> None:
        """Move out the cached pages that allocating `nbytes` would, so that no step waits on it."""
        pool = self._pool
        while (short := nbytes - pool.budget.available + pool.cached_bytes) > 0:
            batch: dict[bytes, list[Span]] = {}
            size = min(short, 1 if self._tier is None else self._tier.batch_bytes)
            with self._writing:
                pages = range(0, size, self._page_bytes)
                evicted = [self._index.evict(batch.__setitem__) for _ in pages]
                self._save(batch)
            batch.clear()
            if not all(evicted):
                return

    @contextmanager
    def held_still(self) -> Iterator[None]:
        """Meanwhile no page is on its way to the store or from it."""
        with self._loading, self._writing:
            yield

    def _keys(self, key: bytes) -> list[bytes]:
        return [key_under(key, group) for group in range(len(self._pool.groups))]

    def _is_stored(self, lineage: Lineage, page: int) -> bool:
        places = [place for place in (self._pinned, self._tier) if place is not None]
        keys = self._keys(lineage.key_before(page + 1))
        return all(any(key in place for place in places) for key in keys)

    def _save(self, pages: dict[bytes, list[Span]]) -> None:
        spans = [
            pair for key, each in pages.items() for pair in zip(self._keys(key), each, strict=True)
        ]
        if self._pinned:
            for key, span in spans:
                self._pinned.keep(key, span)
        if spans and (tier := self._tier) is not None and self.may_write():
            with self._writing, suppress(StoreError):
                erased = self._heed_erasures(tier)
                tier.put_all(
                    (key, partial(encode_span, span), span.ref)
                    for key, span in spans
                    if not key.startswith(erased)
                )
                if erased := self._heed_erasures(tier):
                    tier.drop(key for key, _ in spans if key.startswith(erased))

    def _heed_erasures(self, tier: PrefixTier) -> tuple[bytes, ...]:
        if erased := tier.newly_erased():
            # This engine's copy of an erased session may still hold its pages.
            self._index.disown(methodcaller("startswith", erased))
            self._index.discard_unheld(methodcaller("startswith", erased))
        return erased

    def _load(self, lineage: Lineage, pages: range) -> None:
        # One at a time, so that turns with one prefix load it once.
        with self._loading, suppress(OverBudget, StoreError, CorruptSnapshot):
            # All are held to the end, or a later page could evict an earlier one.
            held = {page: self._in_memory(lineage, page) for page in pages}
            missing = (page for page in pages if not held[page])
            wanted = list(takewhile(partial(self._is_stored, lineage), missing))
            self.evict_ahead(len(wanted) * self._page_bytes)
            keys = [key for page in wanted for key in self._keys(lineage.key_before(page + 1))]
            fetched = self._fetch(keys)
            for page in wanted:
                held[page] = spans = list(islice(fetched, len(self._pool.groups)))
                if len(spans) < len(self._pool.groups):
                    return
                end = (page + 1) * PAGE_TOKENS
                self._index.publish(lineage, page, end, spans)

    def _in_memory(self, lineage: Lineage, page: int) -> list[Span]:
        known = self._index.match(lineage, page, (page + 1) * PAGE_TOKENS)
        return known[0] if known and known[0][0].stop == PAGE_TOKENS else []

    def _fetch(self, keys: list[bytes]) -> Iterator[Span]:
        """In order, up to the first that has gone."""
        pinned = {key for key in keys if self._pinned and key in self._pinned}
        stored = [key for key in keys if key not in pinned]
        documents = iter(()) if self._tier is None else self._tier.get_all(stored)
        for key in keys:
            if self._pinned and key in pinned:
                span = self._pinned.recall(key)
            else:
                document = next(documents, None)
                span = decode_span(document, self._pool) if document else None
            if span is None:
                return
            yield span
