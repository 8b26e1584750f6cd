"""What a turn was asked, checked before the turn begins."""

from array import array
from collections.abc import Sequence
from contextvars import Context
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from tenuto.errors import ContextOverflow, InvalidInput
from tenuto.models.adapters import Applied
from tenuto.models.chat.messages import Message, parts_of
from tenuto.models.chat.options import Options
from tenuto.models.chat.receipts import Receipt


class Request(NamedTuple):
    messages: list[Message]
    options: Options
    receipt: Receipt | None = None
    adapter: Applied | None = None
    media: Any = None
    """What read the images that `messages` name."""
    raw: "str | array[int] | None" = None
    """The content, if it came alone, and as a raw session takes it."""
    candidates: "Sequence[array[int]]" = ()
    """To score."""
    caller: Context | None = None
    """Where it was made, which says whether the session's adapter may be a path."""
    replaced: Sequence[Message] = ()
    """In an edit, the last messages of the chat, whose place `messages` take."""

    @property
    def texts(self) -> list[str]:
        return [part.get("text", "") for each in self.messages for part in parts_of(each)]


def is_token_ids(content: object) -> bool:
    if isinstance(content, list | tuple | range):
        return bool(content) and isinstance(content[0], Integral)
    return getattr(content, "ndim", None) == 1


def parse_token_ids(content: Any, where: str, vocab_size: int, most: int) -> "array[int]":
    if len(content) > most:
        raise overflow(f"{len(content)} tokens", most)
    ids = content.tolist() if hasattr(content, "tolist") else content
    for token in ids:
        if not (type(token) is int or isinstance(token, np.integer)) or not 0 <= token < vocab_size:
            raise InvalidInput(
                f"{where} must be text or token ids from 0 to {vocab_size - 1}, and has "
                f"{token!r:.80}"
            )
    return array("q", ids)


def overflow(size: str, max_context: int) -> ContextOverflow:
    return ContextOverflow(
        # Clients such as litellm know this error by its first words.
        f"the prompt is too long: it has {size}, but the model's context of {max_context} "
        "must hold the reply too; shorten the message, rewind, or start a new session"
    )
