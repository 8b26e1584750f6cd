"""Gated DeltaNet. Tokens go through it one at a time, so its bits do not depend on the slicing."""

import math
from typing import NamedTuple

import numpy as np

from tenuto.kernels.cpu.compiler import inlined, kernel
from tenuto.kernels.cpu.layers import Floats, Integers, inverse_rms, zero_padding
from tenuto.kernels.cpu.model import DELTA_GAIN, DELTA_LOG_RATE, DELTA_STEP_BIAS
from tenuto.kernels.cpu.team import Member, deal
from tenuto.kernels.cpu.tiles import WIDTH
from tenuto.kernels.cpu.vectors import (
    LANES,
    exp,
    floats_at,
    keep_first,
    load,
    multiply_add,
    spread,
    store,
)

FIRST, END, BEFORE, AFTER = range(4)
DECAY, BETA = range(2)


class Delta(NamedTuple):
    """The sizes and weights that the layers have beside their matrices, and room for them."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    state_size: int
    tiled: bool
    taps: Floats
    """[layer of these, tap, channel]"""
    convolved: Floats
    """Each token's queries, keys and values. Its outputs then replace its values."""
    rates: Floats
    """[token, DECAY or BETA, head]"""
    matrices: Floats
    """For each thread, a head's state with its rows padded, then a row of outputs."""


class Carries(NamedTuple):
    segments: Integers
    """Each one's FIRST and END row, and the addresses of its slots BEFORE and AFTER."""
    owners: Integers
    """Each row's segment."""


@kernel
def _copy(source: Floats, target: Floats, count: int) -> None:
    """Writes nothing past `count`, where another thread's numbers may lie."""
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        store(target, i, load(source, i))
    for i in range(whole, count):
        target[i] = source[i]


@inlined
def _state(delta: Delta, slot: int, plane: int) -> Floats:
    return floats_at(slot + 4 * plane * delta.state_size, delta.state_size)  # type: ignore[no-any-return]


@inlined
def _input(x: Floats, row: int, first: int, before: Floats, taps: Floats) -> Floats:
    """A token's input to the convolution, which a slot has for those before the segment."""
    held = (row - first + len(taps) - 1) * taps.shape[1]
    return x[row, :] if row >= first else before[held:]


@inlined
def _find_rates(delta: Delta, gains: Floats, projected: Floats, out: Floats) -> None:
    for head in range(delta.value_heads):
        step = projected[delta.value_heads + head] + gains[DELTA_STEP_BIAS, head]
        softplus = step if step > 20 else math.log1p(math.exp(step))
        # Any lower, and the state would be subnormal and slow.
        out[DECAY, head] = math.exp(-min(math.exp(gains[DELTA_LOG_RATE, head]) * softplus, 40))
        out[BETA, head] = 1 / (1 + math.exp(-projected[head]))


@inlined
def _convolve(
    team: Member, delta: Delta, carries: Carries, plane: int, gains: Floats, x: Floats
) -> None:
    taps, dim = delta.taps[plane], delta.key_dim
    history, channels = len(taps) - 1, taps.shape[1]
    for row in deal(team, len(carries.owners)):
        segment, out = carries.segments[carries.owners[row]], delta.convolved[row]
        before, after = _state(delta, segment[BEFORE], plane), _state(delta, segment[AFTER], plane)
        scalars = x[row, channels + delta.value_heads * delta.value_dim :]
        _find_rates(delta, gains, scalars, delta.rates[row])
        for tap in range(len(taps)):
            source = _input(x, row - history + tap, segment[FIRST], before, taps)
            for i in range(channels):
                out[i] = (out[i] if tap else np.float32(0)) + source[i] * taps[tap, i]
            if tap and row + 1 == segment[END]:
                _copy(source, after[(tap - 1) * channels :], channels)
        for i in range(0, channels, LANES):
            store(out, i, load(out, i) / (1 + exp(0 - load(out, i))))
        for head in range(2 * delta.key_heads):
            # Keys get a length of 1, and queries one of 1 / sqrt(dim).
            length = dim if head < delta.key_heads else math.sqrt(dim)
            scale = inverse_rms(delta.convolved, row, head * dim, dim, 1e-6 / dim) / length
            for i in range(0, dim, LANES):
                values = load(out, head * dim + i)
                store(out, head * dim + i, keep_first(dim - i, values * scale, values))


