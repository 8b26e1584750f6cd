"""An engine's one store: the user's, or else a private folder that appears on the first spill."""

import fcntl
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from tenuto.store import Store
from tenuto.store.disk import disk_errors

SPILL_PREFIX = "tenuto-spill-"


class Storage:
    def __init__(self, location: str | os.PathLike[str] | None) -> None:
        self.is_private = location is None
        self._store = None if location is None else Store(location)
        self._lock = threading.Lock()
        self._remove_folder: weakref.finalize[..., Storage] | None = None

    @property
    def is_open(self) -> bool:
        return self._store is not None

    def open(self) -> Store:
        with self._lock:
            if self._store is None:
                with disk_errors("the temporary folder (TMPDIR)"):
                    folder = Path(tempfile.mkdtemp(prefix=SPILL_PREFIX))
                    lock = _lock(folder)
                self._remove_folder = weakref.finalize(self, _remove, folder, lock)
                self._store = Store(folder, sync=False)
                _remove_orphans(folder.parent)
            return self._store

    def close(self) -> None:
        if self._store:
            self._store.close()
        if self._remove_folder:
            self._remove_folder()


def _lock(folder: Path) -> int:
    """An engine holds this lock on its spill folder for as long as it lives."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path, lock: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)


def _remove_orphans(parent: Path) -> None:
    """Remove the folders of engines that were killed."""
    for folder in parent.glob(f"{SPILL_PREFIX}*"):
        with suppress(OSError):
            # An empty one may be so new that its engine has yet to lock it.
            if folder.stat().st_uid == os.getuid() and any(folder.iterdir()):
                _remove(folder, _lock(folder))
