"""The decoder in plain float32 PyTorch, one segment at a time: what the fast kernels must match."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from tenuto.kernels.architecture import Architecture, ReadWeight
from tenuto.kernels.batch import Logits, Segment
from tenuto.memory.layout import PAGE_TOKENS, Arena


class ReferenceDecoder:
    """Slow, and its last bits depend on how a prompt is sliced."""

    def __init__(self, shape: Architecture, read: ReadWeight, kv_dtype: torch.dtype) -> None:
        self.cache_groups = shape.cache_groups(kv_dtype)
        self.max_context = shape.max_context
        self.vocab_size = shape.vocab_size
        self.arithmetic = f"reference/{torch.__version__}"
        self._shape = shape
        self._weight = cache(lambda role, layer: read(role, layer).float())

    def step(self, arenas: Sequence[Arena], segments: Sequence[Segment]) -> list[Logits | None]:
        (arena,) = arenas
        return [self._forward(arena, segment) for segment in segments]

    def _forward(self, arena: Arena, segment: Segment) -> Logits | None:
        shape, weight = self._shape, self._weight

        def norm(x: Tensor, gain: Tensor) -> Tensor:
            return rms_norm(x, [shape.hidden], gain, shape.norm_eps)

        x = weight("embedding", 0)[list(segment.tokens)]
        for layer in range(shape.layers):
            normed = norm(x, weight("attention_norm", layer))
            x = x + linear(self._attend(arena, segment, layer, normed), weight("output", layer))
            normed = norm(x, weight("mlp_norm", layer))
            gate, up = linear(normed, weight("gate", layer)), linear(normed, weight("up", layer))
            x = x + linear(silu(gate) * up, weight("down", layer))
        if not segment.wants_logits:
            return None
        head = weight("embedding" if shape.tied else "head", 0)
        scores = linear(norm(x[-1], weight("final_norm", 0)), head)
        return Logits(scores.numpy(), int(scores.argmax()), float(scores.logsumexp(0)))

    def _attend(self, arena: Arena, segment: Segment, layer: int, x: Tensor) -> Tensor:
        seen = torch.arange(segment.start + len(x))
        new = seen[segment.start :]
        pages, rows = torch.tensor(segment.tables[0])[seen // PAGE_TOKENS], seen % PAGE_TOKENS
        query, key, value = (
            linear(x, self._weight(role, layer)).unflatten(1, (-1, self._shape.head_dim))
            for role in ("query", "key", "value")
        )
        keys, values = arena.keys[:, layer], arena.values[:, layer]
        keys[pages[new], :, :, rows[new]] = self._rotate(key, new).to(keys.dtype)
        values[pages[new], :, rows[new]] = value.to(values.dtype)
        mixed = scaled_dot_product_attention(
            self._rotate(query, new).transpose(0, 1),
            keys[pages, :, :, rows].float().transpose(0, 1),
            values[pages, :, rows].float().transpose(0, 1),
            attn_mask=seen <= new[:, None],
            enable_gqa=True,
        )
        return mixed.transpose(0, 1).flatten(1)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None, None] * self._shape.rope.frequencies(heads.shape[-1])
        cos, sin = angles.cos(), angles.sin()
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
