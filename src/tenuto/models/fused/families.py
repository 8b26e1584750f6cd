"""The families of models that the fused decoders run, by what sets each apart from Llama."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tenuto.kernels.architecture import Role
from tenuto.models.fused.settings import Settings, size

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
}
"""The module that holds each weight, below the decoder's own."""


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
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "hidden_activation": "gelu_pytorch_tanh",
            "attention_bias": False,
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "layer_types": None,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
        },
        slides=lambda config, layer: (layer + 1) % size(config, "sliding_window_pattern") > 0,
        head_norms=True,
        branch_norms=True,
        scales_embedding=True,
        gain_offset=1.0,
        names=NAMES
        | {
            "output_norm": "layers.{}.post_attention_layernorm",
            "mlp_norm": "layers.{}.pre_feedforward_layernorm",
            "down_norm": "layers.{}.post_feedforward_layernorm",
        },
    ),
}


@dataclass(frozen=True)
class Nesting:
    """Where a checkpoint keeps its language model."""

    decoder: str = "model."
    head: str = "lm_head"
    others: tuple[str, ...] = ()
    """How the names of its other parts' tensors start."""
    runs_others: bool = False


@dataclass(frozen=True)
class Wrapper:
    """A model that holds a language model, which its `text_config` describes."""

    class_name: str
    defaults: Settings
    nestings: tuple[Nesting, ...]
    """transformers has saved some in more than one way."""


WRAPPERS = {
    "smolvlm": Wrapper(
        "SmolVLMForConditionalGeneration",
        {"model_type": "llama", "tie_word_embeddings": False},
        (
            Nesting(
                "model.text_model.",
                others=("model.vision_model.", "model.connector."),
                runs_others=True,
            ),
        ),
    ),
    "gemma3": Wrapper(
        "Gemma3ForConditionalGeneration",
        {"model_type": "gemma3_text", "tie_word_embeddings": True},
        (
            Nesting(
                "language_model.model.",
                "language_model.lm_head",
                ("vision_tower.", "multi_modal_projector."),
            ),
            Nesting(
                "model.language_model.",
                others=("model.vision_tower.", "model.multi_modal_projector."),
            ),
        ),
    ),
}
