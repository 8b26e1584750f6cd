"""Calls outside any turn, such as a fork, which hold state where no spill can find it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from tenuto.engine.scheduling.task import drop_locals

LONGEST_CALL = 60
"""Seconds, after which no one waits for it: its store may have stalled."""

Owner = TypeVar("Owner")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class OutsideCalls:
    def __init__(self) -> None:
        self.ended = 0
        """How many have."""
        self._began: dict[int, float] = {}
        """By thread, when its call did."""
        self._changed = threading.Condition()

    @contextmanager
    def running(self) -> Iterator[None]:
        me = threading.get_ident()
        is_outermost = me not in self._began
        try:
            self._began.setdefault(me, time.monotonic())
            yield
        finally:
            if is_outermost:
                self.ended += 1
                self._remove(me)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """No one waits for this thread's call meanwhile, since it may be waiting for them."""
        was_running = self._remove(me := threading.get_ident())
        try:
            yield
        finally:
            if was_running:
                self._began[me] = time.monotonic()

    def outwait(self, ended: int) -> bool:
        """Wait for those of other threads, and say whether more than `ended` have then ended."""
        others = self._began.copy()
        others.pop(threading.get_ident(), None)
        with self._changed:
            for thread, began in others.items():
                while self._began.get(thread) == began:
                    if not self._changed.wait(began + LONGEST_CALL - time.monotonic()):
                        break
        return self.ended > ended

    def _remove(self, thread: int) -> bool:
        with self._changed:
            self._changed.notify_all()
            return self._began.pop(thread, None) is not None


def holds_state(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """For a method of an engine or a session. The call ends only once its variables are gone."""

    @wraps(method)
    def call(self: Any, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        self._runtime.require_open()
        with self._runtime.calls.running():
            try:
                return method(self, *arguments, **options)
            except Exception as error:
                drop_locals(error)
                raise

    return call
