"""One write of one session: claim, write chunks, swap the head."""

import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial

from tenuto.errors import Conflict, CorruptSnapshot, StoreError
from tenuto.store import deltas
from tenuto.store.backend import CHUNKS, CLAIMS, Backend
from tenuto.store.collector import WRITER_DIGITS, Claim, condemned, freed_bytes
from tenuto.store.head import Head, HeadFile, Listing, head_key, read_chunk, rewrite, version_in
from tenuto.store.records import Bytes, ChunkRef, Encode, Manifest, SavepointRecord

# A chunk this small rides in the manifest, which saves a file and its sync.
INLINE_BYTES = 2048
# A head carries this much of deltas before they are compacted into a chunk.
DELTA_BYTES = 32 * 1024
BUFFER_BYTES = 4 * 2**20
VERSIONS_KEPT = 8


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
        self, backend: Backend, tenant: str, id: str, replaces: Head | None, owner: str | None
    ) -> None:
        self.garbage = 0
        """About how many bytes this write leaves for collection."""
        self._backend, self._tenant, self._id, self._owner = backend, tenant, id, owner
        self._key = head_key(tenant, id)
        self._replaces = replaces
        self._old = replaces.manifest if replaces else deltas.EMPTY
        # The tag is read before any claim is made, so fencing a claim always stops its swap.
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
        self._safe = {ref.digest: ref for last in self._old.checkpoints[-1:] for ref in last.refs()}
        self._encoders: dict[bytes, Encode] = {}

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
        if ref.digest not in self._safe:
            small = ref.size <= INLINE_BYTES
            self._safe[ref.digest] = (
                ref._replace(data=bytes(data)) if small else self._write(ref, data)
            )
        return self._safe[ref.digest]

    def commit(self, manifest: Manifest) -> Head:
        """Publish, or raise Conflict if the head is no longer the one being replaced."""
        kept = len(deltas.kept_range(self._old, manifest))
        added = self._secure(manifest.checkpoints[kept:])
        manifest = manifest._replace(checkpoints=(*manifest.checkpoints[:kept], *added))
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

    @cached_property
    def _in_history(self) -> dict[bytes, ChunkRef]:
        return self._old.refs()

    def _find(self, ref: ChunkRef) -> ChunkRef | None:
        if ref.data is not None:
            return ref
        return self._safe.get(ref.digest) or self._in_history.get(ref.digest)

    def _secure(self, checkpoints: tuple[SavepointRecord, ...]) -> Iterable[SavepointRecord]:
        """The same checkpoints, naming only chunks that no collector can take."""
        refs = {ref for checkpoint in checkpoints for ref in checkpoint.refs()}
        if foreign := {ref.digest: ref for ref in refs if not self._find(ref)}:
            self._borrow(list(foreign.values()))
        moved = {ref: safe for ref in refs if (safe := self._find(ref)) and safe != ref}
        if not moved:
            return checkpoints
        return (each.with_refs(lambda ref: moved.get(ref, ref)) for each in checkpoints)

    def _borrow(self, refs: list[ChunkRef]) -> None:
        """Share other sessions' chunks, and write again those that are gone or about to go."""
        # In this order, either a collector sees the claim or we see its list or its work.
        self._claim(self._new_nonce(), [ref.name for ref in refs])
        spared = [ref for ref in refs if ref.name]
        for doomed in condemned(self._backend).values():
            spared = [] if doomed is None else [ref for ref in spared if ref.name not in doomed]
        sizes = self._backend.map(lambda ref: self._backend.size(CHUNKS, ref.name), spared)
        self._safe |= {r.digest: r for r, size in zip(spared, sizes, strict=True) if size == r.size}
        for ref in refs:
            if ref.digest not in self._safe:
                encode = self._encoders.get(ref.digest, partial(read_chunk, self._backend, ref))
                self._safe[ref.digest] = self.add(encode)

    def _head_file(self, manifest: Manifest) -> HeadFile:
        old = self._replaces and self._replaces.file
        base, lines = (old.base, old.deltas) if old else (None, b"")
        lines += deltas.to_json(deltas.diff(self._old, manifest)) + b"\n"
        if len(lines) > DELTA_BYTES:
            whole = deltas.to_json(deltas.diff(deltas.EMPTY, manifest))
            base, lines = self._write(ChunkRef.of(whole), whole), b""
        info = {name: value for name, value in manifest.info.items() if name != "settings"}
        listing = Listing(self._tenant, self._id, manifest.checkpoints[-1].turn, time.time(), info)
        versions = (self._nonce, *(old.versions if old else ()))[:VERSIONS_KEPT]
        return HeadFile(listing, versions, self._owner, base, lines)

    def _swap(self, file: HeadFile) -> None:
        data = file.to_bytes()
        self._may_land = True
        failure: Exception = changed(self._id)
        try:
            if self._backend.swap(self._key, data, self._slot.tag):
                self._may_land = False
                return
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
        self._backend.hold(CLAIMS, name, Claim(self._key, self._slot.tag, borrowed).to_bytes())

    def _write(self, ref: ChunkRef, data: Bytes) -> ChunkRef:
        # No name is ever written twice, so a collector that is late deletes nothing new.
        name = f"{self._nonce}-{self._count}"
        self._count += 1
        self._buffer[name] = data
        self._buffered += ref.size
        if self._buffered >= BUFFER_BYTES:
            self._flush()
        return ref._replace(name=name)

    def _flush(self) -> None:
        if not self._buffer:
            return
        if self._nonce not in self._claims:
            self._claim(self._nonce, [])
        self.garbage += self._buffered
        self._backend.put(CHUNKS, self._buffer, durable=True)
        self._buffer, self._buffered = {}, 0
