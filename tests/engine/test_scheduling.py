import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tenuto import Engine, OverBudget
from tests.engine.support import GREEDY, PAGE, assert_empty, bits, cold, watched
from tests.families.checkpoints import tiny_general

LONG = GREEDY | {"max_tokens": 400}


def test_decodes_go_first_and_a_long_prompt_fills_the_rest_of_each_step(tiny_model):
    with Engine(watched(tiny_model, step_tokens=50)) as engine:
        with engine.session().stream("Hi", **LONG) as stream:
            next(stream)
            batches = engine.model.decoder.batches
            batches.clear()
            engine.session().send("x" * 300, **GREEDY)
        assert batches[:6] == [[1, 49]] * 6


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_eight_long_replies_finish_in_a_pool_that_holds_two(tiny_model, prefix_cache):
    texts = [f"{i} is my number" for i in range(8)]
    with Engine(watched(tiny_model), memory=29 * PAGE, prefix_cache=prefix_cache) as engine:
        engine.model.decoder.before_step = lambda segments: engine._runtime.pool.audit()
        replies = engine.send_all([(engine.session(), text) for text in texts], **LONG)
        assert [bits(r) for r in replies] == [cold(tiny_model, [t], LONG)[0] for t in texts]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("step_tokens", [7, 256])
