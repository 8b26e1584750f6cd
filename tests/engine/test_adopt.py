import asyncio
import os

import pytest

from tenuto import AsyncEngine, Conflict, Engine, InvalidInput, NotFound, StoreError
from tenuto.store import Store
from tests.engine.support import GREEDY, Scripted, bits, cold


def add(name):
    """Too large to ride in a manifest."""
    return lambda state: state.log.append((name, os.urandom(4000)))


def names(session):
    return "".join(name for name, _ in session.view("log"))


def test_a_chat_goes_on_as_its_fork_would(tiny_model):
    with Engine(tiny_model) as engine:
        chat = engine.session("ada")
        chat.send("One", **GREEDY)
        with chat.fork() as trial:
            trial.send("Two", **GREEDY)
            chat.send("Never mind", **GREEDY)
            chat.adopt(trial)
            assert (chat.id, chat.turns, chat.messages) == ("ada", 2, trial.messages)
        assert bits(chat.send("Three", **GREEDY)) == cold(tiny_model, ["One", "Two", "Three"])[2]


@pytest.mark.parametrize("durability", ["turn", "suspend"])
@pytest.mark.parametrize("fork_id", [None, "trial"])
@pytest.mark.parametrize("place", ["memory", "store", "both"])
def test_the_history_outlives_the_fork_and_the_engine(tmp_path, durability, fork_id, place):
    with Engine(Scripted(), store=tmp_path, durability=durability) as engine:
        session = engine.session("main")
        session.send(add("a"))
        fork = session.fork(fork_id)
        for name in "xy":
            session.send(add(name))
        session.suspend()
        fork.send(add("b"))
        if place != "memory":
            fork.suspend()
        fork.send(add("c"))
        if place == "store":
            fork.suspend()
        session.adopt(fork)
        fork.delete()
        engine._runtime.storage.open().gc()
        assert names(session) == "abc"
    with Engine(Scripted(), store=tmp_path) as engine:
        session = engine.session("main", create=False)
        assert [names(session.fork(at=turn)) for turn in range(4)] == ["", "a", "ab", "abc"]


def test_what_cannot_be_adopted_changes_nothing(tiny_model, tmp_path, monkeypatch):
    with Engine(tiny_model, store=tmp_path) as engine, Engine(tiny_model) as elsewhere:
        chat = engine.session("ada")
        fork, gone = chat.fork(), chat.fork()
        fork.send("Hi", **GREEDY)
        gone.delete()
        for other, error in [
            ("ada", InvalidInput),
            (elsewhere.session(), InvalidInput),
            (engine.session(tenant="other"), Conflict),
            (engine.session(system="Be brief."), Conflict),
            (gone, NotFound),
        ]:
            with pytest.raises(error):
                chat.adopt(other)
        with chat.stream("Hi"), pytest.raises(Conflict, match="middle of a turn"):
            chat.adopt(fork)

        def fail(*arguments, **options):
            raise StoreError("injected")

        monkeypatch.setattr(Store, "writing", fail)
        with pytest.raises(StoreError):
            chat.adopt(fork)
        assert (chat.turns, chat.messages) == (0, [])


def test_adopt_is_awaited():
    async def main():
        async with AsyncEngine(Scripted()) as engine:
            session = await engine.session()
            fork = await session.fork()
            await fork.send(add("a"))
            await session.adopt(fork)
            await fork.send(add("b"))
            assert (session.turns, len(await session.view("log"))) == (1, 1)

    asyncio.run(main())
