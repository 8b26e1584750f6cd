"""Quantised weights as the multiply reads them, and GGUF's formats repacked so without loss.

A weight is `(code - zero) * scale + minimum`. A panel is a run of blocks, each of which has, with
WIDTH columns innermost:

    float16 scales, then minimums
    if it has several groups: int8 factors of the scale for each span, then those of the minimum
    for each group, for each plane of bits: 32-bit words

A word's bytes belong to four successive inputs, a quad. The fields of those bytes, lowest first,
belong to successive quads. So a shift and a mask give a register of columns ready to multiply.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL
from numpy.typing import NDArray

from tenuto.kernels.cpu.int8 import EVERY_BYTE, GROUP, QUAD
from tenuto.kernels.cpu.tiles import WIDTH
from tenuto.kernels.quantised import Quantised

Bytes = NDArray[np.uint8]
_BYTES_AT_ONCE = 1 << 18
"""What a thread repacks in one go stays in its cache."""


class Layout(NamedTuple):
    planes: tuple[int, ...]
    """How a code's bits are split, from the lowest."""
    zero: int
    has_minimum: bool = False
    groups: int = 1
    """Of a block."""
    span: int = GROUP
    """How many weights share a factor."""
    levels: tuple[int, ...] = ()
    """If there are any, the bits only pick the code from among these."""

    @property
    def bits(self) -> int:
        return 8 if self.levels else sum(self.planes)

    @property
    def factors(self) -> int:
        return self.groups * GROUP // self.span if self.groups > 1 else 0

    @property
    def header_bytes(self) -> int:
        return (2 + self.factors) * (1 + self.has_minimum) * WIDTH

    @property
    def group_bytes(self) -> int:
        return sum(self.planes) * GROUP // 8 * WIDTH

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.groups * self.group_bytes


class _Blocks(NamedTuple):
    """GGUF's blocks: [panel, column, block, byte]."""

    data: Bytes

    def field(self, start: int, count: int, dtype: Any = np.uint8) -> NDArray[Any]:
        """[panel, block, count, column]"""
        numbers = self.data[..., start : start + count * np.dtype(dtype).itemsize].view(dtype)
        return np.ascontiguousarray(numbers.transpose(0, 2, 3, 1))


def _k_factors(blocks: _Blocks) -> Bytes:
    """Eight of six bits for the scale, and eight for the minimum, which is subtracted."""
    scales, minimums, rest = np.split(blocks.field(4, 12), 3, axis=2)
    last_scales = rest & 15 | scales >> 6 << 4
    last_minimums = rest >> 4 | minimums >> 6 << 4
    return np.concatenate([scales & 63, last_scales, -(minimums & 63), -last_minimums], axis=2)


def _q6_k_factors(blocks: _Blocks) -> Bytes:
    return blocks.field(192, 16)


def _iq4_xs_factors(blocks: _Blocks) -> Bytes:
    places = np.arange(8, dtype=np.uint32)[:, None]
    low = blocks.field(4, 1, np.uint32) >> 4 * places & 15
    high = blocks.field(2, 1, np.uint16) >> 2 * places & 3
    return np.asarray((low | high << 4) - 32).astype(np.uint8)


class _Source(NamedTuple):
    """Where a GGUF block has each part of a layout."""

    layout: Layout
    scale_at: int
    planes: tuple[tuple[int, int], ...]
    """Each one's start, and how many bytes get their lowest field before any gets its next."""
    factors: Callable[[_Blocks], Bytes] | None = None


_LEVELS = tuple(level + 128 for level in IQ4_NL.kvalues)
_SOURCES = {
    Type.Q4_0: _Source(Layout((4,), 8), 0, ((2, 16),)),
    Type.Q4_1: _Source(Layout((4,), 0, True), 0, ((4, 16),)),
    Type.Q5_0: _Source(Layout((4, 1), 16), 0, ((6, 16), (2, 1))),
    Type.Q5_1: _Source(Layout((4, 1), 0, True), 0, ((8, 16), (4, 1))),
    Type.Q8_0: _Source(Layout((8,), 128), 0, ((2, 32),)),
    Type.Q4_K: _Source(Layout((4,), 0, True, 8), 0, ((16, 32),), _k_factors),
    Type.Q5_K: _Source(Layout((4, 1), 0, True, 8), 0, ((48, 32), (16, 32)), _k_factors),
    Type.Q6_K: _Source(Layout((4, 2), 32, False, 8, 16), 208, ((0, 64), (128, 32)), _q6_k_factors),
    Type.IQ4_NL: _Source(Layout((4,), 128, levels=_LEVELS), 0, ((2, 16),)),
    Type.IQ4_XS: _Source(
        Layout((4,), 128, False, 8, levels=_LEVELS), 0, ((8, 16),), _iq4_xs_factors
    ),
}
LAYOUTS = {type: source.layout for type, source in _SOURCES.items()}


def repack(matrix: Quantised, out: Bytes) -> None:
    """Fill `out`, [expert, panel, block, byte], from a matrix for each expert."""
    data, (experts, panels, blocks, _) = matrix.data.numpy(), out.shape
    each = max(1, _BYTES_AT_ONCE // out[0, 0].size)

    def repack_some(place: tuple[int, int]) -> None:
        expert, first = place
        rows = data[expert, first * WIDTH : (first + each) * WIDTH]
        if missing := -len(rows) % WIDTH:
            rows = np.pad(rows, [(0, missing), (0, 0)])
        given = _Blocks(rows.reshape(-1, WIDTH, blocks, GGML_QUANT_SIZES[matrix.type][1]))
        _repack(given, _SOURCES[matrix.type], out[expert, first : first + each])

    places = [(expert, first) for expert in range(experts) for first in range(0, panels, each)]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(repack_some, places))


def _repack(blocks: _Blocks, source: _Source, out: Bytes) -> None:
    layout, outer = source.layout, out.shape[:2]
    header = [blocks.field(source.scale_at, 1 + layout.has_minimum, np.uint16).view(np.uint8)]
    if source.factors:
        header.append(source.factors(blocks))
    out[..., : layout.header_bytes] = np.concatenate([a.reshape(*outer, -1) for a in header], 2)

    words = (
        out[..., layout.header_bytes :].view(np.uint32).reshape(*outer, layout.groups, -1, WIDTH)
    )
    first = 0
    for bits, (start, run) in zip(layout.planes, source.planes, strict=True):
        quads = _quads(blocks.field(start, layout.groups * bits, np.uint32), bits, run)
        fields = quads.reshape(*outer, layout.groups, bits, 8 // bits, WIDTH)
        # GGUF's bytes are signed, and adding 128 flips their first bit.
        plane = fields[..., 0, :] ^ np.uint32(128 * EVERY_BYTE if bits == 8 else 0)
        for field in range(1, 8 // bits):
            plane |= fields[..., field, :] << field * bits
        words[..., first : first + bits, :] = plane
        first += bits


def _quads(words: NDArray[np.uint32], bits: int, run: int) -> Any:
    """A plane's bits, with a byte for each weight."""
    if run == 1:  # A bit for each weight in turn. The product moves four of them to a byte each.
        nibbles = words >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & 15
        return nibbles * 0x204081 & EVERY_BYTE
    runs = words.reshape(-1, 1, run // QUAD * WIDTH)
    return runs >> np.arange(0, 8, bits, dtype=np.uint32)[:, None] & (2**bits - 1) * EVERY_BYTE
