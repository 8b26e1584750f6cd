"""What a client sends on a WebSocket, where Starlette reads only text or only bytes."""

from starlette.websockets import WebSocket, WebSocketDisconnect


async def receive_frame(websocket: WebSocket) -> bytes | str:
    """Raises WebSocketDisconnect once the client has gone."""
    message = await websocket.receive()
    if message["type"] != "websocket.receive":
        raise WebSocketDisconnect
    frame: bytes | None = message.get("bytes")
    return str(message["text"]) if frame is None else frame
