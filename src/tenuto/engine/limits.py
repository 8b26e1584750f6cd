"""How much memory, and how many threads, this process can really have."""

from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from tenuto.engine.container import container_headroom, cpu_quotas
from tenuto.errors import InvalidInput
from tenuto.memory.budget import format_size
from tenuto.memory.devices import CPU, choose_device
from tenuto.memory.layout import CacheGroup
from tenuto.memory.slab import room_for_pages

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


def default_budget(device: str = "cpu", groups: Sequence[CacheGroup] = ()) -> int:
    """Half of what is free now, which leaves the rest for activations and other programs.

    Beside a pool on a GPU there are buffers on the host, so the budget has to fit both.
    """
    free = _free_on_host()
    if (chosen := choose_device(device)) != CPU:
        free = min(free, room_for_pages(groups, chosen))
    return free // 2


def require_room(budget: int, device: str, groups: Sequence[CacheGroup]) -> None:
    """A pool on a GPU takes its whole budget at once."""
    if not groups or (chosen := choose_device(device)) == CPU:
        return
    if budget > (room := int(room_for_pages(groups, chosen) * LARGEST_GPU_SHARE)):
        raise InvalidInput(
            f"memory is {format_size(budget)}, but {chosen} has room for {format_size(room)} "
            'beside the model; lower `memory`, or use device="cpu"'
        )


def default_host_memory(budget: int) -> int:
    """Pinned memory cannot be paged out, so it gets a smaller share."""
    return min(budget, _free_on_host() // 4)


def _free_on_host() -> int:
    return min([psutil.virtual_memory().available, *container_headroom(Path("/"))])
