"""Attention keys and values in pool pages."""

from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any

import torch

from tenuto.errors import CorruptSnapshot, InvalidInput
from tenuto.memory.layout import PAGE_TOKENS
from tenuto.memory.pool import PagePool, Span
from tenuto.memory.sequence import SequenceDescriptor, pages_for
from tenuto.memory.window import Window
from tenuto.state.base import StateObject, Value, check_count
from tenuto.state.pages import (
    DenseKV,
    blank_page,
    decode_span,
    encode_span,
    layer_places,
    read,
    write,
)
from tenuto.store import ObjectRecord, Target

KeysValues = tuple[torch.Tensor, torch.Tensor]


class PagedKV(StateObject):
    """One sequence's attention cache. Dense keys and values are `[tokens, heads, head_dim]`.

    Layers are numbered through its cache groups in order: `groups`, or else all of the pool's.
    """

    kind = "paged_kv"

    def __init__(
        self, pool: PagePool, max_context: int | None = None, *, groups: Sequence[int] | None = None
    ) -> None:
        self.allocate(pool, max_context, groups=groups)

    def allocate(
        self,
        pool: PagePool | None = None,
        max_context: int | None = None,
        *,
        groups: Sequence[int] | None = None,
    ) -> None:
        """Start empty, in `pool` or else in the same pool and groups as before."""
        if pool is None and hasattr(self, "pool"):
            pool, groups = self.pool, self._groups if groups is None else groups
        if not isinstance(pool, PagePool) or not pool.groups:
            raise InvalidInput("PagedKV needs a PagePool with at least one CacheGroup")
        if max_context is not None and (type(max_context) is not int or max_context < 1):
            raise InvalidInput(f"max_context must be a positive integer, not {max_context!r}")
        if groups is not None and not _are_groups(groups, pool):
            raise InvalidInput(
                f"groups must be a list of distinct numbers below {len(pool.groups)}, the pool's "
                f"count of cache groups, not {groups!r:.80}"
            )
        self.pool: PagePool = pool
        self._replace(_value_of(SequenceDescriptor(pool, max_context, groups=groups), None))

    @property
    def sequence(self) -> SequenceDescriptor:
        """The working copy's descriptor, whose changes are staged."""
        if self._sequence is None:
            raise self._was_reset()
        return self._sequence

    def stage(self, keys_values: tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]], /) -> None:
        """Append tokens, given as `(keys, values)` with one dense tensor for each layer."""
        sequence, places = self.sequence, layer_places(self.sequence)
        try:
            layers = list(zip(*keys_values, strict=True))
            tokens = len(layers[0][0]) if len(layers) == len(places) else None
        except (TypeError, ValueError):
            tokens = None
        if tokens is None or len(layers[0]) != 2:
            raise InvalidInput(f"give (keys, values), each with {len(places)} layers")
        sequence.reserve(tokens, clear=False)
        try:
            for place, (keys, values) in zip(places, layers, strict=True):
                write(sequence, place, keys, values)
        except BaseException:
            sequence.truncate(sequence.seen)
            raise
        sequence.advance()

    def update(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        """Fill one layer's rows in flight; return all that the layer attends to, these last."""
        place = layer_places(self.sequence)[layer]
        write(self.sequence, place, keys, values)
        return read(self.sequence, place)

    def as_transformers_cache(self, layers: Sequence[int] | None = None) -> Any:
        """It as a `Cache`. `layers` gives each model layer's number here, if they differ."""
        from tenuto.state.transformers_cache import PagedCache

        return PagedCache(self, layers)

    def view(self, include_staged: bool = True) -> DenseKV:
        """`view()[layer]` is that layer's dense `(keys, values)`."""
        return DenseKV(_descriptor_of(self._value(include_staged), self.pool))

    def truncate(self, tokens: int) -> None:
        """Stage keeping only the oldest `tokens`."""
        self.sequence.truncate(self.sequence.start + check_count(tokens, "tokens"))

    def drop_front(self, tokens: int) -> None:
        """Stage dropping the oldest `tokens`."""
        self.sequence.drop_front(check_count(tokens, "tokens"))

    def __len__(self) -> int:
        meta = self._committed.meta if self._committed else None
        return meta["seen"] - meta["start"] if meta else 0

    def encode(self, chunk: Span) -> bytes:
        return encode_span(chunk)

    def decode(self, document: bytes | memoryview) -> Span:
        return decode_span(document, self.pool)

    def blank(self, size: int) -> tuple[Span, Target] | None:
        return blank_page(size, self.pool)

    def decoded_bytes(self, record: ObjectRecord) -> list[int]:
        return [max(self.pool.groups[group].page_bytes for group in self._groups)] * len(
            record.chunks
        )

    def is_valid(self, value: Value) -> bool:
        try:
            sequence = _descriptor_of(value, self.pool)
            named = sum(value.meta["pages"])
        except (LookupError, TypeError, ValueError):
            return False
        is_whole = (
            isinstance(value.meta.get("origin", 0), str | None)
            and isinstance(sequence.max_context, int | None)
            and named == len(value.chunks)
            and _are_groups(sequence.groups, self.pool)
            and _has_own_tables(sequence)
            and all(_is_contiguous(sequence, group) for group in sequence.groups)
        )
        return is_whole and all(_reaches_back(sequence, g, value.meta) for g in sequence.groups)

    @property
    def _working(self) -> Value | None:
        return _value_of(self._sequence, self.origin) if self._sequence else None

    @_working.setter
    def _working(self, value: Value | None) -> None:
        if value and value.chunks:  # A rollback may undo an `allocate` in another pool.
            self.pool = value.chunks[0].page.pool
        self._sequence = _descriptor_of(value, self.pool) if value else None
        if self._sequence:
            self._sequence.tracking_id = id(self)
            self._groups: Sequence[int] = self._sequence.groups
        self.origin: str | None = value.meta["origin"] if value else None
        """The namespace in which every row was computed; only that one may reuse them."""


def _value_of(sequence: SequenceDescriptor, origin: str | None) -> Value:
    meta: dict[str, Any] = {
        "start": sequence.start,
        "seen": sequence.end,
        "max_context": sequence.max_context,
        "pages": [len(table) for table in sequence.tables],
        "origin": origin,
    }
    if window := sequence.window:
        meta["window"] = [window.first, window.total]
    shapes = sequence.pool.groups
    if list(sequence.groups) != list(range(len(shapes))):
        meta["groups"] = list(sequence.groups)
    if any(shape.sink for shape in shapes):
        meta["sinks"] = [shape.sink for shape in shapes]
    return Value(meta, tuple(chain.from_iterable(sequence.tables)))


def _descriptor_of(value: Value, pool: PagePool) -> SequenceDescriptor:
    meta, spans = value.meta, iter(value.chunks)
    window = Window(*meta["window"]) if "window" in meta else None
    sequence = SequenceDescriptor(pool, meta["max_context"], window, meta.get("groups"))
    sequence.start, sequence.seen = meta["start"], meta["seen"]
    sequence.tables = [list(islice(spans, count)) for count in meta["pages"]]
    return sequence


def _are_groups(groups: object, pool: PagePool) -> bool:
    return (
        isinstance(groups, Sequence)
        and all(type(group) is int and 0 <= group < len(pool.groups) for group in groups)
        and len(set(groups)) == len(groups) > 0
    )


# The kernels trust a table blindly, so a stored one must hold just the rows that it should.


def _has_own_tables(sequence: SequenceDescriptor) -> bool:
    start, seen, tables = sequence.start, sequence.seen, sequence.tables
    if type(start) is not int or type(seen) is not int or not 0 <= start <= seen:
        return False
    return (
        len(tables) == len(sequence.pool.groups)
        and not (start and sequence.window)
        and all(group in sequence.groups for group, table in enumerate(tables) if table)
    )


def _is_contiguous(sequence: SequenceDescriptor, group: int) -> bool:
    table, seen = sequence.tables[group], sequence.seen
    if not table:
        return sequence.first_visible(group, seen) == seen and not (seen and sequence.window)
    stops = [PAGE_TOKENS] * (len(table) - 1) + [(seen - 1) % PAGE_TOKENS + 1]
    return (
        len(table) <= pages_for(seen)
        and [span.stop for span in table] == stops
        and all(span.page.group == group for span in table)
        and not any(span.start for span in table[1:])
    )


def _reaches_back(sequence: SequenceDescriptor, group: int, meta: Mapping[str, Any]) -> bool:
    """Whether it has every row that the group reads. If the model has changed, say so."""
    table, shape = sequence.tables[group], sequence.pool.groups[group]
    held_from = sequence.first_held(group) * PAGE_TOKENS + (table[0].start if table else 0)
    reaches = not table or held_from <= sequence.first_visible(group, sequence.seen)
    sinks = meta.get("sinks", [0] * len(sequence.tables))
    same_sink = isinstance(sinks, list) and sinks[group : group + 1] == [shape.sink]
    has_freed = sequence.start or sequence.first_page(group)
    if (has_freed and not same_sink) or (shape.window and not reaches):
        raise CorruptSnapshot(
            f"cache group {group} now has window={shape.window} and sink={shape.sink}, but the "
            "state was stored under a narrower window or another sink, and lacks rows that it "
            "would read; open it with the ones that it had"
        )
    return reaches
