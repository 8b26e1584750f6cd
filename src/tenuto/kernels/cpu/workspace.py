"""The memory of a step, which is kept: fresh memory would fault in every time."""

import math
from typing import NamedTuple

import numpy as np

from tenuto.kernels.architecture import Architecture, DeltaNet, Experts
from tenuto.kernels.cpu.attention import BLOCK_ROWS
from tenuto.kernels.cpu.delta import Delta
from tenuto.kernels.cpu.experts import Mixture
from tenuto.kernels.cpu.forward import Extended, Workspace
from tenuto.kernels.cpu.layers import Floats
from tenuto.kernels.cpu.model import DOWN, EXPERT_DOWN, JOINED, OUTPUT, QKV
from tenuto.kernels.cpu.packing import padded, reserve
from tenuto.kernels.cpu.vectors import LANES

# A compiled tuple has all its parts, so a model that lacks one gets one that is never used.
_NO_DELTA_NET = DeltaNet((), 0, 0, 0, 0, 1)
_NO_EXPERTS = Experts((), 0, 0, 0)


class Room(NamedTuple):
    rows: int
    threads: int
    span: int
    rank: int


def block_tokens(shape: Architecture) -> int:
    """How many tokens attend together."""
    return max(1, BLOCK_ROWS // min(shape.heads // group.kv_heads for group in shape.groups))


def row_width(columns: int) -> int:
    """The spare vector takes overruns, and keeps successive rows out of one set of the cache."""
    return padded(columns) + LANES


def new_workspace(shape: Architecture, room: Room) -> Workspace:
    rows, threads, span, rank = room
    block = block_tokens(shape) * max(shape.heads // group.kv_heads for group in shape.groups)
    head_dim, hidden = max(group.head_dim for group in shape.groups), shape.hidden
    projected = _widest(shape, QKV, -2) + shape.keys_as_values * shape.groups[0].kv_heads * head_dim
    attended, ffn = _widest(shape, OUTPUT, -1), _widest(shape, DOWN, -1)
    pairs = rows * (shape.experts.chosen if shape.experts else 1)
    inputs = max(hidden, attended, ffn, _widest(shape, EXPERT_DOWN, -1), shape.layer_inputs)
    return Workspace(
        x=_zeros(rows, hidden),
        wanted_x=_zeros(rows, hidden),
        normed=_zeros(rows, hidden),
        qkv=_zeros(rows, max(projected, shape.layers * shape.layer_inputs)),
        mixed=_zeros(rows, max(attended, hidden) if shape.experts else attended),
        gated=_zeros(rows, max(2 * padded(ffn), shape.layer_inputs)),
        quantised=_zeros(pairs, inputs),
        reduced=_zeros(pairs, rank),
        cos_sin=_zeros(len(shape.groups), 2, rows, head_dim),
        vectors=_zeros(threads, block, head_dim),
        scores=_zeros(threads, block, span),
    )


def new_extended(shape: Architecture, room: Room, taps: Floats) -> Extended:
    net, experts = shape.delta_net or _NO_DELTA_NET, shape.experts or _NO_EXPERTS
    rows, pairs = room.rows, max(room.rows * experts.chosen, 1)
    delta = Delta(
        *(net.key_heads, net.value_heads, net.key_dim, net.value_dim, net.state_size),
        tiled=net.tiled,
        taps=taps,
        convolved=_zeros(rows, net.channels + LANES),
        rates=_zeros(rows, 2, net.value_heads),
        matrices=_zeros(room.threads, net.key_dim + 1, net.value_dim),
    )
    mixture = Mixture(
        *(experts.count, experts.chosen, experts.renormalised),
        has_shared_gate=experts.shared == "gated",
        has_norms=experts.shared == "normed",
        scores=_zeros(rows, experts.count + 1),
        choices=np.zeros((rows, experts.chosen + 1), np.int64),  # The last takes what loses.
        shares=_zeros(rows, experts.chosen),
        pairs=np.zeros((rows, experts.chosen), np.int64),
        tokens=np.zeros(pairs, np.int64),
        busy=np.zeros(experts.count, np.int64),
        starts=np.zeros(experts.count + 1, np.int64),
        cursors=np.zeros(experts.count, np.int64),
        rows=_zeros(pairs, shape.hidden),
        gated=_zeros(pairs, 2 * padded(experts.ffn)),
    )
    return Extended(delta, mixture, _zeros(rows, shape.layers * shape.layer_inputs))


def _widest(shape: Architecture, index: int, axis: int) -> int:
    """The most outputs (-2) or inputs (-1) that any layer's matrix at this index has."""
    widths = [0] * shape.layers
    for role, layer in shape.linears:
        widths[layer] += shape.shape(role, layer)[axis] if role in JOINED[index] else 0
    return max(widths)


def _zeros(*sizes: int) -> Floats:
    shape = (*sizes[:-1], row_width(sizes[-1]))
    return reserve(4 * math.prod(shape)).view(np.float32).reshape(shape)
