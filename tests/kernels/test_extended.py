"""Experts, DeltaNet, Gemma 4's layers and FP8: against transformers, and bit for bit."""

import json
import shutil
from functools import cache

import pytest
import torch
from transformers import AutoConfig

from tenuto.errors import InvalidInput
from tenuto.models.fused import NotFusable, Weights
from tenuto.models.fused.config import architecture, language_model
from tests.kernels.extended import EXTENDED, FULL, LINEAR, SLIDING, quantise_fp8, tiny_extended
from tests.kernels.harness import Pages, bits, edit_config, edit_tensors, reference
from tests.kernels.test_families import TOKENS, YARN, expected_logits, worst_error


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: tiny_extended(tmp_path_factory.mktemp(kind), kind))


def described(config):
    return architecture(*language_model(config)[:2], tensors=999)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in EXTENDED),
        ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9}),
        ("qwen3_5", {"attention_bias": True, "linear_conv_kernel_dim": 2, "rope_scaling": YARN}),
        ("qwen3_5_moe", {"multimodal": True, "layer_types": [LINEAR, LINEAR, FULL]}),
        ("gemma4", {"multimodal": True, "use_bidirectional_attention": "vision"}),
    ],
)
def test_logits_match_transformers(tmp_path, kind, settings):
    folder = tiny_extended(tmp_path, kind, **settings)
    expected = expected_logits(folder)
    assert worst_error(reference(folder), expected) < 2e-4


@pytest.mark.parametrize(
    ("name", "extensions"),
    [
        ("Qwen--Qwen3-30B-A3B", {"experts"}),
        ("Qwen--Qwen3-Coder-480B-A35B-Instruct", {"experts"}),
        ("Qwen--Qwen3.5-27B", {"delta_net"}),
        ("Qwen--Qwen3.5-35B-A3B", {"experts", "delta_net"}),
        ("google--gemma-4-26B-A4B", {"experts", "keys_as_values", "logit_cap"}),
        ("Qwen--Qwen3-32B-FP8", set()),
    ],
)
def test_a_published_config_means_what_transformers_reads_in_it(shared, name, extensions):
    config = json.loads((shared / "models" / "configs" / f"{name}.json").read_text())
    shape = described(config)
    assert extensions <= set(shape.extensions)
    assert shape == described(json.loads(AutoConfig.for_model(**config).to_json_string()))


@pytest.mark.parametrize("model_type", sorted({each for each, _ in EXTENDED.values()}))
def test_settings_that_are_left_out_have_transformers_defaults(model_type):
    given = {"model_type": model_type, "vocab_size": 262144, "hidden_size": 1024}
    given |= {"intermediate_size": 8, "num_hidden_layers": 20, "num_attention_heads": 64}
    spelt_out = json.loads(AutoConfig.for_model(**given).to_json_string())
    assert described(given) == described(spelt_out)


@pytest.mark.parametrize(
    ("kind", "config", "refusal", "named"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 8}, InvalidInput, "at most the 7"),
        ("qwen3_moe", {"num_local_experts": 10**12}, InvalidInput, "lacks"),
        ("qwen3_5", {"layer_types": [LINEAR] * 3}, NotFusable, "a layer of attention"),
        ("qwen3_5", {"layer_types": [LINEAR, FULL, SLIDING]}, NotFusable, "layer_types"),
        ("qwen3_5", {"attn_output_gate": False}, NotFusable, "attn_output_gate"),
        ("qwen3_5", {"linear_num_key_heads": 3}, InvalidInput, "linear_num_key_heads"),
        ("gemma4", {"use_bidirectional_attention": "all"}, NotFusable, "bidirectional"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 8}}}, NotFusable, "per_layer_config"),
        ("gemma4", {"num_kv_shared_layers": 1}, NotFusable, "num_kv_shared_layers"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(saved, tmp_path, kind, config, refusal, named):
    with pytest.raises(refusal, match=named):
        Weights(edit_config(shutil.copytree(saved(kind), tmp_path / "model"), **config))


@pytest.mark.parametrize(
    ("block", "suffix"), [((16, 32), "_scale_inv"), ((None, None), "_scale"), ((1, None), "_scale")]
)
def test_fp8_weights_count_times_their_scales(saved, tmp_path, block, suffix):
    narrow, wide = (shutil.copytree(saved("qwen3_moe"), tmp_path / name) for name in "ab")
    meant = quantise_fp8(narrow, block, suffix)
    edit_tensors(wide, lambda tensors: tensors.update(meant))
    for_activations = {"model.layers.0.self_attn.q_proj.input_scale": torch.tensor(0.5)}
    edit_tensors(narrow, lambda tensors: tensors.update(for_activations))
    assert bits(Pages(reference(narrow)).last(TOKENS)) == bits(Pages(reference(wide)).last(TOKENS))
    assert Weights(narrow).read_stored("expert_up", 0).values.dtype == torch.float8_e4m3fn

    name = f"model.layers.0.self_attn.q_proj.weight{suffix}"
    edit_tensors(narrow, lambda tensors: tensors.update({name: torch.ones(5, 7)}))
    with pytest.raises(InvalidInput, match="do not cover"):
        Weights(narrow).read("query", 0)
    with pytest.raises(NotFusable, match="float8"):
        Weights(edit_tensors(narrow, lambda tensors: tensors.pop(name))).read("query", 0)
