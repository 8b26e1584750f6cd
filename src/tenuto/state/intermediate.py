"""What each request in flight hands from one stage of a pipeline to the next."""

import math
import reprlib
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import index
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from tenuto.errors import Conflict, InvalidInput, UnsupportedType
from tenuto.memory.budget import Budget
from tenuto.state import classes
from tenuto.state.codec import DTYPE_NAMES, RawTensor

Path = tuple[str | int, ...]
Key = str | int | Path
"""A name, or the way to one inside groups: `("group", "name")` and `"group.name"` are the same."""
Entries = Mapping[Any, Any]

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPE_NAMES}


class Payload(NamedTuple):
    """A tensor as it travels: its elements' bytes in row-major order, and a dtype's name."""

    data: bytes
    shape: tuple[int, ...]
    dtype: str


@dataclass(eq=False)
class Slot:
    """One request's place. It is void after `remove`, even once another has the same index."""

    index: int
    id: str
    _budget: Budget | None = field(repr=False)
    _entries: Entries = field(default_factory=dict, repr=False)
    _nbytes: int = field(default=0, repr=False)


class IntermediateBuffer:
    """Values are copied in, and to the host unless their key or its group is `device_resident`.

    Threads may share a buffer, with each slot used by one at a time. A call that fails changes
    nothing.
    """

    def __init__(self, device_resident: Iterable[Key] = ()) -> None:
        self._resident = {_path(key) for key in device_resident}
        self._slots: list[Slot | None] = []
        self._free: list[int] = []
        # Reentrant, because garbage collection can end a turn inside any locked section.
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._slots) - len(self._free)

    @property
    def nbytes(self) -> int:
        return sum(slot._nbytes for slot in self._slots.copy() if slot)

    def add(
        self,
        id: str,
        *,
        embeddings: torch.Tensor | Payload | None = None,
        features: Any = None,
        extra: Mapping[Any, Any] | None = None,
        budget: Budget | None = None,
    ) -> Slot:
        """Give a request a slot, with entries "id", "embeddings", "features" and `extra`'s."""
        if not isinstance(embeddings, torch.Tensor | Payload | None):
            raise UnsupportedType(
                f"embeddings are a tensor or a Payload, not {type(embeddings).__name__}"
            )
        own = {"id": id, "embeddings": embeddings, "features": features}
        for name, *_ in map(_path, extra or ()):
            if isinstance(name, str) and own.get(name) is not None:
                raise InvalidInput(f"extra would overwrite the request's {name}; use another key")
        with self._lock:
            if not self._free:
                self._slots.append(None)
                self._free.append(len(self._slots) - 1)
            slot = Slot(self._free.pop(), id, budget)
            self._slots[slot.index] = slot
        try:
            self.update(slot, own)
            self.update(slot, extra or {})
        except BaseException:
            self.remove(slot)
            raise
        return slot

    def update(self, slot: Slot, changes: Mapping[Any, Any]) -> None:
        """A dictionary under a plain name merges into that group. Any other value replaces."""
        self._require_owner(slot)
        entries = self._merge(slot._entries, changes, ())
        nbytes = _count_bytes(entries)
        if slot._budget and nbytes > slot._nbytes:
            slot._budget.charge(nbytes - slot._nbytes)
        elif slot._budget:
            slot._budget.release(slot._nbytes - nbytes)
        slot._entries, slot._nbytes = entries, nbytes

    def gather(self, slots: Iterable[Slot]) -> list[Entries]:
        """Each slot's entries, in that order. Nothing is copied, so only read them."""
        return [self._require_owner(slot)._entries for slot in slots]

    def remove(self, slot: Slot) -> None:
        with self._lock:
            self._require_owner(slot)
            self._slots[slot.index] = None
            self._free.append(slot.index)
        if slot._budget:
            slot._budget.release(slot._nbytes)
        slot._entries, slot._nbytes = {}, 0

    def _require_owner(self, slot: Slot) -> Slot:
        if not isinstance(slot, Slot):
            raise InvalidInput(
                f"give the Slot that add() returned, not {reprlib.repr(slot)}: an index could be "
                "another request's by now"
            )
        if slot.index >= len(self._slots) or self._slots[slot.index] is not slot:
            raise Conflict(f"request {slot.id!r} does not hold slot {slot.index}; add it again")
        return slot

    def _merge(self, old: Any, changes: Mapping[Any, Any], group: Path) -> Entries:
        merged = dict(old) if isinstance(old, Mapping) else {}
        for key, value in changes.items():
            name, *rest = _path(key)
            if rest or (isinstance(value, Mapping) and not group):
                inner = {tuple(rest): value} if rest else value
                merged[name] = self._merge(merged.get(name), inner, (*group, name))
            else:
                merged[name] = self._copy(value, (*group, name))
        return MappingProxyType(merged)

    def _copy(self, value: Any, path: Path) -> Any:
        match value:
            case None | bool() | int() | float() | str() | bytes() | np.number() | np.bool_():
                return value
            case Payload():
                return _decode(value, _dotted(path))
            case Mapping():
                return self._merge(None, value, path)
            case _ if parts := classes.take_apart(value):
                return classes.build(parts[0], self._copy_fields(parts[1], path))
            case list() | tuple():
                items = [self._copy(item, path) for item in value]
                return items if isinstance(value, list) else tuple(items)
            case torch.Tensor():
                stays = any(path[: len(marked)] == marked for marked in self._resident)
                device = value.device if stays else "cpu"
                return value.detach().to(device, copy=True, memory_format=torch.contiguous_format)
            case np.ndarray() if not value.dtype.hasobject:
                array = value.copy()
                array.flags.writeable = False
                return array
        raise UnsupportedType(
            f"{_dotted(path)} cannot hold this {type(value).__name__}; hand on tensors, arrays, "
            "dataclasses and plain data"
        )

    def _copy_fields(self, data: Any, path: Path) -> Any:
        """Within an object, dictionaries stay as they are and are no groups."""
        if type(data) is dict:
            return {key: self._copy_fields(item, path) for key, item in data.items()}
        return self._copy(data, path)


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _path(key: object) -> Path:
    names = tuple(key.split(".")) if isinstance(key, str) else (key,) if type(key) is int else key
    if (
        isinstance(names, tuple)
        and names
        and all(n != "" and isinstance(n, str | int) for n in names)
    ):
        return names
    raise InvalidInput(
        f'a key is a number, "name", "group.name" or (group, name), not {reprlib.repr(key)}'
    )


def _decode(payload: Payload, name: str) -> torch.Tensor:
    dtype = _DTYPES.get(str(payload.dtype).removeprefix("torch."))
    if dtype is None:
        raise UnsupportedType(
            f"{name} has the unknown dtype {payload.dtype!r:.80}; use one of {', '.join(_DTYPES)}"
        )
    try:
        data, shape = np.frombuffer(payload.data, np.uint8), tuple(map(index, payload.shape))
        if len(shape) > 64 or not all(0 <= size < 2**48 for size in shape):
            raise ValueError(f"the shape {shape!r:.80} is impossible")
        if len(data) != (needed := math.prod(shape) * dtype.itemsize):
            raise ValueError(f"{shape} of {payload.dtype} is {needed} bytes, not {len(data)}")
        return RawTensor(dtype, shape, data).copy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInput(f"{name} cannot be decoded: {error}; send it again") from error


def _count_bytes(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(_count_bytes, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_count_bytes, value))
    if parts := classes.take_apart(value):
        return _count_bytes(parts[1])
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)
