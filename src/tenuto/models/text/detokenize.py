"""Turns tokens into text that is safe to stream: whole characters, and no part of a stop string."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 8


class Pieces(dict[int, str]):
    """The text that each token adds after whole characters, or "" if that takes decoding."""

    def __init__(self, decode: Decode) -> None:
        self.decode = decode

    def __missing__(self, token: int) -> str:
        once, twice = self.decode([token]), self.decode([token, token])
        self[token] = "" if _INCOMPLETE in once + twice else twice[len(once) :]
        return self[token]


class TextStream:
    """The text goes on from that of the tokens `before`, if there are any."""

    def __init__(self, pieces: Pieces, stops: Sequence[str], before: Sequence[int] = ()) -> None:
        self._pieces, self._decode = pieces, pieces.decode
        self._stops = sorted(stops)
        self._context = [token for token in before[-_CONTEXT_TOKENS:] if token >= 0]
        """The last tokens that gave text. Some tokenizers drop a leading space without them."""
        self._undecoded: list[int] = []
        self._is_whole = False
        """Whether all the tokens so far have given their text."""
        self._held = ""
        self.heeds_stops = True
        self.hit_stop = False

    def push(self, token: int) -> str:
        """The text that this token makes safe to show."""
        if self._is_whole and (text := self._pieces[token]):
            self._context = [token]
            return self._release(text) if self._stops else text
        self._undecoded.append(token)
        text = self._new_text()
        if not text or text.endswith(_INCOMPLETE):  # The rest of a character may yet come.
            self._is_whole = False
            return self._release(text) if self._find_stop(text.rstrip(_INCOMPLETE)) >= 0 else ""
        self._context, self._undecoded, self._is_whole = self._undecoded, [], True
        return self._release(text)

    def flush(self) -> str:
        """What was held back in vain, now that no more tokens will come."""
        if self.hit_stop:
            return ""
        # A character that the reply's end cut short is no text at all.
        text = self._release(self._new_text().rstrip(_INCOMPLETE))
        return text if self.hit_stop else text + self._held

    def _new_text(self) -> str:
        known = self._decode(self._context).rstrip(_INCOMPLETE)
        return self._decode(self._context + self._undecoded)[len(known) :]

    def _find_stop(self, new: str) -> int:
        text = self._held + new
        found = filter(text.__contains__, self._stops if self.heeds_stops else ())
        return min(map(text.find, found), default=-1)

    def _release(self, new: str) -> str:
        text, stop = self._held + new, self._find_stop(new)
        if stop >= 0:
            self.hit_stop = True
            return text[:stop]
        safe = could_begin_at(text, self._stops) if self.heeds_stops else len(text)
        self._held = text[safe:]
        return text[:safe]


def could_begin_at(text: str, markers: Sequence[str]) -> int:
    """From where the text's end is the start of one of the sorted `markers`; else its length."""
    for at in range(len(text)) if markers else ():
        tail = text[at:]
        place = bisect_left(markers, tail)
        if place < len(markers) and markers[place].startswith(tail):
            return at
    return len(text)
