"""The families of models that the fused decoders run, by what sets each apart from Llama."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tenuto.kernels.roles import EXPERTS, Role
from tenuto.models.fused.settings import Settings, size
from tenuto.models.fused.wrappers import GEMMA4_NESTINGS, QWEN3_5_NESTINGS, Nesting

NAMES: dict[Role, str] = {
    "embedding": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "query_norm": "layers.{}.self_attn.q_norm",
    "key_norm": "layers.{}.self_attn.k_norm",
    "output": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "final_norm": "norm",
    "delta_qkv": "layers.{}.linear_attn.in_proj_qkv",
    "delta_gate": "layers.{}.linear_attn.in_proj_z",
    "delta_beta": "layers.{}.linear_attn.in_proj_b",
    "delta_step": "layers.{}.linear_attn.in_proj_a",
    "delta_conv": "layers.{}.linear_attn.conv1d",
    "delta_step_bias": "layers.{}.linear_attn.dt_bias",
    "delta_log_rate": "layers.{}.linear_attn.A_log",
    "delta_gain": "layers.{}.linear_attn.norm",
    "delta_output": "layers.{}.linear_attn.out_proj",
    "router": "layers.{}.mlp.gate",
    **dict.fromkeys(EXPERTS, "layers.{}.mlp.experts"),
}
"""The module that holds each weight, below the decoder's own."""

BARE: tuple[Role, ...] = (
    "delta_step_bias",
    "delta_log_rate",
    "router_norm",
    "expert_scales",
    "layer_scale",
)
"""These are named as tensors, and not as modules that have a `weight`."""

_GEMMA3_NAMES: dict[Role, str] = NAMES | {
    "output_norm": "layers.{}.post_attention_layernorm",
    "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    "down_norm": "layers.{}.post_feedforward_layernorm",
}
_GEMMA4_NAMES: dict[Role, str] = _GEMMA3_NAMES | {
    "layer_scale": "layers.{}.layer_scalar",
    "router": "layers.{}.router.proj",
    "router_norm": "layers.{}.router.scale",
    "expert_scales": "layers.{}.router.per_expert_scale",
    **dict.fromkeys(EXPERTS, "layers.{}.experts"),
    "shared_output_norm": "layers.{}.post_feedforward_layernorm_1",
    "expert_input_norm": "layers.{}.pre_feedforward_layernorm_2",
    "expert_output_norm": "layers.{}.post_feedforward_layernorm_2",
    "input_embedding": "embed_tokens_per_layer",
    "input_projection": "per_layer_model_projection",
    "input_norm": "per_layer_projection_norm",
    "input_gate": "layers.{}.per_layer_input_gate",
    "input_output": "layers.{}.per_layer_projection",
    "input_output_norm": "layers.{}.post_per_layer_input_norm",
}
_SHARED_EXPERT_NAMES: dict[Role, str] = NAMES | {
    "gate": "layers.{}.mlp.shared_expert.gate_proj",
    "up": "layers.{}.mlp.shared_expert.up_proj",
    "down": "layers.{}.mlp.shared_expert.down_proj",
    "shared_gate": "layers.{}.mlp.shared_expert_gate",
}


@dataclass(frozen=True)
class Family:
    class_name: str
    defaults: Settings
    """transformers' values for settings that a config.json leaves out. A setting that is optional
    among the families counts only for those that have it here."""
    slides: Callable[[Settings, int], bool] = lambda _config, _layer: False
    """Whether a layer has the sliding window, where `layer_types` does not say."""
    biased: tuple[Role, ...] = ()
    """The projections that always have a bias."""
    head_norms: bool = False
    branch_norms: bool = False
    scales_embedding: bool = False
    gain_offset: float = 0.0
    """Norms multiply by their weight plus this."""
    names: dict[Role, str] = field(default_factory=lambda: NAMES)
    nestings: tuple[Nesting, ...] = (Nesting(),)
    attention_gate: bool = False
    shared_expert: Literal["gated", "normed"] | None = None


def _late_layers_slide(config: Settings, layer: int) -> bool:
    return layer >= size(config, "max_window_layers", least=0)


_QWEN: Settings = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "layer_types": None,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN3_5: Settings = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "attention_bias": False,
    "partial_rotary_factor": 0.25,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_GEMMA: Settings = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "layer_types": None,
}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"attention_bias": False, "mlp_bias": False}),
    "mistral": Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        slides=lambda _config, _layer: True,
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM", _QWEN, slides=_late_layers_slide, biased=("query", "key", "value")
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128, "attention_bias": False},
        slides=_late_layers_slide,
        head_norms=True,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        {
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "attention_bias": False,
            "use_sliding_window": False,
            "sliding_window": 4096,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        },
        slides=lambda _config, _layer: True,
        head_norms=True,
    ),
    "qwen3_5_text": Family(
        "Qwen3_5ForCausalLM",
        _QWEN3_5 | {"num_key_value_heads": 4},
        head_norms=True,
        gain_offset=1.0,
        nestings=QWEN3_5_NESTINGS,
        attention_gate=True,
    ),
    "qwen3_5_moe_text": Family(
        "Qwen3_5MoeForCausalLM",
        _QWEN3_5
        | {
            "num_key_value_heads": 2,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
        head_norms=True,
        gain_offset=1.0,
        names=_SHARED_EXPERT_NAMES,
        nestings=QWEN3_5_NESTINGS,
        attention_gate=True,
        shared_expert="gated",
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _GEMMA
        | {
            "vocab_size": 262208,
            "num_hidden_layers": 26,
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
        },
        slides=lambda config, layer: (layer + 1) % size(config, "sliding_window_pattern") > 0,
        head_norms=True,
        branch_norms=True,
        scales_embedding=True,
        gain_offset=1.0,
        names=_GEMMA3_NAMES,
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        _GEMMA
        | {
            "vocab_size": 262144,
            "num_hidden_layers": 30,
            "sliding_window": 512,
            "rope_parameters": None,
            "global_head_dim": 512,
            "per_layer_config": None,
            "num_kv_shared_layers": 0,
            "vocab_size_per_layer_input": 262144,
            "hidden_size_per_layer_input": 256,
            "final_logit_softcapping": None,
            "use_bidirectional_attention": None,
            "enable_moe_block": False,
        },
        slides=lambda _config, layer: (layer + 1) % 6 > 0,
        head_norms=True,
        branch_norms=True,
        scales_embedding=True,
        names=_GEMMA4_NAMES,
        nestings=GEMMA4_NESTINGS,
        shared_expert="normed",
    ),
}
