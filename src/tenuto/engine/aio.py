"""The same verbs, awaited. One thread runs the scheduler, and others wait on the store."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar

from tenuto.engine.engine import BaseEngine, raise_first, unpack_turns
from tenuto.engine.session import Session
from tenuto.engine.stats import SessionInfo, Stats
from tenuto.engine.stream import StreamBase, as_event
from tenuto.engine.transaction import Transaction
from tenuto.ops.model import Aside

CHORE_THREADS = 4

Result = TypeVar("Result")


class BaseAsyncEngine:
    def __init__(self, engine: BaseEngine) -> None:
        self._engine = engine
        self.model, self.store = engine.model, engine.store
        runtime = engine._runtime
        runtime.callers_drive = False
        self._stopping = threading.Event()
        drive = partial(runtime.driver.drive, self._stopping.is_set)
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
        self._stopping.set()
        self._engine._runtime.driver.poke()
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
        return await AsyncStream(self._session, make_turn)._run()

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
        make_turn = vars(self)["_session"]._verb(name)
        return lambda *arguments, **options: AsyncStream(
            self._session, partial(make_turn, *arguments, **options)
        )._run()

    def __repr__(self) -> str:
        return f"<AsyncSession {self.id!r}>"


class AsyncStream(StreamBase):
    """The turn begins when the stream is entered, awaited or first read."""

    def __init__(self, session: Session, make_turn: Callable[[], Transaction]) -> None:
        self._session = session
        self._make_turn = make_turn
        self._changed = asyncio.Event()
        self._finishing = asyncio.Lock()  # `stop` may come while another task reads.
        self._commit: asyncio.Future[Any] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while isinstance(output := await self._next_output(), Aside):
            pass
        return output

    async def events(self) -> AsyncIterator[Any]:
        """Iterate over all output as it comes: the text, and such things as audio beside it."""
        with suppress(StopAsyncIteration):
            while True:
                yield as_event(await self._next_output())

    async def _next_output(self) -> Any:
        if self._ended:
            raise StopAsyncIteration
        try:
            transaction = await self._begin()
            task = transaction.task
            transaction.pull()
            await self._wait(lambda: task.outputs or task.done)
            if task.outputs and not (task.cancelled or task.stopped):
                return transaction.read()
        except BaseException:
            await self.close()
            raise
        await self._finish()
        raise StopAsyncIteration

    async def stop(self) -> Any:
        """End the turn here, keep what was read so far, and return the reply."""
        if not self._ended:
            (await self._begin()).stop()
            await self._finish()
        return self.reply

    async def close(self) -> None:
        """Roll the turn back, unless it has committed."""
        self._ended = True
        if self._commit:
            await asyncio.wait([self._commit])
        elif transaction := self._transaction:
            transaction.cancel()
            await self._wait(lambda: transaction.task.closed)

    async def __aenter__(self) -> Self:
        await self._begin()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def _begin(self) -> Transaction:
        if self._transaction is None:
            transaction = await asyncio.to_thread(self._make_turn)
            transaction.task.notify = partial(_set, asyncio.get_running_loop(), self._changed)
            async with self._session_lock():
                if self._transaction is None:
                    transaction.begin()
                    self._transaction = transaction
            if self._ended:  # Another task closed the stream meanwhile.
                await self.close()
        return self._transaction

    async def _run(self) -> Any:
        await self._finish()
        return self.reply

    async def _finish(self) -> None:
        async with self._finishing:
            try:
                transaction = await self._begin()
                await self._wait(lambda: transaction.task.done)
                if not self._ended:
                    self._reply = (await self._publish(transaction),)
            finally:
                await self.close()

    async def _publish(self, transaction: Transaction) -> Any:
        if transaction.writes_on_commit and not transaction.task.error:
            # Not in the loop's pool, which may be full of calls that wait for this turn's memory.
            thread = ThreadPoolExecutor(1, "tenuto-commit")
            self._commit = asyncio.wrap_future(thread.submit(transaction.commit))
            thread.shutdown(wait=False)
            return await asyncio.shield(self._commit)
        # On the loop itself, so that no cancellation can fall between commit and return.
        async with self._session_lock():
            return transaction.commit()

    async def _wait(self, until: Callable[[], object]) -> None:
        while not until():
            await self._changed.wait()
            self._changed.clear()

    @asynccontextmanager
    async def _session_lock(self) -> AsyncIterator[None]:
        """A spill holds the lock while it writes, which the loop must not wait for."""
        lock = self._session._history.lock
        while not lock.acquire(blocking=False):
            await asyncio.sleep(0.002)
        try:
            yield
        finally:
            lock.release()


async def _to_the_end(call: Callable[..., Result], /, *arguments: Any, **options: Any) -> Result:
    """A thread cannot be cancelled, so its caller waits: no change lands after it has moved on."""
    running = asyncio.ensure_future(asyncio.to_thread(call, *arguments, **options))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise


def _set(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # The loop has closed, so no one is waiting.
        loop.call_soon_threadsafe(event.set)
