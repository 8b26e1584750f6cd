"""The routes of OpenAI's Responses API."""

import asyncio
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter, Query, Request
from starlette.responses import Response

from tenuto.ops.reply import Piece, Reasoning
from tenuto.serve.http.context import RequestContext, context_of
from tenuto.serve.http.errors import Json, invalid
from tenuto.serve.http.events import Emit, EventStream
from tenuto.serve.http.json_body import JsonRoute
from tenuto.serve.openai.responses import items
from tenuto.serve.openai.responses.output import Events, begun, finished
from tenuto.serve.openai.responses.request import NewResponse
from tenuto.serve.openai.responses.store import ResponseStore
from tenuto.serve.service import Service


def routes(service: Service, limit: int | None) -> APIRouter:
    router = APIRouter(prefix="/v1/responses", tags=["OpenAI"], route_class=JsonRoute)
    store = ResponseStore(service.engine, limit)

    async def arguments_of(context: RequestContext, body: NewResponse) -> dict[str, Any]:
        if isinstance(body.input, list):
            await _follow_references(store, context, body.input)
        return await context.off_loop(body.arguments)

    async def respond(
        context: RequestContext,
        body: NewResponse,
        response: dict[str, Any],
        events: Events,
        emit: Emit | None,
    ) -> dict[str, Any]:
        with service.queue_slots():
            arguments = await service.prepare(context, await arguments_of(context, body))
            scores = await service.logprob_writer() if body.wants_logprobs else None

            async def on_piece(piece: Any) -> None:
                if emit and isinstance(piece, str):
                    tokens = scores.of_tokens(cast(Piece, piece).tokens) if scores else []
                    await emit(events.text(piece, tokens))
                elif emit and isinstance(piece, Reasoning):
                    await emit(events.thought(piece.text))

            async with await store.working_copy(
                context.tenant, body.previous_response_id
            ) as session:
                reply = await service.turn(context, session, arguments, on_piece)
                logprobs = await scores.of_reply(reply) if scores else []
                thought = await service.count_thought(reply)
                response = finished(response, body, reply, logprobs, thought)
                if body.store:
                    await store.keep(context.tenant, session, response)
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
        async with await store.working_copy(context.tenant, body.previous_response_id) as session:
            tokens = await service.tokenize(context, session, arguments)
        return Json({"object": "response.input_tokens", "input_tokens": len(tokens)})

    @router.get("/{id}")
    async def get_response(request: Request, id: str, stream: bool = False) -> Response:
        if stream:
            raise invalid("a stored response cannot be streamed again; leave stream out", "stream")
        return Json(await store.read(context_of(request).tenant, id))

    @router.get("/{id}/input_items")
    async def list_input_items(
        request: Request,
        id: str,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """All that the response answered, those before it included."""
        messages = await store.read(context_of(request).tenant, id, "messages")
        found = await asyncio.to_thread(items.as_items, messages[:-1])
        found = found if order == "asc" else found[::-1]
        ids = [None, *(each["id"] for each in found)]
        if after not in ids:
            raise invalid("after must be the id of one of this response's items", "after")
        rest = found[ids.index(after) :]
        page = rest[:limit]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        return Json({"object": "list", "data": page, "has_more": len(rest) > limit, **ends})

    @router.post("/{id}/cancel")
    async def cancel_response(request: Request, id: str) -> Response:
        await store.read(context_of(request).tenant, id)
        raise invalid("this response has finished; to cancel one, close its connection")

    @router.delete("/{id}")
    async def delete_response(request: Request, id: str, erase: bool = False) -> Response:
        await store.delete(context_of(request).tenant, id, erase=erase)
        return Json({"id": id, "object": "response", "deleted": True})

    return router


async def _follow_references(
    store: ResponseStore, context: RequestContext, given: list[items.Item]
) -> None:
    """Put each stored item in the place of the reference to it."""
    stored: dict[str, items.Item] = {}
    ids = await context.off_loop(lambda: list(map(items.referenced_id, given)))
    if len(named := list(filter(None, ids))) != len(set(named)):
        raise invalid("input refers to one item twice", "input")
    for index, id in enumerate(ids):
        if id is None:
            continue
        if id not in stored and (owner := items.response_id_of(id)):
            response = await store.read(context.tenant, owner)
            stored |= {item["id"]: item for item in response["output"]}
        if id not in stored:
            raise invalid(f"input[{index}] names no stored output; send the item itself", "input")
        given[index] = stored[id]
