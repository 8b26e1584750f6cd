import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenuto.errors import Conflict, CorruptSnapshot, InvalidInput, NotFound, StoreError
from tenuto.store import ChunkRef, Manifest, ObjectRecord, SavepointRecord, Store, deltas
from tenuto.store.backend import CHUNKS, HEADS
from tenuto.store.head import head_key
from tenuto.store.writer import DELTA_BYTES
from tests.store.support import (
    IDS,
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


def test_what_is_written_is_read_by_another_store(location):
    store = Store(location)
    assert store.read("t", "a") is None
    assert store.is_current("t", "a", None)
    head = write(store, "a", None, page(1), b"small", b"")
    other = Store(location)
    assert other.read("t", "a").manifest == head.manifest
    assert contents(other, "a") == [page(1), b"small", b""]
    assert other.is_current("t", "a", head)
    assert not other.is_current("t", "a", None)
    assert other.sessions() == [("t", "a", 1, head.updated, {"parent": None})]


def test_a_turn_writes_only_its_new_chunks(location):
    store = Store(location)
    head = write(store, "a", None, page(1), page(2))
    before = chunk_names(store)
    with store.writing("t", "a", head) as writer:
        refs = [writer.add(pytest.fail, ref) for ref in refs_of(head)]
        writer.commit(following(head, [*refs, writer.add(lambda: page(3))]))
    assert len(chunk_names(store) - before) == 1
    assert contents(store, "a") == [page(1), page(2), page(3)]


def test_a_fork_shares_chunks_and_outlives_its_parent(location):
    store = Store(location)
    parent = write(store, "a", None, page(1), page(2))
    before = chunk_names(store)
    write(store, "b", None, *refs_of(parent))
    assert chunk_names(store) == before
    store.delete("t", "a")
    store.gc()
    assert contents(store, "b") == [page(1), page(2)]


def test_deltas_are_compacted_so_that_a_head_stays_small(folder):
    store, head, refs = Store(folder, sync=False), None, ()
    for turn in range(300):
        head = write(store, "a", head, *refs, page(turn), page(-turn, 200), keep=4)
        refs = refs_of(head)
        assert len(store.backend.get(HEADS, head_key("t", "a"))) < DELTA_BYTES + 1024
    assert head.file.log
    store.gc()
    assert len(chunk_names(store)) == 300 + len(head.file.log)
    assert Store(folder).read("t", "a").manifest == head.manifest


def test_many_chunks_are_read_in_order_up_to_a_damaged_one(location):
    store, pages = Store(location), [page(seed) for seed in range(10)]
    refs = refs_of(write(store, "a", None, *pages))
    for length in range(11):
        assert list(store.get_all(refs[:length])) == pages[:length]
    overwrite(store, CHUNKS, refs[7].name, flip)
    with pytest.raises(CorruptSnapshot, match=refs[7].name):
        list(store.get_all(refs))
    assert not any(thread.name.startswith("tenuto-bucket") for thread in threading.enumerate())


def test_a_large_write_is_not_buffered_whole(folder):
    store = Store(folder, sync=False)
    with store.writing("t", "a", None) as writer:
        for seed in range(9):
            writer.add(lambda seed=seed: page(seed, store.backend.batch_bytes // 4))
        assert len(chunk_names(store)) == 8


small_refs = st.integers(0, 5).map(lambda n: ChunkRef.of(bytes(n))._replace(data=bytes(n)))
records = st.builds(
    ObjectRecord, st.just("k"), st.just({}), st.lists(small_refs, max_size=8).map(tuple)
)
checkpoints = st.builds(
    SavepointRecord, st.integers(0, 3), st.dictionaries(st.sampled_from("xy"), records)
)


@given(st.lists(checkpoints, max_size=5), st.slices(5), st.lists(checkpoints, max_size=3))
def test_a_delta_rebuilds_any_manifest(history, kept, added):
    old = Manifest({"weights": "1"}, {"a": 1}, tuple(history))
    new = Manifest(old.model, {}, (*history[kept], *added))
    assert deltas.patch(old, deltas.diff(old, new)) == new


def test_of_two_writers_one_wins_and_the_other_conflicts(location):
    first, second = Store(location), Store(location)
    for round in range(2):  # creating, then replacing
        head = first.read("t", "a")
        with first.writing("t", "a", head) as slow:
            ref = slow.add(lambda: page("lost"))
            write(second, "a", head, page(round))
            with pytest.raises(Conflict, match="another writer"):
                slow.commit(following(head, [ref]))
        assert contents(first, "a") == [page(round)]


def test_racing_writers_never_fork_a_history(location):
    # The S3 server makes a contender wait a second for its lock.
    writers, rounds = (4, 40) if isinstance(location, Path) else (2, 3)
    barrier = threading.Barrier(writers)

    def race(me):
        store, won = Store(location), []
        for _ in range(rounds):
            barrier.wait(30)
            head = store.read("t", "a")
            try:
                with store.writing("t", "a", head) as writer:
                    refs = [*(refs_of(head) if head else ()), writer.add(lambda: bytes([me]))]
                    barrier.wait(30)
                    won.append(writer.commit(following(head, refs)).file.listing.turns)
            except Conflict:
                pass
        return won

    with ThreadPoolExecutor(writers) as pool:
        winners = {
            (turn, me) for me, won in enumerate(pool.map(race, range(writers))) for turn in won
        }
    assert [bytes([me]) for _, me in sorted(winners)] == contents(Store(location), "a")
    assert len(winners) == rounds


def test_a_head_from_before_a_delete_never_matches_again(location):
    store = Store(location)
    old = write(store, "a", None, b"same")
    with store.writing("t", "a", old) as slow:
        store.delete("t", "a", old)
        assert store.read("t", "a") is None
        assert store.sessions() == []
        with pytest.raises(Conflict):
            write(store, "a", old, b"late")
        new = write(store, "a", None, b"same")
        assert new.manifest == old.manifest
        with pytest.raises(Conflict):
            slow.commit(following(old, []))
    with pytest.raises(Conflict):
        store.delete("t", "a", old)
    assert not store.is_current("t", "a", old)
    assert store.is_current("t", "a", new)


def on_first_swap(behaviour):
    pending = [behaviour]
    return lambda name, _, call: pending.pop()(call) if name == "swap" and pending else call()


@pytest.mark.parametrize("answer", ["lost", "refused on retry"])
def test_a_write_that_landed_unanswered_is_acknowledged_once(location, answer):
    def swap(call):
        assert call()
        if answer == "lost":
            raise StoreError("timed out")
        return call()

    head = write(Store(location), "a", None, page(1))
    store = watch(Store(location), on_first_swap(swap))
    head = write(store, "a", head, page(2))
    assert store.is_current("t", "a", head)
    assert write(store, "a", head, page(3)).file.listing.turns == 3


def test_a_write_that_another_has_built_on_is_acknowledged(location):
    other = Store(location)

    def swap(call):
        call()
        write(other, "a", other.read("t", "a"), page(2))
        raise StoreError("timed out")

    head = write(watch(Store(location), on_first_swap(swap)), "a", None, page(1))
    assert not other.is_current("t", "a", head)
    assert other.sessions()[0].turns == 2


def test_a_write_reported_as_failed_cannot_land_later(location):
    delayed = []

    def swap(call):
        delayed.append(call)
        raise StoreError("timed out")

    head = write(Store(location), "a", None, page(1))
    store = watch(Store(location), on_first_swap(swap))
    with pytest.raises(StoreError, match="timed out"):
        write(store, "a", head, page(2))
    assert not delayed[0]()
    assert contents(store, "a") == [page(1)]
    write(store, "a", head, page(3))


def test_a_write_that_cannot_be_settled_says_so_and_is_never_overwritten(location):
    down = []

    def outage(name, _, call):
        result = None if down and name != "release" else call()
        if name == "swap":
            down.append(True)
        if down and name != "release":
            raise StoreError("unreachable")
        return result

    store = Store(location)
    head = write(store, "a", None, page(1))
    with pytest.raises(StoreError, match="may or may not"):
        write(watch(Store(location), outage), "a", head, page(2))
    with pytest.raises(Conflict):
        write(store, "a", head, page(3))
    store.gc()
    assert contents(store, "a") == [page(2)]


def test_chunks_are_synced_before_the_head_and_the_head_before_the_answer(folder, monkeypatch):
    store, events = Store(folder), []

    def fsync(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink().relative_to(folder.resolve())
        events.append((path.parts[0], len(path.parts), bool(store.backend.names(HEADS))))

    monkeypatch.setattr(os, "fsync", fsync)
    write(store, "a", None, page(1), b"rides in the head")
    assert events == [
        ("chunks", 2, False),
        ("chunks", 1, False),
        ("staging", 2, False),
        ("heads", 1, True),
    ]


def test_any_id_is_just_a_name(location):
    store = Store(location)
    pairs = [("t", id) for id in IDS] + [("../t", "a"), ("", "ta"), ("ta", "")]
    for tenant, id in pairs:
        write(store, id, None, page(repr((tenant, id))), tenant=tenant)
    for tenant, id in pairs:
        assert contents(store, id, tenant) == [page(repr((tenant, id)))]
    assert [each.id for each in store.sessions("t")] == sorted(IDS)
    assert len(store.sessions()) == len(pairs)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (flip, "checksum"),
        (lambda data: data[:100], "truncated to 100 of its 3000"),
        (lambda data: data + b"more", "checksum"),
        (lambda data: None, "missing"),
    ],
)
def test_a_damaged_chunk_is_refused_with_its_cause(location, damage, cause):
    store = Store(location)
    (ref,) = refs_of(write(store, "a", None, page(1)))
    write(store, "b", None, page(1))
    overwrite(store, CHUNKS, ref.name, damage)
    with pytest.raises(CorruptSnapshot, match=cause):
        contents(store, "a")
    assert contents(store, "b") == [page(1)]


def test_every_flipped_or_lost_byte_of_a_head_is_refused(folder):
    store = Store(folder)
    write(store, "a", None, page(1), b"small")
    path = folder / HEADS / head_key("t", "a")
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (flip(whole, at), whole[:at]):
            path.write_bytes(damaged)
            with pytest.raises(CorruptSnapshot):
                store.read("t", "a")


def test_a_damaged_head_hides_no_other_and_is_not_mistaken_for_absent(location):
    store = Store(location)
    write(store, "a", None, page(1))
    write(store, "b", None, page(2))
    overwrite(store, HEADS, head_key("t", "a"), flip)
    assert [each.id for each in store.sessions()] == ["b"]
    with pytest.raises(CorruptSnapshot, match="checksum"):
        write(store, "a", None, b"a fresh start")
    store.delete("t", "a")
    write(store, "a", None, b"a fresh start")


def test_a_head_copied_over_another_is_refused(folder):
    store = Store(folder)
    write(store, "a", None, b"private")
    store.backend.put(HEADS, {head_key("u", "a"): store.backend.get(HEADS, head_key("t", "a"))})
    with pytest.raises(CorruptSnapshot, match="another session"):
        store.read("u", "a")


def test_a_read_that_loses_its_base_to_a_newer_head_follows_it(folder):
    store = Store(folder)
    many = [page(seed, 2000) for seed in range(20)]
    heads = [write(store, "a", None, *many)]

    def overtake(name, _, call):
        if name == "get" and len(heads) == 1:
            heads.append(write(store, "a", heads[0], *reversed(many)))
            assert store.gc().chunks_removed == 1
        return call()

    assert watch(Store(folder), overtake).read("t", "a").version == heads[1].version


@pytest.mark.parametrize("location", ["", 3, "gs://bucket/x", Path("s3://bucket/x"), "s3://"])
def test_what_is_not_a_store_is_refused(location):
    with pytest.raises(InvalidInput):
        Store(location)


def test_sessions_are_private_even_in_a_folder_that_is_not(folder):
    folder.mkdir(mode=0o755)
    Store(folder)
    assert {path.stat().st_mode & 0o077 for path in folder.iterdir()} == {0}


def test_a_missing_or_unusable_place_is_reported(tmp_path, bucket):
    with pytest.raises(NotFound, match="no store"):
        Store(tmp_path / "typo", create=False)
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="file"):
        Store(tmp_path / "file")
    with pytest.raises(StoreError, match="NoSuchBucket"):
        Store("s3://no-such-bucket/x")


def test_a_server_that_ignores_conditions_is_refused(bucket, monkeypatch):
    class Careless(BaseHTTPRequestHandler):
        def answer(self, status, body=b""):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            self.answer(*((200, b"<ListBucketResult/>") if "list-type" in self.path else (404,)))

        def do_PUT(self):
            self.answer(200)

    with ThreadingHTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
            with pytest.raises(StoreError, match="ignores If-Match"):
                write(Store(bucket), "a", None, b"x")
        finally:
            server.shutdown()
