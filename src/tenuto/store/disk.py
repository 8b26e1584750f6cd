"""What a folder's store and a snapshot file both need of the disk."""

import errno
import fcntl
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


def is_full(error: BaseException | None) -> bool:
    """Whether the cause of an error is a full disk or quota."""
    while error and not isinstance(error, OSError):
        error = error.__cause__
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def sync(descriptor: int) -> None:
    """Make a file durable, with all that `fsync` has been asked for before."""
    # On macOS, fsync leaves the bytes in the drive's cache. Some file systems offer no more.
    if command := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, command)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
