"""A request's body as JSON, within limits that are checked before the work that they bound."""

import json
import math
import re
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response

from tenuto.memory.budget import format_size
from tenuto.serve.http.context import context_of
from tenuto.serve.http.errors import Refusal, invalid
from tenuto.wire.values import MAX_BYTES, MAX_NESTING

MAX_BODY_BYTES = 8 * 2**20
MEDIA_BODY_BYTES = MAX_BYTES
"""The limit instead, for a model that takes images, audio or arrays."""
MAX_VALUES = 1_000_000
"""The parser holds the interpreter's lock throughout, so every stream waits for it."""

# Every value but the first follows one of these marks, outside a string.
_MARKS = (b",", b"[", b"{")
_STRING_OR_MARK = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([,\[{])', re.DOTALL)


async def read_body(request: Request, limit: int) -> AsyncIterator[bytes]:
    refusal = Refusal(413, "too_large", f"the body is over the limit of {format_size(limit)}")
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    received = 0
    async for chunk in request.stream():
        if (received := received + len(chunk)) > limit:
            raise refusal
        yield chunk


def parse(body: bytes) -> Any:
    if sum(map(body.count, _MARKS)) > MAX_VALUES:  # Most of them may be in strings.
        _count_values(body)
    try:
        value = json.loads(body)
    except ValueError as error:
        raise invalid(f"the body is not JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    _check(value)
    return value


def _count_values(body: bytes) -> None:
    marks = strings = 0
    for found in _STRING_OR_MARK.finditer(body):
        marks += found.lastindex is not None
        strings += found.lastindex is None
        if marks > MAX_VALUES or strings > 2 * MAX_VALUES:  # A value may have a name.
            message = f"the body holds over {MAX_VALUES:,} values; send it in parts"
            raise Refusal(413, "too_large", message)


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


class _JsonRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            chunks = read_body(self, self.app.state.max_body_bytes)
            self._body = b"".join([chunk async for chunk in chunks])
            context_of(self).body_bytes = len(self._body)
        return self._body

    async def json(self) -> Any:
        body = await self.body()
        return await context_of(self).off_loop(parse, body)


class JsonRoute(APIRoute):
    """Reads a body as JSON whatever its Content-Type says, so that a plain `curl -d` works."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handle(_JsonRequest(request.scope, request.receive))

        return handler
