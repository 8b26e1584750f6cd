"""A decoder-only transformer as data: what any set of kernels needs to know to run it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from tenuto.memory.layout import CacheGroup

Role = Literal[
    "embedding",
    "attention_norm",
    "query",
    "key",
    "value",
    "output",
    "mlp_norm",
    "gate",
    "up",
    "down",
    "final_norm",
    "head",
]

ReadWeight = Callable[[Role, int], torch.Tensor]
"""Fetches a weight by role and layer (0 outside the layers). Matrices are [outputs, inputs]."""


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, whose pairs may be slowed down by `factor`."""

    theta: float
    factor: float = 1.0
    ramp: tuple[int, float, float] | None = None
    """Llama 3's (context, low, high): pairs that make fewer than `low` turns in that context are
    slowed, those that make more than `high` are not, and those between are in part."""

    def frequencies(self, head_dim: int) -> torch.Tensor:
        """Radians a position for each pair, in float32 as in training: the rounding adds up."""
        plain: torch.Tensor = 1 / self.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
        if self.ramp is None:
            return plain / self.factor
        context, low, high = self.ramp
        kept = ((context / (2 * math.pi / plain) - low) / (high - low)).clamp(0, 1)
        return (1 - kept) * plain / self.factor + kept * plain


@dataclass(frozen=True)
class Architecture:
    """Pre-norm layers of rotary, grouped-query attention and a SwiGLU MLP."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_context: int
    norm_eps: float
    rope: Rope
    tied: bool
    """Whether the embedding is also the head."""

    def cache_groups(self, dtype: torch.dtype) -> tuple[CacheGroup, ...]:
        return (CacheGroup(self.layers, self.kv_heads, self.head_dim, dtype),)

    def shape(self, role: Role) -> tuple[int, ...]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices = {
            "embedding": (self.vocab_size, self.hidden),
            "query": (queries, self.hidden),
            "key": (keys, self.hidden),
            "value": (keys, self.hidden),
            "output": (self.hidden, queries),
            "gate": (self.ffn, self.hidden),
            "up": (self.ffn, self.hidden),
            "down": (self.hidden, self.ffn),
            "head": (self.vocab_size, self.hidden),
        }
        return matrices.get(role, (self.hidden,))
