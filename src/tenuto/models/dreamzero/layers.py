"""The DiT's layers. Activations are [guidance branch, token, width]."""

import logging
from importlib import import_module
from types import ModuleType
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tenuto.models.dreamzero import norms
from tenuto.models.dreamzero.checkpoint import Config

KeysValues = tuple[Tensor, Tensor]
"""Each [branch, token, head, head_dim]."""


class Cache(Protocol):
    def join(self, layer: int, keys: Tensor, values: Tensor, /) -> KeysValues:
        """The rows that the layer has kept, followed by these."""


class Conditions(NamedTuple):
    """What one layer's cross-attention reads. It is the same in every pass of a call."""

    text: KeysValues
    image: KeysValues  # One branch, which serves both.


class Residual(NamedTuple):
    """Stands for `total + gate * update`, which the next norm adds as it reads them."""

    total: Tensor
    update: Tensor
    gate: Tensor


def norms_for(device: torch.device, dtype: torch.dtype, width: int, config: Config) -> ModuleType:
    """Triton's are built now, so that a robot's first call neither waits for that nor fails."""
    if device.type != "cuda":
        return norms
    try:
        kernels = import_module("tenuto.models.dreamzero.triton_norms")
        kernels.build(device, dtype, width, width // config.heads)
    except Exception as error:  # Most often there is no C compiler, which Triton needs.
        logging.getLogger("tenuto").warning("Using PyTorch's slower norms, not Triton's: %s", error)
        return norms
    return kernels


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    q, k, v = (x.to(queries.dtype).transpose(1, 2) for x in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, config: Config, kernels: ModuleType) -> None:
        super().__init__()
        self.qkv, self.o = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm_qk = nn.Parameter(torch.empty(2, width))
        self._config, self._kernels = config, kernels

    def forward(self, x: Tensor, layer: int, cos_sin: Tensor, cache: Cache) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, -1))
        self._kernels.norm_and_rotate(qkv, self.norm_qk, cos_sin, self._config.eps)
        q, k, v = qkv.unflatten(3, (self._config.heads, -1)).unbind(2)
        mixed: Tensor = self.o(_attend(q, *cache.join(layer, k, v)))
        return mixed


class CrossAttention(nn.Module):
    def __init__(self, width: int, config: Config) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.k_img, self.v_img = (nn.Linear(width, width) for _ in range(2))
        self.norm_q, self.norm_k, self.norm_k_img = (
            nn.RMSNorm(width, config.eps) for _ in range(3)
        )
        self._heads = config.heads

    def conditions(self, texts: Tensor, image: Tensor) -> Conditions:
        split = self._split
        return Conditions(
            (split(self.norm_k(self.k(texts))), split(self.v(texts))),
            (split(self.norm_k_img(self.k_img(image))), split(self.v_img(image))),
        )

    def forward(self, x: Tensor, conditions: Conditions) -> Tensor:
        q = self._split(self.norm_q(self.q(x)))
        from_image = _attend(q.flatten(0, 1)[None], *conditions.image).reshape(x.shape)
        mixed: Tensor = self.o(_attend(q, *conditions.text).add_(from_image))
        return mixed

    def _split(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], self._heads, -1)


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, config: Config, kernels: ModuleType) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.empty(1, 6, width))
        self.norm3 = nn.LayerNorm(width, config.eps)
        self.self_attn = SelfAttention(width, config, kernels)
        self.cross_attn = CrossAttention(width, config)
        self.ffn = mlp(width, hidden, width, nn.GELU("tanh"))
        self._eps, self._kernels = config.eps, kernels

    def forward(
        self,
        residual: Residual,
        time: Tensor,
        layer: int,
        cos_sin: Tensor,
        cache: Cache,
        conditions: Conditions,
    ) -> Residual:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation[0] + time
        add_and_norm, total, eps = self._kernels.add_and_norm, residual.total, self._eps

        x = add_and_norm(*residual, 1 + scale1, shift1, eps)
        update = self.self_attn(x, layer, cos_sin, cache)
        x = add_and_norm(total, update, gate1, self.norm3.weight, self.norm3.bias, eps)
        update = self.cross_attn(x, conditions)
        x = add_and_norm(total, update, torch.ones_like(gate1), 1 + scale2, shift2, eps)
        return Residual(total, self.ffn(x), gate2)


class Head(nn.Module):
    def __init__(self, width: int, outputs: int, eps: float) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.empty(1, 2, width))
        self.head = nn.Linear(width, outputs)
        self._eps = eps

    def forward(self, h: Tensor, time: Tensor) -> Tensor:
        shift, scale = self.modulation[0] + time
        patches: Tensor = self.head(F.layer_norm(h, shift.shape, 1 + scale, shift, self._eps))
        return patches


def mlp(inputs: int, hidden: int, outputs: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Linear(hidden, outputs))
