"""A file that takes its place only once it is whole."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from tenuto.store.disk import sync, sync_folder

# Through this, Linux gives a name to an open file that has none.
DESCRIPTORS = Path("/proc/self/fd")


class StagedFile:
    """Where the file system allows, it has no name meanwhile, so a killed writer leaves nothing."""

    def __init__(self, target: Path) -> None:
        self._target = target
        self._staged = target.with_name(f".tenuto-{secrets.token_hex(8)}.partial")
        unnamed = _open_unnamed(target.parent)
        self._has_name = unnamed is None
        self.file = self._staged.open("xb") if unnamed is None else os.fdopen(unnamed, "wb")

    def commit(self) -> None:
        self.file.flush()
        sync(self.file.fileno())
        if not self._has_name:
            descriptors = os.open(DESCRIPTORS, os.O_RDONLY)
            try:
                # Given two plain paths, Python would link the symbolic link itself.
                os.link(str(self.file.fileno()), self._staged, src_dir_fd=descriptors)
            finally:
                os.close(descriptors)
        self._staged.replace(self._target)
        sync_folder(self._target.parent)

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()
        with suppress(OSError):
            self._staged.unlink()


def _open_unnamed(folder: Path) -> int | None:
    if (flag := getattr(os, "O_TMPFILE", None)) and DESCRIPTORS.is_dir():
        with suppress(OSError):  # NFS has no such files. Any other fault meets the named one too.
            return os.open(folder, flag | os.O_WRONLY, 0o666)
    return None
