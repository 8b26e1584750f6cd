"""Looking into a store with no model loaded."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from tenuto.errors import CorruptSnapshot
from tenuto.store.backend import HEADS
from tenuto.store.deltas import parsing
from tenuto.store.head import Head, HeadFile, Listing, read_head
from tenuto.store.records import ChunkRef, new_refs
from tenuto.store.store import Store


class Verdict(NamedTuple):
    key: str
    listing: Listing | None  # None if the head itself cannot be read
    problems: list[str]


def verify(store: Store, keys: list[str] | None = None) -> Iterator[Verdict]:
    """Read every byte of the sessions with these head keys, or of all; shared chunks once."""
    backend = store.backend

    @cache
    def problem_with(ref: ChunkRef) -> str | None:
        try:
            store.get(ref)
        except CorruptSnapshot as error:
            return str(error)
        return None

    def check(key: str) -> Verdict | None:
        slot, listing = backend.load(key), None
        try:
            listing = HeadFile.parse(key, slot.data).listing if slot.data is not None else None
            if (head := read_head(backend, key, slot)) is None:
                return None
        except CorruptSnapshot as error:
            return Verdict(key, listing, [str(error)])
        refs = dict.fromkeys(new_refs(head.manifest.savepoints))
        problems = list(filter(None, backend.map(problem_with, refs)))
        # A session that has moved on meanwhile has let those chunks go.
        if problems and backend.load(key).tag != slot.tag:
            return check(key)
        return Verdict(key, listing, problems)

    return filter(None, map(check, sorted(backend.names(HEADS)) if keys is None else keys))


def plain_values(store: Store, head: Head, name: str) -> list[Any]:
    """The JSON part of each chunk of an object: for a chat's `messages`, the messages."""
    record = head.manifest.savepoints[-1].objects.get(name)
    values = []
    for document in store.get_all(record.chunks if record else ()):
        with parsing(f"a chunk of {name!r}"):
            header = document[8 : 8 + int.from_bytes(document[:8], "little")]
            values.append(json.loads(json.loads(header)["__metadata__"]["tenuto"]))
    return values
