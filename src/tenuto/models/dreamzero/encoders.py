"""The instruction's and the first frame's encoders: umT5 and CLIP, as transformers has them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import CLIPVisionConfig, CLIPVisionModel, UMT5Config, UMT5EncoderModel

from tenuto.models.dreamzero.checkpoint import Weights
from tenuto.models.wan import text

_TEXT_NAMES = [
    (r"^token_embedding", "shared"),
    (r"^norm", "encoder.final_layer_norm"),
    (r"^blocks\.(\d+)", r"encoder.block.\1.layer"),
    (r"\.norm1", ".0.layer_norm"),
    (r"\.attn", ".0.SelfAttention"),
    (r"\.pos_embedding\.embedding", ".0.SelfAttention.relative_attention_bias"),
    (r"\.norm2", ".1.layer_norm"),
    (r"\.ffn\.gate\.0", ".1.DenseReluDense.wi_0"),
    (r"\.ffn\.fc1", ".1.DenseReluDense.wi_1"),
    (r"\.ffn\.fc2", ".1.DenseReluDense.wo"),
]
_IMAGE_NAMES = [
    (r"^cls_embedding", "embeddings.class_embedding"),
    (r"^pos_embedding", "embeddings.position_embedding.weight"),
    (r"^patch_embedding", "embeddings.patch_embedding"),
    (r"^pre_norm", "pre_layrnorm"),
    (r"^post_norm", "post_layernorm"),
    (r"^transformer", "encoder.layers"),
    (r"\.norm(\d)", r".layer_norm\1"),
    (r"\.attn\.proj", ".self_attn.out_proj"),
    (r"\.mlp\.0", ".mlp.fc1"),
    (r"\.mlp\.2", ".mlp.fc2"),
]
_CLIP_PIXELS = 224
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class TextEncoder:
    def __init__(self, weights: Weights, length: int) -> None:
        vocabulary, width = weights.shape("text_encoder.token_embedding.weight")
        buckets, heads = weights.shape("text_encoder.blocks.0.pos_embedding.embedding.weight")
        settings = {
            "vocab_size": vocabulary,
            "d_model": width,
            "d_kv": weights.shape("text_encoder.blocks.0.attn.q.weight")[0] // heads,
            "d_ff": weights.shape("text_encoder.blocks.0.ffn.fc1.weight")[0],
            "num_layers": weights.count("text_encoder.blocks."),
            "num_heads": heads,
            "relative_attention_num_buckets": buckets,
            "feed_forward_proj": "gated-gelu",
        }
        with torch.device("meta"):
            model = UMT5EncoderModel(UMT5Config.from_dict(settings))
        tensors = weights.read("text_encoder.", _TEXT_NAMES)
        tensors["encoder.embed_tokens.weight"] = tensors["shared.weight"]
        self.model = weights.fill(model, tensors)
        self.length = length

    def __call__(self, ids: Sequence[int]) -> Tensor:
        return text.encode(self.model, ids, self.length)


class ImageEncoder:
    def __init__(self, weights: Weights) -> None:
        prefix = "image_encoder.model.visual."
        width = weights.shape(prefix + "cls_embedding")[-1]
        positions = weights.shape(prefix + "pos_embedding")[1]
        settings = {
            "hidden_size": width,
            "intermediate_size": 4 * width,
            # The features are those of the last layer but one.
            "num_hidden_layers": weights.count(prefix + "transformer.") - 1,
            "num_attention_heads": 16,
            "image_size": _CLIP_PIXELS,
            "patch_size": 14,
            "hidden_act": "gelu",
        }
        with torch.device("meta"):
            whole = CLIPVisionModel(CLIPVisionConfig.from_dict(settings))
        model = getattr(whole, "vision_model", whole)  # Older transformers nest it.
        model.embeddings.position_ids = torch.arange(positions, device=weights.device)[None]

        tensors = weights.read(prefix, _IMAGE_NAMES)
        tensors["embeddings.class_embedding"].squeeze_((0, 1))
        tensors["embeddings.position_embedding.weight"].squeeze_(0)
        for name in [name for name in tensors if "attn.to_qkv" in name]:
            for part, third in zip("qkv", tensors.pop(name).chunk(3), strict=True):
                tensors[name.replace("attn.to_qkv", f"self_attn.{part}_proj")] = third
        self.model = weights.fill(model, tensors)
        self._mean, self._std = (
            torch.tensor(values, device=weights.device)[:, None, None]
            for values in (_CLIP_MEAN, _CLIP_STD)
        )
        self._dtype = weights.dtype

    def __call__(self, pixels: Tensor) -> Tensor:
        """[3, H, W] in [-1, 1] to [257, width]."""
        square = F.interpolate(pixels[None], (_CLIP_PIXELS,) * 2, mode="bicubic")
        square = (square * 0.5 + 0.5 - self._mean) / self._std
        features: Tensor = self.model(square.to(self._dtype)).last_hidden_state[0]
        return features
