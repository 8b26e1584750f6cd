"""`HostSampler`'s choice on the GPU, with no sort. A program takes a row, whatever the batch.

Tokens are ordered by score, and then by id. Draw a token, then weigh all that come before it. If
`top_k` and `top_p` allow for those, it stands; if not, draw again from only them. One pass over the
row serves both the test and the next draw. Lane `i` takes tokens `i`, `i + LANES` and so on.
"""

import triton
import triton.language as tl
from torch import Tensor

from tenuto.kernels.cuda import plan, sampler
from tenuto.kernels.cuda.launch import follow, launch, padded, programs

_CHOICE_FIELDS, _ARGUMENT, _MASK = map(tl.constexpr, (plan.CHOICE_FIELDS, plan.ARGUMENT, plan.MASK))
_LATEST, _ENTRIES, _SEED = map(tl.constexpr, (sampler.LATEST, sampler.ENTRIES, sampler.SEED))
_TOP_K, _TOP_P, _MIN_P = map(tl.constexpr, (sampler.TOP_K, sampler.TOP_P, sampler.MIN_P))
_COUNTS, _SHARPNESS = tl.constexpr(sampler.COUNTS), tl.constexpr(sampler.SHARPNESS)
_PRESENCE, _FREQUENCY = tl.constexpr(sampler.PRESENCE), tl.constexpr(sampler.FREQUENCY)
_REPETITION, _RANKS = tl.constexpr(sampler.REPETITION), tl.constexpr(plan.RANKS)
_HEADER, _ENTRY_FIELDS = tl.constexpr(sampler.HEADER), tl.constexpr(sampler.ENTRY_FIELDS)
_TOKEN, _CHOSEN = tl.constexpr(sampler.TOKEN), tl.constexpr(sampler.CHOSEN)
_IN_PROMPT, _BIAS = tl.constexpr(sampler.IN_PROMPT), tl.constexpr(sampler.BIAS)
_MOST_TOP, _BLOCK = tl.constexpr(sampler.MOST_TOP_LOGPROBS), tl.constexpr(512)
_INF = tl.constexpr(float("inf"))


def choose(
    logits: Tensor,
    scratch: Tensor,
    choices: Tensor,
    count: Tensor,
    picks: Tensor,
    tops: Tensor,
    masks: Tensor | None = None,
) -> None:
    """Fill `picks` and `tops` with (token, logprob's bits): for the masked rows if there are
    `masks`, and else for the others. `scratch` is as large as `logits`, which stay as they are."""
    rows, vocab = logits.shape
    lanes = min(8192, padded(vocab) // 4)
    launch(
        _choose, (rows,), logits, scratch, choices, count, picks, tops,
        choices if masks is None else masks, int(masks is not None),
        VOCAB=vocab, LANES=lanes, DEPTH=padded(programs(vocab, lanes)), num_warps=16,
    )  # fmt: skip


@triton.jit(do_not_specialize=["masking"])
def _choose(
    logits, scratch, choices, count, picks, tops, masks, masking,
    VOCAB: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    follow(OVERLAP)
    number = tl.program_id(0).to(tl.int64)
    choice, raw = choices + number * _CHOICE_FIELDS, logits + number * VOCAB
    mask = tl.load(choice + _MASK)
    if (number >= tl.load(count)) | ((mask >= 0) != (masking != 0)):
        return
    bests, places = _lane_bests(raw, VOCAB, LANES)
    best = tl.max(bests)
    log_total = best + tl.log(_total(raw, best, VOCAB, LANES))
    is_finite = tl.abs(log_total) < _INF
    if is_finite:
        top, ranks = tops + number * 2 * _MOST_TOP, tl.load(choice + _RANKS)
        _list_likeliest(raw, bests, places, log_total, top, ranks, VOCAB, LANES, DEPTH)

    token, where = tl.load(choice + _ARGUMENT), tl.load(choice.to(tl.pointer_type(tl.int64)))
    if where != 0:
        state, position = where.to(tl.pointer_type(tl.int32)), token
        token = tl.zeros_like(position)
        if is_finite:
            row = raw
            if (tl.load(state + _ENTRIES) > 0) | (mask >= 0):
                row = scratch + number * VOCAB
                _adjust(raw, row, state, masks, mask, VOCAB, LANES)
                bests, places = _lane_bests(row, VOCAB, LANES)
                best = tl.max(bests)
            token = tl.min(tl.where(bests == best, places, VOCAB - 1))
            if (_float(state + _SHARPNESS) > 0) & (tl.abs(best) < _INF):
                token = _draw(row, bests, best, state, position, VOCAB, LANES, DEPTH)
            if tl.load(state + _COUNTS) != 0:
                _count(state, token)
        tl.store(state + _LATEST, token)
    _store_pick(
        picks + 2 * number,
        token,
        tl.where(is_finite, tl.load(raw + token) - log_total, float("nan")),
    )


@triton.jit
def _lane_bests(row, VOCAB: tl.constexpr, LANES: tl.constexpr):
    lane = tl.arange(0, LANES)
    bests, places = tl.full([LANES], -_INF, tl.float32), lane
    for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=2):
        x = _scores(row, start + lane, VOCAB)
        bests, places = tl.maximum(bests, x), tl.where(x > bests, start + lane, places)
    return bests, places


@triton.jit
def _total(row, best, VOCAB: tl.constexpr, LANES: tl.constexpr):
    totals = tl.zeros([LANES], tl.float32)
    for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=2):
        totals += tl.exp(_scores(row, start + tl.arange(0, LANES), VOCAB) - best)
    return tl.sum(totals)


