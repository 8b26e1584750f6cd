"""A folder that acts as a small disk, since a test may not be allowed to mount one."""

import errno
import os
import secrets
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from tenuto.store.backend import BLOCK_BYTES, CHUNKS, PREFIXES


def no_space():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def used_by(folder):
    sizes = {}
    for path in Path(folder).rglob("*/*"):
        with suppress(FileNotFoundError):
            status = path.stat()
            sizes[status.st_ino] = -(-status.st_size // BLOCK_BYTES) * BLOCK_BYTES
    return sum(sizes.values())


class _File:
    def __init__(self, file, write):
        self._file, self._write = file, write

    def write(self, data):
        return self._write(lambda: self._file.write(data), memoryview(data).nbytes)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()


def writes_through(folder, write):
    """Each write to a new file in the folder becomes `write(call, nbytes)`."""
    real = Path.open

    def open(path, mode="r", *arguments, **options):
        file = real(path, mode, *arguments, **options)
        return _File(file, write) if mode in ("xb", "wb") and path.is_relative_to(folder) else file

    return patch.object(Path, "open", open)


@contextmanager
def small_disk(folder, size, *, is_quota=False):
    """A quota does not show in the free space."""

    def write(call, nbytes):
        if nbytes and used_by(folder) + nbytes > size:
            raise no_space()
        return call()

    def usage(path):
        return SimpleNamespace(total=size, free=max(size - used_by(folder), 0))

    with (
        writes_through(folder, write),
        patch.object(shutil, "disk_usage", shutil.disk_usage if is_quota else usage),
    ):
        yield


def fill_with_litter(store, nbytes):
    """A block of cached prefix, and the rest as garbage."""
    if nbytes >= 2 * BLOCK_BYTES:
        name = f"{secrets.token_hex(32)}-{secrets.token_hex(32)}"
        store.backend.put(PREFIXES, {name: bytes(BLOCK_BYTES)})
        store.backend.put(CHUNKS, {f"{secrets.token_hex(16)}-0": bytes(nbytes - BLOCK_BYTES)})
