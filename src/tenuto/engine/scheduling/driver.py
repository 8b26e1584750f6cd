"""Who runs the steps: a caller that has the engine to itself, or else a thread of the engine's."""

import asyncio
import signal
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

from tenuto.engine.scheduling.scheduler import Scheduler
from tenuto.engine.scheduling.task import Task
from tenuto.engine.scheduling.workers import Workers

Result = TypeVar("Result")
Until = Callable[[], object]
Waiters = list[asyncio.Future[None]]


class interrupts_deferred:
    """Hold Ctrl-C back until the block ends, so that it never lands in half-done bookkeeping."""

    def __enter__(self) -> list[Any]:
        """Gives a list that is empty until there is one."""
        self._received: list[Any] = []
        in_main = threading.current_thread() is threading.main_thread()
        self._handler = signal.getsignal(signal.SIGINT) if in_main else None
        if callable(self._handler):
            signal.signal(signal.SIGINT, lambda *arguments: self._received.append(arguments))
        return self._received

    def __exit__(self, *exception: object) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
            if self._received:
                self._handler(*self._received.pop())


class Driver:
    def __init__(
        self, scheduler: Scheduler, on_device: Callable[[], AbstractContextManager[object]]
    ) -> None:
        """Threads begin, run and await steps inside `on_device()`, which orders a GPU's work."""
        self.runs_unattended = False
        """Whether steps run while no thread waits for them, as an event loop needs."""
        self.wakeups: list[tuple[asyncio.AbstractEventLoop, Waiters]] = []
        """Futures to finish once the step ends, with one call for each loop."""
        self.workers = Workers("step", width=64)
        self._scheduler, self._on_device = scheduler, on_device
        scheduler.jobs.on_mail = self._poke
        # Reentrant, because garbage collection can cancel a stream inside any locked section.
        self._lock = threading.RLock()
        self._owner: int | None = None
        """The thread that began every open turn, if one did."""
        self._stepping: int | None = None
        self._step_began = 0.0
        self._is_due = False
        self._called = 0
        """Workers that will look for another step before they go idle."""
        self._waiters: dict[int, tuple[Until, threading.Lock]] = {}
        self._returning: deque[tuple[int, threading.Lock]] = deque()

    @property
    def is_stepping(self) -> bool:
        """Whether this thread is inside a step."""
        return self._stepping == threading.get_ident()

    @property
    def step_seconds(self) -> float:
        """How long the step in progress has run."""
        return 0.0 if self._stepping is None else time.monotonic() - self._step_began

    def submit(self, task: Task) -> None:
        with self._on_device(), self._lock:
            if not self.runs_unattended and self._owner != (me := threading.get_ident()):
                is_alone = all(each.closed for each in self._scheduler.tasks.copy())
                self._owner = me if is_alone else None
            self._scheduler.submit(task)

    def wait(self, until: Until) -> None:
        """Return once `until()`, which only a step may make true."""
        me = threading.get_ident()
        with self._on_device():
            while not until():
                if self._owner == me and self._is_due:
                    with interrupts_deferred() as interrupts:
                        while self._owner == me and self._try_to_enter(me):
                            self._step()
                            if interrupts or until():
                                break
                    if until():
                        return
                self._sleep(me, until)

    def outside_step(self, action: Callable[[], Result]) -> Result:
        """Leave the step, so that others run while `action` waits, and then go on with it."""
        task, self._scheduler.current = self._scheduler.current, None
        is_worker = self.workers.has_this_thread
        with self._lock:
            self._called -= is_worker
            self._leave(progressed=True)
        try:
            return action()
        finally:
            self._enter()
            with self._lock:
                self._called += is_worker
            self._scheduler.current = task

    def between_steps(self, action: Callable[[], Result]) -> Result:
        """Run `action`, which may touch the scheduler's turns, in the place of a step."""
        with interrupts_deferred():
            self._enter()
            try:
                return action()
            finally:
                self._leave(progressed=True)

    def _poke(self) -> None:
        with self._lock:
            self._is_due = True
            self._find_stepper()

    def _sleep(self, me: int, until: Until) -> None:
        bell = _held_lock()
        try:
            with self._lock:
                if until():
                    return
                self._waiters[me] = until, bell
                self._find_stepper()
            bell.acquire()
        finally:
            with self._lock:
                self._waiters.pop(me, None)
                if self._owner == me:  # It may have been woken to step, and interrupted instead.
                    self._find_stepper()

    def _find_stepper(self) -> None:
        if not self._is_due or self._stepping is not None:
            return
        if self._owner in self._waiters:
            self._wake(self._owner)
        elif not self._called and (self.runs_unattended or self._waiters):
            self._called += 1
            self.workers.submit(self._work)

    def _work(self) -> None:
        me = threading.get_ident()
        with self._on_device():
            while True:
                with self._lock:
                    is_needed = self.runs_unattended or self._waiters
                    if not (is_needed and self._try_to_enter(me)):
                        self._called -= 1
                        return
                self._step()

    def _step(self) -> None:
        progressed = True  # A step that raised may have let a turn go on.
        try:
            progressed = self._scheduler.step()
        finally:
            self._leave(progressed)

    def _try_to_enter(self, me: int) -> bool:
        with self._lock:
            if not self._is_due or self._stepping is not None:
                return False
            self._stepping, self._step_began, self._is_due = me, time.monotonic(), False
            return True

    def _enter(self) -> None:
        """Have the next step's place, ahead of any thread that only wants to run one."""
        bell = _held_lock()
        with self._lock:
            self._returning.append((threading.get_ident(), bell))
            if self._stepping is None:
                self._hand_over()
        bell.acquire()

    def _leave(self, progressed: bool) -> None:
        if self.wakeups:
            self._wake_loops()
        with self._lock:
            self._stepping = None
            self._is_due |= progressed
            if self._returning:
                self._hand_over()
            if self._waiters:
                for thread, (until, _) in self._waiters.copy().items():
                    if until():
                        self._wake(thread)
            self._find_stepper()

    def _hand_over(self) -> None:
        self._stepping, bell = self._returning.popleft()
        self._step_began = time.monotonic()
        bell.release()

    def _wake(self, thread: int) -> None:
        if waiter := self._waiters.pop(thread, None):
            waiter[1].release()

    def _wake_loops(self) -> None:
        by_loop: defaultdict[asyncio.AbstractEventLoop, list[Waiters]] = defaultdict(list)
        for loop, waiters in self.wakeups:
            by_loop[loop].append(waiters)
        self.wakeups.clear()
        for loop, streams in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed, so no one is waiting.
                loop.call_soon_threadsafe(wake, *streams)


def wake(*streams: Waiters) -> None:
    """Call it on their loop. An `asyncio.Event` would cost a reader more for each token."""
    for waiters in streams:
        for waiter in waiters:
            if not waiter.done():  # Or its task was cancelled.
                waiter.set_result(None)
        waiters.clear()


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock
