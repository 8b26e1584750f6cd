"""What a folder's store and a snapshot file both need of the disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenuto.errors import StoreError


@contextmanager
def disk_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"cannot use {path}: {error.strerror or error}; check the path, its permissions and "
            "the disk's free space, then try again"
        ) from error


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
