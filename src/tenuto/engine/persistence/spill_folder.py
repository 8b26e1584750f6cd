"""A private folder on a disk, for spills and snapshots in transit. It goes with its process."""

import fcntl
import os
import shutil
import socket
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import psutil

from tenuto.errors import StoreError
from tenuto.identity import digest
from tenuto.store.disk import disk_errors

IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
OTHER_PLACES = ("/var/tmp", "~/.cache")


class SpillFolder:
    def __init__(self) -> None:
        parent = temporary_disk()
        # Hosts that share a folder over NFS do not see each other's locks on it.
        prefix = f"tenuto-spill-{digest(socket.gethostname()).hex()[:8]}-"
        with disk_errors(f"the temporary folder {parent} (TMPDIR)"):
            self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            lock = _lock(self.path)
        self.remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())
        _remove_orphans(parent, prefix)


def temporary_disk() -> Path:
    """The temporary folder, unless that is memory too, where a spill would free nothing."""
    with disk_errors("the temporary folder (TMPDIR)"):
        usual = tempfile.gettempdir()
        kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    for place in (usual, *OTHER_PLACES):
        folder = Path(os.path.expanduser(place)).resolve()  # noqa: PTH111 (there may be no home)
        kind = next((kinds[each] for each in (folder, *folder.parents) if each in kinds), None)
        if kind not in IN_MEMORY and os.access(folder, os.W_OK | os.X_OK):
            return folder
    raise StoreError(
        f"there is no disk for temporary files: {usual} and {' and '.join(OTHER_PLACES)} are in "
        "memory or cannot be written; point TMPDIR at a disk. For spills, a store or more "
        "`memory` will also do"
    )


def _lock(folder: Path) -> int:
    """An engine holds this lock on its spill folder for as long as it lives."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path, lock: int, process: int) -> None:
    if os.getpid() == process:  # A forked child that exits runs its parent's finalisers.
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


def _remove_orphans(parent: Path, prefix: str) -> None:
    """Remove the folders of engines that were killed."""
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError):
            # An empty one may be so new that its engine has yet to lock it.
            if folder.stat().st_uid == os.getuid() and any(folder.iterdir()):
                _remove(folder, _lock(folder), os.getpid())
