"""The vision kernel's Python side: it packs the weights, and keeps the workspace."""

import math
import threading
from collections.abc import Sequence
from importlib.resources import files

import numpy as np
import torch
from blake3 import blake3
from numpy.typing import NDArray

from tenuto.kernels.cpu.compiler import BUILD
from tenuto.kernels.cpu.layers import Floats
from tenuto.kernels.cpu.packing import MATRIX, Packer, padded, reserve
from tenuto.kernels.cpu.tiles import WIDTH
from tenuto.kernels.cpu.vectors import LANES
from tenuto.kernels.vit.forward import QUERY_ROWS, Weights, Workspace, vision
from tenuto.kernels.vit.shape import ReadWeight, Role, TowerShape

_MATRICES: tuple[tuple[Role, ...], ...] = ("query", "key", "value"), ("output",), ("up",), ("down",)
_NORMS: tuple[Role, ...] = ("attention_norm", "mlp_norm")


class FusedEncoder:
    """`levels` is [channel, 256]: the input that each 8-bit level stands for."""

    def __init__(self, shape: TowerShape, read: ReadWeight, levels: Floats) -> None:
        source = (files(__package__) / "forward.py").read_bytes()
        self.arithmetic = f"vit/{BUILD}/{blake3(source).hexdigest(8)}"
        self._shape = shape
        self._packer = Packer()
        self._weights = _pack(shape, read, levels, self._packer)
        self._lock = threading.Lock()
        self._work = _new_workspace(shape, threads=1)
        self.encode([])  # Compile now, so that no request has to wait for it.

    def encode(self, patches: Sequence[NDArray[np.uint8]]) -> list[Floats]:
        """From [patch, pixel, channel] to [token, feature], for each image."""
        shape, threads = self._shape, torch.get_num_threads()
        images = np.array(patches, np.uint8).reshape(len(patches), shape.grid**2, shape.patch**2, 3)
        features = np.empty((len(images), shape.tokens, padded(shape.features)), np.float32)
        with self._lock:
            if threads > len(self._work.scores):
                self._work = _new_workspace(shape, threads)
            vision.run(threads, self._weights, self._work, images, features)
        return [rows[:, : shape.features].copy() for rows in features]


def _pack(shape: TowerShape, read: ReadWeight, levels: Floats, packer: Packer) -> Weights:
    def numbers(roles: Sequence[Role], layer: int, width: int, bias: bool) -> Floats:
        row = np.concatenate([read(role, layer, bias=bias).float().numpy() for role in roles])
        return np.pad(row, (0, padded(width) - len(row)))

    layers, widest = range(shape.layers), max(3 * shape.hidden, shape.ffn, shape.features)
    matrices = [[packer.pack(*(read(r, i) for r in roles)) for roles in _MATRICES] for i in layers]
    biases = [[numbers(roles, i, widest, True) for roles in _MATRICES] for i in layers]
    ends = [packer.pack(read("patches").flatten(1)), packer.pack(read("connector"))]
    patch_bias = numbers(["patches"], 0, widest, True)
    norms: list[tuple[Role, int]] = [*((r, i) for i in layers for r in _NORMS), ("final_norm", 0)]
    positions = shape.by_token(read("positions").float().numpy())[:, 0]
    return Weights(
        matrices=np.array(matrices, MATRIX),
        biases=np.array(biases),
        ends=np.array(ends, MATRIX),
        end_biases=np.array([patch_bias, np.zeros_like(patch_bias)]),
        norms=np.array(
            [[numbers([r], i, shape.hidden, bias) for bias in (False, True)] for r, i in norms]
        ),
        positions=np.pad(positions, [(0, 0), (0, padded(shape.hidden) - shape.hidden)]),
        levels=np.array(levels, np.float32, order="C"),
        hidden=shape.hidden,
        fold=shape.scale**2,
        norm_eps=shape.norm_eps,
    )


def _new_workspace(shape: TowerShape, threads: int) -> Workspace:
    patches, hidden, dim = shape.grid**2, shape.hidden, shape.hidden // shape.heads
    return Workspace(
        x=_rows(patches, hidden),
        inputs=_rows(patches, 3 * shape.patch**2),
        normed=_rows(patches, hidden),
        qkv=_rows(patches, 3 * hidden),
        mixed=_rows(patches, hidden),
        wide=_rows(patches, shape.ffn),
        folded=_rows(shape.tokens, hidden * shape.scale**2),
        keys=_zeros(shape.heads, padded(patches) // WIDTH, dim, WIDTH),
        values=_zeros(shape.heads, padded(dim) // WIDTH, patches, WIDTH),
        scores=_rows(threads, QUERY_ROWS, patches),
        sums=_rows(threads, QUERY_ROWS, dim),
    )


def _rows(*sizes: int) -> Floats:
    """The spare vector takes overruns, and keeps successive rows out of one set of the cache."""
    return _zeros(*sizes[:-1], padded(sizes[-1]) + LANES)


def _zeros(*sizes: int) -> Floats:
    return reserve(4 * math.prod(sizes)).view(np.float32).reshape(sizes)
