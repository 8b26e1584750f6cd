"""Sessions in a folder or a bucket."""

import os
import secrets
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from tenuto.errors import CorruptSnapshot, InvalidInput, StoreError, import_extra
from tenuto.store.backend import HEADS, OWNERS, PREFIXES, SERVER, TALLIES, Backend
from tenuto.store.collector import Collected, Collector, freed_bytes
from tenuto.store.directory import Directory
from tenuto.store.folder import Folder
from tenuto.store.head import Head, Listing, head_key, read_chunk, read_head, version_in
from tenuto.store.prefixes import PrefixTier
from tenuto.store.records import ChunkRef, Target
from tenuto.store.room import Room, shortfall
from tenuto.store.waits import Waits
from tenuto.store.writer import SessionWriter, changed

# A collection is due after this much garbage, or half of what the last one kept if that is more,
# which makes its cost for each write constant.
GC_BYTES = 64 * 2**20
# Reading a session's head costs a collection about as much as this many bytes of chunks.
SESSION_BYTES = 256 * 1024
PREFIX_BYTES = 4 * 2**30


def open_backend(location: str | os.PathLike[str], *, sync: bool, create: bool) -> Backend:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise InvalidInput(f"a store is a folder or s3://bucket/prefix, not {location!r}")
    text = os.fspath(location)
    if text.startswith("s3://"):
        bucket: Backend = import_extra("tenuto.store.bucket", "s3").Bucket(text)
        return bucket
    # pathlib turns "s3://" into "s3:/".
    if "://" in text or text.startswith("s3:/") or "\0" in text:
        raise InvalidInput(f"a store is a folder or the string s3://bucket/prefix, not {text!r}")
    return Folder(Path(text), sync=sync, create=create)


