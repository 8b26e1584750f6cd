"""Drafts save steps, and change no bit of any reply."""

import copy

import pytest

from tenuto import Engine, InvalidInput
from tenuto.api import load_model
from tenuto.models.text.drafts import Drafter
from tests.engine.support import GREEDY, PAGE, SAMPLED, assert_empty, watched
from tests.families.kinds import LETTERS
from tests.kernels.extended import tiny_extended

LONG = {"max_tokens": 90, **LETTERS}
WORDS = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 9, "maxItems": 9}
CASES = {
    "greedy": GREEDY | LONG,
    "sampled": SAMPLED | LONG | {"top_logprobs": 2},
    "penalised": SAMPLED | LONG | {"frequency_penalty": 0.3, "repetition_penalty": 1.2},
    "stop string": SAMPLED | LONG | {"stop": "a", "min_tokens": 40},
    "stop token": SAMPLED | LONG | {"stop_token_ids": list(range(67, 72)), "min_tokens": 40},
    "grammar": {
        "seed": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": WORDS}},
    },
}


def plain(model):
    model = copy.copy(model)
    model.speculates = False
    return model


def converse(model, options, predictions=("", ""), memory="64MiB", **settings):
    """The pieces and replies of two turns, and how many steps they took."""
    with Engine(model, memory=memory) as engine:
        chat, said = engine.session(**settings), []
        for text, prediction in zip(("Go on. " * 5, "More."), predictions, strict=True):
            with chat.stream(text, prediction=prediction, **options) as stream:
                pieces, reply = list(stream), stream.reply
            said.append((pieces, reply.token_ids, reply.logprobs, reply.top_logprobs))
        chat.delete()
        assert_empty(engine)
        return said, engine.stats().steps


def with_mistakes(pieces):
    text = "".join(pieces)
    return text[:9] + "!" + text[10:27] + "?!" + text[27:]


def assert_same_in_fewer_steps(model, options, **settings):
    expected, slow = converse(plain(model), options, **settings)
    predictions = [with_mistakes(pieces) for pieces, *_ in expected]
    said, fast = converse(model, options, predictions, **settings)
    assert said == expected == converse(model, options, **settings)[0]
    assert fast < 0.75 * slow


@pytest.mark.parametrize("case", CASES)
def test_a_reply_has_the_same_bits_and_pieces(tiny_model, case):
    assert_same_in_fewer_steps(tiny_model, CASES[case])


@pytest.mark.parametrize("settings", [{"raw": True}, {"window": 64}, {"memory": 12 * PAGE}])
def test_in_any_kind_of_session(tiny_model, settings):
    assert_same_in_fewer_steps(tiny_model, CASES["sampled"], **settings)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_with_recurrent_state_and_sliding_layers(family, tmp_path):
    assert_same_in_fewer_steps(
        load_model(tiny_extended(tmp_path, family), device="cpu"), CASES["sampled"]
    )


def test_wrong_drafts_are_in_no_session_and_no_prefix(tiny_model):
    options = SAMPLED | LONG
    with Engine(tiny_model) as engine:
        raw = engine.session(raw=True)
        text = raw.fork().send("Go", cache_salt="apart", **options).text
        reply = raw.send("Go", prediction=text[:20] + "!" * 9, **options)
        assert raw.token_ids[2:] == reply.token_ids
        other = engine.session(raw=True).send("Go" + text[:20] + "!" * 9, **GREEDY)
    assert other.usage.cached_tokens == 22


def test_drafts_stop_when_they_are_wrong(tiny_model):
    """Every pair of letters is in the prompt, so there is always a match."""
    letters, model = "abcdefghijklmnopqrstuvwxyz", watched(tiny_model)
    model.speculates = True
    with Engine(model) as engine:
        pairs = "".join(first + second for first in letters for second in letters)
        engine.session().send(pairs, **SAMPLED | LONG | {"temperature": 100, "max_tokens": 300})
    assert sum(map(sum, model.decoder.batches[-250:])) < 1.1 * 250


def test_a_fuller_batch_takes_shorter_drafts():
    tokens = [*range(40), 99, *range(20)]
    lengths = [len(Drafter(tokens).draft(tokens, 19, batch)) for batch in (1, 8, 32)]
    assert lengths[0] > lengths[1] > lengths[2] == 0
    assert 0 < len(Drafter(tokens, has_experts=True).draft(tokens, 19, 1)) < lengths[0]
    assert Drafter(tokens).draft(tokens, 3, 1) == [20, 21, 22]
    assert Drafter([1, 2, 3, 4, 5, -7, 1, 2, 3, 4]).draft([0] * 10, 5, 1) == [5]


def test_a_bad_prediction_or_switch_is_refused(tiny_model, tiny_folder):
    with Engine(tiny_model) as engine, pytest.raises(InvalidInput, match="prediction"):
        engine.session().send("Hi", prediction={"type": "file"})
    with pytest.raises(InvalidInput, match="speculate"):
        Engine(tiny_folder, speculate="no")


def test_a_guess_that_the_grammar_cannot_follow_fails_no_reply(tiny_model):
    """llguidance gives up on the second kind of reply, but only once it is inside one."""
    choices = [{"properties": {f"{i}": {"type": "null"}}, "type": "object"} for i in range(2100)]
    schema = {"anyOf": [{"enum": ["north"]}, {"type": "array", "items": {"anyOf": choices}}]}
    schema = {"type": "array", "items": schema, "minItems": 1, "maxItems": 1}
    options = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    with Engine(tiny_model) as engine:
        quote, bracket = (tiny_model.tokenizer.encode(each)[0] for each in '"[')
        options |= {"temperature": 0, "logit_bias": {quote: 100, bracket: 50}}
        reply = engine.session().send("Go", prediction='[[{"1":null}]]', **options)
    assert reply.text == '["north"]'
