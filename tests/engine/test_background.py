"""Slow work runs beside the steps, on threads that end with their engine."""

import asyncio
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from tenuto import AsyncEngine, Conflict, Engine
from tenuto.ops import BackgroundJob, Call
from tenuto.store import Store
from tests.engine.support import GREEDY, PAGE, Scripted


def quick(state):
    return (yield Call(list, "done"))


def grow(state):
    yield Call(list, None)
    state.log.append(os.urandom(40_000))


@contextmanager
def stalled_store():
    """Gives an event that is set once a write of a session is waiting."""
    waiting, released, writing = threading.Event(), threading.Event(), Store.writing

    def stall(*arguments, **options):
        waiting.set()
        assert released.wait(30)
        return writing(*arguments, **options)

    with patch.object(Store, "writing", stall):
        try:
            yield waiting
        finally:
            released.set()


def test_other_turns_run_during_a_job():
    other_ran = threading.Event()

    def waits(state):
        return (yield BackgroundJob(lambda: other_ran.wait(10)))

    def runs(state):
        yield from quick(state)
        other_ran.set()

    with Engine(Scripted()) as engine:
        assert engine.send_all([(engine.session(), waits), (engine.session(), runs)])[0]


def test_the_error_of_a_job_is_raised_at_its_yield():
    def script(state):
        with pytest.raises(ZeroDivisionError):
            yield BackgroundJob(lambda: 1 / 0)
        return "went on"

    with Engine(Scripted()) as engine:
        assert engine.session().send(script) == "went on"


def test_a_turn_that_outruns_the_spills_waits_outside_the_step():
    with Engine(Scripted(), memory=100_000) as engine, ThreadPoolExecutor(1) as pool:
        idle, needy = [engine.session(), engine.session()], engine.session()
        for session in idle:
            session.send(grow)
        with stalled_store() as waiting:
            growing = pool.submit(needy.send, grow)
            assert waiting.wait(10)
            assert engine.session().send(quick) == "done"
            assert not growing.done()
        growing.result(10)
        assert not idle[0].resident and needy.turns == 1


def test_no_step_touches_the_store(tiny_model, tmp_path):
    with Engine(tiny_model, memory=14 * PAGE, store=tmp_path, durability="suspend") as engine:
        driver, uses, real_open = engine._runtime.driver, [], os.open

        def watched_open(*arguments, **options):
            uses.append(driver.is_stepping)
            return real_open(*arguments, **options)

        chats = [engine.session(name) for name in "abcdef"]
        with patch.object(os, "open", watched_open):
            for _ in range(2):
                engine.send_all([(chat, chat.id * 60) for chat in chats], **GREEDY)
        assert engine.stats().spills and engine.stats().wakes
        assert uses and not any(uses)


def test_a_stalled_store_holds_up_no_session_that_needs_none(tmp_path):
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        async with AsyncEngine(Scripted(), store=tmp_path) as engine:
            with stalled_store() as waiting:
                opening = asyncio.gather(*(engine.session(str(number)) for number in range(40)))
                async with asyncio.timeout(10):
                    assert await asyncio.to_thread(waiting.wait, 10)
                    async with await engine.session() as temporary:
                        assert await temporary.send(quick) == "done"
                assert not opening.done()
            assert len(await opening) == 40

    asyncio.run(main())


def test_engines_that_are_dropped_leave_no_threads(tmp_path):
    async def use():
        engine = AsyncEngine(Scripted(), store=tmp_path)
        await (await engine.session("a")).send(grow)

    before = set(threading.enumerate())
    for _ in range(5):
        asyncio.run(use())
    deadline = time.monotonic() + 5
    while (left := set(threading.enumerate()) - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    assert not left


def test_an_engine_that_a_forked_child_inherits_raises():
    async def open_session():
        engine = AsyncEngine(Scripted())
        session = await engine.session()
        await session.send(grow)
        return engine, session

    engine, session = asyncio.run(open_session())
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(10)
            for call in (lambda: session.send(quick), session.fork, engine.session, engine.stats):
                with pytest.raises(Conflict, match="parent process"):
                    asyncio.run(call())
            asyncio.run(engine.close())
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert asyncio.run(session.send(quick)) == "done"
    asyncio.run(engine.close())
