"""The decoder in plain float32 PyTorch, one segment at a time: what the fast kernels must match."""

from collections.abc import Sequence
from functools import cache, partial
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, rms_norm, silu, softplus

from tenuto.kernels.architecture import Architecture, DeltaNet, Experts, LayerGroup
from tenuto.kernels.batch import Logits, Lora, Segment, check_lora, check_segment
from tenuto.kernels.roles import ReadWeight, Role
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
        self._shape, self._activate = shape, _ACTIVATIONS[shape.activation]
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
        inputs = self._layer_inputs(segment, tokens, x) if shape.layer_inputs else None
        for layer in range(shape.layers):
            project = partial(self._project, segment, layer)
            normed = self._norm(x, "attention_norm", layer)
            if shape.delta_net and shape.recurs(layer):
                branch = project(
                    "delta_output", self._recur(shape.delta_net, segment, layer, normed)
                )
            else:
                branch = project("output", self._attend(arenas, segment, layer, normed))
            x = x + (self._norm(branch, "output_norm", layer) if shape.branch_norms else branch)
            if shape.experts and shape.routes(layer):
                branch = self._mixture(shape.experts, segment, layer, x)
            else:
                branch = self._mlp(segment, layer, self._norm(x, "mlp_norm", layer))
            x = x + (self._norm(branch, "down_norm", layer) if shape.branch_norms else branch)
            if inputs is not None:
                gated = self._activate(project("input_gate", x)) * inputs[:, layer]
                x = x + self._norm(project("input_output", gated), "input_output_norm", layer)
            if shape.layer_scales:
                x = x * self._weight("layer_scale", layer)
        hidden = self._norm(x[len(x) - segment.wanted :], "final_norm", 0)
        logits = linear(hidden, self._weight("embedding" if shape.tied else "head", 0))
        if shape.logit_cap:
            logits = (logits / shape.logit_cap).tanh() * shape.logit_cap
        return list(map(Logits.of, logits, hidden))

    def _norm(self, x: Tensor, role: Role | None, layer: int) -> Tensor:
        return rms_norm(x, x.shape[-1:], role and self._weight(role, layer), self._shape.norm_eps)

    def _project(self, segment: Segment, layer: int, role: Role, x: Tensor, *expert: int) -> Tensor:
        bias = self._weight(role, layer, bias=True) if role in self._shape.biased else None
        y = linear(x, self._weight(role, layer)[expert], bias)
        if pair := cast(Lora, segment.adapter or {}).get((role, layer)):
            y = y + linear(linear(x, pair[0][expert]), pair[1][expert])
        return y

    def _layer_inputs(self, segment: Segment, tokens: Tensor, x: Tensor) -> Tensor:
        """[token, layer, width]. A token that brings its own embedding looks up row 0."""
        sizes = self._shape.layers, self._shape.layer_inputs
        own = self._weight("input_embedding", 0)[tokens.clamp(min=0)] * sizes[1] ** 0.5
        projected = self._project(segment, 0, "input_projection", x) / self._shape.hidden**0.5
        normed = self._norm(projected.unflatten(1, sizes), "input_norm", 0)
        return cast(Tensor, (normed + own.unflatten(1, sizes)) / 2**0.5)

    def _mlp(self, segment: Segment, layer: int, x: Tensor) -> Tensor:
        project = partial(self._project, segment, layer)
        return project("down", self._activate(project("gate", x)) * project("up", x))

    def _mixture(self, experts: Experts, segment: Segment, layer: int, x: Tensor) -> Tensor:
        project, has_norms = partial(self._project, segment, layer), experts.shared == "normed"
        normed = self._norm(x, "mlp_norm", layer)
        scores = project("router", self._norm(x, "router_norm", layer) if has_norms else normed)
        chosen = scores.argsort(descending=True, stable=True)[:, : experts.chosen]
        weights = scores.softmax(-1).gather(1, chosen)
        if experts.renormalised:
            weights = weights / weights.sum(-1, keepdim=True)
        if has_norms:
            weights = weights * self._weight("expert_scales", layer)[chosen]

        inputs = self._norm(x, "expert_input_norm", layer) if has_norms else normed
        mixed = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            gate = self._activate(project("expert_gate", inputs[rows], expert))
            gated = gate * project("expert_up", inputs[rows], expert)
            mixed[rows] += project("expert_down", gated, expert) * weights[rows, ranks, None]

        if has_norms:
            shared = self._norm(self._mlp(segment, layer, normed), "shared_output_norm", layer)
            return shared + self._norm(mixed, "expert_output_norm", layer)
        if experts.shared == "gated":
            mixed += self._mlp(segment, layer, normed) * project("shared_gate", normed).sigmoid()
        return mixed

    def _recur(self, net: DeltaNet, segment: Segment, layer: int, x: Tensor) -> Tensor:
        project, row = partial(self._project, segment, layer), self._shape.places[layer][1]
        assert segment.carry
        before, after = segment.carry.before, segment.carry.after
        state = torch.zeros(net.state_size) if before is None else before[row]
        history = (net.taps - 1) * net.channels
        inputs = torch.cat([state[:history].view(-1, net.channels), project("delta_qkv", x)])
        taps = self._weight("delta_conv", layer)[:, 0]
        convolved = silu((inputs.unfold(0, net.taps, 1) * taps).sum(-1))

        def unit_heads(part: Tensor) -> Tensor:
            heads: Tensor = part.unflatten(1, (net.key_heads, net.key_dim))
            heads = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            if net.tiled:
                return heads.repeat(1, net.value_heads // net.key_heads, 1)
            return heads.repeat_interleave(net.value_heads // net.key_heads, dim=1)

        width, heads = net.key_heads * net.key_dim, (net.value_heads, net.value_dim)
        queries = unit_heads(convolved[:, :width]) / net.key_dim**0.5
        keys = unit_heads(convolved[:, width : 2 * width])
        values = convolved[:, 2 * width :].unflatten(1, heads)
        betas = project("delta_beta", x).sigmoid()
        steps = softplus(project("delta_step", x) + self._weight("delta_step_bias", layer))
        decays = (-steps * self._weight("delta_log_rate", layer).exp()).exp()

        matrix, outputs = state[history:].view(net.value_heads, net.key_dim, -1), []
        for query, key, value, beta, decay in zip(
            queries, keys, values, betas, decays, strict=True
        ):
            matrix = matrix * decay[:, None, None]
            delta = (value - torch.einsum("hk,hkv->hv", key, matrix)) * beta[:, None]
            matrix = matrix + key[:, :, None] * delta[:, None, :]
            outputs.append(torch.einsum("hk,hkv->hv", query, matrix))
        after[row] = torch.cat([inputs[len(x) :].flatten(), matrix.flatten()])
        normed = self._norm(torch.stack(outputs), "delta_gain", layer)
        return normed.flatten(1) * silu(project("delta_gate", x))

    def _attend(self, arenas: Sequence[Arena], segment: Segment, layer: int, x: Tensor) -> Tensor:
        shape, (number, plane) = self._shape, self._shape.places[layer]
        arena, table, group = arenas[number], segment.tables[number], shape.groups[number]
        query = self._project(segment, layer, "query", x).unflatten(1, (shape.heads, -1))
        query, gate = query[..., : group.head_dim], query[..., group.head_dim :]
        if shape.head_norms:
            query = self._norm(query, "query_norm", layer)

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
        if layer < shape.kv_layers:
            key, value = self._key_and_value(segment, layer, group, x)
            keys[pages[own], :, :, rows[own]] = self._rotate(key, group, new).to(keys.dtype)
            values[pages[own], :, rows[own]] = value.to(values.dtype)
        keys, values = (
            stored.float().repeat_interleave(shape.heads // group.kv_heads, dim=1)
            for stored in (keys[pages, :, :, rows], values[pages, :, rows])
        )

        def score(positions: Tensor) -> Tensor:
            return torch.einsum("qhd,khd->hqk", self._rotate(query, group, positions), keys)

        scores = torch.where(held < first, score(new - (lows - first)), score(new))
        seen = (held <= new[:, None]) & ((held < first) | (held >= lows[:, None]))
        weights = (scores * shape.query_scale).masked_fill(~seen, -torch.inf).softmax(-1)
        mixed = torch.einsum("hqk,khd->qhd", weights, values)
        return (mixed * gate.sigmoid() if shape.attention_gate else mixed).flatten(1)

    def _key_and_value(
        self, segment: Segment, layer: int, group: LayerGroup, x: Tensor
    ) -> tuple[Tensor, Tensor]:
        shape, heads = self._shape, (group.kv_heads, group.head_dim)
        key = value = self._project(segment, layer, "key", x).unflatten(1, heads)
        if "value" in shape.roles(layer):
            value = self._project(segment, layer, "value", x).unflatten(1, heads)
        return (
            self._norm(key, "key_norm", layer) if shape.head_norms else key,
            self._norm(value, None, layer) if shape.value_norm else value,
        )

    def _rotate(self, heads: Tensor, group: LayerGroup, positions: Tensor) -> Tensor:
        angles, amplitude = self._shape.angles(group, positions)[:, None], group.rope.amplitude
        cos, sin, pairs = angles.cos() * amplitude, angles.sin() * amplitude, angles.shape[-1]
        first, second, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
