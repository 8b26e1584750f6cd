import errno
import gc
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from tenuto.errors import Conflict, CorruptSnapshot, InvalidInput, StoreError
from tenuto.store import Store, collector, lease
from tenuto.store.backend import CHUNKS, CLAIMS, CONDEMNED, HEADS, OWNERS
from tenuto.store.head import head_key
from tests.store.support import (
    chunk_names,
    contents,
    flip,
    following,
    overwrite,
    page,
    refs_of,
    watch,
    write,
)


def fork(store, id, source, pages):
    with store.writing("t", id, None) as writer:
        pairs = zip(pages, refs_of(source), strict=True)
        return writer.commit(following(None, [writer.add(lambda p=p: p, ref) for p, ref in pairs]))


def test_only_what_no_checkpoint_needs_is_removed(location):
    store, head = Store(location), None
    for turn in range(5):
        head = write(store, "a", head, page(turn), keep=2)
    report = store.gc()
    assert report == (0, 3, 9000, 1, 6000, ())
    assert chunk_names(store) == {ref.name for ref in head.manifest.refs().values()}
    assert store.backend.names(CLAIMS) == store.backend.names(CONDEMNED) == []


def test_files_that_are_not_the_stores_are_left_alone(folder):
    store = Store(folder)
    for area in (CHUNKS, HEADS, CLAIMS):
        (folder / area / "notes.txt").write_text("mine")
    assert store.gc() == (0, 0, 0, 0, 0, ())
    assert len(list(folder.glob("*/notes.txt"))) == 3


@pytest.mark.parametrize("area", [CHUNKS, CLAIMS, "staging"])
def test_a_folder_whose_own_files_could_pass_for_garbage_is_refused(folder, area):
    (folder / area).mkdir(parents=True)
    (theirs := folder / area / f"{'ab' * 16}-0").write_text("mine")
    with pytest.raises(InvalidInput, match=f"files of its own under {area}/"):
        Store(folder)
    assert sorted(folder.rglob("*")) == [theirs.parent, theirs]
    theirs.rename(folder / "notes.txt")
    Store(folder).gc()
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_bucket_whose_own_files_could_pass_for_garbage_is_refused(bucket):
    Store(bucket).backend._store.put(f"theirs/{CHUNKS}/{'ab' * 16}-0", b"mine")
    with pytest.raises(InvalidInput, match="files of its own under chunks/"):
        Store(f"{bucket}/theirs")
    Store(f"{bucket}/ours").backend.put(CHUNKS, {f"{'ab' * 16}-0": b"of a first write that died"})
    assert Store(f"{bucket}/ours").gc().chunks_removed == 1


def test_a_chunk_collected_since_it_was_known_is_written_again(location):
    store = Store(location)
    old = write(store, "a", None, page(1))
    store.delete("t", "a")
    store.gc()
    fork(store, "b", old, [page(1)])
    assert contents(store, "b") == [page(1)]
    with pytest.raises(CorruptSnapshot, match="missing"):
        write(store, "c", None, *refs_of(old))
    assert store.read("t", "c") is None


@pytest.mark.parametrize("interrupted", ["writer", "collector"])
def test_an_orphan_can_be_reused_at_any_point_of_a_collection(location, interrupted):
    plain = Store(location)
    for moment in count():
        orphan = write(plain, "old", None, page(moment))
        plain.delete("t", "old")

        def reuse(store, orphan=orphan, moment=moment):
            with store.writing("t", "new", None) as writer:
                refs = [
                    writer.add(lambda: page(moment), *refs_of(orphan)),
                    writer.add(lambda: page("x")),
                ]
                writer.commit(following(None, refs))

        outer, inner = (reuse, Store.gc) if interrupted == "writer" else (Store.gc, reuse)
        steps = count()

        def around(name, _, call, inner=inner, steps=steps, moment=moment):
            if next(steps) == moment:
                inner(plain)
            return call()

        outer(watch(Store(location), around))
        if next(steps) <= moment:
            break
        assert contents(plain, "new") == [page(moment), page("x")]
        plain.delete("t", "new")
    assert moment > 8


def test_a_chunk_that_hops_between_sessions_ahead_of_the_collector_survives(location):
    plain, names = Store(location), map(str, count())
    holder = [next(names)]
    write(plain, holder[0], None, page(1))

    def hop(name, arguments, call):
        if name == "load" and arguments == (head_key("t", holder[-1]),):
            holder.append(next(names))
            fork(plain, holder[-1], plain.read("t", holder[-2]), [page(1)])
            plain.delete("t", holder[-2])
        return call()

    watch(Store(location), hop).gc()
    assert len(holder) == 3
    assert contents(plain, holder[-1]) == [page(1)]


