"""A session's head: the one object that is ever replaced, and so the moment of commit."""

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

from tenuto.errors import CorruptSnapshot
from tenuto.identity import digest
from tenuto.store import deltas
from tenuto.store.backend import CHUNKS, Backend, Slot
from tenuto.store.deltas import count, parsing, typed
from tenuto.store.records import ChunkRef, Manifest, NewerFormat, checksum, verified

HEAD_FORMAT = 2
FIRST_LINE = re.compile(rb"tenuto-head ([1-9][0-9]{0,8}) ([^\n]*)\n")


class Listing(NamedTuple):
    """A stored session. `info` leaves out its settings."""

    tenant: str
    id: str
    turns: int
    updated: float
    info: Mapping[str, Any]


class HeadFile(NamedTuple):
    """A head's content, with its deltas still as text."""

    listing: Listing
    versions: tuple[str, ...]  # this write's nonce, then those of the few before it
    owner: str | None  # of a temporary session
    log: tuple[ChunkRef, ...]  # chunks of deltas, the first being the manifest as last compacted
    deltas: bytes  # the later ones, one on each line

    def to_bytes(self) -> bytes:
        summary = self.listing._asdict() | {
            "versions": self.versions,
            "owner": self.owner,
            "log": list(map(deltas.ref_to_json, self.log)),
        }
        # The salt gives each write its own tag, even a rewrite of the same content.
        body = b"\n".join((secrets.token_hex(16).encode(), deltas.to_json(summary), self.deltas))
        return b"tenuto-head %d %b\n%b" % (HEAD_FORMAT, checksum(body).hex().encode(), body)

    @classmethod
    def parse(cls, key: str, data: bytes) -> Self:
        what = f"the session's head (heads/{key})"
        first = FIRST_LINE.match(data)
        if first and int(first[1]) > HEAD_FORMAT:
            raise NewerFormat(what, int(first[1]), HEAD_FORMAT)
        if not first or checksum(body := data[first.end() :]).hex().encode() != first[2]:
            raise CorruptSnapshot(
                f"{what} does not match its checksum; restore it from a backup, "
                "or delete the session with `tenuto sessions rm`"
            )
        with parsing(what):
            _, line, rest = body.split(b"\n", 2)
            summary = json.loads(line)
            listing = Listing(
                typed(summary["tenant"], str),
                typed(summary["id"], str),
                count(summary["turns"]),
                float(summary["updated"]),
                typed(summary["info"], dict),
            )
            if head_key(listing.tenant, listing.id) != key:
                raise ValueError("it belongs to another session")
            newest, *older = summary["versions"]
            # Format 1's log was one chunk at most.
            log = summary["log"] if int(first[1]) > 1 else filter(None, [summary["base"]])
            refs = tuple(map(deltas.ref_from_json, log))
            return cls(listing, (newest, *older), summary["owner"], refs, rest)

    def manifest(self, backend: Backend) -> Manifest:
        texts = [*backend.map(partial(read_chunk, backend), self.log), self.deltas]
        lines = [line for text in texts for line in text.splitlines()]
        with parsing(f"the manifest of session {self.listing.id!r}"):
            return deltas.rebuild(map(json.loads, lines))


@dataclass(frozen=True, eq=False)
class Head:
    """A session as it was read or written. Its manifest's refs are the ones to read by."""

    manifest: Manifest = field(repr=False)
    file: HeadFile = field(repr=False)

    @property
    def version(self) -> str:
        """Never repeats, even if the session is deleted and made again."""
        return self.file.versions[0]

    @property
    def updated(self) -> float:
        return self.file.listing.updated

    def is_current(self, backend: Backend) -> bool:
        key = head_key(self.file.listing.tenant, self.file.listing.id)
        return version_in(key, backend.load(key)) == self.version


def head_key(tenant: str, id: str) -> str:
    return digest([tenant, id]).hex()


def version_in(key: str, slot: Slot) -> str | None:
    return None if slot.data is None else HeadFile.parse(key, slot.data).versions[0]


def read_head(backend: Backend, key: str, slot: Slot) -> Head | None:
    """The session in `slot`, or a later one if that has just been replaced."""
    while slot.data is not None:
        file = HeadFile.parse(key, slot.data)
        try:
            return Head(file.manifest(backend), file)
        except CorruptSnapshot:
            # The log of a head that has been replaced may be collected at any moment.
            failed, slot = slot, backend.load(key)
            if slot.tag == failed.tag:
                raise
    return None


def rewrite(backend: Backend, key: str, slot: Slot) -> bool:
    """Change a head's tag and nothing else, so that no write aimed at the old tag can land."""
    data = None if slot.data is None else HeadFile.parse(key, slot.data).to_bytes()
    return backend.swap(key, data, slot.tag)


def read_chunk(backend: Backend, ref: ChunkRef) -> bytes:
    if ref.data is not None or not ref.name:
        return verified(ref, ref.data, f"the chunk {ref.digest.hex()[:16]}")
    data = backend.get(CHUNKS, ref.name, ref.size + 1)
    return verified(ref, data, f"the stored chunk {CHUNKS}/{ref.name}")
