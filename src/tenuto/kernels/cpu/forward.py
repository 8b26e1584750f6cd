"""A whole step, from token ids to logits, as one compiled function that every thread runs."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from tenuto.kernels.architecture import RECURRENT
from tenuto.kernels.cpu import extras
from tenuto.kernels.cpu import model as at
from tenuto.kernels.cpu.attention import (
    Cache,
    Heads,
    Queries,
    attend,
    find_cos_sin,
    head_norms,
    write_kv,
)
from tenuto.kernels.cpu.delta import Carries, Delta, gate_outputs, recur
from tenuto.kernels.cpu.experts import Mixture, mix_experts
from tenuto.kernels.cpu.layers import (
    ADD,
    SET,
    WEIGHT,
    Active,
    Floats,
    Integers,
    embed,
    linear,
    rms_norm,
    summarise,
)
from tenuto.kernels.cpu.model import DOWN, GATE_UP, OUTPUT, QKV, ROUTER, Model
from tenuto.kernels.cpu.team import Member, deal
from tenuto.kernels.cpu.vectors import LANES, load, store


class Batch(NamedTuple):
    tokens: Integers
    """Ids. A negative one, ~i, stands for row i of `embeddings`."""
    embeddings: Floats
    positions: Integers
    caches: tuple[Cache, Cache]
    """One for each cache group. A compiled tuple has one length, so a lone one is repeated."""
    loras: NDArray[Any]
    """[layer, place in JOINED, adapter, A or B]"""
    everyone: Queries
    wanted: Queries
    """The tokens whose logits are wanted."""
    carries: Carries
    busy_experts: Integers
    """Room for each layer's count of them."""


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


class Extended(NamedTuple):
    """What only a model with `Architecture.extensions` needs."""

    delta: Delta
    mixture: Mixture
    layer_inputs: Floats


class Results(NamedTuple):
    logits: Floats
    best: Integers
    log_totals: Floats


def forward(
    team: Member, model: Model, batch: Batch, work: Workspace, more: Extended | None, out: Results
) -> None:
    """Where `more` is None, Numba leaves out the branches that use it, and compiles much sooner."""
    x, wanted_x, normed, qkv, mixed, gated, quantised, reduced, cos_sin, _, _ = work
    vectors, scores = work.vectors[team.number], work.scores[team.number]
    layers, hidden, eps = len(model.matrices), model.hidden, model.norm_eps
    queries, table, head = batch.everyone, model.ends[at.EMBEDDING, WEIGHT], model.ends[at.HEAD]
    rows = Active(len(queries.rows), queries.adapted, quantised, reduced)

    embed(team, table, model.embedding_scale, batch.tokens, batch.embeddings, x)
    for group, pairs in enumerate(model.pairs):
        rope = model.frequencies[group, :pairs], model.amplitudes[group], model.max_context
        find_cos_sin(team, batch.caches[group], batch.positions, rope, cos_sin[group])
    if more is not None and model.layer_inputs:
        weights, index = model.matrices[0], at.INPUT_PROJECTION
        linear(team, x, rows, weights[index], batch.loras[0, index], SET, qkv, weights[QKV])
        extras.make_layer_inputs(team, model, batch.tokens, qkv, more.layer_inputs)

    for layer in range(layers):
        weights, loras, gains = model.matrices[layer], batch.loras[layer], model.gains[layer]
        group, plane = model.places[layer, 0], model.places[layer, 1]
        attends, writes = group != RECURRENT, layer < model.kv_layers
        cache, pairs = batch.caches[max(group, 0)], model.pairs[group]
        stride = cache.head_dim * (1 + model.attention_gate)
        heads = Heads(
            qkv, model.heads, stride, not writes, cos_sin[group], pairs, model.query_scale
        )

        rms_norm(team, x, rows.total, gains[at.ATTENTION_NORM], hidden, eps, SET, normed)
        linear(team, normed, rows, weights[QKV], loras[QKV], SET, qkv, weights[OUTPUT])
        if more is not None and not attends:
            recur(team, more.delta, batch.carries, plane, gains, qkv)
        if more is not None and model.value_norm and writes:
            extras.norm_values(team, cache, heads, model.keys_as_values and group == 0, eps)
        if attends and model.head_norms:
            keys = cache.heads if writes else 0
            head_norms(team, heads, rows.total, keys, cache.head_dim, gains[at.QUERY_NORM :], eps)
        if attends and writes:
            write_kv(team, cache, plane, heads, vectors)
        if layer == model.kv_layers - 1:
            # The caches have all that they need, so only the wanted tokens go on.
            queries = batch.wanted
            rows = Active(len(queries.rows), queries.adapted, quantised, reduced)
            for row in deal(team, rows.total):
                for i in range(0, x.shape[1], LANES):
                    store(wanted_x, row, i, load(x, queries.rows[row], i))
            x = wanted_x
        if attends:
            attend(team, cache, plane, heads, queries, vectors, scores, mixed)
        if more is not None:
            if attends:
                extras.gate_heads(team, heads, cache.head_dim, queries.rows, mixed)
            else:
                gate_outputs(team, more.delta, queries.rows, gains, eps, qkv, mixed)

        # A branch that has a norm of its own waits for it, and the others join x at once.
        joining, branch = (SET, normed) if model.branch_norms else (ADD, x)
        has_mlp, routes = weights[DOWN, WEIGHT].panels > 0, weights[ROUTER, WEIGHT].panels > 0
        then = weights[GATE_UP if has_mlp else ROUTER]
        linear(team, mixed, rows, weights[OUTPUT], loras[OUTPUT], joining, branch, then)
        if model.branch_norms:
            rms_norm(team, branch, rows.total, gains[at.OUTPUT_NORM], hidden, eps, ADD, x)

        rms_norm(team, x, rows.total, gains[at.MLP_NORM], hidden, eps, SET, normed)
        if has_mlp:
            up, down = weights[GATE_UP], weights[DOWN]
            linear(team, normed, rows, up, loras[GATE_UP], model.gating, gated, down)
            then = model.matrices[layer + 1, QKV] if layer + 1 < layers else head
            mode, target = joining, branch
            if routes:
                mode, target, then = SET, mixed, weights[ROUTER]
            linear(team, gated, rows, down, loras[DOWN], mode, target, then)
        if more is not None and routes:
            counts, inputs = batch.busy_experts, (x, normed, mixed)
            mix_experts(
                team, model, more.mixture, layer, counts, rows, loras, inputs, joining, branch
            )
        if model.branch_norms:
            rms_norm(team, branch, rows.total, gains[at.DOWN_NORM], hidden, eps, ADD, x)
        if more is not None and model.layer_inputs:
            own, scratch = more.layer_inputs, (gated, normed)
            extras.add_layer_input(team, model, layer, queries.rows, rows, loras, own, scratch, x)
        if more is not None and model.layer_scales:
            extras.scale_rows(team, x, rows.total, gains[at.LAYER_SCALE, 0])

    rms_norm(team, x, rows.total, model.gains[layers, 0], hidden, eps, SET, normed)
    linear(team, normed, rows, head, batch.loras[0, 0][:0], SET, out.logits, head)
    if more is not None and model.logit_cap:
        extras.cap_logits(team, out.logits, model.vocab_size, model.logit_cap)
    summarise(team, out.logits, model.vocab_size, out.best, out.log_totals)
