"""The routes that show a session's state, whatever its model."""

import asyncio
from collections.abc import Mapping
from itertools import islice
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from tenuto.engine.aio import AsyncSession
from tenuto.engine.stats import ObjectInfo
from tenuto.serve.http.errors import Json
from tenuto.serve.service import Service
from tenuto.serve.sessions.lifecycle import describe
from tenuto.serve.sessions.values import VALUES, answer
from tenuto.wire.values import fields_of

PREVIEW_BYTES = 16 * 2**20
"""A larger object is not read for a preview."""
PREVIEW_CHARACTERS = 400
SHOWN_ITEMS = 6


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/sessions/{id}/state", tags=["sessions"])

    @router.get("")
    async def get_state(request: Request, id: str, previews: bool = True) -> Response:
        """The session, with the name, kind and size of each state object, and a line about it."""
        session = await service.find(request, id)
        objects = [
            vars(each) | {"preview": await _preview(session, each) if previews else None}
            for each in await session.describe_state()
        ]
        return Json(describe(session.info) | {"nbytes": session.nbytes, "objects": objects})

    @router.get("/{name}", response_class=Response, responses={200: {"content": VALUES}})
    async def view(request: Request, id: str, name: str) -> Response:
        """All of one state object, as `value`."""
        session = await service.find(request, id)
        return await answer(request, {"value": await session.view(name)})

    return router


async def _preview(session: AsyncSession, item: ObjectInfo) -> str | None:
    if item.kind == "PagedKV" or item.nbytes > PREVIEW_BYTES:
        return None
    text = await asyncio.to_thread(_in_brief, await session.view(item.name))
    return text if len(text) <= PREVIEW_CHARACTERS else text[: PREVIEW_CHARACTERS - 3] + "..."


def _in_brief(value: Any, levels: int = 3) -> str:
    def listed(parts: list[str], length: int) -> str:
        return ", ".join(parts + [f"... {length} in all"] * (length > len(parts)))

    if hasattr(value, "shape") and hasattr(value, "dtype"):
        flat = value.reshape(-1)
        numbers = [_in_brief(each) for each in flat[:SHOWN_ITEMS].tolist()]
        dtype = str(value.dtype).removeprefix("torch.")
        return f"{dtype}{list(value.shape)} [{listed(numbers, len(flat))}]"
    match fields_of(value) or value:
        case float():
            return f"{value:.4g}"
        case str():
            return repr(value[:PREVIEW_CHARACTERS])
        case None | int() | complex():
            return repr(value)
        case bytes():
            return f"{len(value)} bytes"
        case Mapping() as items if levels:
            shown = islice(items.items(), SHOWN_ITEMS)
            parts = [f"{key}: {_in_brief(item, levels - 1)}" for key, item in shown]
            return "{" + listed(parts, len(items)) + "}"
        case list() | tuple() if levels:
            parts = [_in_brief(item, levels - 1) for item in value[:SHOWN_ITEMS]]
            return f"[{listed(parts, len(value))}]"
    return type(value).__name__
