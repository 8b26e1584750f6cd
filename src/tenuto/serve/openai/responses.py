"""The routes of OpenAI's Responses API."""

from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from tenuto.models.speech.reply import Transcript
from tenuto.serve.http.context import RequestContext, context_of
from tenuto.serve.http.errors import Json, invalid
from tenuto.serve.http.events import Emit, EventStream
from tenuto.serve.http.json_body import JsonRoute
from tenuto.serve.openai.response_shapes import Events, NewResponse, begun, finished
from tenuto.serve.openai.response_store import ResponseStore
from tenuto.serve.service import Service


def routes(service: Service, limit: int | None) -> APIRouter:
    router = APIRouter(prefix="/v1/responses", tags=["OpenAI"], route_class=JsonRoute)
    store = ResponseStore(service.engine, limit)

    async def respond(
        context: RequestContext,
        body: NewResponse,
        response: dict[str, Any],
        events: Events,
        emit: Emit | None,
    ) -> dict[str, Any]:
        with service.queue_slots():
            arguments = await service.prepare(context, await context.off_loop(body.arguments))
            scores = await service.logprob_writer() if body.wants_logprobs else None

            async def on_piece(piece: Any) -> None:
                if emit and not isinstance(piece, Transcript):
                    await emit(events.text(piece, scores.of_tokens(piece.tokens) if scores else []))

            async with await store.working_copy(
                context.tenant, body.previous_response_id
            ) as session:
                reply = await service.turn(context, session, arguments, on_piece)
                response = finished(response, reply, await scores.of_reply(reply) if scores else [])
                if body.store:
                    await store.keep(context.tenant, session, response)
        return response

    @router.post("")
    async def create_response(request: Request, body: NewResponse) -> Response:
        context = context_of(request)
        response = begun(context.new_id("resp", 16), body, service.choose_model(body))
        events = Events(response)

        async def produce(emit: Emit) -> None:
            await emit(events.ending(await respond(context, body, response, events, emit)))

        if body.stream:
            return EventStream(produce, events.failure)
        return Json(await respond(context, body, response, events, None))

    @router.get("/{id}")
    async def get_response(request: Request, id: str, stream: bool = False) -> Response:
        if stream:
            raise invalid("a stored response cannot be streamed again; leave stream out", "stream")
        return Json(await store.read(context_of(request).tenant, id))

    @router.delete("/{id}")
    async def delete_response(request: Request, id: str, erase: bool = False) -> Response:
        await store.delete(context_of(request).tenant, id, erase=erase)
        return Json({"id": id, "object": "response", "deleted": True})

    return router
