"""A session's stream over a WebSocket. An output is read when the client says that it was."""

import asyncio
from contextlib import suppress
from typing import Any, Literal

from fastapi import APIRouter
from starlette.websockets import WebSocket, WebSocketDisconnect

from tenuto.engine.scheduling.outbox import array_bytes
from tenuto.engine.sessions.async_stream import AsyncStream
from tenuto.memory.budget import format_size
from tenuto.ops.model import SideEvent
from tenuto.ops.reply import Reply
from tenuto.serve.http.bodies import Body
from tenuto.serve.http.context import SMALL_BODY_BYTES, context_of
from tenuto.serve.http.errors import Refusal, as_refusal, to_json
from tenuto.serve.http.frames import receive_frame
from tenuto.serve.http.json_body import parse
from tenuto.serve.http.middleware import CLIENT_LEFT, PATIENCE_SECONDS
from tenuto.serve.service import Service
from tenuto.serve.sessions.values import checked, decode
from tenuto.serve.sessions.verbs import Arguments, Verbs, already_ran, model_errors
from tenuto.wire.values import pack, plain


class Begin(Arguments):
    type: Literal["begin"]
    verb: str = "send"
    ahead: int | None = None


class Order(Body):
    type: Literal["next", "read", "send", "stop", "close"]
    value: Any = None
    at: int | None = None
    events: bool = True
    """Whether an event that is read counts towards `at`."""


def routes(service: Service) -> APIRouter:
    router, verbs = APIRouter(), Verbs(service)

    @router.websocket("/v1/sessions/{id}/stream")
    async def stream(websocket: WebSocket, id: str) -> None:
        await websocket.accept()
        await _Connection(service, verbs, websocket).run(id)

    return router


class _Connection:
    """One turn. Its last message is `end` or `error`, sent once the session is free."""

    def __init__(self, service: Service, verbs: Verbs, websocket: WebSocket) -> None:
        self._service, self._verbs, self._websocket = service, verbs, websocket
        self._context = context_of(websocket)
        self._max_bytes: int = websocket.app.state.max_body_bytes
        self._is_binary: bool | None = None
        """Whether it speaks msgpack or JSON, as the client's first message did."""

    async def run(self, id: str) -> None:
        try:
            begin = await self._first_message()
            with self._service.queue_slots(any_model=True):
                last = await self._take_turn(id, begin)
            with already_ran():
                frame = await self._encoded(last)
        except WebSocketDisconnect:
            self._context.status = CLIENT_LEFT
            return
        except Exception as error:
            refusal = as_refusal(error)
            self._context.status = refusal.status_code
            frame = await self._encoded(refusal.body)
        await self._send_frame(frame)
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._websocket.close()

    async def _first_message(self) -> Begin:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                return checked(await self._receive(), Begin)
        except TimeoutError:
            raise Refusal(408, "client_stalled", 'send {"type": "begin"} first') from None

    async def _take_turn(self, id: str, begin: Begin) -> dict[str, Any]:
        service, context = self._service, self._context
        session = await service.find(self._websocket, id)
        await self._verbs.admit(context, begin.verb, begin)
        source = session if begin.verb == "send" else getattr(session, begin.verb)
        with model_errors(service):
            stream = await source.stream(*begin.arguments, ahead=begin.ahead, **begin.options)
        turns = session.turns
        try:
            await self._send({"type": "ok", "max_bytes": self._max_bytes})
            if not await self._converse(stream):
                return {"type": "closed"}
            with model_errors(service):
                await stream.finish()
        finally:
            await stream.close()
        if isinstance(stream.reply, Reply) and session.turns != turns:
            service.count_tokens(context, stream.reply.usage)
        return {"type": "end", "reply": stream.reply}

    async def _converse(self, stream: AsyncStream) -> bool:
        """Whether the turn is to commit."""
        tasks = [asyncio.create_task(job) for job in (self._obey(stream), self._show(stream))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return next(task.result() for task in tasks if not task.cancelled())

    async def _show(self, stream: AsyncStream) -> bool:
        async for output, commits in stream.preview():
            is_event = isinstance(output, SideEvent)
            kind, value = ("event", output.event) if is_event else ("output", output)
            await self._send({"type": kind, "value": value, "commits": commits})
        return True

    async def _obey(self, stream: AsyncStream) -> bool:
        while True:
            try:
                order = checked(await self._receive(), Order)
                if order.type == "send":
                    await stream.send(order.value)
                elif order.type == "stop":
                    await stream.ask_to_stop(order.at)
            except WebSocketDisconnect:
                raise
            except Exception as error:  # As in the library, a refused call ends nothing.
                await self._send(as_refusal(error).body | {"type": "refused"})
                continue
            match order.type:
                case "stop" | "close":
                    return order.type == "stop"
                case "next":
                    stream.ask_for_next()
                case "send":
                    await self._send({"type": "ok"})
                case "read":
                    if stream.acknowledge(events=order.events):
                        await self._send({"type": "ok"})

    async def _receive(self) -> Any:
        frame = await receive_frame(self._websocket)
        is_binary = not isinstance(frame, str)
        data = frame.encode() if isinstance(frame, str) else frame
        if self._is_binary is None:
            self._is_binary = is_binary
        if len(data) > self._max_bytes:
            limit = format_size(self._max_bytes)
            raise Refusal(413, "too_large", f"the message is over the limit of {limit}")
        self._context.body_bytes = len(data)
        return await self._context.off_loop(decode if is_binary else parse, data)

    async def _encoded(self, message: dict[str, Any]) -> bytes | str:
        def encode() -> bytes | str:
            return pack(message) if self._is_binary else to_json(plain(message))

        is_small = array_bytes(message) <= SMALL_BODY_BYTES
        return encode() if is_small else await asyncio.to_thread(encode)

    async def _send(self, message: dict[str, Any]) -> None:
        await self._send_frame(await self._encoded(message))

    async def _send_frame(self, frame: bytes | str) -> None:
        """A client that has left may have read more first, which only its messages can tell."""
        websocket = self._websocket
        with suppress(WebSocketDisconnect, RuntimeError):
            await (
                websocket.send_text(frame)
                if isinstance(frame, str)
                else websocket.send_bytes(frame)
            )
