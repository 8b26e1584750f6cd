"""A session's tokens, stored so that a turn writes only those that it adds."""

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenuto.state import FixedState
from tenuto.state.base import StateObject, Value
from tenuto.state.blob import Blob

CHUNK_IDS = 256


class IdList(StateObject):
    """Integers in chunks. A `FixedState` that holds one array is such a list, of one chunk."""

    kind = FixedState.kind

    def __init__(self) -> None:
        self._replace(Value({}, ()))

    @property
    def note(self) -> Mapping[str, Any]:
        """A little JSON that was written with the ids."""
        return self._value().meta

    def stage(self, ids: Any, /) -> None:
        self.write(array("q", ids), 0, {})

    def write(self, ids: "array[int]", unchanged: int, note: Mapping[str, Any]) -> None:
        """Stage `ids`, of which the first `unchanged` are as they were."""
        chunks = self._value().chunks
        is_chunked = bool(chunks) and len(chunks[0].view()) == CHUNK_IDS
        kept = chunks[: unchanged // CHUNK_IDS] if is_chunked else ()
        rest = np.array(ids[len(kept) * CHUNK_IDS :], np.int64)
        if (rest == rest.astype(np.int32)).all():
            rest = rest.astype(np.int32)
        pieces = (rest[at : at + CHUNK_IDS] for at in range(0, len(rest), CHUNK_IDS))
        self._working = Value(note, kept + tuple(Blob.of(piece, self.budget) for piece in pieces))

    def view(self, include_staged: bool = True) -> NDArray[np.int64]:
        pieces = [chunk.view() for chunk in self._value(include_staged).chunks]
        return np.concatenate([np.zeros(0, np.int64), *pieces])

    def ids(self) -> "array[int]":
        return array("q", self.view().tobytes())

    def is_valid(self, value: Value) -> bool:
        pieces = [chunk.view() for chunk in value.chunks]
        return all(
            isinstance(piece, np.ndarray) and piece.ndim == 1 and piece.dtype.kind == "i"
            for piece in pieces
        ) and all(len(piece) == CHUNK_IDS for piece in pieces[:-1])
