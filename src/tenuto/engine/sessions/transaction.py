"""A turn wakes, runs on a working copy, and is then committed or rolled back by its caller."""

import operator
from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from tenuto.engine.runtime import Runtime
from tenuto.engine.scheduling.driver import interrupts_deferred
from tenuto.engine.scheduling.outbox import Outbox
from tenuto.engine.scheduling.task import Task, Wake, drop_locals
from tenuto.engine.sessions.history import History, Savepoint
from tenuto.errors import Conflict
from tenuto.ops.model import Model, Turn
from tenuto.state.base import Values
from tenuto.state.state import State, commit_all, freeze, objects_of, thaw

Body = Callable[[State], Any]
"""A model's turn or verb, with all its arguments but the state."""


class Transaction:
    def __init__(self, runtime: Runtime, history: History, body: Body, *, streaming: bool) -> None:
        self._runtime, self._history = runtime, history
        outbox = Outbox(runtime.pool.budget, runtime.model.run_ahead) if streaming else None
        turn = _run(runtime, history, body, outbox)
        self.task = Task(turn, runtime.scope(history.tenant, streaming), outbox)
        self._begun = False
        self._follows = history.follows

    def expect(self, model: Model, request: Any) -> None:
        """Take the model's priority for the turn, and its estimates of the turn's memory."""
        self.task.priority = operator.index(model.priority(request))
        self.task.growth = model.turn_bytes(request)
        self.task.headroom = model.headroom_bytes(request, self._history.info.get("settings", {}))

    def begin(self) -> None:
        """Claim the session and join the queue."""
        runtime, history = self._runtime, self._history
        with interrupts_deferred(), history.lock:
            history.require_idle()
            self.task.state_bytes = history.state_bytes
            self.task.growth += runtime.residency.derived.rebuild_bytes(history.live[-1])
            history.task, self._follows = self.task, history.follows
            try:
                runtime.enqueue(self.task)
            except Conflict:
                self.task.close()
                raise
            self._begun = True
            runtime.residency.touch(history)

    @property
    def writes_on_commit(self) -> bool:
        return self._runtime.residency.is_durable(self._history)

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
                if job := runtime.registry.upkeep():
                    jobs = runtime.scheduler.jobs
                    jobs.start(jobs.store, job, lambda result, error: None)

    def cancel(self) -> None:
        """Free the session at once; the scheduler's next step frees the memory."""
        if self._begun and not (self.task.closed or self.task.cancelled):
            self._runtime.counters.rollbacks += 1
            self._runtime.cancel(self.task)

    def roll_back(self) -> None:
        self.cancel()
        if self._begun and not self._runtime.is_inherited:
            self.wait(lambda: self.task.closed)

    def _publish(self) -> Any:
        runtime, history, task = self._runtime, self._history, self.task
        if task.error:
            raise task.error
        with history.lock:
            outcome = _outcome(task)  # First, as the scheduler clears it if the turn is cancelled.
            if task.cancelled:
                raise Conflict("the turn was rolled back, because its stream or engine was closed")
            values, reply = outcome
            if values is not None:
                if history.follows != self._follows:
                    raise Conflict(
                        f"session {history.id!r} was changed or deleted by another writer during "
                        "the turn; try again to continue from what is stored"
                    )
                present = Savepoint(history.live[-1].turn + 1, values)
                try:
                    kept = (*history.live, present)[-runtime.keep_turns - 1 :]
                    runtime.residency.replace(history, kept)
                except Conflict:
                    task.closed = True
                    runtime.residency.catch_up(history)
                    raise
                runtime.counters.turns += 1
        return reply


def _outcome(task: Task) -> Any:
    """A turn that went past its reader's stop is cut back, and its reply would say too much."""
    if not (task.outbox and task.outbox.overran):
        return task.result
    if task.outbox.ahead:
        raise Conflict("the turn was rolled back, because it had ended before stop(at=) came")
    return task.outbox.kept_state, None


def _run(
    runtime: Runtime, history: History, body: Body, outbox: Outbox | None
) -> Turn[tuple[Values | None, Any]]:
    """Gives the new state, or None if nothing changed, and the reply."""
    state = runtime.working_copy((yield from _wake(runtime, history)))
    if outbox:
        outbox.freeze = partial(_freeze_staged, state)
    try:
        reply = body(state)
        if isinstance(reply, Generator):
            reply = yield from reply
        commit_all(state)
        changed = any(item.changed for item in objects_of(state).values())
        return freeze(state) if changed else None, reply
    finally:
        thaw(state, {})  # Whatever still refers to the working copy now holds no memory.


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
