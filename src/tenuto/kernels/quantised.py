"""Matrices in GGUF's block formats."""

from typing import NamedTuple

import gguf
import torch


class Quantised(NamedTuple):
    """A matrix, or one for each expert. Each row is a whole number of blocks."""

    data: torch.Tensor
    """uint8 [..., outputs, bytes of a row]"""
    type: gguf.GGMLQuantizationType

    @property
    def shape(self) -> tuple[int, ...]:
        """In weights."""
        return gguf.quant_shape_from_byte_shape(self.data.shape, self.type)

    def dequantised(self) -> torch.Tensor:
        """float32 [..., outputs, inputs]"""
        return torch.from_numpy(gguf.dequantize(self.data.numpy(), self.type))
