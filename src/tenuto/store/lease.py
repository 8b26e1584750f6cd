"""A bucket has no locks, so a process shows that it is alive by writing an object again."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from tenuto.errors import StoreError

RENEW_SECONDS = 3600.0


class Lease:
    """Calls `renew`, a method, until it is ended or the method's object is dropped."""

    def __init__(self, renew: Callable[[str], None], name: str) -> None:
        self._ended = threading.Event()
        weakref.finalize(self, self._ended.set)
        self._thread = threading.Thread(
            target=_keep_renewing,
            args=(weakref.WeakMethod(renew), name, self._ended),
            name="tenuto-lease",
            daemon=True,
        )
        self._thread.start()

    def end(self) -> None:
        """Once this returns, no renewal is under way."""
        self._ended.set()
        self._thread.join()


def _keep_renewing(
    method: "weakref.WeakMethod[Callable[[str], None]]", name: str, ended: threading.Event
) -> None:
    while not ended.wait(RENEW_SECONDS) and (renew := method()):
        with suppress(StoreError):  # A collector outwaits many that fail.
            renew(name)
        del renew
