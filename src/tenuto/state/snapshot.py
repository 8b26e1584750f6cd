"""Turns values into the store's records and back, for every kind of state object."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from weakref import WeakValueDictionary

from tenuto.errors import CorruptSnapshot
from tenuto.state.base import Chunk, StateObject, Value, Values
from tenuto.store import ChunkRef, Encode, ObjectRecord, SavepointRecord, Target, Writer
from tenuto.store.runs import runs

Objects = Mapping[str, StateObject]
Read = Callable[[Sequence[ChunkRef]], Iterable[bytes]]
Fill = Callable[[Mapping[ChunkRef, Target]], Iterable[ChunkRef]]
Key = tuple[str, bytes]
"""An object's kind, and a chunk's digest."""

_RESET = {"reset": True}


class Recorder:
    """Adds savepoints' chunks to a writer. It looks only at those that the one before lacks."""

    def __init__(self, objects: Objects, writer: Writer) -> None:
        self._objects, self._writer = objects, writer
        self.added: dict[Chunk, tuple[str, ChunkRef]] = {}
        """What the writer was given, with the kind of each chunk's object."""
        self._recorded: list[tuple[Values, SavepointRecord]] = []

    def follow(self, values: Values, record: SavepointRecord) -> None:
        """Take a savepoint that has its record already."""
        self._recorded.append((values, record))

    def record(self, turn: int, values: Values) -> SavepointRecord:
        records = {}
        for name, item in self._objects.items():
            meta, chunks = values.get(name) or Value(_RESET, ())
            before, stored = _paired(*self._recorded[-1], name) if self._recorded else ((), ())
            refs: list[ChunkRef] = []
            for run in runs(before, chunks):
                refs += stored[run] if isinstance(run, slice) else [self._add(item, run)]
            records[name] = ObjectRecord(item.kind, meta, tuple(refs))
        self.follow(values, record := SavepointRecord(turn, records))
        return record

    def recover(self, ref: ChunkRef) -> Encode | None:
        """How to encode a chunk that a record names, if it is in memory."""
        return self._encoders.get(ref.digest)

    @cached_property
    def _encoders(self) -> dict[bytes, Encode]:
        encoders: dict[bytes, Encode] = {}
        for name, item in self._objects.items():
            held: dict[ChunkRef, Chunk] = {}
            for values, record in self._recorded:
                chunks, refs = _paired(values, record, name)
                held.update(zip(refs, chunks, strict=True))
            encoders |= {ref.digest: partial(item.encode, chunk) for ref, chunk in held.items()}
        return encoders

    def _add(self, item: StateObject, chunk: Chunk) -> ChunkRef:
        if chunk not in self.added:
            self.added[chunk] = item.kind, self._writer.add(partial(item.encode, chunk), chunk.ref)
        return self.added[chunk][1]


def _paired(
    values: Values, record: SavepointRecord, name: str
) -> tuple[tuple[Chunk, ...], tuple[ChunkRef, ...]]:
    """An object's chunks and their refs; or neither, if the record does not hold the object."""
    refs = record.chunks_of(name)
    return (values[name].chunks, refs) if refs else ((), ())


