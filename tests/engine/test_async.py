import asyncio
import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tenuto import AsyncEngine, Conflict, InvalidInput
from tenuto.store import Store
from tests.engine.support import GREEDY, PAGE, assert_empty, bits, cold, watched


def test_every_verb_is_awaited_and_gives_the_same_bits(tiny_model, tmp_path):
    expected = cold(tiny_model, ["One", "Two"])

    async def main():
        async with AsyncEngine(tiny_model, store=tmp_path / "store") as engine:
            chat = await engine.session("ada")
            assert bits(await chat.send("One", **GREEDY)) == expected[0]
            async with chat.stream("Two", **GREEDY) as stream:
                assert "".join([piece async for piece in stream]) == expected[1][0]
            await chat.rewind(1)
            await chat.save(tmp_path / "ada")
            await chat.suspend()
            loaded = await engine.load(tmp_path / "ada", "twin")
            async with await chat.fork() as fork:
                replies = await engine.send_all(
                    [(s, "Two") for s in (chat, loaded, fork)], **GREEDY
                )
            assert [bits(reply) for reply in replies] == [expected[1]] * 3
            await loaded.delete()
            assert [(each.id, each.turns) for each in await engine.sessions()] == [("ada", 2)]
            with pytest.raises(InvalidInput, match="top_p"):
                await chat.send("x", top_p=7)

    threads = threading.active_count()
    asyncio.run(main())
    assert threading.active_count() == threads


@pytest.mark.parametrize("steps", range(1, 13, 2))
def test_cancelling_at_any_step_rolls_back(tiny_model, steps):
    async def main():
        async with AsyncEngine(watched(tiny_model, step_tokens=16)) as engine:
            chat, decoder = await engine.session(), engine.model.decoder
            reached, cancelled = threading.Event(), threading.Event()

            def hold(segments):
                if len(decoder.batches) == steps:
                    reached.set()
                    cancelled.wait(10)

            decoder.before_step = hold
            call = asyncio.create_task(chat.send("Never mind.", **GREEDY))
            assert await asyncio.to_thread(reached.wait, 10)
            with pytest.raises(Conflict):
                await chat.send("A second turn")
            call.cancel()
            await asyncio.sleep(0)
            cancelled.set()
            with pytest.raises(asyncio.CancelledError):
                await call
            assert_empty(engine)
            return bits(await chat.send("Hi", **GREEDY))

    assert [asyncio.run(main())] == cold(tiny_model, ["Hi"])


def test_stop_keeps_what_was_read_and_close_keeps_nothing(tiny_model):
    async def main():
        async with AsyncEngine(tiny_model) as engine:
            chat = await engine.session()
            async with chat.stream("Hi", **GREEDY) as stream:
                await anext(stream)
            assert chat.turns == 0
            async with chat.stream("Hi", **GREEDY) as stream:
                piece = await anext(stream)
                assert (await stream.stop()).text == piece == chat.messages[-1]["content"]

    asyncio.run(main())


def test_the_engine_thread_survives_whatever_a_step_raises(tiny_model):
    class Abort(BaseException):
        pass

    async def main():
        async with AsyncEngine(watched(tiny_model)) as engine:
            chat = await engine.session()
            engine.model.decoder.fail_after(2, Abort)
            with pytest.raises(Abort):
                await chat.send("Never mind.", **GREEDY)
            engine.model.decoder.heal()
            return bits(await chat.send("Hi", **GREEDY))

    assert [asyncio.run(main())] == cold(tiny_model, ["Hi"])


def test_a_turn_that_begins_as_the_engine_closes_is_refused(tiny_model):
    async def main():
        engine = AsyncEngine(tiny_model)
        chat = await engine.session()
        await chat.suspend()
        transaction = chat._session._turn("Hi", GREEDY, streaming=False)
        await engine.close()
        with pytest.raises(Conflict, match="closed"):
            transaction.begin()

    asyncio.run(main())


@pytest.mark.parametrize("pieces", [0, 3])
@pytest.mark.parametrize("verb", ["stop", "close"])
def test_another_task_can_end_a_stream_that_is_being_read(tiny_model, verb, pieces):
    async def main():
        async with AsyncEngine(tiny_model) as engine:
            chat, heard = await engine.session(), []
            stream = chat.stream("Hi", max_tokens=4000, logit_bias={70: 100})

            async def read():
                async for piece in stream:
                    heard.append(piece)

            reader = asyncio.create_task(read())
            await asyncio.sleep(0)
            while len(heard) < pieces:
                await asyncio.sleep(0)
            await getattr(stream, verb)()
            await reader
            said = [message["content"] for message in chat.messages]
            assert said == (["Hi", "".join(heard)] if verb == "stop" else [])
            await chat.delete()
            assert_empty(engine)

    asyncio.run(main())


def test_calls_that_wait_for_a_turns_memory_do_not_keep_it_from_committing(tiny_model, tmp_path):
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        model, memory = watched(tiny_model), 12 * PAGE + 2500
        async with AsyncEngine(model, memory=memory, store=tmp_path) as engine:
            chat, go_on = await engine.session("ada"), threading.Event()
            model.decoder.before_step = lambda _: len(model.decoder.batches) < 2 or go_on.wait(10)
            turn = asyncio.create_task(chat.send("x" * 340, **GREEDY))
            while len(model.decoder.batches) < 2:
                await asyncio.sleep(0.001)
            creation = asyncio.create_task(engine.session(system="s" * 3000))
            await asyncio.sleep(0.05)
            assert not creation.done()
            go_on.set()
            await asyncio.gather(turn, creation)
            assert chat.turns == 1

    asyncio.run(main())


def test_a_cancelled_rewind_does_not_land_after_its_caller_has_moved_on(tiny_model):
    async def main():
        async with AsyncEngine(tiny_model) as engine:
            chat = await engine.session()
            await chat.send("Hi", **GREEDY)
            with chat._session._history.lock:  # As a slow spill would.
                rewind = asyncio.create_task(chat.rewind())
                await asyncio.sleep(0.01)
                rewind.cancel()
                await asyncio.sleep(0.01)
                assert not rewind.done()
            with pytest.raises(asyncio.CancelledError):
                await rewind
            assert chat.turns == 0

    asyncio.run(main())


def test_a_handle_can_be_copied(tiny_model):
    async def main():
        async with AsyncEngine(tiny_model) as engine:
            chat = await engine.session("ada")
            await copy.copy(chat).send("Hi", **GREEDY)
            assert chat.turns == 1

    asyncio.run(main())


@pytest.mark.parametrize("error", [Conflict, MemoryError])
def test_a_close_that_fails_leaves_the_next_to_finish(tiny_model, tmp_path, monkeypatch, error):
    def fail_once(history):
        time.sleep(0.1)  # For the other call to begin.
        monkeypatch.undo()
        raise error("injected")

    async def main():
        engine = AsyncEngine(tiny_model, store=tmp_path, durability="suspend")
        await engine.session("a")
        runtime = engine._engine._runtime
        monkeypatch.setattr(runtime.residency, "publish", fail_once)
        closes = [asyncio.ensure_future(engine.close()) for _ in range(2)]
        _, stuck = await asyncio.wait(closes, timeout=10)
        assert not stuck
        assert {type(each.exception()) for each in closes} == {error, type(None)}

    asyncio.run(main())
    assert Store(tmp_path).read("", "a")
