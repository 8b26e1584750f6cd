"""The weights on the GPU, and the forward pass, which only queues work and never waits.

It is captured as a graph, so it may depend on a plan's `sizes`, but never on what the plan holds.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tenuto.kernels.architecture import RECURRENT, Architecture, Experts
from tenuto.kernels.cuda import extras
from tenuto.kernels.cuda import projections as stacks
from tenuto.kernels.cuda.attention import Attention, Pages, locate
from tenuto.kernels.cuda.delta import Recurrence
from tenuto.kernels.cuda.experts import combine, route
from tenuto.kernels.cuda.matmul import matmul
from tenuto.kernels.cuda.plan import Plan
from tenuto.kernels.cuda.projections import Projections
from tenuto.kernels.cuda.rotary import Rotary, rotate_and_store
from tenuto.kernels.cuda.rows import Residual, embed
from tenuto.kernels.roles import ReadStored, ReadWeight, Role


class Cache(NamedTuple):
    """What the kernels need of one group's arena."""

    slab: Tensor
    slots: Tensor


class Network:
    """Matrices stay as they are stored. The residual, norms, softmax and logits are float32."""

    def __init__(
        self,
        shape: Architecture,
        read: ReadWeight,
        stored: ReadStored,
        kv_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shape, self.device, self._eps = shape, device, float(shape.norm_eps)
        self.attentions = [Attention(shape, group, kv_dtype) for group in shape.groups]
        self._rotaries = [Rotary(shape, group, device) for group in shape.groups]
        self._embedding = read("embedding", 0).to(device)
        self.projections = Projections(shape, read, stored, self._embedding)

        layers = range(shape.layers)
        vectors = [(r, i) for i in layers for r in shape.roles(i) if r.endswith(("norm", "scales"))]
        gains = {each: read(*each).float().to(device) for each in (*vectors, ("final_norm", 0))}
        self._gains: dict[tuple[Role, int], Tensor] = gains
        self._head_gains = {
            i: torch.cat([gains[r, i] for r in ("query_norm", "key_norm") if (r, i) in gains])
            for i in layers
            if ("query_norm", i) in gains
        }
        self._scales = {i: read("layer_scale", i).item() for i in layers if shape.layer_scales}
        if net := shape.delta_net:
            self._recurrences = {i: Recurrence(net, read, i, self._eps, device) for i in net.layers}
        if shape.layer_inputs:
            self._input_embedding = read("input_embedding", 0).to(device)

    def run(self, step: Plan, caches: Sequence[Cache]) -> Tensor:
        """The head's input, for each of the plan's wanted rows."""
        shape, gains = self.shape, self._gains
        cos_sin = list(map(Rotary.cos_sin, self._rotaries, (group.spans for group in step.groups)))
        slots = [locate(g, cache.slots) for g, cache in zip(step.groups, caches, strict=True)]
        embedded = embed(self._embedding, float(shape.embedding_scale), step)
        x = Residual(embedded, step.count, self._eps, self._embedding.dtype)
        if experts := shape.experts:
            pairs_by_expert = step.count.new_zeros(shape.layers, -(-experts.count // 4) * 4)
        if shape.layer_inputs:
            inputs = self._layer_inputs(step, x)

        for layer, (group, plane) in enumerate(shape.places):
            normed = x.normed(gains["attention_norm", layer])
            if group == RECURRENT:
                branch = self._recur(step, layer, normed)
            else:
                pages = Pages(caches[group].slab, slots[group][plane], step.groups[group])
                branch = self._attend(step, layer, normed, pages, cos_sin[group])
            x.add(branch, gains.get(("output_norm", layer)))
            if experts and shape.routes(layer):
                branch = self._mixture(step, layer, x, experts, pairs_by_expert[layer])
            else:
                branch = self.projections.mlp(step, layer, x.normed(gains["mlp_norm", layer]))
            x.add(branch, gains.get(("down_norm", layer)))
            if shape.layer_inputs:
                x.add(self._own_input(step, layer, x, inputs), gains["input_output_norm", layer])
            x.scale = self._scales.get(layer)
        return x.normed(gains["final_norm", 0]).index_select(0, step.wanted)

    def score(self, hidden: Tensor, logits: Tensor, count: Tensor) -> None:
        matmul(hidden, self.projections.head, logits, count)
        if self.shape.logit_cap:
            extras.cap(logits, count, float(self.shape.logit_cap))

    def _attend(self, step: Plan, layer: int, x: Tensor, pages: Pages, cos_sin: Tensor) -> Tensor:
        shape, project = self.shape, partial(self.projections.project, step, layer)
        qkv, gains = project(stacks.QKV, x), self._head_gains.get(layer)
        queries = rotate_and_store(qkv, gains, cos_sin, pages, step.count, shape)
        mixed = self.attentions[shape.places[layer][0]](queries, pages, x.dtype)
        if shape.attention_gate:
            extras.gate_heads(mixed, qkv, step.count, shape.heads)
        return project(stacks.OUTPUT, mixed)

    def _recur(self, step: Plan, layer: int, x: Tensor) -> Tensor:
        project = partial(self.projections.project, step, layer)
        inputs = project(stacks.DELTA_INPUTS, x)
        controls = project(stacks.DELTA_CONTROLS, x, torch.float32)
        return project(stacks.DELTA_OUTPUT, self._recurrences[layer](inputs, controls, step))

    def _mixture(
        self, step: Plan, layer: int, x: Residual, experts: Experts, sizes: Tensor
    ) -> Tensor:
        gains, projections = self._gains, self.projections
        normed = for_router = for_experts = x.normed(gains["mlp_norm", layer])
        if experts.shared == "normed":
            for_router = x.normed(gains["router_norm", layer])
            for_experts = x.normed(gains["expert_input_norm", layer])
        scores = projections.project(step, layer, stacks.ROUTER, for_router, torch.float32)
        routes = route(scores, gains.get(("expert_scales", layer)), sizes, step.count, experts)
        results = projections.expert_mlps(step, layer, for_experts, routes)
        if not experts.shared:
            return combine(results, routes, step.count)
        shared = projections.mlp(step, layer, normed)
        if experts.shared == "gated":
            return combine(results, routes, step.count, shared, scores)
        norms = gains["expert_output_norm", layer], gains["shared_output_norm", layer]
        return combine(results, routes, step.count, shared, gains=norms, eps=self._eps)

    def _layer_inputs(self, step: Plan, x: Residual) -> Tensor:
        projected = self.projections.project(step, 0, stacks.INPUT_PROJECTION, x.normed(None))
        table, gain = self._input_embedding, self._gains["input_norm", 0]
        return extras.layer_inputs(projected, table, gain, step, self.shape)

    def _own_input(self, step: Plan, layer: int, x: Residual, inputs: Tensor) -> Tensor:
        project = partial(self.projections.project, step, layer)
        gates = project(stacks.INPUT_GATE, x.normed(None))
        gated = extras.gate_input(gates, inputs, layer, step.count, self.shape.activation)
        return project(stacks.INPUT_OUTPUT, gated)
