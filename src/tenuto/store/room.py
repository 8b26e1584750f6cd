"""A disk that is short of space: cached prefixes and garbage give way to sessions."""

import threading
from collections.abc import Callable
from contextlib import suppress

from tenuto.errors import CorruptSnapshot, StoreError
from tenuto.store.backend import Backend, R
from tenuto.store.disk import is_full

# Prefixes leave this much of a disk free, whichever is less.
RESERVE_SHARE = 0.1
RESERVE_BYTES = 2 * 2**30


def shortfall(backend: Backend) -> int:
    """How many bytes the disk lacks of its reserve."""
    if (space := backend.space()) is None:
        return 0
    return max(min(int(space.total * RESERVE_SHARE), RESERVE_BYTES) - space.free, 0)


class Room:
    """`remedies` each free some of the disk, and come in the order of their cost."""

    def __init__(self, *remedies: Callable[[], object]) -> None:
        self._remedies = remedies
        self._one_at_a_time = threading.Lock()

    def insist(self, write: Callable[[], R]) -> R:
        """Do a write that is safe to repeat, making room for it if the disk is full."""
        for remedy in self._remedies:
            try:
                return write()
            except StoreError as error:
                if not is_full(error):
                    raise
            with self._one_at_a_time, suppress(StoreError, CorruptSnapshot):
                remedy()
        return write()
