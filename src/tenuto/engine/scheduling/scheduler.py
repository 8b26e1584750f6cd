"""One scheduler for all work. A step touches only the turns that can move.

An admitted turn is in exactly one place: a lane of `_ready`, `room.blocked`, a batch, a
background job, a leader's followers, a queue of turns to resume, or with its reader.
`_place` chooses the next.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from tenuto.engine.scheduling.admission import Admission
from tenuto.engine.scheduling.jobs import Jobs
from tenuto.engine.scheduling.lanes import Lanes
from tenuto.engine.scheduling.plan import plan
from tenuto.engine.scheduling.room import Room
from tenuto.engine.scheduling.task import Rejoin, Task, WaitForRoom, Wake
from tenuto.engine.scheduling.workers import Workers
from tenuto.engine.stats import Counters
from tenuto.errors import OverBudget
from tenuto.memory.budget import Budget, format_size
from tenuto.ops.model import Receive
from tenuto.ops.work import BackgroundJob, Work

_log = logging.getLogger("tenuto.engine")

BURST = 256
"""The most turns that one step admits, or resumes after a job, so that running ones go on."""

Resumption = tuple[Task, Any, BaseException | None]
Batch = tuple[list[Task], list[Any]]


class Scheduler:
    """`step` runs on one thread at a time. Other threads only `submit` and `signal` turns."""

    def __init__(self, budget: Budget, step_tokens: int, counters: Counters) -> None:
        self.tasks: set[Task] = set()
        """From `submit` until they are closed."""
        self.jobs = Jobs()
        self.admission = Admission(budget, self.jobs.poke)
        self.room = Room(budget, self.admission, self.jobs, counters)
        self.room.on_failure = self._fail
        self.current: Task | None = None
        """The turn whose own code is running. Its thread may leave the step to another."""
        self._budget, self._step_tokens, self._counters = budget, step_tokens, counters
        self._ready: Lanes[Task] = Lanes()
        self._leaders: dict[Hashable, tuple[Task, list[Task]]] = {}
        """By `shared_key`, a turn in a lane that is part of the way through, and its followers."""
        self._released: list[Task] = []
        self._computed: deque[tuple[Task, Any]] = deque()
        self._due: deque[Resumption] = deque()
        self._backlog: deque[Resumption] = deque()
        self._has_warned = False

    def submit(self, task: Task) -> None:
        self.tasks.add(task)
        task.requeue, task.must_give_way = self.admission.requeue, self.admission.must_give_way
        self.jobs.post(partial(self.admission.enqueue, task))

    def signal(self, task: Task) -> None:
        """Say that the caller has cancelled or closed the turn, or that its reader has moved."""
        self.jobs.post(partial(self._review, task))

    def step(self) -> bool:
        """Move the turns on. False means that nothing will happen until there is mail."""
        try:
            return self._step()
        except BaseException as error:
            in_main = threading.current_thread() is threading.main_thread()
            if not isinstance(error, Exception) and in_main:
                raise  # A signal handler is ending the program.
            # No one turn is to blame, and raising would leave them all waiting for ever.
            self.room.blocked.clear()
            for task in self.admission.moving.copy():
                if not (task.done or task.running):
                    self._fail(task, error)
            return True

    def _step(self) -> bool:
        mail, room, turns = self.jobs.mail, self.room, len(self.tasks)
        while mail:
            mail.popleft()()
        if len(self.tasks) < turns:
            return True  # Whoever cancelled need not wait for a batch.
        if not room.blocked:
            self._backlog += [(task, None, None) for task in self.admission.admit(BURST)]
        for _ in range(min(len(self._backlog), BURST)):
            self._due.append(self._backlog.popleft())
        progressed = self._settle()

        was_blocked = bool(room.blocked)
        free = room.free(self._step_tokens)
        chosen = plan(self._candidates(), free)
        for task in chosen.blocked:
            room.block(task)
        released, self._released = self._released, []
        for task in (*chosen.deferred, *released):
            self._place(task)
        if chosen.slices:
            self._run(chosen.slices)
        if was_blocked and chosen.bytes_wanted and room.blocked:
            self._finish_computed()
            progressed |= bool(room.blocked) and room.make(chosen)
        else:
            progressed |= was_blocked or bool(room.blocked)
        progressed |= self._settle()
        if room.blocked or self.admission.queued:
            for task in self.admission.give_up_on_readers():
                self._review(task)
                progressed = True
        return progressed or bool(chosen.slices or released or self._backlog)

    def _candidates(self) -> Iterator[Task]:
        """The turns with work, in the order of service, each with its demand up to date."""
        if self.room.blocked:
            first, *others = self.room.unblock()
            for task in others:
                self._place(task)
            if self._look_up(first):
                yield first
                if self.room.was_cleared_for(first):
                    return  # Its victims would find their pages in the cache, and take them back.
        for task in self._ready:
            if self._look_up(task):
                yield task

    def _look_up(self, task: Task) -> bool:
        """False if the turn needs no room in this step after all."""
        work = task.awaiting
        if task.shared_key is not None and self._leaders.get(task.shared_key, (None,))[0] is task:
            self._released += self._leaders.pop(task.shared_key)[1]
        try:
            if isinstance(work, Work):
                if job := work.look_up(task.scope):
                    self._start_job(task, self.jobs.store, job.function)
                    return False
                task.cost = work.pending
                if not task.cost:
                    self._due.append((task, work.take_result(), None))
                    return False
                task.divisible, task.shared_key = work.divisible, work.shared_key()
                if task.shared_key is not None and self._follow(task):
                    return False
            elif isinstance(work, Wake):
                task.cost, task.divisible, task.shared_key = 0, True, None
            else:
                return False  # It ended while it was in its lane.
            task.bytes_needed = work.bytes_needed()
            if task.bytes_needed:
                self._check_peak(work.peak_bytes() if isinstance(work, Work) else task.bytes_needed)
                if job := self.room.write_ahead(task):
                    self._start_job(task, self.jobs.spills, job.function)
                    return False
        except Exception as error:
            self._fail(task, error)
            return False
        return True

    def _follow(self, task: Task) -> bool:
        """Wait for a turn that has begun the same work, so that it is not handed back and forth."""
        leader, followers = self._leaders.get(task.shared_key, (None, []))
        if leader is None or leader.priority > task.priority:
            return False
        followers.append(task)
        return True

    def _check_peak(self, nbytes: int) -> None:
        if nbytes > self._budget.limit:
            raise OverBudget(
                f"this turn needs {format_size(nbytes)} of state, but the whole budget is "
                f"{format_size(self._budget.limit)}; raise `memory` or send less"
            )

    def _run(self, slices: list[tuple[Task, int]]) -> None:
        batches: dict[Hashable, Batch] = {}
        computed = 0
        try:
            for task, cost in slices:
                work = task.awaiting
                if not isinstance(work, Work):
                    assert isinstance(work, Wake)
                    self.room.promise(task, work)
                    self._start_job(task, self.jobs.store, work.load)
                    continue
                try:
                    tasks, items = batches.get(work.batch) or ([], [])
                    items.append(work.reserve(cost))
                except Exception as error:
                    self._refused(task, work, error)
                else:
                    if not tasks:
                        batches[work.batch] = tasks, items
                    tasks.append(task)
                    task.running = True
                    computed += cost
            for tasks, items in batches.values():
                self._compute(tasks, items)
        except BaseException:
            self._computed.clear()
            for task, _ in slices:
                if task.running and task.last_work:
                    task.running = False
                    task.last_work.abort()
                    self._place(task)
            raise
        if batches:
            self._counters.computed += computed
            self._counters.steps += 1
            self.room.keep_margin()

    def _refused(self, task: Task, work: Work, error: Exception) -> None:
        if isinstance(error, OverBudget):
            work.abort()
            if work.bytes_needed() > self._budget.available:  # Another thread has taken the room.
                self.room.block(task)
                return
        self._fail(task, error)

    def _compute(self, tasks: list[Task], items: list[Any]) -> None:
        work = tasks[0].last_work
        assert work
        try:
            self._computed += list(zip(tasks, work.run(items.copy()), strict=True))
            self.room.holders.update(tasks)
            return
        except Exception as error:
            if len(tasks) == 1:
                self._fail(tasks[0], error)
                return
            cause = f"{type(error).__name__}: {error}"
        self._counters.failed_batches += 1
        # Alone, only the turn that caused the failure fails.
        for task, item in zip(tasks, items, strict=True):
            self._compute([task], [item])
        if not (self._has_warned or any(task.done for task in tasks)):
            self._has_warned = True
            _log.warning(
                "a batch of %d failed (%s), though each of its items ran alone; "
                "Call(batch_key=...) keeps apart those that cannot share a batch",
                len(tasks),
                cause,
            )

    def _finish_computed(self) -> None:
        computed, ready = self._computed, self._ready
        while computed:
            task, result = computed.popleft()
            self.current, work = task, task.last_work
            assert work
            try:
                work.finish(result)
                if not (pending := work.pending):
                    self._due.append((task, work.take_result(), None))
                elif task.cancelled:
                    self.signal(task)
                else:
                    ready.add((task.priority, pending > 1), task)
                    if task.shared_key is not None:
                        task.shared_key = work.shared_key()
                        if task.shared_key is not None:
                            self._leaders.setdefault(task.shared_key, (task, []))
            except Exception as error:
                self._fail(task, error)
            finally:
                self.current, task.running = None, False

    def _settle(self) -> bool:
        """Run the turns' own code. If a thread leaves the step meanwhile, the next goes on here."""
        due = self._due
        # Resuming may preempt, which can take nothing that is still in flight.
        self._finish_computed()
        progressed = bool(due)
        for _ in range(len(due)):
            if not due:
                break
            task, value, error = due.popleft()
            if task.done:
                continue
            if not task.cancelled:
                self.current, task.running, task.awaiting = task, True, None
                task.resume(value, error)
                self.current, task.running = None, False
                task.is_awake = not isinstance(task.awaiting, Wake)
            self._place(task)
        return progressed

    def _place(self, task: Task) -> None:
        awaiting = task.awaiting
        if task.cancelled:
            self._retire(task)
        elif isinstance(awaiting, Rejoin):
            self.admission.leave(task, awaiting.state_bytes)
            self.room.forget(task)
            task.paused = True
            self._review(task)
        elif not task.admitted:
            self.room.forget(task)  # It ran out of memory, and has gone back to the queue.
        elif isinstance(awaiting, Work):
            try:
                self._ready.add((task.priority, awaiting.pending > 1), task)
            except Exception as error:
                self._fail(task, error)
        elif isinstance(awaiting, Wake):
            self._ready.add((task.priority, False), task)
        elif isinstance(awaiting, BackgroundJob):
            self._start_job(task, self.jobs.model, awaiting.function)
        elif task.waits_for_reader:
            task.paused = True
            self.admission.pause(task)
            self.room.holders.add(task)
            # A reader signals only a paused turn, and may have moved a moment ago.
            if not task.waits_for_reader:
                self.signal(task)
        elif task.outbox and isinstance(awaiting, WaitForRoom):
            if task.is_giving_way and task.give_way and task.outbox.kept is None:
                task.detour = task.give_way()
            task.is_giving_way = False
            self._due.append((task, None if task.detour else task.outbox.kept is None, None))
        elif isinstance(awaiting, Receive):
            task.anew = None
            self._due.append((task, task.inbox.take(), None))
        elif not task.done:
            self._due.append((task, task.outbox.settle() if task.outbox else task.discarded, None))

    def _review(self, task: Task) -> None:
        if task.closed or task.cancelled:
            if task.done or not task.running:
                self._retire(task)
        elif task.paused and not task.waits_for_reader:
            task.paused = False
            if task.admitted:
                self.admission.add(task)
                self._place(task)
            else:
                self.admission.enqueue(task)

    def _retire(self, task: Task) -> None:
        if task not in self.tasks:
            return
        if not task.done:
            task.end()
        task.close()
        self.admission.discard(task)
        self.room.forget(task)
        self.tasks.remove(task)
        task.notify()

    def _fail(self, task: Task, error: BaseException) -> None:
        task.running = False
        task.end(error)
        self._place(task)
        self.jobs.poke()  # The queue may have been waiting for this turn.

    def _start_job(self, task: Task, workers: Workers, function: Callable[[], Any]) -> None:
        task.in_job = True
        report = partial(self._job_ended, task)
        self.jobs.start(workers, lambda: None if task.cancelled else function(), report)

    def _job_ended(self, task: Task, result: Any, error: BaseException | None) -> None:
        task.in_job = False
        self.room.promise(task, None)
        if task.done:
            return
        if isinstance(task.awaiting, BackgroundJob):
            self._backlog.append((task, result, error))
        elif isinstance(error, OverBudget) and len(self.tasks) > 1:
            self._place(task)  # Another turn took the room meanwhile, so this one asks again.
        elif error:
            self._fail(task, error)
        elif isinstance(task.awaiting, Wake):
            self._backlog.append((task, result, None))
        else:
            self._place(task)
