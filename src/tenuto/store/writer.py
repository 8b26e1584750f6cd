"""One write of one session: claim, write chunks, swap the head."""

import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from operator import attrgetter

from tenuto.errors import Conflict, CorruptSnapshot, StoreError
from tenuto.store import deltas
from tenuto.store.backend import CHUNKS, CLAIMS, Backend, NotSwapped, Slot
from tenuto.store.collector import CLAIM_SECONDS, WRITER_DIGITS, Claim, condemned, freed_bytes
from tenuto.store.head import Head, HeadFile, Listing, head_key, read_chunk, rewrite, version_in
from tenuto.store.records import (
    Bytes,
    ChunkRef,
    Encode,
    Manifest,
    SavepointRecord,
    new_refs,
)
from tenuto.store.room import Room

# A chunk this small rides in the manifest, which saves a file and its sync.
INLINE_BYTES = 2048
# A head carries this much of deltas before they move to a chunk of its log.
DELTA_BYTES = 32 * 1024
# A log is compacted once it has grown by this share, which costs each write a constant.
LOG_GROWTH = 0.25
RECENT_CHUNKS = 16
VERSIONS_KEPT = 8

Recover = Callable[[ChunkRef], Encode | None]


class Unsettled(StoreError):
    """A write failed, yet it may have landed or may still land, as the head `version`."""

    version: str


def changed(id: str) -> Conflict:
    return Conflict(
        f"session {id!r} was changed or deleted by another writer; "
        "open it again to continue from what is stored"
    )


