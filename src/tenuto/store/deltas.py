"""A manifest as JSON: its difference from the one before, or from the empty one."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, TypeVar

from tenuto.errors import CorruptSnapshot, InvalidInput
from tenuto.store.backend import CHUNK_NAME
from tenuto.store.records import NO_SAVEPOINT, ChunkRef, Manifest, ObjectRecord, SavepointRecord
from tenuto.store.runs import runs

EMPTY = Manifest({}, {}, ())

# Runs let a short delta describe a vast manifest.
MAX_REFS = 2**24

# What Python raises when data has the wrong shape.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)

T = TypeVar("T")


def to_json(value: object) -> bytes:
    """One line of ASCII."""
    try:
        return json.dumps(value, separators=(",", ":"), default=dict).encode()
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"only JSON values can be stored as settings: {error}") from error


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Report JSON of the wrong shape as damage."""
    try:
        yield
    except MALFORMED as error:
        raise CorruptSnapshot(
            f"{what} is malformed ({error}); restore it from a backup, or delete it"
        ) from error


def typed(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"found {type(value).__name__} in place of {kind.__name__}")
    return value


def count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("a count is not a whole number")
    return value


def kept_range(old: Manifest, new: Manifest) -> range:
    """The savepoints of `old` that `new` begins with."""
    if not new.savepoints or new.savepoints[0] not in old.savepoints:
        return range(0)
    start = stop = old.savepoints.index(new.savepoints[0])
    for before, after in zip(old.savepoints[start:], new.savepoints, strict=False):
        if before != after:
            break
        stop += 1
    return range(start, stop)


def diff(old: Manifest, new: Manifest) -> dict[str, Any]:
    kept = kept_range(old, new)
    delta: dict[str, Any] = {"keep": [kept.start, kept.stop], "add": []}
    if new.model != old.model:
        delta["model"] = new.model
    if new.info != old.info:
        delta["info"] = new.info
    previous = last(new.savepoints[: len(kept)] or old.savepoints)
    for savepoint in new.savepoints[len(kept) :]:
        objects = {
            name: {
                "kind": record.kind,
                "meta": record.meta,
                "chunks": _spell(previous.chunks_of(name), record.chunks),
            }
            for name, record in savepoint.objects.items()
        }
        delta["add"].append({"turn": savepoint.turn, "objects": objects})
        previous = savepoint
    return delta


def patch(old: Manifest, delta: Any) -> Manifest:
    """The inverse of `diff`. Call it under `parsing`."""
    start, stop = _span(delta["keep"], len(old.savepoints))
    savepoints = list(old.savepoints[start:stop])
    previous = last(savepoints or old.savepoints)
    room = MAX_REFS
    for added in typed(delta["add"], list):
        objects = {}
        for name, record in typed(added["objects"], dict).items():
            chunks = _expand(previous.chunks_of(name), record["chunks"])
            if (room := room - len(chunks)) < 0:
                raise ValueError(f"it names more than {MAX_REFS} chunks")
            objects[name] = ObjectRecord(
                typed(record["kind"], str), typed(record["meta"], dict), chunks
            )
        previous = SavepointRecord(count(added["turn"]), objects)
        savepoints.append(previous)
    return Manifest(
        typed(delta["model"], dict) if "model" in delta else old.model,
        typed(delta["info"], dict) if "info" in delta else old.info,
        tuple(savepoints),
    )


def rebuild(deltas: Iterable[Any]) -> Manifest:
    """The manifest that parsed deltas lead to from the empty one. Call it under `parsing`."""
    manifest = reduce(patch, deltas, EMPTY)
    turns = [savepoint.turn for savepoint in manifest.savepoints]
    if not turns or turns != list(range(turns[0], turns[0] + len(turns))):
        raise ValueError("its savepoints are missing or out of order")
    return manifest


def ref_to_json(ref: ChunkRef) -> dict[str, Any]:
    fields = {"digest": ref.digest.hex(), "size": ref.size}
    if ref.data is not None:
        fields["data"] = b64encode(ref.data).decode()
    elif ref.name:
        fields["name"] = ref.name
    return fields


def ref_from_json(fields: Any) -> ChunkRef:
    name = typed(fields, dict).get("name", "")
    if name != "" and not CHUNK_NAME.fullmatch(name):
        raise ValueError("a chunk's name is not one that a store gives")
    data = b64decode(fields["data"], validate=True) if "data" in fields else None
    return ChunkRef(bytes.fromhex(fields["digest"]), count(fields["size"]), name, data)


def last(savepoints: Sequence[SavepointRecord]) -> SavepointRecord:
    return savepoints[-1] if savepoints else NO_SAVEPOINT


def _spell(before: tuple[ChunkRef, ...], after: tuple[ChunkRef, ...]) -> list[Any]:
    """`after` as new refs and ascending [start, stop] runs of `before`."""
    return [
        [item.start, item.stop] if isinstance(item, slice) else ref_to_json(item)
        for item in (runs(before, after) if before else after)
    ]


def _expand(before: tuple[ChunkRef, ...], items: Any) -> tuple[ChunkRef, ...]:
    refs: list[ChunkRef] = []
    reached = 0
    for item in typed(items, list):
        if isinstance(item, list):
            start, stop = _span(item, len(before))
            if start < reached:
                raise ValueError("runs of chunks overlap")
            refs += before[start:stop]
            reached = stop
        else:
            refs.append(ref_from_json(item))
    return tuple(refs)


def _span(pair: Any, length: int) -> tuple[int, int]:
    start, stop = map(count, pair)
    if not start <= stop <= length:
        raise ValueError(f"the range {start} to {stop} lies outside {length} items")
    return start, stop
