"""A turn in progress, as the scheduler and the caller share it."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, GeneratorType
from typing import Any

from tenuto.engine.scheduling.inbox import Inbox
from tenuto.engine.scheduling.outbox import Outbox
from tenuto.engine.scheduling.plan import Demand
from tenuto.errors import InvalidInput, OverBudget
from tenuto.ops.model import Commit, Receive, Turn, WaitForReader
from tenuto.ops.work import BackgroundJob, Calls, Scope, Work
from tenuto.state.base import Values

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass
class Wake:
    """Yielded by the engine, before the model's turn, to load state once there is room."""

    load: Callable[[], Any]
    bytes_needed: Callable[[], int]
    """It rises when a session that shares the state spills."""


@dataclass
class WaitForRoom:
    """What a turn awaits at an output's `yield`, while it may not run further ahead."""

    at_commit: bool


@dataclass
class Rejoin:
    """Yielded by a stream that has given way. It queues again when its reader wants more."""

    state_bytes: int


Awaited = Work | BackgroundJob | WaitForReader | Receive | Wake | Rejoin
_YIELDED = (Work, BackgroundJob, WaitForReader, Receive, Commit)


class Task(Demand):
    """The caller reads the `outbox`, and cancels or closes it. The scheduler does the rest."""

    def __init__(
        self, turn: Callable[[Task], Turn[Any]], scope: Scope, outbox: Outbox | None
    ) -> None:
        super().__init__()
        self.generator = turn(self)
        self.scope = scope
        self.outbox = outbox
        """None if no one reads the turn's output."""
        self.inbox = Inbox(scope.pool.budget)
        self.inbox.ended = outbox is None
        self.commit_state: Callable[[], Values] = dict
        """Commits what is staged in the working copy, and gives the result."""
        self.on_commit: Callable[[Values, int], None] = lambda values, output: None
        """Makes a `Commit` take effect: as it is read, or at once if no one reads."""
        self.priority = 0
        self.state_bytes = 0
        """The session's size before the turn."""
        self.growth = 0
        """The model's estimate of what the turn adds."""
        self.headroom = 0
        """What its worst case adds to that."""
        self.anew: Callable[[], Turn[Any]] | None = None
        """Begins again a turn that has no estimate, and has said and received nothing."""
        self.requeue: Callable[[Task], bool] = lambda task: False
        self.notify: Callable[[], object] = lambda: None
        self.must_give_way: Callable[[Task], bool] = lambda task: False
        self.give_way: Callable[[], Turn[None]] | None = None
        """Lets go of the working copy at a commit that was read, and later takes it up again."""
        self.is_giving_way = False
        """It will do that as soon as its outputs have been read."""
        self.detour: Turn[None] | None = None
        """That generator, which runs to its end before the model's goes on."""
        self.slice_ends = 0.0
        """Until then a stream keeps its place, whoever waits."""

        self.awaiting: Awaited | WaitForRoom | None = None
        self.last_work: Work | None = None
        self.wrote_ahead = False
        """The cached prefixes that its work would push out have been moved to the store."""
        self.admitted = False
        self.is_awake = False
        self.running = False
        """Its work is in flight or its generator is executing, so nothing else may touch it."""
        self.in_job = False
        self.discarded = 0
        """How many outputs it has made with no reader."""

        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None

        self.cancelled = False
        self.closed = False
        """The caller has committed or discarded the turn, so it holds no memory of its own."""

    @property
    def waits_for_reader(self) -> bool:
        if self.outbox is None:
            return False
        if self.is_giving_way:
            return bool(self.outbox.unread) and self.outbox.kept is None
        if isinstance(self.awaiting, WaitForRoom | Rejoin):
            return not self.outbox.has_room
        if isinstance(self.awaiting, Receive):
            return self.awaiting.wait and not self.inbox.is_ready
        at_end = self.done or isinstance(self.awaiting, WaitForReader)
        return at_end and not self.outbox.is_drained

    @property
    def is_at_commit(self) -> bool:
        return isinstance(self.awaiting, WaitForRoom) and self.awaiting.at_commit

    @property
    def pins_session(self) -> bool:
        """Whether spilling the session's current state would free nothing."""
        work = self.last_work
        return self.admitted and not self.closed and (work is None or work.holds_committed)

    def resume(self, value: Any, error: BaseException | None = None) -> None:
        """Run the generator until it has something to wait for."""
        generator, outbox = self.generator, self.outbox
        try:
            if detour := self.detour:
                with suppress(StopIteration):
                    self.awaiting = detour.throw(error) if error else detour.send(value)
                    return
                self.detour, self.awaiting = None, WaitForRoom(at_commit=True)
                return
            yielded = generator.throw(error) if error else generator.send(value)
            while type(yielded) is str or not isinstance(yielded, Awaited):
                committed = None
                if type(yielded) is Commit:
                    yielded, committed = yielded.output, self.commit_state()
                elif type(yielded) in (list, tuple) and any(isinstance(x, Work) for x in yielded):
                    yielded = Calls(yielded)
                    break
                elif type(yielded) is not str:
                    _refuse_misplaced_work(yielded)
                if outbox is None:
                    self.discarded += yielded is not None
                    if committed is not None:
                        self.anew = None
                        self.on_commit(committed, 0)
                elif yielded is not None or committed is not None:
                    self.anew = None
                    outbox.put(yielded, committed)
                    if outbox.pulling or outbox.is_watched:
                        self.notify()
                    if outbox.kept is not None and outbox.overran:
                        self.end()
                        return
                    self.is_giving_way = committed is not None and self.must_give_way(self)
                    if self.is_giving_way or not outbox.has_room:
                        yielded = WaitForRoom(at_commit=committed is not None)
                        break
                yielded = generator.send(outbox is None or outbox.kept is None)
        except StopIteration as returned:
            # The caller may commit and delete at once, and the exception would keep the state.
            self.result, returned.value, returned.args = returned.value, None, ()
            self.end()
        except BaseException as raised:
            self.end(raised)
        else:
            self.awaiting = yielded
            if isinstance(yielded, Work):
                self.wrote_ahead &= yielded is self.last_work
                self.last_work = yielded

    def preempt(self) -> bool:
        """Let go of something that the turn can do without, or compute again."""
        if self.outbox and self.outbox.drop_earlier_states():
            return True
        return self.last_work is not None and self.last_work.preempt()

    def end(self, error: BaseException | None = None) -> None:
        try:
            self.generator.close()
        except Exception as from_cleanup:
            error = error or from_cleanup
        if error:
            drop_locals(error)
        self.awaiting = self.last_work = self.detour = self.give_way = None
        self.is_giving_way = False
        if isinstance(error, OverBudget) and self.anew and self.requeue(self):
            self.generator, self.discarded, self.is_awake = self.anew(), 0, False
        else:
            self.error, self.done = error, True
            self.notify()

    def close(self) -> None:
        if self.outbox:
            self.outbox.clear()
        self.inbox.clear()
        # A session refers to its last turn, which must keep nothing alive.
        self.commit_state, self.on_commit, self.anew = dict, lambda values, output: None, None
        self.result, self.closed = None, True


def _refuse_misplaced_work(output: Any) -> None:
    """Taken as output, these would never run, and their `yield` would give True."""
    if isinstance(output, GeneratorType):
        raise InvalidInput("a turn yielded a generator; use `yield from`, or a list of Calls")
    if isinstance(output, type) and issubclass(output, _YIELDED):
        raise InvalidInput(f"a turn yielded the class {output.__name__}; add its parentheses")
    parts = output.values() if type(output) is dict else output
    if type(output) in (list, tuple, dict) and any(isinstance(x, _YIELDED) for x in parts):
        raise InvalidInput("only Calls run together, in a list; yield anything else by itself")


def drop_locals(error: BaseException | None) -> None:
    """A traceback keeps its frames' variables alive, and with them pages and buffers."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            _clear_callers(frame)
        error = error.__cause__ or error.__context__


def _clear_callers(frame: FrameType) -> None:
    """A frame keeps those that called it, such as the step's. To clear a generator would end it."""
    with suppress(RuntimeError):  # From here on they are still running.
        while (caller := frame.f_back) and not caller.f_code.co_flags & _RESUMABLE:
            caller.clear()
            frame = caller
