"""Matrices that are stored as FP8 with scales: for each block, each output, or all of one."""

from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor

from tenuto.errors import InvalidInput
from tenuto.kernels.roles import Scaled
from tenuto.models.fused.settings import Settings, malformed, section, unsupported

SCALES = ("_scale_inv", "_scale")
"""What a scale's name adds to its matrix's. Either one multiplies."""
ROUNDING_SCALES = ("input_scale", "activation_scale", ".k_scale", ".v_scale", ".kv_scale")
"""How the names end of scales for rounding activations to FP8 too, which is never done here."""

_METHODS = ("fp8", "fbgemm_fp8", "modelopt", "compressed-tensors")


def require_fp8_or_none(config: Settings) -> None:
    """Some of these methods have other formats too, whose tensors are refused as they are met."""
    given = section(config, "quantization_config")
    is_transformed = given.get("transform_config") or given.get("sparsity_config")
    is_packed = given.get("format", "float-quantized") != "float-quantized"
    if given and (given.get("quant_method") not in _METHODS or is_transformed or is_packed):
        raise unsupported("quantization_config", given, "FP8 or none")


def block_size(config: Settings) -> tuple[int, int] | None:
    block = section(config, "quantization_config").get("weight_block_size")
    if block is None:
        return None
    is_pair = isinstance(block, list) and len(block) == 2
    if not (is_pair and all(type(side) is int and side > 0 for side in block)):
        raise malformed("weight_block_size", block, "two positive integers")
    return block[0], block[1]


def scaled(name: str, values: Tensor, scales: Tensor, block: tuple[int, int] | None) -> Scaled:
    """With no `block` declared, the scales must divide the matrix evenly."""
    given, sizes = tuple(scales.shape), values.shape[-2:]
    if scales.numel() == 1:
        scales = scales.reshape(1, 1).expand(*values.shape[:-2], 1, 1)
    scales = scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
    grid = scales.shape[-2:]
    even = max(sizes[0] // max(grid[0], 1), 1), max(sizes[1] // max(grid[1], 1), 1)
    for rows, columns in filter(None, (block, even)):
        blocks = ceil(sizes[0] / rows), ceil(sizes[1] / columns)
        if scales.shape == (*values.shape[:-2], *blocks):
            return Scaled(values, scales.float(), (rows, columns))
    raise InvalidInput(f"{name} is {tuple(values.shape)}, which scales of {given} do not cover")


def stack(matrices: Sequence[Scaled]) -> Scaled:
    values, scales, blocks = zip(*matrices, strict=True)
    return Scaled(torch.stack(values), torch.stack(scales), blocks[0])


def outputs(matrix: Scaled, start: int, stop: int) -> Scaled:
    """Some of its rows. If they start inside a block, each gets scales of its own."""
    values, scales, (rows, columns) = matrix
    if start % rows:
        scales, rows = scales.repeat_interleave(rows, dim=-2), 1
    own = scales[..., start // rows : ceil(stop / rows), :]
    return Scaled(values[..., start:stop, :], own, (rows, columns))


def widen(matrix: Scaled, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Each number times its scale, rounded once. It goes in strips, to need little memory."""
    values, scales, (rows, columns) = matrix
    wide = torch.empty(values.shape, dtype=dtype)
    strip = max(2**22 * values.shape[-2] // values.numel(), 1)
    for start in range(0, values.shape[-2], strip):
        part = values[..., start : start + strip, :].float()
        own = scales[..., torch.arange(start, start + part.shape[-2]) // rows, :]
        own = own.repeat_interleave(columns, dim=-1)[..., : part.shape[-1]]
        wide[..., start : start + strip, :] = part * own
    return wide
