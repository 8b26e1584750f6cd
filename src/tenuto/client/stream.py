"""A turn on a server, whose output is read as it comes."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from tenuto.client.channel import CLOSE_SECONDS, Channel
from tenuto.errors import Conflict, InvalidInput, TenutoError


class RemoteStream:
    """As the library's stream. What has arrived counts as read only once it is iterated over."""

    def __init__(self, channel: Channel, session: object, call: dict[str, Any]) -> None:
        self._channel = channel
        self._session = session  # A temporary session lasts only as long as its handle.
        self._given, self._ended = 0, False
        self._reading = threading.Lock()  # `stop` may come while another thread reads.
        weakref.finalize(self, _close_dropped, channel).atexit = False
        try:
            if answer := channel.ask(type="begin", **call):
                channel.max_bytes = answer["max_bytes"]
            else:
                self._raise_failure()
        except BaseException:
            self.close()
            raise

    @property
    def reply(self) -> Any:
        """The whole reply, once the stream was read to its end or stopped."""
        last = self._channel.last
        if not isinstance(last, dict) or last["type"] != "end":
            why = "was rolled back" if last else "has not ended; read on, or call stop()"
            raise Conflict(f"there is no reply: the turn {why}")
        return last["reply"]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._next(events=False)

    def events(self) -> Iterator[Any]:
        """Iterate over all output as it comes: the text, and such things as audio beside it."""
        with suppress(StopIteration):
            while True:
                yield self._next(events=True)

    def send(self, value: Any, /) -> None:
        """Queue an input for the turn's `Receive`. None says that no more will come."""
        if not self._channel.ask(type="send", value=value):
            self._raise_failure()
            raise Conflict("this stream takes no more input; begin another")

    def stop(self, *, at: int | None = None) -> Any:
        """End the turn, keep the first `at` items read or else all, and return the reply."""
        with self._reading:
            if at is not None and not (type(at) is int and 0 <= at <= self._given):
                raise InvalidInput(
                    f"at must be a count from 0 to {self._given}, the items read so far, "
                    f"not {at!r:.80}"
                )
            if self._channel.last:
                self._raise_failure()
                if at not in (None, self._given):
                    raise Conflict("the turn has ended, and cannot be cut; rewind it instead")
            else:
                self._channel.ask(type="stop", at=at)
                self._given = self._given if at is None else at
                self._raise_failure()
        return self.reply

    def close(self) -> None:
        """Roll back what the turn has not committed."""
        with self._reading:
            self._ended = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next(self, events: bool) -> Any:
        channel = self._channel
        try:
            while not self._ended:
                if not channel.outputs:
                    channel.tell(type="next")
                    channel.wait(lambda: channel.outputs)
                with self._reading:
                    if channel.last or self._ended:
                        break
                    output = channel.outputs.popleft()
                    # A commit has landed by the time that the caller has its output.
                    if not output["commits"]:
                        channel.tell(type="read", events=events)
                    elif not channel.ask(type="read", events=events):
                        break
                    if events or output["type"] == "output":
                        self._given += 1
                        return output["value"]
            if not self._ended:
                self._raise_failure()
        except BaseException:
            self.close()
            raise
        self.close()
        raise StopIteration

    def _raise_failure(self) -> None:
        if isinstance(self._channel.last, TenutoError):
            raise self._channel.last


def _close_dropped(channel: Channel) -> None:
    """On a new thread, since the collector may have stopped one that the socket needs."""
    if not channel.last:
        closing = threading.Thread(target=channel.close, daemon=True)
        closing.start()
        closing.join(CLOSE_SECONDS)
