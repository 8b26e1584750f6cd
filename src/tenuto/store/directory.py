"""Lists sessions in order without reading every head each time."""

import threading
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress

from tenuto.errors import CorruptSnapshot
from tenuto.store.backend import HEADS, Backend
from tenuto.store.head import HeadFile, Listing, head_key

# For this long, the pages that continue a listing miss what other processes created after it began.
PAGING_SECONDS = 60

Name = tuple[str, str]
"""A tenant and an id."""


class Directory:
    """A head's key is a hash of its tenant and id, so what was once read of those stays true."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._keys: dict[Name, str] = {}
        self._order: list[Name] = []
        self._listed_at = 0.0
        self._paged: set[Name] = set()
        """What pages have given since then. Asking for what follows one continues that listing."""

    def add(self, tenant: str, id: str) -> None:
        """This process has created a session."""
        with self._lock:
            if self._listed_at and (name := (tenant, id)) not in self._keys:
                self._keys[name] = head_key(tenant, id)
                self._order.insert(bisect_left(self._order, name), name)

    def listings(
        self, backend: Backend, tenant: str | None, after: str | None, batch: int | None
    ) -> Iterator[Listing]:
        """By tenant and id. Reads the heads that are new to it, then `batch` at a time."""
        is_recent = time.monotonic() - self._listed_at < PAGING_SECONDS
        read = {} if is_recent and (tenant, after) in self._paged else self._refresh(backend)
        last = (tenant or "", after or "")
        while page := self._page(last, tenant, batch):
            read |= _read(backend, [key for key in page.values() if key not in read])
            for last, key in page.items():
                if batch:
                    self._paged.add(last)
                if key in read:
                    yield read[key]

    def _page(self, last: Name, tenant: str | None, batch: int | None) -> dict[Name, str]:
        with self._lock:
            start = bisect_right(self._order, last)
            names = self._order[start : batch and start + batch]
            return {name: self._keys[name] for name in names if tenant in (None, name[0])}

    def _refresh(self, backend: Backend) -> dict[str, Listing]:
        with self._lock:
            known = {key: name for name, key in self._keys.items()}
        began, keys = time.monotonic(), backend.names(HEADS)
        read = _read(backend, [key for key in keys if key not in known])
        found = {known[key]: key for key in keys if key in known}
        found |= {(each.tenant, each.id): key for key, each in read.items()}
        with self._lock:
            found |= {name: key for name, key in self._keys.items() if key not in known}
            self._keys, self._order = found, sorted(found)
            self._listed_at, self._paged = began, set()
        return read


def _read(backend: Backend, keys: list[str]) -> dict[str, Listing]:
    """Leaves out what is gone, damaged or temporary."""

    def listing(key: str) -> Listing | None:
        with suppress(CorruptSnapshot):
            if data := backend.load(key).data:
                file = HeadFile.parse(key, data)
                return file.listing if file.owner is None else None
        return None

    return {key: each for key, each in zip(keys, backend.map(listing, keys), strict=True) if each}
