"""An engine's verbs, on a server."""

import os
import secrets
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from tenuto.client.session import RemoteSession, info_of
from tenuto.client.stream import RemoteStream
from tenuto.client.temporary import TemporarySessions
from tenuto.client.transport import Transport, session_path
from tenuto.engine.batches import raise_first, unpack_turns
from tenuto.engine.stats import SessionInfo
from tenuto.errors import InvalidInput, NotFound
from tenuto.media.files import open_file

PAGE = 1000
TURNS_AT_ONCE = 64
CHUNK_BYTES = 2**20


class Client:
    """Thread-safe. `timeout` is the most seconds to wait for an answer or an output."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidInput(f"timeout must be seconds above 0, not {timeout!r:.80}")
        self._transport = Transport(url, api_key, timeout)
        self._temporary = TemporarySessions(self._transport)
        self._streams: weakref.WeakSet[RemoteStream] = weakref.WeakSet()
        self._close = weakref.finalize(
            self, _close, os.getpid(), self._streams, self._temporary, self._transport
        )

    def session(
        self, id: str | None = None, *, create: bool = True, exist_ok: bool = True, **settings: Any
    ) -> RemoteSession:
        """The session with this id, new or resumed; with no id, a temporary one."""
        if not create:
            if id is None:
                raise NotFound("there is no session None")
            self._transport.call("GET", session_path(id), params={"messages": False})
            if exist_ok and not settings:
                return RemoteSession(self, id, temporary=False)
        return self._created("sessions", id=id, exist_ok=exist_ok, settings=settings)

    def sessions(self, *, after: str = "", limit: int | None = None) -> list[SessionInfo]:
        """In the order of their ids. For a page, give the last id of the one before as `after`."""
        if limit is not None and not (type(limit) is int and limit > 0):
            raise InvalidInput(f"limit must be a whole number above 0, not {limit!r:.80}")
        self._temporary.sweep()
        found: list[SessionInfo] = []
        while len(found) != limit:
            wanted = PAGE if limit is None else min(PAGE, limit - len(found))
            page = self._transport.call("GET", "sessions", params={"after": after, "limit": wanted})
            found += map(info_of, page["data"])
            if not page["has_more"]:
                break
            after = page["last_id"]
        return found

    def load(self, path: str | os.PathLike[str], id: str | None = None) -> RemoteSession:
        """A new session from a file on this machine that `save` wrote."""
        named = f"sess_{secrets.token_hex(12)}" if id is None else id
        with open_file(Path(path)) as file:
            chunks = iter(partial(file.read, CHUNK_BYTES), b"")
            self._transport.call("PUT", f"{session_path(named)}/snapshot", content=chunks)
        return RemoteSession(self, named, temporary=id is None)

    def erase(self, id: str) -> None:
        """As `delete(erase=True)`, even if the session is damaged or already deleted."""
        with suppress(NotFound):
            RemoteSession(self, id, temporary=False).delete(erase=True)

    def send_all(
        self, turns: Iterable[Sequence[Any]], *, return_exceptions: bool = False, **options: Any
    ) -> list[Any]:
        """As `Engine.send_all`: the turns run together, and each commits on its own."""
        requests = unpack_turns(turns, RemoteSession, options)
        with ThreadPoolExecutor(TURNS_AT_ONCE) as pool:
            calls = [pool.submit(each.send, content, **own) for each, content, own in requests]
        results = [call.exception() or call.result() for call in calls]
        return results if return_exceptions else raise_first(results)

    def stats(self) -> SimpleNamespace:
        """What `/v1/stats` shows to this tenant."""
        return SimpleNamespace(**self._transport.call("GET", "stats"))

    def close(self) -> None:
        """Close its streams, and delete its temporary sessions."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _verbs(self) -> list[str]:
        return list(self._transport.call("GET", "verbs")["data"])

    def _created(self, path: str, **fields: Any) -> RemoteSession:
        self._temporary.sweep()
        id = self._transport.post(path, **fields)["id"]
        return RemoteSession(self, id, temporary=fields["id"] is None)


def _close(
    pid: int, streams: Iterable[RemoteStream], temporary: TemporarySessions, transport: Transport
) -> None:
    if pid != os.getpid():  # A forked child's exit must leave its parent's sessions alone.
        return
    for stream in list(streams):
        stream.close()
    temporary.delete_all()
    transport.close()
