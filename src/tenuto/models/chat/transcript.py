"""A session's messages, while a turn adds to them and a window takes from them."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple, Self

from tenuto.memory.budget import Budget
from tenuto.models.chat.messages import Message, parts_of
from tenuto.state import LatentBuffer
from tenuto.state.blob import Blob

_MESSAGE_BYTES = 32
"""About what a template puts around one."""
_MEASURED_MESSAGES = 1000
"""More than this are large whatever they hold."""


class Transcript(NamedTuple):
    """Immutable. A stored message is read only when it is asked for."""

    stored: Sequence[Blob]
    """The session's first messages, as they are held."""
    new: Sequence[Message | Blob] = ()

    @property
    def length(self) -> int:
        return len(self.stored) + len(self.new)

    @property
    def last(self) -> Message | None:
        return self.read(self.length - 1)[0] if self.length else None

    def read(self, start: int = 0, stop: int | None = None) -> list[Message]:
        stop, old = self.length if stop is None else stop, len(self.stored)
        items = (*self.stored[start:stop], *self.new[max(start - old, 0) : max(stop - old, 0)])
        return [item.view() if isinstance(item, Blob) else item for item in items]

    def size(self, start: int = 0) -> int:
        """About how many characters the messages from `start` on make."""
        stored = self.stored[start:]
        new = sum(len(str(each)) for each in self.new[:_MEASURED_MESSAGES])
        around = _MESSAGE_BYTES * (len(stored) + len(self.new))
        return new + around + sum(map(attrgetter("nbytes"), stored))

    def plus(self, messages: Sequence[Message]) -> Self:
        """Images that no one has spoken of yet are one message with what the user adds next."""
        before = self
        if messages and messages[0]["role"] == "user" and (last := self.last):
            seen = parts_of(last)
            if all(part["type"] == "image" for part in seen):
                before = self.with_last(messages[0] | {"content": seen + parts_of(messages[0])})
                messages = messages[1:]
        return before._replace(new=[*before.new, *messages])

    def with_last(self, message: Message) -> Self:
        if self.new:
            return self._replace(new=[*self.new[:-1], message])
        return self._replace(stored=self.stored[:-1], new=[message])

    def continued(self) -> Self:
        """With what might come next, so that its prompt begins as the next turn's will."""
        calls = (self.last or {}).get("tool_calls", ())
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "?"} for call in calls]
        return self.plus(results or [{"role": "user", "content": "?"}])

    def keeping(self, read: list[Message], kept: list[Message]) -> Self:
        """Only `kept`. Those that are among what was `read` keep the chunks that forks share."""
        chunks = dict(zip(map(id, read), self.stored, strict=False))
        return self._replace(stored=(), new=[chunks.get(id(each), each) for each in kept])

    def copied_in(self, budget: Budget | None) -> Self:
        return self._replace(new=[Blob.of(each, budget) for each in self.new])

    def commit(self, buffer: LatentBuffer) -> None:
        if len(self.stored) < len(buffer):
            buffer.allocate()
            buffer.extend(self.stored)
        buffer.extend(self.new)
