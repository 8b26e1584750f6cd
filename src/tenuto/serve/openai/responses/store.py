"""Stored responses. Each is a session that never changes; continuing one is a fork.

One that was made in a conversation leaves its messages there, and holds only itself.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tenuto.engine.aio import AsyncSession, BaseAsyncEngine
from tenuto.engine.sessions.registry import MAX_NAME
from tenuto.errors import CorruptSnapshot, InvalidInput, NotFound
from tenuto.models.video.album import HeldImage
from tenuto.serve.http.context import RequestContext
from tenuto.serve.http.errors import invalid
from tenuto.serve.openai.responses.items import (
    Item,
    file_id,
    listed_images,
    referenced_id,
    response_id_of,
)

WITHOUT_A_STORE = 1000
"""The default limit where responses would otherwise fill the temporary folder."""
RECOUNTS = 20
"""Listings of the store in each `limit` responses, to count other replicas' too."""


class ResponseStore:
    """Each tenant's responses, or its latest `limit`, out of reach of the sessions routes."""

    def __init__(self, engine: BaseAsyncEngine, limit: int | None) -> None:
        self._engine = engine
        self._limit = WITHOUT_A_STORE if limit is None and engine.store is None else limit
        self._kept: Counter[str] = Counter()
        self._ids: dict[str, dict[str, None]] = {}
        """By tenant, oldest first."""

    async def working_copy(self, tenant: str, previous: str | None) -> AsyncSession:
        if previous is None:
            return await self._engine.session(tenant=_namespace(tenant))
        with self._explained(previous):
            session = await self._find(tenant, previous)
            if owner := (await session.view("note")).get("conversation"):
                advice = f"give conversation={owner['id']!r} in place of previous_response_id"
                message = f"that response's history is in a conversation; {advice}"
                raise invalid(message, "previous_response_id")
            return await session.fork()

    async def keep(self, tenant: str, session: AsyncSession, response: dict[str, Any]) -> None:
        await session.annotate(response)
        # A client that left between the naming and the counting would leave one uncounted.
        await asyncio.shield(self._name_and_count(tenant, session, response["id"]))

    async def read(self, tenant: str, id: str, name: str = "note") -> Any:
        """The response itself, or another of its session's objects."""
        with self._explained(id):
            return await (await self._find(tenant, id)).view(name)

    async def follow_references(
        self, context: RequestContext, given: list[Item], field: str
    ) -> None:
        """Put each stored item or image in the place of the reference to it."""
        stored: dict[str, Item] = {}
        ids = await context.off_loop(lambda: list(map(referenced_id, given)))
        if len(named := list(filter(None, ids))) != len(set(named)):
            raise invalid(f"{field} refers to one item twice", field)
        for index, id in enumerate(ids):
            if id is None:
                continue
            if id not in stored and (owner := response_id_of(id)):
                response = await self.read(context.tenant, owner)
                stored |= {item["id"]: item for item in response["output"]}
            if id not in stored:
                raise invalid(f"{field}[{index}] names no stored output; send the item", field)
            given[index] = stored[id]
        await self._follow_file_ids(context, given, field)

    async def _follow_file_ids(
        self, context: RequestContext, given: list[Item], field: str
    ) -> None:
        listed = await context.off_loop(lambda: list(listed_images(given)))
        wanted = {id for _, _, id in listed}
        images: dict[str, HeldImage] = {}
        for parts, index, id in listed:
            if id not in images:
                held = await self._images_of(context.tenant, id.rpartition("/")[0])
                images |= {each: held[each] for each in held.keys() & wanted}
            if id not in images:
                advice = "give one from the items of a conversation that has it, or an image_url"
                raise invalid(f"no image has the file_id {id!r:.200}; {advice}", field)
            parts[index] = images[id]

    async def delete(self, tenant: str, id: str, *, erase: bool = False) -> None:
        try:
            with self._explained(id):
                await (await self._find(tenant, id)).delete(erase=erase)
        except NotFound:
            if erase and 0 < len(id) <= MAX_NAME:  # An earlier erase may have failed midway.
                await self._engine.erase(id, tenant=_namespace(tenant))
            raise
        self._ids.get(tenant, {}).pop(id, None)

    async def _images_of(self, tenant: str, owner: str) -> dict[str, HeldImage]:
        """By `file_id`. A session keeps an image only as the model has encoded it."""
        kind, _, id = owner.partition("/")
        tenant = _namespace(tenant) if kind == "responses" else tenant
        try:
            session = await self._engine.session(id, create=False, tenant=tenant)
            held = await session.view("images")
        except (NotFound, InvalidInput):  # It is gone, or that is no id, or the model sees nothing.
            return {}
        return {file_id(image["id"], owner): HeldImage(image) for image in held}

    async def _name_and_count(self, tenant: str, session: AsyncSession, id: str) -> None:
        await session.fork(id)
        if self._limit is None:
            return
        self._ids.setdefault(tenant, {})[id] = None
        is_due = self._kept[tenant] % max(self._limit // RECOUNTS, 1) == 0
        self._kept[tenant] += 1
        if is_due:
            before = set(self._ids[tenant])
            stored = await self._engine.sessions(tenant=_namespace(tenant))
            stored.sort(key=lambda each: each.updated)
            meanwhile = [each for each in self._ids[tenant] if each not in before]
            self._ids[tenant] = dict.fromkeys([*(each.id for each in stored), *meanwhile])
        ids = self._ids[tenant]
        while len(ids) > self._limit:
            del ids[oldest := next(iter(ids))]
            with suppress(NotFound, CorruptSnapshot):  # It expired, or is damaged.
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
            old = f"is older than the latest {self._limit}" if self._limit else "has expired"
            raise NotFound(
                f"there is no response {id!r:.80}: it was not stored, was deleted, or {old}; "
                "send the conversation as input instead"
            ) from None


def _namespace(tenant: str) -> str:
    return f"{tenant}/responses"
