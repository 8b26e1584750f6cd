"""A stream's outputs, between the turn that makes them and the reader that takes them."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tenuto.errors import InvalidInput, OverBudget
from tenuto.memory.budget import Budget
from tenuto.state.base import Values

KEPT_STATES = 64
"""How far behind its reader a turn that does not run ahead can be stopped."""


class Outbox:
    """The turn calls `put`; the reader sets `pulling`, and calls `take` and `stop`.

    A turn that runs `ahead` of its reader takes back what was not read by itself. Any other
    waits at each output until the next is asked for, and its state there is kept for `stop`.
    """

    def __init__(self, budget: Budget, ahead: int) -> None:
        self.ahead = ahead
        self.unread: deque[Any] = deque()
        self.said = 0
        self.read = 0
        self.pulling = False
        """The reader is waiting for an output, so it will commit if there is none left."""
        self.kept: int | None = None
        """How many outputs stand, once the reader has stopped the turn."""
        self.kept_state: Values | None = None
        self.settled: int | None = None
        """How many outputs the turn was told that its reader had, if it has asked."""
        self.freeze: Callable[[], Values] = dict
        """Gives the turn's state as it would be committed now."""
        self._budget = budget
        self._states: dict[int, Values] = {}
        self._charges: dict[int, int] = {}
        self._uncharged = 0
        """The latest output for which the budget had no room."""

    @property
    def has_room(self) -> bool:
        """Whether the turn may go on to its next output."""
        if not self.ahead:
            return self.is_drained
        has_room = len(self.unread) < self.ahead and self.read >= self._uncharged
        return has_room or self.kept is not None

    @property
    def is_drained(self) -> bool:
        """Whether the reader has had all that it will take of what was said."""
        return self.kept is not None or (not self.unread and self.pulling)

    @property
    def overran(self) -> bool:
        """Whether the turn has gone past where its reader stopped it."""
        if self.kept is None:
            return False
        return self.kept < ((self.settled or 0) if self.ahead else self.said)

    def put(self, output: Any) -> None:
        self.said += 1
        if not isinstance(output, str):
            self._charge(_nbytes(output))
        if not self.ahead:
            self._states[self.said] = self.freeze()
            self._states.pop(self.said - KEPT_STATES - 1, None)
            if self._budget.resident > self._budget.limit // 2:
                self.drop_earlier_states()
        self.unread.append(output)

    def take(self) -> Any:
        self.pulling = False
        self.read += 1
        if self._charges:
            self._budget.release(self._charges.pop(self.read, 0))
        return self.unread.popleft()

    def stop(self, kept: int) -> None:
        state = self._states.get(kept)
        if state is None and kept and not self.ahead:
            raise InvalidInput(
                f"the state at that output is no longer kept: at most the last {KEPT_STATES} are, "
                "while half of the budget is free; stop at a later one, or close() the stream"
            )
        self.kept_state, self.kept = state, kept

    def settle(self) -> int:
        self.settled = self.read if self.kept is None else self.kept
        return self.settled

    def drop_earlier_states(self) -> bool:
        """Keep only what a stop where the reader is would need."""
        earlier = [number for number in self._states if number < self.read]
        for number in earlier:
            del self._states[number]
        return bool(earlier)

    def clear(self) -> None:
        self.freeze, self.kept_state, self._states = dict, None, {}
        for number in list(self._charges):
            self._budget.release(self._charges.pop(number, 0))

    def _charge(self, nbytes: int) -> None:
        """Nothing is spilled for an output. Without room for it, the turn waits for its reader."""
        with suppress(OverBudget):
            if nbytes <= self._budget.available:
                self._budget.charge(nbytes)
                self._charges[self.said] = nbytes
                return
        self._uncharged = self.said


def _nbytes(output: Any, depth: int = 4) -> int:
    """The arrays and bytes in an output, or in its containers and fields."""
    if isinstance(output, bytes | bytearray):
        return len(output)
    if type(nbytes := getattr(output, "nbytes", None)) is int:
        return nbytes
    if not isinstance(output, list | tuple):
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        output = fields.values()
    return sum(_nbytes(part, depth - 1) for part in output) if depth else 0