@pytest.mark.parametrize("seed", range(30))
def test_no_order_of_writers_and_collectors_loses_a_chunk(folder, seed):
    """Threads take turns, one operation of the backend at a time, in a seeded order."""
    order, condition = random.Random(seed), threading.Condition()
    actors, running = [0, 1, 2, 3], [0]
    plain = Store(folder, sync=False)
    known = [(page(0), *refs_of(write(plain, "0", None, page(0))))]

    def wait_for_turn(me):
        with condition:
            condition.notify_all()
            assert condition.wait_for(lambda: running[0] == me, 30)

    def act(me):
        def around(name, _, call):
            result = call()
            if name in ("remove", "swap"):
                for each in plain.sessions():
                    contents(plain, each.id)
            if order.random() < 0.3:
                running[0] = order.choice(actors)
                wait_for_turn(me)
            return result

        wait_for_turn(me)
        store = watch(Store(folder, sync=False), around)
        try:
            for step in range(4 if me > 1 else 10):
                if me > 1:
                    store.gc()
                    continue
                id, (data, ref), fresh = (
                    f"{me}-{step}",
                    order.choice(known[-3:]),
                    page(f"{me}{step}"),
                )
                with store.writing("t", id, None) as writer:
                    refs = [writer.add(lambda d=data: d, ref), writer.add(lambda f=fresh: f)]
                    head = writer.commit(following(None, refs))
                known.extend(zip((data, fresh), refs_of(head), strict=True))
                store.delete("t", f"{me}-{step - 1}" if step else "0")
        finally:
            with condition:
                actors.remove(me)
                running[0] = actors[0] if actors else None
                condition.notify_all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(act, range(4)))
    plain.gc()
    needed = {ref.name for each in plain.sessions() for ref in refs_of(plain.read("t", each.id))}
    assert chunk_names(plain) == needed


@pytest.mark.parametrize("exists", [False, True])
def test_a_stalled_writer_keeps_its_chunks_or_cannot_commit(location, exists, monkeypatch):
    monkeypatch.setattr(collector, "CLAIM_SECONDS", -10)
    store = Store(location)
    store.backend.batch_bytes = 1
    head = write(store, "a", None, b"before") if exists else None
    with store.writing("t", "a", head) as writer:
        manifest = following(head, [writer.add(lambda: page(1))])
        removed = Store(location).gc().chunks_removed
        if isinstance(location, Path):  # a lock shows that the writer is alive
            writer.commit(manifest)
            assert (removed, contents(store, "a")) == (0, [page(1)])
        else:
            with pytest.raises(Conflict):
                writer.commit(manifest)
            assert removed == 1
            write(store, "a", head, b"a retry needs no reload")


