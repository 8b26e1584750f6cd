"""Weights laid out for `multiply`: panels of WIDTH outputs, in the order that a step reads them."""

import mmap
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tenuto.kernels.cpu.compiler import kernel
from tenuto.kernels.cpu.emit import BFLOAT16, FLOAT16, FLOAT32, INT8
from tenuto.kernels.cpu.int8 import GROUP, QUAD
from tenuto.kernels.cpu.team import Member, TeamFunction, deal
from tenuto.kernels.cpu.tiles import WEIGHT_GROUP_BYTES, WIDTH
from tenuto.kernels.cpu.vectors import read_number, write_number

FORMATS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}

MATRIX = np.dtype(
    [(name, np.int64) for name in ("address", "format", "panels", "steps", "step_bytes")]
)
"""A packed matrix: [panels, steps, step_bytes], where a step is one input or a GROUP of int8."""
Matrix = Any
"""A record of that type."""
ABSENT = (0, 0, 0, 0, 0)

_BLOCK_BYTES = 1 << 28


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

    def __init__(self, *, int8: bool) -> None:
        self._int8 = int8
        self._blocks: list[NDArray[np.uint8]] = []
        self._free = np.empty(0, np.uint8)

    def pack(self, *parts: Tensor, alternate: bool = False) -> tuple[int, ...]:
        """Make one MATRIX of [outputs, inputs] parts: end to end, or a panel of each in turn.

        With a first dimension more, it has such a matrix for each expert, one after another.
        """
        parts = tuple(part if part.stride(-1) == 1 else part.contiguous() for part in parts)
        rows = list(map(_locate_rows, parts))
        panels = np.stack(list(map(_cut, rows)), 2) if alternate else _cut(np.concatenate(rows, 1))
        panels, inputs = np.ascontiguousarray(panels.reshape(-1, WIDTH, 2)), parts[0].shape[-1]
        if self._int8:
            format, steps, step_bytes = INT8, padded(inputs) // GROUP, WEIGHT_GROUP_BYTES
        else:
            dtype = reduce(torch.promote_types, map(narrowest, parts))
            format, steps, step_bytes = FORMATS[dtype], inputs, WIDTH * dtype.itemsize
        address = self._allocate(len(panels) * steps * step_bytes)
        matrix = (address, format, len(panels), steps, step_bytes)
        _packing.run(torch.get_num_threads(), panels, inputs, np.array([matrix], MATRIX))
        return matrix

    def _allocate(self, size: int) -> int:
        if size > len(self._free):
            self._free = reserve(max(size, _BLOCK_BYTES))
            self._blocks.append(self._free)
        address, self._free = self._free.ctypes.data, self._free[size:]
        return address


def narrowest(matrix: Tensor) -> torch.dtype:
    """Some checkpoints store bfloat16 numbers as float32, which takes twice as long to read."""
    if matrix.dtype != torch.float32:
        return matrix.dtype
    bits = matrix.detach().view(torch.int32).numpy()
    return torch.float32 if np.bitwise_or.reduce(bits, axis=None) & 0xFFFF else torch.bfloat16


def _locate_rows(matrix: Tensor) -> NDArray[np.int64]:
    """[expert, row]: its address and its format."""
    stack = matrix if matrix.ndim == 3 else matrix[None]
    experts, rows = (np.arange(stack.shape[axis]) * stack.stride(axis) for axis in (0, 1))
    starts = matrix.data_ptr() + (experts[:, None] + rows) * matrix.element_size()
    return np.stack([starts, np.full_like(starts, FORMATS[matrix.dtype])], axis=-1)


def _cut(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Cut into panels. An expert's last is filled up with rows at address 0, which stay zero."""
    filled = np.pad(rows, [(0, 0), (0, -rows.shape[1] % WIDTH), (0, 0)])
    return filled.reshape(len(rows), -1, WIDTH, 2)


@kernel
def _in_group(column: int, i: int) -> int:
    return (i // QUAD * WIDTH + column) * QUAD + i % QUAD


@TeamFunction
def _packing(team: Member, panels: NDArray[np.int64], inputs: int, matrices: NDArray[Any]) -> None:
    """Compiled, because thousands of small PyTorch calls crawl when its threads lack cores."""
    matrix = matrices[0]
    format, step_bytes = matrix.format, matrix.step_bytes
    for panel in deal(team, len(panels)):
        start = matrix.address + panel * matrix.steps * step_bytes
        for column in range(WIDTH):
            source, given = panels[panel, column, 0], panels[panel, column, 1]
            size, count = 4 if given == FLOAT32 else 2, inputs if source else 0
            if format != INT8:
                target = start + column * step_bytes // WIDTH
                for i in range(count):
                    number = read_number(source + i * size, given)
                    write_number(target + i * step_bytes, format, number)
                continue
            for first in range(0, count, GROUP):
                group, end = start + first // GROUP * step_bytes, min(first + GROUP, count)
                largest = np.float32(1e-30)
                for i in range(first, end):
                    largest = max(largest, abs(read_number(source + i * size, given)))
                # The margin covers the scale's rounding, so that no weight lands beyond 127.
                write_number(group + GROUP * WIDTH + 2 * column, BFLOAT16, largest / 126.9)
                inverse = np.float32(1) / read_number(group + GROUP * WIDTH + 2 * column, BFLOAT16)
                for i in range(first, end):
                    number = read_number(source + i * size, given) * inverse
                    write_number(group + _in_group(column, i - first), INT8, number)


@kernel
def unpack_row(matrix: Matrix, index: int, out: NDArray[np.float32]) -> None:
    """A row as it was before packing. Embeddings are read so, and a tied head needs no copy."""
    panel = matrix.address + index // WIDTH * matrix.steps * matrix.step_bytes
    column = index % WIDTH
    for step in range(matrix.steps):
        start = panel + step * matrix.step_bytes
        if matrix.format == INT8:
            scale = read_number(start + GROUP * WIDTH + 2 * column, BFLOAT16)
            for i in range(GROUP):
                out[step * GROUP + i] = read_number(start + _in_group(column, i), INT8) * scale
        else:
            out[step] = read_number(start + column * matrix.step_bytes // WIDTH, matrix.format)
