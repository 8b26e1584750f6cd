"""A stream's outputs, between the turn that makes them and the reader that takes them."""

import copy
import dataclasses
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_is_leaf, tree_map

from tenuto.errors import InvalidInput, OverBudget
from tenuto.memory.budget import Budget
from tenuto.state.base import Values

KEPT_STATES = 64
"""How far behind its reader a stop can cut a turn back."""


class Outbox:
    """The turn calls `put`; the reader sets `pulling`, and calls `take` and `stop`.

    The turn makes up to `ahead` outputs that were not asked for. With `cuts_back`, its state at
    each is kept for `stop`. Without, the turn itself takes back what was not read.
    """

    def __init__(self, budget: Budget, ahead: int, *, cuts_back: bool) -> None:
        self.ahead, self.cuts_back = ahead, cuts_back
        self.unread: deque[Any] = deque()
        self.commits: dict[int, Values] = {}
        """By output, the states that reading them will commit."""
        self.said = 0
        self.read = 0
        self.read_at = time.monotonic()
        """When the reader last took an output, or else when the first was made."""
        self.pulling = False
        """The reader is waiting for an output, so it will commit if there is none left."""
        self.is_watched = False
        """The reader wants to hear of each output as it is made, before it asks for it."""
        self.kept: int | None = None
        """How many outputs stand, once the reader has stopped the turn."""
        self.kept_state: Values | None = None
        """The state at the last of those, unless a commit has made it the session's."""
        self.settled: int | None = None
        """How many outputs the turn was told that its reader had, if it has asked."""
        self.freeze: Callable[[], Values] = dict
        """Gives the turn's state as it would be committed now."""
        self._budget = budget
        self._states: dict[int, Values | None] = {}
        self._charges: dict[int, int] = {}
        self._waits_at = 0
        """The latest output past which the budget had no room to run ahead."""

    @property
    def has_room(self) -> bool:
        """Whether the turn may go on to its next output."""
        if not self.ahead:
            return self.is_drained
        has_room = len(self.unread) < self.ahead and self.read >= self._waits_at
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
        return self.kept < (self.said if self.cuts_back else self.settled or 0)

    def put(self, output: Any, committed: Values | None = None) -> None:
        if not self.said:
            self.read_at = time.monotonic()
        self.said += 1
        if not isinstance(output, str):
            self._charge(nbytes := array_bytes(output))
            if self.ahead and nbytes:  # The turn may write its next output to the same buffer.
                output = with_own_arrays(output)
        if committed is not None:
            self.commits[self.said], self.cuts_back = committed, True
        if self.cuts_back:
            self._states[self.said] = self.freeze() if committed is None else None
            self._states.pop(self.said - self.ahead - KEPT_STATES - 1, None)
            if self._budget.resident > self._budget.limit // 2:
                self.drop_earlier_states()
                self._waits_at = self.said
        self.unread.append(output)

    def take(self) -> Any:
        self.pulling = False
        self.read += 1
        self.read_at = time.monotonic()
        if self._charges:
            self._budget.release(self._charges.pop(self.read, 0))
        return self.unread.popleft()

    def stop(self, kept: int) -> None:
        if self.cuts_back and kept and kept not in self._states:
            raise InvalidInput(
                f"the state at that output is no longer kept: at most the last {KEPT_STATES} are, "
                "while half of the budget is free; stop at a later one, or close() the stream"
            )
        self.kept_state, self.kept = self._states.get(kept), kept

    def settle(self) -> int:
        self.settled = self.read if self.kept is None else self.kept
        return self.settled

    def drop_earlier_states(self) -> bool:
        """Keep only what a stop where the reader is would need."""
        earlier = [number for number, state in self._states.items() if state and number < self.read]
        for number in earlier:
            del self._states[number]
        return bool(earlier)

    def clear(self) -> None:
        self.freeze, self.kept_state, self._states = dict, None, {}
        self.commits = {}
        for number in list(self._charges):
            self._budget.release(self._charges.pop(number, 0))

    def _charge(self, nbytes: int) -> None:
        """Nothing is spilled for an output. Without room for it, the turn waits for its reader."""
        with suppress(OverBudget):
            if nbytes <= self._budget.available:
                self._budget.charge(nbytes)
                self._charges[self.said] = nbytes
                return
        self._waits_at = self.said


def with_own_arrays(value: Any) -> Any:
    """A copy of the arrays in a value, and of the containers and dataclasses around them."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | bytearray):
        return value.copy()
    if not tree_is_leaf(value):
        return tree_map(with_own_arrays, value)
    if dataclasses.is_dataclass(type(value)) and array_bytes(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            if array_bytes(part := getattr(value, field.name, None)):
                object.__setattr__(value, field.name, with_own_arrays(part))
    return value


def array_bytes(output: Any, depth: int = 4) -> int:
    """The arrays and bytes in a value, or in its containers and fields."""
    if isinstance(output, bytes | bytearray):
        return len(output)
    if type(nbytes := getattr(output, "nbytes", None)) is int:
        return nbytes
    if not isinstance(output, list | tuple):
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        output = fields.values()
    return sum(array_bytes(part, depth - 1) for part in output) if depth else 0
