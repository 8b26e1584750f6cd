"""Which sessions exist: opens, creates, lists, expires and deletes them."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

from tenuto.engine.persistence.residency import Residency
from tenuto.engine.sessions.history import History, describe
from tenuto.engine.stats import SessionInfo
from tenuto.errors import Conflict, CorruptSnapshot, InvalidInput, StoreError, TenutoError
from tenuto.store.records import NewerFormat

MAX_NAME = 512
EXPIRY_SECONDS = 3600
"""The longest wait between two searches for expired sessions."""


class Registry:
    """Holds sessions weakly: one that is wholly spilled and has no handle costs no memory."""

    def __init__(self, residency: Residency, expire_after: float | None) -> None:
        self._residency = residency
        self._expire_after = expire_after
        self._next_expiry = 0.0
        self._open: WeakValueDictionary[tuple[str, str], History] = WeakValueDictionary()
        self._lock = threading.RLock()
        self.abandoned: deque[History] = deque()
        """Temporary sessions whose handles were garbage collected."""

    def find(self, tenant: str, id: str) -> History | None:
        """The session, caught up with the store. One that has expired is deleted instead."""
        _check_names(tenant, id)
        history = self._entry(tenant, id)
        with history.lock:
            if history.savepoints:
                self._residency.catch_up(history)
            else:
                self._residency.follow_store(history)
            has_ended = self._has_expired(history.updated) and not history.busy
            savepoints, migration = history.savepoints, self._residency.migration
            # Another model's session is not ours to expire, even if it might migrate.
            if has_ended and savepoints and migration.is_own(savepoints[-1].record):
                self._residency.delete(history)
        return history if history.savepoints else None

    @contextmanager
    def creating(self, tenant: str, id: str | None, info: Mapping[str, Any]) -> Iterator[History]:
        """A new session for the block to fill, under its lock. With no id, a temporary one."""
        info = {**info, "created": time.time()}
        temporary = id is None
        id = f"temporary-{secrets.token_hex(12)}" if id is None else id
        _check_names(tenant, id)
        if temporary:
            yield History(tenant, id, info, temporary=True)
            return
        history = self._entry(tenant, id)
        with history.lock:
            if self.find(tenant, id):
                raise Conflict(f"session {id!r} already exists; delete it or choose another id")
            history.info = info
            yield history

    def find_to_erase(self, tenant: str, id: str) -> History:
        """One that is empty if there is no such session. A damaged one is deleted first."""
        try:
            return self.find(tenant, id) or self._entry(tenant, id)
        except NewerFormat:
            raise
        except CorruptSnapshot:
            self._residency.store.delete(tenant, id)
        with (history := self._entry(tenant, id)).lock:
            self._residency.forget(history)
        return history

    def delete(self, history: History) -> None:
        with history.lock:
            history.require_idle()
            self._residency.delete(history)

    def describe_all(self, tenant: str, after: str, limit: int | None) -> list[SessionInfo]:
        storage, began = self._residency.storage, time.time()
        stored = storage.open().listings(tenant, after, limit) if storage.is_open else iter(())
        found = {}
        for each in islice((each for each in stored if not self._has_expired(each.updated)), limit):
            resident = self.holds(tenant, each.id, each.updated)
            found[each.id] = describe(each.id, each.turns, resident, each.info, each.updated)
        for history in self._residency.sessions():
            if history.tenant == tenant and history.id > after and not history.temporary:
                with history.lock:
                    # A spill may have written it since the store was listed.
                    is_ahead = history.dirty or (history.head and history.head.updated >= began)
                    if history.savepoints and is_ahead and not self._has_expired(history.updated):
                        found[history.id] = history.describe()
        return [found[id] for id in sorted(found)[:limit]]

    def holds(self, tenant: str, id: str, updated: float) -> bool:
        """Whether the session is in memory, as the store had it at that time or later."""
        history = self._open.get((tenant, id))
        head = history and history.head
        return bool(history and head and history.resident and head.updated >= updated)

    def sweep(self) -> bool:
        """Delete abandoned sessions, and say whether there were any."""
        swept = False
        with suppress(IndexError):
            while history := self.abandoned.popleft():
                swept = True
                with history.lock:
                    try:
                        self._residency.delete(history)
                    except TenutoError:  # Its head is collected once the store is closed.
                        self._residency.forget(history)
        return swept

    def upkeep(self) -> Callable[[], None] | None:
        """Slow housekeeping that is due, for the caller to run where it holds nothing up."""
        if self._expire_after is not None and time.monotonic() >= self._next_expiry:
            self._next_expiry = time.monotonic() + min(self._expire_after / 2, EXPIRY_SECONDS)
            return self._expire
        storage = self._residency.storage
        return self._collect if storage.is_open and storage.open().gc_due() else None

    def _expire(self) -> None:
        storage = self._residency.storage
        with suppress(StoreError):
            stored = storage.open().sessions() if storage.is_open else []
            ages = {(each.tenant, each.id): each.updated for each in stored}
            held = [each for each in self._residency.sessions() if not each.temporary]
            ages |= {(each.tenant, each.id): each.updated for each in held}
            for (tenant, id), updated in ages.items():
                if self._has_expired(updated):
                    with suppress(TenutoError):
                        self.find(tenant, id)

    def _collect(self) -> None:
        # Garbage can wait for the next attempt, and a newer release's store is its to collect.
        with suppress(StoreError, CorruptSnapshot):
            self._residency.store.gc_if_due()

    def _has_expired(self, updated: float) -> bool:
        return self._expire_after is not None and time.time() - updated > self._expire_after

    def _entry(self, tenant: str, id: str) -> History:
        with self._lock:
            return self._open.setdefault((tenant, id), History(tenant, id, {}))


def _check_names(tenant: object, id: object) -> None:
    if not isinstance(id, str) or not 0 < len(id) <= MAX_NAME:
        raise InvalidInput(f"a session id is text of 1 to {MAX_NAME} characters, not {id!r:.80}")
    if not isinstance(tenant, str) or len(tenant) > MAX_NAME:
        raise InvalidInput(f"a tenant is text of up to {MAX_NAME} characters, not {tenant!r:.80}")
