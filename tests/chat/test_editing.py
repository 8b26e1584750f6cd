"""A chat's messages, as its caller replaces them or keeps the oldest out of a prompt."""

import pytest

from tenuto import Conflict, ContextOverflow, Engine, InvalidInput
from tenuto.api import load_model
from tests.engine.support import GREEDY
from tests.tiny_models import tiny_checkpoint

SYSTEM = {"role": "system", "content": "Be brief."}


def test_an_edit_is_a_turn_that_needs_the_true_ending(tiny_model, tmp_path):
    with Engine(tiny_model, store=tmp_path) as engine:
        chat = engine.session("ada")
        chat.send("Hi", label="first", **GREEDY)
        question, answer = chat.messages
        assert answer["label"] == "first"
        with pytest.raises(Conflict, match="does not end with"):
            chat.edit([question], [])
        with pytest.raises(InvalidInput, match="two lists"):
            chat.edit(answer, [])
        with pytest.raises(InvalidInput, match="raw session"):
            engine.session(raw=True).edit([], [question])
        chat.edit([answer], [answer | {"content": "Hello"}])
    with Engine(tiny_model, store=tmp_path) as engine:
        chat = engine.session("ada")
        plain = engine.session(messages=[question, {"role": "assistant", "content": "Hello"}])
        assert chat.send("So?", **GREEDY).logprobs == plain.send("So?", **GREEDY).logprobs
        chat.rewind(2)
        assert chat.messages == [question, answer]


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_truncated_chat_outgrows_its_context_and_mostly_keeps_its_cache(family, tmp_path):
    model = load_model(tiny_checkpoint(tmp_path, family, max_position_embeddings=512))
    options = GREEDY | {"max_tokens": 4, "logit_bias": {70: 100}}
    with Engine(model, prefix_cache=False) as engine:
        chat = engine.session(messages=[SYSTEM])
        replies = [chat.send(f"Question {n}", truncate_to=480, **options) for n in range(40)]
        assert len(chat.messages) == 81
        late = [reply.usage for reply in replies[20:]]
        assert all(240 <= usage.prompt_tokens <= 480 for usage in late)
        assert sum(usage.prompt_tokens - usage.cached_tokens > 50 for usage in late) <= 5

        tails = (engine.session(messages=[SYSTEM, *chat.messages[-n:-2]]) for n in range(2, 24, 2))
        same = next(c for c in tails if len(c.tokenize("Question 39")) == late[-1].prompt_tokens)
        assert same.send("Question 39", **options).logprobs == replies[-1].logprobs
        with pytest.raises(ContextOverflow):
            chat.send("More?", **options)
        with pytest.raises(ContextOverflow):
            chat.send("x" * 600, truncate_to=480)
