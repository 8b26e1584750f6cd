"""The vision tower in plain PyTorch, for a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tenuto.kernels.vit.shape import LAYER_ROLES, ReadWeight, Role, TowerShape


class PlainEncoder:
    """Images go through one at a time, so that their bits do not depend on the batch."""

    def __init__(
        self, shape: TowerShape, read: ReadWeight, levels: NDArray[np.float32], device: str
    ) -> None:
        def module(role: Role, layer: int = 0) -> tuple[Tensor, Tensor]:
            return load(read(role, layer)), load(read(role, layer, bias=True))

        def load(tensor: Tensor) -> Tensor:
            return tensor.float().clone().to(device)

        self.arithmetic = f"torch/{torch.__version__}/{device.partition(':')[0]}"
        self._shape, self._levels, self._device = shape, levels, device
        self._layers = [{r: module(r, i) for r in LAYER_ROLES} for i in range(shape.layers)]
        self._patches, self._final_norm = module("patches"), module("final_norm")
        self._positions = load(torch.from_numpy(shape.by_token(read("positions").float().numpy())))
        self._connector = load(read("connector"))

    def encode(self, patches: Sequence[NDArray[np.uint8]]) -> list[NDArray[np.float32]]:
        """From [patch, pixel, channel] to [token, feature], for each image."""
        inputs = (self._levels[np.arange(3), image].swapaxes(1, 2) for image in patches)
        rows = (torch.from_numpy(image).flatten(1).to(self._device) for image in inputs)
        return [self._forward(image).cpu().numpy() for image in rows]

    def _forward(self, pixels: Tensor) -> Tensor:
        def norm(x: Tensor, weights: tuple[Tensor, Tensor]) -> Tensor:
            return functional.layer_norm(x, [shape.hidden], *weights, eps=shape.norm_eps)

        def heads(x: Tensor, weights: tuple[Tensor, Tensor]) -> Tensor:
            return functional.linear(x, *weights).view(1, len(x), shape.heads, -1).transpose(1, 2)

        shape, (weight, bias) = self._shape, self._patches
        x = functional.linear(pixels, weight.flatten(1), bias) + self._positions[:, 0]
        for layer in self._layers:
            y = norm(x, layer["attention_norm"])
            y = functional.scaled_dot_product_attention(
                heads(y, layer["query"]), heads(y, layer["key"]), heads(y, layer["value"])
            )
            x = x + functional.linear(y[0].transpose(0, 1).flatten(1), *layer["output"])
            y = functional.linear(norm(x, layer["mlp_norm"]), *layer["up"])
            x = x + functional.linear(functional.gelu(y, approximate="tanh"), *layer["down"])
        return functional.linear(norm(x, self._final_norm).view(shape.tokens, -1), self._connector)
