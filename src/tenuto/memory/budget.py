"""The one limit over pages, buffers, history and caches."""

import re
import threading
from collections.abc import Callable

from tenuto.errors import InvalidInput, OverBudget

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str, option: str = "memory", least: int = 1) -> int:
    """Bytes from a count, or from text such as "512MB" or "2GiB"."""
    nbytes = size if type(size) is int else -1
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        nbytes = int(float(number) * (1024 if binary else 1000) ** power)
    if nbytes < least:
        raise InvalidInput(f'{option} must be a number of bytes or text like "2GiB", not {size!r}')
    return nbytes


def format_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} bytes"


class Budget:
    """Counts bytes and refuses to pass `limit`.

    `resident` bytes belong to sessions. `droppable` bytes are pages that no session holds:
    spare ones and cached prefixes.
    """

    def __init__(self, limit: int, drop: Callable[[], bool]) -> None:
        self.limit = limit
        self.resident = 0
        self.droppable = 0
        # Reentrant, because garbage collection can release bytes inside any locked section.
        self.lock = threading.RLock()
        self._drop = drop
        self.relieve: Callable[[int], bool] = lambda nbytes: False
        """Shrinks `resident` towards room for this much; False if there is no way left."""

    @property
    def available(self) -> int:
        return self.limit - self.resident

    def make_room(self, nbytes: int) -> bool:
        """Whether `nbytes` more would fit, after relieving as much as that takes."""
        if nbytes > self.limit:
            return False
        while nbytes > self.available:
            if not self.relieve(nbytes):
                return nbytes <= self.available
        return True

    def try_charge(self, nbytes: int) -> bool:
        with self.lock:
            fits = self.resident + self.droppable + nbytes <= self.limit
            if fits:
                self.resident += nbytes
            return fits

    def reclaim(self, nbytes: int) -> None:
        """Take one step towards room for `nbytes`, or raise if there is none to be had."""
        if not self.make_room(nbytes):
            raise self.refusal(nbytes)
        self._drop()

    def charge(self, nbytes: int) -> None:
        while not self.try_charge(nbytes):
            self.reclaim(nbytes)

    def release(self, nbytes: int) -> None:
        with self.lock:
            self.resident -= nbytes

    def refusal(self, nbytes: int) -> OverBudget:
        return OverBudget(
            f"this needs {format_size(nbytes)}, and {format_size(self.available)} of the "
            f"{format_size(self.limit)} budget is available; raise `memory` or send less"
        )
