"""Entries that are found by what they resemble."""

from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tenuto.errors import InvalidInput
from tenuto.state.base import StateObject, Value, bound, rebound
from tenuto.state.blob import Blob

DEFAULT_MAXLEN = 1024


class Match(NamedTuple):
    score: float
    """The cosine between the query and the entry's key."""
    position: int
    """The entry's place in `view()`, which is oldest first."""
    value: Any


class RetrievalStore(StateObject):
    """The latest `maxlen` entries, each a key vector and a value; gives the top k for a query.

    An entry is two chunks, so a search reads no value but those it returns, and a value that is
    held elsewhere is shared. There is no matrix of keys for an addition to copy.
    """

    kind = "retrieval_store"

    def __init__(self, maxlen: int | EllipsisType = ...) -> None:
        # The default must not cut down a larger store that is loaded into this one.
        self._declared = None if maxlen is ... else maxlen
        self.allocate(DEFAULT_MAXLEN if maxlen is ... else maxlen)

    def allocate(self, maxlen: int = DEFAULT_MAXLEN) -> None:
        """Start empty. The first key decides the length of all."""
        if type(maxlen) is not int or maxlen < 1:
            raise InvalidInput(f"maxlen must be a positive integer, not {maxlen!r}")
        self._replace(Value(bound(maxlen, self._declared), ()))

    def stage(self, entry: tuple[Any, Any], /) -> None:
        """Add a `(key, value)` pair, in place of the oldest if the store is full."""
        meta, chunks = self._value()
        if not isinstance(entry, tuple | list) or len(entry) != 2:
            raise InvalidInput(f"an entry is a (key, value) pair, not {entry!r:.60}")
        key = _vector(entry[0], "key", chunks)
        added = Blob.of(key, self.budget), Blob.of(entry[1], self.budget)
        kept = chunks[2:] if len(chunks) == 2 * meta["maxlen"] else chunks
        self._working = Value(meta, kept + added)

    def add(self, key: Any, value: Any) -> None:
        self.commit((key, value))

    def view(self, include_staged: bool = True) -> list[tuple[NDArray[np.float32], Any]]:
        items = [blob.view() for blob in self._value(include_staged).chunks]
        return list(zip(items[::2], items[1::2], strict=True))

    def search(self, query: Any, k: int = 1, include_staged: bool = True) -> list[Match]:
        """Up to `k` entries, the nearest first; of equals, the newest first."""
        chunks = self._value(include_staged).chunks
        if type(k) is not int or k < 0:
            raise InvalidInput(f"k must be an integer from 0 up, not {k!r}")
        query = _vector(query, "query", chunks)
        if not chunks:
            return []
        scores = _cosines(np.array([blob.view() for blob in chunks[::2]], np.float64), query)
        best = np.argsort(scores, kind="stable")[::-1][:k].tolist()
        return [Match(float(scores[i]), i, chunks[2 * i + 1].view()) for i in best]

    def __len__(self) -> int:
        return super().__len__() // 2

    def thaw(self, value: Value | None, staged: Value | None = None) -> None:
        super().thaw(
            rebound(value, self._declared, chunks_each=2) if self._declared else value, staged
        )

    def is_valid(self, value: Value) -> bool:
        maxlen, keys = value.meta.get("maxlen"), [blob.view() for blob in value.chunks[::2]]
        return (
            type(maxlen) is int
            and maxlen >= max(len(keys), 1)
            and len(value.chunks) % 2 == 0
            and all(_is_key(key) and len(key) == len(keys[0]) for key in keys)
        )


def _vector(given: Any, name: str, chunks: tuple[Blob, ...]) -> NDArray[np.float32]:
    if isinstance(given, torch.Tensor):
        given = given.detach().float().cpu().numpy()
    try:
        with np.errstate(over="ignore"):
            vector = np.asarray(given, np.float32)
    except (TypeError, ValueError, OverflowError):
        vector = np.empty(0, np.float32)
    if not _is_key(vector):
        raise InvalidInput(f"a {name} is a vector of finite numbers, not {given!r:.60}")
    if chunks and len(vector) != (length := len(chunks[0].view())):
        raise InvalidInput(f"this store's keys have {length} numbers, but the {name} {len(vector)}")
    return vector


def _is_key(key: object) -> bool:
    if not isinstance(key, np.ndarray) or key.dtype != np.float32 or key.ndim != 1:
        return False
    return len(key) > 0 and bool(np.isfinite(key).all())


def _cosines(keys: NDArray[np.float64], query: NDArray[np.float32]) -> NDArray[np.float64]:
    """A vector of zeros scores 0. Unlike `@`, einsum wakes no threads and sums each row alike."""
    wide = query.astype(np.float64)
    lengths = np.sqrt(np.einsum("ij,ij->i", keys, keys) * (wide * wide).sum())
    scores: NDArray[np.float64] = np.einsum("ij,j->i", keys, wide) / np.where(lengths, lengths, 1)
    return scores
