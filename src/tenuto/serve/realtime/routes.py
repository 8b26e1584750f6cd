"""`/v1/realtime`: the handshake, and the session that a connection works on."""

from typing import Any

from fastapi import APIRouter, WebSocket

from tenuto.serve.http.bodies import Modelled
from tenuto.serve.http.context import context_of
from tenuto.serve.http.errors import Refusal, invalid
from tenuto.serve.realtime.channel import Channel
from tenuto.serve.realtime.connection import Connection
from tenuto.serve.realtime.conversation import Conversation
from tenuto.serve.realtime.settings import Settings
from tenuto.serve.service import Service


def routes(service: Service, max_connections: int) -> APIRouter:
    router, connections = APIRouter(), set[WebSocket]()

    @router.websocket("/v1/realtime")
    async def realtime(websocket: WebSocket) -> None:
        if len(connections) >= max_connections:
            message = f"this server holds {max_connections} conversations at most; try again"
            raise Refusal(429, "queue_full", message, headers={"Retry-After": "1"})
        connections.add(websocket)
        try:
            await _converse(service, websocket)
        finally:
            connections.remove(websocket)

    return router


async def _converse(service: Service, websocket: WebSocket) -> None:
    context, query = context_of(websocket), websocket.query_params
    service.require_chat()
    for name in ("call_id", "intent"):
        if name in query:
            raise invalid(f"{name} is not supported; leave it out", name)
    if "realtime=v1" in websocket.headers.get("openai-beta", ""):
        raise invalid("the beta protocol is not supported; leave out the OpenAI-Beta header")
    id = query.get("session")
    settings = _first_settings(service, query.get("model"), is_kept=id is not None)
    async with (
        await service.engine.session(id, tenant=context.tenant) as session,
        await session.fork() as start,
    ):
        offered = websocket.scope.get("subprotocols", ())
        await websocket.accept("realtime" if "realtime" in offered else None)
        conversation = Conversation(session, start, websocket.app.state.max_body_bytes)
        channel = Channel(websocket)
        await Connection(
            service, context, channel, conversation, settings, is_kept=id is not None
        ).run()


def _first_settings(service: Service, model: str | None, *, is_kept: bool) -> Settings:
    chosen = Modelled(model=model, adapter=None)
    hearing: dict[str, Any] = {"transcription": {}, "turn_detection": {}} if service.listens else {}
    fields = {
        "model": service.choose_model(chosen),
        "adapter": chosen.adapter,
        "output_modalities": ["audio" if service.speaks else "text"],
        "audio": {"input": hearing},
        "truncation": "disabled" if is_kept else "auto",
    }
    return Settings.model_validate(fields)
