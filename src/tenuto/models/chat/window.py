"""What a chat does about the end of its context: refuse, or slide a window over the messages."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from typing import cast

from tenuto.errors import InvalidInput
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.prefix import common_prefix
from tenuto.memory.sequence import pages_for
from tenuto.memory.window import Window
from tenuto.models.chat.messages import Message, content_of, opening, parts_of
from tenuto.models.chat.state import Context
from tenuto.models.chat.transcript import Transcript
from tenuto.state import PagedKV, State

Encode = Callable[[Transcript], Sequence[int]]
Cut = tuple[int, int]
"""The index of a message, and of a part in it."""

MIN_WINDOW = 2 * PAGE_TOKENS


class FixedContext:
    """A prompt that is too long is refused."""

    def window(self, state: State) -> Window | None:
        return None

    def resume(self, state: State) -> Window | None:
        """The window, at the start of a turn."""
        return None

    def check(self, state: State) -> None:
        """Raise ValueError unless the window is one that this policy gives."""
        if len(state.window):
            raise ValueError("it has a window, which this model cannot slide")

    def can_rebuild(self, state: State) -> bool:
        """Whether the session's cache follows from its messages."""
        return True

    def open(self, state: State, size: object, encode: Encode) -> None:
        raise InvalidInput(
            "window needs the fused path, and a model with no recurrent state; leave it out"
        )


class Windows(FixedContext):
    """A session may have a window. Release 0.1.0 recorded that only in the attention state."""

    def __init__(self, max_context: int) -> None:
        self._max_context = max_context

    def window(self, state: State) -> Window | None:
        noted, kv = state.window.view(), cast(PagedKV, state.kv)
        return Window(**noted) if noted else kv.sequence.window

    def resume(self, state: State) -> Window | None:
        if window := self.window(state):
            state.kv.sequence.window, state.kv.sequence.max_context = window, None
            if not len(state.window):
                state.window.commit(asdict(window))
        return window

    def check(self, state: State) -> None:
        window, sequence = self.window(state), state.kv.sequence
        if window and (
            window.total > self._max_context or (sequence.seen and sequence.window != window)
        ):
            raise ValueError("its window does not fit its attention state")

    def can_rebuild(self, state: State) -> bool:
        # The rows that are left were computed from messages that are gone.
        if Context.read(state.context).skipped:
            return False
        return bool(len(state.window)) or not self.window(state)

    def open(self, state: State, size: object, encode: Encode) -> None:
        """The first tokens are the pages of the system messages and tools."""
        if type(size) is not int or not MIN_WINDOW <= size <= self._max_context:
            raise InvalidInput(
                f"window must be a number of tokens from {MIN_WINDOW} to the model's context of "
                f"{self._max_context}, not {size!r:.40}"
            )
        system, total = opening(state.messages.view()), size - size % PAGE_TOKENS
        asked = (Transcript((), [*system, {"role": "user", "content": text}]) for text in "A?")
        tokens = common_prefix(*map(encode, asked))
        first = max(pages_for(tokens), 1) * PAGE_TOKENS
        if first >= total:
            raise InvalidInput(
                f"the system messages and tools take {tokens} tokens, which a window keeps for "
                f"good; make window well over {first}, not {size}"
            )
        state.window.commit(asdict(Window(first, total)))


def shorten(
    transcript: Transcript, encode: Encode, tokens: Sequence[int], tail: int
) -> tuple[Transcript, Sequence[int]]:
    """Without the oldest messages that the last `tail` of its `tokens` can do without."""
    messages, wanted = transcript.read(), tokens[: -tail - 1 : -1]
    cuts = list(cuts_of(messages))
    encoded = cache(lambda cut: encode(Transcript((), from_cut(messages, *cut))))

    def too_late(cut: Cut) -> bool:
        return common_prefix(encoded(cut)[::-1], wanted) < tail

    # Encoding is slow, and nearly always one of the first few cuts is the last that serves.
    bound = 1
    while bound <= len(cuts) and not too_late(cuts[bound - 1]):
        bound *= 2
    count = bisect_left(cuts, True, bound // 2, min(bound - 1, len(cuts)), key=too_late)
    if not count or len(encoded(cut := cuts[count - 1])) > len(tokens):
        return transcript, tokens
    return transcript.keeping(messages, from_cut(messages, *cut)), encoded(cut)


def cuts_of(messages: list[Message]) -> Iterator[Cut]:
    """Each message and part with which a conversation could go on after its system messages."""
    first = len(opening(messages))
    for index, message in enumerate(messages[first:], first):
        if message["role"] == "user":
            start = 1 if index == first else 0  # A cut at the very start would drop nothing.
            yield from ((index, part) for part in range(start, len(parts_of(message))))
        elif message["role"] == "assistant" and messages[index - 1]["role"] == "tool":
            yield index, 0


def from_cut(messages: list[Message], index: int, part: int) -> list[Message]:
    message = messages[index]
    if part:
        message = message | {"content": content_of(parts_of(message)[part:])}
    # Many templates insist that the user speaks first.
    asked = [] if message["role"] == "user" else messages[:index]
    question = [each for each in asked if each["role"] == "user"][-1:]
    return [*opening(messages), *question, message, *messages[index + 1 :]]
