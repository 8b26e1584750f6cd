"""The routes that make, read, fork, rewind, move and delete sessions."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Query, Request
from pydantic import Field
from starlette.responses import FileResponse, Response
from starlette.types import Receive, Scope, Send

from tenuto.engine.aio import AsyncSession
from tenuto.engine.persistence.spill_folder import SpillFolder
from tenuto.engine.stats import SessionInfo
from tenuto.errors import CorruptSnapshot, NotFound, TenutoError
from tenuto.serve.http.bodies import FILE, Adapted, Body, DictOf, ListOf, Message, Tool, example
from tenuto.serve.http.context import context_of
from tenuto.serve.http.errors import Json, invalid
from tenuto.serve.http.json_body import JsonRoute, read_body
from tenuto.serve.monitoring.status import Status
from tenuto.serve.service import Service
from tenuto.serve.sessions.verbs import fetch_images, model_errors, refuse_paths
from tenuto.store.disk import disk_errors

SNAPSHOT_BUDGETS = 4
"""An upload may be this many times the memory budget, since it holds history as well."""


class Settings(Adapted):
    system: str | None = None
    messages: ListOf[Message] | None = None
    tools: ListOf[Tool] | None = None
    window: int | None = None
    recall: int | None = None
    raw: bool | None = None


class NewSession(Settings):
    model_config = example(id="ada", system="Be brief.")

    id: str | None = None
    exist_ok: bool = True
    settings: DictOf[Any] | None = Field(None, description="Any model's. A chat's may stand here")

    def all_settings(self) -> dict[str, Any]:
        given = self.given(Settings)
        for name, value in (self.settings or {}).items():
            if name in ("self", "id", "create", "exist_ok", "tenant"):
                raise invalid(f"{name} is not a setting; leave it out of settings", "settings")
            if given.setdefault(name, value) != value:
                raise invalid(f"{name} differs from settings.{name}; give only one of them", name)
        return given


class NewFork(Body):
    id: str | None = None
    at: int | None = None


class Rewind(Body):
    to: int | None = None
    turns: int | None = None
    if_turns: int | None = None


class Adopt(Body):
    fork: str = Field(description="The id of the session to take the state of")


def routes(service: Service, status: Status) -> APIRouter:
    router = APIRouter(prefix="/v1/sessions", tags=["sessions"], route_class=JsonRoute)
    engine, find = service.engine, service.find

    @router.post("")
    async def create_session(request: Request, body: NewSession | None = None) -> Response:
        """Create a session, or resume the one with this id if its settings are the same."""
        body, tenant = body or NewSession.model_construct(), context_of(request).tenant
        settings = body.all_settings()
        refuse_paths("settings", engine.model.start, settings)
        await fetch_images(service, context_of(request), [], settings)
        with model_errors(service):
            session = await engine.session(
                _new_id(request, body.id), exist_ok=body.exist_ok, tenant=tenant, **settings
            )
        return Json(describe(session.info))

    @router.get("")
    async def list_sessions(
        request: Request, after: str = "", limit: Annotated[int, Query(ge=1, le=1000)] = 100
    ) -> Response:
        """In the order of their ids. For the next page, give `last_id` as `after`."""
        rest = await status.sessions(context_of(request).tenant, after, limit + 1)
        data = list(map(describe, rest[:limit]))
        last = data[-1]["id"] if data else None
        return Json(
            {"object": "list", "data": data, "has_more": len(rest) > limit, "last_id": last}
        )

    @router.get("/{id}")
    async def get_session(request: Request, id: str, messages: bool = True) -> Response:
        session = await find(request, id)
        return Json(await with_messages(session) if messages else describe(session.info))

    @router.get("/{id}/timeline")
    async def get_timeline(request: Request, id: str) -> Response:
        """The turns that it can go back to, and for a chat the turn that wrote each message."""
        session = await find(request, id)
        has_messages = service.is_chat and not await session.view("raw")
        found = await session.timeline("messages" if has_messages else None)
        fields = describe(found.info) | {"busy": found.busy, "oldest_turn": found.oldest_turn}
        if has_messages:
            fields |= {"messages": found.items, "message_turns": found.item_turns}
        return Json(fields)

    @router.delete("/{id}")
    async def delete_session(request: Request, id: str, erase: bool = False) -> Response:
        """With `erase`, no copy of its text or cache stays, even if the answer is 404."""
        if erase:
            return await erase_session(request, id)
        session = await find(request, id)
        try:
            described = await with_messages(session)
        except CorruptSnapshot:  # Deleting is the remedy that this error names.
            described = describe(session.info)
        await session.delete()
        return Json(described | {"deleted": True})

    async def erase_session(request: Request, id: str) -> Response:
        erase = partial(engine.erase, unquote(id), tenant=context_of(request).tenant)
        try:
            described = describe((await find(request, id)).info)
        except CorruptSnapshot:
            described = {"object": "session", "id": unquote(id)}
        except NotFound:  # This may be the retry of an erase that failed midway.
            await erase()
            raise
        await erase()
        return Json(described | {"deleted": True, "erased": True})

    async def with_messages(session: AsyncSession) -> dict[str, Any]:
        messages = {"messages": await session.view("messages")} if service.is_chat else {}
        return describe(session.info) | messages

    @router.post("/{id}/fork")
    async def fork_session(request: Request, id: str, body: NewFork | None = None) -> Response:
        """A new session that shares this one's state now, or after turn `at`."""
        body, session = body or NewFork.model_construct(), await find(request, id)
        twin = await session.fork(_new_id(request, body.id), at=body.at)
        return Json(describe(twin.info))

    @router.post("/{id}/rewind")
    async def rewind_session(request: Request, id: str, body: Rewind) -> Response:
        """Undo all after turn `to`, or the last `turns`. With `if_turns`, only from that turn."""
        session = await find(request, id)
        if body.to is None and body.turns is None:
            raise invalid("give `to`, the turn to go back to, or `turns`, how many to undo", "to")
        await session.rewind(body.turns, to=body.to, if_turns=body.if_turns)
        return Json(describe(session.info))

    @router.post("/{id}/adopt")
    async def adopt_fork(request: Request, id: str, body: Adopt) -> Response:
        """Take the state and the history of a fork, which stays as it is."""
        session, tenant = await find(request, id), context_of(request).tenant
        await session.adopt(await engine.session(body.fork, create=False, tenant=tenant))
        return Json(describe(session.info))

    @router.post("/{id}/reset")
    async def reset_session(request: Request, id: str) -> Response:
        """Start again with the same settings and no history."""
        session = await find(request, id)
        await session.reset()
        return Json(describe(session.info))

    @router.post("/{id}/suspend")
    async def suspend_session(request: Request, id: str) -> Response:
        """Move the session to the store. Its next turn wakes it."""
        session = await find(request, id)
        await session.suspend()
        return Json(describe(session.info))

    @router.get("/{id}/snapshot", response_class=Response, responses={200: {"content": FILE}})
    async def get_snapshot(request: Request, id: str) -> Response:
        return _Download(await find(request, id))

    @router.put("/{id}/snapshot", openapi_extra={"requestBody": {"content": FILE}})
    async def put_snapshot(request: Request, id: str) -> Response:
        """Create a session from a snapshot. The id must be free."""
        id = _new_id(request, unquote(id))
        limit = SNAPSHOT_BUDGETS * (await engine.stats()).budget_bytes
        async with _snapshot_path() as path:
            with disk_errors("the temporary folder (TMPDIR)"), path.open("wb") as file:
                async for chunk in read_body(request, limit):
                    await asyncio.to_thread(file.write, chunk)
            try:
                session = await engine.load(path, id, tenant=context_of(request).tenant)
            except TenutoError as error:
                error.args = (str(error).replace(str(path), "upload"),)
                raise
        return Json(describe(session.info))

    return router


def describe(info: SessionInfo) -> dict[str, Any]:
    return {"object": "session", **vars(info)}


def _new_id(request: Request, given: str | None) -> str:
    if given in (".", ".."):
        raise invalid(f"no URL can name a session called {given!r}; choose another id", "id")
    return context_of(request).new_id("sess", 8) if given is None else given


@asynccontextmanager
async def _snapshot_path() -> AsyncIterator[Path]:
    """On a disk, since a snapshot can be several times the memory budget."""
    folder = await asyncio.to_thread(SpillFolder)
    try:
        yield folder.path / "session.tenuto"
    finally:
        folder.remove()


class _Download(Response):
    """The file lasts exactly as long as the answer, however that ends."""

    def __init__(self, session: AsyncSession) -> None:
        super().__init__()
        self._session = session

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with _snapshot_path() as path:
            await self._session.save(path)
            await FileResponse(path, filename=path.name)(scope, receive, send)
