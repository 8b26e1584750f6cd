"""Relays a robot's WebSocket to the replica that holds the session it first names."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress

from aiohttp import ClientWebSocketResponse
from starlette.status import WS_1012_SERVICE_RESTART
from starlette.websockets import WebSocket, WebSocketDisconnect

from tenuto.errors import InvalidInput
from tenuto.serve.cluster import affinity, sockets
from tenuto.serve.http.errors import Refusal
from tenuto.serve.http.frames import receive_frame
from tenuto.serve.robot.codec import unpack

Dial = Callable[[affinity.Affinity], AbstractAsyncContextManager[ClientWebSocketResponse]]


async def relay(robot: WebSocket, tenant: str, dial: Dial) -> None:
    # The server speaks first, so any replica greets; only the robot's answer names a session.
    async with dial(affinity.anywhere()) as replica:
        await robot.accept()
        if not await sockets.pass_down(replica, robot):
            return
    with suppress(WebSocketDisconnect):
        first = await receive_frame(robot)
        try:
            async with dial(affinity.of_id(tenant, _session_id(first))) as replica:
                await replica.receive()  # The same greeting.
                await sockets.pass_up(first, replica)
                await sockets.relay(robot, replica)
        except Refusal as refusal:
            await robot.close(WS_1012_SERVICE_RESTART, refusal.code)


def _session_id(frame: bytes | str) -> object:
    with suppress(InvalidInput):
        return unpack(frame).get("session_id")
    return None
