"""What this process's control groups allow it. It imports no PyTorch, for a cluster's front."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# The limit, the use, and its droppable part, in cgroup v2 and in v1.
_MEMORY_V2 = "memory.max", "memory.current", "inactive_file"
_MEMORY_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def container_headroom(root: Path) -> list[int]:
    """The room under each memory limit."""
    found = []
    for folder, is_v2 in _groups(root, "memory"):
        limit, usage, droppable = _MEMORY_V2 if is_v2 else _MEMORY_V1
        with suppress(OSError, ValueError):  # No such group inside the container, or "max".
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            found.append(room + int(stat.get(droppable, 0)))
    return found


def cpu_quotas(root: Path) -> list[int]:
    """The whole cores under each quota. A thread beyond them would get all of them throttled."""
    found = []
    for folder, is_v2 in _groups(root, "cpu"):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                found.append(max(quota // period, 1))
    return found


def usable_cores(root: Path = Path("/")) -> int:
    physical = psutil.cpu_count(logical=False) or 1
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else physical
    return min(physical, allowed, *cpu_quotas(root))


def _groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of the process's group and its ancestors, and whether they are v2's."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / each, not controllers
