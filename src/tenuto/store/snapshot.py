"""A session in one safetensors file of two byte tensors: its chunks, then its manifest."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from tenuto.errors import CorruptSnapshot, InvalidInput, NotFound
from tenuto.store import deltas
from tenuto.store.deltas import count, parsing
from tenuto.store.disk import disk_errors
from tenuto.store.records import ChunkRef, Encode, Manifest, NewerFormat, new_refs, verified
from tenuto.store.staged_file import StagedFile

SNAPSHOT_FORMAT = 1
# Of fixed size, so that chunks can be streamed out before it is known.
HEADER_BYTES = 512
MAX_MANIFEST_BYTES = 64 * 2**20


def _header(chunk_bytes: int, manifest: ChunkRef) -> bytes:
    def tensor(start: int, size: int) -> dict[str, object]:
        return {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]}

    fields = {
        "__metadata__": {"tenuto": str(SNAPSHOT_FORMAT), "manifest": manifest.digest.hex()},
        "chunks": tensor(0, chunk_bytes),
        "manifest": tensor(chunk_bytes, manifest.size),
    }
    length = HEADER_BYTES - 8
    return length.to_bytes(8, "little") + deltas.to_json(fields).ljust(length)


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise InvalidInput(f"a snapshot is named by the path of a file, not by {path!r}")
    return Path(path).expanduser()


class SnapshotWriter:
    """The `Writer` of a snapshot. Every chunk of the manifest must have been added."""

    def __init__(self, staged: StagedFile, path: Path) -> None:
        self._file, self._staged, self._path = staged.file, staged, path
        self._refs: dict[bytes, ChunkRef] = {}
        self._file.seek(HEADER_BYTES)

    def add(self, encode: Encode, known: ChunkRef | None = None) -> ChunkRef:
        if known is not None and known.digest in self._refs:
            return self._refs[known.digest]
        data = encode()
        ref = ChunkRef.of(data)
        if ref.digest not in self._refs:
            with disk_errors(self._path):
                self._file.write(data)
            self._refs[ref.digest] = ref
        return ref

    def commit(self, manifest: Manifest) -> None:
        if missing := manifest.refs().keys() - self._refs.keys():
            raise ValueError(f"{len(missing)} of the manifest's chunks were never added")
        table = [[ref.digest.hex(), ref.size] for ref in self._refs.values()]
        text = deltas.to_json({"chunks": table, "manifest": deltas.diff(deltas.EMPTY, manifest)})
        if len(text) > MAX_MANIFEST_BYTES:
            raise InvalidInput(
                f"the snapshot's manifest would take {len(text)} bytes, over the limit of "
                f"{MAX_MANIFEST_BYTES}; keep the session in a store"
            )
        with disk_errors(self._path):
            header = _header(self._file.tell() - HEADER_BYTES, ChunkRef.of(text))
            self._file.write(text)
            self._file.seek(0)
            self._file.write(header)
            self._staged.commit()


@contextmanager
def writing_snapshot(path: str | os.PathLike[str]) -> Iterator[SnapshotWriter]:
    with staging(path) as (staged, target):
        yield SnapshotWriter(staged, target)


@contextmanager
def staging(path: str | os.PathLike[str]) -> Iterator[tuple[StagedFile, Path]]:
    """Whatever is at `path` stays as it is until `commit` replaces it whole."""
    target = _as_path(path)
    with disk_errors(target):
        target = target.resolve()
        if target.exists() and not target.is_file():
            raise InvalidInput(f"{target} is not a file; give the snapshot a file name")
        staged = StagedFile(target)
    with closing(staged):
        yield staged, target


class Snapshot:
    """An open snapshot. No size that it claims is believed until the file's own bears it out."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._descriptor, self._path = file.fileno(), path
        chunk_bytes, ref = self._read_header()
        text = self._read(HEADER_BYTES + chunk_bytes, ref, "the manifest")
        self._places: dict[bytes, tuple[int, int]] = {}
        with parsing(f"the snapshot {path}"):
            fields = json.loads(text)
            offset = 0
            for digest, size in fields["chunks"]:
                self._places[bytes.fromhex(digest)] = (HEADER_BYTES + offset, count(size))
                offset += size
            if offset != chunk_bytes:
                raise ValueError(f"it claims {offset} bytes of chunks and holds {chunk_bytes}")
            self.manifest = deltas.rebuild([fields["manifest"]])
            for ref in new_refs(self.manifest.savepoints):
                # A ref that named a place could be taken for one of a store's own.
                if ref != ChunkRef(ref.digest, self._places.get(ref.digest, (0, -1))[1]):
                    raise ValueError(f"it claims a chunk of {ref.size} bytes that it does not hold")

    def get(self, ref: ChunkRef) -> bytes:
        """A chunk's bytes, verified. Thread-safe."""
        return self._read(self._places[ref.digest][0], ref, f"chunk {ref.digest.hex()[:16]}")

    def get_all(self, refs: Iterable[ChunkRef]) -> Iterator[bytes]:
        return map(self.get, refs)

    def _read(self, offset: int, ref: ChunkRef, what: str) -> bytes:
        data = b""
        with disk_errors(self._path):
            while more := os.pread(self._descriptor, ref.size - len(data), offset + len(data)):
                data += more
        return verified(ref, data, f"{what} of the snapshot {self._path}")

    def _read_header(self) -> tuple[int, ChunkRef]:
        what = f"the snapshot {self._path}"
        with disk_errors(self._path):
            size = os.fstat(self._descriptor).st_size
            header = os.pread(self._descriptor, HEADER_BYTES, 0)
        with parsing(what):
            if size < HEADER_BYTES or b'"tenuto"' not in header:
                raise ValueError("it is truncated, or not a file that tenuto saved")
            fields = json.loads(header[8:])
            if (version := int(fields["__metadata__"]["tenuto"])) > SNAPSHOT_FORMAT:
                raise NewerFormat(what, version, SNAPSHOT_FORMAT)
            chunk_bytes = count(fields["chunks"]["shape"][0])
            manifest = ChunkRef(
                bytes.fromhex(fields["__metadata__"]["manifest"]),
                count(fields["manifest"]["shape"][0]),
            )
            if header != _header(chunk_bytes, manifest):
                raise ValueError("its header is damaged")
            if manifest.size > MAX_MANIFEST_BYTES:
                raise ValueError(f"it claims a manifest of {manifest.size} bytes")
        if (claimed := HEADER_BYTES + chunk_bytes + manifest.size) != size:
            raise CorruptSnapshot(
                f"{what} claims {claimed} bytes and has {size}, so it is truncated or damaged; "
                "copy or save it again"
            )
        return chunk_bytes, manifest


@contextmanager
def open_snapshot(path: str | os.PathLike[str]) -> Iterator[Snapshot]:
    source = _as_path(path)
    with disk_errors(source):
        if not source.is_file():
            raise NotFound(f"there is no snapshot file at {source}; check the path")
        file = source.open("rb")
    with file:
        yield Snapshot(file, source)
