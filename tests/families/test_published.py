"""What published checkpoints have that the plainest tiny ones do not."""

import json

import pytest
import torch
from tokenizers import Tokenizer

from tenuto import Engine, InvalidInput
from tests.families.checkpoints import assert_follows, edit_json, save_adapter
from tests.tiny_models import CHATML, tiny_checkpoint, tiny_llama, write_byte_tokenizer

GREEDY = {"temperature": 0, "max_tokens": 8}


def test_a_tokenizer_may_have_a_token_that_the_model_lacks(tmp_path):
    file = str(tiny_llama(tmp_path) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(file)
    with Engine(tmp_path) as engine:
        chat = engine.session()
        with pytest.raises(InvalidInput, match="<image_soft_token>"):
            engine.session(raw=True).send("What is <image_soft_token>?", **GREEDY)
        spelt = engine.model.tokenizer.decode(chat.tokenize("What is <image_soft_token>?"))
        assert "What is <image_soft_token>?" in spelt
        schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
        assert chat.send("Hi", response_format=schema, **GREEDY).text == "7"


def test_system_messages_are_joined_for_a_template_that_takes_one(tmp_path):
    strict = (
        "{% for message in messages[1:] if message.role == 'system' %}"
        "{{ raise_exception('Roles must alternate') }}{% endfor %}"
    )
    edit_json(tiny_llama(tmp_path) / "tokenizer_config.json", chat_template=strict + CHATML)
    with Engine(tmp_path, prefix_cache=False) as engine:
        chat = engine.session(system="Be brief.")
        reply = chat.send("Hi", instructions="Be kind.", **GREEDY)
        assert reply == engine.session(system="Be kind.\n\nBe brief.").send("Hi", **GREEDY)
        late = chat.tokenize("Why?", messages=[{"role": "system", "content": "Be late."}])
        assert "Be late." in engine.model.tokenizer.decode(late)


def test_an_adapter_fits_a_gemma_whose_files_nest_it_otherwise(tmp_path):
    from transformers import AutoConfig, Gemma3ForConditionalGeneration

    text = json.loads((tiny_checkpoint(tmp_path / "text", "gemma3") / "config.json").read_text())
    text |= {"initializer_range": 0.1, "tie_word_embeddings": True}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}
    torch.manual_seed(0)
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    Gemma3ForConditionalGeneration(config).float().save_pretrained(folder := tmp_path / "base")
    write_byte_tokenizer(folder)
    reference = save_adapter(folder, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    with Engine(folder, kv_dtype="float32") as engine:
        chat = engine.session(adapter=tmp_path / "adapter")
        assert_follows(reference, chat, chat.send("Hello", **GREEDY))
