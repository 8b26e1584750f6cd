"""The turns that a running turn's `Commit`s add to its session."""

import threading
from collections import deque

from tenuto.engine.runtime import Runtime
from tenuto.engine.sessions.history import History
from tenuto.errors import Conflict, InvalidInput
from tenuto.state.base import Values

GROUP_SECONDS = 1.0
"""How long a commit waits for others to share its write to the store."""


class Commits:
    """`add` never waits for the store, so that a step or an event loop may call it."""

    def __init__(self, runtime: Runtime, history: History) -> None:
        self.follows = history.follows
        """What the session's `follows` was when the turn began."""
        self._runtime, self._history = runtime, history
        self._outputs: deque[int] = deque(maxlen=runtime.keep_turns + 1)
        """Which of the turn's outputs the latest commits were."""
        self._timer: threading.Timer | None = None
        self._error: Exception | None = None
        self.are_unwritten = False

    def add(self, values: Values, output: int) -> None:
        if self._error:
            raise self._error
        self.require_same_session()
        residency, history = self._runtime.residency, self._history
        history.arrived.append((self.follows, values))
        self._outputs.append(output)
        self._runtime.counters.turns += 1
        if history.lock.acquire(blocking=False):
            try:
                residency.absorb(history)
            finally:
                history.lock.release()
        self.are_unwritten = residency.is_durable(history)
        if self.are_unwritten and not self._timer:
            timer = self._timer = threading.Timer(GROUP_SECONDS, self._write_group)
            timer.daemon = False  # A program that ends with its stream open loses nothing.
            timer.start()

    def after(self, output: int) -> int:
        """How many commits a stop at this output takes back."""
        count = sum(each > output for each in self._outputs)
        if count > self._runtime.keep_turns:
            raise InvalidInput(
                f"a stop can take back at most {self._runtime.keep_turns} commits; stop at a later "
                "one, or use a larger keep_turns"
            )
        return count

    def require_same_session(self) -> None:
        if self._history.follows != self.follows:
            raise Conflict(
                f"session {self._history.id!r} was changed or deleted by another writer during "
                "the turn; try again to continue from what is stored"
            )

    def write(self) -> None:
        """The turn has ended, so its last group need wait no longer."""
        if timer := self._timer:
            timer.cancel()
        if self.are_unwritten:
            self.are_unwritten = False
            self._runtime.residency.publish(self._history)

    def _write_group(self) -> None:
        with self._history.lock:
            self._timer = None  # Under the lock, so a stalled store collects no more threads.
            try:
                self._runtime.residency.publish(self._history)
            except Exception as error:
                self._error = error
            self._runtime.residency.absorb(self._history)
        self._runtime.keep_house()
