"""Server-sent events."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tenuto.serve.http.context import context_in
from tenuto.serve.http.errors import Refusal, as_refusal, to_json

QUIET_SECONDS = 4.0
"""The longest that a stream sends nothing. Some clients, such as httpx, give up after 5 s."""

Emit = Callable[[str], Awaitable[None]]
DONE = "data: [DONE]\n\n"
KEEP_ALIVE = ": keep-alive\n\n"
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def event(data: object) -> str:
    return f"data: {to_json(data)}\n\n"


def named_event(data: dict[str, object]) -> str:
    return f"event: {data['type']}\n{event(data)}"


class EventStream(Response):
    """Sends what `produce` emits, and a comment whenever that is nothing for a while.

    Until the first of either, a failure is still an HTTP status.
    """

    def __init__(
        self,
        produce: Callable[[Emit], Awaitable[None]],
        on_failure: Callable[[Refusal], str] = lambda refusal: event(refusal.body),
    ) -> None:
        self._produce, self._on_failure = produce, on_failure
        self.background, self.raw_headers = None, list(_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context, started, sent_at = context_in(scope), False, time.monotonic()
        sending = asyncio.Lock()

        async def emit(text: str) -> None:
            nonlocal started, sent_at
            async with sending:
                if not started:
                    started = True
                    headers = self.raw_headers
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                sent_at = time.monotonic()

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(sent_at + QUIET_SECONDS - time.monotonic())
                if time.monotonic() >= sent_at + QUIET_SECONDS:
                    moved = context.moved
                    await emit(KEEP_ALIVE)
                    context.moved = moved  # The health check must not take this for progress.

        keeping_alive = asyncio.create_task(keep_alive())
        try:
            await self._produce(emit)
        except Exception as error:
            if not started:
                raise
            refusal = as_refusal(error)
            await emit(self._on_failure(refusal))
            context.status = refusal.status_code
        finally:
            keeping_alive.cancel()
        await send({"type": "http.response.body", "body": b""})
