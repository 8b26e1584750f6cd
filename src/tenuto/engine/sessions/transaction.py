"""A turn wakes, runs on a working copy, and is then committed or rolled back by its caller."""

import operator
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from tenuto.engine.runtime import Runtime
from tenuto.engine.scheduling.driver import interrupts_deferred
from tenuto.engine.scheduling.outbox import Outbox
from tenuto.engine.scheduling.task import Rejoin, Task, Wake, drop_locals
from tenuto.engine.sessions.commits import Commits
from tenuto.engine.sessions.history import History
from tenuto.errors import Conflict
from tenuto.ops.model import Model, Turn
from tenuto.ops.undo import Undo, restorer
from tenuto.ops.work import BackgroundJob
from tenuto.state.base import Values
from tenuto.state.state import State, commit_all, freeze, objects_of, thaw

Body = Callable[[State], Any]
"""A model's turn or verb, with all its arguments but the state."""
SLICE_PER_WAKE = 4
"""A stream that was slow to load runs for longer, so that most of the time goes to its work."""


class Transaction:
    def __init__(
        self, runtime: Runtime, history: History, body: Body, outbox: Outbox | None
    ) -> None:
        self._runtime, self._history = runtime, history
        self.commits = Commits(runtime, history)
        self._turn = partial(_run, runtime, history, self.commits, body)
        self.task = Task(self._turn, runtime.scope(history.tenant, outbox is not None), outbox)
        self.task.on_commit = self.commits.add
        self._begun = False

    def expect(self, model: Model, request: Any) -> None:
        """Take the model's priority for the turn, and its estimates of the turn's memory."""
        self.task.priority = operator.index(model.priority(request))
        self.task.growth = model.turn_bytes(request)
        self.task.headroom = model.headroom_bytes(request, self._history.info.get("settings", {}))
        if not (self.task.growth or self.task.headroom) and (restore := restorer(request)):
            self.task.anew = partial(_begin_again, restore, self._turn, self.task)

    def begin(self) -> None:
        """Claim the session and join the queue."""
        runtime, history = self._runtime, self._history
        with interrupts_deferred(), history.lock:
            history.require_idle()
            runtime.residency.absorb(history)
            self.task.state_bytes = history.state_bytes
            self.task.growth += runtime.residency.derived.rebuild_bytes(history.live[-1])
            history.task, self.commits.follows = self.task, history.follows
            try:
                runtime.enqueue(self.task)
            except Conflict:
                self.task.close()
                raise
            self._begun = True
            runtime.residency.touch(history)

    @property
    def writes_on_commit(self) -> bool:
        if self.commits.are_unwritten or self._undone:  # A stop may go back to a spilled commit.
            return True
        return self._runtime.residency.is_durable(self._history) and not self.task.error

    @property
    def _undone(self) -> int:
        """How many commits the reader's stop takes back."""
        kept = self.task.outbox.kept if self.task.outbox else None
        return 0 if kept is None else self.commits.after(kept)

    def wait(self, until: Callable[[], object]) -> None:
        self._runtime.require_own_process()
        self._runtime.driver.wait(until)

    def reader_moved(self) -> None:
        """The reader has asked for an output, taken one, or stopped."""
        if self.task.paused and not self.task.waits_for_reader:
            self._runtime.require_own_process()
            self._runtime.scheduler.signal(self.task)

    def commit(self) -> Any:
        """Publish a finished turn and return its reply, or raise what it raised."""
        runtime, task = self._runtime, self.task
        with interrupts_deferred():
            try:
                return self._publish()
            except BaseException as error:
                runtime.counters.rollbacks += 1
                drop_locals(error)
                raise
            finally:
                task.error = None
                task.close()
                runtime.scheduler.signal(task)
                runtime.keep_house()
                self.commits.write()

    def cancel(self) -> None:
        """Free the session at once; the scheduler's next step frees the memory."""
        if self._begun and not (self.task.closed or self.task.cancelled):
            self._runtime.counters.rollbacks += 1
            self._runtime.cancel(self.task)

    def roll_back(self) -> None:
        self.cancel()
        if self._begun and not self._runtime.is_inherited:
            self.wait(lambda: self.task.closed)
            self.commits.write()

    def _publish(self) -> Any:
        runtime, history, task = self._runtime, self._history, self.task
        outbox = task.outbox
        # An error that came after an output which was not kept is cut off with it.
        if task.error and not (outbox and outbox.cuts_back and outbox.overran):
            raise task.error
        with history.lock:
            outcome = _outcome(task)  # First, as the scheduler clears it if the turn is cancelled.
            if task.cancelled:
                raise Conflict("the turn was rolled back, because its stream or engine was closed")
            values, reply = outcome
            residency, undone = runtime.residency, self._undone
            if values is None and not undone:
                return reply
            self.commits.require_same_session()
            residency.absorb(history)
            savepoints = history.up_to(undone, None)
            if values is not None:
                savepoints = residency.extended(savepoints, values)
            try:
                residency.replace(history, savepoints)
            except Conflict:
                task.closed = True
                residency.catch_up(history)
                raise
            runtime.counters.turns += values is not None
        return reply


