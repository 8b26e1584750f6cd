"""Sessions of made-up bytes, and a backend that tests can interrupt."""

import base64
import random
import re
from pathlib import Path

from tenuto.store import Manifest, ObjectRecord, SavepointRecord
from tenuto.store.backend import CHUNKS

MODEL = {"weights": "w"}
IDS = ["../x", "CON", "A", "a", "🎻", "x" * 200, "/etc/x", "a/", ".", "a\0b", "é", "e\u0301", "%61"]


def page(seed, size=3000):
    return random.Random(seed).randbytes(size)


def write(store, id, head, *chunks, tenant="t", keep=1, **options):
    """Commit a turn whose state is `chunks`: bytes, or refs that cannot be encoded again."""
    with store.writing(tenant, id, head, **options) as writer:
        refs = [writer.add(lambda c=c: c) if isinstance(c, bytes) else c for c in chunks]
        return writer.commit(following(head, refs, keep))


def following(head, refs, keep=1):
    history = head.manifest.savepoints if head else ()
    turn = history[-1].turn + 1 if history else 1
    checkpoint = SavepointRecord(turn, {"kv": ObjectRecord("pages", {"n": turn}, tuple(refs))})
    return Manifest(MODEL, {"parent": None, "settings": {"a": 1}}, (*history, checkpoint)[-keep:])


def refs_of(head):
    return head.manifest.savepoints[-1].objects["kv"].chunks


def contents(store, id, tenant="t"):
    head = store.read(tenant, id)
    return head and [store.get(ref) for ref in refs_of(head)]


def chunk_names(store):
    return set(store.backend.names(CHUNKS))


def overwrite(store, area, name, change):
    """Replace an object with `change` of its bytes, or remove it if that is None."""
    data = change(store.backend.get(area, name))
    store.backend.remove(area, [name])
    if data is not None:
        store.backend.put(area, {name: data})


def flip(data, at=None):
    at = len(data) // 2 if at is None else at
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


class Watched:
    """A backend that runs each operation through `around(name, arguments, operation)`."""

    def __init__(self, backend, around):
        self.backend, self.around = backend, around
        self.batch_bytes, self.space = backend.batch_bytes, backend.space

    def map(self, function, items):
        return [function(item) for item in items]

    def __getattr__(self, name):
        method = getattr(self.backend, name)
        return lambda *args, **options: self.around(name, args, lambda: method(*args, **options))


def watch(store, around):
    store.backend = Watched(store.backend, around)
    return store


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def mentions(word, data):
    """Small chunks are in base64."""
    inline = (base64.b64decode(each) for each in re.findall(rb'"data":"([^"]*)"', data))
    return any(word in each for each in (data, *inline))


def files_mentioning(word, folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return [path for path in files if mentions(word, path.read_bytes())]
