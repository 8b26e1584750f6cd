"""Generation as work that any model can yield, and what a turn keeps out of the steps."""

import copy
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tenuto import Engine
from tenuto.api import load_model
from tenuto.kernels.sampling import SamplingParams
from tenuto.models.chat import ChatModel
from tenuto.models.text.cache.paged import SLICE_TOKENS, PagedCache
from tenuto.models.text.forward import TokenSequence
from tenuto.models.text.generate import Generate
from tests.engine.support import GREEDY, watched
from tests.families.checkpoints import transformers_model
from tests.tiny_models import tiny_checkpoint


def test_it_takes_embeddings_and_gives_hidden_states(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen2", dtype=torch.float32)
    model, reference = load_model(folder, kv_dtype="float32"), transformers_model(folder)
    rows = reference.get_input_embeddings()(torch.tensor([7, 8, 9])).detach()
    rows[1] = rows[1] * 2 + 0.1

    class Thinker(ChatModel):
        def turn(self, state, request):
            cache = PagedCache(self.decoder, state)
            embed = lambda tokens: rows[1:2].numpy() if -1 in tokens else None  # noqa: E731
            sequence = TokenSequence(self.decoder, cache, array("q", [7, -1, 9]), embed=embed)
            work = Generate(sequence, SamplingParams(max_tokens=2, temperature=0), keeps_rows=True)
            while not work.finished:
                yield work
            work.close()
            return work.outputs

    model.__class__ = Thinker
    with Engine(model) as engine:
        first, _ = engine.session().send("")
    expected = reference(inputs_embeds=rows[None], output_hidden_states=True)
    assert np.allclose(first.hidden, expected.hidden_states[-1][0, -1].detach(), atol=1e-3)
    assert np.allclose(first.logits, expected.logits[0, -1].detach(), atol=1e-3)


def test_a_sliding_sequence_is_charged_for_what_it_takes(tiny_model):
    model = watched(tiny_model, step_tokens=2048)
    with Engine(model) as engine:
        turns = [(engine.session(window=64), letter * 1000) for letter in "abc"]
        engine.send_all(turns, **GREEDY)
        assert engine.stats().computed == sum(map(sum, model.decoder.batches))
    assert [SLICE_TOKENS] * 3 in model.decoder.batches


@pytest.mark.parametrize(
    "request_",
    [
        {"content": "slow " * 700},
        {"messages": [{"role": role, "content": "slow"} for role in ["user", "assistant"] * 90]},
    ],
)
def test_other_turns_go_on_while_a_large_one_is_tokenised(tiny_model, monkeypatch, request_):
    monkeypatch.setattr("tenuto.models.chat.token_turn.INLINE_CHARACTERS", 2000)
    model, begun, released = copy.copy(tiny_model), threading.Event(), threading.Event()
    encode = model.tokenizer.encode

    def held_up(text, *arguments, **options):
        if "slow" in text:
            begun.set()
            assert released.wait(30)
        return encode(text, *arguments, **options)

    monkeypatch.setattr(model.tokenizer, "encode", held_up)
    with Engine(model) as engine, ThreadPoolExecutor(1) as elsewhere:
        content, messages = request_.get("content", "?"), request_.get("messages")
        large = elsewhere.submit(engine.session().send, content, messages=messages, **GREEDY)
        assert begun.wait(30)
        engine.session().send("Hi", **GREEDY)
        released.set()
        assert large.result().usage.prompt_tokens > 2000
