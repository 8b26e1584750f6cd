import json
import os
import subprocess
import sys
import tracemalloc

import pytest
from safetensors import safe_open

from tenuto.errors import CorruptSnapshot, InvalidInput, NotFound, StoreError
from tenuto.store import ChunkRef, open_snapshot, writing_snapshot
from tenuto.store.snapshot import HEADER_BYTES, _header
from tests.store.support import flip, following, page


def save(path, *chunks):
    with writing_snapshot(path) as writer:
        manifest = following(None, [writer.add(lambda c=c: c) for c in chunks])
        writer.commit(manifest)
    return manifest


def load(path):
    with open_snapshot(path) as snapshot:
        return [snapshot.get(ref) for ref in snapshot.manifest.savepoints[-1].refs()]


@pytest.mark.parametrize("chunks", [[], [b""], [page(1), b"small", page(1)]], ids=len)
def test_a_snapshot_round_trips_and_is_a_safetensors_file(tmp_path, chunks):
    manifest = save(tmp_path / "s", *chunks)
    with open_snapshot(tmp_path / "s") as snapshot:
        assert snapshot.manifest == manifest
    assert load(tmp_path / "s") == chunks
    with safe_open(tmp_path / "s", "numpy") as file:
        assert file.get_tensor("chunks").tobytes() == b"".join(dict.fromkeys(chunks))
        assert (
            json.loads(file.get_tensor("manifest").tobytes())["manifest"]["model"] == manifest.model
        )


def test_every_flipped_lost_or_extra_byte_is_refused(tmp_path):
    save(tmp_path / "s", page(1, 50), page(2, 50))
    whole = (tmp_path / "s").read_bytes()
    for at in range(len(whole)):
        for damaged in (flip(whole, at), whole[:at], whole + whole[: at + 1]):
            (tmp_path / "s").unlink()  # ext4 flushes a file that is overwritten
            (tmp_path / "s").write_bytes(damaged)
            with pytest.raises(CorruptSnapshot):
                load(tmp_path / "s")


def test_a_newer_format_is_named(tmp_path):
    save(tmp_path / "s", b"x")
    (tmp_path / "s").write_bytes((tmp_path / "s").read_bytes().replace(b'"1"', b'"2"', 1))
    with pytest.raises(CorruptSnapshot, match=r"format 2.*upgrade"):
        load(tmp_path / "s")


def handmade(table, *chunk_lists, chunk_bytes=1):
    added = [
        {"turn": turn, "objects": {"kv": {"kind": "k", "meta": {}, "chunks": chunks}}}
        for turn, chunks in enumerate(chunk_lists)
    ]
    text = json.dumps({"chunks": table, "manifest": {"keep": [0, 0], "add": added}}).encode()
    return _header(chunk_bytes, ChunkRef.of(text)) + b"x" + text


X = ChunkRef.of(b"x").digest.hex()
REF = {"digest": X, "size": 1}
ABSURD = {
    "header": (2**60).to_bytes(8, "little") + handmade([[X, 1]])[8:],
    "chunks": handmade([[X, 1]], chunk_bytes=2**50),
    "manifest": _header(0, ChunkRef(bytes(32), 2**50)),
    "table": handmade([[X, 2**50]]),
    "table that cancels out": handmade([[X, 2**50], ["00", 1 - 2**50]]),
    "ref": handmade([[X, 1]], [REF | {"size": 2**50}]),
    "ref outside the file": handmade([[X, 1]], [REF | {"name": "../../x"}]),
    "run": handmade([[X, 1]], [REF], [[0, 2**50]]),
    "doubling runs": handmade([[X, 1]], [REF], *([[0, 2**n]] * 2 for n in range(50))),
    "no checkpoint": handmade([[X, 1]]),
    "nesting": _header(0, ChunkRef.of(b"[" * 50_000)) + b"[" * 50_000,
}


@pytest.mark.parametrize("claim", ABSURD)
def test_absurd_sizes_are_refused_before_anything_is_allocated(tmp_path, claim):
    (tmp_path / "s").write_bytes(handmade([[X, 1]], [REF], [[0, 1]]))
    assert load(tmp_path / "s") == [b"x"]
    (tmp_path / "s").write_bytes(ABSURD[claim])
    tracemalloc.start()
    try:
        with pytest.raises(CorruptSnapshot), open_snapshot(tmp_path / "s"):
            pass
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="only Linux has files with no name")
def test_a_killed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    save(tmp_path / "s", b"old")
    killed = f"""
import os
from tenuto.store import writing_snapshot
with writing_snapshot({str(tmp_path / "s")!r}) as writer:
    writer.add(lambda: bytes(2**20))
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", killed], check=True)
    assert load(tmp_path / "s") == [b"old"]
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


@pytest.mark.parametrize("system", ["this", "with no unnamed files"])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, system):
    if system != "this":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    save(tmp_path / "s", b"old")
    assert (tmp_path / "s").stat().st_size > HEADER_BYTES

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(StoreError, match="No space"):
        save(tmp_path / "s", b"new")
    assert load(tmp_path / "s") == [b"old"]
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


def test_paths_that_cannot_be_a_snapshot_are_refused(tmp_path):
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(NotFound):
            load(path)
    with pytest.raises(InvalidInput, match="not a file"):
        save(tmp_path)
    with pytest.raises(StoreError, match="No such file"):
        save(tmp_path / "missing" / "s")
    (tmp_path / "notes").write_text("hello " * 200)
    with pytest.raises(CorruptSnapshot, match="not a file that tenuto saved"):
        load(tmp_path / "notes")
