"""What two tuples of chunks share, found with no Python work for each shared chunk."""

from collections.abc import Hashable, Iterator
from itertools import compress, count
from operator import ne
from typing import TypeVar

T = TypeVar("T", bound=Hashable)

BLOCK = 128


def runs(before: tuple[T, ...], after: tuple[T, ...]) -> Iterator[slice | T]:
    """Spell `after` as ascending slices of `before`, and items that those do not give."""
    if done := len(after) if before is after else _matching(before, 0, after, 0):
        yield slice(0, done)
    reached = done
    first_at = dict(zip(reversed(before[done:]), count(len(before) - 1, -1)))
    while done < len(after):
        item = after[done]
        start = reached if before[reached : reached + 1] == (item,) else first_at.get(item, -1)
        if start < reached:
            yield item
            done += 1
        else:
            length = _matching(before, start, after, done)
            reached, done = start + length, done + length
            yield slice(start, reached)


def added(before: tuple[T, ...], after: tuple[T, ...]) -> list[T]:
    """Every item of `after` that `before` lacks, and perhaps some that moved or repeat."""
    if not before:
        return list(after)
    return [item for item in runs(before, after) if not isinstance(item, slice)]


def _matching(left: tuple[T, ...], i: int, right: tuple[T, ...], j: int) -> int:
    """How many items are equal from `left[i]` and `right[j]` on."""
    most = min(len(left) - i, len(right) - j)
    for done in range(0, most, BLOCK):
        ours, theirs = left[i + done : i + done + BLOCK], right[j + done : j + done + BLOCK]
        if ours != theirs:
            return next(compress(count(done), map(ne, ours, theirs)), most)
    return most
