"""A turn as an event loop sees it: begun, read and committed without blocking the loop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

from tenuto.engine.sessions.session import Session
from tenuto.engine.sessions.stream import StreamBase, as_event
from tenuto.engine.sessions.transaction import Transaction
from tenuto.ops.model import SideEvent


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
        while isinstance(output := await self._next_output(), SideEvent):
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


async def run_turn(session: Session, make_turn: Callable[[], Transaction]) -> Any:
    """The reply of a turn whose output no one reads."""
    stream = AsyncStream(session, make_turn)
    await stream._finish()
    return stream.reply


def _set(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # The loop has closed, so no one is waiting.
        loop.call_soon_threadsafe(event.set)
