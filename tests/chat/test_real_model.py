import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tenuto import Engine
from tenuto.api import load_model
from tests.engine.support import bits, cold, watched
from tests.tiny_models import tiny_llama

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Name a river.", "Which countries does it cross?", "Say thank you in Japanese. 🙏"]


@pytest.fixture(scope="module")
def reference():
    """transformers' float32 chat: for each turn its prompt length, tokens, text and logits."""
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    messages, turns = [{"role": "system", "content": "Be brief."}], []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(
            **prompt,
            max_new_tokens=24,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        length = prompt.input_ids.shape[1]
        tokens = output.sequences[0, length:].tolist()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})
        turns.append((length, tokens, text, torch.cat(output.logits).numpy()))
    return turns


@pytest.mark.parametrize(
    ("kv_dtype", "worst", "median"), [("float32", 1e-3, 1e-3), ("float16", 1e-1, 2e-2)]
)
def test_greedy_chat_equals_transformers(reference, kv_dtype, worst, median):
    model, rows = watched(load_model(NAME, kv_dtype=kv_dtype)), []
    step = model.decoder.step

    def logged_step(arenas, segments):
        results = step(arenas, segments)
        rows.extend(each.values for each in results if each)
        return results

    model.decoder.step = logged_step
    with Engine(model) as engine:
        chat = engine.session(system="Be brief.")
        for question, (length, tokens, text, logits) in zip(QUESTIONS, reference, strict=True):
            rows.clear()
            reply = chat.send(question, max_tokens=24, temperature=0)
            assert (reply.usage.prompt_tokens, reply.token_ids, reply.text) == (
                length,
                tokens,
                text,
            )
            assert reply.finish_reason == ("stop" if tokens[-1] == 2 else "length")
            errors = np.abs(np.array(rows) - logits)
            assert errors.max() < worst and np.median(errors) < median
            logprobs = torch.tensor(logits).log_softmax(-1)[range(len(tokens)), tokens]
            assert reply.logprobs == pytest.approx(logprobs.tolist(), abs=worst)


def test_the_tokenizer_is_the_one_that_transformers_would_load(smollm, tiny_model, tiny_folder):
    for model, name in ((smollm, NAME), (tiny_model, tiny_folder)):
        expected = AutoTokenizer.from_pretrained(name).backend_tokenizer
        assert json.loads(model.tokenizer.to_json(())) == json.loads(expected.to_str())


def test_a_stop_string_is_neither_streamed_nor_kept(smollm):
    options = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
    with Engine(smollm) as engine:
        whole = engine.session().send("Describe the sea.", **options)
        stop = whole.text[20:36]
        chat = engine.session()
        with chat.stream("Describe the sea.", stop=stop, **options) as stream:
            assert "".join(stream) == whole.text[:20] == chat.messages[-1]["content"]
        assert stream.reply.finish_reason == "stop"
        history, following = chat.messages, chat.send("Go on.", **options)
    assert [bits(following)] == cold(smollm, ["Go on."], options, messages=history)


def test_a_reply_that_tokenises_differently_as_history_is_reused_up_to_there(smollm):
    options = {"temperature": 0, "max_tokens": 6}
    (letter,) = smollm.tokenizer.encode("a")
    with Engine(smollm) as engine:
        chat = engine.session()
        first = chat.send("Hello", logit_bias={letter: 100}, **options)
        assert first.token_ids == [letter] * 6 != smollm.tokenizer.encode(first.text)
        history, second = chat.messages, chat.send("What?", **options)
    assert second.usage.cached_tokens == first.usage.prompt_tokens
    assert [bits(second)] == cold(smollm, ["What?"], options, messages=history)


def test_a_template_that_rewrites_old_replies_recomputes_only_from_the_last(tmp_path):
    (tiny_llama(tmp_path) / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>"
        "{{ '(dropped)' if m.role == 'assistant' else m.content }}<|im_end|>"
        "{% endfor %}<|im_start|>"
    )
    model, texts = load_model(tmp_path), [f"Question {i}" for i in range(5)]
    with Engine(model, prefix_cache=False) as engine:
        chat, prompt_tokens = engine.session(), 0
        for text in texts:
            history, reply = chat.messages, chat.send(text, temperature=0, max_tokens=9)
            assert reply.usage.cached_tokens >= prompt_tokens
            options = {"temperature": 0, "max_tokens": 9}
            assert [bits(reply)] == cold(model, [text], options, messages=history)
            prompt_tokens = reply.usage.prompt_tokens
