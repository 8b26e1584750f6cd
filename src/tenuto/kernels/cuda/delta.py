"""Gated DeltaNet. Tokens go through it one at a time, so its bits do not depend on the slicing.

The plan has the addresses of each segment's two slots. One is only read and the other only
written, so a step may be repeated.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenuto.kernels.architecture import DeltaNet
from tenuto.kernels.cuda import plan
from tenuto.kernels.cuda.launch import address, follow, gpu, launch, padded, programs
from tenuto.kernels.cuda.plan import Plan
from tenuto.kernels.cuda.rows import TILE, inverse_rms
from tenuto.kernels.roles import ReadWeight

STRIP, WARPS, STAGES = 8, 1, 4
"""A program keeps this many columns of a head's state. They are part of the arithmetic."""

_FIELDS = tl.constexpr(plan.CARRY_FIELDS)
_BEFORE, _AFTER = tl.constexpr(plan.BEFORE), tl.constexpr(plan.AFTER)
_FIRST_ROW, _END_ROW = tl.constexpr(plan.FIRST_ROW), tl.constexpr(plan.END_ROW)


class Recurrence:
    """What one layer does between its projections."""

    def __init__(
        self, net: DeltaNet, read: ReadWeight, layer: int, eps: float, device: torch.device
    ) -> None:
        self._net, self._eps = net, eps
        self._offset = net.layers.index(layer) * net.state_size
        self._taps = read("delta_conv", layer)[:, 0].T.float().contiguous().to(device)
        self._step_bias = read("delta_step_bias", layer).float().to(device)
        self._rates = read("delta_log_rate", layer).float().exp().to(device)
        self._gain = read("delta_gain", layer).float().to(device)

    def __call__(self, inputs: Tensor, controls: Tensor, step: Plan) -> Tensor:
        """`inputs` has each token's channels and then its gates; `controls` its betas and steps."""
        net, tokens = self._net, len(inputs)
        sizes = {
            "KEY_HEADS": net.key_heads,
            "HEADS": net.value_heads,
            "KEY_DIM": net.key_dim,
            "DIM": net.value_dim,
        }
        convolved = inputs.new_empty(tokens, net.channels, dtype=torch.float32)
        # Each head's decay and beta.
        rates = convolved.new_empty(tokens, net.value_heads, 2)
        columns = padded(max(net.key_dim, net.value_dim))
        rows = max(1, TILE // 2 // columns)
        launch(
            _convolve, (programs(tokens, rows), 2 * net.key_heads + net.value_heads),
            convolved, rates, inputs, controls, self._taps, self._step_bias, self._rates,
            step.carries, step.owners, step.count, self._offset,
            TAPS=net.taps, ROWS=rows, COLUMNS=columns, **sizes,
        )  # fmt: skip

        mixed = convolved.new_empty(tokens, net.value_heads * net.value_dim)
        most = tokens * net.value_heads * programs(net.value_dim, STRIP)
        launch(
            _recur, (min(most, 16 // WARPS * gpu().multi_processor_count),),
            mixed, convolved, rates, step.carries, step.carry_count,
            self._offset + (net.taps - 1) * net.channels,
            ROWS=padded(net.key_dim), STRIP=STRIP, STAGES=STAGES, num_warps=WARPS, **sizes,
            SHARERS=1 if net.tiled else net.value_heads // net.key_heads,
        )  # fmt: skip

        out = torch.empty_like(mixed, dtype=inputs.dtype)
        launch(
            _norm_and_gate, (programs(tokens * net.value_heads, rows),),
            out, mixed, inputs, self._gain, step.count, self._eps,
            CHANNELS=net.channels, HEADS=net.value_heads, DIM=net.value_dim,
            ROWS=rows, COLUMNS=columns,
        )  # fmt: skip
        return out


@triton.jit
def _convolve(
    out, rates, inputs, controls, taps, step_bias, head_rates, carries, owners, count, offset,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes one head of queries, keys or values."""
    KEYS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = KEYS + HEADS * DIM
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head, column = tl.program_id(1) - 2 * KEY_HEADS, tl.arange(0, COLUMNS)[None, :]
    channel = KEYS + head * tl.where(head < 0, KEY_DIM, DIM) + column
    used, in_head = row < tl.load(count), column < tl.where(head < 0, KEY_DIM, DIM)
    inside, carry = used & in_head, carries + tl.load(owners + row, used, 0) * _FIELDS
    first, end = tl.load(carry + _FIRST_ROW), tl.load(carry + _END_ROW)
    before, after = address(carry + _BEFORE, tl.float32), address(carry + _AFTER, tl.float32)
    follow(OVERLAP)

    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(TAPS):
        source = row - (TAPS - 1) + tap
        x = tl.load(
            inputs + source * (CHANNELS + HEADS * DIM) + channel, inside & (source >= first)
        )
        kept = before + offset + (row - first + tap) * CHANNELS + channel
        old = tl.load(kept, inside & (source < first) & (before.to(tl.int64) != 0), 0.0)
        x = tl.where(inside & (source >= first), x.to(tl.float32), old)
        total += x * tl.load(taps + tap * CHANNELS + channel, in_head, 0.0)
        if tap > 0:
            tl.store(after + offset + (tap - 1) * CHANNELS + channel, x, inside & (row + 1 == end))
    y = total * tl.sigmoid(total)
    if head < 0:
        # Keys get a length of 1, and queries one of 1 / sqrt(KEY_DIM).
        length = tl.where(head < -KEY_HEADS, KEY_DIM**-0.5, 1.0)
        y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] + 1e-6) * length
    else:
        control = controls + row * 2 * HEADS + head
        step = tl.load(control + HEADS, used, 0.0) + tl.load(step_bias + head)
        decay = tl.exp(-_softplus(step) * tl.load(head_rates + head))
        tl.store(rates + (row * HEADS + head) * 2, decay, used)
        tl.store(
            rates + (row * HEADS + head) * 2 + 1, tl.sigmoid(tl.load(control, used, 0.0)), used
        )
    tl.store(out + row * CHANNELS + channel, y, inside)


@triton.jit
def _softplus(x):
    """A head with a long memory has a tiny one, whose digits `1 + small` would lose."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 4e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit
def _recur(
    out, convolved, rates, carries, count, offset,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    SHARERS: tl.constexpr, ROWS: tl.constexpr, STRIP: tl.constexpr, STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A state's columns do not mix, so a strip of them stays in registers for a whole segment."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    STRIPS: tl.constexpr = (DIM + STRIP - 1) // STRIP
    units, index = tl.load(count) * HEADS * STRIPS, tl.arange(0, ROWS)[:, None]
    follow(OVERLAP)
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        carry, head = carries + unit // (HEADS * STRIPS) * _FIELDS, unit // STRIPS % HEADS
        column = unit % STRIPS * STRIP + tl.arange(0, STRIP)[None, :]
        at, inside = (head * KEY_DIM + index) * DIM + column, (index < KEY_DIM) & (column < DIM)
        before = _slot(carry + _BEFORE)
        state = tl.load(before + offset + at, inside & (before.to(tl.int64) != 0), 0.0)
        query_at = head // SHARERS % KEY_HEADS * KEY_DIM + index
        first, end = tl.load(carry + _FIRST_ROW), tl.load(carry + _END_ROW)
        for row in tl.range(first, end, num_stages=STAGES):
            token = convolved + row * (2 * KEYS + HEADS * DIM)
            query = tl.load(token + query_at, index < KEY_DIM, 0.0)
            key = tl.load(token + KEYS + query_at, index < KEY_DIM, 0.0)
            value = tl.load(token + 2 * KEYS + head * DIM + column, column < DIM, 0.0)
            rate = rates + (row * HEADS + head) * 2 + tl.zeros_like(column)
            state *= tl.load(rate)
            change = (value - tl.sum(key * state, 0)[None, :]) * tl.load(rate + 1)
            state = tl.fma(key, change, state)
            result = tl.sum(query * state, 0)[None, :]
            tl.store(out + (row * HEADS + head) * DIM + column, result, column < DIM)
        tl.store(_slot(carry + _AFTER) + offset + at, state, inside)


@triton.jit
def _slot(at):
    return tl.multiple_of(address(at, tl.float32), 16)


@triton.jit
def _norm_and_gate(
    out, mixed, inputs, gain, count, eps,
    CHANNELS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    unit = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (unit < tl.load(count) * HEADS) & (column < DIM)
    follow(OVERLAP)
    x = tl.load(mixed + unit * DIM + column, inside, 0.0)
    gate = tl.load(inputs + (unit // HEADS + 1) * CHANNELS + unit * DIM + column, inside, 0.0)
    x *= inverse_rms(x * x, eps, DIM) * tl.load(gain + column, column < DIM, 0.0)
    gate = gate.to(tl.float32)
    tl.store(out + unit * DIM + column, x * gate * tl.sigmoid(gate), inside)