class SessionWriter:
    """The `Writer` of a stored session."""

    def __init__(
        self,
        backend: Backend,
        room: Room,
        tenant: str,
        id: str,
        replaces: Head | None,
        owner: str | None,
    ) -> None:
        self.garbage = 0
        """About how many bytes this write leaves for collection."""
        self._backend, self._tenant, self._id, self._owner = backend, tenant, id, owner
        self._room = room
        self._key = head_key(tenant, id)
        self._replaces = replaces
        self._basis = replaces
        """The head that this write is a change of. None of its chunks can be collected."""
        # The tag is read before any claim is made, so fencing a claim always stops its swap.
        self._began = time.time()
        self._slot = backend.load(self._key)
        if version_in(self._key, self._slot) != (replaces and replaces.version):
            raise changed(id)
        self._nonce = self._new_nonce()
        self._claims: list[str] = []
        self._may_land = False
        self._count = 0
        self._buffer: dict[str, Bytes] = {}
        self._buffered = 0
        # By digest, the chunks that cannot be collected if the swap succeeds.
        self._safe: dict[bytes, ChunkRef] = {}
        self._encoders: dict[bytes, Encode] = {}

    def start_from(self, parent: Head) -> None:
        """Borrow all of a parent's chunks at once, if it is as stored. Call it before `add`."""
        refs = (*parent.file.log, *new_refs(parent.manifest.savepoints))
        names = list(filter(None, map(attrgetter("name"), refs)))
        # A head that is still current vouches that every chunk which it names exists.
        if len(self._spared(names)) == len(names) and parent.is_current(self._backend):
            self._basis = parent

    def add(self, encode: Encode, known: ChunkRef | None = None) -> ChunkRef:
        if known is not None:
            if ref := self._find(known):
                return ref
            if known.name:
                # Whether it can be shared is asked for all such chunks at once, on commit.
                self._encoders[known.digest] = encode
                return known
        data = encode()
        ref = ChunkRef.of(data)
        if ref.size <= INLINE_BYTES:
            return ref._replace(data=bytes(data))
        if ref.digest not in self._safe:
            self._safe[ref.digest] = self._recent.get(ref.digest) or self._write(ref, data)
        return self._safe[ref.digest]

    def placed(self, ref: ChunkRef) -> ChunkRef:
        """Where the commit left a chunk that `add` took."""
        return self._safe.get(ref.digest, ref)

    def commit(self, manifest: Manifest, recover: Recover = lambda ref: None) -> Head:
        """Publish, or raise Conflict if the head is no longer the one being replaced.

        The manifest may name chunks without `add`. `recover` gives those that are gone.
        """
        kept = len(deltas.kept_range(self._old, manifest))
        previous = deltas.last(manifest.savepoints[:kept] or self._old.savepoints)
        added = self._secure(manifest.savepoints[kept:], previous, recover)
        manifest = manifest._replace(savepoints=(*manifest.savepoints[:kept], *added))
        file = self._head_file(manifest)
        self._flush()
        self._swap(file)
        head = Head(manifest, file)
        if self._owner is None:  # All of a temporary session is garbage in the end.
            self.garbage = freed_bytes(self._replaces, head)
        return head

    def close(self) -> None:
        for name in self._claims:
            self._backend.release(CLAIMS, name, remove=not self._may_land)

    @property
    def _old(self) -> Manifest:
        return self._basis.manifest if self._basis else deltas.EMPTY

    @cached_property
    def _recent(self) -> dict[bytes, ChunkRef]:
        """The chunks that a model may have made again, with the same bytes."""
        objects = deltas.last(self._old.savepoints).objects.values()
        return {ref.digest: ref for each in objects for ref in each.chunks[-RECENT_CHUNKS:]}

    @cached_property
    def _in_history(self) -> dict[bytes, ChunkRef]:
        return self._old.refs()

    def _find(self, ref: ChunkRef) -> ChunkRef | None:
        if ref.data is not None:
            return ref
        return self._safe.get(ref.digest) or self._in_history.get(ref.digest)

    def _secure(
        self, savepoints: tuple[SavepointRecord, ...], previous: SavepointRecord, recover: Recover
    ) -> Iterable[SavepointRecord]:
        """The same savepoints, naming only chunks that no collector can take."""
        refs = [ref for ref in new_refs(savepoints, previous) if ref.data is None]
        if foreign := {ref.digest: ref for ref in refs if not self._find(ref)}:
            self._borrow(list(foreign.values()), recover)
        moved = {ref: safe for ref in refs if (safe := self._find(ref)) and safe != ref}
        if not moved:
            return savepoints
        return (each.with_refs(lambda ref: moved.get(ref, ref)) for each in savepoints)

    def _borrow(self, refs: list[ChunkRef], recover: Recover) -> None:
        """Share other sessions' chunks, and write again those that are gone or about to go."""
        named = {ref.name: ref for ref in refs if ref.name}
        spared = [named[name] for name in self._spared(list(named))]
        sizes = self._backend.map(lambda ref: self._backend.size(CHUNKS, ref.name), spared)
        self._safe |= {r.digest: r for r, size in zip(spared, sizes, strict=True) if size == r.size}
        for ref in refs:
            if ref.digest not in self._safe:
                encode = self._encoders.get(ref.digest) or recover(ref)
                self._safe[ref.digest] = self.add(encode or partial(read_chunk, self._backend, ref))

    def _spared(self, names: list[str]) -> list[str]:
        """Claim chunks, and give those that no collector will take from now on."""
        # In this order, either a collector sees the claim or we see its list or its work.
        self._claim(self._new_nonce(), names)
        for doomed in condemned(self._backend).values():
            names = [] if doomed is None else [name for name in names if name not in doomed]
        return names

    def _log(self, manifest: Manifest) -> tuple[tuple[ChunkRef, ...], bytes]:
        """The chunks and the lines whose deltas give the manifest."""
        old = self._basis and self._basis.file
        room = old.log[0].size * LOG_GROWTH if old and old.log else 0
        # Starting afresh leaves nothing of the turns that a rewind or a reset undid. A fork
        # does too, unless its parent's manifest is too large to write again.
        continues = self._replaces is not None or room > DELTA_BYTES
        if old and continues and not self._undoes_turns(manifest):
            lines = old.deltas + deltas.to_json(deltas.diff(self._old, manifest)) + b"\n"
            if len(lines) <= DELTA_BYTES:
                return old.log, lines
            if sum(ref.size for ref in old.log[1:]) + len(lines) < room:
                return (*old.log, self._write(ChunkRef.of(lines), lines)), b""
        whole = deltas.to_json(deltas.diff(deltas.EMPTY, manifest)) + b"\n"
        if len(whole) <= DELTA_BYTES // 2:
            return (), whole
        return (self._write(ChunkRef.of(whole), whole),), b""

    def _undoes_turns(self, manifest: Manifest) -> bool:
        """Whether it goes back before the old present, even if it has gone on since."""
        kept = len(deltas.kept_range(self._old, manifest))
        turns = deltas.last(self._old.savepoints).turn
        replaces_one = any(each.turn <= turns for each in manifest.savepoints[kept : kept + 1])
        return replaces_one or manifest.savepoints[-1].turn < turns

    def _head_file(self, manifest: Manifest) -> HeadFile:
        old = self._replaces and self._replaces.file
        info = {name: value for name, value in manifest.info.items() if name != "settings"}
        listing = Listing(self._tenant, self._id, manifest.savepoints[-1].turn, time.time(), info)
        versions = (self._nonce, *(old.versions if old else ()))[:VERSIONS_KEPT]
        return HeadFile(listing, versions, self._owner, *self._log(manifest))

    def _swap(self, file: HeadFile) -> None:
        data = file.to_bytes()
        self._may_land = True
        failure: Exception = changed(self._id)
        try:
            if self._room.insist(partial(self._try_swap, data)):
                self._may_land = False
                return
        except NotSwapped:
            self._may_land = False
            raise
        except StoreError as error:
            failure = error
        try:
            landed = self._settle()
        except StoreError as error:
            unsettled = Unsettled(
                f"session {self._id!r} may or may not have been written, which opening it again "
                f"will show: {error}"
            )
            unsettled.version = self._nonce
            raise unsettled from error
        self._may_land = False
        if not landed:
            raise failure

    def _try_swap(self, data: bytes) -> bool:
        # The tombstone with which a collector shut out a stalled write may be gone in its turn.
        may_be_shut_out = self._slot.tag is None and time.time() - self._began > CLAIM_SECONDS
        if may_be_shut_out and not all(self._backend.size(CLAIMS, name) for name in self._claims):
            raise changed(self._id)
        if self._backend.swap(self._key, data, self._slot.tag):
            return True
        was_tombstone = self._slot.data is None and self._slot.tag is not None
        if was_tombstone and self._backend.load(self._key).tag is None:
            self._slot = Slot(None, None)
            return self._try_swap(data)
        return False

    def _settle(self) -> bool:
        """Find out whether a swap that seemed to fail took effect, and make the answer final."""
        while True:
            slot = self._backend.load(self._key)
            versions: tuple[str, ...] = ()
            with suppress(CorruptSnapshot):
                versions = HeadFile.parse(self._key, slot.data).versions if slot.data else ()
            # If the head is ours it may not be synced yet. If it is the old one, ours may be on
            # its way. Rewriting it cures both.
            doubtful = versions[:1] == (self._nonce,) or slot.tag == self._slot.tag
            if not doubtful or rewrite(self._backend, self._key, slot):
                return self._nonce in versions

    def _new_nonce(self) -> str:
        return self._key[:WRITER_DIGITS] + secrets.token_hex(16)[WRITER_DIGITS:]

    def _claim(self, name: str, borrowed: list[str]) -> None:
        self._claims.append(name)
        claim = Claim(self._key, self._slot.tag, borrowed).to_bytes()
        self._room.insist(partial(self._backend.hold, CLAIMS, name, claim))

    def _write(self, ref: ChunkRef, data: Bytes) -> ChunkRef:
        # No name is ever written twice, so a collector that is late deletes nothing new.
        name = f"{self._nonce}-{self._count}"
        self._count += 1
        self._buffer[name] = data
        self._buffered += ref.size
        if self._buffered >= self._backend.batch_bytes:
            self._flush()
        return ref._replace(name=name)

    def _flush(self) -> None:
        if not self._buffer:
            return
        if self._nonce not in self._claims:
            self._claim(self._nonce, [])
        self.garbage += self._buffered
        self._room.insist(partial(self._backend.put, CHUNKS, self._buffer, durable=True))
        self._buffer, self._buffered = {}, 0
