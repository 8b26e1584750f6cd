"""The matrices on the GPU, as they are stored, and their products with adapters included."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from tenuto.kernels.architecture import Architecture
from tenuto.kernels.batch import Lora
from tenuto.kernels.cuda.experts import Routes, expert_matmul
from tenuto.kernels.cuda.lora import DeviceAdapter, adapt, adapt_experts
from tenuto.kernels.cuda.matmul import Matrix, interleaved, matmul, row_scales
from tenuto.kernels.cuda.plan import Plan
from tenuto.kernels.cuda.rows import gate
from tenuto.kernels.roles import ReadStored, ReadWeight, Role, Scaled

Stack = tuple[Role, ...]
"""Projections of one input. Those of them that a layer has are one matrix here."""

QKV: Stack = ("query", "key", "value")
OUTPUT: Stack = ("output",)
GATE_UP: Stack = ("gate", "up")
DOWN: Stack = ("down",)
DELTA_INPUTS: Stack = ("delta_qkv", "delta_gate")
# Apart from those, since FP8 checkpoints keep them wide.
DELTA_CONTROLS: Stack = ("delta_beta", "delta_step")
DELTA_OUTPUT: Stack = ("delta_output",)
ROUTER: Stack = ("router", "shared_gate")
EXPERT_GATE_UP: Stack = ("expert_gate", "expert_up")
EXPERT_DOWN: Stack = ("expert_down",)
INPUT_PROJECTION: Stack = ("input_projection",)
INPUT_GATE: Stack = ("input_gate",)
INPUT_OUTPUT: Stack = ("input_output",)
_STACKS = (
    *(QKV, OUTPUT, GATE_UP, DOWN, DELTA_INPUTS, DELTA_CONTROLS, DELTA_OUTPUT),
    *(ROUTER, EXPERT_GATE_UP, EXPERT_DOWN, INPUT_PROJECTION, INPUT_GATE, INPUT_OUTPUT),
)


class Projections:
    def __init__(
        self, shape: Architecture, read: ReadWeight, stored: ReadStored, embedding: Tensor
    ) -> None:
        self._shape, self._dtype, self._device = shape, embedding.dtype, embedding.device
        self.head = Matrix(embedding) if shape.tied else self._load(read, stored, ("head",), 0)
        self.matrices = {
            (stack, layer): self._load(read, stored, roles, layer)
            for layer in range(shape.layers)
            for stack in _STACKS
            if (roles := self._present(stack, layer))
        }
        self._numbers = {place: number for number, place in enumerate(self.matrices)}

    def project(
        self, step: Plan, layer: int, stack: Stack, x: Tensor, dtype: torch.dtype | None = None
    ) -> Tensor:
        matrix = self.matrices[stack, layer]
        y = matmul(x, matrix, x.new_empty(len(x), len(matrix.weight), dtype=dtype), step.count)
        if step.sizes.rank:
            adapt(x, y, self._numbers[stack, layer], step)
        return y

    def mlp(self, step: Plan, layer: int, x: Tensor) -> Tensor:
        """An adapter comes between the product and the activation. Both ways round alike."""
        activation = self._shape.activation
        gated = x.new_empty(len(x), self._shape.shape("gate", layer)[0])
        if step.sizes.rank:
            gate(self.project(step, layer, GATE_UP, x), gated, step.count, activation)
        else:
            matmul(x, self.matrices[GATE_UP, layer], gated, step.count, activation)
        return self.project(step, layer, DOWN, gated)

    def expert_mlps(self, step: Plan, layer: int, x: Tensor, routes: Routes) -> Tensor:
        """As `mlp`, with a row for each of the routes' pairs."""
        activation = self._shape.activation
        gated = x.new_empty(routes.experts.numel(), self._shape.shape("expert_gate", layer)[1])
        if step.sizes.rank:
            both = self._project_pairs(step, layer, EXPERT_GATE_UP, x, routes)
            gate(both, gated, routes.pairs, activation)
        else:
            expert_matmul(x, self.matrices[EXPERT_GATE_UP, layer], gated, routes, activation)
        return self._project_pairs(step, layer, EXPERT_DOWN, gated, routes)

    def adapter(self, lora: Lora, scale: float) -> DeviceAdapter:
        def stacked(stack: Stack, layer: int) -> tuple[Tensor, Tensor] | None:
            roles = self._present(stack, layer)
            if not any((role, layer) in lora for role in roles):
                return None
            pairs = [lora.get((role, layer)) or self._rank_zero(role, layer) for role in roles]
            a = torch.cat([a.detach().float() for a, _ in pairs], -2)
            # Each role's B takes its own ranks, and has zeros for the others.
            ends = accumulate(b.shape[-1] for _, b in pairs)
            parts = [
                pad(b.detach().float() * scale, (end - b.shape[-1], a.shape[-2] - end))
                for (_, b), end in zip(pairs, ends, strict=True)
            ]
            return a, _stack(roles, parts)

        pairs = [stacked(*place) for place in self.matrices]
        return DeviceAdapter(pairs, self._dtype, self._device)

    def _project_pairs(
        self, step: Plan, layer: int, stack: Stack, x: Tensor, routes: Routes
    ) -> Tensor:
        matrix = self.matrices[stack, layer]
        y = x.new_empty(routes.experts.numel(), matrix.weight.shape[1])
        expert_matmul(x, matrix, y, routes)
        if step.sizes.rank:
            adapt_experts(x, y, routes.experts, self._numbers[stack, layer], step)
        return y

    def _present(self, stack: Stack, layer: int) -> Stack:
        return tuple(role for role in stack if role in self._shape.roles(layer))

    def _load(self, read: ReadWeight, stored: ReadStored, stack: Stack, layer: int) -> Matrix:
        shape, device, bias = self._shape, self._device, None
        if any(role in shape.biased for role in stack):
            biases = [
                read(role, layer, bias=True).float()
                if role in shape.biased
                else torch.zeros(shape.shape(role, layer)[0])
                for role in stack
            ]
            bias = _stack(stack, [each[:, None] for each in biases])[:, 0].to(device)
        parts = [stored(role, layer) for role in stack]
        fp8 = [each for each in parts if isinstance(each, Scaled)]
        scales = [each for each in map(row_scales, fp8) if each is not None]
        if len(scales) == len(stack):
            weight = _stack(stack, [each.values.view(torch.uint8).to(device) for each in fp8])
            return Matrix(weight, _stack(stack, scales).to(device).mT.contiguous(), bias)
        wide = [
            each if isinstance(each, Tensor) else read(role, layer)
            for role, each in zip(stack, parts, strict=True)
        ]
        return Matrix(_stack(stack, [each.to(device, self._dtype) for each in wide]), None, bias)

    def _rank_zero(self, role: Role, layer: int) -> tuple[Tensor, Tensor]:
        *experts, outputs, inputs = self._shape.shape(role, layer)
        return torch.zeros(*experts, 0, inputs), torch.zeros(*experts, outputs, 0)


def _stack(stack: Stack, parts: Sequence[Tensor]) -> Tensor:
    """Join them along their outputs."""
    return interleaved(*parts) if stack in (GATE_UP, EXPERT_GATE_UP) else torch.cat(list(parts), -2)
