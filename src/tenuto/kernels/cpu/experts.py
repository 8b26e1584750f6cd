"""A mixture of experts. Tokens are grouped by expert, and only the chosen experts are read.

A pair is a token and one of its experts. Pairs are sorted by expert and then by token, and the
busy experts are those that have any.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tenuto.kernels.cpu import model as at
from tenuto.kernels.cpu.compiler import inlined, kernel
from tenuto.kernels.cpu.layers import (
    ADD,
    SET,
    SWIGLU,
    WEIGHT,
    A,
    Active,
    Floats,
    Integers,
    add_lora,
    gate_panel,
    inputs_for,
    linear,
    product,
    quantise_rows,
    rms_norm,
    rows_at,
)
from tenuto.kernels.cpu.model import Model
from tenuto.kernels.cpu.packing import panel_at
from tenuto.kernels.cpu.team import Member, deal
from tenuto.kernels.cpu.vectors import LANES, load, multiply_add, spread, store


class Mixture(NamedTuple):
    """How the layers mix their experts, and room for that."""

    experts: int
    chosen: int
    renormalised: bool
    has_shared_gate: bool
    has_norms: bool
    scores: Floats
    """[token, expert], and then the shared gate's."""
    choices: Integers
    shares: Floats
    pairs: Integers
    """[token, rank]: the expert, its weight, and the pair's place in the order."""
    tokens: Integers
    """Each pair's."""
    busy: Integers
    starts: Integers
    """Each busy expert, and its first pair. One more start is the end of them all."""
    cursors: Integers
    rows: Floats
    gated: Floats
    """Each pair's input, which its output replaces, and what lies between."""


@kernel
def _choose(team: Member, mixture: Mixture, tokens: int, scales: Floats) -> None:
    """Each token's best experts, best first. The lower number wins a tie."""
    for token in deal(team, tokens):
        scores, choices = mixture.scores[token], mixture.choices[token]
        for expert in range(mixture.experts):
            rank = min(expert, mixture.chosen)
            while rank and scores[expert] > scores[choices[rank - 1]]:
                choices[rank] = choices[rank - 1]
                rank -= 1
            choices[rank] = expert
        top, total = scores[choices[0]], 0.0
        for i in range(mixture.chosen if mixture.renormalised else mixture.experts):
            total += math.exp(scores[choices[i] if mixture.renormalised else i] - top)
        for rank in range(mixture.chosen):
            scale = scales[choices[rank]] if mixture.has_norms else np.float32(1)
            mixture.shares[token, rank] = math.exp(scores[choices[rank]] - top) / total * scale


@kernel
def _sort(mixture: Mixture, tokens: int) -> int:
    """A counting sort of the pairs. Gives the number of busy experts."""
    cursors, busy = mixture.cursors, 0
    for expert in range(mixture.experts):
        cursors[expert] = 0
    for token in range(tokens):
        for rank in range(mixture.chosen):
            cursors[mixture.choices[token, rank]] += 1
    mixture.starts[0] = 0
    for expert in range(mixture.experts):
        if cursors[expert]:
            start = mixture.starts[busy]
            mixture.busy[busy], mixture.starts[busy + 1] = expert, start + cursors[expert]
            cursors[expert], busy = start, busy + 1
    for token in range(tokens):
        for rank in range(mixture.chosen):
            pair = cursors[mixture.choices[token, rank]]
            cursors[mixture.choices[token, rank]] += 1
            mixture.pairs[token, rank], mixture.tokens[pair] = pair, token
    return busy


@inlined
def _adapted(mixture: Mixture, index: int, rows: Active, adapter: int) -> tuple[int, int]:
    """The range of a busy expert's pairs whose tokens have an adapter."""
    low = high = mixture.starts[index]
    for pair in range(low, mixture.starts[index + 1]):
        low += mixture.tokens[pair] < rows.adapted[adapter]
        high += mixture.tokens[pair] < rows.adapted[adapter + 1]
    return low, high


