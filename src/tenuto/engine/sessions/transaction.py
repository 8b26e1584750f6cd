"""A turn wakes, runs on a working copy, and is then committed or rolled back by its caller."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

from tenuto.engine.runtime import Runtime
from tenuto.engine.scheduling.driver import interrupts_deferred
from tenuto.engine.scheduling.task import RUN_AHEAD, Task, Wake, drop_locals
from tenuto.engine.sessions.history import History, Savepoint
from tenuto.errors import Conflict
from tenuto.ops.model import Model, Turn
from tenuto.ops.work import Work
from tenuto.state.base import Values
from tenuto.state.state import State, commit_all, freeze, objects_of, thaw

Body = Callable[[State], Any]
"""A model's turn or verb, with all its arguments but the state."""


class Transaction:
    def __init__(self, runtime: Runtime, history: History, body: Body, *, streaming: bool) -> None:
        self._runtime, self._history = runtime, history
        self.task = Task(
            _run(runtime, history, body), runtime.scope(history.tenant, streaming), streaming
        )
        self._begun = False
        self._follows = history.follows

    def expect(self, model: Model, request: Any) -> None:
        """Take the model's estimates of the turn's memory."""
        self.task.growth = model.turn_bytes(request)
        self.task.headroom = model.headroom_bytes(request, self._history.info.get("settings", {}))

    def begin(self) -> None:
        """Claim the session and join the queue."""
        runtime, history = self._runtime, self._history
        with interrupts_deferred(), history.lock:
            history.require_idle()
            self.task.state_bytes = history.state_bytes
            runtime.enqueue(self.task)
            history.task, self._begun = self.task, True
            self._follows = history.follows
            runtime.residency.touch(history)
        runtime.driver.poke()

    @property
    def writes_on_commit(self) -> bool:
        return self._runtime.residency.is_durable(self._history)

    def wait(self, until: Callable[[], object]) -> None:
        self._runtime.wait(until)

    def pull(self) -> None:
        """Say that the reader is about to wait for an output."""
        self.task.pulling = True
        if not isinstance(self.task.awaiting, Work):
            self._runtime.driver.poke()

    def read(self) -> Any:
        """Take the oldest output."""
        self.task.pulling = False
        output = self.task.outputs.popleft()
        if len(self.task.outputs) >= RUN_AHEAD - 1:
            self._runtime.driver.poke()
        return output

    def stop(self) -> None:
        self.task.stopped = True
        self._runtime.driver.poke()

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
                task.result, task.error, task.closed = None, None, True
                if chore := runtime.registry.upkeep():
                    runtime.scheduler.chores.append(chore)
                runtime.driver.poke()

    def cancel(self) -> None:
        """Free the session at once; the scheduler's next step frees the memory."""
        if self._begun and not (self.task.closed or self.task.cancelled):
            self.task.cancelled = True
            self._runtime.counters.rollbacks += 1
            self._runtime.driver.poke()

    def roll_back(self) -> None:
        self.cancel()
        if self._begun:
            self.wait(lambda: self.task.closed)

    def _publish(self) -> Any:
        runtime, history, task = self._runtime, self._history, self.task
        if task.error:
            raise task.error
        with history.lock:
            outcome = task.result  # Read first: the scheduler clears it once the turn is cancelled.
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


def _run(runtime: Runtime, history: History, body: Body) -> Turn[tuple[Values | None, Any]]:
    """Gives the new state, or None if nothing changed, and the reply."""
    state = runtime.working_copy((yield from _wake(runtime, history)))
    try:
        reply = body(state)
        if isinstance(reply, Generator):
            reply = yield from reply
        commit_all(state)
        changed = any(item.changed for item in objects_of(state).values())
        return freeze(state) if changed else None, reply
    finally:
        thaw(state, {})  # Whatever still refers to the working copy now holds no memory.


def _wake(runtime: Runtime, history: History) -> Turn[Values]:
    growth = sum(task.growth for task in runtime.scheduler.active if not task.done)
    present = history.live[-1]
    if present.values is not None and not runtime.needs_writing_ahead(growth):
        return present.values
    missing = partial(runtime.residency.missing_bytes, present)
    values: Values = yield Wake(lambda: runtime.wake(history, growth), missing)
    return values
