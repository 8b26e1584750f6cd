"""The immutable chunk of everything but attention: a nest of plain data, arrays and tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tenuto.errors import CorruptSnapshot, UnsupportedType
from tenuto.identity import require_dense
from tenuto.memory.budget import Budget
from tenuto.state import classes, codec
from tenuto.store import ChunkRef
from tenuto.store.deltas import MALFORMED, parsing

_PLAIN = {type(None), bool, int, float, str}
"""Exactly these: a subclass, such as an IntEnum, may be registered."""


class Blob:
    """A JSON skeleton and the tensors that it points to, charged to a budget while it lives."""

    def __init__(self, skeleton: Any, tensor_bytes: int, budget: Budget | None) -> None:
        self._budget = None
        self._skeleton = skeleton
        self._tensors: list[torch.Tensor] = []
        self._text_bytes = _text_bytes(skeleton)
        self.nbytes = self._text_bytes + tensor_bytes
        self.ref: ChunkRef | None = None
        if budget:
            budget.charge(self.nbytes)
            self._budget = budget

    def __del__(self) -> None:
        if self._budget:
            self._budget.release(self.nbytes)

    def __deepcopy__(self, memo: object) -> Blob:
        return self

    @classmethod
    def of(cls, value: Any, budget: Budget | None) -> Blob:
        """A copy of `value`; a Blob is immutable already, so it is shared instead."""
        if isinstance(value, Blob):
            return value
        tensors: list[torch.Tensor] = []
        try:
            skeleton = _flatten(value, tensors)
        except RecursionError:
            raise UnsupportedType("state cannot hold itself or nest this deeply") from None
        blob = cls(skeleton, sum(tensor.nbytes for tensor in tensors), budget)
        # In inference mode the copies would refuse any later use outside it.
        with torch.inference_mode(False):
            blob._tensors = [t.clone(memory_format=torch.contiguous_format) for t in tensors]
        return blob

    @classmethod
    def around(cls, tensor: torch.Tensor) -> Blob:
        """With no copy and no charge, for a caller that answers for both."""
        blob = cls({"$tensor": 0}, tensor.nbytes, None)
        blob._tensors = [tensor]
        return blob

    @property
    def tensors(self) -> Sequence[torch.Tensor]:
        """As they are held, for kernels to read in place."""
        return self._tensors

    @classmethod
    def decode(cls, document: bytes | memoryview, budget: Budget | None) -> Blob:
        skeleton, raw = codec.unpack(document)
        with parsing("a chunk"):
            blob = cls(skeleton, sum(tensor.data.nbytes for tensor in raw.values()), budget)
        blob._tensors = [tensor.copy() for tensor in raw.values()]
        return blob

    def encode(self) -> bytes:
        return codec.pack(self._skeleton, {str(i): t for i, t in enumerate(self._tensors)})

    def view(self) -> Any:
        """The value. Arrays are read-only; torch has no such flag, so tensors are copies."""
        try:
            return _inflate(self._skeleton, self._tensors)
        except MALFORMED as error:
            raise CorruptSnapshot(f"a chunk does not describe a value: {error}") from error

    def storages(self) -> Iterator[tuple[int, str, int]]:
        """The identity, device and size of each piece of memory."""
        if self._text_bytes:
            yield id(self), "cpu", self._text_bytes
        for tensor in self._tensors:
            yield id(tensor), str(tensor.device), tensor.nbytes


def _flatten(value: Any, tensors: list[torch.Tensor]) -> Any:
    """What JSON cannot say becomes a dictionary whose one key starts with "$"."""

    def point_to(kind: str, tensor: torch.Tensor) -> dict[str, int]:
        require_dense(tensor)
        if tensor.dtype not in codec.DTYPE_NAMES:
            raise UnsupportedType(f"state cannot hold {tensor.dtype}; convert it first")
        tensors.append(tensor.detach())
        return {kind: len(tensors) - 1}

    match value:
        case np.generic() if value.dtype.kind in "biuf" and value.dtype.char != "g":
            return _flatten(value.item(), tensors)
        case float() if not math.isfinite(value):
            return {"$float": repr(value)}
        case _ if type(value) not in _PLAIN and (parts := classes.take_apart(value)):
            return {"$object": [parts[0], _flatten(parts[1], tensors)]}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [_flatten(item, tensors) for item in value]
        case tuple():
            return {"$tuple": [_flatten(item, tensors) for item in value]}
        case Mapping() if all(isinstance(key, str) for key in value):
            items = {key: _flatten(item, tensors) for key, item in value.items()}
            return {"$dict": items} if _tag(items) else items
        case Mapping() if all(map(_is_key, value)):
            return {"$items": [_flatten(list(pair), tensors) for pair in value.items()]}
        case torch.Tensor():
            return point_to("$tensor", value)
        case np.ndarray() if value.dtype.kind in "biufc" and value.dtype.char not in "gG":
            native = value.dtype.newbyteorder("=")
            return point_to("$array", torch.from_numpy(np.array(value, native, order="C")))
        case bytes():
            return point_to("$bytes", torch.from_numpy(np.frombuffer(value, np.uint8).copy()))
    raise UnsupportedType(
        f"state cannot hold this {type(value).__name__}; use tensors, numeric arrays and plain "
        "data, in lists, tuples, dataclasses and dictionaries whose keys are text, numbers or "
        "tuples of them, or describe it with tenuto.state.register_state_type"
    )


def _is_key(key: object) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_key, key))
    return isinstance(key, str | int | float | np.integer | None)


def _tag(skeleton: dict[str, Any]) -> str | None:
    return next((key for key in skeleton if key.startswith("$")), None)


def _inflate(skeleton: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if isinstance(skeleton, list):
        return [_inflate(item, tensors) for item in skeleton]
    if not isinstance(skeleton, dict):
        return skeleton
    match tag := _tag(skeleton):
        case "$float":
            return float(skeleton[tag])
        case "$tuple":
            return tuple(_inflate(skeleton[tag], tensors))
        case "$items":
            return dict(_inflate(skeleton[tag], tensors))
        case "$object":
            name, data = skeleton[tag]
            return classes.build(name, _inflate(data, tensors))
        case "$tensor":
            return tensors[skeleton[tag]].clone()
        case "$bytes":
            return tensors[skeleton[tag]].numpy().tobytes()
        case "$array":
            array = tensors[skeleton[tag]].numpy()
            array.flags.writeable = False
            return array
    items = skeleton["$dict"] if tag else skeleton
    return {key: _inflate(item, tensors) for key, item in items.items()}


def _text_bytes(skeleton: Any) -> int:
    """Plain data weighs what its characters and digits do, which its stored size bounds."""
    if isinstance(skeleton, dict):
        is_pointer = _tag(skeleton) in ("$tensor", "$array", "$bytes")
        skeleton = [] if is_pointer else list(skeleton.values())
    return sum(map(_text_bytes, skeleton)) if isinstance(skeleton, list) else len(str(skeleton))
