"""From a checkpoint to a fused decoder, without transformers' help."""

from pathlib import Path

import torch

from tenuto.errors import InvalidInput, import_extra, require_bool
from tenuto.kernels.roles import ReadStored
from tenuto.kernels.runner import Decoder
from tenuto.memory.devices import CPU, choose_device
from tenuto.models.fused.checkpoint import Checkpoint, Weights
from tenuto.models.fused.settings import NotFusable

__all__ = ["Checkpoint", "NotFusable", "Weights", "load_decoder"]


def load_decoder(
    source: Path | Checkpoint,
    *,
    kv_dtype: torch.dtype,
    weights: str = "auto",
    device: str = "cpu",
    cuda_graphs: bool = True,
) -> tuple[Decoder, dict[str, str]]:
    """The decoder, and what identifies it on any device: its weights, settings and dtypes."""
    if weights not in ("auto", "int8", "int4"):
        raise InvalidInput(f'weights must be "auto", "int8" or "int4", not {weights!r}')
    require_bool("cuda_graphs", cuda_graphs)
    checkpoint = source if isinstance(source, Checkpoint) else Weights(source)
    chosen = choose_device(device)
    shape, read = checkpoint.architecture, checkpoint.read
    stored: ReadStored = checkpoint.read_stored
    decoder: Decoder
    # Each device's compiler is slow to import, so only the one in use is.
    if chosen == CPU:
        from tenuto.kernels.cpu.decoder import FusedDecoder

        decoder = FusedDecoder(shape, read, kv_dtype, stored=stored, weights=weights)
    elif weights != "auto":
        raise InvalidInput(f'weights="{weights}" is for the CPU; leave it out, or use device="cpu"')
    else:
        cuda = import_extra("tenuto.kernels.cuda.decoder", "cuda")
        read, stored = checkpoint.gpu_readers()
        decoder = cuda.CudaDecoder(shape, read, kv_dtype, chosen, stored=stored, graphs=cuda_graphs)
    dtypes = f"kv={str(kv_dtype).removeprefix('torch.')} weights={weights}"
    return decoder, checkpoint.identity() | {"dtype": dtypes}
