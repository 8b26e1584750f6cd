"""Turns values into the store's records and back, for every kind of state object."""

from collections.abc import Callable, Mapping
from functools import partial
from weakref import WeakValueDictionary

from tenuto.errors import CorruptSnapshot
from tenuto.state.base import Chunk, StateObject, Value, Values
from tenuto.store import CheckpointRecord, ChunkRef, ObjectRecord, Writer

Objects = Mapping[str, StateObject]
Read = Callable[[ChunkRef], bytes | memoryview]

_RESET = {"reset": True}


def record(objects: Objects, turn: int, values: Values, writer: Writer) -> CheckpointRecord:
    """Add a checkpoint's chunks to `writer`, which skips those that it already has."""
    records = {}
    for name, item in objects.items():
        meta, chunks = values.get(name) or Value(_RESET, ())
        refs = []
        for chunk in chunks:
            chunk.ref = ref = writer.add(partial(item.encode, chunk), chunk.ref)
            refs.append(ref)
        records[name] = ObjectRecord(item.kind, meta, tuple(refs))
    return CheckpointRecord(turn, records)


class Loader:
    """Loads checkpoints so that chunks with equal bytes are one chunk in memory too."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self._live: WeakValueDictionary[tuple[str, bytes], Chunk] = WeakValueDictionary()

    def remember(self, values: Values) -> None:
        """Offer chunks that were just stored to later loads."""
        for name, value in values.items():
            kind = self.objects[name].kind
            for chunk in value.chunks:
                self._live[kind, chunk.ref.digest] = chunk

    def missing_bytes(self, checkpoint: CheckpointRecord) -> int:
        self.check_names(checkpoint)
        return sum(
            nbytes
            for name, stored in checkpoint.objects.items()
            for ref, nbytes in zip(
                stored.chunks, self.objects[name].decoded_bytes(stored), strict=True
            )
            if (stored.kind, ref.digest) not in self._live
        )

    def check_names(self, checkpoint: CheckpointRecord) -> None:
        declared = {name: item.kind for name, item in self.objects.items()}
        stored = {name: item.kind for name, item in checkpoint.objects.items()}
        if declared != stored:
            raise CorruptSnapshot(f"the stored state holds {stored}, but this one is {declared}")

    def load(self, checkpoint: CheckpointRecord, read: Read) -> Values:
        self.check_names(checkpoint)
        loaded = (
            (n, self.load_object(n, stored, read)) for n, stored in checkpoint.objects.items()
        )
        return {name: value for name, value in loaded if value}

    def load_object(self, name: str, stored: ObjectRecord, read: Read) -> Value | None:
        if stored.meta == _RESET:
            return None
        item = self.objects[name]
        value = Value(stored.meta, tuple(self._chunk(item, ref, read) for ref in stored.chunks))
        if not item.is_valid(value):
            raise CorruptSnapshot(f"the stored {name!r} does not agree with its own description")
        return value

    def _chunk(self, item: StateObject, ref: ChunkRef, read: Read) -> Chunk:
        chunk = self._live.get((item.kind, ref.digest))
        if chunk is None:
            chunk = item.decode(read(ref))
            chunk.ref = ref
            self._live[item.kind, ref.digest] = chunk
        return chunk
