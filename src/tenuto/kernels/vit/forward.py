"""A vision transformer, from pixels to a language model's embeddings, as one compiled function.

It is built on the decoder's multiply and runs on the decoder's threads. An image's features thus
have the same bits in any batch and on any number of threads, and no second pool of threads spins
while the decoder runs. Activations are float32 rows, padded with zeros.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenuto.kernels.cpu.compiler import kernel
from tenuto.kernels.cpu.emit import FLOAT32
from tenuto.kernels.cpu.layers import Floats, row_max
from tenuto.kernels.cpu.packing import Matrix, panel_at
from tenuto.kernels.cpu.team import Member, TeamFunction, deal
from tenuto.kernels.cpu.tiles import WIDTH, multiply
from tenuto.kernels.cpu.vectors import (
    LANES,
    address,
    exp,
    keep_first,
    lane_sum,
    load,
    spread,
    store,
)

QKV, OUTPUT, UP, DOWN = range(4)
PATCHES, CONNECTOR = range(2)
SET, ADD, GELU = np.arange(3)

QUERY_ROWS = 48
"""How many patches attend together, while one head's keys and values stay in the cache."""
_BLOCK_ROWS, _BLOCK_DEPTH = 96, 768
"""This much of a linear layer's input stays in the cache while the weights stream past."""

_GELU_LINEAR = -2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


class Weights(NamedTuple):
    """Patches are ordered so that each `fold` in a row make one of the language model's tokens."""

    matrices: NDArray[Any]
    """[layer, QKV to DOWN]"""
    biases: Floats
    """[layer, QKV to DOWN, column]"""
    ends: NDArray[Any]
    """[PATCHES or CONNECTOR]"""
    end_biases: Floats
    norms: Floats
    """[norm, gain or bias, column]: two for each layer, then the last."""
    positions: Floats
    """[patch, column]"""
    levels: Floats
    """[channel, 256]: the number that each 8-bit level stands for."""
    hidden: int
    fold: int
    norm_eps: float


class Workspace(NamedTuple):
    """Rows for each patch, then for each token, then for each head, then for each thread."""

    x: Floats
    inputs: Floats
    normed: Floats
    qkv: Floats
    mixed: Floats
    wide: Floats
    folded: Floats
    keys: Floats
    """[head, panel, dimension, WIDTH patches]"""
    values: Floats
    """[head, panel, patch, WIDTH dimensions]"""
    scores: Floats
    sums: Floats


@TeamFunction
def vision(
    team: Member, weights: Weights, work: Workspace, images: NDArray[np.uint8], features: Floats
) -> None:
    """From [image, patch, pixel, channel] to [image, token, column]."""
    matrices, biases, ends, end_biases, norms, positions, levels, hidden, fold, eps = weights
    x, inputs, normed, qkv, mixed, wide, folded, keys, values, scores, sums = work
    alone: Any = np.int64(1)  # For a plain 1, Numba would compile a second copy.
    for image in range(len(images)):
        for row in deal(team, len(x)):
            patch = images[image, row]
            for channel in range(3):
                for i in range(len(patch)):
                    inputs[row, channel * len(patch) + i] = levels[channel, patch[i, channel]]
            for i in range(0, hidden, LANES):
                store(x, row, i, load(positions, row, i))
        _linear(team, inputs, ends[PATCHES], end_biases[PATCHES], ADD, x)
        for layer in range(len(matrices)):
            matrix, bias = matrices[layer], biases[layer]
            _layer_norm(team, x, norms[2 * layer], hidden, eps, alone, normed)
            _linear(team, normed, matrix[QKV], bias[QKV], SET, qkv)
            _gather_heads(team, qkv, hidden, keys, values)
            _attend(team, qkv, keys, values, scores[team.number], sums[team.number], mixed)
            _linear(team, mixed, matrix[OUTPUT], bias[OUTPUT], ADD, x)
            _layer_norm(team, x, norms[2 * layer + 1], hidden, eps, alone, normed)
            _linear(team, normed, matrix[UP], bias[UP], GELU, wide)
            _linear(team, wide, matrix[DOWN], bias[DOWN], ADD, x)
        _layer_norm(team, x, norms[len(norms) - 1], hidden, eps, fold, folded)
        _linear(team, folded, ends[CONNECTOR], end_biases[CONNECTOR], SET, features[image])


