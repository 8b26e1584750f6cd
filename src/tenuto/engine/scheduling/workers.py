"""Threads that start on demand, and end when they are idle."""

import threading
import time
from collections import deque
from collections.abc import Callable
from math import inf

IDLE_SECONDS = 10.0
"""Long enough that a steady caller keeps its thread, and what PyTorch caches for that thread."""
STALL_SECONDS = 0.1

Job = Callable[[], object]


class Workers:
    """Runs `width` jobs at once. While none of them ends, more join, up to `limit`.

    Quick jobs thus never crowd the interpreter, and slow ones do not hold quick ones up for long.
    An idle thread refers to nothing but this, so it keeps no engine alive. Jobs must not raise.
    """

    def __init__(self, name: str, width: int, limit: float = inf) -> None:
        self._name, self._width, self._limit = f"tenuto-{name}", width, limit
        self._jobs: deque[Job] = deque()
        self._threads: set[threading.Thread] = set()
        self._busy = 0
        self._last_start = 0.0
        self._idle_seconds = IDLE_SECONDS
        self._changed = threading.Condition()

    @property
    def has_this_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def submit(self, job: Job) -> None:
        with self._changed:
            self._jobs.append(job)
            self._call_thread()

    def dismiss(self) -> None:
        """From now on, a thread ends as soon as it has no job."""
        with self._changed:
            self._idle_seconds = 0
            self._changed.notify_all()

    def join(self, timeout: float = threading.TIMEOUT_MAX) -> None:
        self.dismiss()
        deadline = time.monotonic() + timeout
        while others := self._threads.copy() - {threading.current_thread()}:
            if (left := deadline - time.monotonic()) <= 0:
                return
            others.pop().join(min(left, IDLE_SECONDS))

    def _call_thread(self) -> None:
        """One thread comes for the first job, and calls the next if there are more."""
        if len(self._threads) > self._busy:
            self._changed.notify()
        elif len(self._threads) < self._limit:
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
            self._threads.add(thread)

    def _work(self) -> None:
        while job := self._take():
            job()
            del job
            with self._changed:
                self._busy -= 1

    def _take(self) -> Job | None:
        with self._changed:
            while not self._may_start():
                seconds = STALL_SECONDS if self._jobs else self._idle_seconds
                had_jobs, was_called = bool(self._jobs), self._changed.wait(seconds)
                if not (had_jobs or was_called or self._jobs):
                    self._threads.discard(threading.current_thread())
                    return None
            job = self._jobs.popleft()
            self._busy, self._last_start = self._busy + 1, time.monotonic()
            if self._jobs:
                self._call_thread()
            return job

    def _may_start(self) -> bool:
        has_stalled = time.monotonic() - self._last_start >= STALL_SECONDS
        return bool(self._jobs) and (self._busy < self._width or has_stalled)
