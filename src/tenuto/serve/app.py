"""Puts the routes together."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, WebSocket
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from tenuto.engine.aio import BaseAsyncEngine
from tenuto.engine.engine import BaseEngine
from tenuto.errors import InvalidInput, TenutoError
from tenuto.serve.anthropic import routes as anthropic
from tenuto.serve.http.access import Access
from tenuto.serve.http.context import context_of
from tenuto.serve.http.errors import as_refusal
from tenuto.serve.http.json_body import MAX_BODY_BYTES, MEDIA_BODY_BYTES
from tenuto.serve.http.middleware import AccessMiddleware
from tenuto.serve.http.remote_images import RemoteImages
from tenuto.serve.monitoring import pages, status
from tenuto.serve.monitoring.health import Health
from tenuto.serve.openai import completions, conversations, models, text_completions, tokens
from tenuto.serve.openai.responses import routes as responses
from tenuto.serve.openai.responses.store import ResponseStore
from tenuto.serve.realtime import routes as realtime
from tenuto.serve.robot.openpi import OpenPIEndpoint
from tenuto.serve.service import Service
from tenuto.serve.sessions import lifecycle, state, streams, turns, verbs


def create_app(
    engine: BaseAsyncEngine | BaseEngine,
    *,
    name: str = "tenuto",
    api_keys: Iterable[str] | None = None,
    allow_origins: Iterable[str] = (),
    image_hosts: Iterable[str] = (),
    max_queue: int = 256,
    max_responses: int | None = None,
    stall_after: float = 300.0,
    episodes: str | os.PathLike[str] | None = None,
    actions_map: bool = False,
) -> FastAPI:
    """An ASGI app to run or to mount. Closing the engine afterwards is left to the caller."""
    access, images = Access(api_keys, allow_origins), RemoteImages(image_hosts)
    if min(max_queue, stall_after) <= 0 or (max_responses is not None and max_responses <= 0):
        raise InvalidInput("max_queue, max_responses and stall_after must be above 0")
    if isinstance(engine, BaseEngine):
        engine = BaseAsyncEngine(engine)
    if access.tenants and (store := engine.opened_store()):
        access.tenants.refuse_to_strand(store)
    service, health = Service(engine, name, max_queue, images), Health(engine, stall_after)

    app = FastAPI(title="tenuto", version="1", docs_url=None, redoc_url=None)
    app.openapi = partial(pages.describe_api, app.openapi, needs_key=api_keys is not None)  # type: ignore[method-assign]
    app.state.max_body_bytes = MEDIA_BODY_BYTES if service.takes_media else MAX_BODY_BYTES
    app.state.status = status.Status(service, health)
    app.include_router(completions.routes(service))
    stored_responses = ResponseStore(engine, max_responses)
    app.include_router(responses.routes(service, stored_responses))
    app.include_router(conversations.routes(service, stored_responses))
    app.include_router(text_completions.routes(service))
    app.include_router(tokens.routes(service))
    app.include_router(realtime.routes(service, max_queue))
    app.include_router(anthropic.routes(service))
    app.include_router(lifecycle.routes(service, app.state.status))
    app.include_router(state.routes(service))
    app.include_router(verbs.routes(service))
    app.include_router(streams.routes(service))
    if service.is_chat:
        app.include_router(turns.routes(service))
    app.include_router(models.routes(service))
    app.include_router(status.routes(service, app.state.status, access))
    pages.add_to(app)
    robots = OpenPIEndpoint(engine, episodes, actions_map)

    @app.websocket("/{path:path}")
    async def openpi(websocket: WebSocket) -> None:
        await robots.serve(websocket, tenant=context_of(websocket).tenant)

    for kind in (TenutoError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _answer_failure)
    app.add_middleware(
        AccessMiddleware, access=access, metrics=service.metrics, in_progress=health.in_progress
    )
    if access.origins:
        everything: dict[str, Any] = {"allow_methods": ["*"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, **everything)
    return app


async def _answer_failure(connection: Request | WebSocket, error: Exception) -> Response:
    refusal = as_refusal(error)
    if isinstance(connection, Request):
        return refusal.response()
    context_of(connection).status = refusal.status_code
    return refusal.denial()
