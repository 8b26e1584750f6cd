"""Streams that take input, and commit as they are read."""

import asyncio
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tenuto import AsyncEngine, Audio, Conflict, Engine, InvalidInput, OverBudget, StoreError
from tenuto.engine.scheduling import admission
from tenuto.engine.sessions import commits, transaction
from tenuto.ops import Call, Commit, HasReader, Receive, verb
from tenuto.store import Store
from tests.engine.support import GREEDY, Scripted, assert_empty
from tests.engine.test_background import stalled_store


def summing(state):
    while (number := (yield Receive())) is not None:
        state.carry.commit((yield Call(list, (state.carry.view() or 0) + number)))
        yield Commit(state.carry.view())
    return "ended"


def counting(state):
    while True:
        state.carry.stage((yield Call(list, (state.carry.view() or 0) + 1)))
        yield Commit(state.carry.view())


def idle(state):
    for _ in range(30):
        yield Call(list, None)


def place(session):
    return session.turns, session.view("carry")


def stored(folder, id="a"):
    with Engine(Scripted(), store=folder) as other:
        return place(other.session(id, create=False))


@pytest.fixture
def engine():
    with Engine(Scripted()) as engine:
        yield engine


def test_each_input_gives_an_output_and_a_turn(engine):
    session = engine.session()
    stream = session.stream(summing)
    for turn, (number, total) in enumerate([(1, 1), (0, 1), (5, 6)], 1):
        stream.send(number)
        assert (next(stream), place(session)) == (total, (turn, total))
    for last in (10, 20, None):
        stream.send(last)
    assert (list(stream), stream.reply, place(session)) == ([16, 36], "ended", (5, 36))
    with pytest.raises(Conflict, match="no more input"):
        stream.send(1)
    session.rewind(2)
    assert place(session) == (3, 6)


@pytest.mark.parametrize("ahead", [0, 8])
@pytest.mark.parametrize("ending", ["stop", "close", "drop"])
def test_the_session_is_where_its_reader_is(engine, ahead, ending):
    with engine.session() as session, engine.session() as other:
        stream = session.stream(counting, ahead=ahead)
        assert [next(stream) for _ in range(3)] == [1, 2, 3]
        before = engine.stats().computed
        other.send(idle)
        assert engine.stats().computed - before - 30 == ahead
        with session.fork() as fork, fork.stream(counting) as branch:
            assert (place(session), next(branch)) == ((3, 3), 4)
        if ending != "drop":
            getattr(stream, ending)()
        del stream
        assert place(session) == (3, 3)
        with session.stream(counting) as again:
            assert next(again) == 4
    assert_empty(engine)


@pytest.mark.parametrize("ahead", [0, 4])
def test_stop_at_takes_back_commits_as_far_as_the_history_goes(ahead):
    with Engine(Scripted(), keep_turns=3) as engine:
        session = engine.session()
        stream = session.stream(counting, ahead=ahead)
        assert [next(stream) for _ in range(9)][-1] == 9
        with pytest.raises(InvalidInput, match="at most 3 commits"):
            stream.stop(at=5)
        assert next(stream) == 10
        stream.stop(at=7)
        assert place(session) == (7, 7)


@pytest.mark.parametrize(("at", "expected"), [(1, (1, "a")), (2, (1, "ab")), (3, (2, "abc"))])
def test_a_stop_between_commits_keeps_the_outputs_before_it(engine, at, expected):
    def script(state):
        for letter in "abcdef":
            state.log.append(letter)
            yield Commit(letter) if letter in "bd" else letter

    session = engine.session()
    stream = session.stream(script, ahead=3)
    assert [next(stream) for _ in range(4)] == list("abcd")
    stream.stop(at=at)
    assert (session.turns, "".join(session.view("log"))) == expected


def test_a_stop_wakes_a_parked_turn_from_another_thread(engine):
    session = engine.session()
    stream = session.stream(summing)
    stream.send(4)
    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(list, stream)
        while not session.turns:
            time.sleep(0.001)
        assert (stream.stop(), outputs.result(10), place(session)) == ("ended", [4], (1, 4))


