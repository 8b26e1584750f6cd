"""What a chat turn returns."""

from dataclasses import dataclass
from typing import Literal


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
    finish_reason: Literal["stop", "length"]
    usage: Usage
