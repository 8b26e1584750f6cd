"""Experts, DeltaNet and Gemma 4 on the fused path, as a user meets them."""

import copy
import json
import shutil
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tenuto import Engine, InvalidInput
from tenuto.api import load_model
from tenuto.models.peft import CONFIG, WEIGHTS
from tests.engine.support import assert_empty, bits, cold, watched
from tests.families.checkpoints import assert_follows, edit_json, save_adapter, transformers_model
from tests.families.kinds import LETTERS
from tests.kernels.extended import EXTENDED, quantise_fp8, tiny_extended
from tests.kernels.harness import edit_tensors

GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True, **LETTERS}
UNBIASED = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
SYSTEM = "You answer in rhyme. " * 19  # 399 tokens.
QUESTIONS = [f"{n} is the question, and it is far longer than a page of tokens." for n in range(4)]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """As published: all but Qwen3's are the text part of a multimodal checkpoint."""

    @cache
    def load(kind):
        folder = tmp_path_factory.mktemp(kind)
        tiny_extended(folder, kind, multimodal=kind != "qwen3_moe")
        return SimpleNamespace(folder=folder, model=load_model(folder, device="cpu"))

    return load


@pytest.mark.parametrize("kind", EXTENDED)
def test_a_chat_matches_transformers_and_an_image_is_refused(published, kind):
    folder = published(kind).folder
    with Engine(folder, kv_dtype="float32") as engine:
        chat = engine.session(raw=True)
        for text in QUESTIONS[:2]:
            assert_follows(transformers_model(folder), chat, chat.send(text, **UNBIASED))
        with pytest.raises(InvalidInput, match="must be text"):
            engine.session().send([np.zeros((8, 8, 3), np.uint8), "What is this?"])
    assert published(kind).model.arithmetic.startswith("cpu/")


@pytest.mark.parametrize("kind", EXTENDED)
def test_new_chats_share_a_system_prompt(published, kind):
    model = published(kind).model
    with Engine(model) as engine:
        engine.session(system=SYSTEM).send(QUESTIONS[0], **GREEDY)
        with engine.session(system=SYSTEM) as chat:
            reply = chat.send(QUESTIONS[1], **GREEDY)
    assert reply.usage.cached_tokens >= len(SYSTEM)
    assert [bits(reply)] == cold(model, QUESTIONS[1:2], GREEDY, system=SYSTEM)


@pytest.mark.parametrize("path", ["fused", "general"])
def test_hybrid_chats_that_begin_together_compute_their_system_prompt_once(
    published, general, path
):
    model = published("qwen3_5").model if path == "fused" else general("lfm2").model
    with Engine(model) as engine:
        chats = [engine.session(system=SYSTEM) for _ in QUESTIONS]
        replies = engine.send_all(list(zip(chats, QUESTIONS, strict=True)), **GREEDY)
        assert engine.stats().computed < 2 * len(SYSTEM)
        for chat in chats:
            chat.delete()
        assert_empty(engine)
        later = engine.session(system=SYSTEM).send("Who is there?", **GREEDY)
        assert later.usage.cached_tokens >= len(SYSTEM)
        assert (
            not engine.session(system=SYSTEM, tenant="b").send("Hi", **GREEDY).usage.cached_tokens
        )
    _, ids, logprobs = cold(model, QUESTIONS[3:], GREEDY, system=SYSTEM)[0]
    assert replies[3].token_ids == ids
    assert replies[3].logprobs == pytest.approx(logprobs, abs=2e-4 * (path == "general"), rel=0)


def test_an_erase_leaves_no_recurrent_state(published):
    with Engine(published("qwen3_5").model) as engine:
        chat = engine.session(system=SYSTEM)
        chat.send("Hi", **GREEDY)
        chat.delete(erase=True)
        assert engine.stats().cached_bytes == 0


def test_a_hybrid_learns_where_prompts_part(published):
    with Engine(published("qwen3_5").model) as engine:
        replies = [engine.session().send(SYSTEM + text, **GREEDY) for text in QUESTIONS[:3]]
    assert [reply.usage.cached_tokens >= len(SYSTEM) for reply in replies] == [False, False, True]


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "gemma4"])
def test_preempted_turns_give_the_same_bits(published, kind):
    model, options = copy.copy(published(kind).model), GREEDY | {"max_tokens": 70}
    model.turn_bytes = lambda request: 0  # So that all are admitted.
    with Engine(model) as engine:
        chat = engine.session()
        for text in "AB":
            chat.send(text, **options)
        memory = chat.nbytes
    with Engine(model, memory=memory) as engine:
        chats = [engine.session() for _ in range(3)]
        turns = [engine.send_all([(chat, text) for chat in chats], **options) for text in "AB"]
        assert engine.stats().preemptions
        for chat in chats:
            chat.delete()
        assert_empty(engine)
    assert [{str(bits(reply)) for reply in turn} for turn in turns] == [
        {str(each)} for each in cold(model, "AB", options)
    ]


