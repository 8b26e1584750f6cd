"""Plain concurrency: whoever waits for the scheduler runs it."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tenuto.engine.scheduler import Scheduler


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
                job: Callable[[], object] | None = None
                with self._changed:
                    if has_chore():
                        job = self._scheduler.chores.popleft()
                    elif can_step():
                        job, self._step_began = self._step, time.monotonic()
                        self._step_is_due = False
                if job == self._step:
                    self._step()
                elif job:
                    try:
                        job()
                    finally:
                        self.poke()
            with self._changed:
                self._changed.wait_for(lambda: until() or has_chore() or can_step())

    def _step(self) -> None:
        progressed = True
        try:
            progressed = self._scheduler.step()
        finally:
            with self._changed:
                self._step_began = None
                self._step_is_due |= progressed
                self._changed.notify_all()
