"""The loader's released name, which programs may import."""

from tenuto.models.fused import Checkpoint, load_decoder

__all__ = ["Checkpoint", "load_decoder"]