class Loader:
    """Loads savepoints so that chunks with equal bytes are one chunk in memory too.

    An object that a savepoint lacks takes its value from `initial`, so that a model can gain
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
        self._live: WeakValueDictionary[Key, Chunk] = WeakValueDictionary()

    def register(self, kind: str, chunk: Chunk, ref: ChunkRef) -> None:
        """Tell a chunk where it was stored, and offer it to later loads.

        Not before the commit: another session would build on a file that is not yet synced.
        """
        chunk.ref = ref
        self._live[kind, ref.digest] = chunk

    def register_chunks(self, values: Values, committed: SavepointRecord) -> None:
        for name, stored in committed.objects.items():
            for chunk, ref in zip(*_paired(values, committed, name), strict=True):
                self.register(stored.kind, chunk, ref)

    def missing_bytes(self, savepoint: SavepointRecord) -> int:
        self.check_names(savepoint)
        missing = {
            (stored.kind, ref.digest): nbytes
            for name, stored in savepoint.objects.items()
            for ref, nbytes in zip(
                stored.chunks, self.objects[name].decoded_bytes(stored), strict=True
            )
        }
        return sum(nbytes for key, nbytes in missing.items() if key not in self._live)

    def recall(
        self, savepoint: SavepointRecord, kind: str, find: Callable[[bytes], Chunk | None]
    ) -> list[Chunk]:
        """The missing chunks that `find` has by digest. While they are held, loads use them."""
        found = []
        for stored in savepoint.objects.values():
            if stored.kind != kind:
                continue
            for ref in stored.chunks:
                if (kind, ref.digest) not in self._live and (chunk := find(ref.digest)):
                    chunk.ref = ref
                    found.append(self._live.setdefault((kind, ref.digest), chunk))
        return found

    def check_names(self, savepoint: SavepointRecord) -> None:
        declared = {name: item.kind for name, item in self.objects.items()}
        stored = {name: item.kind for name, item in savepoint.objects.items()}
        if declared != {name: declared[name] for name in self._initial} | stored:
            raise CorruptSnapshot(
                f"the stored state holds {stored}, but this one is {declared}; "
                "load it into a state with the same objects"
            )

    def load(self, savepoint: SavepointRecord, read: Read, fill: Fill | None = None) -> Values:
        """`fill` saves a copy where it can. `read` gets the rest, and tells what is wrong."""
        self.check_names(savepoint)
        chunks = self._fetch(savepoint, read, fill)
        loaded = {name: self._value_of(savepoint, name, chunks) for name in self.objects}
        values = {name: value for name, value in loaded.items() if value}
        self._check(values)
        return values

    def peek(self, savepoint: SavepointRecord, name: str, read: Read) -> Value | None:
        """One object, whose buffers are charged to no budget and shared with no session."""
        item = copy.copy(self.objects[name])
        item.budget = None
        loader = Loader({name: item}, self._initial)
        return loader._value_of(savepoint, name, loader._fetch(savepoint, read))

    def _fetch(
        self, savepoint: SavepointRecord, read: Read, fill: Fill | None = None
    ) -> dict[Key, Chunk]:
        """Every object's chunks at once, since each read of a bucket is a round trip."""
        chunks: dict[Key, Chunk] = {}
        missing: dict[Key, tuple[StateObject, ChunkRef]] = {}
        for name, item in self.objects.items():
            for ref in savepoint.chunks_of(name):
                if (chunk := self._live.get(key := (item.kind, ref.digest))) is None:
                    missing[key] = item, ref
                else:
                    chunks[key] = chunk

        def keep(key: Key, chunk: Chunk) -> None:
            chunk.ref = missing.pop(key)[1]
            chunks[key] = self._live.setdefault(key, chunk)

        if fill:
            for key, chunk in _fill_blanks(missing, fill):
                keep(key, chunk)
        documents = read([ref for _, ref in missing.values()])
        for (key, (item, _)), document in zip(list(missing.items()), documents, strict=True):
            keep(key, item.decode(document))
        return chunks

    def _value_of(
        self, savepoint: SavepointRecord, name: str, chunks: Mapping[Key, Chunk]
    ) -> Value | None:
        if (stored := savepoint.objects.get(name)) is None:
            return self._initial[name]
        if stored.meta == _RESET and not stored.chunks:
            return None
        item = self.objects[name]
        value = Value(stored.meta, tuple(chunks[item.kind, ref.digest] for ref in stored.chunks))
        if stored.meta == _RESET or not item.is_valid(value):
            raise CorruptSnapshot(f"the stored {name!r} does not agree with its own description")
        return value


def _fill_blanks(
    missing: Mapping[Key, tuple[StateObject, ChunkRef]], fill: Fill
) -> list[tuple[Key, Chunk]]:
    """The blanks that stay unfilled are freed on return, before anything else is decoded."""
    blanks = {
        ref: (key, *blank)
        for key, (item, ref) in missing.items()
        if (blank := item.blank(ref.size))
    }
    filled = fill({ref: target for ref, (_, _, target) in blanks.items()}) if blanks else ()
    return [blanks[ref][:2] for ref in filled]