def test_a_preempted_turn_does_not_take_its_pages_back_from_the_cache(tiny_model, step_tokens):
    """With estimates that are too low, all are admitted at once."""
    model = copy.copy(tiny_model)
    model.step_tokens, model.turn_bytes = step_tokens, lambda request: 1
    prompts = [[token] * length for token, length in enumerate((130, 50, 100, 130, 50), 10)]

    def replies(memory):
        with Engine(model, memory=memory) as engine:
            turns = [(engine.session(raw=True), prompt) for prompt in prompts]
            found = engine.send_all(turns, **GREEDY | {"max_tokens": 50})
            return list(map(bits, found)), engine.stats().preemptions > 0

    assert replies(15 * PAGE // 2) == (replies(100 * PAGE)[0], True)


def test_preempting_a_hybrid_allocates_nothing(tmp_path, monkeypatch):
    options = GREEDY | {"logit_bias": {70: 100}}
    with Engine(tiny_general(tmp_path, "lfm2")) as engine:
        chat, runtime = engine.session(), engine._runtime
        chat.send("Hi", **options)
        expected = chat.fork().send("More", **options)
        with chat.stream("More", ahead=1, **options) as stream:
            next(stream)
            with monkeypatch.context() as full:
                full.setattr(runtime.pool.budget, "charge", lambda *_: pytest.fail("it allocated"))
                assert [chat._entry.task.preempt() for _ in range(3)] == [True, True, False]
            list(stream)
        assert stream.reply.logprobs == pytest.approx(expected.logprobs, abs=2e-4)
        chat.suspend()
        assert chat.send("Again", **options).usage.cached_tokens > 50


def test_a_preempted_stream_says_nothing_twice(tiny_model):
    with Engine(tiny_model, memory=16 * PAGE) as engine:
        chat = engine.session()
        chat.send("y" * 100, **GREEDY)
        with chat.stream("Go on", **GREEDY | {"max_tokens": 250}) as stream:
            first = next(stream)
            engine.session().send("z" * 450, **GREEDY)
            assert engine.stats().preemptions >= 2  # Its own rows, then those it inherited.
            text = first + "".join(stream)
        with Engine(tiny_model) as roomy:
            twin = roomy.session()
            twin.send("y" * 100, **GREEDY)
            expected = twin.send("Go on", **GREEDY | {"max_tokens": 250})
        assert (text, bits(stream.reply)) == (expected.text, bits(expected))


def test_a_turn_larger_than_the_budget_is_refused_before_any_work(tiny_model):
    with Engine(watched(tiny_model), memory=10 * PAGE) as engine:
        big, small = engine.session(), engine.session()
        turns = [(big, "x" * 1000), (small, "Hi")]
        error, reply = engine.send_all(turns, return_exceptions=True, **GREEDY)
        assert isinstance(error, OverBudget)
        assert "256.0 KiB" in str(error) and "80.0 KiB" in str(error)
        assert (big.turns, small.turns) == (0, 1)
        assert engine.stats().computed == reply.usage.prompt_tokens + 11


def test_a_reply_that_outgrows_the_budget_fails_and_leaves_the_session(tiny_model):
    with Engine(tiny_model, memory=5 * PAGE) as engine:
        chat = engine.session()
        chat.send("Hi", **GREEDY)
        with pytest.raises(OverBudget):
            chat.send("More", **LONG)
        assert bits(chat.send("Less", **GREEDY)) == cold(tiny_model, ["Hi", "Less"])[1]


def test_idle_sessions_make_way_least_recently_used_first(tiny_model):
    with Engine(tiny_model, memory=14 * PAGE, prefix_cache=False) as engine:
        chats = [engine.session(name) for name in "abcd"]
        for chat in chats:
            chat.send(chat.id * 80, **GREEDY)
        assert [chat.resident for chat in chats] == [False, True, True, True]
        reply = chats[0].send("More", **GREEDY)
        assert reply.usage.cached_tokens > 80
        assert bits(reply) == cold(tiny_model, ["a" * 80, "More"])[1]
        assert chats[3].resident and not chats[1].resident


def test_one_failure_fails_no_other_turn_in_its_batch(tiny_model):
    with Engine(watched(tiny_model), prefix_cache=False) as engine:

        def refuse_long_prompts(segments):
            if any(len(segment.tokens) > 100 for segment in segments):
                raise RuntimeError("injected")

        engine.model.decoder.before_step = refuse_long_prompts
        chats = [engine.session() for _ in range(3)]
        with pytest.raises(RuntimeError, match="injected"):
            engine.send_all(zip(chats, ["a", "b" * 100, "c"], strict=True), **GREEDY)
        assert [chat.turns for chat in chats] == [1, 0, 1]
        assert chats[2].messages[-1]["content"] == cold(tiny_model, ["c"])[0][0]


def test_an_unread_stream_pauses_and_holds_no_one_up(tiny_model):
    with Engine(tiny_model) as engine:
        slow = engine.session()
        with slow.stream("Hi", **LONG | {"max_tokens": 3000}):
            engine.session().send("Hello", **LONG)
            assert engine.stats().computed < 400 + 4 * tiny_model.run_ahead + 50
        assert slow.turns == 0


def test_a_stream_read_to_its_last_piece_but_not_its_end_holds_no_one_up(tiny_model):
    options = GREEDY | {"logit_bias": {70: 100}}
    with Engine(tiny_model, memory=12 * PAGE) as engine:
        with engine.session().stream("y" * 200, **options) as stream:
            text = "".join(next(stream) for _ in range(12))
            engine.session().send("z" * 250, **GREEDY)
            assert list(stream) == []
        assert stream.reply.text == text


def test_threads_that_chat_fork_and_hang_up_under_a_small_budget(tiny_model):
    def live(seed):
        rng, chat, texts = random.Random(seed), engine.session(f"user {seed}"), []
        for _ in range(10):
            text = rng.choice("ab") * rng.randrange(1, 30)
            match rng.randrange(5):
                case 0:
                    with chat.stream(text, **GREEDY) as stream:
                        next(stream, None)
                    texts += [text] * (chat.turns - len(texts))
                case 1 if texts:
                    chat.rewind()
                    texts.pop()
                case 2:
                    with chat.fork() as trial:
                        trial.send(text, **GREEDY)
                case _ if len(texts) < 5:
                    chat.send(text, **GREEDY)
                    texts.append(text)
        reply = chat.send("End", **GREEDY)
        chat.delete()
        return [*texts, "End"], bits(reply)

    with Engine(tiny_model, memory=30 * PAGE) as engine, ThreadPoolExecutor(12) as pool:
        results = list(pool.map(live, range(36)))
        assert engine.stats().spills
        assert_empty(engine)
    for texts, reply in results:
        assert reply == cold(tiny_model, texts)[-1]


def test_the_queue_moves_on_when_a_turn_that_waited_for_memory_is_dropped(tiny_model):
    options = GREEDY | {"max_tokens": 700, "logit_bias": {70: 100}}
    with Engine(tiny_model, memory=24 * PAGE, prefix_cache=False) as engine:
        older, younger = (engine.session().stream(text, **options) for text in "ab")
        while not engine._runtime.scheduler.room.blocked:
            next(older)
            if younger._transaction.task.outbox.unread:
                next(younger)
        del older, younger
        assert [bits(engine.session().send("Hi", **GREEDY))] == cold(tiny_model, ["Hi"])


def test_turns_that_end_together_in_a_full_pool_both_commit(tiny_model):
    texts = ["a" * 30, "b" * 30]
    with Engine(tiny_model, memory=4 * PAGE + 400, prefix_cache=False) as engine:
        chats = [engine.session(), engine.session()]
        engine.send_all(zip(chats, texts, strict=True), **GREEDY)
        for chat, text in zip(chats, texts, strict=True):
            assert bits(chat.send("More", **GREEDY)) == cold(tiny_model, [text, "More"])[1]


def test_waking_finds_room_for_pages_that_a_spilled_fork_had_shared(tiny_model):
    with Engine(tiny_model, memory=15 * PAGE, prefix_cache=False) as engine:
        chat = engine.session()
        chat.send("x" * 150, **GREEDY)
        twin = chat.fork()
        chat.send("y" * 50, **GREEDY)
        chat.suspend()
        with engine.session().stream("z" * 220, **GREEDY) as unread:
            next(unread)
            reply = chat.send("More", **GREEDY)
        assert not twin.resident
        assert bits(reply) == cold(tiny_model, ["x" * 150, "y" * 50, "More"])[2]


def test_an_unread_stream_gives_its_memory_to_a_call_outside_any_turn(tiny_model):
    with Engine(tiny_model, memory=10 * PAGE) as engine:
        chat = engine.session()
        chat.send("x" * 150, **GREEDY)
        chat.send("More", **GREEDY)
        with engine.session().stream("z" * 250, **GREEDY) as unread:
            next(unread)
            chat.rewind()
            list(unread)
        assert [bits(unread.reply)] == cold(tiny_model, ["z" * 250])
        assert chat.turns == 1


def test_a_spill_does_not_list_every_idle_session(tiny_model, monkeypatch):
    with Engine(tiny_model, memory=6 * PAGE) as engine, monkeypatch.context() as patch:
        oldest = engine.session()
        oldest.send("x" * 120, **GREEDY)
        chats = [engine.session() for _ in range(200)]
        patch.setattr(engine._runtime.residency, "sessions", pytest.fail)
        chats[0].send("y" * 50, **GREEDY)
        assert not oldest.resident
