"""Prompts with images in them. An image's tokens are negative ids made from its content."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from tenuto.errors import InvalidInput
from tenuto.models.chat.messages import Message, image_ids, parts_of
from tenuto.models.chat.tokenizer import ChatTokenizer

_PLACEHOLDER, _BORDER, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"
# Lone surrogates, which no message can hold.
_BREAK, _IMAGE = "\ud800", "\ud801"
_SPELT = re.compile(r"<(?=(?:image|fake_token_around_image|global-img|row_\d+_col_\d+)>)")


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
        self.image_length = len(self._before) + tokens_per_image + len(self._after)

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        first, *rest = super().render(list(map(_escaped, messages)), tools).split(_PLACEHOLDER)
        if len(ids := image_ids(messages)) != len(rest):
            raise InvalidInput(f"the chat template shows {len(rest)} images of {len(ids)}")
        marked = (f"{_IMAGE}{id}{_IMAGE}{text}" for id, text in zip(ids, rest, strict=True))
        return first + "".join(marked)

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for index, piece in enumerate(text.split(_IMAGE)):
            if index % 2:
                tokens += [*self._before, *image_tokens(piece, self._count), *self._after]
                continue
            for plain in filter(None, piece.split(_BREAK)):
                tokens += super().encode(plain)
        return tokens


def _escaped(message: Message) -> Message:
    """Break up text that spells an image's token. Some templates take only lists of parts."""
    parts = [
        part | {"text": _SPELT.sub("<" + _BREAK, part["text"])} if "text" in part else part
        for part in parts_of(message)
    ]
    return message | {"content": parts}
