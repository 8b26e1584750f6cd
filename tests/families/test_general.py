"""Models that run on their own forward pass give what transformers gives with no cache."""

import copy
import logging
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tenuto import ContextOverflow, CorruptSnapshot, Engine, InvalidInput
from tenuto.api import load_model
from tenuto.models.mapped import detach_from_files
from tests.engine.support import assert_empty
from tests.families.checkpoints import (
    ARCHITECTURES,
    ATTENDING,
    assert_follows,
    edit_json,
    tiny_general,
    transformers_model,
)
from tests.families.kinds import LETTERS
from tests.tiny_models import tiny_llama, write_byte_tokenizer

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
TEXTS = ["Name a river in a country that you like. " * 2, "Another?", "Why?"]
HELD_AS = {
    "gpt2": "paged",
    "gemma2": "paged",
    "deepseek_v3": "paged",
    "mamba": "snapshots",
    "lfm2": "snapshots",
    "falcon_h1": "snapshots",
    "jamba": "one token at a time",
    "recurrent_gemma": "recomputes",
    "rwkv": "snapshots",
    "openai-gpt": "recomputes",
}


def sliced(model, step_tokens):
    model = copy.copy(model)
    model.step_tokens = step_tokens
    return model


def with_template(case, tmp_path, template):
    folder = shutil.copytree(case.folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    return load_model(folder, device="cpu")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_chat_matches_transformers(general, architecture):
    case = general(architecture)
    assert HELD_AS[architecture] in case.model.decoder.summary
    with Engine(sliced(case.model, 45)) as engine:
        chat = engine.session()
        for text in TEXTS:
            assert_follows(case.reference, chat, chat.send(text, **GREEDY))


def test_the_real_gpt2_matches_transformers():
    name = "openai-community/gpt2"
    reference = transformers_model(name)
    with Engine(name, device="cpu") as engine:
        chat = engine.session()
        first = chat.send("Which river flows through Paris?", **GREEDY)
        assert_follows(reference, chat, first)
        second = chat.send("And through London?", **GREEDY)
        assert_follows(reference, chat, second)
        assert second.usage.cached_tokens >= first.usage.prompt_tokens
        with pytest.raises(ContextOverflow, match="1024"):
            chat.send("river " * 1024)


@pytest.mark.parametrize("architecture", ["mamba", "lfm2"])
def test_half_precision_is_kept_and_held_in_the_same_way(general, architecture, tmp_path):
    model = load_model(tiny_general(tmp_path, architecture, dtype=torch.bfloat16), device="cpu")
    assert model.decoder.summary == general(architecture).model.decoder.summary
    assert model.identity["dtype"] == "kv=bfloat16 weights=bfloat16"
    with Engine(model) as engine:
        chat = engine.session()
        for text in TEXTS[1:]:
            reply = chat.send(text, **GREEDY)
        assert_follows(transformers_model(tmp_path), chat, reply, tolerance=0.2)


def test_attention_rows_are_shared_between_sessions_and_freed_behind_a_window(general):
    with Engine(general("gemma2").model) as engine:
        chat = engine.session()
        chat.send("x" * 900, **GREEDY)
        full, sliding = sorted(engine.model.cache_groups, key=lambda group: group.window or 0)
        assert engine.stats().resident_bytes < 30 * full.page_bytes + 15 * sliding.page_bytes
    with Engine(general("gpt2").model) as engine:
        usages = [engine.session().send(TEXTS[0], **GREEDY).usage for _ in range(2)]
        assert usages[1].cached_tokens == usages[0].prompt_tokens - 1


@pytest.mark.parametrize("architecture", ["mamba", "lfm2"])
def test_a_template_that_drops_reasoning_replays_only_the_last_reply(
    general, architecture, tmp_path
):
    case = general(architecture)
    template = (
        "{% for m in messages %}<|im_start|>{{ m.content[-2:] if m.role == 'assistant' else "
        "m.content }}<|im_end|>{% endfor %}<|im_start|><think>"
    )
    with Engine(with_template(case, tmp_path, template)) as engine:
        chat, known = engine.session(), 0
        for index in range(5):
            reply = chat.send(f"Question {index}, of some length.", **GREEDY)
            assert_follows(case.reference, chat, reply)
            assert reply.usage.cached_tokens >= known - 16
            known = reply.usage.prompt_tokens


def test_a_reply_that_loses_its_last_tokens_is_not_replayed_from_its_start(general, tmp_path):
    case = general("lfm2")
    template = "{% for m in messages %}<|im_start|>{{ m.content[:-3] }}{% endfor %}<|im_start|>"
    with Engine(with_template(case, tmp_path, template)) as engine:
        chat = engine.session()
        first = chat.send("Hello there", **GREEDY | LETTERS | {"max_tokens": 100})
        second = chat.send("And then?", **GREEDY)
        assert second.usage.cached_tokens >= first.usage.prompt_tokens + 100 - 3 - 32
        assert_follows(case.reference, chat, second)


@pytest.mark.parametrize("architecture", ["mamba", "lfm2"])
def test_a_resent_history_goes_on_from_a_cached_checkpoint(general, architecture):
    case = general(architecture)

    def resent(text, tenant="", **options):
        with engine.session(messages=history, tenant=tenant) as chat:
            reply = chat.send(text, **GREEDY, **options)
            assert_follows(case.reference, chat, reply)
            return reply.usage.cached_tokens

    with Engine(case.model) as engine:
        with engine.session() as chat:
            known = chat.send(TEXTS[0], **GREEDY, **LETTERS).usage.prompt_tokens
            history = chat.messages
        assert resent("Why?") == known + 5
        assert resent("Why?", cache_salt="a") == resent("Why?", tenant="other") == 0
        history[-1]["content"] = "Something else"
        assert resent("Why?") == known - 16
        assert_empty(engine)
        engine._runtime.pool.trim()
        assert resent("Why?") == 0


def test_a_change_before_every_checkpoint_is_replayed_from_the_start(general):
    case = general("lfm2")
    with Engine(case.model) as engine:
        chat = engine.session()
        chat.send(TEXTS[0], **GREEDY)
        reply = chat.send("Why?", instructions="Be brief.", **GREEDY)
        assert reply.usage.cached_tokens == 0
        assert_follows(case.reference, chat, reply)


@pytest.mark.parametrize("architecture", ["gpt2", "mamba", "lfm2"])
def test_a_long_prompt_does_not_hold_up_another_turn(general, architecture):
    with Engine(sliced(general(architecture).model, 32)) as engine:
        quick = engine.session().stream("Hi", **GREEDY, **LETTERS)
        next(quick)
        with engine.session().stream("x" * 1500, **GREEDY):
            assert len(list(quick)) == 5
            assert engine.stats().computed < 400


def test_recurrent_turns_that_outgrow_the_budget_together_all_finish(general):
    case, options = general("lfm2"), GREEDY | {"max_tokens": 60}
    model = copy.copy(case.model)
    model.turn_bytes = lambda request: 0  # So that all are admitted, and must be preempted.
    with Engine(model, memory=9 * model.cache_groups[0].page_bytes) as engine:
        chats = [engine.session() for _ in range(4)]
        replies = engine.send_all([(chat, f"Say {i}") for i, chat in enumerate(chats)], **options)
        assert engine.stats().preemptions
        for chat, reply in zip(chats, replies, strict=True):
            assert_follows(case.reference, chat, reply)
            chat.delete()
        assert_empty(engine)


def test_a_hybrid_chat_that_is_preempted_whole_goes_on(general):
    case, options = general("lfm2"), GREEDY | {"max_tokens": 90, **LETTERS}
    with Engine(case.model, memory=12 * case.model.cache_groups[0].page_bytes) as engine:
        chat = engine.session()
        chat.send("Hi" * 40, **GREEDY)
        with chat.stream("Go on.", **options) as stream:
            next(stream)
            with engine.session() as greedy:
                greedy.send("x" * 290, **GREEDY)
            assert not stream._transaction.task.pins_session
            list(stream)
        assert_follows(case.reference, chat, chat.send("More.", **GREEDY))


def test_state_that_another_version_arranged_is_computed_again(general, tmp_path):
    case = general("lfm2")
    with Engine(case.model) as engine:
        chat = engine.session()
        chat.send(TEXTS[0], **GREEDY)
        chat.save(tmp_path / "chat")
    other = load_model(case.folder, device="cpu")
    other.decoder.carrying.layout = "another"
    with Engine(other) as engine:
        chat = engine.load(tmp_path / "chat")
        reply = chat.send("Why?", **GREEDY)
        assert reply.usage.cached_tokens == 0
        assert_follows(case.reference, chat, reply)


def test_identity_covers_weights_config_tokenizer_and_dtypes_but_not_the_path(general, tmp_path):
    case = general("gpt2")

    def differing(name, edit=lambda folder: None, **options):
        edit(folder := shutil.copytree(case.folder, tmp_path / name))
        identity = load_model(folder, device="cpu", **options).identity
        return [part for part in identity if identity[part] != case.model.identity[part]]

    def reshard(folder):
        (folder / "model.safetensors").unlink()
        transformers_model(case.folder).save_pretrained(folder, max_shard_size="100KB")

    assert differing("sharded", reshard) == []
    assert differing("weights", lambda f: tiny_general(f, "gpt2", seed=1)) == ["weights"]
    assert differing("a", lambda f: edit_json(f / "config.json", layer_norm_epsilon=0.1)) == [
        "config"
    ]
    assert differing(
        "b", lambda f: edit_json(f / "tokenizer.json", normalizer={"type": "Lowercase"})
    ) == ["tokenizer"]
    assert differing("c", kv_dtype="float16") == ["dtype"]
    with Engine(case.model) as engine:
        engine.session().save(tmp_path / "chat")
    with Engine(tmp_path / "weights") as engine, pytest.raises(CorruptSnapshot, match="weights"):
        engine.load(tmp_path / "chat")


def test_start_up_says_which_path_and_why(tmp_path, tiny_folder, caplog):
    caplog.set_level(logging.INFO, "tenuto")
    load_model(tiny_folder, device="cpu")
    assert "Fused path" in caplog.text
    folder = tiny_llama(tmp_path, dtype=torch.float32, hidden_act="relu")
    with Engine(folder, device="cpu") as engine:
        assert "General path" in caplog.messages[-1] and "hidden_act" in caplog.messages[-1]
        chat = engine.session()
        assert_follows(transformers_model(folder), chat, chat.send("Hi", **GREEDY))


def test_longrope_has_its_whole_context_and_changes_its_rotation_as_transformers_does(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    tiny_general(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    reference, one = transformers_model(tmp_path), GREEDY | {"max_tokens": 1}
    with Engine(sliced(load_model(tmp_path), 20)) as engine:
        chat = engine.session(raw=True)
        reply = chat.send("x" * 62, **GREEDY)
        for index, logprob in enumerate(reply.logprobs):
            tokens = torch.tensor(chat.token_ids[: len(chat.token_ids) - 6 + index])
            expected = reference(tokens[None]).logits[0, -1].log_softmax(-1).max().item()
            assert logprob == pytest.approx(expected, abs=2e-4)
        assert_follows(reference, chat, reply := chat.send("More", **one))
        assert reply.usage.cached_tokens > 64
        # Each shares rows only with sequences on its own side of the change.
        for text, shared in (("x" * 50 + "y", 50), ("x" * 50 + "y" * 30, 50)):
            other = engine.session(raw=True)
            assert_follows(reference, other, reply := other.send(text, **one))
            assert reply.usage.cached_tokens >= shared


@pytest.mark.parametrize(("text", "path"), [("mistral", "cpu/"), ("ministral3", "transformers/")])
def test_the_text_of_mistral_3_loads(tmp_path, text, path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config = AutoConfig.for_model(
        "mistral3",
        text_config=ATTENDING | {"model_type": text, "head_dim": 8, "initializer_range": 0.25},
        vision_config=vision | {"num_attention_heads": 2, "image_size": 28},
        image_token_index=0,
    )
    torch.manual_seed(0)
    reference = AutoModelForImageTextToText.from_config(config).eval()
    reference.save_pretrained(tmp_path)
    write_byte_tokenizer(tmp_path)
    model = load_model(tmp_path, kv_dtype="float32")
    assert model.arithmetic.startswith(path) and model.cache.is_incremental
    with Engine(model) as engine:
        chat = engine.session(raw=True)
        for each in TEXTS[:2]:
            assert_follows(reference, chat, chat.send(each, **GREEDY))


def test_a_checkpoints_own_code_is_never_run(general, tmp_path):
    folder = shutil.copytree(general("gpt2").folder, tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", None]})
    edit_json(folder / "config.json", auto_map=code, attn_implementation="no-such-kernel")
    assert "paged" in load_model(folder, device="cpu").decoder.summary
    for changes in ({"architectures": ["CustomModel"]}, {"model_type": "custom"}):
        edit_json(folder / "config.json", **changes)
        with pytest.raises(InvalidInput, match="code of its own"):
            load_model(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt-9"}, "gpt-9"),
        ({"architectures": ["BertForMaskedLM"], "model_type": "bert"}, "not a causal"),
        ({"is_encoder_decoder": True}, "not a causal"),
        ({"n_layer": 3}, "lacks a tensor transformer.h.2"),
        ({"n_inner": 40}, "right shape"),
        ({"n_head": "many"}, "cannot load"),
    ],
)
def test_a_checkpoint_that_cannot_run_rightly_is_refused(general, tmp_path, changes, named):
    folder = shutil.copytree(general("gpt2").folder, tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InvalidInput, match=named):
        load_model(folder)


def test_a_bias_that_the_config_leaves_out_is_refused(tmp_path):
    path = tiny_llama(tmp_path) / "model.safetensors"
    save_file(load_file(path) | {"model.layers.0.mlp.up_proj.bias": torch.ones(128)}, path)
    with pytest.raises(InvalidInput, match=r"up_proj\.bias"):
        load_model(tmp_path)


def test_what_needs_the_fused_path_is_refused(general):
    case = general("gpt2")
    with pytest.raises(InvalidInput, match=r"int8.*fused"):
        load_model(case.folder, weights="int8")
    with Engine(case.model) as engine, pytest.raises(InvalidInput, match="window"):
        engine.session(window=128)


@pytest.mark.parametrize("architecture", ["gpt2", "deepseek_v3"])
def test_overwriting_the_weights_leaves_a_running_model_as_it_was(general, architecture, tmp_path):
    case = general(architecture)
    folder = shutil.copytree(case.folder, tmp_path / "model")
    with Engine(folder, device="cpu") as engine:
        weights = folder / "model.safetensors"
        weights.write_bytes(bytes(weights.stat().st_size))
        chat = engine.session()
        assert_follows(case.reference, chat, chat.send(TEXTS[0], **GREEDY))


def test_weights_that_change_while_they_load_are_refused(general, tmp_path, monkeypatch):
    folder = shutil.copytree(general("gpt2").folder, tmp_path / "model")
    weights = folder / "model.safetensors"
    doubled = {name: 2 * tensor for name, tensor in load_file(weights).items()}
    monkeypatch.setattr(
        "tenuto.models.general.loading.detach_from_files", lambda _: save_file(doubled, weights)
    )
    with pytest.raises(InvalidInput, match="changed while they were loading"):
        load_model(folder, device="cpu")


def test_an_empty_weight_does_not_stand_for_the_one_that_follows_it_in_the_file(tmp_path):
    save_file({"a": torch.zeros(0), "b": torch.arange(4096.0)}, tmp_path / "weights")
    with safe_open(tmp_path / "weights", "pt") as file:
        module = torch.nn.ParameterList(file.get_tensor(name) for name in "ab")
    detach_from_files(module)
    assert torch.equal(module[1], torch.arange(4096.0))
