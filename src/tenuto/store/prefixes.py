"""Computed prefixes that have left memory: a bounded cache, where any failure is a miss."""

import threading
from collections import OrderedDict
from contextlib import suppress
from operator import attrgetter

from tenuto.errors import StoreError
from tenuto.store.backend import BLOCK_BYTES, CHUNKS, PREFIXES, Backend
from tenuto.store.records import ChunkRef, Encode, checksum
from tenuto.store.waits import Waits


class PrefixTier:
    """Chunks by 32-byte lineage key, the least recently used going first. Thread-safe."""

    def __init__(self, backend: Backend, limit: int, waits: Waits) -> None:
        self.nbytes = 0
        self._backend, self._limit, self._waits = backend, limit, waits
        self._lock = threading.Lock()
        self._index: OrderedDict[bytes, ChunkRef] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._index

    def __len__(self) -> int:
        return len(self._index)

    def put(self, key: bytes, encode: Encode, known: ChunkRef | None = None) -> None:
        """Keep a chunk. If `known` is still in the store, its bytes are not written again."""
        with self._waits.one():
            if self._use(key):
                return
            if ref := self._copy(key, known) or self._write(key, encode):
                self._backend.touch(PREFIXES, ref.name)
                self._enter([(key, ref)])

    def get(self, key: bytes) -> bytes | None:
        ref = self._use(key)
        if ref is None:
            return None
        with suppress(StoreError), self._waits.one():
            data = self._backend.get(PREFIXES, ref.name, ref.size + 1)
            if data is not None and checksum(data) == ref.digest:
                return data
        with self._lock:
            names = self._forget(key)
        self._remove(names)
        return None

    def refresh(self) -> None:
        """Learn what other processes have added, and enforce the bound over all of it."""
        found = []
        for entry in sorted(self._backend.entries(PREFIXES), key=attrgetter("modified")):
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
            self._remove([ref.name])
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
