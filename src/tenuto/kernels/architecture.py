"""A decoder-only transformer as data: what any set of kernels needs to know to run it."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from tenuto.kernels.roles import EXPERTS, LINEARS, PROJECTIONS, ReadWeight, Role
from tenuto.memory.layout import CacheGroup

__all__ = ["PROJECTIONS", "Architecture", "ReadWeight", "Role", "Rope"]

RECURRENT = -1

_EXTENSIONS = (
    *("delta_net", "experts", "attention_gate", "full_heads", "value_norm", "keys_as_values"),
    *("shared_kv_layers", "layer_inputs", "layer_scales", "logit_cap"),
)
_DELTA_NET: tuple[Role, ...] = (
    *("delta_qkv", "delta_gate", "delta_beta", "delta_step", "delta_conv"),
    *("delta_step_bias", "delta_log_rate", "delta_gain", "delta_output"),
)
_SHARED: dict[str | None, tuple[Role, ...]] = {
    None: (),
    "gated": ("shared_gate",),
    "normed": (
        *("router_norm", "expert_scales"),
        *("expert_input_norm", "expert_output_norm", "shared_output_norm"),
    ),
}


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
    width: int | None = None
    """How many of a head's first numbers make up the pairs, if not all. The rest pass as is."""
    moving: int | None = None
    """How many of the first pairs turn, if not all. The others have a frequency of 0."""
    divisors: tuple[float, ...] | None = None
    """How much each pair is slowed, besides the above."""

    def frequencies(self, head_dim: int) -> torch.Tensor:
        """Radians a position for each pair, in float32 as in training: the rounding adds up.

        Of n pairs, pair i is a head's numbers i and n + i.
        """
        width = self.width or head_dim
        plain: torch.Tensor = 1 / self.theta ** (torch.arange(0, width, 2).float() / width)
        if self.moving is not None:
            plain[self.moving :] = 0
        if self.divisors:
            plain /= torch.tensor(self.divisors)
        if self.ramp:
            context, low, high = self.ramp
            kept = ((context / (2 * math.pi / plain) - low) / (high - low)).clamp(0, 1)
        elif self.yarn:
            low, high = self.yarn
            kept = 1 - ((torch.arange(width // 2) - low) / (high - low)).clamp(0, 1)
        else:
            return plain / self.factor
        return (1 - kept) * plain / self.factor + kept * plain


class Sliding(NamedTuple):
    """The layers that see only the latest `window` tokens, their own included."""

    layers: tuple[int, ...]
    rope: Rope
    window: int


class LayerGroup(NamedTuple):
    """Layers that attend alike, and so share a cache group, in the order of its planes."""

    layers: tuple[int, ...]
    """Those that write keys and values."""
    rope: Rope
    window: int | None
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet, which takes the place of attention in some layers.

    A sequence's state is a slot: float32 [layer of these, `state_size`]. Each row has the last
    `taps - 1` inputs of the convolution, [oldest first, `channels`], and then a matrix for each
    value head, [head, `key_dim`, `value_dim`]. It is all zeros before the first token.
    """

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    tiled: bool = False
    """Whether value head i reads key head i % `key_heads`. If not, neighbours share a key head."""

    @property
    def channels(self) -> int:
        """A token's queries, keys and values, end to end."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * self.channels + self.value_heads * self.key_dim * self.value_dim

    @property
    def slot_shape(self) -> tuple[int, int]:
        return len(self.layers), self.state_size


@dataclass(frozen=True)
class Experts:
    """In some layers a router sends each token to `chosen` of `count` MLPs, each `ffn` wide."""

    layers: tuple[int, ...]
    count: int
    chosen: int
    ffn: int
    renormalised: bool = True
    """Whether the router's softmax is over the chosen experts alone."""
    shared: Literal["gated", "normed"] | None = None
    """Whether those layers also have the plain MLP. It is added times a sigmoid ("gated"), or it,
    the router and the experts each have norms of their own ("normed")."""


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
    sliding: Sliding | None = None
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
    delta_net: DeltaNet | None = None
    experts: Experts | None = None
    attention_gate: bool = False
    """Whether each head's query is followed, in its projection, by as many numbers again, whose
    sigmoid multiplies that head's result."""
    full_heads: tuple[int, int] | None = None
    """`kv_heads` and `head_dim` of the layers that do not slide, if theirs differ."""
    value_norm: bool = False
    """Whether each head's value is normalised, with no gain."""
    keys_as_values: bool = False
    """Whether the layers that do not slide take their values from the key projection."""
    shared_kv_layers: int = 0
    """How many of the last layers have no keys or values, and read their group's last plane."""
    shared_kv_ffn: int | None = None
    """`ffn` of those layers, if theirs differs."""
    layer_inputs: int = 0
    """The width of an embedding that each layer has for each token, and adds after its MLP."""
    layer_scales: bool = False
    """Whether each layer ends by multiplying the residual by a number."""
    logit_cap: float | None = None
    """Logits become cap * tanh(logit / cap)."""

    @cached_property
    def extensions(self) -> tuple[str, ...]:
        """What it has beyond layers of plain attention and one MLP, which kernels may lack."""
        return tuple(name for name in _EXTENSIONS if getattr(self, name))

    @cached_property
    def groups(self) -> tuple[LayerGroup, ...]:
        """The layers that see everything, then those that slide, where there are any."""
        writers = [i for i in range(self.kv_layers) if not self.recurs(i)]
        full = tuple(i for i in writers if not self.slides(i))
        sizes = self.kv_heads, self.head_dim
        groups = [LayerGroup(full, self.rope, None, *(self.full_heads or sizes))]
        if self.sliding:
            _, rope, window = self.sliding
            groups.append(LayerGroup(tuple(filter(self.slides, writers)), rope, window, *sizes))
        return tuple(group for group in groups if group.layers)

    @cached_property
    def places(self) -> tuple[tuple[int, int], ...]:
        """For each layer, the number of its group and of the plane that it reads there.

        A layer of DeltaNet has group RECURRENT, and its row in a slot.
        """
        return tuple(map(self._place, range(self.layers)))

    def _place(self, layer: int) -> tuple[int, int]:
        if self.delta_net and self.recurs(layer):
            return RECURRENT, self.delta_net.layers.index(layer)
        number = len(self.groups) - 1 if self.slides(layer) else 0
        return number, bisect_right(self.groups[number].layers, layer) - 1

    @property
    def kv_layers(self) -> int:
        """How many of the first layers keep anything of a token."""
        return self.layers - self.shared_kv_layers

    @property
    def query_scale(self) -> float:
        return 1 / math.sqrt(self.query_divisor or self.head_dim)

    def slides(self, layer: int) -> bool:
        return self.sliding is not None and layer in self.sliding.layers

    def recurs(self, layer: int) -> bool:
        return self.delta_net is not None and layer in self.delta_net.layers

    def routes(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def roles(self, layer: int) -> tuple[Role, ...]:
        """The weights that a layer has. Those that make the per-layer inputs count as layer 0's."""
        roles: list[Role] = ["attention_norm", "mlp_norm"]
        roles += _DELTA_NET if self.recurs(layer) else self._attention_roles(layer)
        experts = self.experts if self.routes(layer) else None
        if not experts or experts.shared:
            roles += "gate", "up", "down"
        if experts:
            roles += "router", *EXPERTS, *_SHARED[experts.shared]
        if self.branch_norms:
            roles += "output_norm", "down_norm"
        if self.layer_inputs:
            roles += "input_gate", "input_output", "input_output_norm"
        if self.layer_inputs and layer == 0:
            roles += "input_embedding", "input_projection", "input_norm"
        if self.layer_scales:
            roles.append("layer_scale")
        return tuple(roles)

    def _attention_roles(self, layer: int) -> list[Role]:
        roles: list[Role] = ["query", "output"]
        if self.head_norms:
            roles.append("query_norm")
        if layer < self.kv_layers:
            roles += ("key", "key_norm") if self.head_norms else ("key",)
            if self.slides(layer) or not self.keys_as_values:
                roles.append("value")
        return roles

    @cached_property
    def linears(self) -> tuple[tuple[Role, int], ...]:
        """The role and layer of each matrix that an adapter may change."""
        return tuple((r, i) for i in range(self.layers) for r in self.roles(i) if r in LINEARS)

    def cache_groups(self, dtype: torch.dtype) -> tuple[CacheGroup, ...]:
        return tuple(
            CacheGroup(len(group.layers), group.kv_heads, group.head_dim, dtype, group.window)
            for group in self.groups
        )

    def angles(self, group: LayerGroup, positions: torch.Tensor) -> torch.Tensor:
        """float32 [position, pair]. Within the context they are rounded as in training; past it,
        whole turns are first taken off, so that they stay accurate at any position."""
        frequencies = group.rope.frequencies(group.head_dim).to(positions.device)
        exact = positions[:, None] * frequencies.double()
        return torch.where(positions[:, None] < self.max_context, exact, exact % math.tau).float()

    def shape(self, role: Role, layer: int = 0) -> tuple[int, ...]:
        hidden, group = self.hidden, self.groups[self.places[layer][0]]
        queries, keys = self.heads * group.head_dim, group.kv_heads * group.head_dim
        ffn = self.ffn if layer < self.kv_layers else self.shared_kv_ffn or self.ffn
        shapes: dict[Role, tuple[int, ...]] = {
            "embedding": (self.vocab_size, hidden),
            "head": (self.vocab_size, hidden),
            "query": (2 * queries if self.attention_gate else queries, hidden),
            "key": (keys, hidden),
            "value": (keys, hidden),
            "query_norm": (group.head_dim,),
            "key_norm": (group.head_dim,),
            "output": (hidden, queries),
            "gate": (ffn, hidden),
            "up": (ffn, hidden),
            "down": (hidden, ffn),
            "layer_scale": (1,),
            "input_embedding": (self.vocab_size, self.layers * self.layer_inputs),
            "input_projection": (self.layers * self.layer_inputs, hidden),
            "input_norm": (self.layer_inputs,),
            "input_gate": (self.layer_inputs, hidden),
            "input_output": (hidden, self.layer_inputs),
        }
        if net := self.delta_net:
            shapes |= {
                "delta_qkv": (net.channels, hidden),
                "delta_gate": (net.value_heads * net.value_dim, hidden),
                "delta_beta": (net.value_heads, hidden),
                "delta_step": (net.value_heads, hidden),
                "delta_conv": (net.channels, 1, net.taps),
                "delta_step_bias": (net.value_heads,),
                "delta_log_rate": (net.value_heads,),
                "delta_gain": (net.value_dim,),
                "delta_output": (hidden, net.value_heads * net.value_dim),
            }
        if experts := self.experts:
            shapes |= {
                "router": (experts.count, hidden),
                "expert_gate": (experts.count, experts.ffn, hidden),
                "expert_up": (experts.count, experts.ffn, hidden),
                "expert_down": (experts.count, hidden, experts.ffn),
                "expert_scales": (experts.count,),
                "shared_gate": (1, hidden),
            }
        return shapes.get(role, (hidden,))
