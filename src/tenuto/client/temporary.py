"""Sessions that were given no id. The server names and keeps them, so the client deletes them."""

import weakref
from collections import deque
from contextlib import suppress

from tenuto.client.transport import Transport, session_path
from tenuto.errors import Disconnected, NotFound, TenutoError


class TemporarySessions:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._ids: set[str] = set()
        self._abandoned: deque[str] = deque()
        """Those whose handles were garbage collected, which is no time for a request."""

    def add(self, id: str, handle: object) -> None:
        self._ids.add(id)
        weakref.finalize(handle, self._abandoned.append, id).atexit = False

    def delete(self, id: str) -> None:
        if id in self._ids:
            with suppress(NotFound):
                self._transport.call("DELETE", session_path(id))
            self._ids.discard(id)

    def sweep(self) -> None:
        """One that cannot be deleted now is tried again by `delete_all`."""
        with suppress(IndexError):
            while id := self._abandoned.popleft():
                with suppress(TenutoError):
                    self.delete(id)

    def delete_all(self) -> None:
        for id in list(self._ids):
            try:
                self.delete(id)
            except Disconnected:
                return
            except TenutoError:  # Another program is using it.
                continue
