"""A stream keeps just what its reader had."""

import asyncio

import pytest
import torch

from tenuto import AsyncEngine, Conflict, Engine, InvalidInput
from tenuto.ops import Call
from tests.engine.support import GREEDY, Scripted, assert_empty


def heedless(state):
    for number in range(100):
        state.log.append((yield Call(list, number)))
        yield number


def heedful(state):
    for number in range(100):
        state.log.append((yield Call(list, number)))
        if not (yield number):
            return "stopped"


@pytest.mark.parametrize(
    ("script", "at", "kept", "reply"),
    [
        (heedful, None, 3, "stopped"),
        (heedful, 3, 3, "stopped"),
        (heedful, 1, 1, None),
        (heedful, 0, 0, None),
        (heedless, None, 3, None),
        (heedless, 2, 2, None),
    ],
)
def test_stop_keeps_what_was_read(script, at, kept, reply):
    with Engine(Scripted()) as engine, engine.session() as session:
        stream = session.stream(script)
        assert [next(stream) for _ in range(3)] == [0, 1, 2]
        assert stream.stop(at=at) == reply
        assert (list(session.view("log")), session.turns) == (list(range(kept)), min(kept, 1))

    async def main():
        async with AsyncEngine(Scripted()) as engine:
            session = await engine.session()
            stream = session.stream(script)
            assert [await anext(stream) for _ in range(3)] == [0, 1, 2]
            await asyncio.sleep(0.02)  # Time to run ahead, if it would.
            assert await stream.stop(at=at) == reply
            assert list(await session.view("log")) == list(range(kept))

    asyncio.run(main())


@pytest.mark.parametrize("at", [-1, 2, 1.0, True, "1"])
def test_a_bad_place_to_stop_is_refused_and_the_stream_goes_on(at):
    with Engine(Scripted()) as engine:
        stream = engine.session().stream(heedful)
        next(stream)
        with pytest.raises(InvalidInput, match="from 0 to 1"):
            stream.stop(at=at)
        assert list(stream) == list(range(1, 100))
        with pytest.raises(Conflict, match="has committed"):
            stream.stop(at=1)


def test_an_error_past_the_stop_is_cut_off_too():
    def script(state):
        for number in (2, 1, 0):
            state.log.append(number)
            yield 1 / number

    with Engine(Scripted()) as engine:
        session = engine.session()
        stream = session.stream(script, ahead=8)
        next(stream)
        assert (stream.stop(), session.view("log")) == (None, [2])


def test_a_chat_keeps_only_the_pieces_that_were_heard(tiny_model):
    options = GREEDY | {"logit_bias": {70: 100}}
    with Engine(tiny_model) as engine:
        chat = engine.session()
        stream = chat.stream("Hi", **options)
        pieces = [next(stream) for _ in range(6)]
        assert stream.stop(at=2).text == "".join(pieces[:2]) == chat.messages[-1]["content"]
        twin = engine.session()
        twin.send("Hi", **options | {"max_tokens": 2})
        assert chat.send("More", **GREEDY).logprobs == twin.send("More", **GREEDY).logprobs


def test_unread_outputs_count_against_the_budget():
    made = []

    def frames(state):
        while True:
            made.append((yield Call(list, None)))
            yield {"frame": torch.zeros(100_000, dtype=torch.uint8)}

    def busy(state):
        for _ in range(100):
            yield Call(list, None)

    model = Scripted()
    model.run_ahead = 64
    with Engine(model, memory=450_000) as engine:
        with engine.session() as session, session.stream(frames), engine.session() as other:
            other.send(busy)
            assert (len(made), engine.stats().resident_bytes) == (5, 400_000)
        assert_empty(engine)
