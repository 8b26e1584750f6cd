"""Runs an app in this process until a signal asks it to stop."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from tenuto.errors import InvalidInput

BACKLOG = 2048
DESCRIPTORS = 10_240
MAX_WEBSOCKET_MESSAGE = 256 * 2**20


def bind(host: str, port: int) -> socket.socket:
    """Claims the port before a model is loaded. Connections are refused until `run`."""
    # macOS starts a process with room for 256 connections and files in all.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < DESCRIPTORS:
        most = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(DESCRIPTORS, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4 first.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        message = f"cannot listen on {host}:{port} ({error}); choose another --host or --port"
        raise InvalidInput(message) from error
    return listener


def listen(listener: socket.socket) -> str:
    """Start taking connections, and give the URL."""
    listener.listen(BACKLOG)
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def configure(app: ASGIApp, drain_seconds: int) -> uvicorn.Config:
    async def quietly(scope: Scope, receive: Receive, send: Send) -> None:
        # Uvicorn cancels what outlasts the drain, and would then log that as a crash.
        with suppress(asyncio.CancelledError):
            await app(scope, receive, send)

    return uvicorn.Config(
        quietly,
        backlog=BACKLOG,
        log_config=None,
        access_log=False,
        lifespan="off",
        proxy_headers=False,
        timeout_keep_alive=75,  # Longer than clients keep theirs, so none reuses a closing one.
        timeout_graceful_shutdown=drain_seconds,
        ws_max_size=MAX_WEBSOCKET_MESSAGE,
        ws_per_message_deflate=False,
    )


def run(
    app: ASGIApp,
    listener: socket.socket,
    drain_seconds: int,
    close: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """On SIGTERM or Ctrl-C, stop accepting, let requests finish for a while, and return.

    `close` runs last on the app's loop.
    """
    # Uvicorn raises the signal again when it is done, which must not cut short the engine's close.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    server = _RestingServer(configure(app, drain_seconds), close)
    logging.getLogger("tenuto.serve").info("serving on %s", listen(listener))
    server.run([listener])


class _RestingServer(uvicorn.Server):
    """Uvicorn's own loop wakes ten times a second to see whether it should stop."""

    def __init__(
        self, config: uvicorn.Config, close: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        super().__init__(config)
        self._close = close
        self._wake: Callable[[], object] = lambda: None

    async def main_loop(self) -> None:
        signalled = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, signalled.set)
        if not self.should_exit:
            await signalled.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if self._close:
            await self._close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._wake()


class EmbeddedServer(_RestingServer):
    """In a process whose signals are another's."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def stop(self) -> None:
        self.should_exit = True
        self._wake()
