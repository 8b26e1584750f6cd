"""Computed prefixes that have left memory: a bounded cache, where any failure is a miss."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from operator import attrgetter

from tenuto.errors import StoreError
from tenuto.store.backend import BLOCK_BYTES, CHUNKS, PREFIXES, Backend
from tenuto.store.notices import Notices
from tenuto.store.records import ChunkRef, Encode, batches, checksum
from tenuto.store.room import shortfall
from tenuto.store.waits import Waits

# After a failed write, so that a store that is down costs one wait and not one for each page.
REST_SECONDS = 10
# Some pages, such as those of undone turns, outlast a deleted session. They do not for good.
UNUSED_SECONDS = 30 * 24 * 3600


class PrefixTier:
    """Chunks by 32-byte lineage key, the least recently used going first. Thread-safe."""

    def __init__(self, backend: Backend, limit: int, waits: Waits) -> None:
        self.nbytes = 0
        self._backend, self._limit, self._waits = backend, limit, waits
        self._lock = threading.Lock()
        self._index: OrderedDict[bytes, ChunkRef] = OrderedDict()
        self._resting_until = 0.0
        self.notices = Notices(backend)

    @property
    def batch_bytes(self) -> int:
        return self._backend.batch_bytes

    def __contains__(self, key: bytes) -> bool:
        return key in self._index

    def __len__(self) -> int:
        return len(self._index)

    def put(self, key: bytes, encode: Encode, known: ChunkRef | None = None) -> None:
        """Keep a chunk. If `known` is still in the store, its bytes are not written again."""
        with self._waits.one():
            if self._use(key) or time.monotonic() < self._resting_until or not self.give_way():
                return
            if ref := self._copy(key, known) or self._write(key, encode):
                self._backend.touch(PREFIXES, ref.name)
                self._enter([(key, ref)])

    def put_all(self, chunks: Iterable[tuple[bytes, Encode, ChunkRef | None]]) -> None:
        self._backend.map(lambda each: self.put(*each), chunks)

    def newly_erased(self) -> tuple[bytes, ...]:
        """How the keys begin that other processes have erased since the last call."""
        if time.monotonic() < self._resting_until:
            raise StoreError("the store has just failed")
        try:
            with self._waits.one():
                return self.notices.read()
        except StoreError:
            self._resting_until = time.monotonic() + REST_SECONDS
            raise

    def get(self, key: bytes) -> bytes | None:
        ref = self._use(key)
        if ref is None:
            return None
        try:
            with self._waits.one():
                data = self._backend.get(PREFIXES, ref.name, ref.size + 1)
        except StoreError:
            return None
        if data is not None and checksum(data) == ref.digest:
            return data
        self.drop([key])
        return None

    def get_all(self, keys: Sequence[bytes]) -> Iterator[bytes]:
        """In order, up to the first that is missing, and with a batch in memory at once."""
        with self._lock:
            refs = list(filter(None, takewhile(bool, map(self._index.get, keys))))
        done = 0
        for batch in batches(refs, self.batch_bytes):
            for data in self._backend.map(self.get, keys[done : (done := done + len(batch))]):
                if data is None:
                    return
                yield data

    def drop(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            names = [name for key in keys for name in self._forget(key)]
        self._remove(names)

    def give_way(self) -> bool:
        """Drop the oldest until the disk has its reserve, and say whether it has."""
        while shortfall(self._backend):
            with self._lock:
                oldest = next(iter(self._index), None)
            if oldest is None:
                return False
            self.drop([oldest])
        return True

    def refresh(self) -> None:
        """Learn what other processes have added, and enforce the bound over all of it."""
        found, cutoff = [], time.time() - UNUSED_SECONDS
        entries = sorted(self._backend.entries(PREFIXES), key=attrgetter("modified"))
        expired = [entry.name for entry in entries if entry.modified < cutoff]
        self._remove(expired)
        for entry in entries[len(expired) :]:
            key, digest = map(bytes.fromhex, entry.name.split("-"))
            found.append((key, ChunkRef(digest, entry.size, entry.name)))
        with self._lock:
            self._index, self.nbytes = OrderedDict(), 0
        self._enter(found)

    def _copy(self, key: bytes, known: ChunkRef | None) -> ChunkRef | None:
        if known and known.name:
            ref = _named(key, known)
            with suppress(StoreError):
                if self._backend.copy(CHUNKS, known.name, PREFIXES, ref.name):
                    return ref
        return None

    def _write(self, key: bytes, encode: Encode) -> ChunkRef | None:
        data = encode()
        ref = _named(key, ChunkRef.of(data))
        try:
            if self._backend.size(PREFIXES, ref.name) is None:
                self._backend.put(PREFIXES, {ref.name: data})
        except StoreError:
            self._resting_until = time.monotonic() + REST_SECONDS
            return None
        return ref

    def _use(self, key: bytes) -> ChunkRef | None:
        with self._lock:
            if ref := self._index.get(key):
                self._index.move_to_end(key)
        if ref:
            self._backend.touch(PREFIXES, ref.name)
        return ref

    def _enter(self, entries: list[tuple[bytes, ChunkRef]]) -> None:
        dropped = []
        with self._lock:
            for key, ref in entries:
                dropped += [name for name in self._forget(key) if name != ref.name]
                self._index[key] = ref
                self.nbytes += max(ref.size, BLOCK_BYTES)
            while self.nbytes > self._limit:
                dropped += self._forget(next(iter(self._index)))
        self._remove(dropped)

    def _forget(self, key: bytes) -> list[str]:
        if (ref := self._index.pop(key, None)) is None:
            return []
        self.nbytes -= max(ref.size, BLOCK_BYTES)
        return [ref.name]

    def _remove(self, names: list[str]) -> None:
        with suppress(StoreError):
            self._backend.remove(PREFIXES, names)


def _named(key: bytes, ref: ChunkRef) -> ChunkRef:
    return ref._replace(name=f"{key.hex()}-{ref.digest.hex()}")
