"""Which tile a product takes. This decides its speed, and none of its bits."""

from typing import NamedTuple

import torch

from tenuto.kernels.cuda.launch import is_hopper, padded

SCALED_INPUTS = 128
"""How many of a row's FP8 weights share a scale."""


class Tile(NamedTuple):
    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int
    swapped: bool = False
    """Weights as the left operand, which lets a few rows use Hopper's 64-row instruction."""
    tma: bool = False
    """Loads and stores by Hopper's copy engine."""
    persistent: bool = False
    """One program for each processor, which loads its next tile while it stores the last."""


def tile_for(rows: int, outputs: int, dtype: torch.dtype, scaled: bool) -> Tile:
    """`rows` is a step's capacity, and `dtype` that of its activations."""
    height = min(padded(max(rows, 16)), 64)
    if dtype == torch.float32:
        return Tile(min(height, 32), 64, SCALED_INPUTS if scaled else 32, 4, 2)
    if scaled:
        return Tile(height, 64, SCALED_INPUTS, 4, 3, swapped=True)
    if is_hopper():
        return _hopper_tile(rows, height, outputs)
    # These stay within the 99 KiB of shared memory that every GPU since sm_80 has.
    if rows <= 64:
        return Tile(height, 32, 128, 4, 4)
    return Tile(64, 64, 64, 4, 4) if rows * outputs < 2**21 else Tile(128, 128, 32, 4, 4)


def expert_tile(rows: int, dtype: torch.dtype, scaled: bool) -> Tile:
    """`rows` is an expert's even share of a step's capacity."""
    height = min(padded(max(2 * rows, 16)), 64)
    if dtype == torch.float32:
        return Tile(min(height, 32), 64, SCALED_INPUTS if scaled else 32, 4, 2)
    if scaled or height < 64:
        return Tile(height, 64, SCALED_INPUTS, 4, 3, swapped=True)
    return Tile(64, 128, 64, 4, 3)


def _hopper_tile(rows: int, height: int, outputs: int) -> Tile:
    """Few rows take narrow, deep tiles, so that every processor has weights on their way."""
    wide = outputs >= 8192
    if rows <= 32:
        return Tile(height, 64, 128, 4, 4, swapped=True) if wide else Tile(height, 32, 256, 4, 4)
    if rows <= 64:
        return Tile(64, 64, 128, 4, 3, tma=True) if wide else Tile(64, 32, 256, 4, 4, tma=True)
    if rows * outputs < 128 * 128 * 96:
        return Tile(64, 64, 128, 4, 6, tma=True)
    # The head has at most 256 rows, and its float32 would not fit beside the largest tile's inputs.
    if rows <= 256 or rows * outputs < 128 * 256 * 96:
        return Tile(128, 128, 64, 4, 3, tma=True)
    return Tile(128, 256, 64, 8, 3, tma=True, persistent=True)
