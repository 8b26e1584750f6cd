"""Prefixes that leave memory move to the store, and come back when a prompt wants them."""

import threading
from contextlib import suppress
from functools import partial
from itertools import takewhile

from tenuto.errors import CorruptSnapshot, OverBudget, StoreError
from tenuto.identity import digest
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.pool import Span
from tenuto.memory.prefix import Lineage, PrefixIndex
from tenuto.ops.work import Chore
from tenuto.state.pages import decode_span, encode_span
from tenuto.store import Store


class StoredPrefixes:
    """A cache: when the store fails, the pages are only computed again."""

    def __init__(self, index: PrefixIndex, store: Store) -> None:
        self._index = index
        self._pool = index.pool
        self._tier = store.prefixes
        self._loading = threading.Lock()
        index.on_evict = self._save

    def recall(self, lineage: Lineage, first: int) -> Chore | None:
        pages = range(first, (len(lineage.tokens) - 1) // PAGE_TOKENS)
        if pages and self._is_stored(lineage, first):
            return partial(self._load, lineage, pages)
        return None

    def evict_ahead(self, nbytes: int) -> None:
        """Move out the cached pages that allocating `nbytes` would, so that no step waits on it."""
        while self._pool.budget.available - self._pool.cached_bytes < nbytes:
            if not self._index.evict():
                return

    def _keys(self, key: bytes) -> list[bytes]:
        return [digest((key, group)) for group in range(len(self._pool.groups))]

    def _is_stored(self, lineage: Lineage, page: int) -> bool:
        return all(key in self._tier for key in self._keys(lineage.key_before(page + 1)))

    def _save(self, key: bytes, spans: list[Span]) -> None:
        with suppress(StoreError):
            for group_key, span in zip(self._keys(key), spans, strict=True):
                self._tier.put(group_key, partial(encode_span, span), span.ref)

    def _load(self, lineage: Lineage, pages: range) -> None:
        held: list[list[Span]] = []  # Or a later page could evict an earlier one.
        # One at a time, so that turns with one prefix load it once.
        with self._loading, suppress(OverBudget, StoreError, CorruptSnapshot):
            for page in pages:
                end = (page + 1) * PAGE_TOKENS
                known = self._index.match(lineage, page, end)
                if not (known and known[0][0].stop == PAGE_TOKENS):
                    keys = self._keys(lineage.key_before(page + 1))
                    documents = list(takewhile(bool, map(self._tier.get, keys)))
                    if len(documents) < len(keys):
                        return
                    known = [[decode_span(each, self._pool) for each in documents if each]]
                    tokens = lineage.page_tokens(page, end)
                    self._index.publish(lineage.key_before(page), tokens, known[0])
                held += known
