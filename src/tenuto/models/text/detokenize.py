"""Turns tokens into text that is safe to stream: whole characters, and no part of a stop string."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence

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


class Detokenizer:
    """The text goes on from that of the tokens `before`, if there are any."""

    def __init__(self, pieces: Pieces, before: Sequence[int] = ()) -> None:
        self._pieces, self._decode = pieces, pieces.decode
        self._context = [token for token in before[-_CONTEXT_TOKENS:] if token >= 0]
        """The last tokens that gave text. Some tokenizers drop a leading space without them."""
        self._undecoded: list[int] = []
        self._given = 0
        """How many characters those have given already."""
        self._is_whole = False
        """Whether all the tokens so far have given their text."""

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        if self._is_whole and (text := self._pieces[token]):
            self._context = [token]
            return text
        self._undecoded.append(token)
        known = self._decode(self._context).rstrip(_INCOMPLETE)
        text = self._decode(self._context + self._undecoded)[len(known) :]
        new = text.rstrip(_INCOMPLETE)[self._given :]
        self._is_whole = bool(text) and not text.endswith(_INCOMPLETE)
        if self._is_whole:
            self._context, self._undecoded, self._given = self._undecoded, [], 0
        else:  # The rest of a character may yet come.
            self._given += len(new)
        return new


class StopFilter:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(stops)
        self._held = ""
        self.hit = False

    def push(self, new: str, *, last: bool = False) -> str:
        """The text that is certainly before any stop string."""
        text = self._held + new
        if found := list(filter(text.__contains__, self._stops)):
            self.hit = True
            return text[: min(map(text.find, found))]
        safe = len(text) if last else could_begin_at(text, self._stops)
        self._held = text[safe:]
        return text[:safe]


def could_begin_at(text: str, markers: Sequence[str]) -> int:
    """From where the text's end is the start of one of the sorted `markers`; else its length."""
    for at in range(len(text)):
        tail = text[at:]
        place = bisect_left(markers, tail)
        if place < len(markers) and markers[place].startswith(tail):
            return at
    return len(text)
