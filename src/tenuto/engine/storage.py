"""An engine's one store: the user's, or else a private folder that appears on the first spill."""

import os
import shutil
import tempfile
import threading
import weakref

from tenuto.store import Store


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
                folder = tempfile.mkdtemp(prefix="tenuto-")
                self._remove_folder = weakref.finalize(self, shutil.rmtree, folder, True)
                self._store = Store(folder, sync=False)
            return self._store

    def close(self) -> None:
        if self._store:
            self._store.close()
        if self._remove_folder:
            self._remove_folder()
