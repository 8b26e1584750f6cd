"""Turns tokens into text that is safe to stream: whole characters, and no part of a stop string."""

from collections.abc import Callable, Sequence


class TextStream:
    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str]) -> None:
        self._decode = decode
        self._stops = stops
        self._context: list[int] = []
        """The last tokens that gave text. Some tokenizers drop a leading space without them."""
        self._undecoded: list[int] = []
        self._held = ""
        self.hit_stop = False

    def push(self, token: int) -> str:
        """The text that this token makes safe to show."""
        self._undecoded.append(token)
        text = self._new_text()
        if not text or text.endswith("\ufffd"):  # The rest of a character may yet come.
            whole = self._held + text.rstrip("\ufffd")
            return self._release(text) if any(stop in whole for stop in self._stops) else ""
        return self._release(text)

    def flush(self) -> str:
        """What was held back in vain, now that no more tokens will come."""
        if self.hit_stop:
            return ""
        # A character that the reply's end cut short is no text at all.
        text = self._release(self._new_text().rstrip("\ufffd"))
        return text if self.hit_stop else text + self._held

    def _new_text(self) -> str:
        known = self._decode(self._context)
        return self._decode(self._context + self._undecoded)[len(known) :]

    def _release(self, new: str) -> str:
        self._context, self._undecoded = self._undecoded, []
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.hit_stop = True
            return text[: min(found)]
        safe = min((could_begin_at(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def could_begin_at(text: str, stop: str) -> int:
    starts = range(max(len(text) - len(stop) + 1, 0), len(text))
    return next((at for at in starts if stop.startswith(text[at:])), len(text))
