"""What every state object is: a thin handle on an immutable value."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from numbers import Integral
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

from tenuto.errors import Conflict, InvalidInput
from tenuto.memory.budget import Budget
from tenuto.memory.pool import Span
from tenuto.state.blob import Blob
from tenuto.store import ObjectRecord, Target
from tenuto.store.runs import added

Chunk = Blob | Span


class Value(NamedTuple):
    """The whole of an object. To commit, fork or rewind it is to keep this."""

    meta: Mapping[str, Any]
    chunks: tuple[Any, ...]


Values = Mapping[str, Value]
"""The objects of a state by name. One that was reset is left out."""


def count_bytes(values: Iterable[Value], seen: set[int] | None = None) -> dict[str, int]:
    """Bytes on each device, less the storages in `seen`, to which the rest are added."""
    seen = set() if seen is None else seen
    totals: dict[str, int] = {}
    for chunk in {chunk for value in values for chunk in value.chunks}:
        for storage, device, nbytes in chunk.storages():
            if storage not in seen:
                seen.add(storage)
                totals[device] = totals.get(device, 0) + nbytes
    return totals


def total_bytes(states: Iterable[Values]) -> int:
    """The memory of successive states on all devices, with no Python work for each chunk."""
    held: set[object] = set()
    previous: Values = {}
    for values in states:
        for name, (_, chunks) in values.items():
            new = added(previous[name].chunks, chunks) if name in previous else chunks
            held.update(map(attrgetter("page"), new) if new and isinstance(new[0], Span) else new)
        previous = values
    return sum(map(attrgetter("nbytes"), held))


def check_count(count: object, what: str) -> int:
    if not isinstance(count, Integral) or int(count) < 0:
        raise InvalidInput(f"{what} are counted by an integer from 0 up, not {count!r}")
    return int(count)


def bound(maxlen: int | None, declared: int | None) -> dict[str, Any]:
    """The `meta` of a bounded object. It says whether the bound is the one that was declared."""
    return {"maxlen": maxlen, "declared": True} if maxlen == declared else {"maxlen": maxlen}


def rebound(value: Value | None, declared: int | None, chunks_each: int = 1) -> Value | None:
    """A stored value under the bound that is declared now, unless `allocate` gave it its own."""
    if not value or not value.meta.get("declared") or value.meta["maxlen"] == declared:
        return value
    return Value(
        bound(declared, declared), latest(value.chunks, declared and declared * chunks_each)
    )


def latest(chunks: tuple[Any, ...], count: int | None) -> tuple[Any, ...]:
    return chunks if count is None else chunks[max(len(chunks) - count, 0) :]


class StateObject(ABC):
    """Holds a committed value, and a working one that is the same plus what was staged."""

    kind: ClassVar[str]
    budget: Budget | None = None
    changed = False
    """Whether anything was committed or reset since `thaw`."""
    _committed: Value | None = None
    _working: Value | None = None

    @abstractmethod
    def stage(self, value: Any, /) -> None:
        """Copy `value` in. Only views that include staged data show it before `commit`."""

    @abstractmethod
    def view(self, include_staged: bool = True) -> Any:
        """The contents. Nothing done to them changes this object."""

    def commit(self, value: Any = None, /) -> None:
        """Keep what was staged, after staging `value` if there is one."""
        if value is not None:
            self.stage(value)
        self._replace(self._value())

    def discard(self) -> None:
        self._working = self._value(include_staged=False)

    def reset(self) -> None:
        """Let go of everything. The object refuses use until it is allocated again."""
        self._replace(None)

    def __len__(self) -> int:
        """How much is committed."""
        return len(self._committed.chunks) if self._committed else 0

    @property
    def resident(self) -> bool:
        return self._committed is not None

    def nbytes_by_device(self, seen: set[int] | None = None) -> dict[str, int]:
        """Pass one `seen` set to several objects to count what they share once."""
        return count_bytes(filter(None, (self._committed, self._working)), seen)

    def freeze(self, include_staged: bool = False) -> Value | None:
        return self._working if include_staged else self._committed

    def thaw(self, value: Value | None, staged: Value | None = None) -> None:
        self._committed, self.changed = value, False
        self._working = staged or value

    def encode(self, chunk: Any) -> bytes:
        document: bytes = chunk.encode()
        return document

    def decode(self, document: bytes | memoryview) -> Chunk:
        return Blob.decode(document, self.budget)

    def blank(self, size: int) -> tuple[Chunk, Target] | None:
        """A new chunk that a document of this size could be read into, with no decoding."""
        return None

    def decoded_bytes(self, record: ObjectRecord) -> list[int]:
        """At most how much memory each stored chunk will take."""
        return [ref.size for ref in record.chunks]

    @abstractmethod
    def is_valid(self, value: Value) -> bool:
        """Whether a value read from storage is one that this object could have made."""

    def _replace(self, value: Value | None) -> None:
        self.changed |= value != self._committed
        self._committed = value
        self._working = value

    def _value(self, include_staged: bool = True) -> Value:
        value = self.freeze(include_staged)
        if value is None:
            raise self._was_reset()
        return value

    def _was_reset(self) -> Conflict:
        return Conflict(f"this {type(self).__name__} was reset; call allocate() to use it again")
