"""Finds where streamed text can be spoken without waiting for more."""

import re

LONGEST = 240
"""Characters to wait for a sentence's end. Even at four bytes each they fit eSpeak's line."""
THINK, END_THINK = "<think>", "</think>"

_END = re.compile(r"""[.!?\u2026]["'\u201d\u2019)*_]*\s|[\u3002\uff01\uff1f\n]""")
# A list's number, an initial, or a title.
_NOT_AN_END = re.compile(r"(^\s*\d+|\b[A-Z]|\b(Mrs?|Ms|Dr|Prof|St|Mt|vs|e\.g|i\.e))\. $")


class Sentences:
    """Reasoning with which the text begins is left out. With `thinking`, it has already begun."""

    def __init__(self, thinking: bool = False) -> None:
        self._held = THINK if thinking else ""
        self._answering = False

    def push(self, text: str) -> list[str]:
        """The sentences that this text finishes."""
        self._held += text
        if not self._answering:
            start = self._held.lstrip()
            if THINK.startswith(start) or (start.startswith(THINK) and END_THINK not in start):
                return []
            self._held = start.partition(END_THINK)[2] if start.startswith(THINK) else self._held
            self._answering = True
        found = []
        while end := self._first_end():
            found.append(self._held[:end])
            self._held = self._held[end:]
        return found

    def flush(self) -> list[str]:
        held, self._held = self._held, ""
        return [held] if held and self._answering else []

    def _first_end(self) -> int:
        text = self._held[:LONGEST]
        for match in _END.finditer(text):
            if not _NOT_AN_END.search(text, 0, match.end()):
                return match.end()
        if len(text) < LONGEST:
            return 0
        return text.rfind(", ") + 1 or text.rfind(" ") + 1 or LONGEST
