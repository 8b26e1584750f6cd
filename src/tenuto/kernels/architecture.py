"""A decoder-only transformer as data: what any set of kernels needs to know to run it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

import torch

from tenuto.memory.layout import CacheGroup

Role = Literal[
    "embedding",
    "attention_norm",
    "query",
    "key",
    "value",
    "query_norm",
    "key_norm",
    "output",
    "output_norm",
    "mlp_norm",
    "gate",
    "up",
    "down",
    "down_norm",
    "final_norm",
    "head",
]
PROJECTIONS: tuple[Role, ...] = ("query", "key", "value", "output", "gate", "up", "down")


class ReadWeight(Protocol):
    def __call__(self, role: Role, layer: int, *, bias: bool = False) -> torch.Tensor:
        """Fetch a weight, or a projection's bias, by role and layer (0 outside the layers).

        Matrices are [outputs, inputs], and a norm's weight is the gain that it multiplies by.
        """
        ...


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding, whose pairs may be slowed down by `factor`."""

    theta: float
    factor: float = 1.0
    ramp: tuple[int, float, float] | None = None
    """Llama 3's (context, low, high): pairs that make fewer than `low` turns in that context are
    slowed, those that make more than `high` are not, and those between are in part."""
    yarn: tuple[float, float] | None = None
    """YaRN's (low, high): pairs up to number `low` are not slowed, and those from `high` are."""
    amplitude: float = 1.0
    """Multiplies the cosines and sines."""

    def frequencies(self, head_dim: int) -> torch.Tensor:
        """Radians a position for each pair, in float32 as in training: the rounding adds up."""
        plain: torch.Tensor = 1 / self.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
        if self.ramp:
            context, low, high = self.ramp
            kept = ((context / (2 * math.pi / plain) - low) / (high - low)).clamp(0, 1)
        elif self.yarn:
            low, high = self.yarn
            kept = 1 - ((torch.arange(head_dim // 2) - low) / (high - low)).clamp(0, 1)
        else:
            return plain / self.factor
        return (1 - kept) * plain / self.factor + kept * plain


class LayerGroup(NamedTuple):
    """Layers that attend alike, and so share a cache group, in the order of its planes."""

    layers: tuple[int, ...]
    rope: Rope
    window: int | None = None
    """How many tokens each sees, itself included."""


@dataclass(frozen=True)
class Architecture:
    """Pre-norm layers of rotary, grouped-query attention and a gated MLP. Defaults are Llama's."""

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
    """That of the layers that do not slide."""
    tied: bool
    """Whether the embedding is also the head."""
    sliding: LayerGroup | None = None
    biased: tuple[Role, ...] = ()
    """The projections that add a bias."""
    head_norms: bool = False
    """Whether each head's query and key is normalised before it is rotated."""
    branch_norms: bool = False
    """Whether the `output` and `down` projections are normalised before they join the residual."""
    embedding_scale: float = 1.0
    """Multiplies rows of the embedding, but not those that a segment brings."""
    query_divisor: float | None = None
    """Scores are divided by the root of this, or else of `head_dim`."""
    activation: Literal["silu", "gelu_tanh"] = "silu"

    @cached_property
    def groups(self) -> tuple[LayerGroup, ...]:
        """The layers that see everything, then those that slide, where there are any."""
        sliding = self.sliding.layers if self.sliding else ()
        full = LayerGroup(tuple(i for i in range(self.layers) if i not in sliding), self.rope)
        return tuple(group for group in (full, self.sliding) if group and group.layers)

    @cached_property
    def places(self) -> tuple[tuple[int, int], ...]:
        """For each layer, the number of its group and its own number within that."""
        places = {
            layer: (number, plane)
            for number, group in enumerate(self.groups)
            for plane, layer in enumerate(group.layers)
        }
        return tuple(places[layer] for layer in range(self.layers))

    @property
    def query_scale(self) -> float:
        return 1 / math.sqrt(self.query_divisor or self.head_dim)

    @property
    def layer_roles(self) -> tuple[Role, ...]:
        """The weights that each layer has."""
        heads: tuple[Role, ...] = ("query_norm", "key_norm") if self.head_norms else ()
        branches: tuple[Role, ...] = ("output_norm", "down_norm") if self.branch_norms else ()
        return ("attention_norm", "mlp_norm", *PROJECTIONS, *heads, *branches)

    def cache_groups(self, dtype: torch.dtype) -> tuple[CacheGroup, ...]:
        return tuple(
            CacheGroup(len(group.layers), self.kv_heads, self.head_dim, dtype, group.window)
            for group in self.groups
        )

    def angles(self, rope: Rope, positions: torch.Tensor) -> torch.Tensor:
        """float32 [position, pair]. Within the context they are rounded as in training; past it,
        whole turns are first taken off, so that they stay accurate at any position."""
        frequencies = rope.frequencies(self.head_dim).to(positions.device)
        exact = positions[:, None] * frequencies.double()
        return torch.where(positions[:, None] < self.max_context, exact, exact % math.tau).float()

    def shape(self, role: Role) -> tuple[int, ...]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {
            "embedding": (self.vocab_size, self.hidden),
            "query": (queries, self.hidden),
            "key": (keys, self.hidden),
            "value": (keys, self.hidden),
            "query_norm": (self.head_dim,),
            "key_norm": (self.head_dim,),
            "output": (self.hidden, queries),
            "gate": (self.ffn, self.hidden),
            "up": (self.ffn, self.hidden),
            "down": (self.hidden, self.ffn),
            "head": (self.vocab_size, self.hidden),
        }
        return shapes.get(role, (self.hidden,))