def test_a_failure_keeps_the_commits_before_it_with_or_without_a_reader(engine):
    def script(state):
        assert (yield Receive()) is None
        for number in (1, 2, 0):
            state.carry.commit(number)
            yield Commit(1 / number)

    read, unread = engine.session(), engine.session()
    stream = read.stream(script, ahead=8)
    stream.send(None)
    for run in (lambda: list(stream), lambda: unread.send(script)):
        with pytest.raises(ZeroDivisionError):
            run()
    assert place(read) == place(unread) == (2, 2)


def test_inputs_are_copied_and_count_against_the_budget():
    def echo(state):
        while True:
            yield (yield Receive())["samples"][0]

    with Engine(Scripted(), memory=25_000) as engine:
        with engine.session() as session, session.stream(echo) as stream:
            buffer = np.zeros(10_000, np.uint8)
            for buffer[0] in (1, 2):
                stream.send({"samples": buffer})
            assert engine.stats().resident_bytes == 20_000
            with pytest.raises(OverBudget):
                stream.send({"samples": np.zeros(20_000, np.uint8)})
            assert [next(stream), next(stream)] == [1, 2]
            stream.send({"samples": buffer})
        assert_empty(engine)


def test_a_long_stream_runs_in_a_budget_smaller_than_its_history():
    def frames(state):
        while True:
            state.carry.commit(np.full(10_000, (yield Call(list, 1)), np.uint8))
            yield Commit("frame")

    with Engine(Scripted(), memory=60_000) as engine:
        session = engine.session()
        with session.stream(frames, ahead=32) as stream:
            for _ in range(60):
                engine.session().send(lambda state: (yield Call(list, None)))
                next(stream)
        session.rewind(16)
        assert session.turns == 44


def test_a_stop_at_a_commit_that_was_spilled_is_not_forgotten(tmp_path):
    with Engine(Scripted(), store=tmp_path, durability="suspend") as engine:
        stream = engine.session("a").stream(counting)
        assert [next(stream) for _ in range(5)][-1] == 5
        assert engine._runtime.residency.spill_one()
        stream.stop(at=2)
        del stream
    assert stored(tmp_path) == (2, 2)


def test_commits_reach_the_store_in_groups_and_at_the_end(tmp_path, monkeypatch):
    writes, writing = [], Store.writing
    with Engine(Scripted(), store=tmp_path) as engine:
        session = engine.session("a")
        monkeypatch.setattr(Store, "writing", lambda *a, **k: writes.append(1) or writing(*a, **k))
        monkeypatch.setattr(commits, "GROUP_SECONDS", 60)
        with session.stream(counting, ahead=4) as stream:
            assert [next(stream) for _ in range(50)][-1] == 50
        assert (len(writes), stored(tmp_path)) == (1, (50, 50))

        monkeypatch.setattr(commits, "GROUP_SECONDS", 0.01)
        stream = session.stream(counting, ahead=4)
        next(stream)
        deadline = time.monotonic() + 10
        while stored(tmp_path) != (51, 51):
            assert time.monotonic() < deadline
        monkeypatch.setattr(commits, "GROUP_SECONDS", 0.5)
        next(stream)
    assert stored(tmp_path) == (52, 52)


def test_a_reader_does_not_wait_for_a_write(tmp_path, monkeypatch):
    monkeypatch.setattr(commits, "GROUP_SECONDS", 0)
    with Engine(Scripted(), store=tmp_path) as engine:
        session = engine.session("a")
        with session.stream(counting) as stream:
            with stalled_store() as waiting:
                next(stream)
                assert waiting.wait(10)
                assert [next(stream) for _ in range(30)][-1] == 31
            assert place(session.fork()) == (31, 31)
        assert stored(tmp_path) == (31, 31)


