"""Runs an app in this process until a signal asks it to stop."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from tenuto.errors import InvalidInput

MAX_WEBSOCKET_MESSAGE = 256 * 2**20


def bind(host: str, port: int) -> socket.socket:
    """Claims the port before a model is loaded. Connections are refused until `run`."""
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


def run(app: ASGIApp, listener: socket.socket, drain_seconds: int) -> None:
    """On SIGTERM or Ctrl-C, stop accepting, let requests finish for a while, and return."""

    async def quietly(scope: Scope, receive: Receive, send: Send) -> None:
        # Uvicorn cancels what outlasts the drain, and would then log that as a crash.
        with suppress(asyncio.CancelledError):
            await app(scope, receive, send)

    config = uvicorn.Config(
        quietly,
        log_config=None,
        access_log=False,
        lifespan="off",
        proxy_headers=False,
        timeout_keep_alive=75,  # Longer than clients keep theirs, so none reuses a closing one.
        timeout_graceful_shutdown=drain_seconds,
        ws_max_size=MAX_WEBSOCKET_MESSAGE,
        ws_per_message_deflate=False,
    )
    # Uvicorn raises the signal again when it is done, which must not cut short the engine's close.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    logging.getLogger("tenuto.serve").info("serving on http://%s:%d", address, port)
    _RestingServer(config).run([listener])


class _RestingServer(uvicorn.Server):
    """Uvicorn's own loop wakes ten times a second to see whether it should stop."""

    _wake: Callable[[], object] | None = None

    async def main_loop(self) -> None:
        signalled = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, signalled.set)
        if not self.should_exit:
            await signalled.wait()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self._wake:
            self._wake()
