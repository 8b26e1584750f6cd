"""The weights on the GPU, and the forward pass, which only queues work and never waits.

It is captured as a graph, so it may depend on a plan's `sizes`, but never on what the plan holds.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tenuto.kernels.architecture import Architecture
from tenuto.kernels.batch import Lora
from tenuto.kernels.cuda.attention import Attention, Pages, locate
from tenuto.kernels.cuda.lora import DeviceAdapter, adapt
from tenuto.kernels.cuda.matmul import Matrix, interleaved, matmul, row_scales
from tenuto.kernels.cuda.plan import Plan
from tenuto.kernels.cuda.rotary import Rotary, rotate_and_store
from tenuto.kernels.cuda.rows import add_and_norm, embed, gate
from tenuto.kernels.roles import ReadWeight, Role, Scaled

Stack = tuple[Role, ...]
"""Projections of one input, which are one matrix here."""

QKV: Stack = ("query", "key", "value")
OUTPUT: Stack = ("output",)
GATE_UP: Stack = ("gate", "up")
DOWN: Stack = ("down",)
_STACKS = (QKV, OUTPUT, GATE_UP, DOWN)


ReadStored = Callable[[Role, int], Tensor | Scaled]
"""Fetches a matrix as the checkpoint has it."""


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
        self.shape, self.device = shape, device
        self.attention = Attention(shape, kv_dtype)
        self._rotaries = [Rotary(shape, group.rope, device) for group in shape.groups]
        self._embedding = read("embedding", 0).to(device)
        self._dtype = self._embedding.dtype
        load = partial(self._load, read, stored)
        self.head = Matrix(self._embedding) if shape.tied else load(("head",), 0)

        layers = range(shape.layers)
        self._matrices = {(s, i): load(s, i) for i in layers for s in _STACKS}
        self._numbers = {place: number for number, place in enumerate(self._matrices)}
        norms = [(role, i) for i in layers for role in shape.roles(i) if role.endswith("norm")]
        gains = {norm: read(*norm).float().to(device) for norm in (*norms, ("final_norm", 0))}
        self._gains: dict[tuple[Role, int], Tensor] = gains
        self._head_gains = [
            torch.cat([gains["query_norm", i], gains["key_norm", i]]) if shape.head_norms else None
            for i in layers
        ]

    def run(self, step: Plan, caches: Sequence[Cache]) -> Tensor:
        """The head's input, for each of the plan's wanted rows."""
        shape, gains, dtype = self.shape, self._gains, self._dtype
        cos_sin = list(map(Rotary.cos_sin, self._rotaries, (group.spans for group in step.groups)))
        slots = [locate(g, cache.slots) for g, cache in zip(step.groups, caches, strict=True)]
        x = embed(self._embedding, float(shape.embedding_scale), step)
        norm = partial(add_and_norm, x, count=step.count, eps=float(shape.norm_eps), dtype=dtype)
        branch = branch_gain = None
        for layer, (group, plane) in enumerate(shape.places):
            project = partial(self._project, step, layer)
            pages = Pages(caches[group].slab, slots[group][plane], step.groups[group])
            qkv = project(QKV, norm(branch, branch_gain, gains["attention_norm", layer]))
            head_gains = self._head_gains[layer]
            queries = rotate_and_store(qkv, head_gains, cos_sin[group], pages, step.count, shape)
            branch = project(OUTPUT, self.attention(queries, pages, dtype))
            normed = norm(branch, gains.get(("output_norm", layer)), gains["mlp_norm", layer])
            branch = project(DOWN, self._gated(step, layer, normed))
            branch_gain = gains.get(("down_norm", layer))
        return norm(branch, branch_gain, gains["final_norm", 0]).index_select(0, step.wanted)

    def adapter(self, lora: Lora, scale: float) -> DeviceAdapter:
        def stacked(stack: Stack, layer: int) -> tuple[Tensor, Tensor] | None:
            if not any((role, layer) in lora for role in stack):
                return None
            pairs = [lora.get((role, layer)) or self._rank_zero(role, layer) for role in stack]
            b = torch.block_diag(*(b.detach().float() * scale for _, b in pairs))
            parts = b.split([len(each) for _, each in pairs])
            return torch.cat([a.detach().float() for a, _ in pairs]), _stack(stack, parts)

        return DeviceAdapter(
            [stacked(*place) for place in self._matrices], self._dtype, self.device
        )

    def _project(self, step: Plan, layer: int, stack: Stack, x: Tensor) -> Tensor:
        matrix = self._matrices[stack, layer]
        y = matmul(x, matrix, x.new_empty(len(x), len(matrix.weight)), step.count)
        if step.sizes.rank:
            adapt(x, y, self._numbers[stack, layer], step)
        return y

    def _gated(self, step: Plan, layer: int, x: Tensor) -> Tensor:
        """An adapter comes between the product and the activation. Both ways round alike."""
        out, activation = x.new_empty(len(x), self.shape.ffn), self.shape.activation
        if step.sizes.rank:
            return gate(self._project(step, layer, GATE_UP, x), out, step.count, activation)
        return matmul(x, self._matrices[GATE_UP, layer], out, step.count, activation)

    def _load(self, read: ReadWeight, stored: ReadStored, stack: Stack, layer: int) -> Matrix:
        shape, device, bias = self.shape, self.device, None
        if any(role in shape.biased for role in stack):
            biases = [
                read(role, layer, bias=True).float()
                if role in shape.biased
                else torch.zeros(shape.shape(role, layer)[0])
                for role in stack
            ]
            bias = _stack(stack, biases).to(device)
        parts = [stored(role, layer) for role in stack]
        fp8 = [each for each in parts if isinstance(each, Scaled)]
        scales = [each for each in map(row_scales, fp8) if each is not None]
        if len(scales) == len(stack):
            weight = _stack(stack, [each.values.view(torch.uint8).to(device) for each in fp8])
            return Matrix(weight, _stack(stack, scales).to(device).T.contiguous(), bias)
        wide = [
            read(role, layer) if isinstance(each, Scaled) else each
            for role, each in zip(stack, parts, strict=True)
        ]
        return Matrix(_stack(stack, [each.to(device, self._dtype) for each in wide]), None, bias)

    def _rank_zero(self, role: Role, layer: int) -> tuple[Tensor, Tensor]:
        outputs, inputs = self.shape.shape(role, layer)
        return torch.zeros(0, inputs), torch.zeros(outputs, 0)


def _stack(stack: Stack, parts: Sequence[Tensor]) -> Tensor:
    return interleaved(*parts) if stack == GATE_UP else torch.cat(list(parts))
