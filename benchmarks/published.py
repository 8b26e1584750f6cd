"""Checkpoints with the widths of published models, and random weights.

All but the first have fewer layers, to fit in memory. Those also have a small vocabulary, or the
head would be most of what a step reads.
"""

import json
import shutil
from math import prod

import torch
from safetensors.torch import save_file
from serving import MODEL

from tenuto.kernels.roles import EXPERTS
from tenuto.models.fused.config import architecture, language_model
from tenuto.models.fused.families import BARE
from tenuto.models.hub import find_folder

_CUT = {"vocab_size": 49152, "max_position_embeddings": 40960, "num_hidden_layers": 4}
CONFIGS = {
    "Qwen3-1.7B": {"model_type": "qwen3", "vocab_size": 151936, "num_hidden_layers": 28}
    | {"hidden_size": 2048, "intermediate_size": 6144, "tie_word_embeddings": True}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    "Qwen3-30B-A3B": _CUT
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True},
    "Qwen3.5-27B": _CUT
    | {"model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408}
    | {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48},
    "Qwen3.5-35B-A3B": _CUT
    | {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_attention_heads": 16}
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
    "gemma-4-26B-A4B": _CUT
    | {"model_type": "gemma4_text", "hidden_size": 2816, "intermediate_size": 2112}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704, "sliding_window": 1024, "attention_k_eq_v": True}
    | {"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
}
_NOISE = (torch.randn((1 << 20) + 7, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()


def describe(name):
    family, config, _ = language_model(CONFIGS[name])
    return family, architecture(family, config, tensors=1000)


def random_weight(family, shape, role, layer):
    size = shape.shape(role, layer)
    if role == "final_norm" and shape.tied:
        return torch.full(size, 0.1, dtype=torch.bfloat16)  # Or each token would predict itself.
    if len(size) == 1:
        offset = family.gain_offset if role.endswith("norm") else 0
        return torch.full(size, 1.0 - offset, dtype=torch.bfloat16)
    noise = _NOISE.roll(int(torch.randint(len(_NOISE), ())))
    # A token's own embedding then decides its experts, so that a batch spreads over all of them.
    if role == "embedding" and not shape.tied:
        noise = noise * 50
    return noise.repeat(prod(size) // len(noise) + 1)[: prod(size)].view(size)


def write_checkpoint(name, folder):
    """A shard for each layer, and one for the rest. The tokenizer is a small model's."""
    (family, shape), index = describe(name), {}
    ends = ("embedding", "final_norm") if shape.tied else ("embedding", "final_norm", "head")
    for number in range(shape.layers + 1):
        layer = number % shape.layers
        roles = ends if number == shape.layers else shape.roles(layer)
        weights = {role: random_weight(family, shape, role, layer) for role in roles}
        tensors, shard = _named(family, layer, weights), f"model-{number}.safetensors"
        save_file(tensors, folder / shard, metadata={"format": "pt"})
        index |= dict.fromkeys(tensors, shard)
    listing = {"metadata": {}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    for path in find_folder(MODEL).glob("tokenizer*"):
        shutil.copy(path, folder)


def _named(family, layer, weights):
    def module(role):
        return "lm_head" if role == "head" else f"model.{family.names[role].format(layer)}"

    tensors = {
        module(role) + ("" if role in BARE else ".weight"): weight
        for role, weight in weights.items()
        if role not in EXPERTS
    }
    if "router" in weights:
        gate, up, down = (weights[role] for role in EXPERTS)
        experts = module("expert_down")
        tensors |= {
            f"{experts}.gate_up_proj": torch.cat([gate, up], 1),
            f"{experts}.down_proj": down,
        }
    return tensors
