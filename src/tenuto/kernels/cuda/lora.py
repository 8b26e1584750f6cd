"""Adapters that a step finds by address, so that one graph serves any mix of them.

A row's bits depend on its own adapter alone, and a row with none is not touched.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from tenuto.kernels.cuda.launch import address, follow, gpu, launch, padded, programs
from tenuto.kernels.cuda.plan import Plan
from tenuto.memory.devices import upload

BLOCK = tl.constexpr(16)
"""How many rows, and how many ranks, a program takes at once."""
_SPLITS, _DEPTH, _OUTPUTS = tl.constexpr(8), tl.constexpr(128), tl.constexpr(256)


class DeviceAdapter:
    def __init__(
        self,
        pairs: Sequence[tuple[Tensor, Tensor] | None],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """For each of the network's matrices, A [rank, inputs] and B [outputs, rank], or None.

        For experts, both have a first dimension more.
        """
        self._weights: list[Tensor] = []
        table = np.zeros((len(pairs), 3), np.int64)
        for number, pair in enumerate(pairs):
            if pair:
                spare = (0, 0, 0, -pair[0].shape[-2] % BLOCK.value)
                a, b = (
                    pad(each, spare).contiguous().to(device, dtype)
                    for each in (pair[0], pair[1].mT)
                )
                self._weights += a, b
                table[number] = a.data_ptr(), b.data_ptr(), a.shape[-2]
        self._table = upload(table, device)
        self.address, self.rank = self._table.data_ptr(), max(int(table[:, 2].max()), BLOCK.value)


def adapt(x: Tensor, y: Tensor, matrix: int, step: Plan) -> None:
    """To each row of `y`, add what its adapter makes of `x` for the matrix with this number."""
    tokens, rank = len(x), step.sizes.rank
    parts = x.new_empty(tokens, _SPLITS.value, rank, dtype=torch.float32)
    shared = parts, step.adapted, step.adapted_count, step.adapted_rows, matrix, rank
    blocks = max(4, tokens // BLOCK.value)
    launch(_shrink, (blocks, _SPLITS.value), x, x.shape[1], *shared)
    launch(_expand, (blocks, programs(y.shape[1], _OUTPUTS.value)), x, y, y.shape[1], *shared)


def adapt_experts(x: Tensor, y: Tensor, experts: Tensor, matrix: int, step: Plan) -> None:
    """As `adapt`, where `y` has a row for each of these [token, rank] `experts`."""
    inputs, outputs = x.shape[1], y.shape[1]
    launch(
        _adapt_pair, (8 * gpu().multi_processor_count,),
        x, y, experts, step.adapted, step.adapted_count, step.adapted_rows, matrix,
        CHOSEN=experts.shape[1], SHARING=len(y) // len(x), INPUTS=inputs, OUTPUTS=outputs,
        DEPTH=padded(inputs), COLUMNS=padded(outputs), num_warps=8,
    )  # fmt: skip


@triton.jit
def _block(block, rows, matrix):
    """Its adapter's entry in the table, its rows, and which of those are in use."""
    within = tl.arange(0, BLOCK)[:, None]
    used = within < tl.load(block + 3)
    row = tl.load(rows + tl.load(block + 2) + within, used, 0).to(tl.int64)
    return address(block, tl.int64) + matrix * 3, row, used


