"""From a prompt to umT5's features, as Wan was trained on them."""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ftfy
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from tenuto.errors import InvalidInput

_CHARACTERS_A_TOKEN = 64
"""More than any prompt that fits has, so that a huge one is refused unread."""


class PromptTokenizer:
    def __init__(self, path: Path, max_tokens: int) -> None:
        try:
            self._tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise InvalidInput(f"cannot use {path}: {error}; download it again") from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._max_tokens = max_tokens

    def __call__(self, text: str, what: str) -> list[int]:
        """With the end token and no padding. An error calls the text `what`."""
        limit = f"and the model reads {self._max_tokens} tokens; shorten it"
        if len(text) > self._max_tokens * _CHARACTERS_A_TOKEN:
            raise InvalidInput(f"{what} has {len(text):,} characters, {limit}")
        text = html.unescape(html.unescape(ftfy.fix_text(text)))
        ids = list(self._tokenizer.encode(" ".join(text.split())).ids)
        if len(ids) > self._max_tokens:
            raise InvalidInput(f"{what} has {len(ids):,} tokens, {limit}")
        return ids


def encode(encoder: Any, ids: Sequence[int], length: int) -> Tensor:
    """[length, width]. Padding would be masked and then zeroed, so it is never computed."""
    rows = encoder(torch.tensor([ids], device=encoder.device)).last_hidden_state[0]
    return F.pad(rows, (0, 0, 0, length - len(ids)))
