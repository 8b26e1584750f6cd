"""The same verbs, awaited. The engine's threads run the steps, and wait on the store."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from tenuto.engine.batches import raise_first, unpack_turns
from tenuto.engine.engine import BaseEngine
from tenuto.engine.runtime import Runtime
from tenuto.engine.sessions.async_stream import AsyncStream, in_thread, run_turn
from tenuto.engine.sessions.session import Session, VerbTurn
from tenuto.engine.stats import ObjectInfo, SessionInfo, Stats, Timeline
from tenuto.store import Store

Result = TypeVar("Result")


class BaseAsyncEngine:
    def __init__(self, engine: BaseEngine) -> None:
        self._engine = engine
        self.model, self.store = engine.model, engine.store
        self._runtime = engine._runtime
        self._runtime.driver.runs_unattended = True

    async def session(self, id: str | None = None, **settings: Any) -> AsyncSession:
        opening = partial(self._engine.session, id, **settings)
        return AsyncSession(await _to_the_end(_start(self._runtime, opening, id is not None)))

    async def sessions(
        self, *, tenant: str = "", after: str = "", limit: int | None = None
    ) -> list[SessionInfo]:
        listing = partial(self._engine.sessions, tenant=tenant, after=after, limit=limit)
        return await _start(self._runtime, listing)

    async def load(
        self, path: str | os.PathLike[str], id: str | None = None, *, tenant: str = ""
    ) -> AsyncSession:
        loading = partial(self._engine.load, path, id, tenant=tenant)
        return AsyncSession(await _to_the_end(_start(self._runtime, loading)))

    async def erase(self, id: str, *, tenant: str = "") -> None:
        await _to_the_end(_start(self._runtime, partial(self._engine.erase, id, tenant=tenant)))

    async def send_all(
        self, turns: Iterable[Sequence[Any]], *, return_exceptions: bool = False, **options: Any
    ) -> list[Any]:
        requests = unpack_turns(turns, AsyncSession, options)
        calls = [session.send(content, **merged) for session, content, merged in requests]
        results = await asyncio.gather(*calls, return_exceptions=True)
        return results if return_exceptions else raise_first(results)

    async def stats(self) -> Stats:
        return await _start(self._runtime, self._engine.stats, uses_store=False)

    def is_healthy(self, stall_after: float) -> bool:
        """Whether it is open, and no step or use of the store has stalled."""
        runtime = self._runtime
        waited = runtime.storage.open().waits.longest if runtime.storage.is_open else 0
        return not runtime.closed and max(runtime.driver.step_seconds, waited) < stall_after

    def holds(self, tenant: str, session: SessionInfo) -> bool:
        """Whether a session that another engine listed is in this one's memory."""
        return self._runtime.registry.holds(tenant, session.id, session.updated)

    def opened_store(self) -> Store | None:
        """The user's store, for a server's own notes."""
        return None if self.store is None else self._runtime.storage.open()

    async def find_stored_prefixes(self) -> None:
        """Learn of the cached prefixes that other engines have moved to the store."""
        await _start(self._runtime, lambda: self._runtime.storage.open().prefixes.refresh())

    async def close(self) -> None:
        if not self._runtime.is_inherited:
            await _to_the_end(_start(self._runtime, self._engine.close, uses_store=False))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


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

    @property
    def token_ids(self) -> list[int]:
        """This blocks as `messages` does; `view("tokens")` does not."""
        return self._session.token_ids

    async def view(self, name: str) -> Any:
        return await self._start(partial(self._session.view, name))

    async def timeline(self, name: str | None = None) -> Timeline:
        return await self._start(partial(self._session.timeline, name))

    async def describe_state(self) -> list[ObjectInfo]:
        return await self._start(self._session.describe_state)

    async def send(self, content: Any = None, **options: Any) -> Any:
        make_turn = partial(self._session._turn, content, options, streaming=False)
        return await run_turn(self._session, make_turn)

    def stream(
        self, content: Any = None, *, ahead: int | None = None, **options: Any
    ) -> AsyncStream:
        make_turn = partial(self._session._turn, content, options, streaming=True, ahead=ahead)
        return AsyncStream(self._session, make_turn)

    async def fork(self, id: str | None = None, *, at: int | None = None) -> AsyncSession:
        forking = partial(self._session.fork, id, at=at)
        return AsyncSession(await _to_the_end(self._start(forking, uses_store=id is not None)))

    async def adopt(self, fork: AsyncSession) -> None:
        source = fork._session if isinstance(fork, AsyncSession) else fork
        await _to_the_end(self._start(partial(self._session.adopt, source), uses_store=True))

    async def rewind(
        self, turns: int | None = None, *, to: int | None = None, if_turns: int | None = None
    ) -> None:
        rewinding = partial(self._session.rewind, turns, to=to, if_turns=if_turns)
        await _to_the_end(self._start(rewinding))

    async def reset(self) -> None:
        await _to_the_end(self._start(self._session.reset))

    async def suspend(self) -> None:
        await _to_the_end(self._start(self._session.suspend, uses_store=True))

    async def save(self, path: str | os.PathLike[str]) -> None:
        await _to_the_end(self._start(partial(self._session.save, path), uses_store=True))

    async def delete(self, *, erase: bool = False) -> None:
        deleting = partial(self._session.delete, erase=erase)
        await _to_the_end(self._start(deleting, uses_store=bool(erase)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await _to_the_end(self._start(self._session.__exit__))

    def __getattr__(self, name: str) -> AsyncVerb:
        if name.startswith("_"):  # `copy` asks before there is a `_session`.
            raise AttributeError(f"a session has no {name!r}")
        return AsyncVerb(self._session, self._session._verb(name))

    def __repr__(self) -> str:
        return f"<AsyncSession {self.id!r}>"

    def _start(
        self, call: Callable[[], Result], uses_store: bool = False
    ) -> asyncio.Future[Result]:
        history = self._session._entry
        is_stored = not history.temporary or history.head is not None
        return _start(self._session._runtime, call, uses_store or is_stored)


class AsyncVerb:
    def __init__(self, session: Session, make_turn: VerbTurn) -> None:
        self._session, self._make_turn = session, make_turn

    async def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        make_turn = partial(self._make_turn, arguments, options, False, None)
        return await run_turn(self._session, make_turn)

    def stream(self, /, *arguments: Any, ahead: int | None = None, **options: Any) -> AsyncStream:
        return AsyncStream(self._session, partial(self._make_turn, arguments, options, True, ahead))


def _start(
    runtime: Runtime, call: Callable[[], Result], uses_store: bool = True
) -> asyncio.Future[Result]:
    """Calls that wait on the store have threads of their own, and so hold up no others."""
    runtime.require_own_process()
    return in_thread(runtime.store_calls if uses_store else None, call)


async def _to_the_end(running: asyncio.Future[Result]) -> Result:
    """A thread cannot be cancelled, so its caller waits: no change lands after it has moved on."""
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise
