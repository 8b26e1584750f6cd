"""Garbage collection beside live writers. docs/storage-format.md argues why it is safe."""

import json
import math
import secrets
import time
from collections.abc import Collection
from functools import partial
from typing import NamedTuple, Self

from tenuto.errors import CorruptSnapshot, StoreError
from tenuto.store.backend import (
    BLOCK_BYTES,
    CHUNKS,
    CLAIMS,
    CONDEMNED,
    HEADS,
    OWNERS,
    TALLIES,
    Backend,
    Slot,
)
from tenuto.store.deltas import kept_range, to_json
from tenuto.store.disk import is_full
from tenuto.store.head import Head, HeadFile, read_head, rewrite
from tenuto.store.records import NO_SAVEPOINT, NewerFormat, new_refs

# A chunk's name begins with this many digits of the key of the session that wrote it.
WRITER_DIGITS = 8
# How long a bucket waits on a silent writer, and on the silent owner of temporary sessions.
CLAIM_SECONDS = 3600
OWNER_SECONDS = 7 * 24 * 3600
# S3 refuses a request signed over 15 minutes ago, so by now none that it shuts out can arrive.
TOMBSTONE_SECONDS = 3600
LIST_END = b"\nend\n"


class Collected(NamedTuple):
    """What a collection removed and what it left."""

    sessions_expired: int
    chunks_removed: int
    bytes_removed: int
    sessions_kept: int
    bytes_kept: int
    damaged: tuple[str, ...]  # keys of sessions that cannot be read; what they wrote is kept


class Claim(NamedTuple):
    """A write in progress. It protects `borrowed` and every chunk named after the claim."""

    key: str
    tag: str | None
    borrowed: list[str]

    def to_bytes(self) -> bytes:
        return to_json(self._asdict())

    @classmethod
    def read(cls, backend: Backend, name: str) -> Self | None:
        """None for a claim that is gone, or so new that its writer does not rely on it yet."""
        try:
            fields = json.loads(backend.get(CLAIMS, name) or b"")
            return cls(fields["key"], fields["tag"], fields["borrowed"])
        except (ValueError, LookupError, TypeError):
            return None


def condemned(backend: Backend) -> dict[str, set[str] | None]:
    """The chunks that each collector may be about to delete. None stands for any chunk."""
    lists = {name: backend.get(CONDEMNED, name) for name in backend.names(CONDEMNED)}
    return {
        name: set(text.decode(errors="replace").split()) if text.endswith(LIST_END) else None
        for name, text in lists.items()
        if text is not None
    }


def freed_bytes(old: Head | None, new: Head | None) -> int:
    """About how much `old` holds that `new` does not, without going through all of either."""
    if old is None:
        return 0
    before, after = old.manifest.savepoints, new.manifest.savepoints if new else (NO_SAVEPOINT,)
    kept = kept_range(old.manifest, new.manifest) if new else range(0)
    freed = set(old.file.log).difference(new.file.log if new else ())
    freed.update(new_refs(reversed(before[: kept.start]), after[0]))
    freed.update(new_refs(before[kept.stop :], after[-1]))
    return sum(max(ref.size, BLOCK_BYTES) for ref in freed if ref.name)


