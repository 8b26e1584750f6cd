"""What the store needs of the system: a disk to spill to, its lock, syncs and descriptors."""

import asyncio
import fcntl
import os
import resource
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from fastapi.testclient import TestClient

import tenuto
from tenuto.engine.persistence import spill_folder
from tenuto.errors import StoreError
from tenuto.serve import create_app, process
from tenuto.store import Store, Unsettled
from tenuto.store import folder as folder_module
from tests.store import elsewhere
from tests.store.chats import OPTIONS, Hybrid
from tests.store.support import contents, page, write


@pytest.fixture
def tmpdir_in_memory(tmp_path, monkeypatch):
    (memory := tmp_path / "memory").mkdir()
    mounts = {"/": "ext4", str(memory.resolve()): "tmpfs"}
    partitions = [SimpleNamespace(mountpoint=at, fstype=kind) for at, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    monkeypatch.setattr(tempfile, "tempdir", str(memory))
    monkeypatch.setattr(spill_folder, "OTHER_PLACES", (str(tmp_path / "disk"),))
    return memory


def test_spills_pass_over_a_temporary_folder_in_memory(tmpdir_in_memory, tmp_path):
    with tenuto.Engine(Hybrid()) as engine:
        session = engine.session("a")
        with pytest.raises(StoreError, match="point TMPDIR at a disk"):
            session.suspend()
        (disk := tmp_path / "disk").mkdir()
        session.suspend()
        assert any(disk.iterdir())
        assert not any(tmpdir_in_memory.iterdir())


def test_snapshots_in_transit_pass_over_it_too(tmpdir_in_memory, tmp_path, folder):
    (disk := tmp_path / "disk").mkdir()
    with tenuto.Engine(Hybrid(), store=folder) as engine, TestClient(create_app(engine)) as client:
        engine.session("a").send(1)
        tmpdir_in_memory.rmdir()  # So that any use of it fails.
        snapshot = client.get("/v1/sessions/a/snapshot").raise_for_status().content
        assert client.put("/v1/sessions/b/snapshot", content=snapshot).json()["turns"] == 1
    assert not any(disk.iterdir())


def test_a_forked_child_that_exits_leaves_its_parents_spills():
    assert elsewhere.run(elsewhere.forks_and_exits) == 2


@contextmanager
def lock_held(folder):
    with (folder / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def test_a_held_lock_fails_a_write_cleanly_and_names_itself(folder, monkeypatch):
    monkeypatch.setattr(folder_module, "LOCK_SECONDS", 0.01)
    store = Store(folder)
    head = write(store, "a", None, page(1))
    with lock_held(folder):
        with pytest.raises(StoreError, match=r"another process has held .*lock") as raised:
            write(store, "a", head, page(2))
        assert not isinstance(raised.value, Unsettled)
        assert contents(store, "a") == [page(1)]
    write(store, "a", head, page(2))


def test_stateless_chats_go_on_in_a_full_budget_while_the_lock_is_held(tiny_model, folder):
    async def main():
        async with tenuto.AsyncEngine(tiny_model, store=folder, memory="512KiB") as engine:
            stored = [await engine.session(f"old {number}") for number in range(8)]
            for chat in stored:
                await chat.send(chat.id * 30, **OPTIONS)
            with lock_held(folder):
                calls = [stored[-3].rewind(), stored[-1].send("More", **OPTIONS)]
                calls += [engine.session(f"new {number}") for number in range(80)]
                waiting = asyncio.gather(*calls)
                for letter in "abcdef":
                    async with await engine.session() as chat:
                        await chat.send(letter * 300, **OPTIONS)
                await engine.stats()
                assert not waiting.done()
            await waiting

    asyncio.run(main())


def test_many_chunks_are_written_with_few_descriptors(folder):
    store, limits = Store(folder), resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(6)]
    for descriptor in spare:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(spare) + 1, limits[1]))
    try:
        write(store, "a", None, *map(page, range(40)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(contents(store, "a")) == 40


def test_where_fsync_leaves_the_drives_cache_a_commit_flushes_that_too(folder, monkeypatch):
    store, flushed = Store(folder), []

    def full_sync(descriptor, command):
        assert command == fcntl.F_FULLFSYNC
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        flushed.append(path.relative_to(folder.resolve()).parts[0])

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    write(store, "a", None, page(1), page(2))
    assert flushed == ["chunks", "staging", "heads"]


def test_a_server_raises_a_low_limit_on_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1000, limits[1]))
    try:
        process.bind("127.0.0.1", 0).close()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
