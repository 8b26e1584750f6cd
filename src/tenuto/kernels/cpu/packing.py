"""Weights laid out for `multiply`: panels of WIDTH outputs, each in a format of its own."""

import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tenuto.kernels.cpu.block_multiply import compile_layout, unpack_blocks
from tenuto.kernels.cpu.blocks import LAYOUTS, repack
from tenuto.kernels.cpu.compiler import inlined, kernel
from tenuto.kernels.cpu.emit import BFLOAT16, FLOAT16, FLOAT32
from tenuto.kernels.cpu.int8 import GROUP
from tenuto.kernels.cpu.team import Member, TeamFunction, deal
from tenuto.kernels.cpu.tiles import CACHE_LINE, WIDTH
from tenuto.kernels.cpu.vectors import address, integers_at, read_number, write_number
from tenuto.kernels.quantised import Quantised

FORMATS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}

MATRIX = np.dtype([(name, np.int64) for name in ("table", "panels", "inputs", "groups")])
"""A packed matrix: a table of its panels, and its inputs, also in groups if any is quantised."""
Matrix = Any
"""A record of that type."""
ABSENT = (0, 0, 0, 0)

Part = Tensor | Quantised

_BLOCK_BYTES = 1 << 28


class Panel(NamedTuple):
    """[steps, step_bytes], where a step is one input, or a quantised block of them."""

    address: int
    steps: int
    step_bytes: int
    format: int
    """Of its floats, or -1."""
    multiply: int
    unpack: int
    """The compiled functions of its quantised layout, or 0."""


_PANEL_FIELDS = len(Panel._fields)


