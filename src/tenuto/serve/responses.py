"""OpenAI's responses. Each stored one is a session that never changes; continuing it is a fork."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from tenuto.engine.aio import AsyncSession, BaseAsyncEngine
from tenuto.engine.registry import MAX_NAME
from tenuto.errors import CorruptSnapshot, NotFound
from tenuto.models.speech.reply import Transcript
from tenuto.serve.failures import Json, invalid
from tenuto.serve.gate import Visit
from tenuto.serve.response_shapes import Events, NewResponse, begun, finished
from tenuto.serve.service import Service, visit_of
from tenuto.serve.wire import Emit, EventStream, JsonRoute


class Shelf:
    """Each tenant's latest `limit` responses, where the sessions routes cannot reach them."""

    def __init__(self, engine: BaseAsyncEngine, limit: int) -> None:
        self._engine, self._limit = engine, limit
        self._ids: dict[str, dict[str, None]] = {}
        """By tenant, oldest first."""

    async def working_copy(self, tenant: str, previous: str | None) -> AsyncSession:
        if previous is None:
            return await self._engine.session(tenant=_namespace(tenant))
        with self._explained(previous):
            return await (await self._find(tenant, previous)).fork()

    async def keep(self, tenant: str, session: AsyncSession, response: dict[str, Any]) -> None:
        await session.annotate(response)
        # A client that left between the naming and the counting would leave one uncounted.
        await asyncio.shield(self._name_and_count(tenant, session, response["id"]))

    async def read(self, tenant: str, id: str) -> Any:
        with self._explained(id):
            return await (await self._find(tenant, id)).view("note")

    async def delete(self, tenant: str, id: str) -> None:
        with self._explained(id):
            await (await self._find(tenant, id)).delete()
        self._ids.get(tenant, {}).pop(id, None)

    async def _name_and_count(self, tenant: str, session: AsyncSession, id: str) -> None:
        if tenant not in self._ids:
            stored = await self._engine.sessions(tenant=_namespace(tenant))
            stored.sort(key=lambda each: each.updated)
            self._ids.setdefault(tenant, dict.fromkeys(each.id for each in stored))
        await session.fork(id)
        ids = self._ids[tenant]
        ids[id] = None
        while len(ids) > self._limit:
            del ids[oldest := next(iter(ids))]
            with suppress(NotFound, CorruptSnapshot):  # It expired, or is another model's.
                await self.delete(tenant, oldest)

    async def _find(self, tenant: str, id: str) -> AsyncSession:
        if not 0 < len(id) <= MAX_NAME:
            raise NotFound(id)
        return await self._engine.session(id, create=False, tenant=_namespace(tenant))

    @contextmanager
    def _explained(self, id: str) -> Iterator[None]:
        try:
            yield
        except NotFound:
            raise NotFound(
                f"there is no response {id!r:.80}: it was not stored, was deleted, or is older "
                f"than the latest {self._limit}; send the conversation as input instead"
            ) from None


def _namespace(tenant: str) -> str:
    return f"{tenant}/responses"


def routes(service: Service, limit: int) -> APIRouter:
    router = APIRouter(prefix="/v1/responses", tags=["OpenAI"], route_class=JsonRoute)
    shelf = Shelf(service.engine, limit)

    async def respond(
        visit: Visit, body: NewResponse, response: dict[str, Any], events: Events, emit: Emit | None
    ) -> dict[str, Any]:
        with service.seats():
            arguments = await service.prepare(body.arguments())
            scores = await service.logprob_writer() if body.wants_logprobs else None

            async def on_piece(piece: Any) -> None:
                if emit and not isinstance(piece, Transcript):
                    await emit(events.text(piece, scores.of_tokens(piece.tokens) if scores else []))

            async with await shelf.working_copy(visit.tenant, body.previous_response_id) as session:
                reply = await service.turn(visit, session, arguments, on_piece)
                response = finished(response, reply, scores.of_reply(reply) if scores else [])
                if body.store:
                    await shelf.keep(visit.tenant, session, response)
        return response

    @router.post("")
    async def create_response(request: Request, body: NewResponse) -> Response:
        visit = visit_of(request)
        response = begun(visit.new_id("resp", 16), body, service.choose_model(body))
        events = Events(response)

        async def produce(emit: Emit) -> None:
            await emit(events.ending(await respond(visit, body, response, events, emit)))

        if body.stream:
            return EventStream(produce, events.failure)
        return Json(await respond(visit, body, response, events, None))

    @router.get("/{id}")
    async def get_response(request: Request, id: str, stream: bool = False) -> Response:
        if stream:
            raise invalid("a stored response cannot be streamed again; leave stream out", "stream")
        return Json(await shelf.read(visit_of(request).tenant, id))

    @router.delete("/{id}")
    async def delete_response(request: Request, id: str) -> Response:
        await shelf.delete(visit_of(request).tenant, id)
        return Json({"id": id, "object": "response", "deleted": True})

    return router
