"""Whatever happened around a chat, its tokens and logprobs are those of a cold run."""

import os
import signal
from itertools import islice

import pytest

from tenuto import Engine
from tests.engine.support import GREEDY, SAMPLED, assert_empty, bits, cold, watched

TEXTS = ["Name a river in a country that you like. " * 2, "Another?", "Why that one?"]


@pytest.fixture(params=[GREEDY, SAMPLED], ids=["greedy", "sampled"])
def options(request):
    return request.param


@pytest.fixture(params=["tiny_model", "smollm"])
def model(request):
    return request.getfixturevalue(request.param)


def test_in_a_crowd_cached_forked_and_replayed(model, options):
    expected = cold(model, TEXTS, options)
    with Engine(watched(model, step_tokens=23)) as engine:
        chat, *others = [engine.session() for _ in range(5)]
        for turn, text in enumerate(TEXTS):
            crowd = [
                (other, text[: 9 * i + 1], {"max_tokens": 5}) for i, other in enumerate(others)
            ]
            assert bits(engine.send_all([*crowd, (chat, text)], **options)[-1]) == expected[turn]
        assert max(map(len, engine.model.decoder.batches)) > 2

        twin = chat.fork(at=1)
        chat.rewind(2)
        replies = engine.send_all([(chat, TEXTS[1]), (twin, TEXTS[1])], **options)
        assert [bits(reply) for reply in replies] == [expected[1]] * 2

        again = engine.session().send(TEXTS[0], **options)
        assert bits(again) == expected[0]
        assert again.usage.cached_tokens == again.usage.prompt_tokens - 1


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_after_a_failure_at_every_step(tiny_model, options, prefix_cache, error):
    expected = cold(tiny_model, TEXTS[:2], options)
    for steps in range(15):
        with Engine(watched(tiny_model, step_tokens=16), prefix_cache=prefix_cache) as engine:
            chat = engine.session()
            chat.send(TEXTS[0], **options)
            before = engine.stats().resident_bytes, chat.messages
            engine.model.decoder.fail_after(steps, error)
            with pytest.raises(error, match="injected"):
                chat.send("Another thing, which never arrives.", **options)
            engine.model.decoder.heal()
            assert (engine.stats().resident_bytes, chat.messages) == before
            assert bits(chat.send(TEXTS[1], **options)) == expected[1]
            chat.delete()
            assert_empty(engine)


def test_after_a_stream_is_closed_at_every_piece(model, options):
    expected = cold(model, TEXTS[:2], options)
    with Engine(model) as engine:
        chat = engine.session()
        chat.send(TEXTS[0], **options)
        before = engine.stats().resident_bytes
        for pieces in range(5):
            with chat.stream("Never mind.", **options) as stream:
                assert len(list(islice(stream, pieces))) == pieces
            assert (chat.turns, engine.stats().resident_bytes) == (1, before)
        with chat.stream(TEXTS[1], **options) as stream:
            assert "".join(stream) == stream.reply.text
        assert bits(stream.reply) == expected[1]


def test_ctrl_c_lands_between_steps_and_undoes_the_turn(tiny_model):
    with Engine(watched(tiny_model)) as engine:
        chat, decoder, finished = engine.session(), engine.model.decoder, []

        def interrupt(segments):
            os.kill(os.getpid(), signal.SIGINT)
            finished.append(True)

        decoder.before_step = interrupt
        with pytest.raises(KeyboardInterrupt):
            engine.send_all([(chat, "Hello")], **GREEDY)
        decoder.heal()
        assert (finished, chat.turns) == ([True], 0)
        assert_empty(engine)
        assert [bits(chat.send("Hello", **GREEDY))] == cold(tiny_model, ["Hello"])


def test_seeds_differ_and_no_seed_is_random(tiny_model):
    with Engine(tiny_model) as engine:
        seeds = [1, 2, -1, 2**80, None, None]
        replies = [engine.session().send("Hi", **SAMPLED | {"seed": seed}) for seed in seeds]
    assert len({tuple(reply.token_ids) for reply in replies}) == len(seeds)