def _outcome(task: Task) -> Any:
    """A turn that went past its reader's stop is cut back, and its reply would say too much."""
    outbox = task.outbox
    if outbox is None or outbox.kept is None:
        return task.result
    if outbox.cuts_back:
        return (outbox.kept_state, None) if outbox.overran else task.result
    if outbox.overran:
        raise Conflict("the turn was rolled back, because it had ended before stop(at=) came")
    if outbox.settled is None and outbox.kept < outbox.said and task.result and task.result[0]:
        raise Conflict(
            "the turn was rolled back, because it would have kept outputs that were not read; a "
            "model that sets run_ahead must end its turn by yielding WaitForReader"
        )
    return task.result


def _run(
    runtime: Runtime, history: History, commits: Commits, body: Body, task: Task
) -> Turn[tuple[Values | None, Any]]:
    """Gives the new state, or None if nothing changed since the last commit, and the reply."""
    state = runtime.working_copy((yield from _wake(runtime, history)))
    task.commit_state = partial(_commit, state)
    if task.outbox:
        task.outbox.freeze = partial(_freeze_staged, state)
        task.give_way = partial(_give_way, runtime, history, commits, state, task)
    try:
        reply = body(state)
        if isinstance(reply, Generator):
            reply = yield from reply
        commit_all(state)
        changed = any(item.changed for item in objects_of(state).values())
        return freeze(state) if changed else None, reply
    finally:
        thaw(state, {})  # Whatever still refers to the working copy now holds no memory.


def _give_way(
    runtime: Runtime, history: History, commits: Commits, state: State, task: Task
) -> Turn[None]:
    """The working copy equals the session's present here, so it can be had again from that."""
    assert task.outbox
    state_bytes = yield BackgroundJob(partial(runtime.residency.keep_whole, history))
    thaw(state, {})
    task.outbox.drop_earlier_states()
    task.last_work = None
    yield Rejoin(state_bytes)
    began = time.monotonic()
    thaw(state, (yield from _wake(runtime, history)))
    commits.require_same_session()
    task.slice_ends += SLICE_PER_WAKE * (time.monotonic() - began)


def _begin_again(restore: Undo, turn: Callable[[Task], Turn[Any]], task: Task) -> Turn[Any]:
    restore()
    return (yield from turn(task))


def _commit(state: State) -> Values:
    commit_all(state)
    for item in objects_of(state).values():
        item.changed = False
    return freeze(state)


def _freeze_staged(state: State) -> Values:
    values = {name: item.freeze(include_staged=True) for name, item in objects_of(state).items()}
    return {name: value for name, value in values.items() if value}


def _wake(runtime: Runtime, history: History) -> Turn[Values]:
    present = history.live[-1]
    if present.values is not None:
        return present.values
    missing = partial(runtime.residency.missing_bytes, present)
    values: Values = yield Wake(partial(runtime.wake, history), missing)
    return values
