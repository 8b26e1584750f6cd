"""The routes of OpenAI's Responses API."""

from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from tenuto.models.speech.reply import Transcript
from tenuto.serve.failures import Json, invalid
from tenuto.serve.response_shapes import Events, NewResponse, begun, finished
from tenuto.serve.service import Service
from tenuto.serve.shelf import Shelf
from tenuto.serve.visit import Visit, visit_of
from tenuto.serve.wire import Emit, EventStream, JsonRoute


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
