"""A session's messages, while a turn adds to them and a window takes from them."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache
from itertools import takewhile

from tenuto.memory.prefix import common_prefix
from tenuto.models.chat.messages import Message, content_of, parts_of
from tenuto.state import LatentBuffer

Render = Callable[[list[Message]], list[int]]


class Transcript:
    def __init__(self, buffer: LatentBuffer, new: list[Message]) -> None:
        self._buffer = buffer
        self._old = buffer.view()
        self.messages = joined(self._old, new)

    def commit(self) -> None:
        """Messages that were there keep their chunks, which forks and the store share."""
        stored = dict(zip(map(id, self._old), self._buffer.handles(), strict=True))
        self._buffer.allocate()
        self._buffer.extend(stored.get(id(message), message) for message in self.messages)

    def shorten(self, render: Render, tokens: list[int], tail: int) -> list[int]:
        """Drop the oldest that the last `tail` of `tokens` can do without, and render the rest."""
        messages, cuts, wanted = self.messages, list(_cuts(self.messages)), tokens[: -tail - 1 : -1]
        rendered = cache(lambda cut: render(_from(messages, *cut)))

        def too_late(cut: tuple[int, int]) -> bool:
            return common_prefix(rendered(cut)[::-1], wanted) < tail

        # Rendering is slow, and nearly always one of the first few cuts is the last that serves.
        bound = 1
        while bound <= len(cuts) and not too_late(cuts[bound - 1]):
            bound *= 2
        count = bisect_left(cuts, True, bound // 2, min(bound - 1, len(cuts)), key=too_late)
        if not count or len(rendered(cuts[count - 1])) > len(tokens):
            return tokens
        self.messages = _from(messages, *cuts[count - 1])
        return rendered(cuts[count - 1])


def joined(messages: list[Message], new: list[Message]) -> list[Message]:
    """Images that no one has spoken of yet are one message with what the user adds next."""
    if messages and new and new[0]["role"] == "user":
        seen = parts_of(messages[-1])
        if all(part["type"] == "image" for part in seen):
            return [*messages[:-1], new[0] | {"content": seen + parts_of(new[0])}, *new[1:]]
    return [*messages, *new]


def opening(messages: list[Message]) -> list[Message]:
    """The system messages at the start, which are never dropped."""
    return list(takewhile(lambda message: message["role"] == "system", messages))


def _cuts(messages: list[Message]) -> Iterator[tuple[int, int]]:
    """Each message and part with which a conversation could go on after its system messages."""
    first = len(opening(messages))
    for index, message in enumerate(messages[first:], first):
        if message["role"] == "user":
            yield from ((index, part) for part in range(index == first, len(parts_of(message))))
        elif message["role"] == "assistant" and messages[index - 1]["role"] == "tool":
            yield index, 0


def _from(messages: list[Message], index: int, part: int) -> list[Message]:
    message = messages[index]
    if part:
        message = message | {"content": content_of(parts_of(message)[part:])}
    # Many templates insist that the user speaks first.
    asked = [] if message["role"] == "user" else messages[:index]
    question = [each for each in asked if each["role"] == "user"][-1:]
    return [*opening(messages), *question, message, *messages[index + 1 :]]
