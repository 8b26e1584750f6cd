"""Weights laid out for `multiply`: panels of WIDTH outputs, in the order that a step reads them."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tenuto.kernels.cpu.emit import BFLOAT16, FLOAT16, FLOAT32, INT8
from tenuto.kernels.cpu.tiles import GROUP, QUAD, WEIGHT_GROUP_BYTES, WIDTH

FORMATS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}

MATRIX = np.dtype(
    [(name, np.int64) for name in ("address", "format", "panels", "steps", "step_bytes")]
)
"""A packed matrix: [panels, steps, step_bytes], where a step is one input or a GROUP of int8."""

_CHUNK_NUMBERS = 1 << 18
"""How much of a matrix is rearranged at once: little enough to stay in the cache."""


def padded(size: int) -> int:
    return -(-size // WIDTH) * WIDTH


def reserve(size: int) -> Tensor:
    """Zeroed bytes that take memory only once touched, in huge pages where there are any."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=torch.uint8)


class Packer:
    """Packs matrices one after another, and owns their memory."""

    _BLOCK_BYTES = 1 << 28

    def __init__(self, *, int8: bool) -> None:
        self._int8 = int8
        self._blocks: list[Tensor] = []
        self._free = torch.empty(0, dtype=torch.uint8)

    def pack(self, *parts: Tensor) -> tuple[int, ...]:
        """Pack [outputs, inputs] matrices of one shape, with their panels taking turns."""
        dtype = reduce(torch.promote_types, (part.dtype for part in parts))
        outputs, inputs = map(padded, parts[0].shape)
        if self._int8:
            format, steps, step_bytes = INT8, inputs // GROUP, WEIGHT_GROUP_BYTES
        else:
            format, steps, step_bytes = FORMATS[dtype], inputs, WIDTH * dtype.itemsize
        packed = self._allocate((outputs // WIDTH, len(parts), steps, step_bytes))
        chunk = max(1, _CHUNK_NUMBERS // (inputs * WIDTH))
        for index, part in enumerate(parts):
            for rows, target in zip(
                part.split(chunk * WIDTH), packed[:, index].split(chunk), strict=True
            ):
                missing = (0, inputs - rows.shape[1], 0, len(target) * WIDTH - len(rows))
                panels = (pad(rows, missing) if any(missing) else rows).view(-1, WIDTH, inputs)
                if self._int8:
                    _quantise(panels, target)
                else:
                    target.view(dtype).copy_(panels.mT)
        return packed.data_ptr(), format, len(packed) * len(parts), steps, step_bytes

    def _allocate(self, shape: Sequence[int]) -> Tensor:
        size = int(np.prod(shape))
        if size > len(self._free):
            self._free = reserve(max(size, self._BLOCK_BYTES))
            self._blocks.append(self._free)
        taken, self._free = self._free[:size], self._free[size:]
        return taken.view(*shape)


def _quantise(panels: Tensor, target: Tensor) -> None:
    groups = panels.to(torch.float32, copy=True).unflatten(2, (-1, GROUP))
    # The margin covers bfloat16's rounding, so that no weight lands beyond 127.
    scales = (groups.abs().amax(3, keepdim=True) / 126.9).clamp_(min=1e-30).bfloat16()
    quads = groups.div_(scales.float()).round_().to(torch.int8).view(torch.int32)
    numbers, scale_bytes = target.split(GROUP * WIDTH, dim=2)
    numbers.view(torch.int32).unflatten(2, (GROUP // QUAD, WIDTH)).copy_(quads.permute(0, 2, 3, 1))
    scale_bytes.view(torch.bfloat16).copy_(scales.squeeze(3).mT)
