"""From a GGUF file's keys to an architecture. Whatever the kernels would get wrong is refused."""

import math
from dataclasses import replace
from typing import Any

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture, DeltaNet, Experts, Sliding
from tenuto.kernels.roles import PROJECTIONS
from tenuto.models.fused.families import FAMILIES, Family
from tenuto.models.gguf.file import GGUFFile
from tenuto.models.gguf.rope import full_rope, max_context, sliding_rope
from tenuto.models.gguf.tensors import tensor_name

ARCHITECTURES = {
    "llama": "llama",
    "mistral3": "mistral",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
}
"""The family of each of llama.cpp's architectures."""

_NOT_MODELS = {
    "adapter": "a LoRA adapter; name its base model, and give the adapter in PEFT's layout",
    "mmproj": "an encoder of images or sound (mmproj); name the language model's file",
    "imatrix": "calibration data (imatrix); name the language model's file",
}
# Keys that would change the arithmetic, and the only value of each that the kernels have.
_NEUTRAL = {
    "{arch}.attention.causal": True,
    "{arch}.pooling_type": 0,
    "{arch}.attention.max_alibi_bias": 0,
    "{arch}.attention.clamp_kqv": 0,
    "{arch}.attention.scale": 0,
    "{arch}.attn_logit_softcapping": 0,
    "{arch}.rope.scaling.alpha": 0,
    "{arch}.expert_gating_func": 1,
    "prism.hadamard.version": 0,
}
_FFN, _KV_HEADS = "{arch}.feed_forward_length", "{arch}.attention.head_count_kv"


def family_of(file: GGUFFile) -> Family:
    kind = "mmproj" if file.arch == "clip" else file.get("general.type", str, "model")
    if kind in _NOT_MODELS:
        raise InvalidInput(f"{file.path} is not a model but {_NOT_MODELS[kind]}")
    if file.arch not in ARCHITECTURES:
        raise file.unsupported("general.architecture", f"one of {', '.join(ARCHITECTURES)}")
    for key, supported in _NEUTRAL.items():
        if file.raw(key) not in (None, supported):
            raise file.unsupported(key, "a model without it")
    return FAMILIES[ARCHITECTURES[file.arch]]


