"""What the store holds: manifests, whose savepoints name chunks of bytes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from blake3 import blake3

from tenuto.errors import CorruptSnapshot
from tenuto.store.runs import added

Bytes = bytes | bytearray | memoryview
Encode = Callable[[], Bytes]


class NewerFormat(CorruptSnapshot):
    """A later release wrote this."""

    def __init__(self, what: str, version: int, newest: int) -> None:
        super().__init__(
            f"{what} is in format {version}, newer than the format {newest} that this release "
            "reads; upgrade tenuto"
        )


class ChunkRef(NamedTuple):
    """Which bytes a chunk has, and where they are."""

    digest: bytes
    size: int
    name: str = ""  # its object in a store
    data: bytes | None = None  # or, for a small chunk, the bytes themselves

    @classmethod
    def of(cls, data: Bytes) -> "ChunkRef":
        return cls(checksum(data), memoryview(data).nbytes)


def batches(refs: Iterable[ChunkRef], nbytes: int) -> Iterator[list[ChunkRef]]:
    """In order, each ending with the chunk that brings it to `nbytes`."""
    batch, size = [], 0
    for ref in refs:
        batch.append(ref)
        size += ref.size
        if size >= nbytes:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Target(NamedTuple):
    """What a chunk is expected to begin with, and memory for the rest of it."""

    header: bytes
    memory: memoryview


class ObjectRecord(NamedTuple):
    """One state object. `meta` is small JSON."""

    kind: str
    meta: Mapping[str, Any]
    chunks: tuple[ChunkRef, ...]


class SavepointRecord(NamedTuple):
    """A session's state objects after a turn."""

    turn: int
    objects: Mapping[str, ObjectRecord]

    def refs(self) -> Iterator[ChunkRef]:
        for record in self.objects.values():
            yield from record.chunks

    def chunks_of(self, name: str) -> tuple[ChunkRef, ...]:
        return self.objects[name].chunks if name in self.objects else ()

    def with_refs(self, replace: Callable[[ChunkRef], ChunkRef]) -> "SavepointRecord":
        """The same state, with its chunks in other places."""
        objects = {
            name: record._replace(chunks=tuple(map(replace, record.chunks)))
            for name, record in self.objects.items()
        }
        return self._replace(objects=objects)


NO_SAVEPOINT = SavepointRecord(0, {})


def new_refs(
    savepoints: Iterable[SavepointRecord], previous: SavepointRecord = NO_SAVEPOINT
) -> list[ChunkRef]:
    """What each savepoint adds to the one before it, at a cost that follows the changes."""
    refs = []
    for savepoint in savepoints:
        for name, record in savepoint.objects.items():
            refs += added(previous.chunks_of(name), record.chunks)
        previous = savepoint
    return refs


class Manifest(NamedTuple):
    """A whole session. Checkpoints run from the oldest to the current one."""

    model: Mapping[str, str]
    info: Mapping[str, Any]
    savepoints: tuple[SavepointRecord, ...]

    def refs(self) -> dict[bytes, ChunkRef]:
        """Every chunk once, by digest."""
        return {ref.digest: ref for ref in new_refs(self.savepoints)}


class Writer(Protocol):
    """Takes the chunks of one manifest, then the manifest."""

    def add(self, encode: Encode, known: ChunkRef | None = None) -> ChunkRef:
        """Take a chunk. `known` is a ref to it from any committed manifest, however old.

        `encode` is called only if the bytes are needed, which may be as late as `commit`.
        """

    def commit(self, manifest: Manifest) -> object:
        """Publish the manifest: all of it or nothing."""


def checksum(data: Bytes, header: Bytes = b"") -> bytes:
    return blake3(header).update(memoryview(data).cast("B")).digest()


def verified(ref: ChunkRef, data: bytes | None, what: str) -> bytes:
    """Return `data` if it is what `ref` describes, and otherwise say how it differs."""
    if data is None:
        cause = "is missing"
    elif len(data) < ref.size:
        cause = f"is truncated to {len(data)} of its {ref.size} bytes"
    elif checksum(data) != ref.digest:
        cause = "does not match its checksum"
    else:
        return data
    raise CorruptSnapshot(f"{what} {cause}; restore it from a backup, or delete what holds it")
