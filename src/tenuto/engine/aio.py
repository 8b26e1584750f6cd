"""The same verbs, awaited. One thread runs the scheduler, and others wait on the store."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from tenuto.engine.engine import BaseEngine, raise_first, unpack_turns
from tenuto.engine.sessions.async_stream import AsyncStream, run_turn
from tenuto.engine.sessions.session import Session
from tenuto.engine.stats import SessionInfo, Stats
from tenuto.store import Store

CHORE_THREADS = 4

Result = TypeVar("Result")


class BaseAsyncEngine:
    def __init__(self, engine: BaseEngine) -> None:
        self._engine = engine
        self.model, self.store = engine.model, engine.store
        runtime = engine._runtime
        runtime.callers_drive = False
        drive = partial(runtime.driver.drive, lambda: runtime.finished)
        jobs = [partial(drive, chores=False), *[partial(drive, steps=False)] * CHORE_THREADS]
        self._threads = [threading.Thread(target=job, name="tenuto", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    async def session(self, id: str | None = None, **settings: Any) -> AsyncSession:
        return AsyncSession(await _to_the_end(self._engine.session, id, **settings))

    async def sessions(
        self, *, tenant: str = "", after: str = "", limit: int | None = None
    ) -> list[SessionInfo]:
        listing = partial(self._engine.sessions, tenant=tenant, after=after, limit=limit)
        return await asyncio.to_thread(listing)

    async def load(
        self, path: str | os.PathLike[str], id: str | None = None, *, tenant: str = ""
    ) -> AsyncSession:
        return AsyncSession(await _to_the_end(self._engine.load, path, id, tenant=tenant))

    async def send_all(
        self, turns: Iterable[Sequence[Any]], *, return_exceptions: bool = False, **options: Any
    ) -> list[Any]:
        requests = unpack_turns(turns, AsyncSession, options)
        calls = [session.send(content, **merged) for session, content, merged in requests]
        results = await asyncio.gather(*calls, return_exceptions=True)
        return results if return_exceptions else raise_first(results)

    async def stats(self) -> Stats:
        return await asyncio.to_thread(self._engine.stats)

    def is_healthy(self, stall_after: float) -> bool:
        """Whether it is open, its threads live, and no step or use of the store has stalled."""
        runtime = self._engine._runtime
        alive = not runtime.closed and all(thread.is_alive() for thread in self._threads)
        waited = runtime.storage.open().waits.longest if runtime.storage.is_open else 0
        return alive and max(runtime.driver.step_seconds, waited) < stall_after

    def holds(self, tenant: str, session: SessionInfo) -> bool:
        """Whether a session that another engine listed is in this one's memory."""
        return self._engine._runtime.registry.holds(tenant, session.id, session.updated)

    def opened_store(self) -> Store | None:
        """The user's store, for a server's own notes."""
        return None if self.store is None else self._engine._runtime.storage.open()

    async def find_stored_prefixes(self) -> None:
        """Learn of the cached prefixes that other engines have moved to the store."""
        await asyncio.to_thread(lambda: self._engine._runtime.storage.open().prefixes.refresh())

    async def close(self) -> None:
        await _to_the_end(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _close(self) -> None:
        self._engine.close()
        for thread in self._threads:
            thread.join()


class AsyncSession:
    """Cancelling a turn rolls it back, unless its commit is already being written."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def id(self) -> str:
        return self._session.id

    @property
    def turns(self) -> int:
        return self._session.turns

    @property
    def resident(self) -> bool:
        return self._session.resident

    @property
    def nbytes(self) -> int:
        return self._session.nbytes

    @property
    def info(self) -> SessionInfo:
        return self._session.info

    @property
    def messages(self) -> list[dict[str, Any]]:
        """This blocks while a suspended chat's messages load; `view("messages")` does not."""
        return self._session.messages

    async def view(self, name: str) -> Any:
        return await asyncio.to_thread(self._session.view, name)

    async def send(self, content: Any = None, **options: Any) -> Any:
        make_turn = partial(self._session._turn, content, options, streaming=False)
        return await run_turn(self._session, make_turn)

    def stream(self, content: Any = None, **options: Any) -> AsyncStream:
        make_turn = partial(self._session._turn, content, options, streaming=True)
        return AsyncStream(self._session, make_turn)

    async def fork(self, id: str | None = None, *, at: int | None = None) -> AsyncSession:
        return AsyncSession(await _to_the_end(self._session.fork, id, at=at))

    async def rewind(self, turns: int | None = None, *, to: int | None = None) -> None:
        await _to_the_end(self._session.rewind, turns, to=to)

    async def reset(self) -> None:
        await _to_the_end(self._session.reset)

    async def suspend(self) -> None:
        await _to_the_end(self._session.suspend)

    async def save(self, path: str | os.PathLike[str]) -> None:
        await _to_the_end(self._session.save, path)

    async def delete(self) -> None:
        await _to_the_end(self._session.delete)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await _to_the_end(self._session.__exit__)

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name.startswith("_"):  # `copy` asks before there is a `_session`.
            raise AttributeError(f"a session has no {name!r}")
        make_turn = self._session._verb(name)
        return lambda *arguments, **options: run_turn(
            self._session, partial(make_turn, *arguments, **options)
        )

    def __repr__(self) -> str:
        return f"<AsyncSession {self.id!r}>"


async def _to_the_end(call: Callable[..., Result], /, *arguments: Any, **options: Any) -> Result:
    """A thread cannot be cancelled, so its caller waits: no change lands after it has moved on."""
    running = asyncio.ensure_future(asyncio.to_thread(call, *arguments, **options))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise
