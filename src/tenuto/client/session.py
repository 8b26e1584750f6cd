"""The handle on one session of a server."""

from __future__ import annotations

import os
import weakref
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self

from tenuto.client.channel import Channel
from tenuto.client.stream import RemoteStream
from tenuto.client.transport import segment, session_path
from tenuto.engine.stats import ObjectInfo, SessionInfo
from tenuto.errors import InvalidInput, require_bool
from tenuto.store.disk import disk_errors
from tenuto.store.snapshot import staging

if TYPE_CHECKING:
    from tenuto.client.client import Client


class RemoteSession:
    """Get one from `Client.session`. It has the members of `Session`, and each asks the server."""

    def __init__(self, client: Client, id: str, *, temporary: bool) -> None:
        self.id = id
        self._client, self._transport, self._path = client, client._transport, session_path(id)
        self._temporary = temporary
        self._streams: weakref.WeakSet[RemoteStream] = weakref.WeakSet()
        if temporary:
            client._temporary.add(id, self)

    @property
    def info(self) -> SessionInfo:
        return info_of(self._transport.call("GET", self._path, params={"messages": False}))

    @property
    def turns(self) -> int:
        return self.info.turns

    @property
    def resident(self) -> bool:
        return self.info.resident

    @property
    def nbytes(self) -> int:
        return int(self._state()["nbytes"])

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(self.view("messages"))

    @property
    def token_ids(self) -> list[int]:
        return list(self.view("tokens").tolist())

    def view(self, name: str) -> Any:
        path = f"{self._path}/state/{segment(name, 'the name of a state object')}"
        return self._transport.call("GET", path)["value"]

    def describe_state(self) -> list[ObjectInfo]:
        objects = self._state()["objects"]
        return [ObjectInfo(each["name"], each["kind"], each["nbytes"]) for each in objects]

    def send(self, content: Any = None, **options: Any) -> Any:
        return RemoteVerb(self, "send")(content, **options)

    def stream(
        self, content: Any = None, *, ahead: int | None = None, **options: Any
    ) -> RemoteStream:
        return RemoteVerb(self, "send").stream(content, ahead=ahead, **options)

    def fork(self, id: str | None = None, *, at: int | None = None) -> RemoteSession:
        return self._client._created(f"{self._path}/fork", id=id, at=at)

    def adopt(self, fork: RemoteSession) -> None:
        if not isinstance(fork, RemoteSession) or fork._transport.url != self._transport.url:
            raise InvalidInput(f"a session adopts another of the same server, not {fork!r:.80}")
        self._transport.post(f"{self._path}/adopt", fork=fork.id)

    def rewind(
        self, turns: int | None = None, *, to: int | None = None, if_turns: int | None = None
    ) -> None:
        turns = 1 if turns is None and to is None else turns
        self._transport.post(f"{self._path}/rewind", turns=turns, to=to, if_turns=if_turns)

    def reset(self) -> None:
        self._transport.post(f"{self._path}/reset")

    def suspend(self) -> None:
        self._transport.post(f"{self._path}/suspend")

    def save(self, path: str | os.PathLike[str]) -> None:
        """To a file on this machine, which is replaced only once all has arrived."""
        download = self._transport.open("GET", f"{self._path}/snapshot")
        with staging(path) as (staged, target), download as response, disk_errors(target):
            staged.file.writelines(response.iter_bytes())
            staged.commit()

    def delete(self, *, erase: bool = False) -> None:
        require_bool("erase", erase)
        self._transport.call("DELETE", self._path, params={"erase": erase})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._temporary:
            for stream in list(self._streams):
                stream.close()
            self._client._temporary.delete(self.id)

    def __getattr__(self, name: str) -> RemoteVerb:
        if name.startswith("_") or name not in self._client._verbs:
            raise AttributeError(f"a session of this model has no {name!r}")
        return RemoteVerb(self, name)

    def __repr__(self) -> str:
        return f"<RemoteSession {self.id!r}>"

    def _state(self) -> Any:
        return self._transport.call("GET", f"{self._path}/state", params={"previews": False})


class RemoteVerb:
    def __init__(self, session: RemoteSession, name: str) -> None:
        self._session, self._name = session, name

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        session = self._session
        path = f"{session._path}/verbs/{segment(self._name, 'a verb')}"
        return session._transport.post_values(path, arguments=[*arguments], options=options)[
            "reply"
        ]

    def stream(self, /, *arguments: Any, ahead: int | None = None, **options: Any) -> RemoteStream:
        session = self._session
        call = {"verb": self._name, "arguments": [*arguments], "options": options, "ahead": ahead}
        stream = RemoteStream(Channel(session._transport, f"{session._path}/stream"), session, call)
        session._streams.add(stream)
        session._client._streams.add(stream)
        return stream


def info_of(described: dict[str, Any]) -> SessionInfo:
    known = {each.name: described[each.name] for each in fields(SessionInfo)}
    known["ancestors"] = tuple(map(tuple, known["ancestors"]))
    return SessionInfo(**known)
