"""What an engine reports about itself."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Counters:
    """Totals since the engine started."""

    turns: int = 0
    rollbacks: int = 0
    steps: int = 0
    computed: int = 0
    """The cost of all the work that ran: for a chat, tokens."""
    preemptions: int = 0
    failed_batches: int = 0
    """Batches that raised, and whose items then ran one by one."""
    spills: int = 0
    wakes: int = 0


@dataclass(kw_only=True)
class Stats(Counters):
    budget_bytes: int
    resident_bytes: int
    """Held by sessions, their history and running turns. Shared bytes count once."""
    cached_bytes: int
    """Prefixes in memory that no session holds."""
    stored_prefix_bytes: int
    resident_sessions: int
    running: int
    queued: int


@dataclass(frozen=True)
class ObjectInfo:
    """One of a session's state objects."""

    name: str
    kind: str
    nbytes: int
    """Its committed size, in memory or in the store."""


@dataclass(frozen=True)
class SessionInfo:
    id: str
    turns: int
    resident: bool
    parent: str | None
    """The session that this one was forked from. Turns up to `forked_at` came from it."""
    forked_at: int | None
    updated: float
    """Unix time of its last change."""
    created: float
    ancestors: tuple[tuple[str, float], ...]
    """The nearest sessions that it descends from, its parent first, each with a time by which it
    existed. A session of that id that was created later is another one."""


@dataclass(frozen=True)
class Timeline:
    """A session at one moment, with the turns that it can go back to."""

    info: SessionInfo
    busy: bool
    """Whether a turn may yet commit."""
    oldest_turn: int
    items: list[Any]
    item_turns: list[int]
    """The turn that wrote each item, or `oldest_turn` for those that are older."""
