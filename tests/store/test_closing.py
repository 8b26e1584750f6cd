"""With durability="suspend", only a crash loses turns."""

import logging
import signal
import tempfile
import time

import pytest

import tenuto
from tenuto.engine.persistence import closing
from tenuto.errors import StoreError
from tenuto.store import Store
from tests.store import elsewhere
from tests.store.chats import Hybrid, store_of
from tests.store.support import watch


def busy_engine(folder):
    engine = tenuto.Engine(Hybrid(), store=folder, durability="suspend")
    for id in "abc":
        engine.session(id).send(1)
    assert turns_in(folder) == {}
    return engine


def turns_in(location):
    return {each.id: each.turns for each in Store(location).sessions()}


def take_down(engine, seconds):
    until = time.monotonic() + seconds

    def around(name, _, call):
        if time.monotonic() < until and name != "release":
            raise StoreError("unreachable")
        return call()

    watch(store_of(engine), around)


@pytest.fixture(autouse=True)
def brisk(monkeypatch, tmp_path):
    monkeypatch.setattr(closing, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_closing_outwaits_an_outage(folder):
    with busy_engine(folder) as engine:
        take_down(engine, 0.2)
    assert turns_in(folder) == {"a": 1, "b": 1, "c": 1}


def test_ctrl_c_waits_for_the_sessions_to_be_written(folder):
    engine, pending = busy_engine(folder), [signal.SIGINT]

    def interrupt(name, _, call):
        if name == "swap" and pending:
            signal.raise_signal(pending.pop())
        return call()

    watch(store_of(engine), interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.close()
    assert turns_in(folder) == {"a": 1, "b": 1, "c": 1}


def test_a_dropped_engine_writes_its_sessions_and_then_each_turn_of_a_handle(folder):
    handle = busy_engine(folder).session("a")
    assert turns_in(folder) == {"a": 1, "b": 1, "c": 1}
    handle.send(2)
    assert turns_in(folder)["a"] == 2


def test_a_process_that_ends_without_closing_writes_its_sessions(location):
    elsewhere.run(elsewhere.never_closes, location)
    assert turns_in(location) == {"a": 2}


def test_sessions_that_the_store_will_not_take_are_saved_as_files(folder, caplog, monkeypatch):
    monkeypatch.setattr(closing, "OUTAGE_SECONDS", 0.05)
    engine = busy_engine(folder)
    with engine.session("b").fork() as twin:
        expected = twin.send(2)
    take_down(engine, 1000)
    with pytest.raises(StoreError):
        engine.close()
    with caplog.at_level(logging.ERROR):
        engine._runtime.let_go()
    files = {each.args[0]: each.args[1] for each in caplog.records if "saved as" in each.msg}
    assert sorted(files) == ["session 'a'", "session 'b'", "session 'c'"]
    assert files["session 'b'"].parent.stat().st_mode & 0o077 == 0
    with tenuto.Engine(Hybrid()) as other:
        assert other.load(files["session 'b'"]).send(2) == expected
    store_of(engine).backend = store_of(engine).backend.backend
    engine.close()


def test_another_process_does_not_expire_a_session_that_is_busy_in_memory(folder, monkeypatch):
    now, elapsed = time.time, 0
    monkeypatch.setattr(time, "time", lambda: now() + elapsed)
    with tenuto.Engine(Hybrid(), store=folder, durability="suspend", expire_after=100) as engine:
        session = engine.session("a")
        session.suspend()
        for elapsed in range(0, 300, 60):
            session.send(elapsed)
            assert Store(folder).gc(expire_after=100).sessions_expired == 0
    assert turns_in(folder) == {"a": 5}
