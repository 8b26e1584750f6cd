"""Guesses at a reply's next tokens: what followed the last time that it said the same."""

from collections.abc import Sequence

import numpy as np

DENSE_ROWS, EXPERT_ROWS = 4, 1
"""Reading the weights costs a step as much as this many rows. With experts, a row reads its own."""
LARGEST_BATCH = 32
"""Beyond this, even a sure draft saves less than looking for it costs."""
SHORTEST_MATCH, LONGEST_MATCH = 2, 16
_FIRST_CHANCES = (0.0, 0.0, 0.2, 0.4, 0.65, 0.85)
"""That a match goes on by one token, by the bit length of its length."""
_LEARNING_RATE = 0.1
_NO_TOKEN = 0x10FFFF


class Drafter:
    """It learns from every token how far matches go on, so a draft that would not pay is not made.

    Tokens are held as the characters of a string, which Python searches quickly.
    """

    def __init__(
        self, prompt: Sequence[int], prediction: Sequence[int] = (), *, has_experts: bool = False
    ) -> None:
        self._weight_rows = EXPERT_ROWS if has_experts else DENSE_ROWS
        self._text = _as_text(prediction) + chr(_NO_TOKEN) + _as_text(prompt)
        self._known = len(prompt)
        self._next, self._matched = 0, 2 * SHORTEST_MATCH if prediction else 0
        """The latest `_matched` tokens also come just before the place `_next`."""
        self._chances = list(_FIRST_CHANCES)

    def draft(self, tokens: Sequence[int], most: int, batch: int) -> list[int]:
        """What is likely enough to follow `tokens`, in a step of `batch` sequences."""
        self._follow(tokens[self._known :])
        self._known = len(tokens)
        if not self._matched:
            return []
        # A draft costs a row. If right, it saves a row and this sequence's share of the weights.
        least, chance, draft = batch / (batch + self._weight_rows), 1.0, list[int]()
        for character in self._text[self._next : self._next + most]:
            chance *= self._chances[_bucket(self._matched + len(draft))]
            if chance < least or ord(character) == _NO_TOKEN:
                break
            draft.append(ord(character))
        return draft

    def _follow(self, new: Sequence[int]) -> None:
        added = "".join(map(chr, new))
        self._text += added
        if self._matched:
            for character in added:
                bucket, is_right = _bucket(self._matched), character == self._text[self._next]
                self._chances[bucket] += _LEARNING_RATE * (is_right - self._chances[bucket])
                if not is_right:
                    self._matched = 0
                    break
                self._next, self._matched = self._next + 1, self._matched + 1
        if not self._matched:
            self._find_match()

    def _find_match(self) -> None:
        """The longest, and of those the latest."""
        text = self._text
        end = len(text) - 1
        for length in range(SHORTEST_MATCH, LONGEST_MATCH + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                return
            self._next = end = start + length
            self._matched = length


def _bucket(matched: int) -> int:
    return min(matched, LONGEST_MATCH).bit_length()


def _as_text(tokens: Sequence[int]) -> str:
    ids = np.asarray(tokens, np.int64)
    characters = np.where(ids < 0, _NO_TOKEN, ids).astype("<u4")  # Negative ids stand for media.
    return characters.tobytes().decode("utf-32-le", "surrogatepass")
