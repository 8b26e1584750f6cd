"""A model's weights, and its adapters', packed as a step reads them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch.nn.functional import pad

from tenuto.errors import InvalidInput
from tenuto.kernels.architecture import Architecture
from tenuto.kernels.batch import Lora
from tenuto.kernels.cpu.layers import GEGLU, SWIGLU, Floats
from tenuto.kernels.cpu.model import EXPERT_GATE_UP, GATE_UP, JOINED, ROUTER, VECTORS, Model
from tenuto.kernels.cpu.packing import ABSENT, MATRIX, Packer, Part, padded
from tenuto.kernels.cpu.rounding import at_most
from tenuto.kernels.roles import ReadStored, ReadWeight, Role, Scaled

_GATED = (GATE_UP, EXPERT_GATE_UP)
_ROUNDINGS = {"auto": None, "int8": Type.Q8_0, "int4": Type.Q4_0}
SENSITIVE = ("embedding", "head", "input_embedding", "value", "delta_beta", "delta_step")
"""Their errors cost the most for their size, so int4 leaves them eight bits."""
_EXACT = JOINED[ROUTER]
"""A small error there picks another expert."""


def rounded_matrix(
    read: ReadWeight, stored: ReadStored, weights: str, role: Role, layer: int = 0
) -> Part:
    """A matrix with the precision that it runs in."""
    if role in _EXACT:
        return read(role, layer)
    rounding, found = _ROUNDINGS[weights], stored(role, layer)
    if rounding and role in SENSITIVE:
        rounding = Type.Q8_0
    try:
        return at_most(rounding, read(role, layer) if isinstance(found, Scaled) else found)
    except OverflowError:
        raise InvalidInput(
            f"the {role} of layer {layer} has weights that are not finite, or too large to "
            "quantise; download the model again, or run it in its own precision"
        ) from None


def pack_model(
    shape: Architecture, read: ReadWeight, stored: ReadStored, packer: Packer, weights: str
) -> Model:
    matrix = partial(rounded_matrix, read, stored, weights)

    def pack_linear(layer: int, index: int) -> list[tuple[int, ...]]:
        roles, alternate = _joined(shape, layer, index), index in _GATED
        if not roles:
            return [ABSENT, ABSENT]
        weight = packer.pack(*(matrix(role, layer) for role in roles), alternate=alternate)
        if not set(roles) & set(shape.biased):
            return [weight, ABSENT]
        biases = [
            read(role, layer, bias=True)
            if role in shape.biased
            else torch.zeros(shape.shape(role, layer)[0])
            for role in roles
        ]
        return [weight, packer.pack(*(bias[:, None] for bias in biases), alternate=alternate)]

    # The largest matrices go first, while there is little else in memory beside their sources.
    inputs = packer.pack(matrix("input_embedding")) if shape.layer_inputs else ABSENT
    embedding = packer.pack(matrix("embedding"))
    head = embedding if shape.tied else packer.pack(matrix("head"))
    matrices = [[pack_linear(i, j) for j in range(len(JOINED))] for i in range(shape.layers)]
    frequencies = [group.rope.frequencies(group.head_dim).numpy() for group in shape.groups]
    pairs = list(map(len, frequencies))
    return Model(
        matrices=np.array(matrices, MATRIX),
        ends=np.array([[each, ABSENT] for each in (embedding, head, inputs)], MATRIX),
        gains=_gains(shape, read),
        places=np.array(shape.places, np.int64),
        frequencies=np.stack([np.pad(each, (0, max(pairs) - len(each))) for each in frequencies]),
        pairs=np.array(pairs, np.int64),
        amplitudes=np.array([group.rope.amplitude for group in shape.groups], np.float32),
        hidden=shape.hidden,
        heads=shape.heads,
        vocab_size=shape.vocab_size,
        max_context=min(shape.max_context, 1 << 62),
        kv_layers=shape.kv_layers,
        layer_inputs=shape.layer_inputs,
        norm_eps=float(shape.norm_eps),
        embedding_scale=float(shape.embedding_scale),
        query_scale=shape.query_scale,
        logit_cap=float(shape.logit_cap or 0),
        gating=int(GEGLU if shape.activation == "gelu_tanh" else SWIGLU),
        head_norms=shape.head_norms,
        branch_norms=shape.branch_norms,
        attention_gate=shape.attention_gate,
        value_norm=shape.value_norm,
        keys_as_values=shape.keys_as_values,
        layer_scales=shape.layer_scales,
    )


def pack_taps(shape: Architecture, read: ReadWeight) -> Floats:
    """DeltaNet's convolutions: [layer of these, tap, channel]."""
    if not shape.delta_net:
        return np.zeros((0, 0, 0), np.float32)
    taps = [read("delta_conv", layer)[:, 0].float().numpy().T for layer in shape.delta_net.layers]
    return np.ascontiguousarray(np.stack(taps))


def _joined(shape: Architecture, layer: int, index: int) -> list[Role]:
    present = shape.roles(layer)
    return [role for role in JOINED[index] if role in present]


def _gains(shape: Architecture, read: ReadWeight) -> Floats:
    vectors = {(shape.layers, 0): read("final_norm", 0).float().numpy()}
    for layer in range(shape.layers):
        for role in filter(VECTORS.__contains__, shape.roles(layer)):
            vectors[layer, VECTORS.index(role)] = read(role, layer).float().numpy()
    width = padded(max(map(len, vectors.values())))
    gains = np.zeros((shape.layers + 1, len(VECTORS), width), np.float32)
    for place, vector in vectors.items():
        gains[place][: len(vector)] = vector
    return gains


@dataclass(frozen=True, eq=False)
class PackedLora:
    shape: Architecture
    matrices: NDArray[Any]
    """[layer, place in JOINED, A or B]"""
    rank: int
    """The most rows of any A."""
    memory: Packer


def pack_lora(shape: Architecture, lora: Lora, scale: float) -> PackedLora:
    """Joined projections have their As stacked, and their Bs along a diagonal."""
    packer, rank = Packer(), 1
    matrices = np.zeros((shape.layers, len(JOINED), 2), MATRIX)
    for layer, index in np.ndindex(matrices.shape[:2]):
        roles = _joined(shape, layer, index)
        if not any((role, layer) in lora for role in roles):
            continue
        pairs = [lora.get((role, layer)) or _rank_zero(*shape.shape(role, layer)) for role in roles]
        stacked = torch.cat([a.cpu().float() for a, _ in pairs], -2)
        parts, before, total = [], 0, stacked.shape[-2]
        for _, b in pairs:
            parts.append(pad(b.cpu().float() * scale, (before, total - before - b.shape[-1])))
            before += b.shape[-1]
        matrices[layer, index] = [
            packer.pack(stacked),
            packer.pack(*parts, alternate=index in _GATED),
        ]
        rank = max(rank, total)
    return PackedLora(shape, matrices, rank, packer)


def _rank_zero(*sizes: int) -> tuple[torch.Tensor, torch.Tensor]:
    *experts, outputs, inputs = sizes
    return torch.empty(*experts, 0, inputs), torch.empty(*experts, outputs, 0)
