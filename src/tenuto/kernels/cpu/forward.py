"""A whole step, from token ids to logits, as one compiled function that every thread runs."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenuto.kernels.cpu.attention import POSITION, TOKEN, Cache, Queries, attend, remember
from tenuto.kernels.cpu.layers import (
    ADD,
    SET,
    SWIGLU,
    Floats,
    Integers,
    linear,
    rms_norm,
    summarise,
)
from tenuto.kernels.cpu.packing import unpack_row
from tenuto.kernels.cpu.team import Member, TeamFunction, deal
from tenuto.kernels.cpu.vectors import LANES, load, store

QKV, OUTPUT, GATE_UP, DOWN = range(4)
EMBEDDING, HEAD = range(2)


class Model(NamedTuple):
    matrices: NDArray[Any]
    """[layer, QKV to DOWN]"""
    ends: NDArray[Any]
    """[EMBEDDING or HEAD]"""
    gains: Floats
    """Two rows for each layer's norms, then the final norm's."""
    frequencies: Floats
    hidden: int
    heads: int
    vocab_size: int
    norm_eps: float


class Batch(NamedTuple):
    tokens: Integers
    """[token, TOKEN to TABLE]"""
    everyone: Queries
    wanted: Queries
    """The tokens whose logits are wanted."""


class Workspace(NamedTuple):
    """Rows of activations, one for each token, then scratch rows for each thread."""

    x: Floats
    wanted_x: Floats
    normed: Floats
    qkv: Floats
    mixed: Floats
    gated: Floats
    turns: Floats
    spare: Floats
    vectors: Floats
    scores: Floats


class Results(NamedTuple):
    logits: Floats
    best: Integers
    log_totals: Floats


@TeamFunction
def forward(
    team: Member, model: Model, cache: Cache, batch: Batch, work: Workspace, results: Results
) -> None:
    x, wanted_x, normed, qkv, mixed, gated, turns, spare, all_vectors, all_scores = work
    vectors, scores = all_vectors[team.number], all_scores[team.number]
    matrices, ends, gains, frequencies, hidden, heads, vocab_size, eps = model
    tokens, queries, rows = batch.tokens, batch.everyone, len(batch.tokens)

    for row in deal(team, rows):
        unpack_row(ends[EMBEDDING], tokens[row, TOKEN], x[row])
        for i in range(len(frequencies)):
            angle = np.float32(tokens[row, POSITION]) * frequencies[i]
            turns[row, i], turns[row, len(frequencies) + i] = math.cos(angle), math.sin(angle)

    for layer in range(len(matrices)):
        rms_norm(team, x, rows, gains[2 * layer], hidden, eps, normed)
        linear(team, normed, rows, matrices[layer, QKV], SET, qkv, spare)
        remember(team, cache, layer, tokens, qkv, heads, turns, vectors)
        if layer == len(matrices) - 1:
            # The pages have all that they need, so only the wanted tokens go on.
            queries, rows = batch.wanted, len(batch.wanted.rows)
            for row in deal(team, rows):
                for i in range(0, gains.shape[1], LANES):
                    store(wanted_x, row, i, load(x, queries.rows[row], i))
            x = wanted_x
        attend(team, cache, layer, tokens, queries, qkv, heads, turns, vectors, scores, mixed)
        linear(team, mixed, rows, matrices[layer, OUTPUT], ADD, x, spare)
        rms_norm(team, x, rows, gains[2 * layer + 1], hidden, eps, normed)
        linear(team, normed, rows, matrices[layer, GATE_UP], SWIGLU, gated, spare)
        linear(team, gated, rows, matrices[layer, DOWN], ADD, x, spare)

    rms_norm(team, x, rows, gains[len(gains) - 1], hidden, eps, normed)
    linear(team, normed, rows, ends[HEAD], SET, results.logits, spare)
    summarise(team, results.logits, vocab_size, results.best, results.log_totals)
