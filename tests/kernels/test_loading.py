import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tenuto.errors import InvalidInput, NotFound
from tenuto.models.fused import load_decoder
from tests.kernels.harness import ODD, Pages, bits, edit_config, edit_tensors, prompt, reference
from tests.tiny_models import tiny_llama

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def load(folder, **options):
    return load_decoder(folder, **{"kv_dtype": torch.float32} | options)


def assert_matches_transformers(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([prompt(150)])).logits[0, -1].detach().numpy()
    for decoder in (load(folder)[0], reference(folder)):
        assert np.abs(Pages(decoder).last(prompt(150)).values - expected).max() < 1e-4


@pytest.mark.parametrize(
    "config",
    [
        ODD,
        {"tie_word_embeddings": True, "rms_norm_eps": 0.01},
        {"rope_scaling": LLAMA3, "rope_theta": 500.0},
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 3.0}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}},
    ],
)
def test_logits_match_transformers(tmp_path, config):
    assert_matches_transformers(tiny_llama(tmp_path, **config))


def test_mixed_precisions_are_each_kept(tmp_path):
    def mix(tensors):
        for i, name in enumerate(sorted(tensors)):
            tensors[name] = tensors[name].to([torch.float16, torch.bfloat16, torch.float32][i % 3])

    assert_matches_transformers(edit_tensors(tiny_llama(tmp_path, dtype=torch.float32), mix))


def test_bfloat16_stored_as_float32_is_packed_narrow_and_changes_no_bit(tmp_path):
    def widen(tensors):
        tensors.update({name: tensor.float() for name, tensor in tensors.items()})

    narrow = load(tiny_llama(tmp_path))[0]
    wide = load(edit_tensors(tmp_path, widen))[0]
    assert wide._packer._free.size == narrow._packer._free.size
    assert bits(Pages(wide).last(prompt(40))) == bits(Pages(narrow).last(prompt(40)))


def test_a_stored_head_that_differs_overrules_tying(tmp_path):
    assert_matches_transformers(edit_config(tiny_llama(tmp_path), tie_word_embeddings=True))


def test_identity_ignores_path_sharding_and_bookkeeping(tmp_path):
    folder = tiny_llama(tmp_path / "first", tie_word_embeddings=True)
    expected = load(folder)[1]
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(tmp_path / "second", max_shard_size="40KB")
    assert len(list((tmp_path / "second").glob("*.safetensors"))) > 2
    assert load(tmp_path / "second")[1] == expected

    def add_copies(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)

    config = edit_tensors(folder, add_copies) / "config.json"
    config.write_text(config.read_text() + "\r\n", encoding="utf-8-sig")
    assert load(folder)[1] == expected


def test_identity_names_what_changed(tmp_path):
    folder = tiny_llama(tmp_path)
    first_decoder, first = load(folder)

    def changed(**options):
        return {name for name, value in load(folder, **options)[1].items() if value != first[name]}

    assert changed(kv_dtype=torch.float16) == changed(weights="int8") == {"dtype"}
    assert load(folder, weights="int8")[0].arithmetic != first_decoder.arithmetic
    edit_config(folder, rope_theta=10001.0)
    assert changed() == {"config"}
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][5, 5].add_(1))
    assert changed() == {"config", "weights"}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gemma"}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "lacks"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 2.0}}, "rope_type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0}}, "high_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"head_dim": 10**12}, "q_proj"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"intermediate_size": 127}, "gate_proj"),
        ({"num_hidden_layers": 3}, "lacks"),
        ({"num_hidden_layers": 1}, "unknown"),
        ({"num_hidden_layers": 10**9}, "too few"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(tmp_path, config, named):
    with pytest.raises(InvalidInput, match=named):
        load(edit_config(tiny_llama(tmp_path), **config))


def test_bad_files_and_options_are_refused(tmp_path):
    with pytest.raises(NotFound, match=r"config\.json"):
        load(tmp_path)
    with pytest.raises(InvalidInput, match="int3"):
        load(tiny_llama(tmp_path), weights="int3")
    edit_tensors(tmp_path, lambda tensors: tensors.update({"model.norm.weight": torch.arange(64)}))
    with pytest.raises(InvalidInput, match="int64"):
        load(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InvalidInput, match="damaged"):
        load(tmp_path)
    weights.unlink()
    with pytest.raises(NotFound, match="safetensors"):
        load(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InvalidInput, match="not valid JSON"):
        load(tmp_path)


MEASURE_LOADING = """
import re, sys, torch
from pathlib import Path
from tenuto.models.fused import load_decoder

def kibibytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

load_decoder(Path(sys.argv[1]), kv_dtype=torch.float16)
before = kibibytes("VmRSS")
load_decoder(Path(sys.argv[2]), kv_dtype=torch.float16)
assert "transformers" not in sys.modules
print(1024 * (kibibytes("VmHWM") - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_loading_holds_one_copy_of_the_weights_and_imports_no_transformers(tmp_path):
    small = tiny_llama(tmp_path / "small")
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 16}
    large = tiny_llama(tmp_path / "large", vocab_size=32768, tie_word_embeddings=True, **sizes)
    load(small)  # Compiling would raise the peak.
    growth = subprocess.check_output([sys.executable, "-c", MEASURE_LOADING, small, large])
    assert int(growth) < 1.2 * (large / "model.safetensors").stat().st_size
