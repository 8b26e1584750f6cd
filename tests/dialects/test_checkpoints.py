"""What a chat takes from its checkpoint's and its adapter's files."""

import json
import shutil
from datetime import date

import pytest

import tenuto
from tenuto.models.chat import state
from tenuto.models.chat.tokenizer import ChatTokenizer
from tests.dialects.published import say, scripted_engine
from tests.serve.puppet import Puppet
from tests.store.test_released_sessions import FILES
from tests.tiny_models import CHATML, tiny_llama, write_byte_tokenizer


def test_the_checkpoints_sampling_defaults_apply_to_options_that_are_not_given(
    tiny_folder, tmp_path, caplog
):
    def tokens(engine, **options):
        return engine.session().send("Hi", max_tokens=12, seed=1, **options).token_ids

    defaults = {"temperature": 0.6, "top_k": 3, "repetition_penalty": 1.5}
    with tenuto.Engine(tiny_folder) as engine:
        expected = [tokens(engine, **defaults), tokens(engine, **defaults | {"top_k": 0})]
        assert tokens(engine) not in expected
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    config = defaults | {"top_p": "most", "min_p": None, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(config))
    with tenuto.Engine(folder) as engine:
        assert [tokens(engine, temperature=None), tokens(engine, top_k=0)] == expected
    assert "top_p must be" in caplog.text


def test_a_reply_ends_at_the_templates_end_token_though_no_config_names_it(tmp_path):
    template = CHATML.replace("<|im_end|>", "<|eot_id|>")
    with scripted_engine(tmp_path, template, ["<|eot_id|>"]) as engine:
        assert say(engine, "Done.<|eot_id|>Done.").text == "Done."


def test_a_session_keeps_the_date_on_which_it_began(tmp_path, monkeypatch):
    class Clock(date):
        today = staticmethod(lambda: now)

    def shown(chat):
        return engine.model.tokenizer.decode(chat.token_ids)[:10]

    monkeypatch.setattr(state, "date", Clock)
    (tiny_llama(tmp_path) / "chat_template.jinja").write_text("{{ strftime_now('%F') }}" + CHATML)
    now = date(2030, 1, 1)
    with tenuto.Engine(tmp_path, store=tmp_path / "store") as engine:
        first = engine.session("ada").send("Hi", max_tokens=4, seed=0)
    now = date(2030, 1, 2)
    with tenuto.Engine(tmp_path, store=tmp_path / "store") as engine:
        old, new = engine.session("ada"), engine.session()
        assert old.send("So?", max_tokens=1).usage.cached_tokens >= first.usage.prompt_tokens
        new.send("Hi", max_tokens=1)
        assert (shown(old), shown(new)) == ("2030-01-01", "2030-01-02")
        old.rewind(2)
        assert old.send("Hi", max_tokens=4, seed=0).logprobs == first.logprobs


QUESTIONS = (
    "{% for m in messages %}{{ 'Q' if m.role == 'user' else 'A' }}: {{ m.content }}\n{% endfor %}A:"
)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapter_is_prompted_with_the_template_that_was_saved_with_it(file, tmp_path):
    own = shutil.copytree(FILES / "models" / "adapter", tmp_path / "adapter")
    is_json = file.endswith("json")
    (own / file).write_text(json.dumps({"chat_template": QUESTIONS}) if is_json else QUESTIONS)
    adapters = {"own": own, "same weights": FILES / "models" / "adapter"}
    with tenuto.Engine(FILES / "models" / "llama", adapters=adapters) as engine:
        engine.model.decoder, decode = Puppet(engine.model), engine.model.tokenizer.decode
        chat = engine.session(adapter="own")
        assert say(engine, " Yes.\nQ: And?", chat).text == " Yes."
        assert decode(chat.token_ids).startswith("Q: Hi\nA: Yes.")
        say(engine, "No.", chat, adapter="same weights")
        assert decode(chat.token_ids).startswith("user\nHi")


def test_a_multimodal_config_gives_its_end_token_if_there_is_no_generation_config(tmp_path):
    write_byte_tokenizer(tmp_path)
    config = {"model_type": "qwen3_5", "text_config": {"eos_token_id": 77}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert 77 in ChatTokenizer(tmp_path).end_tokens
