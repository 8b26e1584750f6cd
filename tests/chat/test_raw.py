"""Sessions of token ids, scores, and turns that only add or go on."""

import numpy as np
import pytest
import torch

from tenuto import Conflict, ContextOverflow, Engine, InvalidInput
from tenuto.api import load_model
from tests.engine.support import GREEDY, PAGE, SAMPLED, assert_empty, bits
from tests.families.checkpoints import tiny_general, transformers_model
from tests.tiny_models import tiny_checkpoint

PROMPT = list(range(40, 110))


@pytest.fixture
def engine(tiny_model):
    with Engine(tiny_model) as engine:
        yield engine


def test_two_raw_turns_of_8_tokens_equal_one_of_16(engine):
    whole, halves = engine.session(raw=True), engine.session(raw=True)
    one = whole.send(PROMPT, **SAMPLED | {"max_tokens": 16})
    read = halves.send(np.array(PROMPT), max_tokens=0)
    assert (read.token_ids, halves.token_ids) == ([], PROMPT)
    first, second = (halves.send([], **SAMPLED | {"max_tokens": 8}) for _ in range(2))
    assert first.logprobs + second.logprobs == one.logprobs
    assert first.text + second.text == one.text
    assert halves.token_ids == whole.token_ids == PROMPT + one.token_ids
    assert second.usage.cached_tokens == second.usage.prompt_tokens - 1


def test_a_raw_session_takes_text_and_outlives_its_engine(tiny_model, tmp_path):
    with Engine(tiny_model, store=tmp_path) as engine:
        raw = engine.session("raw", raw=True)
        reply = raw.send("<|im_start|>" + "ab" * 200, **GREEDY)
        assert raw.token_ids[0] == 1 and raw.token_ids[401:] == reply.token_ids
        expected = bits(raw.fork().send("c", **SAMPLED))
    with Engine(tiny_model, store=tmp_path) as engine:
        assert bits(engine.session("raw").send("c", **SAMPLED)) == expected