@triton.jit
def _list_likeliest(
    row, bests, places, log_total, out, count,
    VOCAB: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Take the best of the lanes' bests, and put the next of that lane in its place."""
    for rank in range(count):
        score = tl.max(bests)
        token = tl.min(tl.where(bests == score, places, VOCAB - 1))
        _store_pick(out + 2 * rank, token, score - log_total)
        column = token % LANES + tl.arange(0, DEPTH) * LANES
        x = _scores(row, column, VOCAB)
        x = tl.where(_precedes(x, column, score, token + 1), -_INF, x)
        is_its = tl.arange(0, LANES) == token % LANES
        bests = tl.where(is_its, tl.max(x), bests)
        places = tl.where(is_its, tl.min(tl.where(x == tl.max(x), column, VOCAB)), places)


@triton.jit
def _adjust(raw, row, state, masks, mask, VOCAB: tl.constexpr, LANES: tl.constexpr):
    """Copy the scores with the mask, the penalties and the bias applied."""
    words = masks + tl.maximum(mask, 0) * ((VOCAB + 31) // 32)
    for start in range(0, VOCAB, LANES):
        column = start + tl.arange(0, LANES)
        word = tl.load(words + column // 32, (mask >= 0) & (column < VOCAB), -1)
        x = tl.where((word >> column % 32) & 1 != 0, _scores(raw, column, VOCAB), -_INF)
        tl.store(row + column, x, column < VOCAB)
    tl.debug_barrier()
    entries, repetition = tl.load(state + _ENTRIES), _float(state + _REPETITION)
    for first in range(0, entries, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        entry, there = state + _HEADER + index * _ENTRY_FIELDS, index < entries
        at, chosen = row + tl.load(entry + _TOKEN, there, 0), tl.load(entry + _CHOSEN, there, 0)
        y, seen = tl.load(at, there, 0.0), chosen + tl.load(entry + _IN_PROMPT, there, 0) > 0
        y *= tl.where(seen, tl.where(y > 0, 1 / repetition, repetition), 1.0)
        penalty = _float(state + _PRESENCE) + _float(state + _FREQUENCY) * chosen
        bias = tl.load(entry + _BIAS, there, 0).to(tl.float32, bitcast=True)
        tl.store(at, y - tl.where(chosen > 0, penalty, 0.0) + bias, there)
    tl.debug_barrier()


@triton.jit
def _count(state, token):
    entries = tl.load(state + _ENTRIES)
    found = entries
    for first in range(0, entries, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        known = tl.load(state + _HEADER + index * _ENTRY_FIELDS + _TOKEN, index < entries, -1)
        found = tl.minimum(found, tl.min(tl.where(known == token, index, entries)))
    field = tl.arange(0, _ENTRY_FIELDS)
    entry = state + _HEADER + found * _ENTRY_FIELDS + field
    counted = tl.load(entry, found < entries, 0) + (field == _CHOSEN).to(tl.int32)
    tl.debug_barrier()
    tl.store(entry, tl.where(field == _TOKEN, token, counted))
    tl.store(state + _ENTRIES, tl.maximum(entries, found + 1))


@triton.jit
def _draw(
    row, bests, best, state, position,
    VOCAB: tl.constexpr, LANES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    sharpness, min_p = _float(state + _SHARPNESS), _float(state + _MIN_P)
    top_k, top_p = tl.load(state + _TOP_K), _float(state + _TOP_P)
    seed = tl.load((state + _SEED).to(tl.pointer_type(tl.int64)))
    # The candidates are the tokens that precede one with the score `floor` and the id `before`.
    floor = best - _INF
    if top_k < VOCAB:
        floor = _kth_score(row, bests, best, top_k, VOCAB, LANES)
    before = tl.where(floor > -_INF, VOCAB, 0)
    masses, mass, count = _weigh(row, best, sharpness, min_p, floor, before, VOCAB, LANES)
    # Only `top_k` of them count, however many tie for the last place.
    limit = top_p * (mass - tl.maximum(count - top_k, 0) * tl.exp((floor - best) * sharpness))
    is_narrowed = (top_p < 1) | (count > top_k)
    token, attempt, drawing = before, tl.zeros_like(position), count > 0
    while drawing:
        first, second, _, _ = tl.philox(seed, position, attempt, attempt * 0, attempt * 0)
        column = _pick(masses, first) + tl.arange(0, DEPTH) * LANES
        x = _scores(row, column, VOCAB)
        weights = tl.where(_precedes(x, column, floor, before), tl.exp((x - best) * sharpness), 0.0)
        token = tl.min(column) + _pick(tl.where(weights >= min_p, weights, 0.0), second) * LANES
        floor, before, attempt, drawing = tl.load(row + token), token, attempt + 1, is_narrowed
        if is_narrowed:
            masses, mass, count = _weigh(row, best, sharpness, min_p, floor, before, VOCAB, LANES)
            drawing = (count > 0) & ((count >= top_k) | ((top_p < 1) & (mass >= limit)))
    return token


@triton.jit
def _kth_score(row, bests, best, k, VOCAB: tl.constexpr, LANES: tl.constexpr):
    """Or -inf, if fewer than `k` are finite. The k-th of the lanes' bests is nearly always it."""
    low, high = best - _INF, best
    if tl.sum((bests > -_INF).to(tl.int32)) >= k:
        low = tl.min(tl.where(bests > -_INF, bests, _INF))
        for _ in range(16):
            middle = low / 2 + high / 2
            is_enough = tl.sum((bests >= middle).to(tl.int32)) >= k
            low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle)
        low, high = tl.min(tl.where(bests >= low, bests, _INF)), best
    # A bisection whose ends move to the nearest scores.
    pivot = low
    while low < high:
        counts = tl.zeros([LANES], tl.int32)
        over, under = tl.full([LANES], _INF, tl.float32), tl.full([LANES], -_INF, tl.float32)
        for start in range(0, VOCAB, LANES):
            x = _scores(row, start + tl.arange(0, LANES), VOCAB)
            counts += (x > pivot).to(tl.int32)
            over = tl.minimum(over, tl.where(x > pivot, x, _INF))
            under = tl.maximum(under, tl.where(x <= pivot, x, -_INF))
        spare = tl.sum(counts) - k
        low = tl.where(spare >= 0, tl.min(over), low)
        high = tl.where(spare < 0, tl.max(under), tl.where(spare == 0, low, high))
        pivot = low / 2 + high / 2
        pivot = tl.where((pivot > low) & (pivot < high) & ((spare < 0) | (spare > 2)), pivot, low)
    return low


@triton.jit
def _weigh(row, best, sharpness, min_p, floor, before, VOCAB: tl.constexpr, LANES: tl.constexpr):
    """Of the candidates: each lane's weight that `min_p` allows, all their weight, their count."""
    masses, wholes = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    counts = tl.zeros([LANES], tl.int32)
    for start in range(0, VOCAB, LANES):
        column = start + tl.arange(0, LANES)
        x = _scores(row, column, VOCAB)
        is_candidate = _precedes(x, column, floor, before)
        weights = tl.where(is_candidate, tl.exp((x - best) * sharpness), 0.0)
        masses += tl.where(weights >= min_p, weights, 0.0)
        wholes += weights
        counts += is_candidate.to(tl.int32)
    return masses, tl.sum(wholes), tl.sum(counts)


@triton.jit
def _pick(weights, bits):
    """An index in proportion to its weight. Rounding never picks one whose weight is 0."""
    index = tl.arange(0, weights.shape[0])
    point = tl.uint_to_uniform_float(bits) * tl.sum(weights)
    passed = (tl.cumsum(weights, 0) > point) & (weights > 0)
    return tl.min(tl.where(passed, index, tl.max(tl.where(weights > 0, index, 0))))


@triton.jit
def _precedes(x, column, score, token):
    return (x > score) | ((x == score) & (column < token))


@triton.jit
def _scores(row, column, VOCAB: tl.constexpr):
    return tl.load(row + column, column < VOCAB, -_INF)


@triton.jit
def _float(at):
    return tl.load(at).to(tl.float32, bitcast=True)


@triton.jit
def _store_pick(at, token, logprob):
    tl.store(at, token)
    tl.store(at + 1, logprob.to(tl.int32, bitcast=True))
