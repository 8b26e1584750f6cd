"""Which turns are under way: they join while their expected peaks fit the budget together."""

import threading
import time
from collections.abc import Callable
from itertools import count
from math import inf

from tenuto.engine.scheduling.lanes import Lanes
from tenuto.engine.scheduling.task import Task, WaitForRoom
from tenuto.memory.budget import Budget
from tenuto.ops.model import Receive

READER_SECONDS = 0.5
"""How long others wait for the memory of a turn that moves in step with its reader."""
DRAIN_SECONDS = 5.0
"""How long they wait for each read of a stream that will give way once it has all been read."""
SLICE_SECONDS = 0.5
"""How long a stream runs before it gives way, at a commit, to turns that do not fit beside it."""
GUESSES = (1 / 4, 1 / 2, 7 / 8)
"""The shares of the budget that a turn with no estimate waits for, each time that it runs out."""


class Admission:
    def __init__(self, budget: Budget, poke: Callable[[], None]) -> None:
        self.moving: set[Task] = set()
        """The admitted turns whose memory is worth waiting for: no reader holds them up."""
        self._state_bytes = self._growth = 0
        """The sizes of their sessions, and what they may add at worst."""
        self._budget, self._poke = budget, poke
        self._queue: Lanes[Task] = Lanes()
        self.queued = 0
        self._numbers = count()
        self._preempted: set[Task] = set()
        """No newcomer outranks these, so that urgent turns cannot preempt one for ever."""
        self._demoted: set[Task] = set()
        """They have let the others go first, and no one joins until they have had their turn."""
        self._waking: set[Task] = set()
        """Those whose sessions may not be in memory yet."""
        self._paused_at: dict[Task, float] = {}
        self._next_poke = 0.0
        self._alone: Task | None = None
        """The turn that has had the memory to itself since it began."""

    def enqueue(self, task: Task) -> None:
        self._queue.add((task.priority, False), task)
        self.queued += 1

    def requeue(self, task: Task) -> bool:
        """Let a turn that ran out of memory beside others wait for more, and begin again."""
        guesses = (int(share * self._budget.limit) for share in GUESSES)
        growth = next((guess for guess in guesses if guess > task.growth), None)
        if growth is None or task is self._alone:
            return False
        self.discard(task)
        task.admitted, task.growth = False, growth
        self.enqueue(task)
        return True

    def must_give_way(self, task: Task) -> bool:
        return self.queued > 0 and time.monotonic() >= task.slice_ends

    def leave(self, task: Task, state_bytes: int) -> None:
        """A stream has let go of its session, which may now be spilled."""
        self.discard(task)
        task.admitted = task.is_awake = False
        task.state_bytes = state_bytes

    def admit(self, most: int) -> list[Task]:
        admitted: list[Task] = []
        if not self.queued or self._demoted:
            return admitted
        floor = max((task.rank[0] for task in self._preempted), default=-inf)
        for task in self._queue:
            if not task.done:
                if len(admitted) == most or (self.moving and not self._fits(task)):
                    break
                task.admitted, task.rank = True, (max(task.priority, floor), next(self._numbers))
                task.slice_ends = time.monotonic() + SLICE_SECONDS
                self._alone = None if self.moving else task
                self.add(task)
                self._waking.add(task)
                admitted.append(task)
            self.queued -= 1
        return admitted

    def add(self, task: Task) -> None:
        if self._paused_at.pop(task, None) is None:
            self.moving.add(task)
            self._count(task, 1)

    def discard(self, task: Task) -> None:
        if task in self.moving:
            self.moving.remove(task)
            self._count(task, -1)
            for tasks in (self._preempted, self._demoted, self._waking):
                tasks.discard(task)
            self._paused_at.pop(task, None)

    def pause(self, task: Task) -> None:
        """Others wait a moment for a turn, unless it is far ahead and can give its rows up."""
        is_midway = isinstance(task.awaiting, WaitForRoom | Receive)
        is_midway &= not task.is_at_commit
        if is_midway and task.outbox and task.outbox.ahead and not task.headroom:
            self.discard(task)
        else:
            self._paused_at[task] = time.monotonic()

    def give_up_on_readers(self) -> list[Task]:
        """Stop waiting for these turns, which have been paused too long."""
        now, given_up = time.monotonic(), []
        while oldest := next(iter(self._paused_at), None):
            if now - self._paused_at[oldest] <= READER_SECONDS:
                if now >= self._next_poke:
                    self._next_poke = now + READER_SECONDS
                    timer = threading.Timer(READER_SECONDS, self._poke)
                    timer.daemon = True
                    timer.start()
                break
            oldest.is_giving_way = oldest.is_at_commit
            outbox = oldest.outbox
            is_draining = outbox and outbox.unread and now - outbox.read_at < DRAIN_SECONDS
            if oldest.is_giving_way and is_draining:
                del self._paused_at[oldest]
                self._paused_at[oldest] = now
            else:
                self.discard(oldest)
                given_up.append(oldest)
        return given_up

    def protect(self, preempted: Task) -> None:
        if preempted in self.moving:
            self._preempted.add(preempted)

    def demote(self, task: Task) -> bool:
        """Give a turn the last rank, unless that has been tried."""
        if task in self._demoted:
            return False
        self._demoted.add(task)
        task.rank = (max(other.rank[0] for other in self.moving), next(self._numbers))
        return True

    def _fits(self, task: Task) -> bool:
        growth = self._growth + task.growth + task.headroom
        if self._state_bytes + task.state_bytes + growth <= self._budget.limit:
            return True
        # That sum counts shared pages again for each holder.
        self._waking = {each for each in self._waking if not each.is_awake}
        loading = task.state_bytes + sum(each.state_bytes for each in self._waking)
        return loading + growth <= self._budget.available

    def _count(self, task: Task, sign: int) -> None:
        self._state_bytes += sign * task.state_bytes
        self._growth += sign * (task.growth + task.headroom)
