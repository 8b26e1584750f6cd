"""How much memory, and how many threads, this process can really have."""

from pathlib import Path

import psutil
import torch

from tenuto.engine.container import container_headroom, cpu_quotas
from tenuto.errors import InvalidInput
from tenuto.memory.budget import format_size
from tenuto.memory.devices import CPU, choose_device
from tenuto.memory.slab import room_for_pages
from tenuto.ops.model import Model

LARGEST_GPU_SHARE = 0.95
"""Of its free memory, for pages. A step's activations need the rest."""

MOST_THREADS = 1024


def use_threads(threads: int | None) -> None:
    """PyTorch and the kernels share one count for the process, which ignores a container."""
    if threads is None:
        threads = min([torch.get_num_threads(), *cpu_quotas(Path("/"))])
    elif type(threads) is not int or not 1 <= threads <= MOST_THREADS:
        raise InvalidInput(f"threads must be a count from 1 to {MOST_THREADS}, not {threads!r:.80}")
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def default_budget(model: Model | None = None) -> int:
    """Half of what is free now, which leaves the rest for activations and other programs.

    Beside a pool on a GPU there are buffers on the host, so the budget has to fit both.
    """
    free = _free_on_host()
    if model and choose_device(model.cache_device) != CPU:
        free = min(free, _room_on_gpu(model))
    return free // 2


def require_room(budget: int, model: Model) -> None:
    """A pool on a GPU takes its whole budget at once."""
    if not model.cache_groups or (chosen := choose_device(model.cache_device)) == CPU:
        return
    if budget > (room := int(_room_on_gpu(model) * LARGEST_GPU_SHARE)):
        raise InvalidInput(
            f"memory is {format_size(budget)}, but {chosen} has room for {format_size(room)} "
            'beside the model; lower `memory`, or use device="cpu"'
        )


def default_host_memory(budget: int) -> int:
    """Pinned memory cannot be paged out, so it gets a smaller share."""
    return min(budget, _free_on_host() // 4)


def _room_on_gpu(model: Model) -> int:
    gpu = choose_device(model.cache_device)
    return room_for_pages(model.cache_groups, gpu, buffers=model.buffers_on_device)


def _free_on_host() -> int:
    return min([psutil.virtual_memory().available, *container_headroom(Path("/"))])
