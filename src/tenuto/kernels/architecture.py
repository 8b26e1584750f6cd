"""A decoder-only transformer as data: what any set of kernels needs to know to run it."""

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
    frequencies: tuple[float, ...]
    """The radians that each of a head's rotary pairs turns from one position to the next."""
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
