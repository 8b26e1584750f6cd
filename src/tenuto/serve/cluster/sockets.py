"""Passes a WebSocket's frames between a client and a replica."""

import asyncio
from contextlib import suppress

from aiohttp import ClientError, ClientWebSocketResponse, WSMsgType
from starlette.status import WS_1012_SERVICE_RESTART
from starlette.websockets import WebSocket, WebSocketDisconnect

from tenuto.serve.http.frames import receive_frame


async def relay(client: WebSocket, replica: ClientWebSocketResponse) -> None:
    """Until the client has gone, and the replica has all that it sent."""
    down = asyncio.create_task(_all_down(replica, client))
    try:
        with suppress(WebSocketDisconnect):
            while True:
                await pass_up(await receive_frame(client), replica)
    finally:
        down.cancel()
        await asyncio.gather(down, return_exceptions=True)


async def pass_up(frame: bytes | str, replica: ClientWebSocketResponse) -> None:
    with suppress(ClientError, ConnectionError):  # The other direction reports the loss.
        await (replica.send_str(frame) if isinstance(frame, str) else replica.send_bytes(frame))


async def pass_down(replica: ClientWebSocketResponse, client: WebSocket) -> bool:
    """Whether the connection is still open."""
    message = await replica.receive()
    with suppress(WebSocketDisconnect):
        match message.type:
            case WSMsgType.BINARY:
                await client.send_bytes(message.data)
                return True
            case WSMsgType.TEXT:
                await client.send_text(message.data)
                return True
            case WSMsgType.CLOSE:
                await client.close(message.data, message.extra)
            case _:
                await client.close(WS_1012_SERVICE_RESTART, "replica_lost")
    return False


async def _all_down(replica: ClientWebSocketResponse, client: WebSocket) -> None:
    while await pass_down(replica, client):
        pass
