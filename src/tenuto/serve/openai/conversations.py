"""OpenAI's Conversations API. A conversation is a session, and its items are its messages."""

import asyncio
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from tenuto.engine.aio import AsyncSession
from tenuto.errors import NotFound
from tenuto.models.chat.messages import Message
from tenuto.serve.http.bodies import Body, DictOf, ListOf, example, hint
from tenuto.serve.http.context import RequestContext, context_of
from tenuto.serve.http.errors import Json
from tenuto.serve.http.json_body import JsonRoute
from tenuto.serve.openai.responses import listing
from tenuto.serve.openai.responses.items import Item, as_messages, continues
from tenuto.serve.openai.responses.store import ResponseStore
from tenuto.serve.service import Service

_EXAMPLE = example(items=[{"role": "user", "content": "My name is Ada."}])


class Metadata(Body):
    metadata: DictOf[str] = Field(default={})


class NewConversation(Metadata):
    model_config = _EXAMPLE

    items: ListOf[Item] = Field(default=[])
    safety_identifier: str | None = hint()


class NewItems(Body):
    model_config = _EXAMPLE

    items: ListOf[Item] = Field(min_length=1)


def routes(service: Service, store: ResponseStore) -> APIRouter:
    router = APIRouter(prefix="/v1/conversations", tags=["OpenAI"], route_class=JsonRoute)

    async def find(request: Request, id: str) -> AsyncSession:
        service.require_chat()
        return await service.find(request, id)

    async def add(context: RequestContext, session: AsyncSession, given: list[Item]) -> list[Item]:
        await store.follow_references(context, given, "items")
        last: list[Message] = (await session.view("messages"))[-1:]
        # Clients add items in batches, which may part a reply's thought, text and calls.
        old = last if last and continues(given[0], last[0]) else []
        new = await context.off_loop(lambda: listing.labelled(as_messages(given, "items", *old)))
        with service.queue_slots():
            await service.fetch_images(context, (message["content"] for message in new))
            stored = await session.edit(old, new)
        before = len(listing.as_items(old))
        return (await context.off_loop(listing.as_items, stored, _owner(session)))[before:]

    @router.post("")
    async def create_conversation(
        request: Request, body: NewConversation | None = None
    ) -> Response:
        body, context = body or NewConversation(), context_of(request)
        service.require_chat()
        # It gets its id only once it is whole.
        async with await service.engine.session(tenant=context.tenant) as draft:
            if body.items:
                await add(context, draft, body.items)
            if body.metadata:
                await draft.annotate(body.metadata)
            return Json(await _describe(await draft.fork(context.new_id("conv", 16))))

    @router.get("/{id}")
    async def get_conversation(request: Request, id: str) -> Response:
        return Json(await _describe(await find(request, id)))

    @router.post("/{id}")
    async def update_conversation(request: Request, id: str, body: Metadata) -> Response:
        session = await find(request, id)
        await session.annotate(body.metadata)
        return Json(await _describe(session))

    @router.delete("/{id}")
    async def delete_conversation(request: Request, id: str, erase: bool = False) -> Response:
        try:
            session = await find(request, id)
        except NotFound:
            if erase:  # An earlier erase may have failed midway.
                await service.engine.erase(unquote(id), tenant=context_of(request).tenant)
            raise
        await session.delete(erase=erase)
        return Json({"id": session.id, "object": "conversation.deleted", "deleted": True})

    @router.post("/{id}/items")
    async def create_items(request: Request, id: str, body: NewItems) -> Response:
        added = await add(context_of(request), await find(request, id), body.items)
        return Json(listing.as_list(added))

    @router.get("/{id}/items")
    async def list_items(request: Request, id: str, page: listing.Page) -> Response:
        session = await find(request, id)
        messages = await session.view("messages")
        return Json(await asyncio.to_thread(page.of, messages, _owner(session)))

    @router.get("/{id}/items/{item_id}")
    async def get_item(request: Request, id: str, item_id: str) -> Response:
        session = await find(request, id)
        messages = await session.view("messages")
        found = await asyncio.to_thread(listing.as_items, messages, _owner(session))
        return Json(found[listing.index_of(unquote(item_id), found)])

    @router.delete("/{id}/items/{item_id}")
    async def delete_item(request: Request, id: str, item_id: str) -> Response:
        session = await find(request, id)
        messages = await session.view("messages")
        old, new = await asyncio.to_thread(listing.without, unquote(item_id), messages)
        with service.queue_slots():
            await session.edit(old, new)
        return Json(await _describe(session))

    return router


def _owner(session: AsyncSession) -> str:
    return f"conversations/{session.id}"


async def _describe(session: AsyncSession) -> dict[str, Any]:
    note = await session.view("note")
    return {
        "id": session.id,
        "object": "conversation",
        "created_at": int(session.info.created),
        "metadata": note if isinstance(note, dict) else {},
    }
