"""A WebSocket as two queues, each bounded in bytes."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from tenuto.serve.http import middleware
from tenuto.serve.http.errors import as_refusal, to_json
from tenuto.serve.http.frames import receive_frame

BACKLOG_BYTES = 4 * 2**20
FRAME_BYTES = 128
"""About what a waiting frame costs beside its contents."""


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class _Backlog:
    def __init__(self) -> None:
        self.frames: deque[str | bytes] = deque()
        self._bytes, self._ended, self._changed = 0, False, asyncio.Event()

    def put(self, frame: str | bytes) -> None:
        if not self._ended:
            self.frames.append(frame)
            self._bytes += len(frame) + FRAME_BYTES
            self._changed.set()

    async def take(self) -> str | bytes | None:
        """None once it has ended and is empty."""
        await self._until(lambda: bool(self.frames))
        if not self.frames:
            return None
        self._bytes -= len(self.frames[0]) + FRAME_BYTES
        self._changed.set()
        return self.frames.popleft()

    async def room(self) -> None:
        await self._until(lambda: self._bytes < BACKLOG_BYTES)

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not (self._ended or holds()):
            self._changed.clear()
            await self._changed.wait()


class Channel:
    """`emit` never waits, so that a run of events goes out with no other among them."""

    def __init__(self, websocket: WebSocket) -> None:
        self._websocket, self._incoming, self._outgoing = websocket, _Backlog(), _Backlog()
        self.is_open = True
        self.receive, self.room = self._incoming.take, self._outgoing.room

    @property
    def has_more(self) -> bool:
        return bool(self._incoming.frames)

    def emit(self, type: str, /, **fields: Any) -> None:
        self._outgoing.put(to_json({"type": type, "event_id": new_id("event"), **fields}))

    def report(self, error: Exception, event_id: str | None = None) -> None:
        self.emit("error", error=as_refusal(error).body["error"] | {"event_id": event_id})

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(error)

    async def run(self) -> None:
        """Returns when the client has left, or has taken nothing for too long."""
        writing = asyncio.create_task(self._write())
        reading = asyncio.create_task(self._read())
        try:
            await asyncio.wait([writing, reading], return_when=asyncio.FIRST_COMPLETED)
        finally:
            writing.cancel()
            reading.cancel()
            self.is_open = False
            self._incoming.end()
            self._outgoing.end()

    async def _read(self) -> None:
        with suppress(WebSocketDisconnect):
            while True:
                self._incoming.put(await receive_frame(self._websocket))
                await self._incoming.room()

    async def _write(self) -> None:
        with suppress(TimeoutError):
            while isinstance(frame := await self._outgoing.take(), str):
                # What a client sent before it left is still to be read.
                with suppress(WebSocketDisconnect, RuntimeError):
                    async with asyncio.timeout(middleware.PATIENCE_SECONDS):
                        await self._websocket.send_text(frame)
