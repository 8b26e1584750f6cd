"""A turn costs what it adds, in Python's work and in bytes, however long the session is."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tenuto
from tenuto.ops import Model
from tenuto.state import CacheGroup, LatentBuffer, PagedKV, State
from tenuto.store import Store, inspection
from tenuto.store.runs import BLOCK, runs
from tests.store.chats import store_of
from tests.store.support import contents, page, refs_of, watch, write


class Talker(Model):
    """Keeps what a chat does. Its sliding group makes the middle of the page list change too."""

    cache_groups = (CacheGroup(1, 1, 16, window=64), CacheGroup(1, 1, 16))

    def new_state(self, pool):
        return State(kv=PagedKV(pool), messages=LatentBuffer())

    def turn(self, state, exchanges):
        yield
        rows = torch.randn(2, 80 * exchanges, 1, 16)
        state.kv.commit((rows, rows))
        state.messages.truncate(max(len(state.messages) - 1, 0))
        first = len(state.messages)
        state.messages.extend(f"Message {first + i}. " * 10 for i in range(2 * exchanges + 1))


def lines_run(call):
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("keep_turns", [0, 4])
def test_a_turn_takes_no_more_work_or_bytes_in_a_long_session(folder, keep_turns, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("tenuto.store.writer.DELTA_BYTES", 8192)
    written, costs = [], []

    def count(name, arguments, call):
        if name in ("put", "swap") and arguments[1]:
            written.extend(map(len, arguments[1].values() if name == "put" else [arguments[1]]))
        return call()

    with tenuto.Engine(Talker(), store=folder, keep_turns=keep_turns) as engine:
        watch(store_of(engine), count)
        for exchanges in (10, 300):
            session = engine.session(str(exchanges))
            session.send(exchanges)
            written.clear()
            for _ in range(40):
                session.send(1)
            lines = min(lines_run(lambda session=session: session.send(1)) for _ in range(2))
            costs.append((lines, sum(written)))
        written.clear()
        expected = session.fork("fork").view("messages")
        assert sum(written) < 16384
        session.delete()
    (short_lines, short_bytes), (long_lines, long_bytes) = costs
    assert long_lines < 1.2 * short_lines
    assert long_bytes < 1.5 * short_bytes
    Store(folder).gc()
    assert not any(verdict.problems for verdict in inspection.verify(Store(folder)))
    with tenuto.Engine(Talker(), store=folder) as engine:
        assert engine.session("fork").view("messages") == expected


def test_a_fork_asks_the_store_about_its_parent_and_not_each_chunk(location):
    with tenuto.Engine(Talker(), store=location) as engine:
        session, operations = engine.session("a"), []
        session.send(10)
        watch(store_of(engine), lambda name, _, call: operations.append(name) or call())
        session.fork("b")
        assert "size" not in operations
        session.delete()
        store_of(engine).gc()
        assert [verdict.problems for verdict in inspection.verify(store_of(engine))] == [[]]


def test_a_log_grows_by_chunks_until_it_is_compacted(folder, monkeypatch):
    monkeypatch.setattr("tenuto.store.writer.DELTA_BYTES", 1024)
    store, items, lengths = Store(folder, sync=False), [page(n, 200) for n in range(90)], []
    head = write(store, "a", None, *items[:50])
    for number in range(50, 90):
        head = write(store, "a", head, *refs_of(head), items[number])
        store.gc()
        assert contents(store, "a") == items[: number + 1]
        lengths.append(len(head.file.log))
    assert lengths.index(1, lengths.index(3)) > 0


def test_the_turns_that_a_rewind_undid_leave_the_manifest(folder):
    with tenuto.Engine(Talker(), store=folder) as engine:
        session = engine.session("a")
        session.send(1), session.send(1)
        undone = Store(folder).read("", "a").manifest.savepoints[-1].objects["messages"].chunks[-1]
        session.rewind()
        store_of(engine).gc()
    files = [path.read_bytes() for path in folder.glob("*/*")]
    assert not any(undone.digest.hex().encode() in data for data in files)


pieces = st.lists(st.tuples(st.integers(0, 3 * BLOCK), st.integers(0, 2 * BLOCK)), max_size=4)


@given(pieces, pieces)
def test_runs_spell_any_tuple(left, right):
    before, after = (
        tuple(n for at, size in p for n in range(at, at + size)) for p in (left, right)
    )
    spelt = list(runs(before, after))
    items = [each for run in spelt for each in (before[run] if type(run) is slice else [run])]
    edges = [edge for run in spelt if type(run) is slice for edge in (run.start, run.stop)]
    assert (tuple(items), edges) == (after, sorted(edges))
