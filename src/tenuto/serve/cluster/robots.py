"""Relays a robot's WebSocket to the replica that holds the session it first names."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress

from aiohttp import ClientError, ClientWebSocketResponse, WSMsgType
from starlette.status import WS_1012_SERVICE_RESTART
from starlette.websockets import WebSocket, WebSocketDisconnect

from tenuto.errors import InvalidInput
from tenuto.serve.cluster import affinity
from tenuto.serve.http.errors import Refusal
from tenuto.serve.robot.codec import unpack

Dial = Callable[[affinity.Affinity], AbstractAsyncContextManager[ClientWebSocketResponse]]


async def relay(robot: WebSocket, tenant: str, dial: Dial) -> None:
    # The server speaks first, so any replica greets; only the robot's answer names a session.
    async with dial(affinity.anywhere()) as replica:
        await robot.accept()
        if not await _pass_down(replica, robot):
            return
    with suppress(WebSocketDisconnect):
        first = await _receive(robot)
        try:
            async with dial(affinity.of_id(tenant, _session_id(first))) as replica:
                await replica.receive()  # The same greeting.
                await _first_to_end(_all_up(first, robot, replica), _all_down(replica, robot))
        except Refusal as refusal:
            await robot.close(WS_1012_SERVICE_RESTART, refusal.code)


def _session_id(frame: bytes | str) -> object:
    with suppress(InvalidInput):
        return unpack(frame).get("session_id")
    return None


async def _receive(robot: WebSocket) -> bytes | str:
    message = await robot.receive()
    if message["type"] != "websocket.receive":
        raise WebSocketDisconnect
    frame: bytes | None = message.get("bytes")
    return str(message["text"]) if frame is None else frame


async def _all_up(frame: bytes | str, robot: WebSocket, replica: ClientWebSocketResponse) -> None:
    while True:
        with suppress(ClientError, ConnectionError):  # The other direction reports the loss.
            await (replica.send_str(frame) if isinstance(frame, str) else replica.send_bytes(frame))
        frame = await _receive(robot)


async def _all_down(replica: ClientWebSocketResponse, robot: WebSocket) -> None:
    while await _pass_down(replica, robot):
        pass


async def _pass_down(replica: ClientWebSocketResponse, robot: WebSocket) -> bool:
    """Whether the connection is still open."""
    message = await replica.receive()
    with suppress(WebSocketDisconnect):
        match message.type:
            case WSMsgType.BINARY:
                await robot.send_bytes(message.data)
                return True
            case WSMsgType.TEXT:
                await robot.send_text(message.data)
                return True
            case WSMsgType.CLOSE:
                await robot.close(message.data, message.extra)
            case _:
                await robot.close(WS_1012_SERVICE_RESTART, "replica_lost")
    return False


async def _first_to_end(*jobs: Awaitable[None]) -> None:
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        finished, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    finished.pop().result()
