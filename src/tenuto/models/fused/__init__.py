"""From a checkpoint in Hugging Face's layout to a fused decoder, without transformers' help."""

from pathlib import Path

import torch

from tenuto.errors import InvalidInput
from tenuto.kernels.batch import Decoder
from tenuto.models.fused.checkpoint import Checkpoint
from tenuto.models.fused.settings import NotFusable

__all__ = ["Checkpoint", "NotFusable", "load_decoder"]


def load_decoder(
    folder: Path, *, kv_dtype: torch.dtype, weights: str = "auto", device: str = "cpu"
) -> tuple[Decoder, dict[str, str]]:
    """The decoder, and what identifies it: its weights' content, its settings and its dtypes."""
    if weights not in ("auto", "int8"):
        raise InvalidInput(f'weights must be "auto" or "int8", not {weights!r}')
    checkpoint = Checkpoint(folder)
    decoder = _decoder_on(device, checkpoint, kv_dtype, int8=weights == "int8")
    dtypes = f"kv={str(kv_dtype).removeprefix('torch.')} weights={weights}"
    return decoder, checkpoint.identity() | {"dtype": dtypes}


def _decoder_on(device: str, checkpoint: Checkpoint, kv_dtype: torch.dtype, int8: bool) -> Decoder:
    """Each device's compiler is slow to import, so only the one in use is."""
    if device == "cpu":
        from tenuto.kernels.cpu.decoder import FusedDecoder

        return FusedDecoder(checkpoint.architecture, checkpoint.read, kv_dtype, int8=int8)
    raise InvalidInput(f'device must be "cpu", not {device!r}')
