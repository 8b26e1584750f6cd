"""State objects for everything but attention."""

from collections.abc import Iterable
from typing import Any

from tenuto.errors import InvalidInput
from tenuto.state.base import StateObject, Value
from tenuto.state.blob import Blob


class LatentBuffer(StateObject):
    """Frames, latents or messages in order; with `maxlen`, a ring of the latest ones."""

    kind = "latent_buffer"

    def __init__(self, maxlen: int | None = None) -> None:
        self.allocate(maxlen)

    def allocate(self, maxlen: int | None = None) -> None:
        """Start empty."""
        if not _is_maxlen(maxlen):
            raise InvalidInput(f"maxlen must be a positive integer or None, not {maxlen!r}")
        self._replace(Value({"maxlen": maxlen}, ()))

    def stage(self, item: Any, /) -> None:
        self._stage_all([item])

    def append(self, item: Any, /) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any], /) -> None:
        """Stage all of `items` and commit, or on an error change nothing."""
        self._stage_all(items)
        self.commit()

    def view(self, include_staged: bool = True) -> list[Any]:
        return [blob.view() for blob in self._value(include_staged).chunks]

    def handles(self) -> tuple[Blob, ...]:
        """The items as they are held. Staging one, here or elsewhere, shares its bytes."""
        return self._value().chunks

    def is_valid(self, value: Value) -> bool:
        return _is_maxlen(value.meta.get("maxlen", 0))

    def _stage_all(self, items: Iterable[Any]) -> None:
        meta, blobs = self._value()
        blobs += tuple(Blob.of(item, self.budget) for item in items)
        self._working = Value(meta, blobs[-meta["maxlen"] :] if meta["maxlen"] else blobs)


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

    def view(self, include_staged: bool = True) -> Any:
        """The value, or None while there is none."""
        blobs = self._value(include_staged).chunks
        return blobs[0].view() if blobs else None

    def is_valid(self, value: Value) -> bool:
        return len(value.chunks) <= 1

    def _holding(self, value: Any) -> Value:
        return Value({}, () if value is None else (Blob.of(value, self.budget),))


def _is_maxlen(maxlen: object) -> bool:
    return maxlen is None or (type(maxlen) is int and maxlen > 0)
