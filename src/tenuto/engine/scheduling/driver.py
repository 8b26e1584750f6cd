"""Plain concurrency: whoever waits for the scheduler runs it."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tenuto.engine.scheduling.scheduler import Scheduler
from tenuto.ops.work import Chore


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, so that it never lands in half-done bookkeeping."""
    in_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if in_main else None
    if not callable(handler):
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received.pop())


class Driver:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._changed = threading.Condition()
        self._step_began: float | None = None
        self._step_is_due = False
        self._local = threading.local()

    @property
    def is_driving(self) -> bool:
        """Whether this thread is inside a step or a chore."""
        return getattr(self._local, "driving", False)

    @property
    def step_seconds(self) -> float:
        """How long the step in progress has run."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def poke(self) -> None:
        """Say that a caller changed something that the scheduler may be waiting for."""
        with self._changed:
            self._step_is_due = True
            self._changed.notify_all()

    def drive(
        self, until: Callable[[], object], *, steps: bool = True, chores: bool = True
    ) -> None:
        """Run steps and chores for everyone until `until()`; sleep while others do."""

        def can_step() -> bool:
            return steps and self._step_is_due and self._step_began is None

        def has_chore() -> bool:
            return chores and bool(self._scheduler.chores)

        while not until():
            with interrupts_deferred():
                with self._changed:
                    chore = self._scheduler.chores.popleft() if has_chore() else None
                    if stepping := not chore and can_step():
                        self._step_began, self._step_is_due = time.monotonic(), False
                if chore or stepping:
                    self._do(chore)
            with self._changed:
                self._changed.wait_for(lambda: until() or has_chore() or can_step())

    def between_steps(self, action: Callable[[], bool]) -> bool:
        """Run `action`, which may touch the scheduler's turns, in the place of a step."""
        with interrupts_deferred():
            with self._changed:
                self._changed.wait_for(lambda: self._step_began is None)
                self._step_began = time.monotonic()
            try:
                return action()
            finally:
                self._step_began = None
                self.poke()

    def _do(self, chore: Chore | None) -> None:
        """Run the chore, or else a step."""
        self._local.driving = True
        progressed = True  # A chore's end, or a step that raised, may let a turn go on.
        try:
            if chore:
                chore()
            else:
                progressed = self._scheduler.step()
        finally:
            self._local.driving = False
            with self._changed:
                if not chore:
                    self._step_began = None
                self._step_is_due |= progressed
                self._changed.notify_all()
