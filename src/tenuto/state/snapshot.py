"""Turns values into the store's records and back, for every kind of state object."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from weakref import WeakValueDictionary

from tenuto.errors import CorruptSnapshot
from tenuto.state.base import Chunk, StateObject, Value, Values
from tenuto.store import ChunkRef, ObjectRecord, SavepointRecord, Target, Writer

Objects = Mapping[str, StateObject]
Read = Callable[[Sequence[ChunkRef]], Iterable[bytes]]
Fill = Callable[[Mapping[ChunkRef, Target]], Iterable[ChunkRef]]

_RESET = {"reset": True}


class Recorder:
    """Adds checkpoints' chunks to a writer, encoding each at most once."""

    def __init__(self, objects: Objects, writer: Writer) -> None:
        self._objects, self._writer = objects, writer
        self._added: dict[Chunk, ChunkRef] = {}

    def record(self, turn: int, values: Values) -> SavepointRecord:
        records = {}
        for name, item in self._objects.items():
            meta, chunks = values.get(name) or Value(_RESET, ())
            for chunk in chunks:
                if chunk not in self._added:
                    self._added[chunk] = self._writer.add(partial(item.encode, chunk), chunk.ref)
            records[name] = ObjectRecord(item.kind, meta, tuple(self._added[c] for c in chunks))
        return SavepointRecord(turn, records)


class Loader:
    """Loads checkpoints so that chunks with equal bytes are one chunk in memory too.

    An object that a checkpoint lacks takes its value from `initial`, so that a model can gain
    objects and still open its old sessions. `check` may refuse what was loaded.
    """

    def __init__(
        self,
        objects: Objects,
        initial: Values | None = None,
        check: Callable[[Values], None] = lambda values: None,
    ) -> None:
        self.objects = objects
        self._check = check
        self._initial = initial or {}
        self._live: WeakValueDictionary[tuple[str, bytes], Chunk] = WeakValueDictionary()

    def register_chunks(self, values: Values, committed: SavepointRecord) -> None:
        """Tell chunks where they were stored, and offer them to later loads.

        Not before the commit: another session would build on a file that is not yet synced.
        """
        for name, stored in committed.objects.items():
            chunks = values[name].chunks if name in values else ()
            for chunk, ref in zip(chunks, stored.chunks, strict=True):
                if chunk.ref is not ref or (stored.kind, ref.digest) not in self._live:
                    chunk.ref = ref
                    self._live[stored.kind, ref.digest] = chunk

    def missing_bytes(self, checkpoint: SavepointRecord) -> int:
        self.check_names(checkpoint)
        missing = {
            (stored.kind, ref.digest): nbytes
            for name, stored in checkpoint.objects.items()
            for ref, nbytes in zip(
                stored.chunks, self.objects[name].decoded_bytes(stored), strict=True
            )
        }
        return sum(nbytes for key, nbytes in missing.items() if key not in self._live)

    def recall(
        self, checkpoint: SavepointRecord, kind: str, find: Callable[[bytes], Chunk | None]
    ) -> list[Chunk]:
        """The missing chunks that `find` has by digest. While they are held, loads use them."""
        found = []
        for stored in checkpoint.objects.values():
            for ref in stored.chunks if stored.kind == kind else ():
                if (kind, ref.digest) not in self._live and (chunk := find(ref.digest)):
                    chunk.ref = ref
                    found.append(self._live.setdefault((kind, ref.digest), chunk))
        return found

    def check_names(self, checkpoint: SavepointRecord) -> None:
        declared = {name: item.kind for name, item in self.objects.items()}
        stored = {name: item.kind for name, item in checkpoint.objects.items()}
        if declared != {name: declared[name] for name in self._initial} | stored:
            raise CorruptSnapshot(
                f"the stored state holds {stored}, but this one is {declared}; "
                "load it into a state with the same objects"
            )

    def load(self, checkpoint: SavepointRecord, read: Read, fill: Fill | None = None) -> Values:
        """`fill` saves a copy where it can. `read` gets the rest, and tells what is wrong."""
        self.check_names(checkpoint)
        loaded = {name: self._load_object(checkpoint, name, read, fill) for name in self.objects}
        values = {name: value for name, value in loaded.items() if value}
        self._check(values)
        return values

    def peek(self, checkpoint: SavepointRecord, name: str, read: Read) -> Value | None:
        """One object, whose buffers are charged to no budget and shared with no session."""
        item = copy.copy(self.objects[name])
        item.budget = None
        return Loader({name: item}, self._initial)._load_object(checkpoint, name, read)

    def _load_object(
        self, checkpoint: SavepointRecord, name: str, read: Read, fill: Fill | None = None
    ) -> Value | None:
        if (stored := checkpoint.objects.get(name)) is None:
            return self._initial[name]
        if stored.meta == _RESET and not stored.chunks:
            return None
        item = self.objects[name]
        chunks = {ref.digest: self._live.get((item.kind, ref.digest)) for ref in stored.chunks}
        missing = {ref.digest: ref for ref in stored.chunks if chunks[ref.digest] is None}
        for ref, chunk in _fetch(item, list(missing.values()), read, fill):
            chunk.ref = ref
            chunks[ref.digest] = self._live.setdefault((item.kind, ref.digest), chunk)
        value = Value(stored.meta, tuple(chunks[ref.digest] for ref in stored.chunks))
        if stored.meta == _RESET or not item.is_valid(value):
            raise CorruptSnapshot(f"the stored {name!r} does not agree with its own description")
        return value


def _fetch(
    item: StateObject, refs: list[ChunkRef], read: Read, fill: Fill | None
) -> Iterator[tuple[ChunkRef, Chunk]]:
    filled = _fill_blanks(item, refs, fill) if fill else {}
    yield from filled.items()
    rest = [ref for ref in refs if ref not in filled]
    yield from zip(rest, map(item.decode, read(rest)), strict=True)


def _fill_blanks(item: StateObject, refs: list[ChunkRef], fill: Fill) -> dict[ChunkRef, Chunk]:
    """The blanks that stay unfilled are freed on return, before anything else is decoded."""
    blanks = {ref: blank for ref in refs if (blank := item.blank(ref.size))}
    filled = fill({ref: target for ref, (_, target) in blanks.items()}) if blanks else ()
    return {ref: blanks[ref][0] for ref in filled}
