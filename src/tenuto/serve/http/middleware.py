"""What every request passes through: access, a watch for its client leaving, and one log line."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable
from typing import TypeVar
from urllib.parse import quote, unquote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tenuto.models.adapters import names_only
from tenuto.serve.http.access import Access
from tenuto.serve.http.context import AFFINITY_KEY, CONTEXT_KEY, RequestContext, context_in
from tenuto.serve.http.errors import Refusal, as_refusal, shutting_down
from tenuto.serve.monitoring.metrics import Metrics

CLIENT_LEFT = 499
PATIENCE_SECONDS = 60
"""How long a client may send none of its body, or take none of its answer."""
_PUBLIC = re.compile(r"/|/healthz?|/openapi\.json|/docs|/(docs|static)/[^/]+")
_POLLED = ("/health", "/healthz", "/metrics", "/v1/stats", "/v1/sessions")

_log = logging.getLogger("tenuto.serve")

Result = TypeVar("Result")


class AccessMiddleware:
    def __init__(
        self, app: ASGIApp, access: Access, metrics: Metrics, in_progress: set[RequestContext]
    ) -> None:
        self._app, self._access = app, access
        self._metrics, self._in_progress = metrics, in_progress

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        context = RequestContext(affinity_key=scope.get(AFFINITY_KEY, ""))
        scope = {**scope, "path": _with_escapes(scope), "route": None, CONTEXT_KEY: context}
        before = names_only.set(True)
        try:
            self._admit(scope, context)
            if scope["type"] == "http":
                self._in_progress.add(context)
                await until_client_leaves(self._app, scope, receive, send)
            else:
                context.status = 101
                await self._app(scope, receive, send)
        except ClientDisconnect:
            context.status = CLIENT_LEFT
        except asyncio.CancelledError:
            await _refuse(shutting_down(), scope, receive, send)
            raise
        except Exception as error:
            await _refuse(as_refusal(error), scope, receive, send)
        finally:
            names_only.reset(before)
            self._in_progress.discard(context)
            self._record(scope, context)

    def _admit(self, scope: Scope, context: RequestContext) -> None:
        headers = Headers(scope=scope)
        self._access.check_site(headers, arrived_at(scope))
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if scope["type"] == "websocket" or not _PUBLIC.fullmatch(path):
            context.tenant = self._access.identify(headers)

    def _record(self, scope: Scope, context: RequestContext) -> None:
        route = getattr(scope["route"], "path", "other")
        status = context.status or CLIENT_LEFT
        self._metrics.requests.labels(route, status).inc()
        notes = {"tenant": context.tenant} | context.notes if context.tenant else context.notes
        # Probes and the dashboard ask every second or so, which would drown the rest.
        is_poll = status == 200 and route in _POLLED
        _log.log(
            logging.DEBUG if is_poll and scope["method"] != "POST" else logging.INFO,
            "%s %s %d %.0fms%s",
            scope.get("method", "WebSocket"),
            quote(scope["path"][:200], safe="/%", errors="replace"),
            status,
            (time.perf_counter() - context.began) * 1000,
            "".join(f" {name}={value}" for name, value in notes.items()),
        )


def arrived_at(scope: Scope) -> str:
    """The address of this machine to which the client connected, if the server says."""
    return str((scope.get("server") or [""])[0])


def _with_escapes(scope: Scope) -> str:
    """ASGI decodes a path whole, but a slash or a newline in a session id must stay escaped."""
    raw = (scope.get("raw_path") or b"").decode("latin-1")
    before, marker, after = raw.partition("/v1/")
    if not marker:
        return str(scope["path"])
    tail = marker + after
    return str(scope["path"]).removesuffix(unquote(tail)) + tail if before else tail


async def _refuse(refusal: Refusal, scope: Scope, receive: Receive, send: Send) -> None:
    context = context_in(scope)
    answered, context.status = bool(context.status), refusal.status_code
    if answered:
        return
    if scope["type"] == "http" or "websocket.http.response" in scope.get("extensions", {}):
        await refusal.response()(scope, receive, send)
    else:
        await send({"type": "websocket.close"})


async def until_client_leaves(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run the app, and cancel it if the client stalls, or hangs up after sending its body."""
    context = context_in(scope)
    watcher: asyncio.Task[None] | None = None
    reason: Exception | None = None

    def give_up(why: Exception) -> None:
        nonlocal reason
        if reason is None:
            reason = why
            leaving.reschedule(0)

    async def from_client(transfer: Awaitable[Result]) -> Result:
        timer = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, lambda: give_up(_stalled()))
        context.transfers += 1
        try:
            return await transfer
        finally:
            context.transfers -= 1
            context.moved = time.perf_counter()
            timer.cancel()

    async def watch() -> None:
        await receive()  # After the body, all that can come is the disconnect.
        give_up(ClientDisconnect())

    async def receive_then_watch() -> Message:
        nonlocal watcher
        message = await (receive() if watcher else from_client(receive()))
        if not message.get("more_body") and watcher is None:
            watcher = asyncio.create_task(watch())
        return message

    async def send_and_note(message: Message) -> None:
        if message["type"] == "http.response.start":
            context.status = message["status"]
        elif watcher and not message.get("more_body"):
            watcher.cancel()
        await from_client(send(message))

    try:
        async with asyncio.timeout(None) as leaving:
            await app(scope, receive_then_watch, send_and_note)
    except TimeoutError:
        if reason is None:
            raise
        raise reason from None
    finally:
        if watcher:
            watcher.cancel()


def _stalled() -> Refusal:
    message = f"the client made no progress for {PATIENCE_SECONDS} seconds; send the request again"
    return Refusal(408, "client_stalled", message, headers={"Connection": "close"})