@kernel
def _linear(
    team: Member,
    mixture: Mixture,
    busy: int,
    x: Floats,
    rows: Active,
    layer: Any,
    loras: Any,
    mode: Any,
    out: Floats,
) -> None:
    """As `linear`, for pairs. A matrix has each expert's panels in turn."""
    weight, reduced, overwrite = layer[WEIGHT], rows.reduced, np.bool_(False)
    pairs = rows.total * mixture.chosen
    quantise_rows(team, x, pairs, weight, rows.quantised)
    for task in deal(team, busy * len(loras)):
        index, i = task // len(loras), task % len(loras)
        low, high = _adapted(mixture, index, rows, i)
        panels = loras[i, A].panels // mixture.experts
        for place in range(panels if low < high else 0):
            source, target = rows_at(x, low, 0), rows_at(reduced, low, place)
            panel = mixture.busy[index] * panels + place
            product(target, source, loras[i, A], panel, high - low, overwrite)

    panels, parts = weight.panels // mixture.experts, 2 if mode >= SWIGLU else 1
    columns = panels // parts
    for task in deal(team, busy * columns):
        index, column = task // columns, task % columns
        first, end = mixture.starts[index], mixture.starts[index + 1]
        following = panel_at(weight, mixture.busy[min(index + 1, busy - 1)] * panels).address
        for part in range(parts):
            own, place = column * parts + part, part * columns + column
            panel, ahead = mixture.busy[index] * panels + own, following if own == panels - 1 else 0
            source = inputs_for(weight, panel, x, rows.quantised, first, pairs)
            target = rows_at(out, first, place)
            product(target, source, weight, panel, end - first, overwrite, ahead)
            for i in range(len(loras)):
                low, high = _adapted(mixture, index, rows, i)
                add_lora(loras[i], panel, reduced, low, high, out, place)
        if parts == 2:
            gate_panel(out, first, end, column, columns, mode)


@kernel
def _combine(
    team: Member, mixture: Mixture, tokens: int, shared: Floats, mode: Any, out: Floats
) -> None:
    """Each token adds its experts' outputs in the order of their rank, whatever the batch."""
    for token in deal(team, tokens):
        gate = 1 / (1 + math.exp(-mixture.scores[token, mixture.experts]))
        for i in range(0, out.shape[1] - LANES, LANES):
            total = load(shared, token, i) * gate if mixture.has_shared_gate else spread(0)
            for rank in range(mixture.chosen):
                output = load(mixture.rows, mixture.pairs[token, rank], i)
                total = multiply_add(mixture.shares[token, rank], output, total)
            store(out, token, i, load(out, token, i) + total if mode == ADD else total)


@inlined
def mix_experts(
    team: Member,
    model: Model,
    mixture: Mixture,
    layer: int,
    counts: Integers,
    rows: Active,
    loras: Any,
    inputs: tuple[Floats, Floats, Floats],
    mode: Any,
    out: Floats,
) -> None:
    """`inputs` are the residual, its norm for the MLP, which is lost, and the MLP's output.

    A thread that is behind may read `counts[layer]` at any later time, so each step has its own.
    """
    weights, gains, (x, normed, shared) = model.matrices[layer], model.gains[layer], inputs
    total, hidden, eps, router = rows.total, model.hidden, model.norm_eps, weights[at.ROUTER]
    if mixture.has_norms:
        rms_norm(team, x, total, gains[at.ROUTER_NORM], hidden, eps, SET, normed)
    linear(team, normed, rows, router, loras[at.ROUTER], SET, mixture.scores, router)
    if mixture.has_norms:
        rms_norm(team, x, total, gains[at.EXPERT_INPUT_NORM], hidden, eps, SET, normed)
    _choose(team, mixture, total, gains[at.EXPERT_SCALES])
    for _ in deal(team, min(total, 1)):
        counts[layer] = _sort(mixture, total)
    for pair in deal(team, total * mixture.chosen):
        for i in range(0, normed.shape[1], LANES):
            store(mixture.rows, pair, i, load(normed, mixture.tokens[pair], i))

    busy, up, down, gated = counts[layer], at.EXPERT_GATE_UP, at.EXPERT_DOWN, mixture.gated
    _linear(team, mixture, busy, mixture.rows, rows, weights[up], loras[up], model.gating, gated)
    _linear(team, mixture, busy, gated, rows, weights[down], loras[down], SET, mixture.rows)
    _combine(team, mixture, total, shared, mode, out)
    if mixture.has_norms:
        rms_norm(team, out, total, gains[at.EXPERT_OUTPUT_NORM], hidden, eps, SET, out)
        rms_norm(team, shared, total, gains[at.SHARED_OUTPUT_NORM], hidden, eps, ADD, out)