class Store:
    """Thread-safe, and safe beside other processes.

    Without `sync`, writes survive the process but not the machine.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        sync: bool = True,
        create: bool = True,
        prefix_bytes: int = PREFIX_BYTES,
    ) -> None:
        self.backend = open_backend(location, sync=sync, create=create)
        self.waits = Waits()
        """For one session or chunk. Listing and collecting rightly take longer in a large store."""
        self._directory = Directory()
        self._prefix_bytes = prefix_bytes
        self._lock = threading.Lock()
        self._owner = secrets.token_hex(16)
        self._holds_owner = False
        self._garbage = 0
        self._inherited_garbage: int | None = None
        self._garbage_limit = GC_BYTES
        self._free_bytes: int | None = None

    @cached_property
    def prefixes(self) -> PrefixTier:
        """Its index is read on first use."""
        tier = PrefixTier(self.backend, self._prefix_bytes, self.waits)
        tier.refresh()
        return tier

    def read(self, tenant: str, id: str) -> Head | None:
        key = head_key(tenant, id)
        with self.waits.one():
            return read_head(self.backend, key, self.backend.load(key))

    def is_current(self, tenant: str, id: str, head: Head | None) -> bool:
        key = head_key(tenant, id)
        with self.waits.one():
            return version_in(key, self.backend.load(key)) == (head and head.version)

    @contextmanager
    def writing(
        self, tenant: str, id: str, replaces: Head | None, *, temporary: bool = False
    ) -> Iterator[SessionWriter]:
        """Write a session, or raise Conflict if its head is not `replaces`.

        A temporary session is never listed, and is collected once this Store is closed or dead.
        """
        with self.waits.one():
            if self._inherited_garbage is None:
                sizes = [int(name.partition("-")[2]) for name in self.backend.names(TALLIES)]
                self._inherited_garbage = sum(max(size, SESSION_BYTES) for size in sizes)
            owner = self._held_owner() if temporary else None
            room = Room(self._drop_prefixes, self.gc)
            with closing(SessionWriter(self.backend, room, tenant, id, replaces, owner)) as writer:
                try:
                    yield writer
                finally:
                    self._count_garbage(writer.garbage)
            if replaces is None and not temporary:
                self._directory.add(tenant, id)
            self._restore_reserve()

    def get(self, ref: ChunkRef) -> bytes:
        """A chunk's bytes, verified."""
        with self.waits.one():
            return read_chunk(self.backend, ref)

    def get_all(self, refs: Sequence[ChunkRef]) -> Iterator[bytes]:
        """The same for many, faster, and with little in memory at once."""
        with self.waits.one():  # A folder looks at the files at once, to read ahead.
            return self.backend.stream(self.get, refs)

    def fill(self, targets: Mapping[ChunkRef, Target]) -> list[ChunkRef]:
        """Read chunks straight into memory, if that can be done. Returns those found whole."""
        with self.waits.one():
            return self.backend.fill(targets)

    def delete(self, tenant: str, id: str, head: Head | None = None) -> None:
        """Delete a session, even a damaged one; or, given `head`, only that version of it."""
        key = head_key(tenant, id)
        with self.waits.one():
            while (slot := self.backend.load(key)).data is not None:
                if head is not None and version_in(key, slot) != head.version:
                    raise changed(id)
                if self.backend.swap(key, None, slot.tag):
                    break
        self._count_garbage(freed_bytes(head, None) if head else SESSION_BYTES)
        if self._is_crowded():
            with suppress(StoreError, CorruptSnapshot):
                self.gc()

    def note(self, name: str, data: bytes) -> None:
        """Keep something for the servers that use this store. Of two writers, either may win."""
        try:
            self.backend.put(SERVER, {name: data}, durable=True)
        except StoreError:
            if self.backend.size(SERVER, name) != len(data):
                raise

    def sessions(self, tenant: str | None = None) -> list[Listing]:
        """The sessions that can be read, by tenant and id."""
        return list(self.listings(tenant))

    def listings(
        self, tenant: str | None, after: str | None = None, batch: int | None = None
    ) -> Iterator[Listing]:
        """The same, from past the id `after`, and read only as they are wanted."""
        return self._directory.listings(self.backend, tenant, after, batch)

    def gc_due(self) -> bool:
        """Does no I/O."""
        return self._all_garbage >= self._garbage_limit or self._is_crowded()

    def gc_if_due(self) -> Collected | None:
        if self._all_garbage >= self._garbage_limit:
            # Before its first collection, a process does not know how large the store is.
            weight = len(self.backend.names(HEADS)) * SESSION_BYTES
            self._garbage_limit = max(self._garbage_limit, weight // 2)
        return self.gc() if self.gc_due() else None

    def gc(self, *, expire_after: float | None = None, erased: Collection[str] = ()) -> Collected:
        """Remove chunks that no session needs, and sessions unwritten for that many seconds."""
        if expire_after is not None and not expire_after >= 0:
            raise InvalidInput(f"expire_after is a number of seconds from 0 up, not {expire_after}")
        with self._lock:
            self._garbage = self._inherited_garbage = 0
        report = Collector(self.backend, expire_after, erased).run()
        kept = report.bytes_kept + report.sessions_kept * SESSION_BYTES
        self._garbage_limit = max(GC_BYTES, kept // 2)
        # Only a process that uses the tier knows the bound that it should have.
        if "prefixes" in vars(self):
            self.prefixes.refresh()
        self._restore_reserve()
        return report

    def close(self) -> None:
        with self._lock:
            if self._holds_owner:
                self.backend.release(OWNERS, self._owner)
                self._holds_owner = False
            # Or a store that only brief processes use would never fall due.
            if garbage := self._garbage:
                self._garbage = 0
                with suppress(StoreError):
                    self.backend.put(TALLIES, {f"{secrets.token_hex(16)}-{garbage}": b""})

    @property
    def _all_garbage(self) -> int:
        return self._garbage + (self._inherited_garbage or 0)

    def _count_garbage(self, nbytes: int) -> None:
        space = self.backend.space()
        with self._lock:
            self._garbage += nbytes
            self._free_bytes = space and space.free

    def _is_crowded(self) -> bool:
        """Whether a collection might double the free space, however little garbage there is."""
        return self._free_bytes is not None and self._all_garbage > self._free_bytes

    def _restore_reserve(self) -> None:
        if shortfall(self.backend):
            with suppress(StoreError):
                self.prefixes.give_way()

    def _drop_prefixes(self) -> None:
        """All of them, and other processes' too: a quota does not say how much is missing."""
        self.backend.remove(PREFIXES, self.backend.names(PREFIXES))
        self.prefixes.refresh()

    def _held_owner(self) -> str:
        with self._lock:
            if not self._holds_owner:
                self.backend.hold(OWNERS, self._owner, b"")
                self._holds_owner = True
        return self._owner
