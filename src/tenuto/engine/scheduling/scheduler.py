"""One scheduler for all work: each step fills a budget with decodes, then slices of the rest."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from tenuto.engine.scheduling.task import Task, Wake, drop_locals
from tenuto.engine.stats import Counters
from tenuto.errors import OverBudget
from tenuto.memory.budget import Budget, format_size
from tenuto.ops.model import WaitForReader
from tenuto.ops.work import Chore, Work


class Slice(NamedTuple):
    task: Task
    work: Work
    item: Any


class Scheduler:
    """`step` runs on one thread at a time. Other threads add to `queue` and run `chores`."""

    def __init__(self, budget: Budget, step_tokens: int, counters: Counters) -> None:
        self.budget = budget
        self.step_tokens = step_tokens
        self.counters = counters
        self.queue: deque[Task] = deque()
        self.active: list[Task] = []
        """Admitted turns, oldest first."""
        self.chores: deque[Chore] = deque()
        self._finished_chores: deque[tuple[Task, Any, BaseException | None]] = deque()
        self._blocked: list[Task] = []
        self._passed_over: Task | None = None
        """The oldest turn with work ready, if the last step had no room for it."""
        self._local = threading.local()

    def step(self) -> bool:
        """Move the turns on. False means that nothing will happen until a caller acts."""
        try:
            return self._step()
        except BaseException as error:
            in_main = threading.current_thread() is threading.main_thread()
            if not isinstance(error, Exception) and in_main:
                raise  # A signal handler is ending the program.
            # No one turn is to blame, and raising would leave them all waiting for ever.
            for task in self.active:
                if not (task.done or task.in_chore):
                    task.end(error)
            return True

    def preempt(self) -> bool:
        """Free memory for the turn that this thread is serving, at another turn's expense."""
        victims: Callable[[], list[Task]] = getattr(self._local, "victims", list)
        for task in reversed(victims()):
            if task.last_work and not task.in_chore and task.last_work.preempt():
                self.counters.preemptions += 1
                return True
        return False

    def preempt_paused(self) -> bool:
        with self._preempting(lambda: [task for task in self.active if task.paused]):
            return self.preempt()

    @contextmanager
    def _preempting(self, victims: Callable[[], list[Task]]) -> Iterator[None]:
        self._local.victims = victims
        try:
            yield
        finally:
            del self._local.victims

    def _step(self) -> bool:
        if self._retire():
            return True  # Whoever cancelled need not wait for a batch.
        progressed = self._resume_waiting()
        progressed |= self._admit()
        progressed |= self._look_up()
        plan = self._plan(self._find_room())
        self._run(plan)
        # A turn that failed or was cancelled may be all that the queue was waiting for.
        return progressed or bool(plan) or self._break_deadlock() or self._admit()

    def _retire(self) -> bool:
        waiting = (*self.active, *self.queue.copy())
        cancelled = [t for t in waiting if t.cancelled and not (t.in_chore or t.closed)]
        for task in cancelled:
            if not task.admitted:
                self.queue.remove(task)
            task.end()
            task.result, task.closed = None, True
            task.notify()
        self.active = [task for task in self.active if not task.closed]
        return bool(cancelled)

    def _resume_waiting(self) -> bool:
        progressed = False
        while self._finished_chores:
            task, result, error = self._finished_chores.popleft()
            task.in_chore, progressed = False, True
            if isinstance(error, OverBudget) and len(self.active) > 1:
                continue  # Another turn took the room meanwhile, so this one asks again.
            if error:
                task.end(error)
            elif isinstance(task.awaiting, Wake):
                self._resume(task, result)
        for task in self.active:
            if isinstance(task.awaiting, WaitForReader) and not task.paused:
                self._resume(task, task.said - len(task.outputs))
                progressed = True
        return progressed

    def _admit(self) -> bool:
        """First come, first served, while the turns' expected peaks fit together."""
        if not self.queue or self._blocked:
            return False
        moving = [task for task in self.active if not task.paused]
        if any(task.gave_way for task in moving):
            return False
        state = sum(task.state_bytes for task in moving)
        growth = sum(task.growth + task.headroom for task in moving)
        before = len(moving)
        while self.queue:
            task = self.queue[0]
            state, growth = state + task.state_bytes, growth + task.growth + task.headroom
            # `state` counts shared pages again for each holder, hence the second test.
            fits = state + growth <= self.budget.limit
            if moving and not (fits or task.state_bytes + growth <= self.budget.available):
                break
            task.admitted = True
            moving.append(task)
            self.active.append(task)
            self.queue.popleft()  # Only now, so that `close` finds it in one or the other.
            self._resume(task)
        if len(moving) == before:
            return False
        for task in self.active:
            task.gave_way = False
        return True

    def _runnable(self) -> Iterator[tuple[Task, Work | Wake]]:
        for task in self.active:
            if isinstance(task.awaiting, Work | Wake) and not (task.in_chore or task.paused):
                yield task, task.awaiting

    def _look_up(self) -> bool:
        progressed = False
        for task, _ in self._runnable():
            work = None
            # Work that is found whole lets its turn yield the next, which needs looking up too.
            while task.awaiting is not work and isinstance(work := task.awaiting, Work):
                try:
                    chore = work.look_up(task.scope)
                except Exception as error:
                    task.end(error)
                else:
                    if chore:
                        self._start_chore(task, chore)
                    elif not work.pending:
                        self._resume(task, work.take_result())
                progressed |= task.awaiting is not work
        return progressed

    def _find_room(self) -> list[tuple[Task, Work]]:
        """The work that fits. Older turns ask first, and may preempt younger or paused ones."""
        ready: list[tuple[Task, Work]] = []
        self._blocked = []
        loading = [task.awaiting for task in self.active if task.in_chore]
        promised = sum(each.bytes_needed() for each in loading if isinstance(each, Wake))
        for task, work in self._runnable():
            try:
                if work.bytes_needed() and not self._make_room(task, work, promised):
                    self._blocked.append(task)
                    continue
                promised += work.bytes_needed()
            except Exception as error:
                task.end(error)
                continue
            if isinstance(work, Wake):
                self._start_chore(task, work.load)
            else:
                ready.append((task, work))
        return ready

    def _make_room(self, task: Task, work: Work | Wake, promised: int) -> bool:
        peak = work.bytes_needed() if isinstance(work, Wake) else work.peak_bytes()
        if peak > self.budget.limit:
            raise OverBudget(
                f"this turn needs {format_size(peak)} of state, but the whole budget is "
                f"{format_size(self.budget.limit)}; raise `memory` or send less"
            )
        # Behind a blocked turn, only work that cannot be preempted goes on, to get out of its way.
        if self._blocked and (isinstance(work, Wake) or work.divisible):
            return False

        def victims() -> list[Task]:
            rank = self.active.index(task)
            return [t for i, t in enumerate(self.active) if i > rank or t.paused]

        with self._preempting(victims):
            # What others let go of changes the need: it saves a copy, or is more to load.
            while (needed := promised + work.bytes_needed()) > self.budget.available:
                if needed > self.budget.limit or not self.budget.relieve():
                    break
        return promised + work.bytes_needed() <= self.budget.available

    def _plan(self, ready: list[tuple[Task, Work]]) -> list[Slice]:
        plan: list[Slice] = []
        left = self.step_tokens
        # A decode costs 1, so this order keeps long prompts from stalling it.
        order = sorted(ready, key=lambda r: (r[0] is not self._passed_over, r[1].pending > 1))
        for task, work in order:
            cost = min(work.pending, left) if work.divisible else work.pending
            if left <= 0 or (cost > left and plan):
                break
            if task.awaiting is not work or _would_repeat(work, plan):
                continue
            try:
                plan.append(Slice(task, work, work.reserve(cost)))
                left -= cost
            except OverBudget:
                work.abort()
                self._blocked.append(task)
            except Exception as error:
                task.end(error)
        planned = {piece.task for piece in plan}
        self._passed_over = next((task for task, _ in ready[:1] if task not in planned), None)
        self.counters.computed += self.step_tokens - left
        return plan

    def _run(self, plan: list[Slice]) -> None:
        batches: dict[Hashable, list[Slice]] = {}
        for piece in plan:
            batches.setdefault(piece.work.batch, []).append(piece)
        try:
            outcomes = [pair for batch in batches.values() for pair in self._compute(batch)]
        except BaseException:
            for piece in plan:
                piece.work.abort()
            raise
        for (task, work, _), result in outcomes:
            try:
                work.finish(result)
            except Exception as error:
                task.end(error)
        # Resuming may preempt, which is safe only once nothing is in flight.
        for task, work in [(t, w) for t, w, _ in plan if not t.done and not w.pending]:
            self._resume(task, work.take_result())
        self.counters.steps += bool(plan)

    def _compute(self, batch: list[Slice]) -> list[tuple[Slice, Any]]:
        try:
            results = batch[0].work.run([piece.item for piece in batch])
            return list(zip(batch, results, strict=True))
        except Exception as error:
            if len(batch) == 1:
                batch[0].task.end(error)
                return []
        # Alone, only the turn that caused the failure fails.
        return [pair for piece in batch for pair in self._compute([piece])]

    def _resume(self, task: Task, value: Any = None) -> None:
        # Its own rows go last: turns that wait to commit may hold all the rest.
        with self._preempting(lambda: sorted(self.active, key=lambda other: other is not task)):
            task.resume(value)

    def _start_chore(self, task: Task, chore: Chore) -> None:
        task.in_chore = True
        self.chores.append(partial(self._do_chore, task, chore))

    def _do_chore(self, task: Task, chore: Chore) -> None:
        try:
            self._finished_chores.append((task, chore(), None))
        except BaseException as error:
            drop_locals(error)
            self._finished_chores.append((task, None, error))

    def _break_deadlock(self) -> bool:
        """Nothing ran. Unless a chore or a commit may yet free memory, waiting cannot help."""
        if not self._blocked or any(
            task.in_chore or (task.done and not task.paused) for task in self.active
        ):
            return False
        task = self._blocked.pop(0)
        work = task.awaiting
        assert isinstance(work, Work | Wake)
        if isinstance(work, Work) and work.start_over():
            return True
        if self._blocked and not task.gave_way:
            # Younger turns hold what cannot be preempted. They go first, and no new one joins.
            task.gave_way = True
            self.active = [*(other for other in self.active if other is not task), task]
        else:
            task.end(self.budget.refusal(work.bytes_needed()))
        return True


def _would_repeat(work: Work, plan: list[Slice]) -> bool:
    key = work.shared_key()
    return key is not None and any(key == piece.work.shared_key() for piece in plan)