def padded(size: int) -> int:
    return -(-size // WIDTH) * WIDTH


def reserve(size: int) -> NDArray[np.uint8]:
    """Zeroed bytes that take memory only once touched, in huge pages where there are any."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


class Packer:
    """Packs matrices one after another, and owns their memory."""

    def __init__(self) -> None:
        self._blocks: list[NDArray[np.uint8]] = []
        self._free = np.empty(0, np.uint8)

    def pack(self, *parts: Part, alternate: bool = False) -> tuple[int, ...]:
        """Make one MATRIX of [outputs, inputs] parts: end to end, or a panel of each in turn.

        With a first dimension more, it has such a matrix for each expert, one after another.
        """
        stacks = list(map(_as_stack, parts))
        if alternate:
            panels = np.stack([self._pack_run([stack]) for stack in stacks], 2)
        else:
            panels = np.concatenate([self._pack_run(run) for run in _sharing_panels(stacks)], 1)
        table = self._allocate(panels.nbytes).view(np.int64)
        table[:] = panels.ravel()
        is_quantised = any(isinstance(stack, Quantised) for stack in stacks)
        inputs = parts[0].shape[-1]
        groups = padded(inputs) // GROUP if is_quantised else 0
        return table.ctypes.data, len(table) // _PANEL_FIELDS, inputs, groups

    def _pack_run(self, run: Sequence[Part]) -> NDArray[np.int64]:
        """[expert, panel, field of Panel]"""
        quantised = [part for part in run if isinstance(part, Quantised)]
        if len(quantised) == len(run) and len({part.type for part in quantised}) == 1:
            data = torch.cat([part.data for part in quantised], 1) if run[1:] else quantised[0].data
            return self._pack_blocks(Quantised(data, quantised[0].type))
        # A panel has one format, and only floats hold every other without loss.
        floats = [part.dequantised() if isinstance(part, Quantised) else part for part in run]
        return self._pack_floats(
            [part if part.stride(-1) == 1 else part.contiguous() for part in floats]
        )

    def _pack_blocks(self, matrix: Quantised) -> NDArray[np.int64]:
        layout, (experts, outputs, inputs) = LAYOUTS[matrix.type], matrix.shape
        sizes = (
            experts,
            padded(outputs) // WIDTH,
            inputs // (layout.groups * GROUP),
            layout.block_bytes,
        )
        memory = self._allocate(math.prod(sizes)).reshape(sizes)
        repack(matrix, memory)
        return _describe(memory, -1, *compile_layout(layout))

    def _pack_floats(self, parts: Sequence[Tensor]) -> NDArray[np.int64]:
        rows = np.concatenate(list(map(_locate_rows, parts)), 1)
        # An expert's last panel is filled up with rows at address 0, which stay zero.
        rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % WIDTH), (0, 0)])
        dtype = reduce(torch.promote_types, map(narrowest, parts))
        sizes = len(rows), rows.shape[1] // WIDTH, parts[0].shape[-1], WIDTH * dtype.itemsize
        memory = self._allocate(math.prod(sizes)).reshape(sizes)
        sources = np.ascontiguousarray(rows.reshape(-1, WIDTH, 2))
        target = memory.reshape(len(sources), *sizes[2:])
        _packing.run(torch.get_num_threads(), sources, FORMATS[dtype], target)
        return _describe(memory, FORMATS[dtype], 0, 0)

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._free):
            self._free = reserve(max(size, _BLOCK_BYTES))
            self._blocks.append(self._free)
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken


def narrowest(matrix: Tensor) -> torch.dtype:
    """Some checkpoints store bfloat16 numbers as float32, which takes twice as long to read."""
    if matrix.dtype != torch.float32:
        return matrix.dtype
    bits = matrix.detach().view(torch.int32).numpy()
    return torch.float32 if np.bitwise_or.reduce(bits, axis=None) & 0xFFFF else torch.bfloat16


def _as_stack(part: Part) -> Part:
    if len(part.shape) == 3:
        return part
    return Quantised(part.data[None], part.type) if isinstance(part, Quantised) else part[None]


def _sharing_panels(stacks: Sequence[Part]) -> Iterator[Sequence[Part]]:
    """Runs of parts, cut wherever one ends with a panel."""
    first = rows = 0
    for end, stack in enumerate(stacks, 1):
        rows += stack.shape[1]
        if rows % WIDTH == 0 or end == len(stacks):
            yield stacks[first:end]
            first = end


def _locate_rows(stack: Tensor) -> NDArray[np.int64]:
    """[expert, row]: its address and its format."""
    experts, rows = (np.arange(stack.shape[axis]) * stack.stride(axis) for axis in (0, 1))
    starts = stack.data_ptr() + (experts[:, None] + rows) * stack.element_size()
    return np.stack([starts, np.full_like(starts, FORMATS[stack.dtype])], axis=-1)


def _describe(memory: NDArray[np.uint8], *kind: int) -> NDArray[np.int64]:
    experts, panels, steps, step_bytes = memory.shape
    starts = np.arange(experts * panels).reshape(experts, panels) * steps * step_bytes
    fields = Panel(memory.ctypes.data + starts, steps, step_bytes, *kind)
    return np.stack(np.broadcast_arrays(*fields), axis=-1)


@TeamFunction
def _packing(team: Member, rows: NDArray[np.int64], format: int, out: NDArray[np.uint8]) -> None:
    """Compiled, because thousands of small PyTorch calls crawl when its threads lack cores."""
    _, inputs, step_bytes = out.shape
    for panel in deal(team, len(rows)):
        for column in range(WIDTH):
            source, given = rows[panel, column, 0], rows[panel, column, 1]
            target = address(out, panel, 0, column * step_bytes // WIDTH)
            size = 4 if given == FLOAT32 else 2
            for i in range(inputs if source else 0):
                write_number(target + i * step_bytes, format, read_number(source + i * size, given))


@inlined
def panel_at(matrix: Matrix, index: int) -> Panel:
    """An index past the end gives the last, for callers that only look ahead.

    Call it only inside a task: a thread that is behind may outlive the weights.
    """
    start = matrix.table + min(index, matrix.panels - 1) * _PANEL_FIELDS * 8
    fields = integers_at(start, _PANEL_FIELDS)
    return Panel(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5])


@kernel
def unpack_row(matrix: Matrix, index: int, out: NDArray[np.float32]) -> None:
    """A row as it was before packing. Embeddings are read so, and a tied head needs no copy."""
    panel, column = panel_at(matrix, index // WIDTH), index % WIDTH
    if panel.unpack:
        unpack_blocks(panel.unpack, address(out, 0), panel.address, column, panel.steps)
        return
    start = panel.address + column * panel.step_bytes // WIDTH
    for step in range(panel.steps):
        out[step] = read_number(start + step * panel.step_bytes, panel.format)
