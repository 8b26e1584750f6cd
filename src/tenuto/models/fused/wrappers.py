"""Multimodal models whose language model the fused decoders run, and where each keeps it."""

from dataclasses import dataclass

from tenuto.models.fused.settings import Settings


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
    """transformers has saved some in more than one way. The first that fits is taken."""


QWEN3_5_NESTINGS = tuple(
    # "mtp" is a head that drafts tokens.
    Nesting(decoder, others=("model.visual.", "mtp."))
    for decoder in ("model.language_model.", "model.")
)
_GEMMA4_OTHERS = (
    *("model.vision_tower.", "model.embed_vision."),
    *("model.audio_tower.", "model.embed_audio."),
)
GEMMA4_NESTINGS = tuple(
    Nesting(decoder, others=_GEMMA4_OTHERS) for decoder in ("model.language_model.", "model.")
)
_LLAVA_NESTINGS = (
    Nesting(
        "language_model.model.",
        "language_model.lm_head",
        ("vision_tower.", "multi_modal_projector."),
    ),
    Nesting(
        "model.language_model.", others=("model.vision_tower.", "model.multi_modal_projector.")
    ),
)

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
        _LLAVA_NESTINGS,
    ),
    "mistral3": Wrapper(
        "Mistral3ForConditionalGeneration",
        {"model_type": "mistral", "tie_word_embeddings": True},
        _LLAVA_NESTINGS,
    ),
    "gemma4": Wrapper(
        "Gemma4ForConditionalGeneration",
        {"model_type": "gemma4_text", "tie_word_embeddings": True},
        GEMMA4_NESTINGS,
    ),
    "qwen3_5": Wrapper(
        "Qwen3_5ForConditionalGeneration", {"model_type": "qwen3_5_text"}, QWEN3_5_NESTINGS
    ),
    "qwen3_5_moe": Wrapper(
        "Qwen3_5MoeForConditionalGeneration", {"model_type": "qwen3_5_moe_text"}, QWEN3_5_NESTINGS
    ),
}
