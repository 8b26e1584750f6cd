"""From a config.json to an architecture. Whatever the kernels would get wrong is refused."""

import math
from typing import Literal

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture, Rope, Sliding
from tenuto.kernels.roles import PROJECTIONS, Role
from tenuto.models.fused.families import FAMILIES, Family
from tenuto.models.fused.fp8 import require_fp8_or_none
from tenuto.models.fused.layers import as_gemma4, delta_net, experts, is_gemma4, layer_types
from tenuto.models.fused.rope import (
    FULL,
    SLIDING,
    layer_type_rope,
    max_context,
    partial_rope,
    shared_rope,
    split_ropes,
)
from tenuto.models.fused.settings import Settings, positive, section, size, unsupported
from tenuto.models.fused.wrappers import WRAPPERS, Nesting

# Settings that would change the arithmetic, and the only value of each that the kernels have,
# unless the family's defaults name the setting.
_NEUTRAL: Settings = {
    "auto_map": None,
    "per_layer_config": None,
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "sliding_window": None,
    "layer_types": None,
    "attention_chunk_size": None,
    "dual_chunk_attention_config": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "num_kv_shared_layers": 0,
    "attn_output_gate": True,
}

_BIASES: dict[str, tuple[Role, ...]] = {
    "attention_bias": ("query", "key", "value", "output"),
    "mlp_bias": ("gate", "up", "down"),
}


def language_model(config: Settings) -> tuple[Family, Settings, tuple[Nesting, ...]]:
    """Its family, its settings with the family's defaults, and where its tensors may be."""
    require_fp8_or_none(config)
    if wrapper := WRAPPERS.get(str(config.get("model_type"))):
        _require(config, _NEUTRAL | {"architectures": [wrapper.class_name]})
        text, tie = section(config, "text_config"), "tie_word_embeddings"
        if tie in wrapper.defaults:
            tied = config.get(tie, wrapper.defaults[tie])
        else:
            tied = config.get(tie) or text.get(tie)
        config = wrapper.defaults | text | {tie: tied, "architectures": None}
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        known = ", ".join([*FAMILIES, *WRAPPERS])
        raise unsupported("model_type", config.get("model_type"), f"one of {known}")
    fixed = {name: value for name, value in _NEUTRAL.items() if name not in family.defaults}
    _require(config, fixed | {"architectures": [family.class_name]})
    return family, family.defaults | config, (wrapper or family).nestings


def architecture(family: Family, config: Settings, tensors: int) -> Architecture:
    """`tensors` is how many the checkpoint has, which bounds the layers worth describing."""
    layers = size(config, "num_hidden_layers")
    if layers > tensors:
        raise InvalidInput(f"the checkpoint has too few tensors for {layers} layers")
    hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    kv_heads = size(config, "num_key_value_heads", heads)
    head_dim = size(config, "head_dim", hidden // heads)
    kinds = layer_types(family, config, layers)
    rope, sliding_rope = _ropes(family, config, head_dim)
    sliding = tuple(i for i, kind in enumerate(kinds) if kind == SLIDING)
    is_gated = family.shared_expert == "gated"
    optional = [role for name, roles in _BIASES.items() if config.get(name) for role in roles]
    scalar = "query_pre_attn_scalar"
    shape = Architecture(
        layers=layers,
        hidden=hidden,
        ffn=size(config, "shared_expert_intermediate_size" if is_gated else "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=size(config, "vocab_size"),
        max_context=max_context(config),
        norm_eps=positive(config, "rms_norm_eps", 1e-6),
        rope=rope,
        tied=bool(config.get("tie_word_embeddings")),
        sliding=Sliding(sliding, sliding_rope, size(config, "sliding_window")) if sliding else None,
        biased=tuple(role for role in PROJECTIONS if role in (*family.biased, *optional)),
        head_norms=family.head_norms,
        branch_norms=family.branch_norms,
        embedding_scale=math.sqrt(hidden) if family.scales_embedding else 1.0,
        query_divisor=positive(config, scalar) if scalar in family.defaults else None,
        activation=_activation(family, config),
        delta_net=delta_net(config, kinds),
        experts=experts(family, config, layers),
        attention_gate=family.attention_gate,
    )
    shape = as_gemma4(shape, config) if is_gemma4(family) else shape
    for group in shape.groups:
        if heads % group.kv_heads:
            raise unsupported("num_key_value_heads", group.kv_heads, f"a divisor of {heads} heads")
        if group.head_dim % 2:
            raise unsupported("head_dim", group.head_dim, "an even number, as RoPE turns pairs")
    return shape


def _ropes(family: Family, config: Settings, head_dim: int) -> tuple[Rope, Rope]:
    """Those of the full and of the sliding layers."""
    if is_gemma4(family):
        return layer_type_rope(config, FULL, head_dim), layer_type_rope(config, SLIDING, head_dim)
    if "rope_local_base_freq" in family.defaults:
        return split_ropes(config, head_dim)
    read = partial_rope if "partial_rotary_factor" in family.defaults else shared_rope
    return read(config, head_dim), read(config, head_dim)


def _require(config: Settings, values: Settings) -> None:
    for name, supported in values.items():
        if config.get(name) not in (None, supported):
            raise unsupported(name, config[name], repr(supported))


def _activation(family: Family, config: Settings) -> Literal["silu", "gelu_tanh"]:
    name = "hidden_activation" if "hidden_activation" in family.defaults else "hidden_act"
    match config.get(name) or family.defaults.get(name, "silu"):
        case "silu" | "swish":
            return "silu"
        case "gelu_pytorch_tanh" | "gelu_new":
            return "gelu_tanh"
        case other:
            raise unsupported(name, other, "silu or gelu_pytorch_tanh")
