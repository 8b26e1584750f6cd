"""A turn whose output is read as it comes."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self

from tenuto.engine.scheduling.outbox import Outbox
from tenuto.engine.sessions.transaction import Transaction
from tenuto.errors import Conflict, InvalidInput
from tenuto.ops.model import SideEvent

END, PASSED_OVER = object(), object()


class StreamBase:
    _transaction: Transaction | None = None
    _ended = False
    _reply: tuple[Any] | None = None
    """In a tuple, since a model's reply may itself be None."""

    def __init__(self) -> None:
        self._given = 0
        self._passed_over: list[int] = []
        """For each event that iteration left out, how many items it had given by then."""
        self._reading = threading.RLock()  # `stop` may come while another thread reads.

    @property
    def reply(self) -> Any:
        """The whole reply, once the stream was read to its end or stopped."""
        if self._reply is None:
            why = "was rolled back" if self._ended else "has not ended; read on, or call stop()"
            raise Conflict(f"there is no reply: the turn {why}")
        return self._reply[0]

    def __del__(self) -> None:
        if self._transaction:
            self._transaction.cancel()

    @property
    def _outbox(self) -> Outbox:
        assert self._transaction and self._transaction.task.outbox
        return self._transaction.task.outbox

    def _pull(self, transaction: Transaction) -> Callable[[], object]:
        """Ask for an output, and give what to wait for."""
        task, outbox = transaction.task, self._outbox
        outbox.pulling = True
        transaction.reader_moved()
        return lambda: outbox.unread or task.done

    def _take(self, transaction: Transaction, events: bool) -> Any:
        """The reader's next item, `PASSED_OVER` for an event that it does not want, or `END`."""
        outbox = self._outbox
        with self._reading:
            if not outbox.unread or transaction.task.cancelled or outbox.kept is not None:
                return END
            if (values := outbox.commits.pop(outbox.read + 1, None)) is not None:
                transaction.task.on_commit(values, outbox.read + 1)
            output = outbox.take()
            if isinstance(output, SideEvent):
                output = output.event if events else PASSED_OVER
            if output is PASSED_OVER:
                self._passed_over.append(self._given)
            else:
                self._given += 1
        transaction.reader_moved()
        return output

    def _check_at(self, at: int | None) -> None:
        given = self._given
        if at is not None and not (type(at) is int and 0 <= at <= given):
            raise InvalidInput(
                f"at must be a count from 0 to {given}, the items read so far, not {at!r:.80}"
            )
        is_short = at is not None and at < given
        if self._reply and is_short and self._outbox.kept != self._outputs_in(at or 0):
            raise Conflict("the turn has committed, and cannot be cut; rewind it instead")

    def _stop(self, transaction: Transaction, at: int | None) -> None:
        with self._reading:
            if self._outbox.kept is None:
                kept = self._outbox.read if at is None else self._outputs_in(at)
                transaction.commits.after(kept)  # Refuses while the stream can still go on.
                self._outbox.stop(kept)
                transaction.task.inbox.clear()
        transaction.reader_moved()

    def _send(self, transaction: Transaction, value: Any) -> None:
        task = transaction.task
        if task.inbox.ended or task.done or task.cancelled:
            raise Conflict("this stream takes no more input; begin another")
        task.inbox.put(value)
        transaction.reader_moved()

    def _cancel(self, transaction: Transaction) -> None:
        with self._reading:  # A commit that is being read lands before the session is free.
            transaction.cancel()

    def _outputs_in(self, items: int) -> int:
        return items + bisect_left(self._passed_over, items)


class Stream(StreamBase):
    """Iterate to advance the turn. It commits when the iteration ends."""

    _transaction: Transaction

    def __init__(self, transaction: Transaction, session: object) -> None:
        super().__init__()
        self._transaction = transaction
        self._session = session  # A temporary session lasts only as long as its handle.
        self._finishing = threading.Lock()
        try:
            transaction.begin()
        except BaseException:  # A Ctrl-C lands once the turn has begun, and no one gets the stream.
            transaction.cancel()
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._next(events=False)

    def events(self) -> Iterator[Any]:
        """Iterate over all output as it comes: the text, and such things as audio beside it."""
        with suppress(StopIteration):
            while True:
                yield self._next(events=True)

    def _next(self, events: bool) -> Any:
        if self._ended:
            raise StopIteration
        output = PASSED_OVER
        try:
            while output is PASSED_OVER:
                self._transaction.wait(self._pull(self._transaction))
                output = self._take(self._transaction, events)
        except BaseException:
            self.close()
            raise
        if output is END:
            self._finish()
            raise StopIteration
        return output

    def send(self, value: Any, /) -> None:
        """Queue an input for the turn's `Receive`. None says that no more will come."""
        self._send(self._transaction, value)

    def stop(self, *, at: int | None = None) -> Any:
        """End the turn, keep the first `at` items read or else all, and return the reply."""
        self._check_at(at)
        if not self._ended:
            self._stop(self._transaction, at)
            self._finish()
        return self.reply

    def close(self) -> None:
        """Roll back what the turn has not committed."""
        self._ended = True
        self._cancel(self._transaction)
        self._transaction.roll_back()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _finish(self) -> None:
        with self._finishing:
            try:
                self._transaction.wait(lambda: self._transaction.task.done)
                if not self._ended:
                    self._reply = (self._transaction.commit(),)
            finally:
                self.close()
