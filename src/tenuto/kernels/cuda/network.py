"""The weights on the GPU, and the forward pass, which only queues work and never waits."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from tenuto.kernels.architecture import Architecture, ReadWeight, Role
from tenuto.kernels.batch import Lora
from tenuto.kernels.cuda.attention import Attention, Pages
from tenuto.kernels.cuda.plan import Plan
from tenuto.kernels.cuda.rotary import Rotary, rotate_and_store
from tenuto.kernels.cuda.rows import add_and_norm, gate

Stack = tuple[Role, ...]
"""Projections of one input, which are one matrix here."""

QKV: Stack = ("query", "key", "value")
OUTPUT: Stack = ("output",)
GATE_UP: Stack = ("gate", "up")
DOWN: Stack = ("down",)
_STACKS = (QKV, OUTPUT, GATE_UP, DOWN)

StackedLora = dict[tuple[Stack, int], tuple[Tensor, Tensor]]
"""(stack, layer) -> (A, B), transposed so that a row x gains x @ A @ B."""

Adapted = Sequence[tuple[slice, StackedLora]]
"""The rows of a batch that each adapter applies to."""


class Scores(NamedTuple):
    values: Tensor
    best: Tensor
    log_totals: Tensor


class Network:
    """Matrices keep the checkpoint's dtype. The residual, norms and softmax are float32."""

    def __init__(
        self, shape: Architecture, read: ReadWeight, kv_dtype: torch.dtype, device: torch.device
    ) -> None:
        self._shape, self._device = shape, device
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self.attention = Attention(shape, kv_dtype, processors)
        self._rotaries = [Rotary(shape, group.rope, device) for group in shape.groups]
        self._embedding = read("embedding", 0).to(device)
        self._dtype = self._embedding.dtype
        self._head = self._embedding if shape.tied else read("head", 0).to(device, self._dtype)

        layers = range(shape.layers)
        self._matrices = {(s, i): self._load(read, s, i) for i in layers for s in _STACKS}
        norms = [(role, i) for i in layers for role in shape.roles(i) if role.endswith("norm")]
        gains = {norm: read(*norm).float().to(device) for norm in (*norms, ("final_norm", 0))}
        self._gains: dict[tuple[Role, int], Tensor] = gains
        self._head_gains = [
            torch.cat([gains["query_norm", i], gains["key_norm", i]]) if shape.head_norms else None
            for i in layers
        ]

    def stack_lora(self, lora: Lora, scale: float) -> StackedLora:
        stacked = {}
        for stack, layer in self._matrices:
            if any((role, layer) in lora for role in stack):
                pairs = [lora.get((role, layer)) or self._rank_zero(role) for role in stack]
                a = torch.cat([a.detach().float() for a, _ in pairs])
                b = torch.block_diag(*(b.detach().float() * scale for _, b in pairs))
                a, b = (each.to(self._device, self._dtype) for each in (a, b))
                stacked[stack, layer] = a.T, b.T
        return stacked

    def embed(self, step: Plan) -> Tensor:
        return self._embedding.index_select(0, step.tokens).float() * self._shape.embedding_scale

    def run(self, x: Tensor, slabs: Sequence[Tensor], step: Plan, adapted: Adapted = ()) -> Scores:
        """From the first layer's input, which this overwrites, to the wanted rows' scores."""
        shape, gains, dtype = self._shape, self._gains, self._dtype
        norm = partial(add_and_norm, x, eps=float(shape.norm_eps), dtype=dtype)
        cos_sin = list(map(Rotary.cos_sin, self._rotaries, step.sights))
        branch = branch_gain = None
        for layer, (group, plane) in enumerate(shape.places):
            project = partial(self._project, layer, adapted)
            planes = len(shape.groups[group].layers)
            pages = Pages(slabs[group], step.tables, step.sights[group], plane, planes)
            qkv = project(QKV, norm(branch, branch_gain, gains["attention_norm", layer]))
            queries = rotate_and_store(qkv, self._head_gains[layer], cos_sin[group], pages, shape)
            branch = project(OUTPUT, self.attention(queries, pages, step, dtype))
            normed = norm(branch, gains.get(("output_norm", layer)), gains["mlp_norm", layer])
            branch = project(DOWN, gate(project(GATE_UP, normed), shape.activation))
            branch_gain = gains.get(("down_norm", layer))
        last = norm(branch, branch_gain, gains["final_norm", 0]).index_select(0, step.wanted)
        values = linear(last, self._head).float()
        return Scores(values, values.argmax(1), values.logsumexp(1))

    def _project(self, layer: int, adapted: Adapted, stack: Stack, x: Tensor) -> Tensor:
        y = linear(x, *self._matrices[stack, layer])
        for rows, lora in adapted:
            if pair := lora.get((stack, layer)):
                y[rows].addmm_(x[rows] @ pair[0], pair[1])
        return y

    def _load(self, read: ReadWeight, stack: Stack, layer: int) -> tuple[Tensor, Tensor | None]:
        shape = self._shape
        matrix = torch.cat([read(role, layer).to(self._device, self._dtype) for role in stack])
        if not any(role in shape.biased for role in stack):
            return matrix, None
        biases = [
            read(role, layer, bias=True)
            if role in shape.biased
            else torch.zeros(shape.shape(role)[0])
            for role in stack
        ]
        return matrix, torch.cat(biases).to(matrix)

    def _rank_zero(self, role: Role) -> tuple[Tensor, Tensor]:
        outputs, inputs = self._shape.shape(role)
        return torch.zeros(0, inputs), torch.zeros(outputs, 0)
