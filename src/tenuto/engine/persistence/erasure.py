"""What a deleted session leaves in the caches, and how that goes too."""

from contextlib import nullcontext
from functools import partial
from itertools import chain

from tenuto.engine.persistence.prefix_tier import StoredPrefixes
from tenuto.engine.persistence.storage import Storage
from tenuto.engine.sessions.history import History
from tenuto.errors import StoreError
from tenuto.memory.pinned import PinnedPages
from tenuto.memory.pool import PagePool, Span
from tenuto.memory.prefix import PrefixIndex
from tenuto.ops.model import Model
from tenuto.store import Head, erasure
from tenuto.store.keys import may_belong_to


class Erasure:
    def __init__(
        self,
        model: Model,
        pool: PagePool,
        storage: Storage,
        prefixes: PrefixIndex | None,
        stored_prefixes: StoredPrefixes | None,
        pinned: PinnedPages | None,
    ) -> None:
        self._model, self._pool, self._storage = model, pool, storage
        self._prefixes, self._stored_prefixes, self._pinned = prefixes, stored_prefixes, pinned

    def disown(self, history: History) -> None:
        """Keep the pages of a session that is being deleted or reset out of the store's prefixes.

        A temporary session's are left: they are the cache of a client that resends its history.
        """
        if history.temporary or self._storage.is_private:
            return
        digests = erasure.page_digests(history.head)
        values = (value for each in history.savepoints for value in (each.values or {}).values())
        chunks = set(chain.from_iterable(value.chunks for value in values))
        with self._pool.lock:
            cached = (page for page in self._pool.cached if page.ref and page.ref.digest in digests)
            for page in chain(cached, (each.page for each in chunks if isinstance(each, Span))):
                if page.entry and may_belong_to(history.tenant, page.entry.parent):
                    page.entry.is_storable = False
        erasure.remove_copies(self._storage.open(), history.tenant, digests)

    def erase(self, tenant: str, id: str, head: Head | None) -> None:
        """Remove all that a deleted session may have left. `id` is its name in the store."""
        is_erased = partial(may_belong_to, tenant)
        self._model.erase_caches(is_erased)
        for cache in self._pool.other_caches:
            cache.discard(is_erased)
        try:
            with self._stored_prefixes.held_still() if self._stored_prefixes else nullcontext():
                if self._prefixes:
                    self._prefixes.discard_unheld(is_erased)
                if self._pinned:
                    self._pinned.discard(is_erased)
                if self._storage.is_open:
                    erasure.remove_tenants_prefixes(self._storage.open(), tenant)
            if self._storage.is_open:
                erasure.erase_remains(self._storage.open(), tenant, {id: head})
        except StoreError as error:
            raise StoreError(
                f"the session is deleted, but not yet erased; erase it again: {error}"
            ) from error