def test_decoding_goes_round_a_few_slots_and_copies_none(published):
    model, written = watched(published("qwen3_5").model), []
    model.decoder.before_step = lambda segments: written.append(segments[0].carry.after)
    with Engine(model) as engine:
        engine.session().send("Hi", **GREEDY | {"max_tokens": 150})
    assert len(written) > 150 and len(set(map(id, written))) <= 5


def test_a_window_is_refused_where_state_recurs_and_kept_by_gemma_4(published):
    with Engine(published("qwen3_5").model) as engine, pytest.raises(InvalidInput, match="recurr"):
        engine.session(window=128)
    with Engine(published("gemma4_small").model) as engine:
        chat = engine.session(window=128)
        assert [chat.send(text, **GREEDY) for text in QUESTIONS][-1].dropped_tokens


def test_an_fp8_checkpoint_chats_as_the_numbers_that_it_stands_for(published, tmp_path):
    narrow, wide = (shutil.copytree(published("qwen3_5").folder, tmp_path / name) for name in "ab")
    meant = quantise_fp8(narrow)
    edit_tensors(wide, lambda tensors: tensors.update(meant))
    assert cold(narrow, ["Hi"]) == cold(wide, ["Hi"])


def onto_path(folder, tmp_path, path):
    """The fused kernels have no exact GELU."""
    folder = shutil.copytree(folder, tmp_path / "model")
    if path == "general":
        config = json.loads((folder / "config.json").read_text())
        config.get("text_config", config).update(hidden_act="gelu", hidden_activation="gelu")
        (folder / "config.json").write_text(json.dumps(config))
        edit_tensors(folder, lambda found: found.update({n: t.float() for n, t in found.items()}))
        edit_json(folder / "config.json", dtype="float32")
        if "text_config" in config:
            edit_json(
                folder / "config.json", text_config=config["text_config"] | {"dtype": "float32"}
            )
    return folder


@pytest.mark.parametrize(
    ("kind", "path"), [("qwen3_5", "fused"), ("gemma4_small", "fused"), ("qwen3_5", "general")]
)
def test_an_adapter_trained_on_the_multimodal_class_applies(published, tmp_path, kind, path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText

    folder = onto_path(published(kind).folder, tmp_path, path)
    base = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    settings = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    tuned = get_peft_model(base, settings).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    assert any("vis" in name for name in load_file(tmp_path / "adapter" / WEIGHTS))
    with Engine(folder, kv_dtype="float32") as engine:
        chat = engine.session(raw=True, adapter=str(tmp_path / "adapter"))
        assert_follows(tuned, chat, chat.send(QUESTIONS[0], **UNBIASED))


@pytest.mark.parametrize("path", ["fused", "general"])
def test_an_adapter_with_a_module_for_each_expert_applies(published, tmp_path, path):
    folder = onto_path(published("qwen3_moe").folder, tmp_path, path)
    merged, updates = shutil.copytree(folder, tmp_path / "merged"), {}

    def merge(tensors):
        torch.manual_seed(0)
        for name in [name for name in tensors if ".experts." in name and ".3." not in name]:
            outputs, inputs = tensors[name].shape
            a, b = torch.randn(2, inputs) / inputs**0.5, torch.randn(outputs, 2) / 2
            module = f"base_model.model.{name.removesuffix('.weight')}"
            updates.update({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b})
            tensors[name] = tensors[name] + b @ a
        tensors.update({name: each.float() for name, each in tensors.items()})

    edit_tensors(merged, merge)
    save_file(updates, tmp_path / WEIGHTS)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    settings["target_modules"] = ["gate_proj", "up_proj", "down_proj"]
    (tmp_path / CONFIG).write_text(json.dumps(settings))
    with Engine(folder, kv_dtype="float32") as engine:
        chat = engine.session(raw=True, adapter=str(tmp_path))
        assert_follows(transformers_model(merged), chat, chat.send(QUESTIONS[0], **UNBIASED))


@pytest.mark.parametrize("start", ["mica", "nora"])
def test_starts_that_leave_the_base_weights_alone_are_applied(tiny_folder, tmp_path, start):
    tuned = save_adapter(tiny_folder, tmp_path, init_lora_weights=start)
    for name, weight in tuned.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, 0.1)
    tuned.save_pretrained(tmp_path)
    with Engine(tiny_folder, kv_dtype="float32") as engine:
        chat = engine.session(raw=True, adapter=str(tmp_path))
        assert_follows(tuned, chat, chat.send("Hello", **UNBIASED))
