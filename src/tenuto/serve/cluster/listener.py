"""A replica's own port, which admits only what a front has relayed."""

import asyncio
import secrets
from contextlib import suppress
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tenuto.serve import process
from tenuto.serve.http.context import AFFINITY_KEY
from tenuto.serve.http.errors import Refusal

HEADER = "x-tenuto-relay"
CLOSING_SECONDS = 2


class Address(NamedTuple):
    url: str
    secret: str

    def header(self, affinity_key: str, arrived_at: str) -> tuple[str, str]:
        return HEADER, f"{self.secret},{affinity_key},{arrived_at}"


class ReplicaListener:
    """Listens on the running loop until `close`."""

    def __init__(self, app: ASGIApp, host: str) -> None:
        self._app, self._requests, self._idle = app, 0, asyncio.Event()
        self._idle.set()
        listener = process.bind(host, 0)
        self.address = Address(process.listen(listener), secrets.token_hex(16))
        self._server = process.EmbeddedServer(process.configure(self._admit, CLOSING_SECONDS))
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def close(self, drain_seconds: float = 0) -> None:
        """Requests and robots have that long to finish."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), drain_seconds)
        self._server.stop()
        await self._serving

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        secret, _, rest = Headers(scope=scope).get(HEADER, "").partition(",")
        if not secrets.compare_digest(secret.encode(), self.address.secret.encode()):
            refusal = Refusal(403, "not_relayed", "this is one replica; use the cluster's address")
            await refusal.response()(scope, receive, send)
            return
        # The app judges a request's host name by the address at which the client arrived.
        affinity_key, _, arrived_at = rest.partition(",")
        scope = {**scope, "server": (arrived_at, None), AFFINITY_KEY: affinity_key}
        self._requests += 1
        self._idle.clear()
        try:
            await self._app(scope, receive, send)
        finally:
            self._requests -= 1
            if not self._requests:
                self._idle.set()
