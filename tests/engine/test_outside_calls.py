"""In a budget that holds one session, a turn that fits is not refused for another thread's call."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from tenuto import Engine, OverBudget
from tests.engine.support import GREEDY, PAGE, Scripted, assert_empty, bits, cold

LONG = "x" * 200
"""Seven pages of the ten."""


@contextmanager
def held_up(call, owner, name):
    """Run `call` in a thread, which stops after its first use of a method until it is released."""
    method, reached, released = getattr(owner, name), threading.Event(), threading.Event()

    def stopping(*arguments):
        result = method(*arguments)
        if not reached.is_set():
            reached.set()
            assert released.wait(30)
        return result

    with patch.object(owner, name, stopping), ThreadPoolExecutor(2) as threads:
        running = threads.submit(call)
        assert reached.wait(30)

        def outcome_of(other):
            """It has time to fail before the call goes on."""
            wait([turn := threads.submit(other)], 0.15)
            released.set()
            return turn.result(30)

        yield outcome_of
        running.result(30)


@pytest.mark.parametrize("verb", ["fork", "adopt", "view", "rewind", "load", "load midway"])
def test_a_turn_waits_for_a_call_that_holds_its_room(tiny_model, tmp_path, verb):
    with Engine(tiny_model, memory=10 * PAGE, prefix_cache=False) as engine:
        chat, other, runtime = engine.session(), engine.session(), engine._runtime
        chat.send(LONG, **GREEDY)
        chat.send("More", **GREEDY)
        twin, path = chat.fork(), tmp_path / "chat"
        chat.save(path)
        if verb not in ("fork", "adopt", "view"):
            chat.suspend()
            twin.suspend()
        held = {
            "fork": (chat.fork, runtime.residency, "_to_keep"),
            "adopt": (lambda: twin.adopt(chat), type(twin), "_replace"),
            "view": (lambda: chat.messages, runtime.residency, "load_object"),
            "rewind": (chat.rewind, runtime.residency, "load"),
            "load": (lambda: engine.load(path), runtime.residency.loader, "register_chunks"),
            "load midway": (lambda: engine.load(path), runtime.residency.loader, "load"),
        }
        with held_up(*held[verb]) as outcome_of:
            reply = outcome_of(lambda: other.send("y" * 200, **GREEDY))
        assert [bits(reply)] == cold(tiny_model, ["y" * 200])


def add(nbytes):
    return lambda state: state.log.append(bytes(nbytes))


@pytest.mark.parametrize("allocator", ["turn", "rewind"])
def test_so_does_whatever_else_allocates(allocator):
    with Engine(Scripted(), memory=10_000) as engine:
        first, second = engine.session(), engine.session()
        if allocator == "rewind":
            second.send(add(7000))
            second.send(add(1))
            second.suspend()
        first.send(add(7000))
        with held_up(first.fork, engine._runtime.residency, "_to_keep") as outcome_of:
            outcome_of(second.rewind if allocator == "rewind" else lambda: second.send(add(7000)))
        assert second.view("log") == [bytes(7000)]


def test_a_rewind_takes_no_room_until_it_can_have_it_all(tiny_model):
    with Engine(tiny_model, memory=10 * PAGE, prefix_cache=False) as engine:
        chat, other, texts = engine.session(), engine.session(), [LONG, "More"]
        for text in texts:
            chat.send(text, **GREEDY)
        chat.suspend()
        options = GREEDY | {"max_tokens": 200}
        with held_up(
            lambda: other.send("y" * 70, **options), tiny_model.decoder, "step"
        ) as outcome_of:
            outcome_of(chat.rewind)
        assert (other.turns, chat.turns) == (1, 1)
        for each in (chat, other):
            each.delete()
        assert_empty(engine)


def test_a_turn_that_cannot_fit_is_refused_however_many_calls_there_are():
    def fork_until_refused():
        while not refused.is_set():
            idle.fork().delete()

    with Engine(Scripted(), memory=10_000) as engine, ThreadPoolExecutor(2) as threads:
        session, idle, refused = engine.session(), engine.session(), threading.Event()
        session.send(add(7000))
        forking = [threads.submit(fork_until_refused) for _ in range(2)]
        try:
            with pytest.raises(OverBudget):
                session.send(add(7000))
        finally:
            refused.set()
        assert [each.result() for each in forking] == [None, None]
