"""The decoder in plain float32 PyTorch, one segment at a time: what the fast kernels must match."""

from collections.abc import Sequence
from functools import cache, partial
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, rms_norm, silu

from tenuto.kernels.architecture import Architecture, ReadWeight, Role, Rope
from tenuto.kernels.batch import Logits, Lora, Segment, check_lora, check_segment
from tenuto.kernels.runner import HostDecoder
from tenuto.memory.layout import PAGE_TOKENS, Arena

_ACTIVATIONS = {"silu": partial(silu), "gelu_tanh": partial(gelu, approximate="tanh")}


class ReferenceDecoder(HostDecoder):
    """Slow, and its last bits depend on how a prompt is sliced."""

    device = "cpu"

    def __init__(self, shape: Architecture, read: ReadWeight, kv_dtype: torch.dtype) -> None:
        self.cache_groups = shape.cache_groups(kv_dtype)
        self.max_context = shape.max_context
        self.vocab_size = shape.vocab_size
        self.arithmetic = f"reference/{torch.__version__}"
        self._shape = shape
        self._weight = cache(lambda role, layer, bias=False: read(role, layer, bias=bias).float())

    def adapter(self, lora: Lora, scale: float) -> Lora:
        check_lora(lora, self._shape)
        return {place: (a.float(), b.float() * scale) for place, (a, b) in lora.items()}

    def step(self, arenas: Sequence[Arena], segments: Sequence[Segment]) -> list[Logits]:
        for segment in segments:
            check_segment(segment, self._shape, self.cache_groups)
        return [row for segment in segments for row in self._forward(arenas, segment)]

    def _forward(self, arenas: Sequence[Arena], segment: Segment) -> list[Logits]:
        shape, tokens = self._shape, torch.tensor(segment.tokens)
        x = self._weight("embedding", 0)[tokens.clamp(min=0)] * shape.embedding_scale
        if segment.embeddings is not None:
            x[tokens < 0] = torch.tensor(segment.embeddings)
        for layer in range(shape.layers):
            project = partial(self._project, segment, layer)
            normed = self._norm(x, "attention_norm", layer)
            branch = project("output", self._attend(arenas, segment, layer, normed))
            x = x + (self._norm(branch, "output_norm", layer) if shape.branch_norms else branch)
            normed = self._norm(x, "mlp_norm", layer)
            gate = _ACTIVATIONS[shape.activation](project("gate", normed))
            branch = project("down", gate * project("up", normed))
            x = x + (self._norm(branch, "down_norm", layer) if shape.branch_norms else branch)
        head = self._weight("embedding" if shape.tied else "head", 0)
        hidden = self._norm(x[len(x) - segment.wanted :], "final_norm", 0)
        return list(map(Logits.of, linear(hidden, head), hidden))

    def _norm(self, x: Tensor, role: Role, layer: int) -> Tensor:
        return rms_norm(x, x.shape[-1:], self._weight(role, layer), self._shape.norm_eps)

    def _project(self, segment: Segment, layer: int, role: Role, x: Tensor) -> Tensor:
        bias = self._weight(role, layer, bias=True) if role in self._shape.biased else None
        y = linear(x, self._weight(role, layer), bias)
        if pair := cast(Lora, segment.adapter or {}).get((role, layer)):
            y = y + linear(linear(x, pair[0]), pair[1])
        return y

    def _attend(self, arenas: Sequence[Arena], segment: Segment, layer: int, x: Tensor) -> Tensor:
        shape, (number, plane) = self._shape, self._shape.places[layer]
        arena, table, rope = arenas[number], segment.tables[number], shape.groups[number].rope
        query, key, value = (
            self._project(segment, layer, role, x).unflatten(1, (-1, shape.head_dim))
            for role in ("query", "key", "value")
        )
        if shape.head_norms:
            query, key = self._norm(query, "query_norm", layer), self._norm(key, "key_norm", layer)

        new = torch.arange(segment.start, segment.end)
        first, low = segment.attention_span(arena.group, segment.start)
        lows = torch.tensor(
            [segment.attention_span(arena.group, position)[1] for position in new.tolist()]
        )
        firsts = torch.arange(min(first, segment.end))
        held = torch.cat([firsts, torch.arange(min(low, segment.end), segment.end)])
        slots = held // PAGE_TOKENS - (held >= first) * segment.absent(table)
        pages, rows = torch.tensor(table)[slots], held % PAGE_TOKENS

        keys, values, own = arena.keys[:, plane], arena.values[:, plane], slice(-len(x), None)
        keys[pages[own], :, :, rows[own]] = self._rotate(key, rope, new).to(keys.dtype)
        values[pages[own], :, rows[own]] = value.to(values.dtype)
        keys, values = (
            stored.float().repeat_interleave(shape.heads // shape.kv_heads, dim=1)
            for stored in (keys[pages, :, :, rows], values[pages, :, rows])
        )

        def score(positions: Tensor) -> Tensor:
            return torch.einsum("qhd,khd->hqk", self._rotate(query, rope, positions), keys)

        scores = torch.where(held < first, score(new - (lows - first)), score(new))
        seen = (held <= new[:, None]) & ((held < first) | (held >= lows[:, None]))
        weights = (scores * shape.query_scale).masked_fill(~seen, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)

    def _rotate(self, heads: Tensor, rope: Rope, positions: Tensor) -> Tensor:
        angles = self._shape.angles(rope, positions)[:, None]
        cos, sin = angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
        first, second = heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
