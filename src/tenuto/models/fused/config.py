"""From a config.json to an architecture. Whatever the kernels would get wrong is refused."""

import math
from typing import Literal

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import PROJECTIONS, Architecture, LayerGroup, Role, Rope
from tenuto.models.fused.families import FAMILIES, WRAPPERS, Family, Nesting
from tenuto.models.fused.rope import FULL, SLIDING, max_context, shared_rope, split_ropes
from tenuto.models.fused.settings import Settings, positive, section, size, unsupported

# Settings that would change the arithmetic, and the only value of each that the kernels have,
# unless the family's defaults name the setting.
_NEUTRAL: Settings = {
    "auto_map": None,
    "quantization_config": None,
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
}

_BIASES: dict[str, tuple[Role, ...]] = {
    "attention_bias": ("query", "key", "value", "output"),
    "mlp_bias": ("gate", "up", "down"),
}


def language_model(config: Settings) -> tuple[Family, Settings, tuple[Nesting, ...]]:
    """Its family, its settings with the family's defaults, and where its tensors may be."""
    nestings: tuple[Nesting, ...] = (Nesting(),)
    if wrapper := WRAPPERS.get(str(config.get("model_type"))):
        _require(config, _NEUTRAL | {"architectures": [wrapper.class_name]})
        tied = config.get("tie_word_embeddings", wrapper.defaults["tie_word_embeddings"])
        outer = {"tie_word_embeddings": tied, "architectures": None}
        config = wrapper.defaults | section(config, "text_config") | outer
        nestings = wrapper.nestings
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        known = ", ".join([*FAMILIES, *WRAPPERS])
        raise unsupported("model_type", config.get("model_type"), f"one of {known}")
    fixed = {name: value for name, value in _NEUTRAL.items() if name not in family.defaults}
    _require(config, fixed | {"architectures": [family.class_name]})
    return family, family.defaults | config, nestings


def architecture(family: Family, config: Settings, tensors: int) -> Architecture:
    """`tensors` is how many the checkpoint has, which bounds the layers worth describing."""
    layers = size(config, "num_hidden_layers")
    if layers > tensors:
        raise InvalidInput(f"the checkpoint has too few tensors for {layers} layers")
    hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    kv_heads = size(config, "num_key_value_heads", heads)
    head_dim = size(config, "head_dim", hidden // heads)
    if heads % kv_heads:
        raise unsupported("num_key_value_heads", kv_heads, f"a divisor of the {heads} heads")
    if head_dim % 2:
        raise unsupported("head_dim", head_dim, "an even number, as RoPE turns pairs")
    if "rope_local_base_freq" in family.defaults:
        rope, sliding_rope = split_ropes(config, head_dim)
    else:
        rope = sliding_rope = shared_rope(config, head_dim)
    optional = [role for name, roles in _BIASES.items() if config.get(name) for role in roles]
    scalar = "query_pre_attn_scalar"
    return Architecture(
        layers=layers,
        hidden=hidden,
        ffn=size(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=size(config, "vocab_size"),
        max_context=max_context(config),
        norm_eps=positive(config, "rms_norm_eps", 1e-6),
        rope=rope,
        tied=bool(config.get("tie_word_embeddings")),
        sliding=_sliding(family, config, layers, sliding_rope),
        biased=tuple(role for role in PROJECTIONS if role in (*family.biased, *optional)),
        head_norms=family.head_norms,
        branch_norms=family.branch_norms,
        embedding_scale=math.sqrt(hidden) if family.scales_embedding else 1.0,
        query_divisor=positive(config, scalar) if scalar in family.defaults else None,
        activation=_activation(family, config),
    )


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


def _sliding(family: Family, config: Settings, layers: int, rope: Rope) -> LayerGroup | None:
    switched_off = "use_sliding_window" in family.defaults and not config["use_sliding_window"]
    has_window = config.get("sliding_window") is not None and not switched_off
    kinds = config.get("layer_types")
    if kinds is None:
        if not has_window and "sliding_window_pattern" not in family.defaults:
            return None
        kinds = [SLIDING if family.slides(config, i) else FULL for i in range(layers)]
    known = (FULL, SLIDING) if has_window else (FULL,)
    if not (isinstance(kinds, list) and len(kinds) == layers and all(k in known for k in kinds)):
        raise unsupported("layer_types", kinds, f"{' or '.join(known)} for each of {layers} layers")
    sliding = tuple(i for i, kind in enumerate(kinds) if kind == SLIDING)
    return LayerGroup(sliding, rope, size(config, "sliding_window")) if sliding else None
