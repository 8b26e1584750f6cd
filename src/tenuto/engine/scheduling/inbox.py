"""A stream's inputs, between the caller that sends them and the turn that receives them."""

from collections import deque
from typing import Any

from tenuto.engine.scheduling.outbox import array_bytes, with_own_arrays
from tenuto.memory.budget import Budget


class Inbox:
    def __init__(self, budget: Budget) -> None:
        self.ended = False
        """Whether no more will come."""
        self._budget = budget
        self._inputs: deque[tuple[Any, int]] = deque()

    @property
    def is_ready(self) -> bool:
        return self.ended or bool(self._inputs)

    def needs_spill(self, value: Any) -> bool:
        return (
            array_bytes(value) > self._budget.limit - self._budget.resident - self._budget.droppable
        )

    def put(self, value: Any) -> None:
        """Arrays are copied, since a microphone's or a camera's loop reuses its buffer."""
        if value is None:
            self.ended = True
            return
        value, nbytes = with_own_arrays(value), array_bytes(value)
        self._budget.charge(nbytes)
        with self._budget.lock:
            self._inputs.append((value, nbytes))
            if self.ended:  # The turn was closed meanwhile.
                self.clear()

    def take(self) -> Any:
        with self._budget.lock:
            value, nbytes = self._inputs.popleft() if self._inputs else (None, 0)
            self._budget.release(nbytes)
        return value

    def clear(self) -> None:
        self.ended = True
        while self._inputs:
            self.take()
