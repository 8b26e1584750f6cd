"""The routes of OpenAI's Responses API."""

import asyncio
from typing import Any, cast

from fastapi import APIRouter, Request
from starlette.responses import Response

from tenuto.engine.aio import AsyncSession
from tenuto.errors import NotFound
from tenuto.ops.reply import Piece, Reasoning
from tenuto.serve.http.context import RequestContext, context_of
from tenuto.serve.http.errors import Json, invalid
from tenuto.serve.http.events import Emit, EventStream
from tenuto.serve.http.json_body import JsonRoute
from tenuto.serve.openai.responses import listing
from tenuto.serve.openai.responses.items import label_of
from tenuto.serve.openai.responses.output import Events, begun, finished
from tenuto.serve.openai.responses.request import NewResponse
from tenuto.serve.openai.responses.store import ResponseStore
from tenuto.serve.service import Service


def routes(service: Service, store: ResponseStore) -> APIRouter:
    router = APIRouter(prefix="/v1/responses", tags=["OpenAI"], route_class=JsonRoute)

    async def arguments_of(context: RequestContext, body: NewResponse) -> dict[str, Any]:
        if isinstance(body.input, list):
            await store.follow_references(context, body.input, "input")
        return await context.off_loop(body.arguments, service.require_chat().max_context)

    async def conversation(context: RequestContext, id: str) -> AsyncSession:
        return await service.engine.session(id, create=False, tenant=context.tenant)

    async def respond(
        context: RequestContext,
        body: NewResponse,
        response: dict[str, Any],
        events: Events,
        emit: Emit | None,
    ) -> dict[str, Any]:
        with service.queue_slots():
            arguments = await service.prepare(context, await arguments_of(context, body))
            arguments["label"] = label_of(response["id"])
            scores = await service.logprob_writer() if body.wants_logprobs else None

            async def on_piece(piece: Any) -> None:
                if emit and isinstance(piece, str):
                    tokens = scores.of_tokens(cast(Piece, piece).tokens) if scores else []
                    await emit(events.text(piece, tokens))
                elif emit and isinstance(piece, Reasoning):
                    await emit(events.thought(piece.text))

            async with await store.working_copy(context.tenant, body.previous_response_id) as own:
                id = body.conversation_id
                session = own if id is None else await conversation(context, id)
                reply = await service.turn(context, session, arguments, on_piece)
                logprobs = await scores.of_reply(reply) if scores else []
                thought = await service.count_thought(reply)
                response = finished(response, body, reply, logprobs, thought)
                if body.store:
                    await store.keep(context.tenant, own, response)
        return response

    @router.post("")
    async def create_response(request: Request, body: NewResponse) -> Response:
        context, defaults = context_of(request), service.require_chat().tokenizer.sampling_defaults
        response = begun(context.new_id("resp", 16), body, service.choose_model(body), defaults)
        events = Events(response)

        async def produce(emit: Emit) -> None:
            await emit(events.ending(await respond(context, body, response, events, emit)))

        if body.stream:
            return EventStream(produce, events.failure)
        return Json(await respond(context, body, response, events, None))

    @router.post("/input_tokens")
    async def count_input_tokens(request: Request, body: NewResponse) -> Response:
        context = context_of(request)
        service.choose_model(body)
        arguments = await arguments_of(context, body)
        if body.conversation_id is None:
            session = await store.working_copy(context.tenant, body.previous_response_id)
        else:
            session = await (await conversation(context, body.conversation_id)).fork()
        tokens = await service.tokenize(context, arguments, session)
        return Json({"object": "response.input_tokens", "input_tokens": len(tokens)})

    @router.get("/{id}")
    async def get_response(request: Request, id: str, stream: bool = False) -> Response:
        if stream:
            raise invalid("a stored response cannot be streamed again; leave stream out", "stream")
        return Json(await store.read(context_of(request).tenant, id))

    @router.get("/{id}/input_items")
    async def list_input_items(request: Request, id: str, page: listing.Page) -> Response:
        """All that the response answered, those before it included."""
        context = context_of(request)
        if not (owner := (await store.read(context.tenant, id)).get("conversation")):
            messages = await store.read(context.tenant, id, "messages")
            return Json(await asyncio.to_thread(page.of, messages[:-1], f"responses/{id}"))
        messages = await (await conversation(context, owner["id"])).view("messages")
        labels = [message.get("label") for message in messages]
        if label_of(id) not in labels:
            raise NotFound("this response is no longer in its conversation; list that one's items")
        before = messages[: labels.index(label_of(id))]
        return Json(await asyncio.to_thread(page.of, before, f"conversations/{owner['id']}"))

    @router.post("/{id}/cancel")
    async def cancel_response(request: Request, id: str) -> Response:
        await store.read(context_of(request).tenant, id)
        raise invalid("this response has finished; to cancel one, close its connection")

    @router.delete("/{id}")
    async def delete_response(request: Request, id: str, erase: bool = False) -> Response:
        await store.delete(context_of(request).tenant, id, erase=erase)
        return Json({"id": id, "object": "response", "deleted": True})

    return router
