"""The order in which waiting turns are served."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

PATIENCE = 8
"""The rounds that a lane lets more urgent ones have, before it has one."""

T = TypeVar("T")
Key = tuple[int, bool]
"""A priority, and whether the work is longer than a decode."""


class Lanes(Generic[T]):
    """A queue for each key. Lower keys go first, unless a lane has been passed over too long.

    A turn joins the back of its lane whenever it has more to do, so a lane's turns share equally.
    """

    def __init__(self) -> None:
        self._lanes: dict[Key, deque[T]] = {}
        self._served: dict[Key, int] = {}
        """The round in which each lane last moved."""
        self._round = 0

    def add(self, key: Key, task: T) -> None:
        try:
            self._lanes[key].append(task)
        except KeyError:
            self._lanes[key], self._served[key] = deque([task]), self._round

    def __iter__(self) -> Iterator[T]:
        """One round. A turn leaves its lane only once the one after it is asked for."""
        this_round = self._round + 1
        for key in self._order():
            lane = self._lanes[key]
            while lane:
                yield lane[0]
                lane.popleft()
                self._round = self._served[key] = this_round

    def _order(self) -> list[Key]:
        keys = []
        for key in sorted(self._lanes):
            if self._lanes[key]:
                keys.append(key)
            else:
                del self._lanes[key], self._served[key]
        if len(keys) > 1 and (overdue := [key for key in keys if self._is_overdue(key, keys[0])]):
            longest = min(overdue, key=self._served.__getitem__)
            keys.remove(longest)
            keys.insert(0, longest)
        return keys

    def _is_overdue(self, key: Key, first: Key) -> bool:
        """Decodes and work too long to run beside them take turns, if their priority is equal."""
        return self._round - self._served[key] >= (1 if key[0] == first[0] else PATIENCE)
