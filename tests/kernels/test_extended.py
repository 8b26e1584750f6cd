"""Experts, DeltaNet, Gemma 4's layers and FP8: against transformers, and bit for bit."""

import json
import random
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from tenuto.errors import InvalidInput
from tenuto.kernels.batch import Carry
from tenuto.models.fused import NotFusable, Weights
from tenuto.models.fused.config import architecture, language_model
from tests.kernels.extended import EXTENDED, FULL, LINEAR, SLIDING, quantise_fp8, tiny_extended
from tests.kernels.harness import (
    Pages,
    Stream,
    bits,
    edit_config,
    edit_tensors,
    error,
    prompt,
    random_lora,
    reference,
)
from tests.kernels.test_families import TOKENS, YARN, expected_logits, load, worst_error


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
    assert worst_error(load(folder)[0], expected) < 2e-4


@pytest.mark.parametrize("weights", ["auto", "int8"])
@pytest.mark.parametrize("kind", EXTENDED)
def test_bits_do_not_depend_on_the_batch_the_slicing_or_the_threads(saved, threads, kind, weights):
    decoder, _ = load(saved(kind), kv_dtype=torch.float16, weights=weights)
    adapters = [None, *(decoder.adapter(random_lora(saved(kind), seed=i), 0.5) for i in (0, 1))]
    pages, dice = Pages(decoder), random.Random(0)
    chats = [(prompt(70 + i, seed=i), adapters[i % 3]) for i in range(5)]
    threads(1)
    expected = [Stream(pages, tokens, adapter=adapter).finish(1) for tokens, adapter in chats]

    threads(3)
    streams = [Stream(pages, tokens, adapter=adapter) for tokens, adapter in chats]
    while running := [i for i, stream in enumerate(streams) if stream.left]:
        segments = [streams[i].next(dice.choice([1, 2, 5, 40]), dice.randrange(2)) for i in running]
        pages.step(*segments)  # A step may be repeated.
        for i, segment, row in zip(running, segments, pages.step(*segments), strict=True):
            assert row is None or bits(row) == bits(expected[i][segment.end - 1])


@pytest.mark.parametrize("kind", EXTENDED)
def test_adapters_and_int8_follow_the_reference(saved, kind):
    fused, plain, lora = load(saved(kind))[0], reference(saved(kind)), random_lora(saved(kind))
    some = {place: pair for place, pair in lora.items() if place[0].endswith(("up", "gate"))}
    for each in lora, some:
        found, expected = (
            Pages(d).last(TOKENS, adapter=d.adapter(each, 0.5)) for d in (fused, plain)
        )
        assert error(found, expected) < 2e-4 < 0.1 < error(Pages(fused).last(TOKENS), expected)

    # Rounding may change a token's experts, so most rows are near, and not each.
    rounded = load(saved(kind), weights="int8")[0]
    found, expected = (Stream(Pages(each), TOKENS).finish(15) for each in (rounded, plain))
    assert 1e-3 < np.median(list(map(error, found, expected))) < 0.4


def test_a_step_reads_one_slot_and_writes_another(saved):
    pages = Pages(load(saved("qwen3_5"))[0])
    stream = Stream(pages, TOKENS)
    pages.step(stream.next(9))
    segment = stream.next(9)
    before = segment.carry.before
    for carry in None, Carry(None, before), Carry(before, before), Carry(before, before[1:]):
        with pytest.raises(InvalidInput, match=r"slot|carry"):
            pages.step(segment._replace(carry=carry))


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
    assert bits(Pages(load(narrow)[0]).last(TOKENS)) == bits(Pages(load(wide)[0]).last(TOKENS))
    assert Weights(narrow).read_stored("expert_up", 0).values.dtype == torch.float8_e4m3fn

    name = f"model.layers.0.self_attn.q_proj.weight{suffix}"
    edit_tensors(narrow, lambda tensors: tensors.update({name: torch.ones(5, 7)}))
    with pytest.raises(InvalidInput, match="do not cover"):
        Weights(narrow).read("query", 0)
    with pytest.raises(NotFusable, match="float8"):
        Weights(edit_tensors(narrow, lambda tensors: tensors.pop(name))).read("query", 0)
