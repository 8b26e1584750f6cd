"""Which messages of a long chat can be left out while its latest are rendered."""

from itertools import pairwise
from typing import NamedTuple, Self

from tenuto.models.chat.messages import Message
from tenuto.models.chat.transcript import Transcript

KEPT_MESSAGES = 8
"""At least so many stay at the chat's end, and a gap grows once there are twice as many."""


class Gaps(NamedTuple):
    """Each runs from one reply to another, so the roles still follow. The last question stays."""

    earlier: range = range(0)
    """From the first reply to an answer that a question follows."""
    steps: range = range(0)
    """Calls and their results since the last question."""

    @property
    def end(self) -> int:
        return max(self.earlier.stop, self.steps.stop)

    def excerpt(self, transcript: Transcript) -> list[Message]:
        between = transcript.read(self.earlier.stop, self.steps.start) if self.steps else []
        return transcript.read(0, self.earlier.start) + between + transcript.read(self.end)

    def hold_for(self, transcript: Transcript) -> bool:
        """Once the steps are over, a template may write them otherwise."""
        if self.end >= transcript.length:
            return False
        return not self.steps or all(map(_is_step, transcript.read(self.end)))

    def can_grow(self, transcript: Transcript) -> bool:
        return transcript.length - max(self.end, KEPT_MESSAGES) >= 2 * KEPT_MESSAGES

    def wider(self, transcript: Transcript) -> Self | None:
        messages = transcript.read(self.end)
        pairs = list(enumerate(pairwise(messages[: 1 - KEPT_MESSAGES]), self.end + 1))
        answers = [at - 1 for at, pair in pairs if _follows_answer(*pair)]
        replies = (at for at, pair in pairs if _roles(pair) == ["user", "assistant"])
        start = self.earlier.start or next(replies, None)
        if start and answers and answers[-1] > max(start, self.end):
            return self._replace(earlier=range(start, answers[-1]))
        others = (at for at, each in enumerate(messages, self.end) if not _is_step(each))
        last_other = max(others, default=0)
        steps = [at for at, pair in pairs if at > last_other and _begins_later_step(*pair)]
        if len(steps) > 1:
            return self._replace(steps=range(self.steps.start or steps[0], steps[-1]))
        return None


def _roles(messages: tuple[Message, ...]) -> list[str]:
    return [each["role"] for each in messages]


def _follows_answer(before: Message, message: Message) -> bool:
    return _roles((before, message)) == ["assistant", "user"] and "tool_calls" not in before


def _is_step(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def _begins_later_step(before: Message, message: Message) -> bool:
    return before["role"] == "tool" and "tool_calls" in message
