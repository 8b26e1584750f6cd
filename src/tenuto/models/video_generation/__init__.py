"""Video that never ends: Self-Forcing's recipe on diffusers' Wan, as any user could write it."""

import os
from pathlib import Path

import torch

from tenuto.errors import InvalidInput
from tenuto.models.video_generation.checkpoint import read_networks
from tenuto.models.video_generation.generator import VideoGenerator
from tenuto.models.video_generation.recipe import choose_recipe, parse_size
from tenuto.models.wan.mp4 import write_mp4

__all__ = ["VideoGenerator", "load", "write_mp4"]


def load(
    folder: str | os.PathLike[str],
    *,
    device: str = "cpu",
    generator: str | os.PathLike[str] | None = None,
    lora: str | os.PathLike[str] | None = None,
    recipe: str | None = None,
    size: str = "832x480",
    sink: int | None = None,
    window: int | None = None,
    dtype: str | torch.dtype = "auto",
) -> VideoGenerator:
    """The generator in a diffusers folder. `Engine(folder, ...)` passes these keywords on."""
    if recipe is None:
        recipe = "self-forcing" if lora is None else "longlive"
    chosen, (width, height) = choose_recipe(recipe, sink, window), parse_size(size)
    auto = torch.float32 if device == "cpu" else torch.bfloat16
    dtypes = {"auto": auto, "float32": torch.float32, "bfloat16": torch.bfloat16}
    if (precision := dtypes.get(str(dtype).removeprefix("torch."))) is None:
        raise InvalidInput(f"dtype must be one of {', '.join(dtypes)}, not {dtype!r:.80}")
    networks = read_networks(Path(folder), generator, lora, precision, device)
    return VideoGenerator(networks, chosen, width, height)
