"""Which device to use, and how data gets there."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


@contextmanager
def main_stream(gpu: torch.device) -> Iterator[torch.cuda.Stream]:
    """Queue work on the GPU's default stream, which orders all that writes to pages.

    Any thread may run a step, under any stream. The work comes after what that stream already has,
    and before what it gets next.
    """
    with torch.cuda.device(gpu):
        main, callers = torch.cuda.default_stream(), torch.cuda.current_stream()
        if callers == main:
            yield main
            return
        main.wait_stream(callers)
        try:
            with torch.cuda.stream(main):
                yield main
        finally:
            callers.wait_stream(main)


def upload(array: np.ndarray, gpu: torch.device) -> torch.Tensor:
    """Queue a copy to the GPU. A plain `.to` would wait for all the work queued before it."""
    source = torch.from_numpy(array)
    # PyTorch does not reuse this memory before the GPU has fetched it.
    staged = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
    staged.numpy()[...] = array
    return staged.to(gpu, non_blocking=True)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Queue a copy to the host. It holds garbage until the current stream has got that far."""
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return staged.copy_(tensor, non_blocking=True)


def release_cached_memory() -> None:
    """Give back what PyTorch only keeps for later, on the GPU and pinned on the host."""
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()  # Older versions of PyTorch have no public name for it.
