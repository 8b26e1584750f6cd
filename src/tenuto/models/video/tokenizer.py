"""Prompts with images in them. An image's tokens are negative ids made from its content."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from tenuto.errors import InvalidInput
from tenuto.models.chat.messages import Message, image_ids, parts_of
from tenuto.models.chat.tokenizer import ChatTokenizer

_PLACEHOLDER, _BORDER, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"
_IMAGE = "\ud801"
"""A lone surrogate, which no message can hold."""


@lru_cache(maxsize=1024)
def image_tokens(id: str, count: int) -> tuple[int, ...]:
    bits = np.frombuffer(blake3(id.encode()).digest(8 * count), "<u8") | np.uint64(1 << 63)
    return tuple(bits.astype(np.int64).tolist())


class VideoTokenizer(ChatTokenizer):
    """`render` leaves marks in its text, which `encode` turns into images."""

    def __init__(self, folder: Path, tokens_per_image: int) -> None:
        super().__init__(folder)
        self._count = tokens_per_image
        self._before, self._after = super().encode(_BORDER + _WHOLE), super().encode(_BORDER)
        if self.is_plain or len(self._before) != 2:
            raise InvalidInput(
                f"the tokenizer in {folder} lacks SmolVLM's chat template or image tokens; "
                "download the model again"
            )
        self.special_tokens |= set(self.added_tokens)  # The tags of an image's rows among them.
        self.image_length = len(self._before) + tokens_per_image + len(self._after)

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] = {},
        source: str | None = None,
    ) -> str:
        # Some templates take only lists of parts.
        in_parts = [message | {"content": parts_of(message)} for message in messages]
        first, *rest = super().render(in_parts, tools, variables, source).split(_PLACEHOLDER)
        if len(ids := image_ids(messages)) != len(rest):
            raise InvalidInput(f"the chat template shows {len(rest)} images of {len(ids)}")
        marked = (f"{_IMAGE}{id}{_IMAGE}{text}" for id, text in zip(ids, rest, strict=True))
        return first + "".join(marked)

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for index, piece in enumerate(text.split(_IMAGE)):
            if index % 2:
                tokens += [*self._before, *image_tokens(piece, self._count), *self._after]
            else:
                tokens += super().encode(piece)
        return tokens