@triton.jit(do_not_specialize=["matrix"])
def _shrink(x, inputs, parts, blocks, count, rows, matrix, most_rank, OVERLAP: tl.constexpr):
    """x @ A.T, in a fixed number of parts: one program alone would take long over the inputs."""
    follow(OVERLAP)
    split, share = tl.program_id(1), tl.cdiv(inputs, _SPLITS * _DEPTH) * _DEPTH
    for block in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        entry, row, used = _block(blocks + block * 4, rows, matrix)
        a = tl.multiple_of(address(entry, x.dtype.element_ty), 16)
        for first in range(0, tl.load(entry + 2).to(tl.int32), BLOCK):
            rank, total = first + tl.arange(0, BLOCK), tl.zeros([BLOCK, BLOCK], tl.float32)
            for start in range(split * share, tl.minimum(split * share + share, inputs), _DEPTH):
                column = start + tl.arange(0, _DEPTH)[None, :]
                left = tl.load(x + row * inputs + column, used & (column < inputs), 0.0)
                right = tl.load(a + rank[:, None] * inputs + column, column < inputs, 0.0)
                total = tl.dot(left, right.T, total, input_precision="ieee")
            tl.store(parts + (row * _SPLITS + split) * most_rank + rank[None, :], total, used)


@triton.jit(do_not_specialize=["matrix"])
def _expand(x, y, outputs, parts, blocks, count, rows, matrix, most_rank, OVERLAP: tl.constexpr):
    follow(OVERLAP)
    column = tl.program_id(1) * _OUTPUTS + tl.arange(0, _OUTPUTS)[None, :]
    for block in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        entry, row, used = _block(blocks + block * 4, rows, matrix)
        b = tl.multiple_of(address(entry + 1, x.dtype.element_ty), 16)
        ranks, total = tl.load(entry + 2).to(tl.int32), tl.zeros([BLOCK, _OUTPUTS], tl.float32)
        for first in range(0, ranks, BLOCK):
            rank, low = first + tl.arange(0, BLOCK), tl.zeros([BLOCK, BLOCK], tl.float32)
            for split in tl.static_range(_SPLITS):
                low += tl.load(
                    parts + (row * _SPLITS + split) * most_rank + rank[None, :], used, 0.0
                )
            right = tl.load(b + rank[:, None] * outputs + column, column < outputs, 0.0)
            total = tl.dot(low.to(right.dtype), right, total, input_precision="ieee")
        at, inside = y + row * outputs + column, used & (column < outputs) & (ranks > 0)
        total += tl.load(at, inside, 0.0).to(tl.float32)
        tl.store(at, total.to(y.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["matrix"])
def _adapt_pair(
    x, y, experts, blocks, count, rows, matrix,
    CHOSEN: tl.constexpr, SHARING: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Few rows have both the same adapter and the same expert, so a program takes one."""
    follow(OVERLAP)
    inputs, outputs = tl.arange(0, DEPTH)[None, :], tl.arange(0, COLUMNS)[None, :]
    for unit in range(tl.program_id(0), tl.load(count) * BLOCK * CHOSEN, tl.num_programs(0)):
        block, within = blocks + unit // CHOSEN // BLOCK * 4, unit // CHOSEN % BLOCK.value
        entry = address(block, tl.int64) + matrix * 3
        ranks = tl.load(entry + 2).to(tl.int32)
        if (within < tl.load(block + 3)) & (ranks > 0):
            pair = tl.load(rows + tl.load(block + 2) + within).to(tl.int64) * CHOSEN + unit % CHOSEN
            a = tl.multiple_of(address(entry, x.dtype.element_ty), 16)
            b = tl.multiple_of(address(entry + 1, x.dtype.element_ty), 16)
            own = tl.load(x + pair // SHARING * INPUTS + inputs, inputs < INPUTS, 0.0)
            at, start = y + pair * OUTPUTS + outputs, tl.load(experts + pair) * ranks
            total = tl.load(at, outputs < OUTPUTS, 0.0).to(tl.float32)
            for first in range(start, start + ranks, 4):
                rank = first + tl.arange(0, 4)[:, None].to(tl.int64)
                left = tl.load(a + rank * INPUTS + inputs, inputs < INPUTS, 0.0).to(tl.float32)
                right = tl.load(b + rank * OUTPUTS + outputs, outputs < OUTPUTS, 0.0).to(tl.float32)
                total += tl.sum(tl.sum(left * own.to(tl.float32), 1)[:, None] * right, 0)[None, :]
            tl.store(at, total, outputs < OUTPUTS)
