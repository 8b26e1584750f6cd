"""A model's weights, and its adapters', packed as a step reads them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tenuto.kernels.architecture import Architecture, ReadWeight, Role
from tenuto.kernels.batch import Lora
from tenuto.kernels.cpu.forward import GATE_UP, Model
from tenuto.kernels.cpu.layers import GEGLU, SWIGLU, Floats
from tenuto.kernels.cpu.packing import ABSENT, MATRIX, Packer, padded

# Both are in the order of forward's indices.
JOINED: tuple[tuple[Role, ...], ...] = (
    ("query", "key", "value"),
    ("output",),
    ("gate", "up"),
    ("down",),
)
"""The projections that make up each of a layer's matrices."""
_NORMS: tuple[Role, ...] = (
    "attention_norm",
    "mlp_norm",
    "output_norm",
    "down_norm",
    "query_norm",
    "key_norm",
)


def pack_model(shape: Architecture, read: ReadWeight, packer: Packer, exact: Packer) -> Model:
    """`exact` takes the biases, which are never rounded."""

    def pack_linear(layer: int, index: int) -> list[tuple[int, ...]]:
        roles, alternate = JOINED[index], index == GATE_UP
        weight = packer.pack(*(read(role, layer) for role in roles), alternate=alternate)
        if not set(roles) & set(shape.biased):
            return [weight, ABSENT]
        biases = [
            read(role, layer, bias=True)
            if role in shape.biased
            else torch.zeros(shape.shape(role)[0])
            for role in roles
        ]
        return [weight, exact.pack(*(bias[:, None] for bias in biases), alternate=alternate)]

    # The largest matrices go first, while there is little else in memory beside their sources.
    embedding = packer.pack(read("embedding", 0))
    head = embedding if shape.tied else packer.pack(read("head", 0))
    matrices = [[pack_linear(i, j) for j in range(len(JOINED))] for i in range(shape.layers)]
    ropes = [group.rope for group in shape.groups]
    return Model(
        matrices=np.array(matrices, MATRIX),
        ends=np.array([[embedding, ABSENT], [head, ABSENT]], MATRIX),
        gains=_gains(shape, read),
        places=np.array(shape.places, np.int64),
        frequencies=np.stack([rope.frequencies(shape.head_dim).numpy() for rope in ropes]),
        amplitudes=np.array([rope.amplitude for rope in ropes], np.float32),
        hidden=shape.hidden,
        heads=shape.heads,
        vocab_size=shape.vocab_size,
        max_context=min(shape.max_context, 1 << 62),
        norm_eps=float(shape.norm_eps),
        embedding_scale=float(shape.embedding_scale),
        query_scale=shape.query_scale,
        gating=int(GEGLU if shape.activation == "gelu_tanh" else SWIGLU),
        has_head_norms=shape.head_norms,
        has_branch_norms=shape.branch_norms,
    )


def _gains(shape: Architecture, read: ReadWeight) -> Floats:
    width = padded(max(shape.hidden, shape.head_dim))
    gains = np.zeros((shape.layers + 1, len(_NORMS), width), np.float32)
    for index, role in enumerate(_NORMS):
        for layer in range(shape.layers if role in shape.roles(0) else 0):
            gain = read(role, layer).float().numpy()
            gains[layer, index, : len(gain)] = gain
    gains[shape.layers, 0, : shape.hidden] = read("final_norm", 0).float().numpy()
    return gains


@dataclass(frozen=True, eq=False)
class PackedLora:
    shape: Architecture
    matrices: NDArray[Any]
    """[layer, QKV to DOWN, A or B]"""
    rank: int
    """The most rows of any A."""
    memory: Packer


def pack_lora(shape: Architecture, lora: Lora, scale: float) -> PackedLora:
    """Joined projections have their As stacked, and their Bs along a diagonal."""
    packer, rank = Packer(int8=False), 1
    matrices = np.zeros((shape.layers, len(JOINED), 2), MATRIX)
    for layer, index in np.ndindex(matrices.shape[:2]):
        roles = JOINED[index]
        if not any((role, layer) in lora for role in roles):
            continue
        sizes = list(map(shape.shape, roles))
        pairs = [
            lora.get((role, layer), (torch.empty(0, inputs), torch.empty(outputs, 0)))
            for role, (outputs, inputs) in zip(roles, sizes, strict=True)
        ]
        stacked = torch.cat([a.cpu().float() for a, _ in pairs])
        diagonal = torch.block_diag(*(b.cpu().float() * scale for _, b in pairs))
        parts = diagonal.split([outputs for outputs, _ in sizes])
        matrices[layer, index] = [
            packer.pack(stacked),
            packer.pack(*parts, alternate=index == GATE_UP),
        ]
        rank = max(rank, len(stacked))
    return PackedLora(shape, matrices, rank, packer)
