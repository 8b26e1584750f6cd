"""A turn whose output is read as it comes."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from tenuto.engine.sessions.transaction import Transaction
from tenuto.errors import Conflict
from tenuto.ops.model import SideEvent


class StreamBase:
    _transaction: Transaction | None = None
    _ended = False
    _reply: tuple[Any] | None = None
    """In a tuple, since a model's reply may itself be None."""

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


class Stream(StreamBase):
    """Iterate to advance the turn. It commits when the iteration ends."""

    _transaction: Transaction

    def __init__(self, transaction: Transaction, session: object) -> None:
        self._transaction = transaction
        self._session = session  # A temporary session lasts only as long as its handle.
        self._finishing = threading.Lock()  # `stop` may come while another thread reads.
        try:
            transaction.begin()
        except BaseException:  # A Ctrl-C lands once the turn has begun, and no one gets the stream.
            transaction.cancel()
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while isinstance(output := self._next_output(), SideEvent):
            pass
        return output

    def events(self) -> Iterator[Any]:
        """Iterate over all output as it comes: the text, and such things as audio beside it."""
        with suppress(StopIteration):
            while True:
                yield as_event(self._next_output())

    def _next_output(self) -> Any:
        if self._ended:
            raise StopIteration
        task = self._transaction.task
        try:
            self._transaction.pull()
            self._transaction.wait(lambda: task.outputs or task.done)
            if task.outputs and not (task.cancelled or task.stopped):
                return self._transaction.read()
        except BaseException:
            self.close()
            raise
        self._finish()
        raise StopIteration

    def stop(self) -> Any:
        """End the turn here, keep what was read so far, and return the reply."""
        if not self._ended:
            self._transaction.stop()
            self._finish()
        return self.reply

    def close(self) -> None:
        """Roll the turn back, unless it has committed."""
        self._ended = True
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


def as_event(output: Any) -> Any:
    return output.event if isinstance(output, SideEvent) else output
