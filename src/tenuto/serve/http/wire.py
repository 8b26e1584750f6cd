"""JSON in, within limits, and server-sent events out."""

import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tenuto.memory.budget import format_size
from tenuto.serve.http.context import context_in
from tenuto.serve.http.errors import Refusal, as_refusal, invalid, to_json

MAX_BODY_BYTES = 8 * 2**20
MEDIA_BODY_BYTES = 64 * 2**20
"""The limit instead, for a model that takes images or audio."""
MAX_NESTING = 64

Emit = Callable[[str], Awaitable[None]]
DONE = "data: [DONE]\n\n"


async def read_body(request: Request, limit: int) -> AsyncIterator[bytes]:
    refusal = Refusal(413, "too_large", f"the body is over the limit of {format_size(limit)}")
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    received = 0
    async for chunk in request.stream():
        if (received := received + len(chunk)) > limit:
            raise refusal
        yield chunk


class _JsonRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            chunks = read_body(self, self.app.state.max_body_bytes)
            self._body = b"".join([chunk async for chunk in chunks])
        return self._body

    async def json(self) -> Any:
        body = await self.body()
        # The room for media is for long strings. As many small values would stall every reply.
        if len(body) > MAX_BODY_BYTES and body.count(b",") > MAX_BODY_BYTES // 8:
            raise Refusal(413, "too_large", "the body holds too many values; send it in parts")
        try:
            value = json.loads(body)
        except ValueError as error:
            raise invalid(f"the body is not JSON: {error}") from None
        except RecursionError:
            raise _too_deep() from None
        _check(value)
        return value


def _check(body: object) -> None:
    """Python's parser lets through infinities and half characters, which nothing else takes."""
    level = [body]
    for _ in range(MAX_NESTING + 1):
        inner: list[object] = []
        for value in level:
            if isinstance(value, str):
                if not value.isascii() and value.encode(errors="replace").decode() != value:
                    raise invalid("the body holds half of a surrogate pair; send valid Unicode")
            elif isinstance(value, dict):
                inner += (*value, *value.values())
            elif isinstance(value, list):
                inner += value
            elif isinstance(value, float) and not math.isfinite(value):
                raise invalid(f"the body holds {value}, which is not a JSON number")
        if not (level := inner):
            return
    raise _too_deep()


def _too_deep() -> Refusal:
    return invalid(f"the body nests deeper than the limit of {MAX_NESTING} levels")


class JsonRoute(APIRoute):
    """Reads a body as JSON whatever its Content-Type says, so that a plain `curl -d` works."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handle(_JsonRequest(request.scope, request.receive))

        return handler


def event(data: object) -> str:
    return f"data: {to_json(data)}\n\n"


class EventStream(Response):
    """Sends what `produce` emits. Until the first event, a failure is still an HTTP status."""

    def __init__(
        self,
        produce: Callable[[Emit], Awaitable[None]],
        on_failure: Callable[[Refusal], str] = lambda refusal: event(refusal.body),
    ) -> None:
        self._produce, self._on_failure = produce, on_failure
        self.background = None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-store"),
            (b"x-accel-buffering", b"no"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def emit(text: str) -> None:
            nonlocal started
            if not started:
                started = True
                start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                await send(start)
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        try:
            await self._produce(emit)
        except Exception as error:
            if not started:
                raise
            refusal = as_refusal(error)
            context_in(scope).status = refusal.status_code
            await emit(self._on_failure(refusal))
        await send({"type": "http.response.body", "body": b""})
