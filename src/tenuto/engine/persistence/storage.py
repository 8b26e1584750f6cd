"""An engine's one store: the user's, or else a private folder that appears on the first spill."""

import os
import threading

from tenuto.engine.persistence.spill_folder import SpillFolder
from tenuto.store import Store


class Storage:
    def __init__(self, location: str | os.PathLike[str] | None, prefix_bytes: int) -> None:
        self.is_private = location is None
        self._store = None if location is None else Store(location, prefix_bytes=prefix_bytes)
        self._lock = threading.Lock()
        self._folder: SpillFolder | None = None

    @property
    def is_open(self) -> bool:
        return self._store is not None

    def open(self) -> Store:
        with self._lock:
            if self._store is None:
                self._folder = SpillFolder()
                self._store = Store(self._folder.path, sync=False)
            return self._store

    def close(self) -> None:
        if self._store:
            self._store.close()
        if self._folder:
            self._folder.remove()