def architecture(file: GGUFFile, family: Family) -> Architecture:
    # The last blocks may be a head that drafts tokens.
    drafting = file.size("{arch}.nextn_predict_layers", 0, least=0)
    layers = file.size("{arch}.block_count", least=drafting + 1) - drafting
    if layers > len(file.tensors):
        raise InvalidInput(f"{file.path} has too few tensors for {layers} layers")
    hidden, heads = file.size("{arch}.embedding_length"), file.size("{arch}.attention.head_count")
    head_dim = _head_dim(file, "", hidden // heads)
    experts = _experts(file, family, layers)
    is_gated = family.shared_expert == "gated"
    cap = "{arch}.final_logit_softcapping"
    shape = Architecture(
        layers=layers,
        hidden=hidden,
        ffn=_at(file, "{arch}.expert_shared_feed_forward_length" if is_gated else _FFN, 0),
        heads=heads,
        kv_heads=_at(file, _KV_HEADS, 0, heads),
        head_dim=head_dim,
        vocab_size=file.entry("token_embd.weight").shape[0],
        max_context=max_context(file),
        norm_eps=file.positive("{arch}.attention.layer_norm_rms_epsilon"),
        rope=full_rope(file, head_dim),
        tied="output.weight" not in file.tensors,
        head_norms=family.head_norms,
        branch_norms=family.branch_norms,
        embedding_scale=math.sqrt(hidden) if family.scales_embedding else 1.0,
        delta_net=_delta_net(file, layers) if family.attention_gate else None,
        experts=experts,
        attention_gate=family.attention_gate,
        logit_cap=file.positive(cap) if file.raw(cap) else None,
    )
    if file.arch == "gemma3":
        shape = _as_gemma3(shape, file)
    elif file.arch == "gemma4":
        shape = _as_gemma4(shape, file)
    for group in shape.groups:
        if heads % group.kv_heads:
            raise file.malformed(_KV_HEADS, f"a divisor of {heads} heads")
    joined = ("query", "key", "value") if "blk.0.attn_qkv.bias" in file.tensors else ()
    biased = [
        role
        for role in PROJECTIONS
        if role in joined or tensor_name(family, role, 0, bias=True) in file.tensors
    ]
    return replace(shape, biased=tuple(biased))


def _at(file: GGUFFile, key: str, layer: int, default: int | None = None) -> int:
    """Some sizes may be given for each layer. The tensors' shapes show whether the rest agree."""
    if not isinstance(file.raw(key), list):
        return file.size(key, default)
    size = file.items(key, int, file.size("{arch}.block_count"))[layer]
    if size < 1:
        raise file.malformed(key, "a positive integer for each layer")
    return size


def _head_dim(file: GGUFFile, suffix: str, default: int | None = None) -> int:
    keys, values = (f"{{arch}}.attention.{each}_length{suffix}" for each in ("key", "value"))
    if (width := file.size(keys, default)) % 2:
        raise file.malformed(keys, "an even number, as RoPE turns pairs")
    if file.size(values, width) != width:
        raise file.unsupported(values, f"the same as for keys, {width}")
    return width


def _marked(file: GGUFFile, key: str, layers: int, period: int) -> tuple[int, ...]:
    """The layers that a list marks, or else all but the last of each period."""
    marks: list[Any] = [(i + 1) % period for i in range(layers)]
    if isinstance(file.raw(key), list):
        marks = file.raw(key)
        if len(marks) < layers:
            raise file.malformed(key, f"a list of {layers} items")
    return tuple(i for i in range(layers) if marks[i])


def _experts(file: GGUFFile, family: Family, layers: int) -> Experts | None:
    routed = tuple(i for i in range(layers) if tensor_name(family, "router", i) in file.tensors)
    if not routed:
        return None
    count, key = file.size("{arch}.expert_count"), "{arch}.expert_used_count"
    if (chosen := file.size(key)) > count:
        raise file.malformed(key, f"at most the {count} experts")
    # Mixtral's experts have no size of their own.
    key = "{arch}.expert_feed_forward_length"
    ffn = _at(file, key if file.has(key) else _FFN, routed[0])
    return Experts(routed, count, chosen, ffn, shared=family.shared_expert)


def _delta_net(file: GGUFFile, layers: int) -> DeltaNet | None:
    key, period = "{arch}.attention.recurrent_layers", "{arch}.full_attention_interval"
    if not (recurrent := _marked(file, key, layers, file.size(period, 4))):
        return None
    if len(recurrent) == layers:
        raise file.unsupported(key if file.has(key) else period, "a layer of attention")
    key_heads, heads = file.size("{arch}.ssm.group_count"), file.size("{arch}.ssm.time_step_rank")
    if heads % key_heads:
        raise file.malformed("{arch}.ssm.group_count", f"a divisor of {heads}")
    return DeltaNet(
        layers=recurrent,
        key_heads=key_heads,
        value_heads=heads,
        key_dim=file.size("{arch}.ssm.state_size"),
        value_dim=file.size("{arch}.ssm.inner_size", least=heads) // heads,
        taps=file.size("{arch}.ssm.conv_kernel"),
        tiled=heads > key_heads,
    )


def _sliding(file: GGUFFile, layers: int, head_dim: int) -> Sliding | None:
    key = "{arch}.attention.sliding_window_pattern"
    period = 6 if isinstance(file.raw(key), list) else file.size(key, 6)
    window = file.size("{arch}.attention.sliding_window", 0, least=0)
    marked = _marked(file, key, layers, period)
    return Sliding(marked, sliding_rope(file, head_dim), window) if window and marked else None


def _as_gemma3(shape: Architecture, file: GGUFFile) -> Architecture:
    # No key has the scale of the queries. llama.cpp knows the 27B model's by its 62 layers.
    return replace(
        shape,
        sliding=_sliding(file, shape.layers, shape.head_dim),
        query_divisor=float(shape.hidden // shape.heads if shape.layers == 62 else shape.head_dim),
        activation="gelu_tanh",
    )


def _as_gemma4(shape: Architecture, file: GGUFFile) -> Architecture:
    """The plain keys describe the layers that do not slide."""
    head_dim, layers = _head_dim(file, "_swa"), shape.layers
    sliding = _sliding(file, layers, head_dim)
    if not sliding or len(sliding.layers) == layers:
        raise file.unsupported("{arch}.attention.sliding_window_pattern", "both types of layer")
    first_sliding, first_full = sliding.layers[0], min({*range(layers)} - {*sliding.layers})
    shared = file.size(key := "{arch}.attention.shared_kv_layers", 0, least=0)
    if max(first_sliding, first_full) >= layers - shared:
        raise file.unsupported(key, "keys for each type of layer")
    values = {f"blk.{first_full}.attn_{each}.weight" for each in ("v", "qkv")}
    last_ffn = _at(file, _FFN, layers - 1)
    return replace(
        shape,
        kv_heads=_at(file, _KV_HEADS, first_sliding, shape.heads),
        head_dim=head_dim,
        sliding=sliding,
        query_divisor=1.0,
        activation="gelu_tanh",
        full_heads=(_at(file, _KV_HEADS, first_full, shape.heads), shape.head_dim),
        value_norm=True,
        keys_as_values=values.isdisjoint(file.tensors),
        shared_kv_layers=shared,
        shared_kv_ffn=last_ffn if last_ffn != shape.ffn else None,
        layer_inputs=file.size("{arch}.embedding_length_per_layer_input", 0, least=0),
        layer_scales="blk.0.layer_output_scale.weight" in file.tensors,
    )
