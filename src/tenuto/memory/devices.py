"""Which device to use, and how data gets there."""

import logging
import re
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from tenuto.errors import InvalidInput

CPU = torch.device("cpu")

Loaded = TypeVar("Loaded")


def choose_device(name: str | torch.device) -> torch.device:
    """The CPU, or a GPU with its index. "auto" is the current GPU if there is one."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d{1,3}))?", str(name))):
        raise InvalidInput(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {name!r:.80}')
    if match[0] == "cpu" or (match[0] == "auto" and not torch.cuda.is_available()):
        return CPU
    if not torch.cuda.is_available():
        cause = (
            "PyTorch finds no GPU; check the driver and CUDA_VISIBLE_DEVICES"
            if torch.backends.cuda.is_built()
            else f"PyTorch {torch.__version__} was built without CUDA; install a CUDA build"
        )
        raise InvalidInput(f'device is "{name}", but {cause}, or use "cpu"')
    index = int(match[1] or torch.cuda.current_device())
    if index >= (count := torch.cuda.device_count()):
        raise InvalidInput(f'device is "{name}", but the last GPU here is cuda:{count - 1}')
    return torch.device("cuda", index)


def load_on(name: str | torch.device, load: Callable[..., Loaded]) -> Loaded:
    """`load(device=...)`. Under "auto", a GPU that is no use gives way, with a warning."""
    if name != "auto" or not torch.cuda.is_available():
        return _load_on(name, load)
    try:
        return _load_on(name, load)
    except Exception as error:
        cause = str(error)
    loaded = load(device="cpu")  # If the fault is not the GPU's, this raises it again.
    torch.cuda.empty_cache()
    logging.getLogger("tenuto").warning("Running on the CPU, not the GPU: %s", cause)
    return loaded


def _load_on(name: str | torch.device, load: Callable[..., Loaded]) -> Loaded:
    device = choose_device(name)
    try:
        return load(device=str(device))
    except torch.OutOfMemoryError as error:
        raise InvalidInput(
            f"the model does not fit the free memory of {device}; use a smaller model or dtype, "
            'or device="cpu"'
        ) from error


def free_bytes(gpu: torch.device) -> int:
    torch.cuda.empty_cache()  # What PyTorch only keeps for later would count as taken.
    return torch.cuda.mem_get_info(gpu)[0]


def pinned(array: np.ndarray) -> torch.Tensor:
    """A copy that a GPU can fetch later: PyTorch does not reuse its memory before then."""
    source = torch.from_numpy(array)
    staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
    staged.numpy()[...] = array
    return staged


def upload(array: np.ndarray, gpu: torch.device) -> torch.Tensor:
    """Queue a copy to the GPU. A plain `.to` would wait for all the work queued before it."""
    return pinned(array).to(gpu, non_blocking=True)
