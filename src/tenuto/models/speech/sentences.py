"""Finds where streamed text can be spoken without waiting for more."""

import re

LONGEST = 240
"""Characters to wait for a sentence's end. Even at four bytes each they fit eSpeak's line."""

_END = re.compile(r"""[.!?\u2026]["'\u201d\u2019)*_]*\s|[\u3002\uff01\uff1f\n]""")
# A list's number, an initial, or a title.
_NOT_AN_END = re.compile(r"(^\s*\d+|\b[A-Z]|\b(Mrs?|Ms|Dr|Prof|St|Mt|vs|e\.g|i\.e))\. $")


class Sentences:
    def __init__(self) -> None:
        self._held = ""

    def push(self, text: str) -> list[str]:
        """The sentences that this text finishes."""
        self._held += text
        found = []
        while end := self._first_end():
            found.append(self._held[:end])
            self._held = self._held[end:]
        return found

    def flush(self) -> list[str]:
        held, self._held = self._held, ""
        return [held] if held else []

    def _first_end(self) -> int:
        text = self._held[:LONGEST]
        for match in _END.finditer(text):
            if not _NOT_AN_END.search(text, 0, match.end()):
                return match.end()
        if len(text) < LONGEST:
            return 0
        return text.rfind(", ") + 1 or text.rfind(" ") + 1 or LONGEST