@kernel
def _layer_norm(
    team: Member, x: Floats, norm: Floats, width: int, eps: float, fold: int, out: Floats
) -> None:
    """Each row of `out` gets `fold` rows of x, end to end."""
    for target in deal(team, len(out)):
        for part in range(fold):
            row, total, squares = target * fold + part, spread(0), spread(0)
            for i in range(0, width, LANES):
                total = total + load(x, row, i)
            mean = lane_sum(total) / width
            for i in range(0, width, LANES):
                centred = keep_first(width - i, load(x, row, i) - mean, 0)
                squares = squares + centred * centred
            scale = 1 / math.sqrt(lane_sum(squares) / width + eps)
            for i in range(0, width, LANES):
                scaled = (load(x, row, i) - mean) * scale * load(norm, 0, i)
                store(out, target, part * width + i, scaled + load(norm, 1, i))


@kernel
def _linear(team: Member, x: Floats, weight: Matrix, bias: Floats, mode: Any, out: Floats) -> None:
    rows, depth = len(x), weight.inputs
    blocks = (rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    for done in range(0, depth, _BLOCK_DEPTH):
        steps = min(_BLOCK_DEPTH, depth - done)
        for task in deal(team, blocks * weight.panels):
            first, column = task // weight.panels * _BLOCK_ROWS, task % weight.panels
            end, left = min(first + _BLOCK_ROWS, rows), column * WIDTH
            panel = panel_at(weight, column)
            start = panel.address + done * panel.step_bytes
            multiply(
                (address(out, first, left), out.strides[0]),
                (address(x, first, done), x.strides[0]),
                (start, panel.step_bytes),
                panel.format,
                end - first,
                steps,
                mode == ADD or done > 0,
                start + depth * panel.step_bytes,
            )
            if done + steps < depth:
                continue
            for row in range(first, end):
                for i in range(left, left + WIDTH, LANES):
                    y = load(out, row, i) + load(bias, i)
                    if mode == GELU:  # The tanh form, written as a sigmoid.
                        y = y / (1 + exp(y * (y * y * _GELU_CUBIC + _GELU_LINEAR)))
                    store(out, row, i, y)


@kernel
def _gather_heads(team: Member, qkv: Floats, hidden: int, keys: Floats, values: Floats) -> None:
    """Lay keys and values out as panels. The keys take the scores' scale."""
    heads, panels, dim, _ = keys.shape
    scale = np.float32(1 / math.sqrt(dim))
    for task in deal(team, panels * heads):
        panel, head = task // heads, task % heads
        start = hidden + head * dim
        for row in range(panel * WIDTH, min((panel + 1) * WIDTH, len(qkv))):
            for i in range(dim):
                keys[head, panel, i, row - panel * WIDTH] = qkv[row, start + i] * scale
            for i in range(0, dim, LANES):
                store(values, head, i // WIDTH, row, i % WIDTH, load(qkv, row, hidden + start + i))


@kernel
def _attend(
    team: Member,
    qkv: Floats,
    keys: Floats,
    values: Floats,
    scores: Floats,
    sums: Floats,
    out: Floats,
) -> None:
    """Every patch sees every patch, so there is no mask."""
    (heads, panels, dim, _), patches = keys.shape, len(qkv)
    blocks, total_column = (patches + QUERY_ROWS - 1) // QUERY_ROWS, sums.shape[1] - 1
    format: Any = np.int64(FLOAT32)
    add: Any = np.bool_(False)
    for task in deal(team, heads * blocks):
        head, first = task // blocks, task % blocks * QUERY_ROWS
        rows = min(QUERY_ROWS, patches - first)
        queries = (address(qkv, first, head * dim), qkv.strides[0])
        for panel in range(panels):
            target = (address(scores, 0, panel * WIDTH), scores.strides[0])
            source = address(keys, head, panel, 0, 0)
            ahead = source + keys.strides[1]
            multiply(target, queries, (source, 4 * WIDTH), format, rows, dim, add, ahead)
        for row in range(rows):
            top, total = row_max(scores, row, patches), spread(0)
            for i in range(0, patches, LANES):
                shares = keep_first(patches - i, exp(load(scores, row, i) - top), 0)
                store(scores, row, i, shares)
                total = total + shares
            sums[row, total_column] = 1 / lane_sum(total)
        for panel in range(values.shape[1]):
            target = (address(sums, 0, panel * WIDTH), sums.strides[0])
            left = (address(scores, 0, 0), scores.strides[0])
            source = address(values, head, panel, 0, 0)
            multiply(target, left, (source, 4 * WIDTH), format, rows, patches, add, source)
        for row in range(rows):
            mixed, scale = out[first + row, head * dim :], sums[row, total_column]
            for i in range(dim):
                mixed[i] = sums[row, i] * scale
