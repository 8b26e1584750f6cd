"""Keeps a control token apart from text that spells it, in a prompt and in a reply.

Both use lone surrogates, which no message holds and no tokenizer decodes.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby

from tenuto.models.chat.dialects.description import Dialect, map_texts
from tenuto.models.text.detokenize import Pieces

BREAK = "\ud800"
"""In a prompt, no token reaches across it."""

_FIRST_MARK = 0xD900
MARK = "[\ud900-\ud9ff]"
"""As a pattern. In a reply, each stands for one of the dialect's tokens."""


def breaker(spellings: Iterable[str]) -> Callable[[str], str]:
    """Puts a `BREAK` after the opening of each of these, wherever they are in a text."""
    ordered = sorted({each for each in spellings if len(each) > 1})
    # SmolLM3's template takes out each "/think", so the slash goes with the opening.
    openings = groupby(ordered, lambda each: each[:2] if re.match("</.", each) else each[0])
    starts = [
        f"{re.escape(opening)}(?={_any_of([each[len(opening) :] for each in same])})"
        for opening, same in openings
    ]
    pattern = re.compile("|".join(starts) or "(?!)")
    return lambda text: pattern.sub(rf"\g<0>{BREAK}", text) if pattern.search(text) else text


def _any_of(ordered: list[str]) -> str:
    """A pattern shaped as a tree, since a tokenizer may have thousands of control tokens."""
    if not ordered[0]:
        return ""
    branches = [
        re.escape(first) + _any_of([each[1:] for each in same])
        for first, same in groupby(ordered, lambda each: each[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def tags_of(dialect: Dialect) -> list[str]:
    """The parts of a dialect that a tokenizer may have tokens for."""
    return sorted(set(re.findall(r"<[^<>\s$]+>|\[/?[A-Z_]+\]", repr(dialect))))


class Marks:
    """A reply's text, in which each of the dialect's own tokens is one character."""

    def __init__(
        self, dialect: Dialect, added: Mapping[str, int], decode: Callable[[list[int]], str]
    ) -> None:
        tags = [tag for tag in tags_of(dialect) if tag in added]
        self._by_tag = {tag: chr(_FIRST_MARK + index) for index, tag in enumerate(tags)}
        self._by_token = {added[tag]: mark for tag, mark in self._by_tag.items()}
        self._shown = {ord(mark): decode([token]) for token, mark in self._by_token.items()}
        self._decode = decode
        self.pieces = Pieces(self.decode)
        self.tokens = {mark: token for token, mark in self._by_token.items()}
        self.dialect = map_texts(self.mark, dialect)

    def mark(self, text: str) -> str:
        for tag, mark in self._by_tag.items():
            text = text.replace(tag, mark)
        return text

    def decode(self, tokens: Sequence[int]) -> str:
        if self._by_token.keys().isdisjoint(tokens):
            return self._decode(list(tokens))
        return "".join(
            "".join(map(self._by_token.__getitem__, run)) if marked else self._decode(list(run))
            for marked, run in groupby(tokens, self._by_token.__contains__)
        )

    def unmark(self, text: str) -> str:
        """What is left of them where they proved to mean nothing."""
        return text if text.isascii() else text.translate(self._shown)
