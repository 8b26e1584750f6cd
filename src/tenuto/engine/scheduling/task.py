"""A turn in progress, as the scheduler and the caller share it."""

from __future__ import annotations

import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tenuto.ops.model import Turn, WaitForReader
from tenuto.ops.work import Chore, Scope, Work

RUN_AHEAD = 64
"""Outputs that may wait for a slow reader before its turn is paused."""


@dataclass
class Wake:
    """Yielded by the engine, before the model's turn, to load state."""

    load: Chore
    bytes_needed: Callable[[], int]
    """It rises when a session that shares the state spills."""


class Task:
    """The caller reads `outputs` and sets the last four flags; the scheduler does the rest."""

    def __init__(self, generator: Turn[Any], scope: Scope, streaming: bool) -> None:
        self.generator = generator
        self.scope = scope
        self.streaming = streaming
        self.state_bytes = 0
        """The session's size before the turn."""
        self.growth = 0
        """The model's estimate of what the turn adds."""
        self.headroom = 0
        """What its worst case adds to that. It is waited for, but nothing is written out for it."""
        self.notify: Callable[[], object] = lambda: None

        self.awaiting: Work | Wake | WaitForReader | None = None
        self.last_work: Work | None = None
        self.admitted = False
        self.gave_way = False
        """It has let the younger turns go first, and none has joined since."""
        self.in_chore = False
        self.outputs: deque[Any] = deque()
        self.said = 0

        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None

        self.pulling = False
        """The reader is waiting for an output, so it will commit if there is none left."""
        self.cancelled = False
        self.stopped = False
        self.closed = False
        """The caller has committed or discarded the turn, so it holds no memory of its own."""

    @property
    def paused(self) -> bool:
        """Only its reader can move it on."""
        if self.stopped or not self.streaming:
            return False
        if self.done or isinstance(self.awaiting, WaitForReader):
            return bool(self.outputs) or not self.pulling
        return len(self.outputs) >= RUN_AHEAD

    @property
    def pins_session(self) -> bool:
        """Whether spilling the session's current state would free nothing."""
        work = self.last_work
        return self.admitted and not self.closed and (work is None or work.holds_committed)

    def resume(self, value: Any = None) -> None:
        """Run the generator until it has something to wait for."""
        try:
            yielded = self.generator.send(value)
            while not isinstance(yielded, Work | Wake | WaitForReader):
                if yielded is not None:
                    self.said += 1
                    if self.streaming:
                        self.outputs.append(yielded)
                        self.notify()
                yielded = self.generator.send(not self.stopped)
        except StopIteration as returned:
            # The caller may commit and delete at once, and the exception would keep the state.
            self.result, returned.value, returned.args = returned.value, None, ()
            self.end()
        except BaseException as error:
            self.end(error)
        else:
            self.awaiting = yielded
            if isinstance(yielded, Work):
                self.last_work = yielded

    def end(self, error: BaseException | None = None) -> None:
        try:
            self.generator.close()
        except Exception as from_cleanup:
            error = error or from_cleanup
        if error:
            drop_locals(error)
        self.error, self.awaiting, self.last_work = error, None, None
        self.done = True
        self.notify()


def drop_locals(error: BaseException | None) -> None:
    """A traceback keeps its frames' variables alive, and with them pages and buffers."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
