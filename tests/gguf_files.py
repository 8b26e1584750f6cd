"""Writes a small checkpoint as GGUF, with the changes that llama.cpp's converter makes to it."""

import json
import re

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral"], "llama"),
    **{name: name for name in ("qwen2", "qwen3")},
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def write_gguf(folder, path, *, keys=None, edit=None, joined=False, **storing):
    """`keys` overrides metadata, and `edit` changes the tensors."""
    config = json.loads((folder / "config.json").read_text())
    arch = ARCHITECTURES[config["model_type"]]
    tensors = _tensors(folder, config, arch)
    if joined:
        _join(tensors, config["num_hidden_layers"])
    if edit:
        edit(tensors)
    metadata = {f"{arch}.{key}": value for key, value in _settings(config, arch).items()}
    metadata |= tokenizer_keys(folder) | (keys or {})
    return write_raw(path, arch, metadata, tensors, **storing)


def write_raw(path, arch, metadata, tensors, type=Type.F32, types=(), part=0):
    """`types` has another type for tensors whose names hold a key. `part` is a part's tensors."""
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", arch))
    writer.split_max_tensors = part
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        own = next((types[key] for key in types if key in name), type)
        fits = tensor.ndim > 1 and tensor.shape[-1] % gguf.GGML_QUANT_SIZES[own][0] == 0
        kind = own if fits and not re.search("gate_inp|conv1d", name) else Type.F32
        writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _settings(config, arch):
    keys = {
        key: config[name]
        for key, names in _KEYS.items()
        for name in names.split()
        if config.get(name) is not None
    }
    rope, kinds = (
        config.get("rope_parameters") or config.get("rope_scaling") or {},
        config.get("layer_types"),
    )
    keys["rope.freq_base"] = rope.get("full_attention", rope).get(
        "rope_theta", config.get("rope_theta")
    )
    if rope.get("rope_type") in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if arch.startswith("qwen35"):
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
    if arch == "gemma4":
        slides, full = [kind == "sliding_attention" for kind in kinds], _full_heads(config)
        own = len(kinds) - config["num_kv_shared_layers"]
        keys |= {
            "attention.sliding_window_pattern": slides,
            "attention.key_length": full["head_dim"],
            "attention.key_length_swa": config["head_dim"],
            "attention.head_count_kv": [
                (config if each else full)["num_key_value_heads"] for each in slides
            ],
            "feed_forward_length": [
                config["intermediate_size"] * (1 + (i >= own and config["use_double_wide_mlp"]))
                for i in range(len(kinds))
            ],
        }
    return keys


def _full_heads(config):
    return config | next(iter(config["per_layer_config"].values()))


def _tensors(folder, config, arch):
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names, tensors = gguf.get_tensor_name_map(known, config["num_hidden_layers"]), {}
    for name, tensor in _stacked(load_file(folder / "model.safetensors"), arch).items():
        name = name.replace("model.language_model.", "model.")
        name = name.replace("dt_bias", "dt_proj.bias").replace(
            "layer_scalar", "layer_scalar.weight"
        )
        name = name.replace("router.scale", "router.proj.scale")
        name = name.replace("router.per_expert_scale", "experts.down_proj.scale")
        target = names.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))
        tensors[target] = _changed(name, tensor.float(), config, arch)
    if arch == "gemma4":
        pairs = _full_heads(config)["head_dim"] // 2
        tensors["rope_freqs.weight"] = torch.where(torch.arange(pairs) < pairs // 4, 1, 1e30)
    return tensors


def _stacked(tensors, arch):
    """With a tensor for each projection of all the experts. Gemma 4 keeps gate and up joined."""
    stacks = {}
    for name in sorted(tensors, key=lambda name: (len(name), name)):
        if (stack := re.sub(r"experts\.\d+\.", "experts.", name)) != name:
            stacks.setdefault(stack, []).append(tensors.pop(name))
        elif name.endswith("gate_up_proj") and arch != "gemma4":
            for part, tensor in zip(("gate", "up"), tensors.pop(name).chunk(2, 1), strict=True):
                tensors[name.replace("gate_up", part) + ".weight"] = tensor
        elif name.endswith("_proj"):
            tensors[name + ".weight"] = tensors.pop(name)
    return tensors | {name: torch.stack(each) for name, each in stacks.items()}


def _changed(name, tensor, config, arch):
    if arch == "llama" and re.search(r"[qk]_proj", name):
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if "linear_attn" in name and not name.endswith("norm.weight"):
        key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        tensor = -tensor.exp() if "A_log" in name else tensor.squeeze()
        rows = tensor.T if "out_proj" in name else tensor
        start = 2 * key_heads * config["linear_key_head_dim"] * bool(re.search("qkv|conv", name))
        values = rows[start:].unflatten(0, (key_heads, heads // key_heads, -1)).transpose(0, 1)
        rows = torch.cat([rows[:start], values.flatten(0, 2)])
        return rows.T if "out_proj" in name else rows
    adds_one = arch in ("gemma3", "qwen35", "qwen35moe") and "linear_attn" not in name
    return tensor + 1 if adds_one and name.endswith("norm.weight") else tensor


def _join(tensors, layers):
    for whole, parts in _JOINED.items():
        for stem in (f"blk.{i}.{{}}.{end}" for i in range(layers) for end in ("weight", "bias")):
            if all(stem.format(part) in tensors for part in parts):
                pieces = [tensors.pop(stem.format(part)) for part in parts]
                tensors[stem.format(whole)] = torch.cat(pieces, -2 if pieces[0].ndim > 1 else 0)


def tokenizer_keys(folder):
    content = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    ids, added = content["model"]["vocab"], {each["id"] for each in content["added_tokens"]}
    merges = [m if isinstance(m, str) else " ".join(m) for m in content["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm" if merges else "gpt-2",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [3 if id in added else 1 for id in range(len(ids))],
        "tokenizer.ggml.merges": merges or ["no merge"],  # A list cannot be empty.
        "tokenizer.ggml.bos_token_id": ids[settings["bos_token"]],
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.chat_template": settings["chat_template"],
    }
