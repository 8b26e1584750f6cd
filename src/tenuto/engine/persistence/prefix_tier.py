"""Prefixes that leave memory move to the store, and come back when a prompt wants them.

From a GPU they also go to pinned host memory, which is asked first.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tenuto.errors import CorruptSnapshot, OverBudget, StoreError
from tenuto.identity import digest
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.pinned import PinnedPages
from tenuto.memory.pool import Span
from tenuto.memory.prefix import Lineage, PrefixIndex
from tenuto.ops.work import BackgroundJob
from tenuto.state.pages import decode_span, encode_span
from tenuto.store.prefixes import PrefixTier


class StoredPrefixes:
    """A cache: when the store fails, the pages are only computed again."""

    def __init__(
        self, index: PrefixIndex, tier: PrefixTier | None, pinned: PinnedPages | None
    ) -> None:
        self._index = index
        self._pool = index.pool
        self._tier, self._pinned = tier, pinned
        self._loading = threading.Lock()
        self.may_write: Callable[[], bool] = lambda: True
        """False inside a step, which drops a page sooner than wait for the store."""
        index.on_evict = self._save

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
        while self._pool.budget.available - self._pool.cached_bytes < nbytes:
            if not self._index.evict():
                return

    def _keys(self, key: bytes) -> list[bytes]:
        return [digest((key, group)) for group in range(len(self._pool.groups))]

    def _is_stored(self, lineage: Lineage, page: int) -> bool:
        places = [place for place in (self._pinned, self._tier) if place is not None]
        keys = self._keys(lineage.key_before(page + 1))
        return all(any(key in place for place in places) for key in keys)

    def _save(self, key: bytes, spans: list[Span]) -> None:
        with suppress(StoreError):
            for group_key, span in zip(self._keys(key), spans, strict=True):
                if self._pinned:
                    self._pinned.keep(group_key, span)
                if self._tier is not None and self.may_write():
                    self._tier.put(group_key, partial(encode_span, span), span.ref)

    def _fetch(self, key: bytes) -> Span | None:
        if self._pinned and (span := self._pinned.recall(key)):
            return span
        document = None if self._tier is None else self._tier.get(key)
        return decode_span(document, self._pool) if document else None

    def _load(self, lineage: Lineage, pages: range) -> None:
        held: list[list[Span]] = []  # Or a later page could evict an earlier one.
        # One at a time, so that turns with one prefix load it once.
        with self._loading, suppress(OverBudget, StoreError, CorruptSnapshot):
            for page in pages:
                end = (page + 1) * PAGE_TOKENS
                known = self._index.match(lineage, page, end)
                if not (known and known[0][0].stop == PAGE_TOKENS):
                    keys = self._keys(lineage.key_before(page + 1))
                    known = [list(filter(None, map(self._fetch, keys)))]
                    if len(known[0]) < len(keys):
                        return
                    tokens = lineage.page_tokens(page, end)
                    self._index.publish(lineage.key_before(page), tokens, known[0])
                held += known
