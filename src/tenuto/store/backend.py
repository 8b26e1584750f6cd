"""The few operations that the store needs from a folder or a bucket."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, Self, TypeVar

from tenuto.errors import InvalidInput, StoreError
from tenuto.store.records import Bytes, ChunkRef, Target

HEADS = "heads"
CHUNKS = "chunks"
CLAIMS = "claims"
OWNERS = "owners"
CONDEMNED = "condemned"
PREFIXES = "prefixes"
TALLIES = "tallies"
SERVER = "server"

# The least that an object takes on a disk.
BLOCK_BYTES = 4096

# What is not named like this is not ours, and is left alone.
NONCE = re.compile(r"[0-9a-f]{32}")
HEAD_NAME = re.compile(r"[0-9a-f]{64}")
CHUNK_NAME = TALLY_NAME = re.compile(r"[0-9a-f]{32}-[0-9]{1,20}")
PREFIX_NAME = re.compile(r"[0-9a-f]{64}-[0-9a-f]{64}")
NAMES = {
    HEADS: HEAD_NAME,
    CHUNKS: CHUNK_NAME,
    CLAIMS: NONCE,
    OWNERS: NONCE,
    CONDEMNED: NONCE,
    PREFIXES: PREFIX_NAME,
    TALLIES: TALLY_NAME,
    SERVER: re.compile(r"(key|secret|erased)-[0-9a-f]{32}"),
}

# Where a collection deletes what no session needs.
COLLECTED = (CHUNKS, CLAIMS, OWNERS, CONDEMNED, TALLIES)

# Not every bucket can delete on a condition, so it overwrites a head with this and a nonce.
TOMBSTONE = b"deleted "
TOMBSTONE_BYTES = len(TOMBSTONE) + 32

T = TypeVar("T")
R = TypeVar("R")


class NotSwapped(StoreError):
    """A swap failed before it could change the head."""


def refuse_to_adopt(place: object, areas: Collection[str]) -> None:
    """A collection would take others' files there for garbage, if they had names like ours."""
    if areas:
        raise InvalidInput(
            f"{place} is not a store, and has files of its own under {min(areas)}/; give the "
            "store a place to itself"
        )


class Entry(NamedTuple):
    name: str
    size: int
    modified: float


class Space(NamedTuple):
    free: int
    total: int


class Slot(NamedTuple):
    """A head's bytes, or None where there is no session, and the tag that `swap` compares."""

    data: bytes | None
    tag: str | None

    @classmethod
    def of(cls, stored: bytes, tag: str | None) -> Self:
        """A folder can hold tombstones too, if it was copied from a bucket."""
        return cls(None if stored.startswith(TOMBSTONE) else stored, tag)


class Backend(Protocol):
    """Objects by area and name. Any method may raise StoreError; absence is never an error."""

    batch_bytes: int
    """How much is worth writing, or reading into buffers, at once."""

    def space(self) -> Space | None:
        """That of the disk, if there is one. Never fails."""

    def entries(self, area: str) -> list[Entry]: ...

    def names(self, area: str) -> list[str]:
        """At least every object that exists throughout the call."""

    def get(self, area: str, name: str, limit: int | None = None) -> bytes | None:
        """The object, cut short after `limit` bytes."""

    def size(self, area: str, name: str) -> int | None: ...

    def put(self, area: str, objects: Mapping[str, Bytes], *, durable: bool = False) -> None:
        """Write new objects. A reader may see part of one until this returns.

        After a failure, the same objects may be put again.
        """

    def copy(self, area: str, name: str, to_area: str, to_name: str) -> bool:
        """Copy without reading, if that can be done."""

    def touch(self, area: str, name: str) -> None:
        """Note a use in the object's `modified`, if that is cheap."""

    def remove(self, area: str, names: Collection[str]) -> None: ...

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Run many small requests, side by side if that is faster."""

    def stream(self, read: Callable[[ChunkRef], R], refs: Sequence[ChunkRef]) -> Iterator[R]:
        """Like `map` over chunks, but lazily, with a few under way ahead of the caller."""

    def fill(self, targets: Mapping[ChunkRef, Target]) -> list[ChunkRef]:
        """Read chunks straight into memory, if that can be done. Returns those found whole."""

    def load(self, key: str) -> Slot: ...

    def swap(self, key: str, data: bytes | None, tag: str | None) -> bool:
        """Durably replace or delete a head, if its tag is still `tag`.

        Only True is certain: after False, or any error but NotSwapped, this very write may have
        landed.
        """

    def hold(self, area: str, name: str, data: bytes) -> None:
        """Write an object that shows this process to be alive. An owner never goes stale."""

    def release(self, area: str, name: str, *, remove: bool = True) -> None:
        """Stop holding an object. Never fails: what stays behind counts as abandoned in time."""

    def reap(self, area: str, entry: Entry, patience: float, fence: Callable[[], None]) -> None:
        """Remove a held object if it is abandoned.

        Where only `patience` seconds of silence can tell, the holder may yet be alive, so
        `fence` is called first to make it harmless.
        """

    def remove_tombstones(self, before: float) -> None:
        """Remove those written before that time, and never a head that has replaced one."""

    def remove_leftovers(self, key: str, writers: Collection[str]) -> None:
        """Remove what the backend itself keeps of a deleted head, and of removed objects.

        `writers` are the beginnings of the names of the session's chunks.
        """

    def tidy(self) -> None:
        """Make the heads that were read durable, and clear away the backend's own litter."""
