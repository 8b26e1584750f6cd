"""What a chat turn returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    """The whole context: history, template and the new message."""
    cached_tokens: int
    """Those of them that were not computed again."""
    completion_tokens: int


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    """All that was generated, an end token or a stop string's tokens included."""
    logprobs: list[float]
    """One for each token, before temperature, penalties and bias."""
    finish_reason: Literal["stop", "length", "tool_calls"]
    usage: Usage
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """In OpenAI's shape: an `id`, and a `function` with a `name` and JSON `arguments`."""
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    """With that option, the likeliest tokens at each position and their logprobs."""
    reasoning: str = field(default="", kw_only=True)
    """The thought that came before the text, without its markers."""
    dropped_tokens: int = field(default=0, kw_only=True)
    """How many tokens of the session its `window` has left behind so far."""
    accepted_drafts: int = field(default=0, kw_only=True, compare=False)
    rejected_drafts: int = field(default=0, kw_only=True, compare=False)
    """How many tokens speculation guessed rightly, and wrongly."""


@dataclass(frozen=True)
class Reasoning:
    """The event that brings more of a reply's thought."""

    text: str


class Scores(NamedTuple):
    """Of a candidate that a session has scored."""

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: Sequence[list[tuple[int, float]]] = ()
    """With that option, the likeliest tokens at each position and their logprobs."""


class Scored(NamedTuple):
    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


class Piece(str):
    """Streamed text, when `top_logprobs` was given."""

    tokens: list[Scored]
    """Those generated since the piece of text before, a thought's among them."""