@inlined
def _scan(delta: Delta, matrix: Floats, head: int, left: int, first: int, end: int) -> None:
    """Take some tokens through the WIDTH columns from `left` of a head's matrix. For each:

        matrix = decay * matrix + key ⊗ beta * (value - decay * key @ matrix)
        output = query @ matrix

    One pass over the rows also finds the next token's key @ matrix.
    """
    x, rows, right, width = delta.convolved, delta.key_dim, left + LANES, delta.value_dim - left
    shared = head % delta.key_heads if delta.tiled else head * delta.key_heads // delta.value_heads
    query = shared * rows
    key, value = query + delta.key_heads * rows, 2 * delta.key_heads * rows + head * delta.value_dim
    low = high = spread(0)
    for i in range(rows):
        low = multiply_add(x[first, key + i], load(matrix, i, left), low)
        high = multiply_add(x[first, key + i], load(matrix, i, right), high)
    for row in range(first, end):
        decay, beta = delta.rates[row, DECAY, head], delta.rates[row, BETA, head]
        low_change = keep_first(width, (load(x, row, value + left) - low * decay) * beta, 0)
        high_change = (load(x, row, value + right) - high * decay) * beta
        high_change = keep_first(width - LANES, high_change, 0)
        queries, keys, next_keys = x[row, query:], x[row, key:], x[min(row + 1, end - 1), key:]
        low = high = low_output = high_output = spread(0)
        for i in range(rows):
            low_state = multiply_add(keys[i], low_change, load(matrix, i, left) * decay)
            high_state = multiply_add(keys[i], high_change, load(matrix, i, right) * decay)
            store(matrix, i, left, low_state)
            store(matrix, i, right, high_state)
            low_output = multiply_add(queries[i], low_state, low_output)
            high_output = multiply_add(queries[i], high_state, high_output)
            low = multiply_add(next_keys[i], low_state, low)
            high = multiply_add(next_keys[i], high_state, high)
        store(matrix, rows, 0, low_output)
        store(matrix, rows, LANES, high_output)
        _copy(matrix[rows], x[row, value + left :], min(width, WIDTH))


@kernel
def recur(
    team: Member, delta: Delta, carries: Carries, plane: int, gains: Floats, x: Floats
) -> None:
    """Take each segment's state from one slot to the other. `x` has the layer's projections."""
    _convolve(team, delta, carries, plane, gains, x)
    heads, key_dim, dim = delta.value_heads, delta.key_dim, delta.value_dim
    matrix = delta.matrices[team.number]
    for task in deal(team, len(carries.segments) * heads):
        segment, head = carries.segments[task // heads], task % heads
        start = delta.state_size - (heads - head) * key_dim * dim
        before, after = _state(delta, segment[BEFORE], plane), _state(delta, segment[AFTER], plane)
        for i in range(key_dim):
            _copy(before[start + i * dim :], matrix[i], dim)
        # Columns do not mix, so a few stay in the nearest cache while all the tokens pass.
        for left in range(0, dim, WIDTH):
            _scan(delta, matrix, head, left, segment[FIRST], segment[END])
        for i in range(key_dim):
            _copy(matrix[i], after[start + i * dim :], dim)


@kernel
def gate_outputs(
    team: Member, delta: Delta, tokens: Integers, gains: Floats, eps: float, x: Floats, out: Floats
) -> None:
    """Row i of `out` gets the outputs of token `tokens[i]`, normalised by head and gated."""
    dim, gates = delta.value_dim, delta.taps.shape[2]
    width = delta.value_heads * dim
    for row in deal(team, len(tokens)):
        token = tokens[row]
        for start in range(0, width, dim):
            source = gates - width + start
            scale = inverse_rms(delta.convolved, token, source, dim, eps)
            for i in range(0, dim, LANES):
                normed = (
                    load(delta.convolved, token, source + i) * scale * load(gains, DELTA_GAIN, i)
                )
                gate = load(x, token, gates + start + i)
                store(out, row, start + i, normed * gate / (1 + exp(0 - gate)))
        zero_padding(out, row, width)
