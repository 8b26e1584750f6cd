"""SmolVLM's vision tower and connector: from a picture to embeddings for its language model."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open

from tenuto.errors import InvalidInput
from tenuto.identity import digest
from tenuto.kernels.vit.plain import PlainEncoder
from tenuto.kernels.vit.shape import Role, TowerShape
from tenuto.media.image import Pixels
from tenuto.models.fused.checkpoint import locate_tensors
from tenuto.models.fused.settings import Settings, malformed, positive, section, size
from tenuto.models.hub import read_json
from tenuto.models.video.pixels import Preprocessing

_LAYER = "model.vision_model.encoder.layers.{}."
_MODULES: dict[Role, str] = {
    "patches": "model.vision_model.embeddings.patch_embedding",
    "positions": "model.vision_model.embeddings.position_embedding",
    "attention_norm": _LAYER + "layer_norm1",
    "query": _LAYER + "self_attn.q_proj",
    "key": _LAYER + "self_attn.k_proj",
    "value": _LAYER + "self_attn.v_proj",
    "output": _LAYER + "self_attn.out_proj",
    "mlp_norm": _LAYER + "layer_norm2",
    "up": _LAYER + "mlp.fc1",
    "down": _LAYER + "mlp.fc2",
    "final_norm": "model.vision_model.post_layernorm",
    "connector": "model.connector.modality_projection.proj",
}


class Tower:
    """Each image becomes `tokens` rows of `hidden` numbers, whose bits depend on it alone."""

    def __init__(self, folder: Path, device: str = "cpu") -> None:
        self._shape = shape = _shape(read_json(folder / "config.json"))
        self._preprocessing = Preprocessing.read(folder, shape.side)
        tensors, levels = _Tensors(folder, shape), self._preprocessing.levels
        if device == "cpu":
            from tenuto.kernels.vit.encoder import FusedEncoder  # Numba is slow to import.

            self._encoder: FusedEncoder | PlainEncoder = FusedEncoder(shape, tensors.read, levels)
        else:
            self._encoder = PlainEncoder(shape, tensors.read, levels, device)
        self.tokens, self.hidden = shape.tokens, shape.features
        self.identity = digest([tensors.digests, shape, self._preprocessing]).hex()
        """Covers the weights' content, their shape and the preprocessing."""
        self.arithmetic = self._encoder.arithmetic

    def fit(self, pixels: Pixels) -> Pixels:
        """Resize a picture for `encode`. This needs no lock, so do it on the caller's thread."""
        return self._preprocessing.fit(pixels)

    def encode(self, fitted: Sequence[Pixels]) -> list[torch.Tensor]:
        """The batch function: float32 [tokens, hidden] on the CPU, for each image."""
        shape = self._shape
        seen = shape.grid * shape.patch
        for image in fitted:
            if image.shape != (shape.side, shape.side, 3):
                raise InvalidInput(
                    f"an image of {image.shape} is not fitted to {shape.side} pixels"
                )
        patches = [shape.by_token(image[:seen, :seen], shape.patch) for image in fitted]
        return list(map(torch.from_numpy, self._encoder.encode(patches)))


class _Tensors:
    """Reads the checkpoint's tensors by their roles, and keeps a digest of each."""

    def __init__(self, folder: Path, shape: TowerShape) -> None:
        self._folder, self._shape, self._files = folder, shape, locate_tensors(folder)
        self.digests: dict[str, bytes] = {}

    def read(self, role: Role, layer: int = 0, *, bias: bool = False) -> torch.Tensor:
        name = f"{_MODULES[role].format(layer)}.{'bias' if bias else 'weight'}"
        if name not in self._files:
            raise InvalidInput(f"{self._folder} lacks tensor {name}; download the model again")
        with safe_open(self._files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.shape != (shape := self._shape.weight(role)[: 1 if bias else None]):
            raise InvalidInput(f"{name} is {tuple(tensor.shape)}, but config.json implies {shape}")
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise InvalidInput(
                f"{name} is {tensor.dtype}; use bfloat16, float16 or float32 weights"
            )
        self.digests[name] = digest(tensor)
        return tensor


def _shape(config: Settings) -> TowerShape:
    """The defaults are transformers', which leaves them out of the file."""
    vision = section(config, "vision_config")
    for name, only in (("hidden_act", "gelu_pytorch_tanh"), ("num_channels", 3)):
        if vision.get(name, only) != only:
            raise malformed(name, vision[name], f"{only!r} in a vision tower")
    shape = TowerShape(
        layers=size(vision, "num_hidden_layers", 12),
        hidden=size(vision, "hidden_size", 1152),
        ffn=size(vision, "intermediate_size", 3072),
        heads=size(vision, "num_attention_heads", 16),
        norm_eps=positive(vision, "layer_norm_eps", 1e-6),
        side=size(vision, "image_size", 224),
        patch=size(vision, "patch_size", 32),
        scale=size(config, "scale_factor", 2),
        features=size(section(config, "text_config"), "hidden_size"),
    )
    if shape.hidden % shape.heads:
        raise malformed("num_attention_heads", shape.heads, f"a divisor of {shape.hidden}")
    if not shape.grid or shape.grid % shape.scale:
        raise malformed("scale_factor", shape.scale, f"a divisor of the {shape.grid} patches a row")
    return shape