def test_a_write_that_fails_ends_the_stream_and_loses_nothing_that_was_read(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise StoreError("injected")

    with Engine(Scripted(), store=tmp_path) as engine:
        session, read = engine.session("a"), []
        with monkeypatch.context() as patch, pytest.raises(StoreError):
            patch.setattr(commits, "GROUP_SECONDS", 0)
            patch.setattr(Store, "writing", fail)
            read.extend(session.stream(counting))
        assert place(session) == (len(read), len(read))
    assert stored(tmp_path) == (len(read), len(read))


def test_a_stream_does_not_commit_over_another_writer(tmp_path):
    with Engine(Scripted(), store=tmp_path) as engine, Engine(Scripted(), store=tmp_path) as other:
        stream = engine.session("a").stream(counting)
        other.session("a").send(lambda state: state.carry.commit(100))
        engine.session("a")
        with pytest.raises(Conflict, match="another writer"):
            next(stream)
    assert stored(tmp_path) == (1, 100)


def test_a_parked_stream_runs_no_steps_and_a_hang_up_is_durable(tmp_path):
    async def main():
        async with AsyncEngine(Scripted(), store=tmp_path) as engine:
            session, scheduler, steps = await engine.session("a"), engine._runtime.scheduler, []
            stream = session.stream(summing, ahead=2)
            for number in (1, 2, 3):
                await stream.send(number)
            assert [await anext(stream) for _ in range(3)] == [1, 3, 6]
            reading = asyncio.create_task(anext(stream))
            while not stream._transaction.task.paused or engine._runtime.driver._called:
                await asyncio.sleep(0.001)
            scheduler.step = lambda step=scheduler.step: steps.append(1) or step()
            await asyncio.sleep(0.1)
            assert not steps
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
            assert stored(tmp_path) == (3, 6)

    asyncio.run(main())


def test_a_spilled_session_is_not_kept_alive_by_its_last_stream(engine):
    session = engine.session("a")
    with session.stream(counting) as stream:
        next(stream)
    session.suspend()
    history = weakref.ref(session._entry)
    gc.disable()
    try:
        del session, stream
        assert history() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("ahead", [-1, 1.5, True])
def test_a_bad_bound_is_refused(engine, ahead):
    with pytest.raises(InvalidInput, match="ahead must be"):
        engine.session().stream(counting, ahead=ahead)


@pytest.mark.parametrize("ahead", [0, 2])
def test_a_chat_takes_a_bound_too(tiny_model, ahead):
    with Engine(tiny_model) as engine:
        options = GREEDY | {"logit_bias": {70: 100}}
        stream = engine.session().stream("Hi", ahead=ahead, **options)
        pieces = [next(stream) for _ in range(4)]
        assert stream.stop(at=3).text == "".join(pieces[:3])


def test_a_model_that_runs_ahead_and_cannot_take_back_keeps_nothing_unread():
    def script(state):
        for number in range(9):
            state.log.append(number)
            yield number

    model = Scripted()
    model.run_ahead = 4
    with Engine(model) as engine:
        session = engine.session()
        stream = session.stream(script)
        next(stream)
        with pytest.raises(Conflict, match="WaitForReader"):
            stream.stop()
        assert session.turns == 0


def test_outputs_made_ahead_outlast_the_buffer_that_they_were_made_in(engine):
    def painting(state):
        canvas = np.zeros(1, np.float32)
        for _ in range(3):
            canvas += 1
            yield Commit({"frame": canvas, "sound": Audio(canvas, 8000)})

    outputs = engine.session().stream(painting, ahead=3)
    seen = [(each["frame"].item(), each["sound"].samples.item()) for each in outputs]
    assert seen == [(1, 1), (2, 2), (3, 3)]


def test_a_turn_can_look_for_input_without_waiting(engine):
    def polling(state):
        while (yield HasReader()):
            yield [(yield Receive(wait=False))]
        return "no reader"

    with engine.session().stream(polling) as stream:
        assert next(stream) == [None]
        stream.send(1)
        stream.send(2)
        assert [next(stream) for _ in range(3)] == [[1], [2], [None]]
    assert engine.session().send(polling) == "no reader"


class Summing(Scripted):
    run_ahead = 64  # That is its turn's way, and not its verbs'.

    @verb
    def total(self, state, start):
        state.carry.commit(start)
        return (yield from summing(state))


def test_a_verb_streams():
    with Engine(Summing()) as engine:
        session = engine.session()
        with session.total.stream(10, ahead=2) as stream:
            for number in (1, 2, 3):
                stream.send(number)
            assert [next(stream), next(stream)] == [11, 13]
            stream.stop(at=1)
        assert place(session) == (1, 11)
        assert session.total(start=5) == "ended"

    async def awaited():
        async with AsyncEngine(Summing()) as engine:
            session = await engine.session()
            async with session.total.stream(start=10) as stream:
                await stream.send(1)
                await stream.send(None)
                return [total async for total in stream], stream.reply, await session.total(0)

    assert asyncio.run(awaited()) == ([11], "ended", "ended")


class Cached(Scripted):
    store_cache = False

    def derived(self, state):
        return ["carry"]


def large(state):
    """Looks for its derived object only as it begins."""
    if state.carry.view() is None:
        state.carry.commit(np.full(10_000, len(state.log), np.uint8))
    while True:
        state.carry.commit((yield Call(list, state.carry.view() + 1)))
        state.log.append(0)
        yield Commit(int(state.carry.view()[0]))


@pytest.mark.parametrize(("model", "ahead"), [(Scripted, 0), (Scripted, 2), (Cached, 0)])
def test_streams_that_do_not_fit_together_take_turns(monkeypatch, model, ahead):
    monkeypatch.setattr(admission, "SLICE_SECONDS", 0)
    monkeypatch.setattr(transaction, "SLICE_PER_WAKE", 0)
    monkeypatch.setattr(admission, "READER_SECONDS", 60)
    seen = [[] for _ in range(8)]

    async def read(engine, outputs):
        async with await engine.session() as session:
            stream = session.stream(large, nbytes=30_000, ahead=ahead)
            while min(map(len, seen)) < 5 and len(outputs) < 100:
                outputs.append(await anext(stream))
            await stream.stop(at=len(outputs) - 1)
            assert (await session.view("carry"))[0] == session.turns == len(outputs) - 1

    async def main():
        async with AsyncEngine(model(), memory=70_000) as engine:
            await asyncio.gather(*(read(engine, outputs) for outputs in seen))
            assert engine._runtime.counters.wakes

    asyncio.run(main())
    assert all(outputs == list(range(1, len(outputs) + 1)) for outputs in seen)
    assert max(map(len, seen)) < 100


def test_others_wait_for_a_slow_reader_to_take_what_was_made_ahead(monkeypatch):
    monkeypatch.setattr(admission, "READER_SECONDS", 0.005)
    monkeypatch.setattr(admission, "SLICE_SECONDS", 60)

    async def play(engine):
        async with (await engine.session()).stream(large, nbytes=30_000, ahead=2) as stream:
            for number in (1, 2, 3):
                assert await anext(stream) == number
                await asyncio.sleep(0.03)

    async def main():
        async with AsyncEngine(Scripted(), memory=45_000) as engine:
            await asyncio.gather(*(play(engine) for _ in range(5)))

    asyncio.run(main())


def test_a_stream_that_no_one_reads_gives_way_at_its_commit(monkeypatch):
    monkeypatch.setattr(admission, "READER_SECONDS", 0)
    with Engine(Scripted(), memory=35_000) as engine:
        sessions = [engine.session() for _ in range(4)]
        streams = [session.stream(large, nbytes=20_000) for session in sessions]
        for turn in (1, 2, 3):
            assert [next(stream) for stream in streams] == [turn] * 4
        streams[0].stop()
        for stream, session in zip(streams, sessions, strict=True):
            stream.close()
            assert session.turns == 3
            session.delete()
        assert_empty(engine)
