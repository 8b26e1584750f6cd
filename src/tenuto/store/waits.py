"""How long callers have been waiting for the store."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Waits:
    def __init__(self) -> None:
        self._began: dict[object, float] = {}

    @property
    def longest(self) -> float:
        """In seconds, among those still waiting."""
        now = time.monotonic()
        return now - min(self._began.copy().values(), default=now)

    @contextmanager
    def one(self) -> Iterator[None]:
        self._began[wait := object()] = time.monotonic()
        try:
            yield
        finally:
            del self._began[wait]
