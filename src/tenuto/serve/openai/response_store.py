"""Stored responses. Each is a session that never changes; continuing one is a fork."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tenuto.engine.aio import AsyncSession, BaseAsyncEngine
from tenuto.engine.sessions.registry import MAX_NAME
from tenuto.errors import CorruptSnapshot, NotFound


class ResponseStore:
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
