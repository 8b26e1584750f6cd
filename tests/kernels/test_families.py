"""Each family against transformers, and the settings of its published checkpoints."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from tenuto.errors import InvalidInput
from tenuto.models.fused import NotFusable, Weights, load_decoder
from tenuto.models.fused.config import architecture, language_model
from tests.kernels.harness import ODD, Pages, Stream, edit_config, edit_tensors, prompt, reference
from tests.tiny_models import FAMILIES, tiny_checkpoint

TOKENS = prompt(150)
FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def load(folder, **options):
    return load_decoder(folder, **{"kv_dtype": torch.float32} | options)


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS])).logits[0].numpy()


def expected_logits(folder):
    return logits_of(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


def worst_error(decoder, expected):
    found = Stream(Pages(decoder), TOKENS).finish(15)
    return np.abs(np.stack([row.values for row in found]) - expected[14::15]).max()


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", ODD | {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 2}),
        ("qwen2", ODD | {"use_sliding_window": True}),
        ("qwen2", {"use_sliding_window": True, "layer_types": [SLIDING, FULL]}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("qwen3", ODD | {"attention_bias": True, "rope_scaling": YARN}),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 0.8, "beta_fast": 8.0}}),
        ("qwen3", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("gemma3", ODD | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gemma3", {"layer_types": [FULL, SLIDING, SLIDING], "tie_word_embeddings": True}),
        ("gemma3", {"sliding_window_pattern": 6, "attention_bias": True, "head_dim": 96}),
    ],
)
def test_logits_match_transformers_past_the_window(tmp_path, family, config):
    folder = tiny_checkpoint(tmp_path, family, **config)
    expected = expected_logits(folder)
    assert worst_error(load(folder)[0], expected) < 1e-4
    assert worst_error(reference(folder), expected) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_and_newer_keys_make_the_same_model(tmp_path, family):
    config = {"rope_scaling": YARN, "use_sliding_window": family == "qwen2"}
    folder = tiny_checkpoint(tmp_path / "first", family, **config)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(tmp_path / "second", max_shard_size="40KB")
    assert len(list((tmp_path / "second").glob("*.safetensors"))) > 2
    assert "rope_parameters" in (tmp_path / "second" / "config.json").read_text()
    assert load(tmp_path / "second")[1] == load(folder)[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_stays_near_the_reference(tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family)
    found = Pages(load(folder, weights="int8")[0]).last(TOKENS).values
    expected = Pages(reference(folder)).last(TOKENS).values
    assert 1e-3 < np.std(found - expected) < 0.1 * np.std(expected)


def test_a_residual_beyond_float16_needs_no_wider_cache(tmp_path):
    def amplify(tensors):
        tensors["model.layers.0.post_feedforward_layernorm.weight"] += 1e5

    folder = edit_tensors(tiny_checkpoint(tmp_path, "gemma3"), amplify)
    assert worst_error(load(folder, kv_dtype=torch.float16)[0], expected_logits(folder)) < 0.02


@pytest.mark.parametrize(
    ("model_type", "class_name", "family", "options"),
    [
        ("smolvlm", "SmolVLMForConditionalGeneration", "llama", {}),
        ("gemma3", "Gemma3ForConditionalGeneration", "gemma3", {}),
        ("gemma3", "Gemma3ForConditionalGeneration", "gemma3", {"save_original_format": False}),
    ],
)
def test_a_nested_language_model_matches_transformers(
    tmp_path, model_type, class_name, family, options
):
    text = json.loads((tiny_checkpoint(tmp_path / "text", family) / "config.json").read_text())
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 16}
    text |= {"initializer_range": 0.1, "tie_word_embeddings": family == "gemma3"}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = getattr(transformers, class_name)(config).float().eval()
    model.save_pretrained(tmp_path, **options)
    assert worst_error(load(tmp_path)[0], logits_of(model)) < 1e-4


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text"])
def test_settings_that_are_left_out_have_transformers_defaults(model_type):
    given = {"model_type": model_type, "vocab_size": 99, "hidden_size": 1024}
    given |= {"intermediate_size": 8, "num_hidden_layers": 30, "num_attention_heads": 64}
    given |= {"use_sliding_window": True}
    spelt_out = AutoConfig.for_model(**given).to_dict()
    first, second = (architecture(*language_model(each)[:2], 99) for each in (given, spelt_out))
    assert first == second


def test_yarn_lengthens_the_context(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen3", max_position_embeddings=1200, rope_scaling=YARN)
    assert Weights(folder).architecture.max_context == 4096


def test_identity_covers_what_the_families_add(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gemma3", attention_bias=True)
    seen = [load(folder)[1]]
    for change in (
        {"sliding_window": 41},
        {"sliding_window_pattern": 3},
        {"rope_local_base_freq": 101.0},
        {"rope_scaling": YARN},
        {"query_pre_attn_scalar": 25},
        {"hidden_activation": "silu"},
    ):
        seen.append(load(edit_config(folder, **change))[1])
    for name in "self_attn.v_proj.bias", "self_attn.k_norm.weight":
        edit_tensors(folder, lambda tensors, name=name: tensors[f"model.layers.1.{name}"].add_(1))
        seen.append(load(folder)[1])
    assert len({json.dumps(identity) for identity in seen}) == len(seen)


@pytest.mark.parametrize(
    ("family", "config", "named"),
    [
        ("llama", {"model_type": "gpt2"}, "model_type"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("mistral", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("qwen2", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ("qwen3", {"layer_types": [FULL, "linear_attention"]}, "layer_types"),
        ("qwen3", {"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ("qwen3", {"rope_scaling": YARN | {"new_idea": 2}}, "new_idea"),
        ("qwen3", {"rope_scaling": YARN, "original_max_position_embeddings": 8}, "original_max"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"sliding_window": None}, "layer_types"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type"),
    ],
)
def test_what_the_kernels_do_not_compute_is_not_fusable(tmp_path, family, config, named):
    with pytest.raises(NotFusable, match=named):
        Weights(edit_config(tiny_checkpoint(tmp_path, family), **config))


def test_an_unknown_tensor_is_not_fusable_but_a_missing_one_is_damage(tmp_path):
    name = "model.layers.0.self_attn.sinks"
    edit_tensors(
        tiny_checkpoint(tmp_path, "qwen2"), lambda found: found.update({name: torch.ones(4)})
    )
    with pytest.raises(NotFusable, match=name):
        Weights(tmp_path)
    name = "model.layers.0.self_attn.k_proj.bias"
    edit_tensors(tiny_checkpoint(tmp_path, "qwen2"), lambda found: found.pop(name))
    with pytest.raises(InvalidInput, match=f"lacks tensor {name}") as refusal:
        Weights(tmp_path)
    assert not isinstance(refusal.value, NotFusable)
