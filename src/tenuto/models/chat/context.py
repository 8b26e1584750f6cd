"""What a turn wants logits for, and how that relates to what the session has computed."""

from typing import Any, NamedTuple, Protocol, Self

from tenuto.state import FixedState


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


class Prompt(NamedTuple):
    tokens: list[int]
    """The turn appends each token that it chooses to this very list."""
    reusable: int
    """The cache is right for this many of them at most. It may hold fewer, and wrong ones after."""
    salt: object
    """Only turns whose salts have one `digest` may share prefixes. It covers the adapter."""
    adapter: Any = None
    """The `weights` that the adapter registry gave."""
    context: Context = Context()


class Scoring(Protocol):
    """A `Work` that gives the `Logits` after a prompt's tokens, each time that it is yielded."""

    computed: int
    """How many tokens it has run, as against found in the session or the cache."""
