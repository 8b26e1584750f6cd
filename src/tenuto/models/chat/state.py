"""The objects that every chat has. Its cache and its media add their own."""

from datetime import date
from typing import NamedTuple, Self

from tenuto.models.text.tokens import IdList
from tenuto.state import FixedState, LatentBuffer, State
from tenuto.state.base import StateObject

KEPT_RECEIPTS = 32


class ChatState(State):
    messages: LatentBuffer
    tokens: IdList
    """Those that the cache was computed from, and perhaps some more. A raw session's truth."""
    raw: FixedState
    context: FixedState
    window: FixedState
    """Its `first` and `total`, if it has one."""
    tools: FixedState
    adapter: FixedState
    """The options `adapter` and `adapter_scale`, for turns that name no other."""
    date: FixedState
    """The day that a template shows as today, so that a prompt does not change at midnight."""
    receipts: LatentBuffer
    spent_keys: IdList
    """Hashes of the idempotency keys whose receipts have gone."""
    note: FixedState


def chat_objects() -> dict[str, StateObject]:
    return {
        "messages": LatentBuffer(),
        "tokens": IdList(),
        "raw": FixedState(),
        "context": FixedState(),
        "window": FixedState(),
        "tools": FixedState(),
        "adapter": FixedState(),
        "date": FixedState(),
        "receipts": LatentBuffer(KEPT_RECEIPTS),
        "spent_keys": IdList(),
        "note": FixedState(),
    }


def session_date(state: ChatState) -> date:
    """The day on which this was first asked."""
    if state.date.view() is None:
        state.date.commit(date.today().isoformat())
    return date.fromisoformat(state.date.view())


class Context(NamedTuple):
    """How the session's cache came about, beyond its tokens."""

    adapter: str = ""
    """The key of the adapter and scale under which it was computed."""
    skipped: int = 0
    """It also has positions for this many tokens, of messages that a window has since dropped."""
    forgotten: int = 0
    """The tokens of all dropped messages, also from before the cache was last begun afresh."""

    @classmethod
    def read(cls, holder: FixedState) -> Self:
        context = cls(**holder.view() or {})
        if list(map(type, context)) != [str, int, int] or not 0 <= context[1] <= context[2]:
            raise ValueError("it does not say how its cache was computed")
        return context

    def write(self, holder: FixedState) -> None:
        if self != self.read(holder):
            holder.commit(self._asdict())
