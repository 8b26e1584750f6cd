"""A mixture of experts, routed on the device, so that one graph serves any choice of them.

A pair is a token with one of its chosen experts, numbered `token * chosen + rank`. An expert's
pairs are multiplied together, in any order: as in `matmul`, a row's bits do not depend on the
others. A token's results are then added by rank.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenuto.kernels.architecture import Experts
from tenuto.kernels.cuda.launch import follow, gpu, is_hopper, launch, padded, programs
from tenuto.kernels.cuda.matmul import Matrix, accumulate, activate_runs, load_rows
from tenuto.kernels.cuda.rows import by_rows, inverse_rms, own_rows
from tenuto.kernels.cuda.tiles import Tile, expert_tile


class Routes(NamedTuple):
    pairs: Tensor
    """How many are in use."""
    experts: Tensor
    """[token, rank]"""
    weights: Tensor
    sizes: Tensor
    """How many pairs each expert has."""
    members: Tensor
    """[expert, token]: those pairs."""


def route(
    scores: Tensor, scales: Tensor | None, sizes: Tensor, count: Tensor, experts: Experts
) -> Routes:
    """`scores` has a column for each expert, and may have more. `sizes` must be zeros."""
    tokens, columns = len(scores), padded(experts.count)
    chosen = sizes.new_empty(tokens, experts.chosen)
    weights = torch.empty_like(chosen, dtype=torch.float32)
    members = sizes.new_empty(experts.count, tokens)
    routes = Routes(sizes.new_empty(1), chosen, weights, sizes, members)
    launch(
        _route, (programs(tokens, 4),), *routes, scores, scales, count, tokens,
        STRIDE=scores.shape[1], EXPERTS=experts.count, CHOSEN=experts.chosen,
        RENORMALISED=experts.renormalised, ROWS=4, COLUMNS=columns,
    )  # fmt: skip
    return routes


def expert_matmul(
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    routes: Routes,
    activation: str | None = None,
    tile: Tile | None = None,
) -> Tensor:
    """As `matmul`, with a row of `out` for each pair. `x` has one for each token, or each pair."""
    (experts, outputs, inputs), pairs = matrix.weight.shape, len(out)
    tile = tile or expert_tile(programs(pairs, experts), x.dtype, matrix.scales is not None)
    most = min(pairs, pairs // tile.rows + experts) * programs(outputs, tile.outputs)
    launch(
        _expert_matmul, (min(most, 8 * gpu().multi_processor_count),),
        x, matrix.weight, matrix.scales, out, routes.sizes, routes.members,
        routes.members.shape[1], pairs, outputs, inputs, out.shape[1],
        EXPERTS=experts, COLUMNS=padded(experts), SHARING=pairs // len(x), ACTIVATION=activation,
        ROWS=tile.rows, OUTPUTS=tile.outputs, DEPTH=tile.depth, EVEN=inputs % tile.depth == 0,
        SWAPPED=tile.swapped, NATIVE_FP8=is_hopper(), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


def combine(
    results: Tensor,
    routes: Routes,
    count: Tensor,
    shared: Tensor | None = None,
    scores: Tensor | None = None,
    gains: tuple[Tensor | None, Tensor | None] = (None, None),
    eps: float = 0.0,
) -> Tensor:
    """Each token's weighted sum of its pairs' results, plus the shared MLP's.

    That is multiplied by the sigmoid of the last of the `scores`. Or else the sum and it are each
    normalised, with these `gains`.
    """
    tokens, chosen = routes.weights.shape
    out = routes.weights.new_empty(tokens, results.shape[1])
    by_rows(
        _combine, out, results, routes.weights, shared, scores, *gains, count, eps,
        CHOSEN=chosen, STRIDE=0 if scores is None else scores.shape[1],
    )  # fmt: skip
    return out


@triton.jit
def _route(
    pairs, chosen, weights, sizes, members, scores, scales, count, capacity,
    STRIDE: tl.constexpr, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, RENORMALISED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, expert, _, inside = own_rows(count, EXPERTS, ROWS, COLUMNS)
    follow(OVERLAP)
    tl.store(pairs, tl.load(count) * CHOSEN)
    x = tl.load(scores + row * STRIDE + expert, inside, float("-inf"))
    # Even scores that are not finite must choose experts that exist, each once.
    left = tl.where(x > -1e30, x, tl.where(expert < EXPERTS, -1e30, float("-inf")))
    rank = tl.full([ROWS, COLUMNS], CHOSEN, tl.int32)
    for number in range(CHOSEN):
        is_best = left == tl.max(left, 1)[:, None]
        is_next = expert == tl.min(tl.where(is_best, expert, COLUMNS), 1)[:, None]
        rank, left = tl.where(is_next, number, rank), tl.where(is_next, float("-inf"), left)

    shares = tl.exp(x - tl.max(x, 1)[:, None])
    if RENORMALISED:
        shares *= rank < CHOSEN
    shares /= tl.sum(shares, 1)[:, None]
    if scales is not None:
        shares *= tl.load(scales + expert, expert < EXPERTS, 0.0)
    pair, is_chosen = row * CHOSEN + rank, inside & (rank < CHOSEN)
    expert = tl.broadcast_to(expert, ROWS, COLUMNS)
    tl.store(chosen + pair, expert, is_chosen)
    tl.store(weights + pair, shares, is_chosen)
    place = tl.atomic_add(sizes + expert, 1, is_chosen, sem="relaxed")
    tl.store(members + expert * capacity + place, pair.to(tl.int32), is_chosen)


@triton.jit
def _expert_matmul(
    x, weight, scales, out, sizes, members, capacity, pairs, outputs, inputs, width,
    EXPERTS: tl.constexpr, COLUMNS: tl.constexpr, SHARING: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, EVEN: tl.constexpr,
    SWAPPED: tl.constexpr, NATIVE_FP8: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    follow(OVERLAP)
    # The experts' pairs are cut into blocks of `ROWS`. This is where each expert's blocks end.
    every = tl.arange(0, COLUMNS)
    ends = tl.cumsum(tl.cdiv(tl.load(sizes + every, every < EXPERTS, 0), ROWS), 0)
    across, steps = tl.cdiv(outputs, OUTPUTS), tl.cdiv(inputs, DEPTH)
    for tile in range(tl.program_id(0), tl.max(ends) * across, tl.num_programs(0)):
        block, first_output = tile // across, tile % across * OUTPUTS
        expert = tl.sum((ends <= block).to(tl.int32)).to(tl.int64)
        member = (block - tl.max(tl.where(ends <= block, ends, 0))) * ROWS + tl.arange(0, ROWS)
        pair = tl.load(
            members + expert * capacity + member, member < tl.load(sizes + expert), pairs
        )
        output = first_output + tl.arange(0, OUTPUTS)
        own_scales = None if scales is None else scales + expert * steps * outputs
        total = tl.zeros([OUTPUTS, ROWS] if SWAPPED else [ROWS, OUTPUTS], tl.float32)
        for step in range(steps):
            a = load_rows(x, pair // SHARING, pairs // SHARING, step, inputs, DEPTH, EVEN)
            b = load_rows(
                weight + expert * outputs * inputs, output, outputs, step, inputs, DEPTH, EVEN
            )
            total = accumulate(a, b, total, own_scales, step, output, outputs, SWAPPED, NATIVE_FP8)
        y = (total.T if SWAPPED else total).to(out.dtype.element_ty)
        if ACTIVATION is not None:
            y, first_output = activate_runs(y, ACTIVATION), first_output // 2
        row, column = pair[:, None].to(tl.int64), first_output + tl.arange(0, y.shape[1])[None, :]
        tl.store(out + row * width + column, y, (row < pairs) & (column < width))


@triton.jit
def _combine(
    out, results, weights, shared, scores, gain, shared_gain, count, eps,
    CHOSEN: tl.constexpr, STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, column, used, inside = own_rows(count, WIDTH, ROWS, COLUMNS)
    follow(OVERLAP)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for rank in tl.static_range(CHOSEN):
        pair = row * CHOSEN + rank
        result = tl.load(results + pair * WIDTH + column, inside, 0.0).to(tl.float32)
        total += result * tl.load(weights + pair, used, 0.0)
    if shared is not None:
        y = tl.load(shared + row * WIDTH + column, inside, 0.0).to(tl.float32)
        if scores is not None:
            y *= tl.sigmoid(tl.load(scores + row * STRIDE + STRIDE - 1, used, 0.0))
        else:
            y *= inverse_rms(y * y, eps, WIDTH) * tl.load(shared_gain + column, column < WIDTH, 0.0)
            gains = tl.load(gain + column, column < WIDTH, 0.0)
            total *= inverse_rms(total * total, eps, WIDTH) * gains
        total += y
    tl.store(out + row * WIDTH + column, total, inside)
