"""The memory that models need on the fused path, as rows of the table in docs/memory.md.

    python benchmarks/memory.py path/to/config.json ...

It reads only the shapes, so it needs no weights.
"""

import json
import math
import sys
from pathlib import Path

import torch

from tenuto.kernels.architecture import Architecture
from tenuto.kernels.cpu.weights import SENSITIVE
from tenuto.models.fused.config import architecture, language_model

GIB, MIB, KIB = 2**30, 2**20, 2**10
INT8_BITS, INT4_BITS = 8.5, 4.5  # Each 32 weights have a float16 scale.


def weight_counts(shape: Architecture) -> tuple[int, int]:
    """All its weights, and those that int4 leaves at eight bits."""
    places = [("embedding", 0)] if shape.tied else [("embedding", 0), ("head", 0)]
    places += [(role, layer) for layer in range(shape.layers) for role in shape.roles(layer)]
    counts = [(role, math.prod(shape.shape(role, layer))) for role, layer in places]
    return sum(n for _, n in counts), sum(n for role, n in counts if role in SENSITIVE)


def cache_bytes(shape: Architecture) -> tuple[int, int]:
    """What each token adds, and what a long chat holds whatever its length."""
    per_token = fixed = 0
    for group in shape.cache_groups(torch.float16):
        row = 2 * group.layers * group.heads * group.head_dim * group.dtype.itemsize
        if group.window:
            fixed += row * group.window
        else:
            per_token += row
    if shape.delta_net:
        fixed += math.prod(shape.delta_net.slot_shape) * torch.float32.itemsize
    return per_token, fixed


def cells(config: Path) -> str:
    family, settings, _ = language_model(json.loads(config.read_text()))
    shape = architecture(family, settings, tensors=sys.maxsize)
    count, sensitive = weight_counts(shape)
    int4_bits = (count - sensitive) * INT4_BITS + sensitive * INT8_BITS
    weights = [f"{bits / 8 / GIB:.1f}" for bits in (count * 16, count * INT8_BITS, int4_bits)]
    per_token, fixed = cache_bytes(shape)
    cache = [f"{per_token / KIB:g} KiB", f"{fixed / MIB:.0f} MiB" if fixed else "none"]
    return f"| {' | '.join(weights + cache)} |"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print("|", name, cells(Path(name)))