class Collector:
    """One collection. Any number may run at once, in any process, and stop at any point."""

    def __init__(
        self, backend: Backend, expire_after: float | None, erased: Collection[str] = ()
    ) -> None:
        """`erased` has the keys of sessions whose unfinished writes are not waited for."""
        self._backend, self._erased = backend, erased
        self._cutoff = None if expire_after is None else time.time() - expire_after
        self._marked: dict[str, str | None] = {}  # the tag of each head whose chunks are marked
        self._expired: list[str] = []
        self._damaged: set[str] = set()
        self._unmarked: set[str] = set()

    def run(self) -> Collected:
        backend = self._backend
        earlier = condemned(backend)
        backend.remove(TALLIES, backend.names(TALLIES))
        # Listed first: the writer of each has a claim by now, or has finished.
        sizes = {entry.name: entry.size for entry in backend.entries(CHUNKS)}
        self._unmarked = garbage = set(sizes)
        self._reap()
        self._mark()
        backend.tidy()
        if garbage:
            self._sweep()
        # Another collector's list can do no harm once all of its chunks are gone.
        left = sizes.keys() - garbage
        spent = [name for name, doomed in earlier.items() if doomed and left.isdisjoint(doomed)]
        backend.remove(CONDEMNED, spent)
        backend.remove_tombstones(time.time() - TOMBSTONE_SECONDS)
        removed = sum(sizes[name] for name in garbage)
        return Collected(
            sessions_expired=len(self._expired),
            chunks_removed=len(garbage),
            bytes_removed=removed,
            sessions_kept=len(self._marked),
            bytes_kept=sum(sizes.values()) - removed,
            damaged=tuple(sorted(self._damaged)),
        )

    def _sweep(self) -> None:
        """A chunk can pass from a head not yet read to one already read, and so look unused.

        Once it is condemned it can pass no further, so a second look finds it.
        """
        name, finished = secrets.token_hex(16), False
        try:
            self._condemn(name)
            self._mark()
            self._backend.tidy()
            self._backend.remove(CHUNKS, self._unmarked)
            finished = True
        finally:
            self._backend.release(CONDEMNED, name, remove=finished)

    def _condemn(self, name: str) -> None:
        try:
            self._backend.hold(CONDEMNED, name, "\n".join(self._unmarked).encode() + LIST_END)
        except StoreError as error:
            # A full disk is when collecting matters most, and it still takes an empty file.
            if not is_full(error):
                raise
            self._backend.hold(CONDEMNED, name, b"")

    def _reap(self) -> None:
        """Remove what dead processes held."""
        for entry in self._backend.entries(CONDEMNED):
            self._backend.reap(CONDEMNED, entry, math.inf, lambda: None)
        for entry in self._backend.entries(CLAIMS):
            patience = -math.inf if self._is_erased(entry.name) else CLAIM_SECONDS
            self._backend.reap(CLAIMS, entry, patience, partial(self._fence, entry.name))
        for entry in self._backend.entries(OWNERS):
            self._backend.reap(OWNERS, entry, OWNER_SECONDS, lambda: None)

    def _is_erased(self, name: str) -> bool:
        if not any(key.startswith(name[:WRITER_DIGITS]) for key in self._erased):
            return False
        claim = Claim.read(self._backend, name)
        return claim is not None and claim.key in self._erased

    def _fence(self, name: str) -> None:
        if claim := Claim.read(self._backend, name):
            # A writer whose tombstone has been removed goes on as if there had been none.
            while (slot := self._backend.load(claim.key)).tag in (claim.tag, None):
                rewrite(self._backend, claim.key, slot)

    def _mark(self) -> None:
        # Claims before heads: a writer gives up its claim only after its swap.
        writing = set(self._backend.names(CLAIMS))
        for claim in self._backend.map(partial(Claim.read, self._backend), writing):
            self._unmarked.difference_update(claim.borrowed if claim else ())
        self._backend.map(self._mark_head, self._backend.names(HEADS))
        damaged = {key[:WRITER_DIGITS] for key in self._damaged}
        self._unmarked -= {
            name
            for name in self._unmarked
            if name.partition("-")[0] in writing or name[:WRITER_DIGITS] in damaged
        }

    def _mark_head(self, key: str) -> None:
        slot = self._backend.load(key)
        if slot.data is None or self._marked.get(key) == slot.tag:
            return
        try:
            if self._has_ended(HeadFile.parse(key, slot.data)):
                slot = self._expire(key, slot)
            head = read_head(self._backend, key, slot)
        except NewerFormat:
            raise  # there is no telling which chunks it needs
        except CorruptSnapshot:
            self._damaged.add(key)
            return
        if head is not None:
            refs = (*head.file.log, *new_refs(head.manifest.savepoints))
            self._unmarked.difference_update([ref.name for ref in refs])
            self._marked[key] = slot.tag

    def _has_ended(self, file: HeadFile) -> bool:
        if file.owner is not None:
            return self._backend.size(OWNERS, file.owner) is None
        return self._cutoff is not None and file.listing.updated < self._cutoff

    def _expire(self, key: str, slot: Slot) -> Slot:
        if self._backend.swap(key, None, slot.tag):
            self._expired.append(key)
        return self._backend.load(key)
