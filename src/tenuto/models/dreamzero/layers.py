"""The DiT's layers, and the layout of the ragged batch that goes through them."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tenuto.models.dreamzero.checkpoint import Config


class Cache(Protocol):
    def update(self, layer: int, keys: Tensor, values: Tensor, /) -> tuple[Tensor, Tensor]:
        """Write this pass's [tokens, heads, head_dim]; return the kept rows followed by them."""


class Segment(NamedTuple):
    """A pass's rows of the batch, and what they attend to."""

    video: slice
    actions: slice
    tokens: slice
    visible: int
    kv: Cache
    text: int
    image: int


class Batch(NamedTuple):
    segments: list[Segment]
    time_rows: Tensor
    """For each token, the row of its time among the distinct times."""
    rotations: Tensor
    texts: list[Tensor]
    images: list[Tensor]


def _rotate(x: Tensor, rotations: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    q, k, v = (x.to(queries.dtype).transpose(0, 1)[None] for x in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)


class Attention(nn.Module):
    def __init__(self, width: int, config: Config) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.norm_q, self.norm_k = (nn.RMSNorm(width, config.eps) for _ in range(2))
        self.heads = config.heads

    def split(self, x: Tensor) -> Tensor:
        return x.view(len(x), self.heads, -1)


class SelfAttention(Attention):
    def forward(self, x: Tensor, layer: int, batch: Batch) -> Tensor:
        q = _rotate(self.split(self.norm_q(self.q(x))), batch.rotations)
        k = _rotate(self.split(self.norm_k(self.k(x))), batch.rotations)
        v = self.split(self.v(x))
        out = torch.empty_like(x)
        for one in batch.segments:
            keys, values = one.kv.update(layer, k[one.tokens], v[one.tokens])
            out[one.tokens] = _attend(q[one.tokens], keys[-one.visible :], values[-one.visible :])
        mixed: Tensor = self.o(out)
        return mixed


class CrossAttention(Attention):
    def __init__(self, width: int, config: Config) -> None:
        super().__init__(width, config)
        self.k_img, self.v_img = (nn.Linear(width, width) for _ in range(2))
        self.norm_k_img = nn.RMSNorm(width, config.eps)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        # Keeping these keys and values would add 600 MiB to a session of the real model.
        split = self.split
        texts = [(split(self.norm_k(self.k(t))), split(self.v(t))) for t in batch.texts]
        images = [
            (split(self.norm_k_img(self.k_img(i))), split(self.v_img(i))) for i in batch.images
        ]
        q = split(self.norm_q(self.q(x)))
        out = torch.empty_like(x)
        for one in batch.segments:
            mine = q[one.tokens]
            out[one.tokens] = _attend(mine, *texts[one.text]) + _attend(mine, *images[one.image])
        mixed: Tensor = self.o(out)
        return mixed


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, config: Config) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.empty(1, 6, width))
        self.norm = nn.LayerNorm(width, config.eps, elementwise_affine=False)
        self.norm3 = nn.LayerNorm(width, config.eps)
        self.self_attn = SelfAttention(width, config)
        self.cross_attn = CrossAttention(width, config)
        self.ffn = mlp(width, hidden, width, nn.GELU("tanh"))

    def forward(self, h: Tensor, times: Tensor, layer: int, batch: Batch) -> Tensor:
        per_token = (self.modulation + times).index_select(0, batch.time_rows)
        shift1, scale1, gate1, shift2, scale2, gate2 = per_token.unbind(1)
        h = h.addcmul(gate1, self.self_attn(self.norm(h) * (1 + scale1) + shift1, layer, batch))
        h = h.add(self.cross_attn(self.norm3(h), batch))
        return h.addcmul(gate2, self.ffn(self.norm(h) * (1 + scale2) + shift2))


class Head(nn.Module):
    def __init__(self, width: int, outputs: int, eps: float) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.empty(1, 2, width))
        self.norm = nn.LayerNorm(width, eps, elementwise_affine=False)
        self.head = nn.Linear(width, outputs)

    def forward(self, h: Tensor, times: Tensor) -> Tensor:
        shift, scale = (self.modulation + times[:, None]).unbind(1)
        patches: Tensor = self.head(self.norm(h) * (1 + scale) + shift)
        return patches


def mlp(inputs: int, hidden: int, outputs: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Linear(hidden, outputs))
