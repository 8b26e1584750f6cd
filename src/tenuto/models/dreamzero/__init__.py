"""DreamZero-DROID: a robot policy that denoises future video and actions together."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from tenuto.errors import InvalidInput, require_bool
from tenuto.memory.devices import CPU, choose_device
from tenuto.models.dreamzero.mp4 import write_mp4
from tenuto.models.dreamzero.networks import Networks
from tenuto.models.dreamzero.policy import DreamZero, Prediction
from tenuto.models.dreamzero.prompts import PromptSource
from tenuto.models.dreamzero.sampling import SCHEDULES
from tenuto.ops.model import Model

__all__ = ["Prediction", "load", "write_mp4"]


def load(
    folder: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    prompts: PromptSource | None = None,
    schedule: str = "mask8",
    dtype: str | torch.dtype = "auto",
    kv_dtype: str | torch.dtype = "auto",
    keep_video: int = 64,
    streaming_vae: bool = False,
) -> Model:
    """The policy in a checkpoint folder. `Engine(folder, ...)` passes these keywords on."""
    schedule = _choose("schedule", schedule, SCHEDULES)
    device = choose_device(device)
    dtype = _choose("dtype", dtype, ("auto", "float32", "bfloat16"))
    if dtype == "auto":
        dtype = "float32" if device == CPU else "bfloat16"
    kv_dtype = _choose("kv_dtype", kv_dtype, ("auto", "float32", "bfloat16", "float16"))
    if type(keep_video) is not int or keep_video < 1:
        raise InvalidInput(f"keep_video must be a number of calls from 1 up, not {keep_video!r}")
    require_bool("streaming_vae", streaming_vae)
    networks = Networks(Path(folder), prompts, getattr(torch, dtype), device)
    cache_dtype = getattr(torch, dtype if kv_dtype == "auto" else kv_dtype)
    return DreamZero(networks, schedule, cache_dtype, keep_video, streaming_vae)


def _choose(option: str, given: object, choices: Sequence[str]) -> str:
    if (name := str(given).removeprefix("torch.")) not in choices:
        raise InvalidInput(f"{option} must be one of {', '.join(choices)}, not {given!r}")
    return name