@pytest.mark.parametrize(
    ("raw", "call", "refusal"),
    [
        (True, lambda s: s.send([1, 259]), "from 0 to 258"),
        (True, lambda s: s.send([1, -1]), "from 0 to 258"),
        (True, lambda s: s.send([1, 2.0]), "has 2.0"),
        (True, lambda s: s.send([]), "nothing to go on"),
        (True, lambda s: s.score(["a"]), "nothing to follow"),
        (True, lambda s: s.send([5] * 4097, max_tokens=0), "4097 tokens"),
        (True, lambda s: s.send(messages=[{"role": "user", "content": "a"}]), "no messages"),
        (True, lambda s: s.append([{"role": "user", "content": "a"}]), "no messages"),
        (False, lambda s: s.send([1, 2]), "raw=True"),
        (False, lambda s: s.send("a", max_tokens=0), "append"),
        (False, lambda s: s.send("a", continue_final_message=True), "assistant"),
        (False, lambda s: s.send("a", min_tokens=3, max_tokens=2), "min_tokens"),
        (False, lambda s: s.send("a", stop_token_ids=[259]), "stop_token_ids"),
        (False, lambda s: s.score("Paris"), "list"),
        (False, lambda s: s.append(np.arange(2)), "list"),
        (False, lambda s: s.append([{"role": "user", "content": "a" * 5000}]), "context"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(engine, raw, call, refusal):
    session = engine.session(raw=raw)
    with pytest.raises((InvalidInput, ContextOverflow), match=refusal):
        call(session)
    assert session.turns == 0


@pytest.mark.parametrize("settings", [{"raw": True}, {}, {"window": 64}])
def test_scores_have_the_bits_of_the_same_tokens_when_sampled(engine, settings):
    session, question = engine.session(**settings), [{"role": "user", "content": "Why?"}]
    session.send("x" * 100, **GREEDY)
    if "raw" not in settings:
        session.append(question)
    turns, before = session.turns, session.token_ids
    replies = [
        session.fork().send(**SAMPLED | {"seed": count, "max_tokens": count}) for count in (300, 1)
    ]
    *found, nothing = session.score([*(reply.token_ids for reply in replies), ""])
    assert found == [(reply.token_ids, reply.logprobs, ()) for reply in replies]
    assert nothing == ([], [], ())
    assert (session.turns, session.token_ids) == (turns, before)
    session.delete()
    assert_empty(engine)


def test_a_score_fits_wherever_sampling_its_tokens_does(tiny_model):
    """Neither has room to copy the session's last page, so both must let the session go."""
    with Engine(tiny_model, memory=7 * PAGE // 2, prefix_cache=False) as engine:
        raw = engine.session(raw=True)
        raw.send(PROMPT, max_tokens=0)
        reply = raw.send([], **SAMPLED | {"max_tokens": 5})
        raw.rewind()
        assert raw.score([reply.token_ids]) == [(reply.token_ids, reply.logprobs, ())]
        assert (raw.turns, raw.token_ids) == (1, PROMPT)


@pytest.mark.parametrize("kind", ["gemma3", "lfm2", "openai-gpt"])
def test_scores_match_transformers(kind, tmp_path):
    make = tiny_checkpoint if kind == "gemma3" else tiny_general
    folder = make(tmp_path, kind, dtype=torch.float32)
    reference = transformers_model(folder)
    with Engine(load_model(folder, kv_dtype="float32")) as engine:
        raw = engine.session(raw=True)
        raw.send(PROMPT, max_tokens=0)
        for scores in raw.score(["Paris." * 25, [5, 6]]):
            logits = reference(torch.tensor([PROMPT + scores.token_ids])).logits[0]
            rows = logits[len(PROMPT) - 1 : -1].log_softmax(-1)
            expected = rows[range(len(rows)), scores.token_ids].tolist()
            assert scores.logprobs == pytest.approx(expected, abs=1e-3)


def test_appended_messages_are_answered_as_if_they_had_been_sent(engine):
    messages = [{"role": role, "content": role * 9} for role in ("user", "assistant", "user")]
    chat = engine.session()
    assert chat.append(messages).completion_tokens == 0
    assert (chat.messages, chat.turns) == (messages, 1)
    reply = chat.send(**GREEDY)
    assert reply.usage.cached_tokens > 150
    assert bits(reply) == bits(engine.session().send(messages=messages, **GREEDY))


def test_a_final_message_is_continued_in_place(engine):
    letters = {"logit_bias": dict.fromkeys(engine.model.tokenizer.encode("abcdefg"), 100)}
    whole, chat = engine.session().send("Hi", **GREEDY, **letters), engine.session()
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": whole.text[:4]}]
    options = GREEDY | letters | {"max_tokens": 4, "continue_final_message": True}
    second, third = chat.send(messages=begun, **options), chat.send(**options)
    assert second.logprobs + third.logprobs == whole.logprobs[4:]
    assert chat.messages == [begun[0], {"role": "assistant", "content": whole.text}]


def test_a_format_holds_for_the_whole_of_a_continued_message(engine):
    schema = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 3, "maxItems": 3}
    options = {
        "seed": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }
    whole, chat = engine.session().send("Hi", **options), engine.session()
    assert chat.send("Hi", max_tokens=12, **options).finish_reason == "length"
    for _ in range(2):  # The second has nothing left to add.
        assert chat.send(continue_final_message=True, **options).finish_reason == "stop"
        assert chat.messages[-1]["content"] == whole.text
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": '["east'}]
    with pytest.raises(InvalidInput, match="cannot begin"):
        chat.send(messages=begun, continue_final_message=True, **options)


def test_arguments_come_by_name_and_in_any_plain_collection(engine):
    chat, raw = engine.session(), engine.session(raw=True)
    chat.append(messages=[{"role": "user", "content": "Hi"}])
    assert chat.score(candidates=[range(5, 8)]) == chat.score([[5, 6, 7]])
    raw.send(range(5, 8), stop_token_ids={9, 10}, logit_bias={9: 100})
    assert raw.token_ids == [5, 6, 7, 9]


def test_stop_tokens_end_a_reply_but_not_before_min_tokens(engine):
    a, b = engine.model.tokenizer.encode("ab")
    options = {"logit_bias": {a: 100, b: 50}, "temperature": 0, "max_tokens": 9}
    reply = engine.session().send("Hi", stop_token_ids=[a], min_tokens=3, **options)
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("bbb", [b, b, b, a], "stop")
    assert engine.session().send("Hi", stop="a", min_tokens=3, **options).text == "aaa"


def test_a_key_whose_reply_has_gone_does_not_run_again(engine):
    chat = engine.session()
    for number in range(34):
        chat.send("a", max_tokens=1, idempotency_key=str(number))
    with pytest.raises(Conflict, match="has run"):
        chat.send("a", max_tokens=1, idempotency_key="1")
    assert chat.turns == 34