def test_what_a_crashed_process_held_is_collected(location, monkeypatch):
    crash = f"""
import os
from tenuto.store import Store
from tests.store.support import page, write
store = Store({str(location)!r})
store.backend.batch_bytes = 1
write(store, "temporary", None, page(1), temporary=True)
with store.writing("t", "a", None) as writer:
    writer.add(lambda: page(2))
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", crash], check=True, cwd=Path(__file__).parents[2])
    store = Store(location)
    assert len(chunk_names(store)) == 2
    if not isinstance(location, Path):
        assert store.gc().chunks_removed == 0
        monkeypatch.setattr(collector, "CLAIM_SECONDS", -10)
        monkeypatch.setattr(collector, "OWNER_SECONDS", -10)
    store.gc()
    assert not any(store.backend.names(area) for area in (CHUNKS, CLAIMS, HEADS, OWNERS))


def test_a_temporary_session_is_unlisted_and_lives_as_long_as_its_owner(location):
    owner, other = Store(location), Store(location)
    write(owner, "a", None, page(1), temporary=True)
    assert other.sessions() == []
    other.gc(expire_after=0)
    assert contents(owner, "a") == [page(1)]
    owner.close()
    assert other.gc().chunks_removed == 1
    assert other.read("t", "a") is None


@pytest.mark.parametrize("end", ["closed", "dropped"])
def test_an_idle_owner_in_a_bucket_stays_alive_until_it_ends(bucket, monkeypatch, end):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    owner, other, before = Store(bucket), Store(bucket), set(threading.enumerate())
    write(owner, "a", None, page(1), temporary=True)
    (thread,) = (each for each in set(threading.enumerate()) - before if "lease" in each.name)
    (first,) = other.backend.entries(OWNERS)
    deadline = time.monotonic() + 30
    while other.backend.entries(OWNERS)[0].modified == first.modified:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    if end == "closed":
        owner.close()
    else:
        del owner
        gc.collect()
    thread.join(30)
    assert not thread.is_alive()
    assert bool(other.backend.names(OWNERS)) == (end == "dropped")


def test_sessions_expire_by_their_last_write_and_only_when_asked(location, monkeypatch):
    store, now = Store(location), time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now - 100)
        write(store, "idle", None, page(1))
        busy = write(store, "busy", None, page(2))

    def write_at_the_last_moment(name, arguments, call):
        if name == "swap" and arguments[0] == head_key("t", "busy"):
            write(store, "busy", busy, *refs_of(busy))
        return call()

    assert store.gc().sessions_expired == store.gc(expire_after=1000).sessions_expired == 0
    report = watch(Store(location), write_at_the_last_moment).gc(expire_after=50)
    assert (report.sessions_expired, report.chunks_removed) == (1, 1)
    assert [each.id for each in store.sessions()] == ["busy"]
    assert contents(store, "busy") == [page(2)]


def test_a_damaged_session_keeps_its_chunks_and_stops_no_collection(location):
    store = Store(location)
    write(store, "a", None, page(1))
    write(store, "b", write(store, "b", None, page(2)), page(3))
    overwrite(store, HEADS, head_key("t", "a"), flip)
    report = store.gc()
    assert (report.chunks_removed, report.damaged) == (1, (head_key("t", "a"),))
    overwrite(store, HEADS, head_key("t", "a"), flip)
    assert contents(store, "a") == [page(1)]


def test_nothing_is_collected_from_a_store_that_a_newer_release_uses(location):
    store = Store(location)
    write(store, "b", None, *refs_of(write(store, "a", None, page(1))))
    store.delete("t", "a")
    overwrite(store, HEADS, head_key("t", "b"), lambda data: data.replace(b" 2 ", b" 3 ", 1))
    for refused in (store.gc, lambda: store.read("t", "b")):
        with pytest.raises(CorruptSnapshot, match=r"format 3.*upgrade"):
            refused()
    assert len(chunk_names(store)) == 1


def test_a_full_disk_can_be_collected(folder):
    def full(name, arguments, call):
        if name in ("put", "swap") or (name == "hold" and arguments[2]):
            raise StoreError("full") from OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if name == "remove" and arguments[0] == CHUNKS:
            fork(store, "b", old, [page(1)])
        return call()

    store = Store(folder)
    old = write(store, "a", None, page(1))
    store.delete("t", "a")
    assert watch(Store(folder), full).gc().chunks_removed == 1
    assert contents(store, "b") == [page(1)]


def test_an_interrupted_collection_is_finished_by_the_next(location):
    def interrupt(name, arguments, call):
        if name == "remove":
            raise StoreError("unreachable")
        return call()

    store = Store(location)
    write(store, "a", write(store, "a", None, page(1)), page(2))
    with pytest.raises(StoreError):
        watch(Store(location), interrupt).gc()
    assert store.gc().chunks_removed == 1
    assert store.backend.names(CONDEMNED) == []


def test_a_collection_falls_due_with_garbage_in_proportion_to_the_store(folder, monkeypatch):
    monkeypatch.setattr("tenuto.store.store.GC_BYTES", 2**18)

    def chunks_at_first_collection():
        store, head = Store(folder, sync=False), Store(folder).read("t", "a")
        for turn in count(1):
            head = write(store, "a", head, page(turn, 2**16))
            if report := store.gc_if_due():
                return report.chunks_removed
        return None

    assert chunks_at_first_collection() == 4
    store = Store(folder, sync=False)
    for number in range(49):
        write(store, f"kept {number}", None, page(number, 2**16))
    assert not store.gc_due()
    assert chunks_at_first_collection() == 100


def test_the_garbage_of_brief_processes_adds_up(location, monkeypatch):
    monkeypatch.setattr("tenuto.store.store.GC_BYTES", 2**18)
    for run in range(12):
        store = Store(location)
        write(store, "a", store.read("t", "a"), page(run, 2**16))
        store.gc_if_due()
        store.close()
        assert len(chunk_names(store)) <= 4
