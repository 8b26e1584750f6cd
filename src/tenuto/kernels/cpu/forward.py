"""A whole step, from token ids to logits, as one compiled function that every thread runs."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from tenuto.kernels.cpu.attention import Cache, Heads, Queries, attend, find_cos_sin, write_kv
from tenuto.kernels.cpu.layers import (
    ADD,
    SET,
    WEIGHT,
    Active,
    Floats,
    Integers,
    embed,
    head_norms,
    linear,
    rms_norm,
    summarise,
)
from tenuto.kernels.cpu.team import Member, TeamFunction, deal
from tenuto.kernels.cpu.vectors import LANES, load, store

QKV, OUTPUT, GATE_UP, DOWN = range(4)
EMBEDDING, HEAD = range(2)
ATTENTION_NORM, MLP_NORM, OUTPUT_NORM, DOWN_NORM, QUERY_NORM, KEY_NORM = range(6)


class Model(NamedTuple):
    matrices: NDArray[Any]
    """[layer, QKV to DOWN, WEIGHT or BIAS]"""
    ends: NDArray[Any]
    """[EMBEDDING or HEAD, WEIGHT or BIAS]"""
    gains: Floats
    """[layer, ATTENTION_NORM to KEY_NORM], with the final norm first in one more layer."""
    places: Integers
    """Each layer's cache group, and its number within that."""
    frequencies: Floats
    amplitudes: Floats
    """The RoPE of each cache group."""
    hidden: int
    heads: int
    vocab_size: int
    max_context: int
    norm_eps: float
    embedding_scale: float
    query_scale: float
    gating: int
    has_head_norms: bool
    has_branch_norms: bool


class Batch(NamedTuple):
    tokens: Integers
    """Ids. A negative one, ~i, stands for row i of `embeddings`."""
    embeddings: Floats
    positions: Integers
    caches: tuple[Cache, Cache]
    """One for each cache group. A compiled tuple has one length, so a lone one is repeated."""
    loras: NDArray[Any]
    """[layer, QKV to DOWN, adapter, A or B]"""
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
    quantised: Floats
    reduced: Floats
    cos_sin: Floats
    vectors: Floats
    scores: Floats


class Results(NamedTuple):
    logits: Floats
    best: Integers
    log_totals: Floats


@TeamFunction
def forward(team: Member, model: Model, batch: Batch, work: Workspace, results: Results) -> None:
    x, wanted_x, normed, qkv, mixed, gated, quantised, reduced, cos_sin, _, _ = work
    vectors, scores = work.vectors[team.number], work.scores[team.number]
    layers, hidden, eps = len(model.matrices), model.hidden, model.norm_eps
    queries, head = batch.everyone, model.ends[HEAD]
    rows = Active(len(queries.rows), queries.adapted, quantised, reduced)

    embed(
        team,
        model.ends[EMBEDDING, WEIGHT],
        model.embedding_scale,
        batch.tokens,
        batch.embeddings,
        x,
    )
    for group in range(len(model.frequencies)):
        rope = model.frequencies[group], model.amplitudes[group], model.max_context
        find_cos_sin(team, batch.caches[group], batch.positions, rope, cos_sin[group])

    for layer in range(layers):
        weights, loras, gains = model.matrices[layer], batch.loras[layer], model.gains[layer]
        group, plane = model.places[layer, 0], model.places[layer, 1]
        cache, heads = (
            batch.caches[group],
            Heads(qkv, model.heads, cos_sin[group], model.query_scale),
        )

        rms_norm(team, x, rows.total, gains[ATTENTION_NORM], hidden, eps, SET, normed)
        linear(team, normed, rows, weights[QKV], loras[QKV], SET, qkv, weights[OUTPUT])
        if model.has_head_norms:
            counts = model.heads, cache.heads
            head_norms(team, qkv, rows.total, gains[QUERY_NORM:], counts, cache.head_dim, eps)
        write_kv(team, cache, plane, heads, vectors)
        if layer == layers - 1:
            # The pages have all that they need, so only the wanted tokens go on.
            queries = batch.wanted
            rows = Active(len(queries.rows), queries.adapted, quantised, reduced)
            for row in deal(team, rows.total):
                for i in range(0, x.shape[1], LANES):
                    store(wanted_x, row, i, load(x, queries.rows[row], i))
            x = wanted_x
        attend(team, cache, plane, heads, queries, vectors, scores, mixed)
        # A branch that has a norm of its own waits for it, and the others join x at once.
        joining, branch = (SET, normed) if model.has_branch_norms else (ADD, x)
        linear(team, mixed, rows, weights[OUTPUT], loras[OUTPUT], joining, branch, weights[GATE_UP])
        if model.has_branch_norms:
            rms_norm(team, branch, rows.total, gains[OUTPUT_NORM], hidden, eps, ADD, x)

        rms_norm(team, x, rows.total, gains[MLP_NORM], hidden, eps, SET, normed)
        linear(
            team, normed, rows, weights[GATE_UP], loras[GATE_UP], model.gating, gated, weights[DOWN]
        )
        then = model.matrices[layer + 1, QKV] if layer + 1 < layers else head
        linear(team, gated, rows, weights[DOWN], loras[DOWN], joining, branch, then)
        if model.has_branch_norms:
            rms_norm(team, branch, rows.total, gains[DOWN_NORM], hidden, eps, ADD, x)

    rms_norm(team, x, rows.total, model.gains[layers, 0], hidden, eps, SET, normed)
    linear(team, normed, rows, head, batch.loras[0, 0][:0], SET, results.logits, head)
    summarise(team, results.logits, model.vocab_size, results.best, results.log_totals)
