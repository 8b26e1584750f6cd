"""State objects for everything but attention."""

import sys
from collections import deque
from collections.abc import Iterable, Mapping
from types import GenericAlias
from typing import Any

from tenuto.errors import InvalidInput
from tenuto.state.base import StateObject, Value, bound, check_count, latest, rebound
from tenuto.state.blob import Blob

_NOTHING: Any = object()


class LatentBuffer(StateObject):
    """Frames, latents or messages in order; with `maxlen`, a ring of the latest ones.

    Its items are a tuple only when they are asked for as one, so appending copies nothing.
    """

    kind = "latent_buffer"
    _meta: Mapping[str, Any] | None
    _items: tuple[Blob, ...] | deque[Blob]
    _kept: int
    _staged: deque[Blob]

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(cls, item)

    def __init__(self, maxlen: int | None = None) -> None:
        self._declared = maxlen
        self.thaw(None)
        self.allocate(maxlen)

    def allocate(self, maxlen: int | None = None) -> None:
        """Start empty."""
        if not _is_maxlen(maxlen):
            raise InvalidInput(f"maxlen must be an integer from 0 up, or None, not {maxlen!r}")
        self._replace(Value(bound(maxlen, self._declared), ()))

    def stage(self, item: Any, /) -> None:
        self._staged += self._blobs([item])

    def append(self, item: Any, /) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any], /) -> None:
        """Commit all of `items`, or on an error change nothing. Staged items stay staged.

        After a staged `truncate`, it commits that and whatever was staged since.
        """
        blobs = self._blobs(items)
        if self._kept < len(self._items):
            self._staged += blobs
            self.commit()
        else:
            staged, self._staged = self._staged, deque(blobs, self._maxlen)
            self.commit()
            self._staged = staged

    def truncate(self, items: int) -> None:
        """Stage keeping only the oldest `items`."""
        blobs, items = self.handles(), check_count(items, "items")
        if items > len(blobs):
            raise InvalidInput(f"cannot cut a buffer of {len(blobs)} items to {items}")
        if self._staged:
            self._kept, self._staged = 0, deque(blobs[:items], self._maxlen)
        else:
            self._kept = items

    def commit(self, value: Any = None, /) -> None:
        self._staged += self._blobs([] if value is None else [value])
        if not self._has_staged:
            return
        if isinstance(self._items, tuple):
            self._items = deque(self._items, self._maxlen)
        for _ in range(len(self._items) - self._kept):
            self._items.pop()
        self._items += self._staged
        self.changed = True
        self.discard()

    def discard(self) -> None:
        if not self.resident:
            raise self._was_reset()
        self._kept, self._staged = len(self._items), deque(maxlen=self._maxlen)

    def __len__(self) -> int:
        return len(self._items)

    @property
    def resident(self) -> bool:
        return self._meta is not None

    def view(self, include_staged: bool = True) -> list[Any]:
        return [blob.view() for blob in self._value(include_staged).chunks]

    def handles(self) -> tuple[Blob, ...]:
        """The items as they are held. Staging one, here or elsewhere, shares its bytes."""
        return self._value().chunks

    def thaw(self, value: Value | None, staged: Value | None = None) -> None:
        super().thaw(rebound(value, self._declared), staged)

    def is_valid(self, value: Value) -> bool:
        return _is_maxlen(value.meta.get("maxlen", 0))

    def _blobs(self, items: Iterable[Any]) -> list[Blob]:
        if not self.resident:
            raise self._was_reset()
        return [Blob.of(item, self.budget) for item in items]

    @property
    def _maxlen(self) -> int | None:
        return self._meta["maxlen"] if self._meta else None

    @property
    def _has_staged(self) -> bool:
        return bool(self._staged) or self._kept < len(self._items)

    @property
    def _committed(self) -> Value | None:
        self._items = tuple(self._items)
        return None if self._meta is None else Value(self._meta, self._items)

    @_committed.setter
    def _committed(self, value: Value | None) -> None:
        self._meta = value.meta if value else None
        self._items = value.chunks if value else ()

    @property
    def _working(self) -> Value | None:
        """The first `_kept` of the committed items, then the staged ones."""
        if (committed := self._committed) is None or not self._has_staged:
            return committed
        blobs = committed.chunks[: self._kept] + tuple(self._staged)
        return Value(committed.meta, latest(blobs, self._maxlen))

    @_working.setter
    def _working(self, value: Value | None) -> None:
        blobs = value.chunks if value else ()
        shared = len(blobs) if blobs is self._items else self._continued_by(blobs)
        self._kept = len(self._items) if shared else 0
        self._staged = deque(blobs[shared:], self._maxlen)

    def _continued_by(self, blobs: tuple[Blob, ...]) -> int:
        """How many committed items `blobs` begin with, if the rest could have been appended."""
        items = tuple(self._items)
        is_full_ring = blobs and len(blobs) == self._maxlen and blobs[0] in items
        rest = items[items.index(blobs[0]) :] if is_full_ring else items
        return len(rest) if blobs[: len(rest)] == rest else 0


class FixedState(StateObject):
    """One value, replaced whole: recurrent state, convolution caches, counters."""

    kind = "fixed_state"

    def __init__(self, initial: Any = None) -> None:
        self.allocate(initial)

    def allocate(self, initial: Any = None) -> None:
        """Start with `initial`, or empty."""
        self._replace(self._holding(initial))

    def stage(self, value: Any, /) -> None:
        self._value()
        self._working = self._holding(value)

    def commit(self, value: Any = _NOTHING, /) -> None:
        """None is a value here, which empties it."""
        if value is not _NOTHING:
            self.stage(value)
        super().commit()

    def view(self, include_staged: bool = True) -> Any:
        """The value, or None while there is none."""
        blobs = self._value(include_staged).chunks
        return blobs[0].view() if blobs else None

    def is_valid(self, value: Value) -> bool:
        return len(value.chunks) <= 1

    def _holding(self, value: Any) -> Value:
        return Value({}, () if value is None else (Blob.of(value, self.budget),))


def _is_maxlen(maxlen: object) -> bool:
    return maxlen is None or (type(maxlen) is int and 0 <= maxlen <= sys.maxsize)
