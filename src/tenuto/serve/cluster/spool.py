"""Keeps an upload on disk until its replica takes it.

Ray's proxy reads a body as fast as it comes, and queues in memory all that a front has not read.
"""

import asyncio
import io
import tempfile
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tenuto.engine.persistence.spill_folder import temporary_disk
from tenuto.errors import StoreError

CHUNK_BYTES = 2**20


class SpoolMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._folder = None
        with suppress(StoreError):  # A front with no disk at all still has to serve.
            self._folder = str(temporary_disk())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        with tempfile.SpooledTemporaryFile(CHUNK_BYTES, prefix="tenuto-", dir=self._folder) as file:
            spool = _Spool(file, receive)
            try:
                await self._app(scope, spool.receive, send)
            finally:
                spool.filling.cancel()


class _Spool:
    def __init__(self, file: "tempfile.SpooledTemporaryFile[bytes]", receive: Receive) -> None:
        self._file, self._written, self._read = file, 0, 0
        self._more_to_write = self._more_to_read = True
        self._changed = asyncio.Event()
        self.filling = asyncio.create_task(self._fill(receive))
        self.filling.add_done_callback(lambda _: self._changed.set())

    async def receive(self) -> Message:
        while not self.filling.done():
            if self._read < self._written or (self._more_to_read and not self._more_to_write):
                self._file.seek(self._read)
                body = self._file.read(CHUNK_BYTES)
                self._read += len(body)
                self._more_to_read = self._more_to_write or self._read < self._written
                return {"type": "http.request", "body": body, "more_body": self._more_to_read}
            self._changed.clear()
            await self._changed.wait()
        return self.filling.result()

    async def _fill(self, receive: Receive) -> Message:
        """Ends with the client's leaving."""
        while (message := await receive())["type"] == "http.request":
            self._file.seek(0, io.SEEK_END)
            self._written += self._file.write(message.get("body", b""))
            self._more_to_write = message.get("more_body", False)
            self._changed.set()
        return message
