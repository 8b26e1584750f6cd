"""How much memory this process can really have."""

from collections.abc import Sequence
from pathlib import Path

import psutil

from tenuto.errors import InvalidInput
from tenuto.memory.budget import format_size
from tenuto.memory.devices import CPU, choose_device
from tenuto.memory.layout import CacheGroup
from tenuto.memory.slab import room_for_pages

LARGEST_GPU_SHARE = 0.95
"""Of its free memory, for pages. A step's activations need the rest."""

# For cgroup v2 and v1: the folder under the mount, the limit, the use, and its droppable part.
_CONTROLLERS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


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


def container_headroom(root: Path) -> list[int]:
    """The room under each limit of this process's control groups and their ancestors."""
    membership = root / "proc/self/cgroup"
    found = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CONTROLLERS:
            continue
        limit, usage, droppable = _CONTROLLERS[controller]
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controller / g for g in (group, *group.parents)):
            try:
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = dict(
                    row.split() for row in (folder / "memory.stat").read_text().splitlines()
                )
            except (OSError, ValueError):  # No such group inside the container, or "max".
                continue
            found.append(room + int(stat.get(droppable, 0)))
    return found
