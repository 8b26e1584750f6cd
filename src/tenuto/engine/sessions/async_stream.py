"""A turn as an event loop sees it: begun, read and committed without blocking the loop."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar

from tenuto.cancellation import is_cancelled
from tenuto.engine.scheduling.driver import Waiters, wake
from tenuto.engine.scheduling.workers import Workers
from tenuto.engine.sessions.session import Session
from tenuto.engine.sessions.stream import END, PASSED_OVER, StreamBase
from tenuto.engine.sessions.transaction import Transaction
from tenuto.errors import Conflict, InvalidInput

Result = TypeVar("Result")


class AsyncStream(StreamBase):
    """The turn begins when the stream is entered, awaited or first read."""

    def __init__(self, session: Session, make_turn: Callable[[], Transaction]) -> None:
        super().__init__()
        self._session, self._runtime = session, session._runtime
        self._make_turn = make_turn
        self._waiters: Waiters = []
        self._finishing = asyncio.Lock()  # `stop` may come while another task reads.
        self._commit: asyncio.Future[Any] | None = None
        self._previewed = 0

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, Any]:
        return self._next(events=False)

    async def events(self) -> AsyncIterator[Any]:
        """Iterate over all output as it comes: the text, and such things as audio beside it."""
        with suppress(StopAsyncIteration):
            while True:
                yield await self._next(events=True)

    async def _next(self, events: bool) -> Any:
        if self._ended:
            raise StopAsyncIteration
        output = PASSED_OVER
        try:
            transaction = self._transaction or await self._begin()
            while output is PASSED_OVER:
                if not self._outbox.unread:
                    is_ready = self._pull(transaction)
                    while not is_ready():  # As `_wait`, with one coroutine less for each token.
                        await self._change()
                output = self._take(transaction, events)
        except BaseException:
            await self.close()
            raise
        if output is END:
            await self.finish()
            raise StopAsyncIteration
        return output

    async def send(self, value: Any, /) -> None:
        """Queue an input for the turn's `Receive`. None says that no more will come."""
        transaction = await self._begin()
        if transaction.task.inbox.needs_spill(value):
            await in_thread(self._runtime.store_calls, partial(self._send, transaction, value))
        else:
            self._send(transaction, value)

    async def stop(self, *, at: int | None = None) -> Any:
        """End the turn, keep the first `at` items read or else all, and return the reply."""
        await self.ask_to_stop(at)
        if not self._ended:
            await self.finish()
        return self.reply

    # A reader across a network needs reading and stopping in their separate steps.

    async def preview(self) -> AsyncIterator[tuple[Any, bool]]:
        """Each output as it is made, still unread, and whether reading it is a commit.

        It ends once all are read, the next was asked for and there is none. Then `finish`.
        """
        task, outbox = (await self._begin()).task, self._outbox
        outbox.is_watched = True

        def has_more() -> bool:
            return outbox.read + len(outbox.unread) > self._previewed

        while True:
            await self._wait(lambda: has_more() or (task.done and outbox.is_drained))
            if not has_more():
                return
            output = outbox.unread[self._previewed - outbox.read]
            self._previewed += 1
            yield output, self._previewed in outbox.commits

    def ask_for_next(self) -> None:
        """The reader has read all that it was given, and is waiting."""
        assert self._transaction
        self._pull(self._transaction)
        wake(self._waiters)

    def acknowledge(self, *, events: bool) -> bool:
        """Count the oldest previewed output as read, and say whether that was a commit."""
        assert self._transaction
        outbox = self._outbox
        if outbox.read == self._previewed:
            raise InvalidInput("there is no output to read; wait for one")
        commits = outbox.read + 1 in outbox.commits
        if self._take(self._transaction, events) is END:
            raise Conflict("the turn was rolled back, because its stream or engine was closed")
        return commits

    async def ask_to_stop(self, at: int | None) -> None:
        """If this is refused, the stream goes on."""
        self._check_at(at)
        if not self._ended:
            self._stop(await self._begin(), at)

    async def close(self) -> None:
        """Roll back what the turn has not committed."""
        self._ended = True
        if self._commit:
            await asyncio.wait([self._commit])
        elif transaction := self._transaction:
            self._cancel(transaction)
            await self._wait(lambda: transaction.task.closed)
            if transaction.commits.are_unwritten and not self._runtime.is_inherited:
                workers = self._runtime.scheduler.jobs.commits
                await asyncio.shield(in_thread(workers, transaction.commits.write))

    async def __aenter__(self) -> Self:
        await self._begin()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def _begin(self) -> Transaction:
        if self._transaction is None:
            self._runtime.require_own_process()
            transaction = await in_thread(self._runtime.scheduler.jobs.model, self._make_turn)
            wakeup = asyncio.get_running_loop(), self._waiters
            transaction.task.notify = partial(self._runtime.driver.wakeups.append, wakeup)
            async with self._session_lock():
                if self._transaction is None:
                    transaction.begin()
                    self._transaction = transaction
            if self._ended:  # Another task closed the stream meanwhile.
                await self.close()
        return self._transaction

    async def finish(self) -> None:
        """Wait for the turn to end, and commit it."""
        async with self._finishing:
            try:
                transaction = await self._begin()
                await self._wait(lambda: transaction.task.done)
                if not self._ended:
                    self._reply = (await self._publish(transaction),)
            finally:
                await self.close()

    async def _publish(self, transaction: Transaction) -> Any:
        if transaction.writes_on_commit:
            self._commit = in_thread(self._runtime.scheduler.jobs.commits, transaction.commit)
            return await asyncio.shield(self._commit)
        # On the loop itself, so that no cancellation can fall between commit and return.
        async with self._session_lock():
            return transaction.commit()

    async def _wait(self, until: Callable[[], object]) -> None:
        while not until():
            await self._change()

    def _change(self) -> asyncio.Future[None]:
        """It is done after the next step that has news of the turn."""
        self._runtime.require_own_process()
        waiter: asyncio.Future[None] = asyncio.Future()
        self._waiters.append(waiter)
        return waiter

    @asynccontextmanager
    async def _session_lock(self) -> AsyncIterator[None]:
        """A spill holds the lock while it writes, which the loop must not wait for."""
        lock = self._session._entry.lock
        while not lock.acquire(blocking=False):
            await asyncio.sleep(0.002)
        try:
            yield
        finally:
            lock.release()


async def run_turn(session: Session, make_turn: Callable[[], Transaction]) -> Any:
    """The reply of a turn whose output no one reads."""
    stream = AsyncStream(session, make_turn)
    await stream.finish()
    return stream.reply


def in_thread(workers: Workers | None, call: Callable[[], Result]) -> asyncio.Future[Result]:
    """As `asyncio.to_thread`, in these `workers` or else the loop's. It hears of a cancellation."""
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    waiting, context = asyncio.wrap_future(future), contextvars.copy_context()
    if caller := asyncio.current_task():  # It may shield the future, and wait for the thread.
        before = caller.cancelling()
        context.run(is_cancelled.set, lambda: waiting.cancelled() or caller.cancelling() > before)
    submit = workers.submit if workers else partial(waiting.get_loop().run_in_executor, None)
    submit(partial(context.run, run))
    return waiting
