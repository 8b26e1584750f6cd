"""A session's savepoints, each in memory, in the store or both."""

from __future__ import annotations

import secrets
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple

from tenuto.engine.scheduling.task import Task
from tenuto.engine.stats import SessionInfo
from tenuto.errors import Conflict, NotFound
from tenuto.state.base import Values, total_bytes
from tenuto.state.state import rewind_target
from tenuto.store import Head, SavepointRecord
from tenuto.store.runs import runs

KEPT_ANCESTORS = 8


class Savepoint(NamedTuple):
    turn: int
    values: Values | None
    record: SavepointRecord | None = None
    derived: Mapping[str, int] | None = None
    """The objects that are dropped rather than written, and the memory that each takes."""

    @property
    def resident(self) -> bool:
        return self.values is not None

    def spilled(self) -> Savepoint:
        return self._replace(values=None)

    def chunks_of(self, name: str, *, stored: bool) -> tuple[Any, ...]:
        if self.record and (stored or self.values is None):
            return tuple(ref.digest for ref in self.record.chunks_of(name))
        return self.values[name].chunks if self.values and name in self.values else ()


Savepoints = tuple[Savepoint, ...]


class History:
    """The one live copy of a session in an engine. `lock` guards changes to it.

    Nothing is charged to the budget while `lock` is held, since that may spill another session.
    """

    def __init__(
        self, tenant: str, id: str, info: Mapping[str, Any], *, temporary: bool = False
    ) -> None:
        self.tenant, self.id, self.info, self.temporary = tenant, id, info, temporary
        self.key = tenant, secrets.token_hex(16) if temporary else id
        """Its tenant and id in the store. A temporary session cannot be opened by its own id."""
        self.savepoints: Savepoints = ()
        """Oldest first; the last is the present. Empty once the session is gone."""
        self.arrived: deque[tuple[int, Values]] = deque()
        """A stream's commits, each with its `follows`, that came while `lock` was held."""
        self.head: Head | None = None
        """What the store held when it was last read or written."""
        self.unsettled: set[str] = set()
        """Versions that were written since, and may have landed though the writes failed."""
        self.follows = 0
        """How often it has given way to the store. A turn from before that cannot commit."""
        self.dirty = False
        """Whether the store is behind."""
        self.updated = time.time()
        self.task: Task | None = None
        self.lock = threading.RLock()

    @property
    def live(self) -> Savepoints:
        return self.require_live()

    @property
    def busy(self) -> bool:
        return (task := self.task) is not None and not (task.cancelled or task.closed)

    @property
    def pinned(self) -> bool:
        """Whether a turn holds the present state, so that spilling it would free nothing."""
        return (task := self.task) is not None and task.pins_session

    @property
    def resident(self) -> bool:
        return any(present.resident for present in self.savepoints[-1:])

    @property
    def nbytes(self) -> int:
        """Memory that its savepoints hold, whether or not others share it."""
        return total_bytes(each.values for each in self.savepoints if each.values)

    @property
    def state_bytes(self) -> int:
        """The size of the present state, wherever it is."""
        present = self.live[-1]
        if not present.resident and present.record:
            return sum(ref.size for each in present.record.objects.values() for ref in each.chunks)
        return total_bytes([present.values or {}])

    def require_live(self) -> Savepoints:
        if not (savepoints := self.savepoints):
            raise NotFound(f"session {self.id!r} was deleted, expired or closed with its engine")
        return savepoints

    def require_idle(self) -> None:
        if self.busy:
            raise Conflict(
                f"session {self.id!r} is in the middle of a turn; finish or close that one "
                "first, or fork the session"
            )

    def up_to(self, turns: int | None, to: int | None) -> Savepoints:
        """The savepoints that a rewind would keep."""
        live = self.live
        target = rewind_target(live[-1].turn, live[0].turn, turns, to)
        return live[: target - live[0].turn + 1]

    def follow(self, head: Head | None, records: Iterable[SavepointRecord] = ()) -> None:
        """Become what the store holds, with nothing in memory."""
        self.head, self.dirty, self.unsettled = head, False, set()
        self.follows += 1
        self.savepoints = tuple(Savepoint(record.turn, None, record) for record in records)
        if head:
            self.info, self.updated = head.manifest.info, head.updated

    def item_turns(self, name: str) -> list[int]:
        """The turn that wrote each item of a buffer, which may also have lost some."""
        live = self.live
        turns = [live[0].turn] * len(live[0].chunks_of(name, stored=False))
        for before, after in pairwise(live):
            stored = bool(before.record and after.record)
            old, new = (each.chunks_of(name, stored=stored) for each in (before, after))
            parts = (
                turns[run] if isinstance(run, slice) else [after.turn] for run in runs(old, new)
            )
            turns = [turn for part in parts for turn in part]
        # An old item that a window has trimmed is no newer than those after it.
        return list(accumulate(reversed(turns), min))[::-1]

    def info_for_fork(self, turn: int) -> dict[str, Any]:
        own = [] if self.temporary else [(self.id, self.info.get("created", 0.0))]
        ancestors = [*own, *_ancestors(self.info)][:KEPT_ANCESTORS]
        parent = None if self.temporary else self.id
        lineage = {"parent": parent, "forked_at": turn, "ancestors": list(map(list, ancestors))}
        return {**self.info, **lineage}

    def describe(self) -> SessionInfo:
        return describe(self.id, self.live[-1].turn, self.resident, self.info, self.updated)


def latest_in_memory(savepoints: Savepoints) -> Savepoints:
    """Those after the last one that was spilled."""
    return tuple(takewhile(lambda each: each.resident, reversed(savepoints)))[::-1]


def describe(
    id: str, turns: int, resident: bool, info: Mapping[str, Any], updated: float
) -> SessionInfo:
    parent, forked_at, created = info.get("parent"), info.get("forked_at"), info.get("created", 0.0)
    return SessionInfo(id, turns, resident, parent, forked_at, updated, created, _ancestors(info))


def _ancestors(info: Mapping[str, Any]) -> tuple[tuple[str, float], ...]:
    if "ancestors" not in info and info.get("parent") is not None:  # Format 1 names only that.
        return ((info["parent"], info.get("created", 0.0)),)
    return tuple((id, time) for id, time in info.get("ancestors", ()))
