"""What one step does, decided from plain numbers."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

MOST_DEFERRED = 256
"""Bounds a step's cost when thousands of turns wait for one result."""


@dataclass(eq=False, slots=True)
class Demand:
    """What a turn asks of the next step."""

    rank: tuple[float, int] = (0, 0)
    """When memory is short, a turn may take it from those with a higher rank."""
    cost: int = 0
    divisible: bool = False
    """Whether it can run in slices, and so be preempted and computed again."""
    bytes_needed: int = 0
    shared_key: Hashable | None = None
    paused: bool = False
    """Only its reader can move it on."""


T = TypeVar("T", bound=Demand)
by_rank = attrgetter("rank")


class Free(NamedTuple, Generic[T]):
    tokens: int
    nbytes: int
    holders: Iterable[T] = ()
    """The turns that hold memory which they could compute again."""


class Plan(NamedTuple, Generic[T]):
    slices: list[tuple[T, int]]
    """Each turn that runs, and how much of its cost."""
    preempt: list[T]
    """Who gives up `bytes_wanted`, in this order, if no spill can."""
    bytes_wanted: int
    """What the first in rank of the blocked turns lacks."""
    blocked: list[T]
    """They wait for memory."""
    deferred: list[T]
    """They wait for this step, in which another turn computes what they need."""


def plan(tasks: Iterable[T], free: Free[T]) -> Plan[T]:
    """Fill a step with `tasks` in order. The first that finds it full is the last that is read.

    Work that costs more than a whole step runs alone. A slice sets aside the memory for all of
    its work, so that the turns which have begun can also finish.
    """
    slices: list[tuple[T, int]] = []
    blocked: list[T] = []
    deferred: list[T] = []
    computing: set[Hashable] = set()
    tokens, nbytes = free.tokens, free.nbytes
    first: T | None = None
    for task in tasks:
        cost = task.cost
        if cost > tokens:
            if task.divisible and tokens > 0:
                cost = tokens
            elif tokens < free.tokens:
                break
        key = task.shared_key
        if key is not None and key in computing:
            if len(deferred) == MOST_DEFERRED:
                break
            deferred.append(task)
            continue
        if task.bytes_needed:
            is_behind = first is not None and first.rank < task.rank
            # Work that cannot be preempted goes past a blocked turn, to get out of its way.
            if task.bytes_needed > nbytes or (is_behind and task.divisible):
                blocked.append(task)
                first = first if is_behind else task
                continue
            nbytes -= task.bytes_needed
        if key is not None:
            computing.add(key)
        slices.append((task, cost))
        tokens -= cost
    if first is None:
        return Plan(slices, [], 0, blocked, deferred)
    victims = [task for task in free.holders if task.paused or task.rank > first.rank]
    return Plan(slices, in_order_of_loss(victims), first.bytes_needed - nbytes, blocked, deferred)


def in_order_of_loss(holders: Iterable[T]) -> list[T]:
    """Paused turns first, and then from the highest rank down."""
    return sorted(holders, key=attrgetter("paused", "rank"), reverse=True)
